"""Load PyTorch into a process that already uses OpenGL."""

import ctypes
import os
import sys
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from masklike.core.paths import get_cache_directory

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter


@lru_cache(maxsize=1)
def load_segmenter(preset: str) -> Segmenter:
    """Return the segmenter of a preset. Importing PyTorch takes seconds, so call this in a job."""
    _isolate_triton()
    from masklike.inference.segmenter import Segmenter

    return Segmenter(preset, cache=get_cache_directory() / "features")


def _isolate_triton() -> None:
    """Bind Triton, which PyTorch imports, to its own LLVM. Bound to that of Mesa's drivers, it crashes."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        spec = find_spec("triton")
        for directory in (spec and spec.submodule_search_locations) or ():
            for library in Path(directory).glob("_C/libtriton*.so"):
                ctypes.CDLL(library, os.RTLD_LOCAL | os.RTLD_DEEPBIND)
