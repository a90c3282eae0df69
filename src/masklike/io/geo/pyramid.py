"""Find the resolution levels and the validity masks of a TIFF frame."""

from typing import Any

from masklike.io.decoders.tiff_frames import FrameLocation


def find_levels(file: Any, frame: FrameLocation, frame_count: int) -> list[list[Any]]:
    """Return each level's pages, one per channel, from the full resolution down."""
    if frame.series and (frame.series.is_pyramidal or frame_count > 1 or len(frame.pages) > 1):
        return [[level[index] for index in frame.pages] for level in frame.series.levels]
    base = frame.series[frame.pages[0]] if frame.series else frame.keyframe
    pages_by_width = {
        page.imagewidth: page
        for page in (_list_pages(file) if frame_count == 1 else ())
        if (page.is_reduced or page.is_tiled) and not page.is_mask and _is_reduction(page, frame.keyframe)
    }
    return [[base], *([pages_by_width[width]] for width in sorted(pages_by_width, reverse=True))]


def find_mask_page(file: Any, page: Any) -> Any | None:
    """Return the page that GDAL stores as the validity mask of `page`."""
    size = page.imagelength, page.imagewidth
    return next((x for x in _list_pages(file) if x.is_mask and (x.imagelength, x.imagewidth) == size), None)


def compute_downsampling(base_length: int, length: int, is_georeferenced: bool) -> float:
    """Return the level 0 pixels per pixel of a level, along one axis.

    GDAL stretches an overview over the whole extent. A slide is reduced by an integer, and then cropped.
    """
    factor = round(base_length / length)
    is_integer = not is_georeferenced and abs(base_length / factor - length) < 1
    return factor if is_integer else base_length / length


def _list_pages(file: Any) -> list[Any]:
    return [page.aspage() for page in (*file.pages, *(file.pages.first.pages or ()))]


def _is_reduction(page: Any, base: Any) -> bool:
    scale = page.imagewidth / base.imagewidth
    has_same_aspect = (
        abs(page.imagelength - scale * base.imagelength) <= 1 + base.imagelength / base.imagewidth
    )
    has_same_samples = (page.dtype, page.samplesperpixel) == (base.dtype, base.samplesperpixel)
    return bool(scale < 1 and has_same_aspect and has_same_samples)
