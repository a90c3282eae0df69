"""Decode TIFF of any bit depth, including ImageJ, OME, whole-slide and GeoTIFF files."""

import logging
import struct
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE, RawImage
from masklike.io.decoders.still import convert_pil_image
from masklike.io.decoders.tiff_frames import FrameLocation, find_frames
from masklike.io.decoders.tiff_spacing import read_spacing
from masklike.io.intensity import iter_row_blocks
from masklike.io.read_options import ReadOptions, format_option_name

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_JPEG_COMPRESSIONS = (6, 7)
_INVERTED_GRAY_PALETTE = np.arange(255, -1, -1)[:, None].repeat(3, axis=1)

# tifffile logs the damage that is raised here as an error, and Python would print it a second time.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffReader:
    """Reads a TIFF's slices and time points as frames."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        import tifffile

        self.file: Any = tifffile.TiffFile(path, _multifile=False)
        self._loaded_series: tuple[Any, np.ndarray] | None = None
        try:
            options.check_frame_count(len(self.file.pages))
            self._check_last_page()
            self.frames = find_frames(self.file, options)
            self.frame_count = len(self.frames)
            options.check_frame_count(self.frame_count)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.file.close()

    def read_frame(self, index: int, options: ReadOptions) -> RawImage:
        frame = self.frames[index]
        page = frame.keyframe
        raw_image = self._read_array_slice(frame, options) if frame.axes else self._read_pages(frame, options)
        return replace(
            raw_image,
            nodata=_find_nodata(raw_image.values, page),
            spacing_xy_mm=self._spacing,
            is_lossy=page.compression in _JPEG_COMPRESSIONS,
        ).apply_orientation(page.tags.valueof("Orientation"))

    @cached_property
    def _spacing(self) -> tuple[float, float] | None:
        return read_spacing(self.file)

    def _check_last_page(self) -> None:
        """Detect truncation, because tifffile silently stops at an offset past the end of the file."""
        handle, layout = self.file.filehandle, self.file.tiff
        handle.seek(self.file.pages.next_page_offset)
        data = handle.read(layout.offsetsize)
        if len(data) == layout.offsetsize and struct.unpack(layout.offsetformat, data)[0] >= handle.size:
            raise InputError(TRUNCATED_MESSAGE)

    def _read_array_slice(self, frame: FrameLocation, options: ReadOptions) -> RawImage:
        """Read a frame that is spread over the pages of its series."""
        options.check_size(*(frame.series.shape[frame.axes.index(axis)] for axis in "YX"))
        _check_sample_count(frame.series.size, options)
        if not self._loaded_series or self._loaded_series[0] is not frame.series:
            self._loaded_series = frame.series, frame.series.asarray(maxworkers=1)
        image_axes = [frame.axes.index(axis) for axis in "YXC" if axis in frame.axes]
        array = np.moveaxis(self._loaded_series[1], image_axes, range(-len(image_axes), 0))
        return RawImage(np.atleast_3d(array[frame.array_index]), is_multichannel=True)

    def _read_pages(self, frame: FrameLocation, options: ReadOptions) -> RawImage:
        page, pages, channel = frame.keyframe, frame.pages, options.channel
        options.check_size(page.imagelength, page.imagewidth)
        if channel and self.frame_count > 1 and len(pages) == page.samplesperpixel == 1:
            raise InputError(f"its pages have one channel. Use {format_option_name('page')}, not --channel.")
        if channel is not None and channel < len(pages) and page.samplesperpixel == 1:
            pages = [pages[channel]]
        _check_sample_count(page.size * len(pages), options)
        planes = [self._read_page(frame.series, page_index, page) for page_index in pages]
        if len(frame.pages) > 1:
            return RawImage(np.dstack(planes), is_multichannel=True)
        return _interpret_samples(planes[0], page, options)

    def _read_page(self, series: Any, page_index: int, keyframe: Any) -> np.ndarray:
        """Return one page as (H, W, samples)."""
        handle = self.file.filehandle
        if series and series.is_truncated:  # ImageJ lists only the first page of a file over 4 GB.
            handle.seek(series.dataoffset + page_index * keyframe.nbytes)
            values = handle.read_array(self.file.byteorder + series.dtype.char, keyframe.size)
        else:
            page = series[page_index] if series else keyframe
            if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > handle.size:
                raise InputError(TRUNCATED_MESSAGE)
            values = page.asarray(maxworkers=1)
        planes, depth, height, width, samples = keyframe.shaped
        if depth > 1:
            raise InputError("it stores a volume in one page. Save it with one page for each slice.")
        return np.moveaxis(values.reshape(planes, height, width, samples), 0, -1).reshape(height, width, -1)


def _check_sample_count(sample_count: int, options: ReadOptions) -> None:
    if sample_count > (limit := 4 * options.max_pixels):
        raise InputError(
            f"its channels hold over {limit:,} values. Raise {format_option_name('max_pixels')}."
        )


def _interpret_samples(samples: np.ndarray, page: Any, options: ReadOptions) -> RawImage:
    """Apply a page's photometric interpretation to its (H, W, samples) values."""
    values, alpha = _split_alpha(samples, page)
    if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
        # tifffile itself saves a bool array as white-is-zero, and it is a mask, so it is not inverted.
        is_inverted = page.photometric == _WHITE_IS_ZERO and not (values.dtype == bool and page.is_shaped)
        return RawImage(values, alpha, is_multichannel=values.shape[2] > 1, is_inverted=is_inverted)
    if page.photometric == _RGB or (page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS):
        if alpha is None and _STRAIGHT_ALPHA in page.extrasamples and _is_scientific_array(page):
            return RawImage(values, is_multichannel=True)
        return RawImage(values if options.channel is not None else values[..., :3], alpha)
    if page.photometric == _PALETTE:
        palette = read_palette(page)
        # ImageJ's inverting LUT changes only the display: a mask's foreground is still 255.
        if page.parent.is_imagej and np.array_equal(palette, _INVERTED_GRAY_PALETTE):
            return RawImage(values, alpha, is_inverted=True)
        indices = values.astype(np.uint8) if values.dtype == bool else values
        return RawImage(indices, alpha, palette)
    if page.photometric == _CMYK and values.dtype.kind == "u":
        cmyk = (values[..., :4] >> (8 * values.itemsize - 8)).astype(np.uint8)
        image = Image.frombytes("CMYK", cmyk.shape[1::-1], cmyk.tobytes())
        return replace(convert_pil_image(image, options), alpha=alpha)
    raise InputError(f"its color space ({page.photometric!r}) is not supported. Save it as gray or RGB.")


def _split_alpha(samples: np.ndarray, page: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the (H, W, C) straight (not premultiplied) colors and the (H, W) alpha, if there is one."""
    for channel, kind in enumerate(page.extrasamples, start=samples.shape[2] - len(page.extrasamples)):
        alpha = samples[..., channel]
        if kind == _PREMULTIPLIED_ALPHA or (kind == _STRAIGHT_ALPHA and not is_data_channel(alpha, page)):
            is_last = channel == samples.shape[2] - 1
            values = samples[..., :-1] if is_last else np.delete(samples, channel, axis=2)
            if kind == _PREMULTIPLIED_ALPHA and page.photometric != _PALETTE:
                _unpremultiply(values, alpha, get_opaque_value(page))
            return values, alpha
    return samples, None


def is_data_channel(alpha: np.ndarray, page: Any) -> bool:
    """Return whether a sample tagged as alpha holds measurements.

    GDAL and tifffile tag the fourth channel as alpha by default. Unlike a near-infrared band or a
    fluorescence channel, real transparency has opaque regions or few distinct values.
    """
    if not (page.is_geotiff or page.is_shaped) or alpha.dtype == bool:
        return False
    opaque_count = np.count_nonzero(alpha == get_opaque_value(page))
    if not page.is_geotiff and not _is_scientific_array(page) and opaque_count:
        return False
    if opaque_count >= 0.1 * np.count_nonzero(alpha):
        return False
    return page.axes.startswith("S") or len(np.unique(alpha[:: 1 + len(alpha) // 256])) > 16


def _is_scientific_array(page: Any) -> bool:
    """Return whether tifffile saved the page from an array that is not laid out as an 8-bit photo."""
    return page.is_shaped and not page.is_geotiff and (page.axes.startswith("S") or page.bitspersample > 8)


def get_opaque_value(page: Any) -> float:
    return 1.0 if page.dtype.kind == "f" else 2**page.bitspersample - 1


def _unpremultiply(values: np.ndarray, alpha: np.ndarray, opaque_value: float) -> None:
    """Divide (H, W, C) `values` by their (H, W) opacity in place."""
    for rows in iter_row_blocks(values):
        opacity = alpha[rows, :, None] / opaque_value
        straight = values[rows] / np.where(opacity > 0, opacity, 1)
        values[rows] = straight if values.dtype.kind == "f" else straight.round().clip(max=opaque_value)


def _find_nodata(values: np.ndarray, page: Any) -> np.ndarray | None:
    """Return where `values` equal GDAL's nodata value. 8-bit values are not scaled, so they need none."""
    nodata_value = read_nodata_value(page)
    is_unneeded = nodata_value is None or values.dtype in (np.uint8, bool)
    return None if is_unneeded else match_nodata(values, nodata_value or 0)


def read_palette(page: Any) -> np.ndarray:
    """Return a page's (N, 3) uint8 colors."""
    return np.asarray(page.colormap.T >> (8 if page.colormap.max() > 255 else 0), np.uint8)


def read_nodata_value(page: Any) -> float | None:
    try:
        return float(page.tags.valueof("GDAL_NODATA", "").strip("\0").replace(",", "."))
    except ValueError:
        return None


def match_nodata(values: np.ndarray, nodata_value: float) -> np.ndarray:
    """Return where `values` equal `nodata_value`."""
    if values.dtype.kind in "iu" and nodata_value.is_integer():
        return np.asarray(values == int(nodata_value))
    # The tag is decimal text, which some writers round.
    tolerance = 1e-6 * abs(nodata_value) if values.dtype.kind == "f" else 0
    return (values >= np.float64(nodata_value - tolerance)) & (values <= np.float64(nodata_value + tolerance))
