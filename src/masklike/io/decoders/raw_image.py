"""The output type and the reader interface that all decoders share."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from masklike.io.read_options import ReadOptions

TRUNCATED_MESSAGE = "the file is truncated. Copy it again from its source."
_MAX_CACHED_FRAMES = 32
_MAX_CACHED_PIXELS = 130_000_000


@dataclass(frozen=True, eq=False)
class RawImage:
    """One decoded frame before intensity scaling, with the file's display metadata."""

    values: np.ndarray  # (H, W, C) samples in the file's data type.
    alpha: np.ndarray | None = None  # (H, W) opacity.
    palette: np.ndarray | None = None  # (N, 3) uint8 colors that `values` index.
    nodata: np.ndarray | None = None  # (H, W, C) bool, True for padding and missing samples.
    is_multichannel: bool = False  # The channels are independent measurements, not RGB.
    window: tuple[float, float] | None = None  # The values to display as black and white.
    channel_windows: tuple[tuple[float, float], ...] | None = None  # One per channel, in place of `window`.
    is_inverted: bool = False  # The lowest value is white.
    spacing_xy_mm: tuple[float, float] | None = None
    is_lossy: bool = False
    full_size_hw: tuple[int, int] | None = None  # Set if `values` were decoded at a reduced size.
    modality_values: np.ndarray | None = None  # DICOM's rescaled values, before any display LUT.

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.full_size_hw or (self.values.shape[0], self.values.shape[1])

    def apply_orientation(self, orientation: object) -> RawImage:
        """Apply an EXIF orientation from 1 to 8. Any other value has no effect."""
        transpose = orientation in (5, 6, 7, 8)
        row_step = -1 if orientation in (3, 4, 7, 8) else 1
        column_step = -1 if orientation in (2, 3, 6, 7) else 1

        def transform(array: np.ndarray) -> np.ndarray:
            return (array.swapaxes(0, 1) if transpose else array)[::row_step, ::column_step]

        size, spacing = self.full_size_hw, self.spacing_xy_mm
        return replace(
            self,
            values=transform(self.values),
            alpha=None if self.alpha is None else transform(self.alpha),
            nodata=None if self.nodata is None else transform(self.nodata),
            full_size_hw=size[::-1] if size and transpose else size,
            spacing_xy_mm=spacing[::-1] if spacing and transpose else spacing,
        )


def split_alpha(values: np.ndarray) -> RawImage:
    """Wrap (H, W) or (H, W, C) values. The last of 2 or 4 channels is alpha."""
    values = np.atleast_3d(values)
    return RawImage(values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else RawImage(values)


def validate_spacing(x_mm: float, y_mm: float) -> tuple[float, float] | None:
    """Return the pixel spacing, or None if it is a placeholder such as 0."""
    return (float(x_mm), float(y_mm)) if 0 < x_mm < np.inf and 0 < y_mm < np.inf else None


def get_frame_cache_size(pixel_count: int) -> int:
    """Return how many recent frames a sequential decoder keeps for threads that read out of order."""
    return min(_MAX_CACHED_FRAMES, max(4, _MAX_CACHED_PIXELS // pixel_count))


class FrameReader(Protocol):
    """An open file that may contain several frames. Not thread-safe."""

    frame_count: int

    def read_frame(self, index: int, options: ReadOptions) -> RawImage: ...

    def close(self) -> None: ...
