"""Parse a project's labeling configuration, and express instances as regions of its controls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from defusedxml.ElementTree import fromstring

from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS
from masklike.core.result import Instance
from masklike.io.annotations.documents import parse_class_name
from masklike.io.annotations.label_studio import get_label_value
from masklike.io.exports.label_studio import encode_brush_value, make_region
from masklike.io.exports.polygons import trace_edge_polygons

SHAPES = ("brush", "polygon", "rectangle")
_MAX_POLYGON_ERROR = 0.01  # As a fraction of the square root of the instance's area.
_STAIRCASE_ERROR = 0.75  # In pixels: the least tolerance that straightens a diagonal edge.
_MIN_SIMPLIFIED_AREA = 400


@dataclass(frozen=True)
class Control:
    """A tag that draws regions.

    Attributes:
        name: The tag's name.
        shape: One of `SHAPES`.
        labels: The value that regions use for each class name. None is a region without a label.
        labels_name: The name of the separate `Labels` tag, unless the control has its own labels.
    """

    name: str
    shape: str
    labels: Mapping[str, str | None]
    labels_name: str | None = None


@dataclass(frozen=True)
class LabelingInterface:
    """The `Image` tag that is pre-labeled, the key of its URL in a task's data, and its controls."""

    image_name: str
    data_key: str
    controls: tuple[Control, ...]

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys(name for control in self.controls for name in control.labels))

    def get_image_url(self, task: Mapping[str, Any]) -> str:
        """Return the image's URL in a task's data."""
        data = task.get("data") or {}
        value = data
        for key in self.data_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        # A file that is uploaded before the project is configured has the key "$undefined$".
        value = value or data.get(self.data_key) or data.get("$undefined$")
        if not isinstance(value, str):
            raise InputError(f"its data has no image URL under {self.data_key!r}. Correct the task's data.")
        return value

    def select_control(self, class_name: str, shape: str | None) -> Control:
        """Return the class's control for `shape` if it has one, and else its first in `SHAPES` order."""
        controls = [control for control in self.controls if class_name in control.labels]
        return min(controls, key=lambda control: (control.shape != shape, SHAPES.index(control.shape)))

    def encode_instance(self, instance: Instance, control: Control, region_id: str) -> list[dict[str, Any]]:
        """Return the `result` entries for one instance. Each connected component is its own polygon."""
        label, entries = control.labels[instance.class_name], []
        for index, value in enumerate(_encode_geometries(instance, control.shape)):
            if label is None or control.labels_name:
                parts = [(control.name, control.shape, value)]
                if control.labels_name:
                    parts.append((control.labels_name, "labels", {**value, "labels": [label]}))
            else:
                region_type = f"{control.shape}labels"
                parts = [(control.name, region_type, {**value, region_type: [label]})]
            entries += [
                make_region(instance, f"{region_id}-{index}", part_type, part, from_name, self.image_name)
                for from_name, part_type, part in parts
            ]
        return entries


def parse_interface(config: str) -> LabelingInterface:
    """Return the first image of a labeling configuration that has a brush, polygon or rectangle control."""
    try:
        tags = list(fromstring(config).iter())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"The labeling configuration is malformed ({error}). Correct it.") from error
    for image in (tag for tag in tags if tag.tag.lower() == "image" and tag.get("value")):
        name = image.get("name", "")
        attached = [tag for tag in tags if name in tag.get("toName", "").split(",")]
        labels_tags = [tag for tag in attached if tag.tag.lower() == "labels"]
        if controls := tuple(control for tag in attached for control in _parse_controls(tag, labels_tags)):
            return LabelingInterface(name, image.get("value", "").removeprefix("$"), controls)
    raise InputError(
        "The labeling configuration has no control that masklike can fill. "
        "Add BrushLabels, PolygonLabels or RectangleLabels with a Label, on an Image that has a value."
    )


def get_region_shape(region: Mapping[str, Any]) -> str | None:
    """Return which of `SHAPES` a flattened region is, if any."""
    return next(
        (s for s, key in zip(SHAPES, ("rle", "points", "height"), strict=True) if key in region), None
    )


def _parse_controls(tag: Element, labels_tags: list[Element]) -> list[Control]:
    """Return a control for each label set that `tag` draws with, or none if it is another kind of tag."""
    name, shape = tag.get("name", ""), tag.tag.lower().removesuffix("labels")
    if shape not in SHAPES:
        return []
    if shape != tag.tag.lower():
        controls = [Control(name, shape, _parse_labels(tag))]
    else:
        controls = [Control(name, shape, _parse_labels(other), other.get("name")) for other in labels_tags]
        controls = controls or [Control(name, shape, {DEFAULT_CLASS: None})]
    return [control for control in controls if control.labels]


def _parse_labels(tag: Element) -> dict[str, str]:
    return {parse_class_name(value): value for value in map(get_label_value, tag.iter("Label")) if value}


def _encode_geometries(instance: Instance, shape: str) -> list[dict[str, Any]]:
    """Return the `value` of each region that draws `instance`. Coordinates are percentages."""
    if shape == "brush":
        return [encode_brush_value(instance)]
    scale = 100 / np.array(instance.size_hw[::-1])
    if shape == "rectangle":
        (x, y), (right, bottom) = (np.reshape(instance.box, (2, 2)) * scale).clip(0, 100).tolist()
        return [{"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0}]
    polygons = (_simplify_polygon(polygon, instance.area) for polygon in trace_edge_polygons(instance))
    return [{"points": (polygon * scale).round(5).tolist(), "closed": True} for polygon in polygons]


def _simplify_polygon(polygon: np.ndarray, area: int) -> np.ndarray:
    """Reduce (N, 2) vertices to a number that an annotator can edit."""
    if area < _MIN_SIMPLIFIED_AREA:
        return polygon
    tolerance = max(_STAIRCASE_ERROR, _MAX_POLYGON_ERROR * area**0.5)
    simplified = cv2.approxPolyDP(polygon.astype(np.int32), tolerance, closed=True).reshape(-1, 2)
    return np.asarray(simplified) if len(simplified) >= 3 else polygon
