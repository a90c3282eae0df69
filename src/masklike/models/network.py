"""A checkpoint on a runtime, with lazy graph loading, dynamic batching and an output cache."""

import hashlib
import logging
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Self

import numpy as np
import torch
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.errors import ModelError
from masklike.models.batching import DynamicBatcher
from masklike.models.cache import DiskCache, Tensors, create_memory_cache
from masklike.models.checkpoints import FAMILIES, Checkpoint, fetch_checkpoint, read_config
from masklike.models.runtime import fall_back_to_cpu, select_int8_if_faster
from masklike.models.runtime.base import Graph, GraphOptions, Network, Runtime

# By module of `graphs`. Increment after a change: converted networks and cached outputs are keyed by it.
GRAPH_VERSIONS = {"features": 3, "sam_image": 3, "sam_masks": 2, "sam_memory": 3}
FULL_BATCH_SIDE = 336  # Larger inputs get smaller batches with about as many pixels.
_LOAD_LOCK = threading.Lock()  # transformers changes process-wide state while it loads a model.
logger = logging.getLogger(__name__)


class PretrainedNetwork:
    """The base class of the feature encoder and SAM. Thread-safe."""

    image_graph_builder: str  # "module:function" in `graphs`, for the graph that takes images.

    def __init__(
        self, checkpoint: Checkpoint, side: int, runtime: Runtime, cache_directory: Path | None
    ) -> None:
        self.checkpoint, self.runtime, self._requested_side = checkpoint, runtime, side
        self._memory_cache, self._memory_cache_lock = create_memory_cache(), threading.Lock()
        self._disk_cache = DiskCache(cache_directory) if cache_directory else None
        self._graphs: dict[str, Network] = {}
        self._networks_by_side: dict[int, Self] = {}
        self._batcher: DynamicBatcher[Tensor, Tensors] = DynamicBatcher()
        self._max_batch_size = runtime.max_batch_size  # Halved when the GPU runs out of memory.

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @cached_property
    def side(self) -> int:
        """The side of the square input, in pixels."""
        family = FAMILIES[self.checkpoint.family]
        if family.is_resizable:
            return self._requested_side
        if not self.checkpoint.is_local:
            return family.side
        config = read_config(fetch_checkpoint(self.checkpoint))
        prompt_config = config.get("tracker_config", config).get("prompt_encoder_config", {})
        return prompt_config.get("image_size", family.side)

    @property
    def batch_size(self) -> int:
        """The number of images in one forward pass."""
        limit = self.runtime.max_batch_size
        return max(1, min(limit, self._max_batch_size, limit * FULL_BATCH_SIDE**2 // self.side**2))

    @property
    def identity(self) -> str:
        """Identifies the weights and the resolution. Concept files store it."""
        return f"{self.checkpoint.identity} at {self.side}"

    def with_side(self, side: int) -> Self:
        """Return this checkpoint at another input side, if it is resizable. The two share their caches."""
        if side == self.side or not FAMILIES[self.checkpoint.family].is_resizable:
            return self
        with self._memory_cache_lock:
            if side not in self._networks_by_side:
                network = self._networks_by_side[side] = type(self)(self.checkpoint, side, self.runtime, None)
                network._memory_cache, network._memory_cache_lock = (
                    self._memory_cache,
                    self._memory_cache_lock,
                )
                network._disk_cache = self._disk_cache
            return self._networks_by_side[side]

    def load_graph(self, builder: str, **arguments: bool) -> Network:
        """Return one part of the model, given its builder as "module:function" in `graphs`."""
        key = f"{GRAPH_VERSIONS[builder.partition(':')[0]]} {self.identity} {builder} {arguments}"
        family = self.checkpoint.family
        is_image_graph = builder == self.image_graph_builder
        options = GraphOptions(
            # Guided attention scores overflow 16 bits, and point coordinates would be off by pixels.
            force_float32=builder.endswith(("prompt_graph", "position_graph"))
            or bool(arguments.get("guided")),
            # OpenVINO's fused bfloat16 attention is wrong where SAM 2 pools its queries.
            fuse_attention=not (family == "sam2" and is_image_graph),
            allows_int8=is_image_graph,
        )

        def build_graph() -> Graph:
            function = resolve_name(f"masklike.models.graphs.{builder}")
            with torch.inference_mode(False), torch.no_grad():
                return function(fetch_checkpoint(self.checkpoint), family, self.side, **arguments)

        while (network := self._graphs.get(key)) is None:
            with _LOAD_LOCK:
                if key in self._graphs:
                    continue
                logger.info("Loading %s (%s) with %s", self.identity, builder, self.runtime.name)
                try:
                    self._graphs[key] = self.runtime.load(key, build_graph, options)
                except RuntimeError as error:
                    if not self.runtime.allows_cpu_fallback:
                        raise
                    cpu_runtime = fall_back_to_cpu(self.runtime.name, error)
                    self.runtime, self._graphs = select_int8_if_faster(cpu_runtime, self.checkpoint), {}
        return network

    def run_on_image(self, pixels: Tensor) -> Tensors:
        """Return the image graph's outputs for (side, side, 3) uint8 pixels, from a cache if possible."""
        raise_if_cancelled()
        runtime, key = self.runtime, self._compute_cache_key(pixels)
        with self._memory_cache_lock:
            outputs = self._memory_cache.get(key)
        if outputs is None and self._disk_cache:
            outputs = self._disk_cache.get(key)
        if outputs is None:
            outputs = self._batcher.submit(key, pixels, self._run_batch)
            if self.runtime is not runtime:  # It fell back to the CPU.
                key = self._compute_cache_key(pixels)
            if self.batch_size > 1:  # A view would keep its whole batch alive in the cache.
                outputs = tuple(torch.from_numpy(output.numpy().copy()) for output in outputs)
            if not outputs[0].sum(dtype=torch.float32).isfinite():
                raise ModelError(f"{self.identity} overflowed. Set runtime to 'torch'.")
            if self._disk_cache:
                self._disk_cache.put(key, outputs)
        with self._memory_cache_lock, suppress(ValueError):  # Raised for an entry larger than the cache.
            self._memory_cache[key] = outputs
        return outputs

    def _compute_cache_key(self, pixels: Tensor) -> str:
        runtime, version = self.runtime, GRAPH_VERSIONS[self.image_graph_builder.partition(":")[0]]
        digest = hashlib.sha256(f"{version} {self.identity} {runtime.name} {runtime.precision}".encode())
        digest.update(pixels.contiguous().numpy().data)
        return digest.hexdigest()[:32]

    def _run_batch(self, images: list[Tensor]) -> list[Tensors]:
        """Return the outputs of the first `batch_size` images, or none if the batch size had to shrink."""
        network, batch_size = self.load_graph(self.image_graph_builder), self.batch_size
        # Always a full batch: a GPU rounds differently for each batch size.
        padded = (images + images[:1] * batch_size)[:batch_size]
        try:
            # NumPy copies in one thread, whereas PyTorch's threads would keep spinning afterwards.
            outputs = network(torch.from_numpy(np.stack(padded)))
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            self._max_batch_size = batch_size // 2
            return []
        return list(zip(*outputs, strict=True))[: len(images)]
