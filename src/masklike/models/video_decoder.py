"""SAM 2 with its memory modules, which follows one object at a time in a window of an embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.models.checkpoints import Checkpoint, fetch_checkpoint, read_config
from masklike.models.decoder import MaskDecoder, SamEmbedding
from masklike.models.runtime.base import Network

CELL_SIDE = 16  # Input pixels per cell of the embedding.
Window = tuple[slice, slice]  # Rows and columns of cells.


@dataclass(frozen=True, eq=False)
class Memory:
    """One object in one frame."""

    cells: NDArray[np.float16]  # (h, w, D)
    pointer: NDArray[np.float32]  # (C,)


@dataclass(frozen=True, eq=False)
class ObjectMask:
    """The prediction for one object in an (h, w) window."""

    logits: NDArray[np.float32]  # (4 h, 4 w)
    predicted_iou: float
    presence_logit: float
    pointer: NDArray[np.float32]  # (C,)


class _Positions(NamedTuple):
    rotary: Tensor
    query: Tensor
    memory: Tensor
    decoder: Tensor


def has_memory_modules(checkpoint: Checkpoint) -> bool:
    """Return whether `VideoDecoder` can run this checkpoint."""
    if checkpoint.family != "sam2" or not checkpoint.is_local:
        return checkpoint.family == "sam2"
    return read_config(fetch_checkpoint(checkpoint))["model_type"] == "sam2_video"


class VideoDecoder(MaskDecoder):
    """SAM 2's video model. A window is treated as a whole image, so the cost depends only on its size."""

    image_graph_builder = "sam_memory:build_crop_graph"

    def encode_memory(
        self,
        embedding: SamEmbedding,
        window: Window,
        mask: NDArray[np.float32],
        pointer: NDArray[np.float32] | None = None,
    ) -> Memory:
        """Encode an object's (16 h, 16 w) probabilities. Without a `pointer`, one is decoded from them."""
        features = embedding.grid[window]
        network = self.load_graph("sam_memory:build_memory_graph")
        cells, prompted = network(features[None], torch.from_numpy(mask)[None, None])
        if pointer is None:
            pointer = self._decode_object(embedding, window, prompted.float()).pointer
        return Memory(cells[0].unflatten(0, features.shape[:2]).half().numpy(), pointer)

    def predict_object(
        self, embedding: SamEmbedding, window: Window, keyframes: Sequence[Memory], recent: Sequence[Memory]
    ) -> ObjectMask:
        """Find an object from its keyframes and from up to six `recent` frames, the latest first."""
        raise_if_cancelled()
        features, memories = embedding.grid[window], [*keyframes, *recent]
        positions = self._get_positions(*features.shape[:2])
        memory_positions = [self._get_positions(*memory.cells.shape[:2]) for memory in memories]
        ages = torch.tensor([0] * len(keyframes) + list(range(1, len(recent) + 1)))
        cell_counts = torch.tensor([each.memory.shape[1] for each in memory_positions])
        (cells,) = self.load_graph("sam_memory:build_attention_graph")(
            features.flatten(0, 1)[None],
            positions.query,
            positions.rotary,
            torch.cat([torch.tensor(memory.cells).flatten(0, 1) for memory in memories]).float()[None],
            torch.cat([each.memory for each in memory_positions], dim=1),
            torch.cat([each.rotary for each in memory_positions], dim=1),
            ages.repeat_interleave(cell_counts)[None],
            torch.from_numpy(np.stack([memory.pointer for memory in memories]))[None],
            torch.where(ages == 0, len(recent) + 1, ages).float()[None],
        )
        return self._decode_object(embedding, window, cells.float())

    def _decode_object(self, embedding: SamEmbedding, window: Window, cells: Tensor) -> ObjectMask:
        """Decode (1, h w, C) cells, and select the mask with the highest predicted IoU."""
        height, width = embedding.grid[window].shape[:2]
        high_resolution = (
            level[0].unflatten(0, embedding.grid.shape[:2])[window].flatten(0, 1)[None]
            for level in embedding.high_resolution
        )
        logits, predicted_iou, pointers, presence = self.load_graph("sam_memory:build_object_graph")(
            cells, self._get_positions(height, width).decoder, *high_resolution
        )
        best = int(predicted_iou.argmax())
        pixels = logits[0, :, best].float().reshape(height, width, 2, 2, 2, 2).permute(0, 2, 4, 1, 3, 5)
        return ObjectMask(
            pixels.reshape(4 * height, 4 * width).numpy(),
            float(predicted_iou[0, best]),
            float(presence),
            pointers[0, best].float().numpy().copy(),
        )

    def _get_positions(self, height: int, width: int) -> _Positions:
        return _encode_positions(self.load_graph("sam_memory:build_position_graph"), height, width)


@lru_cache(maxsize=64)
def _encode_positions(network: Network, height: int, width: int) -> _Positions:
    cells_xy = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).float()
    return _Positions(*network(cells_xy[None], torch.tensor([[width, height]]).float()))
