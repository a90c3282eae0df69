"""Measure the objects of one image, and summarize them by class."""

import math
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from masklike.core.result import Instance, Result
from masklike.io.measurements import large_regions
from masklike.io.measurements.channels import ChannelStatistics
from masklike.io.measurements.units import Row, convert_units, round_significant

type Spacing = tuple[float, float] | None


class ChannelValues(Protocol):
    """An (H, W, C) array, or a reader of windows of one."""

    def __getitem__(self, window: tuple[slice, slice], /) -> np.ndarray: ...


def measure_objects(
    result: Result, values: ChannelValues | None = None, spacing_xy_mm: Spacing = None
) -> list[Row]:
    """Measure each instance of a result.

    Args:
        result: The instances of one image.
        values: The image's (H, W, C) original values, from `read_channel_values`. Without them, the rows
            have no intensity columns.
        spacing_xy_mm: The width and height of a pixel. Without it, physical sizes are None.

    Returns:
        One row per instance, in order, keyed by the columns of `objects.csv`.
    """
    rows: list[Row] = []
    # From top to bottom, so that a large raster is read once.
    for number, instance in sorted(enumerate(result.instances, 1), key=lambda pair: pair[1].box[1]):
        statistics = ChannelStatistics()
        if values is not None:
            top, columns = instance.box[1], instance.window[1]
            for strip in large_regions.iterate_strips(instance.crop):
                samples = values[slice(top + strip.start, top + strip.stop), columns]
                statistics.add_samples(np.atleast_3d(samples)[instance.crop[strip]])
        rows.append(
            {
                "object": number,
                "class": instance.class_name,
                "score": round(float(instance.score), 4),
                "track_id": instance.track_id,
                **_measure_geometry(instance, spacing_xy_mm),
                **statistics.to_row(),
            }
        )
    return sorted(rows, key=itemgetter("object"))


def summarize_objects(result: Result, spacing_xy_mm: Spacing = None) -> list[Row]:
    """Return one row per class of a result, even without instances, keyed by the columns of `images.csv`."""
    rows: list[Row] = []
    for name in result.scores:
        areas = [instance.area for instance in result.instances_of(name)]
        rows.append(
            {
                "class": name,
                "objects": len(areas),
                "area_px": sum(areas),
                **convert_units("area", spacing_xy_mm and sum(areas) * math.prod(spacing_xy_mm), 2),
                "area_fraction": round_significant(sum(areas) / math.prod(result.size_hw)),
                "mean_area_px": round_significant(sum(areas) / len(areas)) if areas else None,
                "median_area_px": float(np.median(areas)) if areas else None,
            }
        )
    return rows


def _measure_geometry(instance: Instance, spacing: Spacing) -> Row:
    # Deferred, because importing SciPy takes longer than most exports.
    from masklike.io.measurements.shapes import compute_outline_scale, count_convex_pixels, find_hull_vertices

    left, top, right, bottom = map(int, instance.box)
    region, area = _compute_region(instance.crop), instance.area
    y, x = np.add(region.centroid, (top + 0.5, left + 0.5)).tolist()  # The first pixel spans 0 to 1.
    perimeter = float(region.perimeter)
    axes_px = {"major_axis": region.axis_major_length, "minor_axis": region.axis_minor_length}
    row: Row = {"area_px": area, "left": left, "top": top, "right": right, "bottom": bottom}
    row |= {"centre_x": round(x, 2), "centre_y": round(y, 2), "perimeter_px": round_significant(perimeter)}
    row |= {f"{name}_px": round_significant(length) for name, length in axes_px.items()}
    row["solidity"] = round_significant(area / count_convex_pixels(find_hull_vertices(instance.crop)))

    lengths_mm: dict[str, float | None] = dict.fromkeys(("centre_x", "centre_y", "perimeter", *axes_px))
    if spacing:
        lengths_mm |= {"centre_x": x * spacing[0], "centre_y": y * spacing[1]}
        lengths_mm["perimeter"] = perimeter * compute_outline_scale(instance.crop, spacing)
        # Relative spacing, because scikit-image's moments lose precision at extreme scales.
        scaled = (
            region if spacing[0] == spacing[1] else _compute_region(instance.crop, spacing[1] / spacing[0])
        )
        lengths_mm["major_axis"] = scaled.axis_major_length * spacing[0]
        lengths_mm["minor_axis"] = scaled.axis_minor_length * spacing[0]
    row |= convert_units("area", spacing and area * math.prod(spacing), 2)
    row |= convert_units("width", spacing and (right - left) * spacing[0], units=["mm"])
    row |= convert_units("height", spacing and (bottom - top) * spacing[1], units=["mm"])
    for name, length in lengths_mm.items():
        row |= convert_units(name, length)
    return row


def _compute_region(crop: np.ndarray, pixel_height: float = 1.0) -> Any:
    """Return scikit-image's properties of an (h, w) bool mask whose pixels are 1 wide."""
    from skimage.measure import regionprops

    if crop.size > large_regions.STRIP_PIXELS:
        return large_regions.measure_large_region(crop, pixel_height)
    return regionprops(crop.astype(np.uint8), spacing=(pixel_height, 1.0))[0]
