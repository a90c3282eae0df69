"""Mark an object in one image and get its masks in thousands of others, with no training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from masklike.core.spinning import limit_thread_spinning

if TYPE_CHECKING:
    from masklike.batch.run import segment_folder
    from masklike.batch.tracking.run import track_sequences
    from masklike.core.concept import Concept
    from masklike.core.errors import MasklikeError
    from masklike.core.example import Example
    from masklike.core.result import Instance, Result
    from masklike.inference.segmenter import Segmenter
    from masklike.io.read_options import ReadOptions

__version__ = "0.1.0"
__all__ = [
    "Concept",
    "Example",
    "Instance",
    "MasklikeError",
    "ReadOptions",
    "Result",
    "Segmenter",
    "segment_folder",
    "track_sequences",
]

# Names are imported on first use, so that the command starts without importing PyTorch.
_EXPORTED_FROM = {
    "Concept": "core.concept",
    "Example": "core.example",
    "Instance": "core.result",
    "MasklikeError": "core.errors",
    "Result": "core.result",
    "Segmenter": "inference.segmenter",
    "ReadOptions": "io.read_options",
    "segment_folder": "batch.run",
    "track_sequences": "batch.tracking.run",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTED_FROM:
        raise AttributeError(f"module 'masklike' has no attribute {name!r}")
    limit_thread_spinning()
    return getattr(import_module(f"masklike.{_EXPORTED_FROM[name]}"), name)
