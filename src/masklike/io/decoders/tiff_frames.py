"""Map a TIFF's pages to frames, excluding thumbnails, pyramid levels, slide labels and mask pages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from masklike.io.read_options import ReadOptions

# The tifffile flags of formats whose metadata groups pages into series.
_SERIES_FORMATS = frozenset({"imagej", "ome", "shaped", "svs", "ndpi", "scn", "bif", "qpi", "philips", "lsm"})
_AUXILIARY_SERIES = frozenset({"thumbnail", "label", "macro", "overview", "map", "probability"})
_MAX_COMPARED_PIXELS = 64_000_000
_MIN_THUMBNAIL_CORRELATION = 0.95


@dataclass(frozen=True, slots=True)
class FrameLocation:
    """Where one frame's samples are stored."""

    series: Any  # None if `pages` holds a page instead of indices into a series.
    pages: list[Any]  # One page per channel. Empty if `array_index` is set.
    # If pages are not YX planes: the series' axes, and the frame's index along all but Y, X and C.
    axes: str = ""
    array_index: tuple[int, ...] = ()

    @property
    def keyframe(self) -> Any:
        return self.series.keyframe if self.series else self.pages[0]


def find_frames(file: Any, options: ReadOptions) -> list[FrameLocation]:
    """Return the frames of a `TiffFile` in file order."""
    all_series = file.series if _SERIES_FORMATS & file.flags else []
    # An OME file may describe pages that are in other files. In that case, ignore the series.
    if not all_series or (file.is_ome and any(s.kind == "generic" or None in s.pages for s in all_series)):
        frames = [FrameLocation(None, [page.aspage()]) for page in file.pages]
        if file.pages.first.is_reduced:  # TIFF/EP stores the full image in a SubIFD of its thumbnail.
            frames += [FrameLocation(None, [page.aspage()]) for page in file.pages.first.pages or ()]
    else:
        is_slide = not (file.is_imagej or file.is_shaped)
        main_series = [s for s in all_series if not (is_slide and _is_auxiliary(s))] or all_series
        frames = [frame for series in main_series for frame in _iter_series_frames(series, options)]
    main_frames = [frame for frame in frames if not (frame.keyframe.is_reduced or frame.keyframe.is_mask)]
    return _drop_unflagged_thumbnails(main_frames or frames[:1], options)


def _is_auxiliary(series: Any) -> bool:
    return series.name.lower().removesuffix(" image") in _AUXILIARY_SERIES


def _iter_series_frames(series: Any, options: ReadOptions) -> Iterator[FrameLocation]:
    if axes := _get_transposed_axes(series):
        shape = [size for axis, size in zip(axes, series.shape, strict=True) if axis not in "YXC"]
        options.check_frame_count(math.prod(shape))
        yield from (FrameLocation(series, [], axes, index) for index in np.ndindex(*shape))
        return
    page_count = series.size // series.keyframe.size
    options.check_frame_count(page_count)
    # The leading axes count pages, and the others lie within a page.
    page_axis_count = next(n for n in range(series.ndim) if math.prod(series.shape[:n]) == page_count)
    indices = np.arange(page_count).reshape(series.shape[:page_axis_count])
    channel_axis = series.axes.find("C", 0, page_axis_count)
    indices = np.moveaxis(indices, channel_axis, -1) if channel_axis >= 0 else indices[..., None]
    for pages in indices.reshape(-1, indices.shape[-1]).tolist():
        yield FrameLocation(series, pages)


def _get_transposed_axes(series: Any) -> str | None:
    """Return the axes of an array that tifffile saved with pages that are not YX planes, else None.

    By default, tifffile saves an (H, W, C) array as H pages of W x C pixels unless C is 3 or 4.
    """
    if series.kind != "shaped" or series.keyframe.samplesperpixel > 1 or series.ndim < 3:
        return None
    axes: str = series.axes
    *_, height, width, channel_count = series.shape
    if axes.endswith("QYX"):  # The file names no axes.
        min_side = min(height, width)
        is_channel_axis = channel_count <= 8 < min_side or 10 * channel_count <= min_side
        return axes[:-3] + "YXC" if is_channel_axis else None
    is_transposed = "Y" in axes and "X" in axes and not axes.endswith("YX")
    return (axes if "C" in axes else axes.replace("S", "C")) if is_transposed and channel_count > 1 else None


def _drop_unflagged_thumbnails(frames: list[FrameLocation], options: ReadOptions) -> list[FrameLocation]:
    """Drop pages that are downscaled copies of an adjacent page or of the first one."""
    if any(frame.axes or len(frame.pages) > 1 for frame in frames):
        return frames
    pages = [frame.keyframe for frame in frames]
    return [
        frame
        for index, frame in enumerate(frames)
        if (frame.series and frame.series.size > pages[index].size)
        or not any(
            _is_downscaled_copy(pages[index], pages[other], options)
            for other in sorted({0, max(0, index - 1), min(index + 1, len(pages) - 1)})
        )
    ]


def _is_downscaled_copy(page: Any, original: Any, options: ReadOptions) -> bool:
    scale = page.imagewidth / max(1, original.imagewidth)
    if not 0 < scale <= 0.51 or abs(page.imagelength - scale * original.imagelength) > 1.5:
        return False
    if original.imagelength * original.imagewidth > min(_MAX_COMPARED_PIXELS, options.max_pixels):
        return bool(original.is_tiled)  # Too large to decode for a comparison: assume a pyramid.
    import cv2

    small, large = _read_gray(page), _read_gray(original)
    for interpolation in (cv2.INTER_AREA, cv2.INTER_NEAREST):
        resized = cv2.resize(large, small.shape[::-1], interpolation=interpolation)
        # Blurring hides the differences between resampling filters.
        first, second = (cv2.blur(values, (3, 3)).ravel() for values in (small, resized))
        if np.ptp(first) and np.ptp(second) and np.corrcoef(first, second)[0, 1] > _MIN_THUMBNAIL_CORRELATION:
            return True
    return False


def _read_gray(page: Any) -> np.ndarray:
    """Return the (H, W) float32 mean of a page's samples."""
    return np.asarray(page.asarray(maxworkers=1).reshape(page.shaped).mean((0, 1, 4), np.float32))
