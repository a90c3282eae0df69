"""Options and limits for reading images and masks. Has no heavy imports, so that `--help` is fast."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from masklike.core.errors import InputError

SLICE_AXES = ("x", "y", "z", "t", "axial", "coronal", "sagittal")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for decoding images and masks. The defaults suit files from cameras, scanners and editors.

    Attributes:
        channel: Read only this zero-based channel, as a grayscale image.
        bands: Read these one to three bands as red, green and blue. Numbered from 1, as in GDAL and QGIS.
        level: Read this level of a pyramidal slide or of a GeoTIFF with overviews. 0 is the full resolution.
        page: Read only this zero-based page, slice or frame of each multi-frame file.
        intensity_range: The (low, high) values mapped to black and white in images of more than
            8 bits, instead of a range computed per image. For DICOM it replaces the file's window.
        axis: Slice volumes along x, y, z or t of the file, or axial, coronal or sagittal.
        series: The number, description or UID of a DICOM series, or the index of an OME-TIFF series.
        mask_value: The foreground of a mask file: a gray value, palette index, (R, G, B) or "all".
        max_pixels: The maximum pixel count of one image.
        max_frames: The maximum frame count of one file.
        max_voxels: The maximum value count of one volume, over all time points and channels.

    Raises:
        InputError: A value is out of range.
    """

    channel: int | None = None
    bands: tuple[int, ...] | None = None
    level: int | None = None
    page: int | None = None
    intensity_range: tuple[float, float] | None = None
    axis: str | None = None
    series: str | None = None
    mask_value: int | tuple[int, int, int] | Literal["all"] | None = None
    max_pixels: int = 250_000_000
    max_frames: int = 1_000_000
    max_voxels: int = 8_000_000_000

    def __post_init__(self) -> None:
        for name, minimum in (("channel", 0), ("page", 0), ("max_pixels", 1), ("max_frames", 1)):
            value = getattr(self, name)
            if value is not None and value < minimum:
                self._reject_value(name, f"an integer of at least {minimum}")
        if self.level is not None and self.level < 0:
            self._reject_value("level", "an integer of at least 0")
        if self.bands is not None:
            if not 1 <= len(self.bands) <= 3 or min(self.bands) < 1 or self.channel is not None:
                self._reject_value("bands", "one to three band numbers, counted from 1, and no channel")
            object.__setattr__(self, "bands", tuple(map(int, self.bands)))
        if self.max_voxels < 1:
            self._reject_value("max_voxels", "an integer of at least 1")
        if self.axis not in (None, *SLICE_AXES):
            self._reject_value("axis", f"one of {', '.join(SLICE_AXES)}")
        if self.series is not None:
            object.__setattr__(self, "series", str(self.series))
        if self.intensity_range is not None:
            bounds = tuple(map(float, self.intensity_range))
            if len(bounds) != 2 or not all(map(math.isfinite, bounds)) or bounds[0] >= bounds[1]:
                self._reject_value("intensity_range", "a low and a higher value")
            object.__setattr__(self, "intensity_range", bounds)
        if isinstance(self.mask_value, list | tuple):
            color = tuple(self.mask_value)
            if len(color) != 3 or not all(0 <= component <= 255 for component in color):
                self._reject_value("mask_value", "one number, or R,G,B up to 255")
            object.__setattr__(self, "mask_value", color)
        elif isinstance(self.mask_value, str) and self.mask_value != "all":
            self._reject_value("mask_value", "a number, R,G,B or all")

    def _reject_value(self, name: str, expected: str) -> NoReturn:
        raise InputError(f"{format_option_name(name)} is {getattr(self, name)!r}. Give {expected}.")

    @property
    def display_options(self) -> dict[str, Any]:
        """The options that are set and affect pixel values, in JSON-serializable form."""
        bounds = self.intensity_range and list(self.intensity_range)
        values: dict[str, Any] = {"channel": self.channel, "intensity_range": bounds}
        values |= {"bands": self.bands and list(self.bands), "level": self.level, "axis": self.axis}
        return {name: value for name, value in values.items() if value is not None}

    def with_defaults(self, display_options: Mapping[str, Any]) -> ReadOptions:
        """Take the `display_options` that are not set here from a concept's."""
        return replace(self, **{**display_options, **self.display_options})

    def select_bands(self, band_count: int) -> tuple[int, ...]:
        """Return the zero-based bands that `bands` or `channel` selects. A single band ignores both."""
        name, first = ("channel", 0) if self.bands is None else ("bands", 1)
        numbers = self.bands or (() if self.channel is None else (self.channel,))
        if band_count > 1 and max(numbers, default=0) - first >= band_count:
            raise InputError(
                f"it has {band_count} channels. "
                f"Choose from {first} to {band_count - 1 + first} with {format_option_name(name)}."
            )
        return tuple(number - first for number in numbers) if band_count > 1 else ()

    def check_size(self, height: int, width: int) -> None:
        """Raise `InputError` if an image is empty or exceeds `max_pixels`. Call before decoding."""
        if height < 1 or width < 1:
            raise InputError(f"it has no pixels ({width}x{height}). Give a non-empty image.")
        if height * width > self.max_pixels:
            raise InputError(
                f"it has {width}x{height} pixels, over the limit of {self.max_pixels:,}. "
                f"If you have the memory, raise {format_option_name('max_pixels')}."
            )

    def check_frame_count(self, count: int) -> None:
        """Raise `InputError` if `count` is 0 or exceeds `max_frames`."""
        if count < 1:
            raise InputError("it contains no image. Save it again from its source.")
        if count > self.max_frames:
            raise InputError(
                f"it has more than {self.max_frames:,} frames. "
                f"Split it, or raise {format_option_name('max_frames')}."
            )


def format_option_name(name: str) -> str:
    """Return the flag and field name of a `ReadOptions` field, for use in messages."""
    return f"--{name.replace('_', '-')} (ReadOptions.{name})"
