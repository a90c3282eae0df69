"""Read the physical pixel and voxel size from OME, ImageJ and Aperio metadata."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from masklike.io.decoders.raw_image import validate_spacing

# Keys are case-folded, which maps the micro sign to the Greek mu. ImageJ escapes non-ASCII characters.
_MM_PER_UNIT = {
    name: millimeters
    for millimeters, names in {
        1e-9: "pm picometer",
        1e-7: r"å \u00c5 \u212b angstrom ångström",
        1e-6: "nm nanometer",
        1e-3: r"um μm \u00b5m \u03bcm micron micrometer",
        1.0: "mm millimeter",
        10.0: "cm centimeter",
        25.4: "in inch inches",
        100.0: "dm decimeter",
        304.8: "ft foot feet",
        1e3: "m meter",
        1e6: "km kilometer",
    }.items()
    for name in names.split()
}
_SECONDS_PER_UNIT = {"ms": 1e-3, "msec": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "hour": 3600}


def read_spacing(file: Any) -> tuple[float, float] | None:
    """Return a `TiffFile`'s (x, y) spacing in millimeters. Resolution tags alone describe print size."""
    try:
        if file.is_ome:
            from defusedxml.ElementTree import fromstring

            elements = fromstring(file.ome_metadata).iterfind(".//{*}Pixels")
            (size,) = {tuple(_parse_ome_spacing(item.attrib, axis) for axis in "XY") for item in elements}
            return validate_spacing(*size)
        if file.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*([\d.]+)", file.pages.first.description)):
            return validate_spacing(float(match[1]) / 1000, float(match[1]) / 1000)
        metadata = file.imagej_metadata or {}
        x_unit, y_unit = metadata["unit"], metadata.get("yunit", metadata["unit"])
        x_resolution, y_resolution = file.pages.first.resolution
        return validate_spacing(
            parse_length_unit(x_unit) / x_resolution, parse_length_unit(y_unit) / y_resolution
        )
    except KeyError, ValueError, SyntaxError, ZeroDivisionError:  # Missing or inconsistent.
        return None


def read_stack_spacing(file: Any, series_index: int) -> tuple[tuple[float | None, ...], float | None]:
    """Return a series' (x, y, z) spacing in millimeters and time step in seconds, each None if unknown."""
    if file.is_ome:
        from defusedxml.ElementTree import fromstring

        pixels = fromstring(file.ome_metadata).findall(".//{*}Pixels")[series_index].attrib
        sizes = tuple(_get_positive(partial(_parse_ome_spacing, pixels, axis)) for axis in "XYZ")
        time_step, time_unit = pixels.get("TimeIncrement", 0), pixels.get("TimeIncrementUnit", "s")
    else:
        metadata = file.imagej_metadata or {}
        # ImageJ omits a spacing of 1, and other writers an unknown one.
        z_size = _get_positive(
            lambda: (
                abs(float(metadata["spacing"])) * parse_length_unit(metadata.get("zunit", metadata["unit"]))
            )
        )
        sizes = (*(read_spacing(file) or (None, None)), z_size)
        time_step, time_unit = metadata.get("finterval", 0), metadata.get("tunit", "sec")
    return sizes, _get_positive(lambda: float(time_step) * _SECONDS_PER_UNIT[time_unit])


def _get_positive(parse: Callable[[], float]) -> float | None:
    try:
        value = parse()
    except KeyError, ValueError:
        return None
    return value if 0 < value < float("inf") else None


def _parse_ome_spacing(pixels: dict[str, str], axis: str) -> float:
    return float(pixels[f"PhysicalSize{axis}"]) * parse_length_unit(
        pixels.get(f"PhysicalSize{axis}Unit", "um")
    )


def parse_length_unit(unit: object) -> float:
    """Return the length of a unit in millimeters. Raise `KeyError` if it is unknown."""
    name = str(unit).strip().casefold().replace("metre", "meter")
    return _MM_PER_UNIT[re.sub("(meter|micron|angstrom)s$", r"\1", name)]
