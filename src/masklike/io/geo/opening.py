"""Decide whether a TIFF is read as a `Raster`, and collect its metadata."""

import math
import os
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.decoders import is_tiff, validate_index
from masklike.io.decoders.tiff import read_nodata_value, read_palette
from masklike.io.decoders.tiff_frames import find_frames
from masklike.io.decoders.tiff_spacing import read_spacing
from masklike.io.geo.gdal import GdalWindowReader, import_rasterio, open_dataset
from masklike.io.geo.georeference import Georeference
from masklike.io.geo.pyramid import compute_downsampling, find_levels, find_mask_page
from masklike.io.geo.raster import Raster
from masklike.io.geo.tiff_windows import TiffWindowReader, WindowReader
from masklike.io.read_options import ReadOptions, format_option_name

LARGE_PIXELS = 4096**2  # A GeoTIFF or tiled TIFF with more is segmented block by block.
WINDOWED_LIMIT_RATIO = 4  # The pixel limit of such a raster, relative to `ReadOptions.max_pixels`.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG_COMPRESSIONS = (6, 7)
_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION = 33550, 33922, 34264


def open_tiff_raster(path: Path, index: int | None, options: ReadOptions) -> Raster | None:
    """Open a frame of a GeoTIFF, a large TIFF or a pyramid's lower level. Return None for any other file."""
    if not is_tiff(path):
        return None
    status = path.stat()
    fingerprint = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _open_cached(path.absolute(), index, options, fingerprint)


@lru_cache(maxsize=32)
def _open_cached(path: Path, index: int | None, options: ReadOptions, _key: object) -> Raster | None:
    import tifffile

    with tifffile.TiffFile(path, _multifile=False) as file:
        if not file.pages:
            return None
        first: Any = file.pages.first
        is_geotiff = first.is_geotiff or _has_transform(first) or read_nodata_value(first) is not None
        if not (is_geotiff or options.level or _is_large(first, is_geotiff)):
            return None
        options.check_frame_count(len(file.pages))
        frames = find_frames(file, options)
        if index is None:
            index = options.page if len(frames) > 1 else 0
        frame = frames[validate_index(index, len(frames))]
        if frame.axes or not _is_supported(frame.keyframe, is_geotiff):
            return None
        levels = find_levels(file, frame, len(frames))
        level = (options.level or 0) if len(levels) > 1 else 0
        if not (is_geotiff or level or _is_large(frame.keyframe, is_geotiff)):
            return None
        return _create_raster(path, file, levels, level, options, is_geotiff)


def _create_raster(
    path: Path, file: Any, levels: Sequence[list[Any]], level: int, options: ReadOptions, is_geotiff: bool
) -> Raster:
    sizes = [(pages[0].keyframe.imagelength, pages[0].keyframe.imagewidth) for pages in levels]
    _check_level(sizes, level, options)
    base, page, size_hw = levels[0][0].keyframe, levels[level][0].keyframe, sizes[level]
    if not (is_large := _is_large(page, is_geotiff)):
        options.check_size(*size_hw)
    nodata_value = read_nodata_value(file.pages.first)
    fill_value = nodata_value if nodata_value is not None and _can_hold(page.dtype, nodata_value) else 0
    tiff_reader = TiffWindowReader(path, levels[level], fill_value)
    _check_segment_size(tiff_reader, page, options)
    factors_xy = (
        compute_downsampling(sizes[0][1], size_hw[1], is_geotiff),
        compute_downsampling(sizes[0][0], size_hw[0], is_geotiff),
    )

    reader: WindowReader = tiff_reader
    georeference, color_bands, spacing = None, None, read_spacing(file)
    spacing = spacing and (spacing[0] * factors_xy[0], spacing[1] * factors_xy[1])
    if _has_transform(file.pages.first) and _can_use_gdal(path):
        with open_dataset(path) as dataset:
            georeference = Georeference.from_dataset(dataset) if dataset.shape == sizes[0] else None
            # GDAL opens the file or URL that this metadata names as soon as it looks for overviews or masks.
            if not dataset.tags(ns="OVERVIEWS"):
                color_bands = _find_color_bands(dataset)
                is_first_page = len(levels[level]) == 1 and levels[level][0].offset == file.pages.first.offset
                reader = GdalWindowReader(path, page.dtype) if is_first_page else reader
    if georeference:
        georeference = georeference.scale_pixels(factors_xy)
        spacing = georeference.measure_spacing(size_hw)

    band_count = len(levels[level]) * page.samplesperpixel
    alpha_bands = [i for i, kind in enumerate(base.extrasamples, band_count - len(base.extrasamples)) if kind]
    if base.photometric in (_RGB, _YCBCR):
        color_bands = color_bands or (0, 1, 2)
    bands = (
        options.select_bands(band_count)
        or color_bands
        or _get_default_bands(band_count, alpha_bands, is_geotiff)
    )
    mask_page = find_mask_page(file, page) if is_geotiff else None
    return Raster(
        size_hw=size_hw,
        is_large=is_large,
        downsampling_xy=factors_xy,
        spacing_xy_mm=spacing,
        georeference=georeference,
        band_count=band_count,
        bands=bands,
        options=options,
        page=base,
        reader=reader,
        mask_reader=None if mask_page is None else TiffWindowReader(path, [mask_page]),
        overviews=[(sizes[i], TiffWindowReader(path, levels[i])) for i in range(level + 1, len(levels))],
        nodata_value=nodata_value,
        tagged_alpha_band=alpha_bands[0] if alpha_bands else None,
        is_rgb=bands == color_bands,
        is_inverted=base.photometric == _WHITE_IS_ZERO,
        palette=read_palette(base) if base.photometric == _PALETTE else None,
    )


def _has_transform(page: Any) -> bool:
    return _TRANSFORMATION in page.tags or (_PIXEL_SCALE in page.tags and _TIE_POINTS in page.tags)


def _is_large(page: Any, is_geotiff: bool) -> bool:
    """A TIFF in strips may be a photo of one object, so it is decoded whole up to the default limit."""
    limit = LARGE_PIXELS if is_geotiff or page.is_tiled else ReadOptions.max_pixels
    return bool(page.imagelength * page.imagewidth > limit)


def _is_supported(page: Any, is_geotiff: bool) -> bool:
    is_jpeg = page.photometric == _YCBCR and page.compression in _JPEG_COMPRESSIONS
    has_known_colors = is_jpeg or page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE)
    is_upright = is_geotiff or page.tags.valueof("Orientation", 1) == 1  # GDAL ignores the orientation.
    is_real = page.dtype is not None and page.dtype.kind in "buif"
    return bool(has_known_colors and is_upright and is_real and page.imagedepth == 1 and page.size)


def _can_hold(dtype: np.dtype, value: float) -> bool:
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < abs(value) < math.inf
    return dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _can_use_gdal(path: Path) -> bool:
    """Return False, with a warning, if the pixels must be read without their georeference."""
    try:
        import_rasterio("The pixel size and position of a GeoTIFF")
    except InputError as error:
        warnings.warn(str(error), MasklikeWarning, stacklevel=1)
        return False
    if path.as_posix().startswith("/vsi") or os.fsencode(path).decode(errors="ignore") != str(path):
        raise InputError("GDAL cannot open a path that starts with /vsi or is not UTF-8. Rename it.")
    return True


def _find_color_bands(dataset: Any) -> tuple[int, ...] | None:
    names = [interpretation.name for interpretation in dataset.colorinterp]
    colors = ("red", "green", "blue")
    return tuple(map(names.index, colors)) if set(colors) <= set(names) else None


def _get_default_bands(band_count: int, alpha_bands: Sequence[int], is_geotiff: bool) -> tuple[int, ...]:
    bands = tuple(band for band in range(band_count) if band not in alpha_bands) or (0,)
    if len(bands) > 3:
        option = format_option_name("bands")
        if not is_geotiff:
            raise InputError(f"it has {len(bands)} channels. Choose up to three with {option}, or --channel.")
        message = f"A GeoTIFF has {len(bands)} bands and no colors. Using 1, 2 and 3; choose with {option}."
        warnings.warn(message, MasklikeWarning, stacklevel=1)
    return bands[:3]


def _check_level(sizes: Sequence[tuple[int, int]], level: int, options: ReadOptions) -> None:
    limit, option = WINDOWED_LIMIT_RATIO * options.max_pixels, format_option_name("level")
    if level >= len(sizes):
        raise InputError(f"it has {len(sizes)} levels. Choose one from 0 to {len(sizes) - 1} with {option}.")
    if math.prod(sizes[level]) > limit:
        remedy = f"If you have the memory, raise {format_option_name('max_pixels')}."
        for index, (height, width) in enumerate(sizes):
            if height * width <= limit:
                remedy = f"Set {option} to {index} ({width}x{height}) or higher. {remedy}"
                break
        height, width = sizes[level]
        raise InputError(f"it has {width}x{height} pixels, over the limit of {limit:,} for rasters. {remedy}")


def _check_segment_size(reader: TiffWindowReader, page: Any, options: ReadOptions) -> None:
    height, width = reader.segment_hw
    if height * width * page.shaped[-1] > 4 * options.max_pixels:
        raise InputError(
            f"it is compressed in parts of {width}x{height} pixels, which are too large to decode. "
            f"Save it with tiles, or raise {format_option_name('max_pixels')}."
        )
