"""The runtime interface, and its plain PyTorch implementation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from masklike.core.errors import ModelError

Network = Callable[..., tuple[Tensor, ...]]  # From CPU tensors to CPU tensors.


@dataclass(frozen=True)
class Graph:
    """A module from tensors to a tuple of tensors, with the metadata needed to export it."""

    module: nn.Module
    example_inputs: tuple[Tensor, ...]
    dynamic_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # By input index.


@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    """The optimizations that a graph tolerates."""

    force_float32: bool = False  # Do not use 16-bit arithmetic.
    fuse_attention: bool = True  # Allow a compiler to merge 16-bit attention into one kernel.
    allows_int8: bool = False  # Requires static shapes.


class Runtime:
    """Executes graphs on a device. This base class uses eager PyTorch in float32."""

    name = "torch"
    precision = "float32"
    max_batch_size = 1
    allows_cpu_fallback = False  # True for a GPU that was selected automatically.
    prefers_int8 = False  # Whether the "int8" runtime is known to be faster than this one.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load(self, key: str, build_graph: Callable[[], Graph], options: GraphOptions) -> Network:
        """Make a graph callable. `build_graph` is called unless the conversion cache holds `key`."""
        module = build_graph().module.to(self.device)

        @torch.inference_mode()
        def run_network(*inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(output.cpu() for output in module(*(tensor.to(self.device) for tensor in inputs)))

        return run_network


@contextmanager
def inference_context() -> Iterator[None]:
    """Disable gradients, and convert a GPU out-of-memory error to `ModelError`."""
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise ModelError("The GPU is out of memory. Choose a smaller preset, or the device 'cpu'.") from error
