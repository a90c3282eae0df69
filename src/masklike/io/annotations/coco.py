"""Parse COCO polygons, run-length masks and boxes. Crowd annotations are ordinary instances."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from masklike.core.classes import ClassDefinition
from masklike.io.annotations import shapes
from masklike.io.annotations.documents import parse_class_id, parse_class_name, parse_color
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset, rename_duplicates
from masklike.io.annotations.shapes import Geometry, MaskCrop, Size, UnsupportedShape
from masklike.io.masks import check_same_size
from masklike.io.read_options import ReadOptions
from masklike.io.rle import decode_coco


def parse_document(document: Any, source: Path, dataset: ParsedDataset) -> None:
    """Add a file's classes and images. Ids are compared as strings, because some tools mix types."""
    entries, categories = document["annotations"], document["categories"]
    instances_file = source.with_name(source.name.replace("person_keypoints_", "instances_"))
    if instances_file != source and any(item.source == instances_file for item in dataset.annotations):
        dataset.skip(source, "it repeats the objects of the instances file")
        return
    if entries and "segments_info" in entries[0]:
        dataset.skip(source, "COCO panoptic annotations are not supported")
        return
    definitions = [
        ClassDefinition(
            parse_class_name(item["name"]), parse_class_id(item["id"]), parse_color(item.get("color"))
        )
        for item in categories
    ]
    # Roboflow adds an unused parent category, often with the name of a used one.
    definitions = rename_duplicates(definitions, {parse_class_id(entry["category_id"]) for entry in entries})
    dataset.declare_classes(definitions)
    names = {str(category["id"]): item.name for category, item in zip(categories, definitions, strict=True)}
    entries_by_image = defaultdict(list)
    for entry in entries:
        entries_by_image[str(entry["image_id"])].append(entry)

    def parse_shapes(image_id: str) -> Iterator[EncodedShape]:
        for entry in entries_by_image[image_id]:
            yield EncodedShape(
                names[str(entry["category_id"])], partial(_decode_shape, entry, dataset.options)
            )

    for image in document["images"]:
        dataset.annotations.append(
            ImageAnnotation(
                source,
                image.get("file_name") or image["coco_url"],
                partial(parse_shapes, str(image["id"])),
                shapes.parse_size(image.get("height"), image.get("width")),
                split=source.stem.removeprefix("instances_"),
                has_declared_classes=True,
            )
        )
    for image_id in sorted(entries_by_image.keys() - {str(image["id"]) for image in document["images"]}):
        dataset.skip(f"image id {image_id} in {source.name}", "the file's list of images lacks it")


def _decode_shape(entry: dict[str, Any], options: ReadOptions, size_hw: Size) -> Geometry:
    segmentation = entry.get("segmentation")
    if isinstance(segmentation, dict) and segmentation:
        check_same_size([int(side) for side in segmentation["size"]], size_hw)
        return MaskCrop(decode_coco(segmentation, options.max_pixels))
    if segmentation and any(segmentation):
        outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return shapes.rasterize_polygons(size_hw, *outlines)
    if not entry.get("bbox"):
        return UnsupportedShape("keypoints" if entry.get("keypoints") else "image label")
    corner, extent = shapes.parse_points(entry["bbox"])
    return shapes.make_box_prompt([corner, corner + extent], size_hw)
