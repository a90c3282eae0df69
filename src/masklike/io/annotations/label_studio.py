"""Parse Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree.ElementTree import Element

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS
from masklike.io.annotations import documents, shapes
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset
from masklike.io.annotations.shapes import Geometry, MaskCrop, Size, UnsupportedShape
from masklike.io.decoders.still import read_still
from masklike.io.images import IMAGE_SUFFIXES
from masklike.io.masks import check_same_size
from masklike.io.read_options import ReadOptions
from masklike.io.rle import decode_brush

CONFIG_TAG = "View"
_GEOMETRY_KEYS = {"rle", "imageDataURL", "points", "vertices", "x", "sequence"}
_BEZIER_STEPS = np.linspace(0, 1, 17)[1:, None]

type _Region = dict[str, Any]


def parse_document(document: Any, source: Path, dataset: ParsedDataset) -> None:
    """Add each labeled image of each task, and the classes of a labeling configuration beside `source`."""
    config = _find_config(source.parent)
    for label in config.iter("Label"):
        if name := get_label_value(label):
            class_id = documents.parse_class_id(label.get("category"))
            color = documents.parse_color(label.get("background"))
            dataset.declare_classes([ClassDefinition(documents.parse_class_name(name), class_id, color)])
    data_keys = {
        image.get("name"): (image.get("value") or image.get("valueList", "")).removeprefix("$")
        for image in config.iter("Image")
    }
    for index, task in enumerate(document if isinstance(document, list) else [document]):
        if (regions := get_regions(task)) is None:
            continue
        regions_by_image = defaultdict(list)
        for region in regions:
            if _GEOMETRY_KEYS & region.keys():
                regions_by_image[_get_image_name(task, region, data_keys)].append(region)
        if regions_by_image.pop(None, None):
            reason = "its data does not identify the image; put the labeling configuration beside the export"
            dataset.skip(f"task {task.get('id', index + 1)} in {source.name}", reason)
        elif not regions_by_image and (empty_image := _get_image_name(task, {}, data_keys)):
            regions_by_image[empty_image] = []
        for image_name, regions in regions_by_image.items():
            first = regions[0] if regions else {}
            size_hw = shapes.parse_size(first.get("original_height"), first.get("original_width"))
            parse_shapes = partial(parse_region_shapes, regions, dataset.options)
            dataset.annotations.append(ImageAnnotation(source, str(image_name), parse_shapes, size_hw))


def get_label_value(label: Element) -> str:
    """Return the string that regions use for a `Label` tag, or "" if it is blank."""
    value = label.get("alias") or label.get("value", "")
    return value if value.strip() else ""


def _find_config(directory: Path) -> Element:
    """Return the first labeling configuration in `directory`, or an empty one."""
    for file in sorted(directory.glob("*.xml")):
        with suppress(InputError), documents.translate_parse_errors(file):  # It may be an unrelated file.
            if (root := documents.load_xml(file)).tag == CONFIG_TAG:
                return root
    return Element(CONFIG_TAG)


def get_regions(task: dict[str, Any]) -> list[_Region] | None:
    """Return the flattened regions of the latest annotation or prediction, or None if there is neither."""
    if "data" not in task:
        return [r for value in task.values() if isinstance(value, list) for r in value if isinstance(r, dict)]
    versions = task.get("annotations") or task.get("completions") or task.get("predictions") or []
    versions = [item for item in versions if isinstance(item, dict) and not item.get("was_cancelled")]
    if not versions:
        return None
    # A shape and its label may be two results that share an id.
    regions: dict[Any, _Region] = {}
    for index, result in enumerate(versions[-1]["result"]):
        key = result.get("id", index), result.get("to_name"), result.get("item_index")
        regions.setdefault(key, {}).update(result | result.get("value", {}))
    return list(regions.values())


def _get_image_name(task: dict[str, Any], region: _Region, data_keys: dict[str | None, str]) -> str | None:
    """Return the path of the image that `region` is drawn on, or None if that is ambiguous.

    `data_keys` maps the configuration's `Image` tags to keys of the task's data.
    """
    paths = {}
    for key, value in task.get("data", task).items():
        urls = value[region.get("item_index") or 0 :][:1] if isinstance(value, list) else [value]
        if urls and isinstance(urls[0], str):
            paths[key] = _get_url_path(urls[0])
    images = {
        key: path for key, path in paths.items() if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES
    }
    upload = task.get("file_upload") or ""
    if not images and PurePosixPath(upload).suffix.lower() in IMAGE_SUFFIXES:
        return upload
    tag = region.get("to_name", "")
    for data_key in (data_keys.get(tag), str(region.get("source")).removeprefix("$"), tag):
        if data_key in paths:
            return paths[data_key]
    # A tag is usually named after its key, as with `img_left` and `left`.
    similar = [path for key, path in images.items() if tag and (key in tag or tag in key)]
    for candidates in (similar, list(dict.fromkeys(images.values()))):
        if len(candidates) == 1:
            return candidates[0]
    return paths.get("image")


def _get_url_path(url: str) -> str:
    """Return the file path in a URL. The URL is never fetched."""
    try:
        parts = urlsplit(url)
    except ValueError:  # A task's data may be arbitrary text.
        return url
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]


def parse_region_shapes(regions: list[_Region], options: ReadOptions) -> Iterator[EncodedShape]:
    """Yield a shape for each label of each region that has a geometry."""
    for region in (region for region in regions if _GEOMETRY_KEYS & region.keys()):
        names = [name for key, value in region.items() if key.endswith("labels") for name in value]
        for name in dict.fromkeys(names or [DEFAULT_CLASS]):
            yield EncodedShape(name, partial(_decode_shape, region, options))


def _decode_shape(region: _Region, options: ReadOptions, size_hw: Size) -> Geometry:
    if "rle" in region:
        return MaskCrop(decode_brush(region["rle"], size_hw, options.max_pixels))
    if "imageDataURL" in region:
        return _decode_bitmask(region["imageDataURL"], options, size_hw)
    if "sequence" in region:
        return UnsupportedShape("video track")
    scale = np.array(size_hw[::-1]) / 100
    if "vertices" in region:
        return _decode_vector(region, scale, size_hw)
    if "points" in region:
        return shapes.rasterize_polygons(size_hw, shapes.parse_points(region["points"]) * scale)

    def scale_pair(x: str, y: str) -> np.ndarray:
        return np.asarray(shapes.parse_points([region[x], region[y]])[0] * scale)

    anchor, degrees = scale_pair("x", "y"), float(region.get("rotation") or 0)
    if "radiusX" in region:
        outline = shapes.sample_ellipse(anchor, scale_pair("radiusX", "radiusY"), degrees)
        return shapes.rasterize_polygons(size_hw, outline)
    if "height" in region:
        corners = [anchor, anchor + scale_pair("width", "height")]
        return shapes.make_box_prompt(corners, size_hw, degrees, pivot=anchor)
    return shapes.make_point_prompt(anchor)


def _decode_bitmask(data_url: str, options: ReadOptions, size_hw: Size) -> MaskCrop:
    """Decode a PNG data URL whose foreground is opaque or, without transparency, not black."""
    image = read_still(io.BytesIO(base64.b64decode(data_url.rpartition(",")[2])), options)
    check_same_size(image.size_hw, size_hw)
    values = image.values.max(axis=2)
    if image.alpha is not None and (image.alpha.min() < image.alpha.max() or values.min() == values.max()):
        values = image.alpha
    return MaskCrop(values > values.max() // 2)


def _decode_vector(region: _Region, scale: np.ndarray, size_hw: Size) -> Geometry:
    """Rasterize a chain of vertices, joined by straight lines or cubic Bezier curves."""
    vertices = region["vertices"]
    if any(vertex.get("prevPointId") for vertex in vertices):
        successors = {vertex.get("prevPointId") or None: vertex for vertex in vertices}
        vertices = [successors.pop(None, None) or successors.pop(vertices[0]["prevPointId"])]
        while successor := successors.pop(vertices[-1]["id"], None):
            vertices.append(successor)
        if len(vertices) < len(region["vertices"]):
            return UnsupportedShape("branched vector")

    def get_point(vertex: _Region, control: str = "") -> np.ndarray:
        point = (vertex.get("isBezier") and vertex.get(control)) or vertex
        return shapes.parse_points([point["x"], point["y"]])

    is_closed, t = region.get("closed"), _BEZIER_STEPS
    path = [get_point(vertex) for vertex in vertices[:1]]
    for start, end in zip(vertices, vertices[1:] + (vertices[:1] if is_closed else []), strict=False):
        if start.get("isBezier") or end.get("isBezier"):
            first, second = get_point(start, "controlPoint2"), get_point(end, "controlPoint1")
            controls = 3 * t * (1 - t) * ((1 - t) * first + t * second)
            path.append((1 - t) ** 3 * get_point(start) + controls + t**3 * get_point(end))
        else:
            path.append(get_point(end))
    points = np.concatenate([np.empty((0, 2)), *path]) * scale
    if len(vertices) == 1:
        return shapes.make_point_prompt(points[0])
    return (
        shapes.rasterize_polygons(size_hw, points)
        if is_closed
        else shapes.rasterize_polyline(points, size_hw)
    )
