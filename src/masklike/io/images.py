"""Read image files, video frames and arrays as upright 8-bit RGB pixels."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.decoders.raw_image import RawImage
from masklike.io.decoders.still import convert_array, convert_pil_image
from masklike.io.geo import Raster, RasterWindow, open_tiff_raster
from masklike.io.geo.lazy_array import LazyArray
from masklike.io.intensity import get_full_scale, scale_to_uint8
from masklike.io.read_options import ReadOptions, format_option_name
from masklike.io.volumes.formats import has_scan_suffix, read_volume
from masklike.io.volumes.frames import decode_frame, is_read_as_volume
from masklike.io.volumes.volume import VolumeSlice

IMAGE_SUFFIXES = (
    decoders.STILL_SUFFIXES
    | decoders.ANIMATION_SUFFIXES
    | decoders.TIFF_SUFFIXES
    | decoders.DICOM_SUFFIXES
    | decoders.VIDEO_SUFFIXES
)
_CHANNEL_OPTION = format_option_name("channel")


@dataclass(frozen=True)
class Frame:
    """A reference to one frame of a video or animation, or one page of a multi-page file.

    Attributes:
        path: The file.
        index: The zero-based frame index, in display order.
    """

    path: Path
    index: int


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """The pixels and geometry of a decoded image.

    Attributes:
        pixels: (h, w, 3) uint8 upright RGB. Smaller than `size_hw` only if `min_side` allowed it.
        size_hw: The full-resolution height and width, after orientation.
        spacing_xy_mm: The width and height of a pixel in millimeters, if the file states them.
        source: The value that was passed to `read_image`.
        raster: The windows, nodata and coordinates of a source that `open_raster` accepts.
    """

    pixels: np.ndarray
    size_hw: tuple[int, int]
    spacing_xy_mm: tuple[float, float] | None = None
    source: ImageLike | None = None
    raster: Raster | None = None


type ImageLike = (
    str | os.PathLike[str] | Frame | VolumeSlice | RasterWindow | Image.Image | np.ndarray | DecodedImage
)


def read_image(
    source: ImageLike, options: ReadOptions = ReadOptions(), *, min_side: int | None = None
) -> DecodedImage:
    """Decode an image to upright 8-bit RGB.

    Args:
        source: A path, `Frame`, PIL image, or (H, W) or (H, W, C) array. A `DecodedImage` is
            returned unchanged if its resolution is sufficient, and is decoded again otherwise.
        options: The channel, page, intensity range and size limits.
        min_side: Allow a JPEG or a large raster to be reduced, with both sides at least this long.

    Returns:
        The decoded image.

    Raises:
        InputError: The source is missing, corrupt, unsupported or over a limit in `options`.
    """
    if isinstance(source, DecodedImage):
        full_side = min(source.size_hw)
        if source.source is None or min(source.pixels.shape[:2]) >= min(min_side or full_side, full_side):
            return source
        source = source.source
    if isinstance(source, VolumeSlice):
        options = replace(options, **source.slices.volume.options.display_options | options.display_options)
    with decoders.translate_read_errors(describe_source(source)):
        if isinstance(source, RasterWindow):
            pixels = source.raster.read_pixels(source.box)[0]
            return DecodedImage(pixels, pixels.shape[:2], source.raster.spacing_xy_mm, source)
        if raster := _open_raster(source, options):
            pixels = raster.read_image(min_side)
            return DecodedImage(pixels, raster.size_hw, raster.spacing_xy_mm, source, raster)
        raw_image = _select_bands(read_raw_image(source, options, min_side), options)
        pixels = _convert_to_rgb(raw_image, options)
        return DecodedImage(pixels, raw_image.size_hw, raw_image.spacing_xy_mm, source)


def open_raster(source: ImageLike, options: ReadOptions = ReadOptions()) -> Raster | None:
    """Open a GeoTIFF, a large TIFF or a pyramid's lower level, without decoding it.

    Returns:
        The raster, or None for any other source.

    Raises:
        InputError: The file is unreadable, or lacks the level or a band in `options`.
    """
    if isinstance(source, DecodedImage):
        return source.raster
    with decoders.translate_read_errors(describe_source(source)):
        return _open_raster(source, options)


def _open_raster(source: object, options: ReadOptions) -> Raster | None:
    if isinstance(source, Frame):
        return open_tiff_raster(Path(source.path), source.index, options)
    return open_tiff_raster(Path(source), None, options) if isinstance(source, str | os.PathLike) else None


def read_raw_image(source: object, options: ReadOptions, min_side: int | None = None) -> RawImage:
    """Return the upright, unscaled samples of a path, frame, PIL image or array."""
    if isinstance(source, VolumeSlice):
        return source.read_raw_image(options)
    if isinstance(source, Frame):
        return decode_frame(Path(source.path), source.index, options, min_side)
    if isinstance(source, str | os.PathLike):
        return decode_frame(Path(source), None, options, min_side)
    if isinstance(source, Image.Image):
        return convert_pil_image(source, options)
    if hasattr(source, "__array__"):
        return convert_array(np.asarray(source), options)
    raise InputError(f"it is a {type(source).__name__}. Give a path, a PIL image or an array.")


def read_channel_values(source: ImageLike, options: ReadOptions = ReadOptions()) -> np.ndarray | LazyArray:
    """Read every channel's values as stored, without the channel selection and scaling of `read_image`.

    Args:
        source: A path, `Frame`, PIL image, array or `DecodedImage`.
        options: The page and size limits.

    Returns:
        (H, W, C) upright values without alpha: rescaled for DICOM, and NaN where the file declares no data.
        Those of a large raster are read when a window is indexed.

    Raises:
        InputError: The source is unreadable.
    """
    if isinstance(source, DecodedImage):
        source = source.pixels if source.source is None else source.source
    if isinstance(source, np.ndarray) and options.channel is not None:
        return np.atleast_3d(source)
    name = describe_source(source)
    with decoders.translate_read_errors(name):
        if raster := _open_raster(source, options):
            is_lazy = raster.is_large
            return (
                LazyArray(raster.read_values, raster.size_hw, name)
                if is_lazy
                else raster.read_values(raster.box)
            )
        raw_image = read_raw_image(source, replace(options, channel=None))
    values = raw_image.values if raw_image.modality_values is None else raw_image.modality_values
    # A TIFF's palette is a display LUT, as in ImageJ. That of a PNG or GIF is a compression of its colors.
    if raw_image.palette is not None and Path(name).suffix.lower() not in decoders.TIFF_SUFFIXES:
        return raw_image.palette[values[..., 0]]
    if raw_image.nodata is not None and raw_image.nodata.any():
        return np.where(raw_image.nodata, np.float32("nan"), values)
    return values


def count_frames(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> int:
    """Return a file's frame count: 1 if `options.page` is set. Decodes no frame."""
    if options.page is not None or not decoders.may_have_several_frames(os.fspath(path)):
        return 1
    with decoders.translate_read_errors(describe_source(path)):
        if is_read_as_volume(Path(path), options):
            return len(read_volume(path, options).get_slices())
        return decoders.count_file_frames(Path(path), options)


def is_image_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has an image suffix or is a DICOM file named like IM001 or 1.2.840.7."""
    file = Path(path)
    if file.suffix.lower() in IMAGE_SUFFIXES or has_scan_suffix(file):
        return True
    lacks_suffix = not file.suffix or file.suffix[1:].isdigit()
    return lacks_suffix and file.name.upper() != "DICOMDIR" and decoders.is_dicom(file)


def describe_source(source: object) -> str:
    """Return the name of an image or mask for use in messages."""
    if isinstance(source, DecodedImage):
        source = source.source
    if isinstance(source, VolumeSlice):
        return f"slice {source.index} along {source.slices.axis} of {source.slices.volume.path}"
    if isinstance(source, Frame):
        return f"frame {source.index} of {source.path}"
    if isinstance(source, RasterWindow):
        return str(source)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Image.Image):
        return str(getattr(source, "filename", "")) or "the PIL image"
    return "the array" if isinstance(source, np.ndarray) else "the image in memory"


def _select_bands(raw_image: RawImage, options: ReadOptions) -> RawImage:
    """Apply `options.bands`. Alpha counts as the last band, as it does for `options.channel`."""
    values, alpha, nodata = raw_image.values, raw_image.alpha, raw_image.nodata
    if not options.bands or values.shape[2] == 1:
        return raw_image
    values = values if alpha is None else np.dstack([values, alpha])
    bands = options.select_bands(values.shape[2])
    nodata = None if nodata is None else nodata.take(bands, axis=2, mode="clip")
    windows = raw_image.channel_windows and tuple(raw_image.channel_windows[band] for band in bands)
    selected = replace(raw_image, values=values[..., bands], nodata=nodata, channel_windows=windows)
    return replace(selected, alpha=None, is_multichannel=True)


def _convert_to_rgb(raw_image: RawImage, options: ReadOptions) -> np.ndarray:
    values, alpha, nodata = raw_image.values, raw_image.alpha, raw_image.nodata
    if raw_image.palette is not None:
        values, nodata = raw_image.palette[values[..., 0]], None
    if options.channel is not None and (values.shape[2] > 1 or alpha is not None):
        values, alpha = _select_channel(values, alpha, options.channel), None
        nodata = None if nodata is None else np.atleast_3d(nodata.take(options.channel, axis=2, mode="clip"))
    window = raw_image.window or (None if values.dtype in (np.uint8, bool) else options.intensity_range)
    windows = raw_image.channel_windows or (window,) * raw_image.values.shape[2]
    window = windows[min(options.channel or 0, len(windows) - 1)]

    if raw_image.is_multichannel and values.shape[2] > 1:
        if values.shape[2] > 3:
            raise InputError(f"it has {values.shape[2]} channels. Choose one with {_CHANNEL_OPTION}.")
        pixels = np.zeros((*values.shape[:2], 3), np.uint8)
        for channel in range(values.shape[2]):
            plane = np.s_[..., channel, None]
            pixels[plane] = scale_to_uint8(
                values[plane], windows[channel], None if nodata is None else nodata[plane]
            )
    else:
        pixels = scale_to_uint8(values, window, nodata)
    if raw_image.is_inverted:
        pixels = 255 - pixels
    # Always copy, because callers may write to the result.
    pixels = np.concatenate([pixels] * 3, axis=2) if pixels.shape[2] == 1 else np.array(pixels, order="C")
    if nodata is not None:
        pixels[nodata.all(axis=2)] = 0
    return pixels if alpha is None else _composite_on_white(pixels, alpha)


def _select_channel(values: np.ndarray, alpha: np.ndarray | None, channel: int) -> np.ndarray:
    channels = [*np.moveaxis(values, 2, 0), *([] if alpha is None else [alpha])]
    if channel >= (count := len(channels)):
        raise InputError(f"it has {count} channels. Choose from 0 to {count - 1} with {_CHANNEL_OPTION}.")
    return channels[channel][..., None]


def _composite_on_white(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite (H, W, 3) `pixels` over white. An `alpha` that is 0 everywhere is padding and is ignored."""
    max_alpha = float(np.nanmax(alpha))
    opaque_value = 255 if alpha.dtype == np.uint8 and max_alpha > 1 else get_full_scale(max_alpha)
    if max_alpha == 0 or alpha.min() == opaque_value:
        return pixels
    if alpha.dtype != np.uint8 or opaque_value != 255:
        alpha = scale_to_uint8(alpha[..., None], (0, opaque_value))[..., 0]
    background = Image.new("RGB", pixels.shape[1::-1], "white")
    return np.array(Image.composite(Image.fromarray(pixels), background, Image.fromarray(alpha)))
