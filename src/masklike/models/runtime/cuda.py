"""The NVIDIA runtime: eager PyTorch with batches and 16-bit arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from masklike.models.runtime.base import Graph, GraphOptions, Network, Runtime


class CudaRuntime(Runtime):
    """Runs in bfloat16, or in float16 on GPUs without it."""

    name = "cuda"
    max_batch_size = 8

    def __init__(self, device: torch.device, precision: str) -> None:
        super().__init__(device)
        self.precision = precision

    def load(self, key: str, build_graph: Callable[[], Graph], options: GraphOptions) -> Network:
        graph, dtype = build_graph(), getattr(torch, self.precision)
        for layer in graph.module.modules():
            if not options.force_float32 and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(dtype)  # Autocast would convert at every call. Norms and residuals stay in float32.
        network = super().load(key, lambda: graph, options)

        def run_network(*inputs: Tensor) -> tuple[Tensor, ...]:
            with torch.autocast(self.device.type, dtype, enabled=not options.force_float32):
                return network(*inputs)

        # Raise here, where the caller can still fall back to the CPU, if not even one input fits in memory.
        run_network(*graph.example_inputs)
        return run_network
