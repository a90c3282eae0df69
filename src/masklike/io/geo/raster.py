"""One level of a GeoTIFF or slide: its samples, nodata and 8-bit pixels, for any window."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from masklike.io.decoders.tiff import get_opaque_value, is_data_channel, match_nodata
from masklike.io.geo.georeference import Georeference
from masklike.io.geo.tiff_windows import Box, WindowReader
from masklike.io.intensity import compute_window, scale_to_uint8
from masklike.io.read_options import ReadOptions

STRIP_PIXELS = 8_000_000  # The most that is held at the file's bit depth.
_MIN_OVERVIEW_SIDE, _MAX_OVERVIEW_PIXELS = 1024, 16_000_000
_SAMPLE_PIXELS = 2_000_000
_SAMPLE_RUN = 64  # Adjacent pixels, from which `compute_window` estimates the noise.


@dataclass(frozen=True, eq=False, kw_only=True)
class Raster:
    """A lazily read image. Thread-safe, and holds no file handle.

    Attributes:
        size_hw: The height and width of the level.
        is_large: It is segmented block by block, and should not be decoded whole.
        downsampling_xy: The level 0 pixels per pixel of the level.
        spacing_xy_mm: The width and height of a pixel, if known.
        georeference: The level's position in the world, if known.
        band_count: The number of bands in the file, including alpha.
        bands: The one to three zero-based bands that become the pixels.
    """

    size_hw: tuple[int, int]
    is_large: bool
    downsampling_xy: tuple[float, float]
    spacing_xy_mm: tuple[float, float] | None
    georeference: Georeference | None
    band_count: int
    bands: tuple[int, ...]
    options: ReadOptions
    page: Any = field(repr=False)  # tifffile's, for its attributes only: its file is closed.
    reader: WindowReader
    mask_reader: WindowReader | None = None  # GDAL's internal mask: 0 is nodata.
    overviews: Sequence[tuple[tuple[int, int], WindowReader]] = ()  # The lower levels, with their sizes.
    nodata_value: float | None = None
    tagged_alpha_band: int | None = None
    is_rgb: bool = False  # The bands share one intensity window.
    is_inverted: bool = False
    palette: np.ndarray | None = None

    @property
    def box(self) -> Box:
        """The window that covers the raster."""
        return 0, 0, self.size_hw[1], self.size_hw[0]

    @property
    def may_have_nodata(self) -> bool:
        """Whether the file declares nodata, a mask or transparency, or can hold NaN."""
        is_declared = self.nodata_value is not None or self.mask_reader or self.alpha_band is not None
        return bool(is_declared or self.page.dtype.kind == "f")

    @cached_property
    def alpha_band(self) -> int | None:
        """The transparency band. A band that is tagged as such may hold measurements instead."""
        if (band := self.tagged_alpha_band) is None or band in self.bands:
            return None
        sample = np.concatenate(
            [self._sample_runs(self.reader.read_samples(x, [band])) for x in self._strips]
        )
        return None if is_data_channel(sample[..., 0], self.page) else band

    @cached_property
    def intensity_windows(self) -> list[tuple[float, float] | None]:
        """The (low, high) of each of `bands`, from the valid pixels of the whole raster."""
        if self.page.dtype in (np.uint8, bool) or self.palette is not None:
            return [(0, 1) if self.page.dtype == bool else None] * len(self.bands)
        if self.options.intensity_range:
            return [self.options.intensity_range] * len(self.bands)
        groups = [slice(None)] if self.is_rgb else [slice(i, i + 1) for i in range(len(self.bands))]
        samples: list[list[np.ndarray]] = [[] for _ in groups]
        for box in self._strips:
            values, is_missing, _ = self._read_bands(box)
            for group, sample in zip(groups, samples, strict=True):
                is_valid = ~is_missing[..., group].any(axis=2)
                valid = values[..., group] if is_valid.all() else values[..., group][is_valid]
                sample += [self._sample_runs(valid)] if valid.size else []
        windows: list[tuple[float, float] | None] = [
            compute_window(np.concatenate(sample)) if sample else (0, 1) for sample in samples
        ]
        return windows * (len(self.bands) // len(groups))

    def read_pixels(self, box: Box, reduction: float = 1) -> tuple[np.ndarray, np.ndarray | None]:
        """Read a window with the raster's intensity window, in memory proportional to the output.

        Returns:
            (h / reduction, w / reduction, 3) uint8, and the full-resolution (h, w) nodata mask or None.
        """
        left, top, right, bottom = box
        size_hw, nodata = (bottom - top, right - left), None
        pixels = np.empty((*(max(1, round(length / reduction)) for length in size_hw), 3), np.uint8)
        for strip, rows in split_rows(box, len(pixels)):
            strip_pixels, strip_nodata = self._convert_window(strip)
            pixels[rows] = _resize_area(strip_pixels, pixels[rows].shape[:2])
            if strip_nodata.any():
                nodata = np.zeros(size_hw, bool) if nodata is None else nodata
                nodata[strip[1] - top : strip[3] - top] = strip_nodata
        return pixels, nodata

    def read_image(self, min_side: int | None = None) -> np.ndarray:
        """Return all (H, W, 3) uint8 pixels or, of a large raster with `min_side`, a reduced copy."""
        if not (self.is_large and min_side):
            self.options.check_size(*self.size_hw)
            return self.read_pixels(self.box)[0]
        reduction = min(self.size_hw) // max(min_side, _MIN_OVERVIEW_SIDE)
        min_reduction = math.isqrt(math.prod(self.size_hw) // _MAX_OVERVIEW_PIXELS)
        return self._read_overview(max(1, reduction, min_reduction)).copy()

    def read_nodata_mask(self, box: Box) -> np.ndarray:
        """Return (h, w) bool: True where every one of `bands` is missing, masked or transparent."""
        if not self.may_have_nodata:
            return np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        return np.concatenate([_all_bands(self._read_bands(strip)[1]) for strip, _ in split_rows(box)])

    def read_values(self, box: Box) -> np.ndarray:
        """Return the (h, w, C) samples of every band but alpha: floats with NaN if there is nodata."""
        bands = [band for band in range(self.band_count) if band != self.alpha_band]
        values = self.reader.read_samples(box, bands)
        if self.nodata_value is None:
            return values
        return np.where(match_nodata(values, self.nodata_value), np.float32("nan"), values)

    @lru_cache(maxsize=2)  # noqa: B019  # A run shows a raster several times, and reducing it takes seconds.
    def _read_overview(self, reduction: int) -> np.ndarray:
        size_hw = tuple(max(1, length // reduction) for length in self.size_hw)
        # The stored overviews of a raster with nodata may have it averaged in.
        levels = [(self.size_hw, self.reader), *(() if self.may_have_nodata else self.overviews)]
        (height, width), reader = [level for level in levels if level[0] >= size_hw][-1]
        pixels = np.empty((*size_hw, 3), np.uint8)
        for strip, rows in split_rows((0, 0, width, height), len(pixels)):
            pixels[rows] = _resize_area(self._convert_window(strip, reader)[0], pixels[rows].shape[:2])
        return pixels

    @property
    def _strips(self) -> list[Box]:
        return [strip for strip, _ in split_rows(self.box)]

    def _sample_runs(self, values: np.ndarray) -> np.ndarray:
        """Return evenly spaced (n, run, C) runs of (..., C) values, a bounded total for all strips."""
        flat = values.reshape(-1, values.shape[-1])
        # A small raster is not sampled. An odd step avoids taking the same columns of every row.
        step = (math.prod(self.size_hw) // _SAMPLE_PIXELS | 1) if self.is_large else 1
        run = _SAMPLE_RUN if self.is_large else self.size_hw[1]
        if len(flat) % run:
            flat = np.concatenate([flat, np.resize(flat[:run], (-len(flat) % run, flat.shape[1]))])
        return flat.reshape(-1, run, flat.shape[1])[::step].copy()

    def _read_bands(
        self, box: Box, reader: WindowReader | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the (h, w, C) samples of `bands`, where they are missing, and the (h, w, 1) alpha."""
        alpha_bands = [] if self.alpha_band is None else [self.alpha_band]
        samples = (reader or self.reader).read_samples(box, [*self.bands, *alpha_bands])
        values, alpha = samples[..., : len(self.bands)], samples[..., -1:] if alpha_bands else None
        is_missing = ~np.isfinite(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
        if self.nodata_value is not None:
            is_missing |= match_nodata(values, self.nodata_value)
        if self.mask_reader:
            is_missing |= self.mask_reader.read_samples(box, [0]) == 0
        if alpha is not None:
            is_missing |= alpha == 0
        return values, is_missing, alpha

    def _convert_window(self, box: Box, reader: WindowReader | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the (h, w, 3) uint8 pixels and the (h, w) nodata mask."""
        values, is_missing, alpha = self._read_bands(box, reader)
        if self.palette is not None:
            pixels = self.palette.take(values[..., 0], axis=0, mode="clip")
        else:
            planes = [scale_to_uint8(values[..., i, None], x) for i, x in enumerate(self.intensity_windows)]
            planes = planes * 3 if len(planes) == 1 else [*planes, np.zeros_like(planes[0])][:3]
            pixels = np.concatenate(planes, axis=2)
        pixels = 255 - pixels if self.is_inverted else pixels
        nodata = _all_bands(is_missing)
        if nodata.any():
            pixels[nodata] = 0
        if alpha is not None:  # Transparency is white, as in every other format.
            transparency = 1 - scale_to_uint8(alpha, (0, get_opaque_value(self.page))) / np.float32(255)
            pixels += (transparency * (255 - pixels)).round().astype(np.uint8)
        return pixels, nodata


@dataclass(frozen=True)
class RasterWindow:
    """A part of a raster, which `read_image` reads with the raster's intensity window."""

    raster: Raster
    box: Box
    name: str

    def __str__(self) -> str:
        return f"{self.name} at {','.join(map(str, self.box))}"


def split_rows(box: Box, output_height: int | None = None) -> Iterator[tuple[Box, slice]]:
    """Partition a box into strips of about `STRIP_PIXELS`. Yield each with its rows in a resized copy."""
    left, top, right, bottom = box
    output_height = output_height or bottom - top
    strip_count = min(output_height, math.ceil((bottom - top) * (right - left) / STRIP_PIXELS))
    for start, stop in pairwise(index * output_height // strip_count for index in range(strip_count + 1)):
        strip_top, strip_bottom = (top + row * (bottom - top) // output_height for row in (start, stop))
        yield (left, strip_top, right, strip_bottom), slice(start, stop)


def _all_bands(flags: np.ndarray) -> np.ndarray:
    """Return `flags.all(axis=2)`, which NumPy computes ten times slower for a short last axis."""
    return np.asarray(np.logical_and.reduce([flags[..., band] for band in range(flags.shape[2])]))


def _resize_area(pixels: np.ndarray, size_hw: Sequence[int]) -> np.ndarray:
    import cv2

    if pixels.shape[:2] == tuple(size_hw):
        return pixels
    return np.asarray(cv2.resize(pixels, (size_hw[1], size_hw[0]), interpolation=cv2.INTER_AREA))
