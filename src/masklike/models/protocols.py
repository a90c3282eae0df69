"""The interface between methods and networks: encode an image to features, and decode prompts to masks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

MaskOutputs = Literal["single", "triple", "all"]  # SAM's single mask, its three ambiguous masks, or both.


@dataclass(frozen=True, eq=False)
class Features:
    """One image's patch features, on an h x w grid that spans the whole image."""

    last_block: Tensor  # (h, w, C) float16, before the final layer norm.
    layers: Tensor  # (L, h, w, C) float16: three blocks after the final layer norm; one for a CNN.

    @cached_property
    def normed(self) -> Tensor:
        """(h, w, C) float32: the network's standard output."""
        return self.layers[-1].float()

    @property
    def raw(self) -> Tensor:
        """(h, w, C) float32: the output before the final layer norm."""
        return self.last_block.float()


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompts:
    """B prompts for one image. Coordinates are (x, y), normalized to [0, 1]."""

    points: Tensor  # (B, P, 2); P may be 0.
    positive: Tensor | None = None  # (B, P) bool; None if every point is foreground.
    boxes: Tensor | None = None  # (B, 4): left, top, right, bottom.
    prior: Tensor | None = None  # (m, m) mask logits, shared by the prompts.
    attention_bias: Tensor | None = None  # (g, g): PerSAM's guidance. Requires `target_vector`.
    target_vector: Tensor | None = None  # (C,)


@dataclass(frozen=True, eq=False)
class Masks:
    """SAM's output for B prompts. K is 1, 3 or 4, depending on `MaskOutputs`."""

    logits: Tensor  # (B, K, m, m); positive inside.
    predicted_iou: Tensor  # (B, K)

    @property
    def best_logits(self) -> Tensor:
        """(B, m, m): for each prompt, the logits with the highest predicted IoU."""
        return self.logits[torch.arange(len(self.logits)), self.predicted_iou.argmax(dim=1)]


class Encoder(Protocol):
    """DINOv2 or another network that computes patch features."""

    @property
    def side(self) -> int:
        """The side of the square input, in pixels."""

    @property
    def baseline_similarity(self) -> float:
        """The cosine to an object's prototype that 80% of images without the object stay below."""

    @property
    def batch_size(self) -> int:
        """How many concurrent `encode` calls are merged into one forward pass."""

    def with_side(self, side: int) -> Encoder:
        """Return the same weights at another input side, a multiple of the patch size."""

    def encode(self, pixels: Tensor) -> Features:
        """Compute the features of (side, side, 3) uint8 pixels."""


class Embedding(Protocol):
    """SAM's encoding of one image, which any number of prompts can be decoded against."""

    @property
    def grid(self) -> Tensor:
        """(g, g, C) float32."""

    @property
    def grid_side(self) -> int:
        """g."""

    def decode(self, prompts: Prompts, outputs: MaskOutputs = "single") -> Masks:
        """Predict masks of side m = 4g."""


class Decoder(Protocol):
    """SAM, SAM 2 or SAM 3."""

    @property
    def side(self) -> int:
        """The side of the square input, in pixels."""

    @property
    def pads_input(self) -> bool:
        """Whether it was trained on images padded to a square instead of stretched."""

    def with_side(self, side: int) -> Decoder:
        """Return the same weights at another input side, a multiple of 32, or itself if its side is fixed."""

    def embed(self, pixels: Tensor) -> Embedding:
        """Encode (side, side, 3) uint8 pixels."""
