"""Parse CVAT XML for images and for video, from a job, task or project."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from masklike.core.classes import ClassDefinition
from masklike.io.annotations import shapes
from masklike.io.annotations.documents import parse_class_name, parse_color
from masklike.io.annotations.parsed import (
    LABELME_BACKGROUND_NAMES,
    EncodedShape,
    ImageAnnotation,
    ParsedDataset,
)
from masklike.io.annotations.shapes import Geometry, MaskCrop, Size, UnsupportedShape
from masklike.io.read_options import ReadOptions
from masklike.io.rle import decode_cvat

type _LabeledElement = tuple[Element, Element]  # The element with the label, and the shape.


def parse_document(root: Element, source: Path, dataset: ParsedDataset) -> None:
    """Add a file's labels, its images, and each video frame that a track covers."""
    for label in root.iterfind("meta//labels/label"):
        name = parse_class_name(label.findtext("name"))
        if not _is_background(name) and not label.findtext("parent"):  # A skeleton's points have a parent.
            dataset.declare_classes([ClassDefinition(name, color=parse_color(label.findtext("color")))])

    def add_image(
        name: str, elements: Sequence[_LabeledElement], size_hw: Size | None, frame: int, subset: str | None
    ) -> None:
        directory = source.parent / "images" / (subset or "") / Path(name).parent
        parse_shapes = partial(_parse_shapes, elements, dataset.options)
        dataset.annotations.append(
            ImageAnnotation(
                source, name, parse_shapes, size_hw, image_directories=[directory], split=subset, frame=frame
            )
        )

    for image in root.iterfind("image"):
        size_hw = shapes.parse_size(image.get("height"), image.get("width"))
        elements = [(element, element) for element in image if "label" in element.attrib]
        add_image(image.attrib["name"], elements, size_hw, int(image.get("id", 0)), image.get("subset"))

    elements_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for element in track:
            if element.get("outside") != "1" and "frame" in element.attrib:
                key = track.get("subset", ""), track.get("task_id", ""), int(element.attrib["frame"])
                elements_by_frame[key].append((track, element))
    tasks = {task.findtext("id"): task for task in root.iterfind("meta/project/tasks/task")}
    for subset, task_id, frame in sorted(elements_by_frame):
        task = tasks.get(task_id, root)
        size_hw = shapes.parse_size(
            *(task.findtext(f".//original_size/{tag}") for tag in ("height", "width"))
        )
        add_image(
            f"frame_{frame:06d}", elements_by_frame[subset, task_id, frame], size_hw, frame, subset or None
        )


def _is_background(label: str) -> bool:
    return label.strip().lower() in ("background", *LABELME_BACKGROUND_NAMES)


def _parse_shapes(elements: Sequence[_LabeledElement], options: ReadOptions) -> Iterator[EncodedShape]:
    for owner, element in sorted(elements, key=lambda pair: int(pair[1].get("z_order", 0))):
        label, group = owner.attrib["label"], int(owner.get("group_id") or 0) or None
        yield EncodedShape(label, partial(_decode_shape, element, options), group, _is_background(label))


def _decode_shape(element: Element, options: ReadOptions, size_hw: Size) -> Geometry:
    def parse_floats(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    degrees = float(element.get("rotation", 0))
    points = [pair.split(",") for pair in element.get("points", "").split(";") if pair.strip()]
    match element.tag:
        case "polygon":
            return shapes.rasterize_polygons(size_hw, points)
        case "polyline":
            return shapes.rasterize_polyline(points, size_hw)
        case "points":
            return shapes.make_point_prompt(points)
        case "box":
            return shapes.make_box_prompt(parse_floats("xtl", "ytl", "xbr", "ybr"), size_hw, degrees)
        case "cuboid":
            corners = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]
            return shapes.make_box_prompt([parse_floats(f"x{name}", f"y{name}") for name in corners], size_hw)
        case "ellipse":
            outline = shapes.sample_ellipse(parse_floats("cx", "cy"), parse_floats("rx", "ry"), degrees)
            return shapes.rasterize_polygons(size_hw, outline)
        case "mask":
            left, top, width, height = map(int, parse_floats("left", "top", "width", "height"))
            runs = [int(run) for run in element.attrib["rle"].split(",")]
            return MaskCrop(decode_cvat(runs, (height, width), options.max_pixels), left, top)
    return UnsupportedShape(element.tag)
