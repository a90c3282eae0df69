"""Read GeoJSON polygons, in world coordinates or in QuPath's pixel coordinates, as instances."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.result import Instance
from masklike.io.annotations.documents import load_json, parse_class_name, parse_color, translate_parse_errors
from masklike.io.geo import Raster
from masklike.io.geo.gdal import import_rasterio, transform_points
from masklike.io.geo.georeference import WGS84
from masklike.io.geo.world_files import check_no_world_file
from masklike.io.instance_labels import intersect_boxes, trim_instance

MAX_MASK_BYTES = 2 << 30
_MAX_COORDINATE = 1e9  # In pixels. GDAL rasterizes in 32-bit integers.
_CRS_CODE = re.compile(r"(?:^|[:/])(EPSG|ESRI|IGNF|IAU_2015)(?:[:/][\d.]*)?[:/](\w+)$", re.IGNORECASE)
_QUPATH_KEYS = ("objectType", "object_type", "isLocked")

type Polygon = list[np.ndarray]  # The (N, 2) outer ring, then the holes.


@dataclass(frozen=True, eq=False)
class _Feature:
    polygons: list[Polygon]
    definition: ClassDefinition  # Its name is "" if the feature is unclassified.
    object_type: str | None  # Set by QuPath only.


def is_geojson_file(source: object) -> bool:
    """Return whether `source` is a path with a GeoJSON suffix."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".geojson", ".json")


def read_geojson_instances(
    path: str | os.PathLike[str], image: object, size_hw: tuple[int, int], raster: Raster | None
) -> tuple[list[Instance], tuple[ClassDefinition, ...]]:
    """Rasterize each feature as one instance, which has the pixels whose centers lie inside it.

    Args:
        path: The GeoJSON file.
        image: The annotated image.
        size_hw: Its height and width.
        raster: The image, if it has a georeference or is a pyramid's lower level.

    Returns:
        The instances inside the image, with the class name "" if they are unclassified, and the classes.

    Raises:
        InputError: The file is malformed, or none of its polygons covers a pixel.
    """
    rasterio = import_rasterio("GeoJSON")
    with translate_parse_errors(Path(path)):
        document, skipped = load_json(Path(path)), Counter[str]()
        features = _drop_regions(list(_parse_features(document, skipped)), skipped)
        if not features:
            raise InputError("it holds no polygon. Draw the objects as polygons, and export them as GeoJSON.")
        rings = [ring for feature in features for polygon in feature.polygons for ring in polygon]
        crs = document.get("crs") if isinstance(document, dict) else None
        crs_name = crs and crs["properties"]["name"]
        is_qupath = any(feature.object_type is not None for feature in features)
        if crs_name or not is_qupath:
            check_no_world_file(image, raster)
        points, system = _convert_to_pixels(np.concatenate(rings), crs_name or None, is_qupath, raster)
        for ring, pixels in zip(rings, np.split(points, np.cumsum([len(x) for x in rings])), strict=False):
            ring[:] = pixels
        with rasterio.Env():
            instances = list(_rasterize_features(features, size_hw))
        if not instances:
            raise InputError(
                f"none of its polygons covers a pixel of the image when read as {system}. "
                "Check that it belongs to this image, and save it with its coordinate system."
            )
    for reason, count in skipped.items():
        warnings.warn(
            f"Skipped {count:,} of the features in {path}: {reason}.", MasklikeWarning, stacklevel=2
        )
    definitions = {feature.definition.name: feature.definition for feature in features}
    return instances, tuple(definition for name, definition in definitions.items() if name)


def _parse_features(node: Any, skipped: Counter[str]) -> Iterator[_Feature]:
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _parse_features(child, skipped)
        return
    is_feature = node["type"] == "Feature"
    properties = (node.get("properties") if is_feature else None) or {}
    if polygons := list(_parse_polygons(node["geometry"] if is_feature else node)):
        is_qupath = any(key in properties for key in _QUPATH_KEYS)
        is_qupath = is_qupath or isinstance(properties.get("classification"), dict)
        object_type = str(properties.get("objectType") or properties.get("object_type") or "")
        yield _Feature(polygons, _parse_class(properties), object_type if is_qupath else None)
    else:
        skipped["they are not polygons"] += 1
    yield from _parse_features(properties.get("childObjects") or [], skipped)


def _parse_polygons(geometry: Any) -> Iterator[Polygon]:
    kind = geometry and geometry["type"]
    if kind == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _parse_polygons(member)
    elif kind in ("Polygon", "MultiPolygon"):
        for rings in [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]:
            polygon = [np.array([(x, y) for x, y, *_ in ring], np.float64).reshape(-1, 2) for ring in rings]
            if not all(np.isfinite(ring).all() for ring in polygon):
                raise ValueError("a coordinate is not a number")
            if polygon and len(polygon[0]) >= 3:
                yield [np.concatenate([ring, ring[:1]]) for ring in polygon if len(ring) >= 3]


def _parse_class(properties: Any) -> ClassDefinition:
    """Read QuPath's classification, or else the property `class`."""
    value: Any = properties.get("classification") or properties.get("class")
    color = None
    if isinstance(value, dict):
        value, color = value.get("name") or value.get("names"), parse_color(value.get("color"))
    if isinstance(value, list):
        value = ": ".join(value)
    return ClassDefinition("" if value is None or value == "" else parse_class_name(value), color=color)


def _drop_regions(features: Sequence[_Feature], skipped: Counter[str]) -> list[_Feature]:
    """Drop what marks a region of interest instead of an object, if anything else remains."""
    has_classes = any(each.definition.name and not each.definition.name.endswith("*") for each in features)
    has_detections = any(feature.object_type in ("detection", "cell") for feature in features)
    kept = []
    for feature in features:
        name = feature.definition.name
        if feature.object_type is not None and name.endswith("*"):
            skipped["QuPath ignores classes that end in *"] += 1
        elif not name and (has_classes or (has_detections and feature.object_type == "annotation")):
            skipped["they have no class"] += 1
        else:
            kept.append(feature)
    return kept


def _convert_to_pixels(
    points_xy: np.ndarray, crs_name: str | None, is_qupath: bool, raster: Raster | None
) -> tuple[np.ndarray, str]:
    """Return (N, 2) points on the image's grid, and the name of the system that they were read in."""
    georeference = raster.georeference if raster else None
    if crs_name is None and (is_qupath or not georeference):
        return points_xy / (raster.downsampling_xy if raster else 1), "pixel coordinates"
    if not georeference or (crs_name and not georeference.crs_wkt):
        raise InputError("it has a coordinate system, and its image has none. Give a GeoTIFF that has one.")
    # GDAL omits a system without a code. Such coordinates are told from degrees by their magnitude.
    is_native = crs_name is None and (not georeference.crs_wkt or (np.abs(points_xy) > (360, 90)).any())
    if is_native or crs_name == georeference.crs_wkt:
        return georeference.to_pixels(points_xy), "the raster's coordinates"
    source_crs = _parse_crs_code(crs_name or WGS84)
    return georeference.to_pixels(transform_points(source_crs, georeference.crs_wkt, points_xy)), source_crs


def _parse_crs_code(name: str) -> str:
    """Return an authority code. GDAL would open any other text as a file or URL."""
    if name.upper().endswith("CRS84"):
        return WGS84
    if not (match := _CRS_CODE.search(name.strip())):
        raise InputError(f"its crs {name[:60]!r} is not an EPSG code. Save it with one, or in WGS 84.")
    return f"{match[1].upper()}:{match[2]}"


def _rasterize_features(features: Sequence[_Feature], size_hw: tuple[int, int]) -> Iterator[Instance]:
    from rasterio.features import rasterize
    from rasterio.transform import Affine

    byte_count = 0
    for feature in features:
        points = np.concatenate([ring for polygon in feature.polygons for ring in polygon])
        if not np.abs(points).max() < _MAX_COORDINATE:
            continue
        bounds = np.r_[np.floor(points.min(axis=0)), np.ceil(points.max(axis=0))].astype(int).tolist()
        if not (box := intersect_boxes(bounds, (0, 0, size_hw[1], size_hw[0]))):
            continue
        crop_hw = box[3] - box[1], box[2] - box[0]
        if (byte_count := byte_count + crop_hw[0] * crop_hw[1]) > MAX_MASK_BYTES:
            raise InputError(f"its masks exceed {MAX_MASK_BYTES >> 30} GiB. Keep fewer, or raise --level.")
        shapes = [
            {"type": "Polygon", "coordinates": [x.tolist() for x in rings]} for rings in feature.polygons
        ]
        crop = rasterize(shapes, crop_hw, transform=Affine.translation(*box[:2]), dtype="uint8").view(bool)
        if instance := trim_instance(Instance(feature.definition.name, 1.0, box, crop, size_hw)):
            yield instance
