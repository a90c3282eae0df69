"""An image with lazily computed network outputs, and the geometry between its pixels and the networks'."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from masklike.models.protocols import Decoder, Embedding, Encoder, Features, MaskOutputs, Masks, Prompts
from masklike.ops.maps import resize_array, resize_bilinear

MAX_MAP_SIDE = 1024  # No network has a larger input, so larger maps would add no detail.
COARSE_SCALE, COARSE_SIDE_STEP = 2 / 3, 112  # The step is a multiple of both patch sizes, 14 and 16.
PADDING_COLOR = (124, 116, 104)  # SAM's normalization maps it to zero.
Box = tuple[int, int, int, int]  # Left, top, right, bottom; the last two are exclusive.


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """One image. Each network runs on it at most once, on first access."""

    pixels: NDArray[np.uint8]  # (h, w, 3); downscaled if the image is far larger than `MAX_MAP_SIDE`.
    encoder: Encoder
    decoder: Decoder
    size_hw: tuple[int, int]  # At full resolution.
    load_full_pixels: Callable[[], NDArray[np.uint8]]  # Returns (H, W, 3); may read the file again.
    allows_tiles: bool = True
    pixel_size: float | None = None  # In millimeters.
    is_pixel_size_explicit: bool = False  # Given by the user instead of the file's metadata.
    object_size: float | None = None  # An instance's diameter in pixels, if the user gave it.

    @classmethod
    def from_pixels(cls, pixels: NDArray[np.uint8], encoder: Encoder, decoder: Decoder) -> EncodedImage:
        """Wrap (H, W, 3) pixels."""
        height, width = pixels.shape[:2]
        factor = max(1, min(height, width) // MAX_MAP_SIDE)
        # Always a copy: PyTorch accepts neither a flipped nor a read-only view.
        downscaled = cv2.resize(pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
        return cls(downscaled, encoder, decoder, (height, width), lambda: pixels)

    @property
    def map_hw(self) -> tuple[int, int]:
        """The size of output maps: the image's, limited to `MAX_MAP_SIDE`."""
        return self.get_scaled_size(min(MAX_MAP_SIDE, max(self.pixels.shape[:2])))

    def get_scaled_size(self, longest_side: int) -> tuple[int, int]:
        """Return the (height, width) with this longest side and the image's aspect ratio."""
        size_hw = self.pixels.shape[:2]
        height, width = (max(1, int(longest_side * length / max(size_hw) + 0.5)) for length in size_hw)
        return height, width

    def resize_pixels(self, size_hw: Sequence[int]) -> Tensor:
        """Return (h, w, 3) uint8 by antialiased bilinear interpolation, within one level of Pillow's."""
        planes = torch.from_numpy(self.pixels)[None].permute(0, 3, 1, 2)
        planes = F.interpolate(planes, tuple(size_hw), mode="bilinear", antialias=True)
        return planes[0].permute(1, 2, 0).contiguous()

    def resize_full_pixels(self, size_hw: Sequence[int]) -> NDArray[np.uint8]:
        """Return (h, w, 3) uint8, loading the full resolution only if `pixels` has too little."""
        is_enough = self.pixels.shape[:2] == self.size_hw or len(self.pixels) >= size_hw[0]
        return resize_array(self.pixels if is_enough else self.load_full_pixels(), size_hw)

    def with_pixels(self, pixels: NDArray[np.uint8]) -> EncodedImage:
        """Wrap other (H, W, 3) pixels with the same networks."""
        return EncodedImage.from_pixels(pixels, self.encoder, self.decoder)

    def iterate_crops(self, boxes: Sequence[Box]) -> Iterator[EncodedImage]:
        """Yield a full-resolution crop for each box."""
        pixels = self.load_full_pixels() if boxes else np.empty(0, np.uint8)
        for left, top, right, bottom in boxes:
            yield self.with_pixels(pixels[top:bottom, left:right])

    @cached_property
    def features(self) -> Features:
        """The patch features of the image, stretched to the encoder's square."""
        return self.encoder.encode(self.resize_pixels((self.encoder.side,) * 2))

    @cached_property
    def coarse(self) -> EncodedImage:
        """The same image with a smaller encoder input, which takes about half of the arithmetic."""
        side = COARSE_SIDE_STEP * max(1, round(COARSE_SCALE * self.encoder.side / COARSE_SIDE_STEP))
        return replace(self, encoder=self.encoder.with_side(side))

    @cached_property
    def sam(self) -> SamPredictor:
        """SAM on the image stretched to a square."""
        return self._create_predictor((self.decoder.side, self.decoder.side))

    @cached_property
    def padded_sam(self) -> SamPredictor:
        """SAM on the image with its aspect ratio kept, padded on the right or bottom."""
        return self._create_predictor(self.get_scaled_size(self.decoder.side))

    @property
    def native_sam(self) -> SamPredictor:
        """SAM with the preprocessing that this checkpoint was trained on."""
        return self.padded_sam if self.decoder.pads_input else self.sam

    def _create_predictor(self, content_hw: tuple[int, int]) -> SamPredictor:
        (height, width), side = content_hw, self.decoder.side
        content = self.resize_pixels(content_hw).numpy()
        square = cv2.copyMakeBorder(
            content, 0, side - height, 0, side - width, cv2.BORDER_CONSTANT, value=PADDING_COLOR
        )
        return SamPredictor(self.decoder.embed(torch.from_numpy(square)), side, content_hw)


@dataclass(frozen=True)
class SamPredictor:
    """SAM's embedding of one image. Converts between image coordinates and SAM's padded square."""

    embedding: Embedding
    input_side: int
    content_hw: tuple[int, int]  # The part of the square that the image fills.

    @property
    def mask_side(self) -> int:
        """m, the side of SAM's logits."""
        return 4 * self.embedding.grid_side

    def decode(self, prompts: Prompts, outputs: MaskOutputs = "single") -> Masks:
        """Decode prompts whose coordinates are normalized to the image. The logits span SAM's square."""
        extent = prompts.points.new_tensor(self.content_hw[::-1]) / self.input_side
        boxes = None if prompts.boxes is None else prompts.boxes.to(extent) * extent.repeat(2)
        return self.embedding.decode(replace(prompts, points=prompts.points * extent, boxes=boxes), outputs)

    def resize_to_image(self, logits: Tensor, size_hw: Sequence[int]) -> Tensor:
        """Convert (..., m, m) maps over SAM's square to (..., H, W) maps over the image."""
        side, (height, width) = self.input_side, self.content_hw
        if (height, width) != (side, side):
            logits = resize_bilinear(logits, (side, side))[..., :height, :width]
        return resize_bilinear(logits, size_hw)

    def resize_to_square(self, values: Tensor, side: int, fill: float) -> Tensor:
        """Convert an (h, w) map over the image to a (side, side) map over SAM's square."""
        padding = (0, self.input_side - self.content_hw[1], 0, self.input_side - self.content_hw[0])
        if any(padding):
            values = F.pad(resize_bilinear(values, self.content_hw), padding, value=fill)
        return resize_bilinear(values, (side, side))


def get_centered_box(x: float, y: float, side: float, size_hw: Sequence[int]) -> Box:
    """Return the square of this side centered on (x, y), shifted and then clipped to fit the image."""
    height, width = (min(round(side), length) for length in size_hw)
    left = min(max(round(x - width / 2), 0), size_hw[1] - width)
    top = min(max(round(y - height / 2), 0), size_hw[0] - height)
    return left, top, left + width, top + height
