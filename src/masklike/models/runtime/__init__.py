"""Select the runtime that executes the networks: the device, the precision and the library."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from masklike.core.errors import InputError, MasklikeWarning
from masklike.models.checkpoints import Checkpoint
from masklike.models.runtime.base import Runtime
from masklike.models.runtime.cuda import CudaRuntime
from masklike.models.threads import get_thread_limit

_OPENVINO_RUNTIMES = ("openvino", "int8")
_REPORTED_FALLBACKS: set[str] = set()


@cache
def select_runtime(device: str, runtime: str) -> Runtime:
    """Resolve the settings `device` and `runtime`. "auto" prefers CUDA, then Apple's GPU, then OpenVINO."""
    # Freeing a large block raises glibc's mmap threshold, so per-image buffers stop causing page faults.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    torch.set_num_threads(min(torch.get_num_threads(), get_thread_limit()))  # PyTorch ignores the quota.
    device_counts = {"cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available(), "cpu": 1}
    if device == "auto":
        device_type = next(name for name, count in device_counts.items() if count)
        if device_type == "cpu" or runtime in _OPENVINO_RUNTIMES:
            return select_runtime("cpu", runtime)
        try:
            _probe_device(device_type)
        except RuntimeError as error:
            return fall_back_to_cpu(runtime, error)
        selected = _create_runtime(torch.device(device_type), runtime)
        selected.allows_cpu_fallback = True
        return selected
    device_type, _, index = device.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= device_counts[device_type]:
        raise InputError(f"This computer has no device {device!r} that PyTorch can use. Choose 'auto'.")
    return _create_runtime(torch.device(device), runtime)


def select_int8_if_faster(runtime: Runtime, checkpoint: Checkpoint) -> Runtime:
    """Replace a runtime that "auto" selected by "int8", if that is faster and validated for `checkpoint`."""
    return select_runtime("cpu", "int8") if runtime.prefers_int8 and checkpoint.is_int8_validated else runtime


def fall_back_to_cpu(runtime: str, error: RuntimeError) -> Runtime:
    """Return the CPU counterpart of a GPU runtime that raised `error`, with one warning per process."""
    if runtime not in _REPORTED_FALLBACKS:
        _REPORTED_FALLBACKS.add(runtime)
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        message = f"The GPU cannot be used ({cause}), so masklike runs on the CPU."
        warnings.warn(message, MasklikeWarning, stacklevel=1)
    return select_runtime("cpu", "torch" if runtime == "torch" else "auto")


def _probe_device(device_type: str) -> None:
    """Run one kernel, which raises `RuntimeError` if this PyTorch build does not support the GPU."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.ones(1, device=device_type).add(1).item()


def _create_runtime(device: torch.device, runtime: str) -> Runtime:
    supports_openvino = device.type == "cpu" and find_spec("openvino") is not None
    if runtime in _OPENVINO_RUNTIMES and not supports_openvino:
        raise InputError(f"The {runtime} runtime needs the openvino package and the CPU. Choose 'auto'.")
    if runtime == "auto" and device.type == "cuda":
        return CudaRuntime(
            device, "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
        )
    if runtime == "torch" or not supports_openvino:
        return Runtime(device)
    from masklike.models.runtime.openvino import OpenVinoRuntime

    return OpenVinoRuntime(is_quantized=runtime == "int8")
