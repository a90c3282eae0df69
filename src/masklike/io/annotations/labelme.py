"""Parse labelme and X-AnyLabeling annotations: one JSON file per image."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.io.annotations import shapes
from masklike.io.annotations.documents import load_json, load_lines, parse_class_name
from masklike.io.annotations.parsed import (
    LABELME_BACKGROUND_NAMES,
    RESERVED_NAMES,
    EncodedShape,
    ImageAnnotation,
    ParsedDataset,
)
from masklike.io.annotations.shapes import Geometry, MaskCrop, Size, UnsupportedShape
from masklike.io.decoders.still import read_still
from masklike.io.read_options import ReadOptions

_CLASS_LIST_NAMES = ("labels.txt", "classes.txt")


def parse_document(document: Any, source: Path, dataset: ParsedDataset) -> None:
    """Add a file's image and, for the first file, the dataset's class list."""
    if not dataset.annotations:
        dataset.declare_classes(_read_class_list(source.parent, dataset.root))
    dataset.annotations.append(
        ImageAnnotation(
            source,
            document.get("imagePath") or source.stem,
            partial(_parse_shapes, document["shapes"], dataset.options),
            shapes.parse_size(document.get("imageHeight"), document.get("imageWidth")),
            load_embedded_image=partial(_load_embedded_image, source) if document.get("imageData") else None,
            shares_image_stem=True,
        )
    )


def _read_class_list(*directories: Path) -> list[ClassDefinition]:
    """Read the file of labelme's `--labels` option. If it lists the background, lines are class ids."""
    for file in (directory / name for directory in directories for name in _CLASS_LIST_NAMES):
        if file.is_file():
            names = [parse_class_name(line) for line in load_lines(file) if line != "__ignore__"]
            has_ids = any(name in LABELME_BACKGROUND_NAMES for name in names[:1])
            definitions = (ClassDefinition(name, i if has_ids else None) for i, name in enumerate(names))
            return [definition for definition in definitions if definition.name not in RESERVED_NAMES]
    return []


def _load_embedded_image(source: Path) -> bytes:
    """Parse `source` again on demand, so that embedded images are not all held in memory."""
    return base64.b64decode(load_json(source)["imageData"])


def _parse_shapes(entries: list[dict[str, Any]], options: ReadOptions) -> Iterator[EncodedShape]:
    for entry in entries:
        label, group = parse_class_name(entry["label"]), entry.get("group_id")
        if label != "__ignore__":
            decode = partial(_decode_shape, entry, options)
            group = None if group in (None, "") else str(group)
            yield EncodedShape(label, decode, group, is_background=label in LABELME_BACKGROUND_NAMES)


def _decode_shape(entry: dict[str, Any], options: ReadOptions, size_hw: Size) -> Geometry:
    points = shapes.parse_points(entry["points"])
    match shape_type := entry.get("shape_type") or "polygon":
        case "polygon" | "quadrilateral":
            return shapes.rasterize_inclusive_polygon(points, size_hw)
        case "rectangle" | "cuboid" if len(points):
            prompt = shapes.make_box_prompt(points, size_hw)
            # labelme fills the last row and column of a rectangle too.
            return replace(
                prompt, outline=np.floor(prompt.outline) + np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
            )
        case "oriented_rectangle" | "rotation" if len(points):
            return replace(shapes.make_box_prompt(points, size_hw), outline=points)
        case "circle":
            radius = np.hypot(*(points[1] - points[0]))
            return shapes.rasterize_polygons(size_hw, shapes.sample_ellipse(points[0], radius))
        case "line" | "linestrip":
            return shapes.rasterize_polyline(points, size_hw)
        case "point" | "points":
            return shapes.make_point_prompt(points)
        case "mask":
            return _decode_mask(entry["mask"], points, options)
    return UnsupportedShape(shape_type)


def _decode_mask(encoded: str, corners: np.ndarray, options: ReadOptions) -> MaskCrop:
    """Position a mask as labelme does: at the rounded corner, and cropped only to integer corners."""
    crop = np.asarray(read_still(io.BytesIO(base64.b64decode(encoded)), options).values.any(axis=2))
    left, top = map(round, corners.min(axis=0).tolist())
    if len(corners) > 1 and not (corners % 1).any():
        right, bottom = map(round, corners.max(axis=0).tolist())
        crop = crop[: bottom - top + 1, : right - left + 1]
    return MaskCrop(crop, left, top)
