"""Locate and compile the networks converted to OpenVINO. This module does not import PyTorch."""

import hashlib
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from masklike.core.atomic import write_atomic
from masklike.core.errors import OutputError
from masklike.core.paths import get_cache_directory
from masklike.models.threads import get_thread_limit

# Importing OpenVINO sends a telemetry event, unless its telemetry package cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402

CONVERSION_VERSION = 3  # Increment after a change to `runtime.conversion` or `runtime.quantization`.


class CompileRequest(NamedTuple):
    """A converted model, by its directory in the cache, and the options of `Runtime.load`."""

    directory_name: str
    force_float32: bool
    fuse_attention: bool
    is_quantized: bool


def get_directory_name(key: str) -> str:
    """Return the name of the directory for a graph's converted model."""
    return hashlib.sha256(f"{key} {ov.__version__} {CONVERSION_VERSION}".encode()).hexdigest()[:24]


def get_model_path(directory_name: str) -> Path:
    """Return the path of a converted model, whether or not it exists."""
    return get_cache_directory() / "networks" / directory_name / "model.xml"


class ModelCompiler:
    """Compiles for this CPU: in bfloat16 if it has native instructions for it, and otherwise in float32."""

    def __init__(self) -> None:
        self._core = ov.Core()
        # Without a limit OpenVINO uses one thread per physical core, which is faster than one per CPU.
        if (thread_limit := get_thread_limit()) < (os.cpu_count() or 1):
            self._core.set_property("CPU", {"INFERENCE_NUM_THREADS": thread_limit})
        # ARM's default, float16, is not used: the networks' accuracy in it is unverified.
        self.uses_bfloat16 = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16

    def compile_model(self, request: CompileRequest) -> ov.CompiledModel:
        """Compile a model without holding the GIL. Raises `RuntimeError` if it is missing or corrupt."""
        directory_name, force_float32, fuse_attention, is_quantized = request
        is_bfloat16 = self.uses_bfloat16 and not (force_float32 or is_quantized)
        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if is_bfloat16 else "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,  # Image decoding and post-processing share these cores.
            **({"SNIPPETS_MODE": "DISABLE"} if is_bfloat16 and not fuse_attention else {}),
        }
        path = get_model_path(directory_name)
        if not is_quantized:
            return self._compile_file(path, config)
        # Importing a quantized model's compiled form takes a third of the time. That form depends on the CPU.
        cpu = [self._core.get_property("CPU", x) for x in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        compiled_path = path.with_name(f"{get_directory_name(repr(cpu))}.blob")
        config["INFERENCE_NUM_THREADS"] = self._core.get_property("CPU", "INFERENCE_NUM_THREADS")
        with suppress(RuntimeError):  # `compiled_path` may be missing or corrupt.
            return _load_mapped_file(compiled_path, lambda blob: self._core.import_model(blob, "CPU", config))
        model = self._compile_file(path, config)
        with suppress(OutputError):
            write_atomic(compiled_path, model.export_model().getvalue(), durable=True)
        return model

    def _compile_file(self, path: Path, config: dict[str, Any]) -> ov.CompiledModel:
        def compile_weights(weights: ov.Tensor) -> ov.CompiledModel:
            return self._core.compile_model(self._core.read_model(path.read_bytes(), weights), "CPU", config)

        return _load_mapped_file(path.with_suffix(".bin"), compile_weights)


def _load_mapped_file(path: Path, load: Callable[[ov.Tensor], ov.CompiledModel]) -> ov.CompiledModel:
    """Call `load` on the mapped file, then evict its pages from memory, since `load` copies most of them.

    Raises `RuntimeError` if the file is missing or corrupt. The mapping is closed with the returned model.
    """
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        model = load(ov.Tensor(np.frombuffer(mapping, np.uint8), shared_memory=True))
    except (OSError, ValueError) as error:
        raise RuntimeError(error) from error
    model.mapping = mapping  # OpenVINO reads constants from it without holding a reference.
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED)
    return model
