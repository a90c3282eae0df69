"""Parse YOLO: one text file of polygons or boxes per image, and a YAML file or list of class names."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.io.annotations import shapes
from masklike.io.annotations.documents import load_lines
from masklike.io.annotations.files import list_files
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset
from masklike.io.annotations.shapes import Geometry, Size
from masklike.io.annotations.yolo_config import (
    SPLIT_KEYS,
    YoloConfig,
    list_yaml_files,
    number_classes,
    read_config,
    replace_last_part,
)
from masklike.io.images import IMAGE_SUFFIXES

_CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names")
_ROW_PATTERN = re.compile(r"\d+(\.0*)?([\s,;]+[-+.\deE]+){4,}")


def parse_config_file(file: Path, dataset: ParsedDataset) -> None:
    """Add the labels of the dataset that a YAML file describes."""
    config = read_config(file, dataset) or YoloConfig(file.parent)
    files = list_files(config.base)
    for path in config.splits:
        if not path.is_relative_to(config.base):
            files += list_files(path) if path.is_dir() else [path]
    for label_file in find_label_files(list(dict.fromkeys(files)), dataset):
        _add_image(label_file, config, dataset)


def parse_files(files: Sequence[Path], path: Path, dataset: ParsedDataset) -> None:
    """Add the label files among `files`, each with the nearest settings in a directory above it."""
    top = dataset.root.parent if dataset.root.name in SPLIT_KEYS else dataset.root

    @cache
    def find_config(directory: Path) -> YoloConfig:
        for file in list_yaml_files(directory):
            if config := read_config(file, dataset):
                return config
        lists = [directory / name for name in _CLASS_LIST_NAMES if (directory / name).is_file()]
        parent_config = YoloConfig(top) if directory == top else find_config(directory.parent)
        # LabelImg leaves a classes.txt in each label directory, which must not hide the splits.
        if lists and not parent_config.splits:
            return YoloConfig(top, number_classes(enumerate(load_lines(lists[0]))))
        return parent_config

    for file in (
        [path] if path.is_file() and path.suffix.lower() == ".txt" else find_label_files(files, dataset)
    ):
        _add_image(file, find_config(file.parent), dataset)
    if not dataset.annotations and path.is_dir():  # A YAML file's `path` may point to another directory.
        for file in list_yaml_files(path):
            if not dataset.annotations and read_config(file, dataset):
                parse_config_file(file, dataset)


def find_label_files(files: Sequence[Path], dataset: ParsedDataset) -> list[Path]:
    """Return the text files that are named after an image or start with a label row."""
    image_stems = {file.stem for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    text_files = [f for f in files if f.suffix.lower() == ".txt" and f.name not in _CLASS_LIST_NAMES]
    in_labels = [f for f in text_files if "labels" in Path(os.path.relpath(f, dataset.root)).parts[:-1]]
    label_files = []
    for file in in_labels or text_files:
        if file.stem in image_stems or _starts_with_label_row(file):
            label_files.append(file)
        elif in_labels and file.stat().st_size:
            dataset.skip(file, "it has no image and does not start with a YOLO label row")
    if in_labels:
        for file in sorted(set(text_files) - set(in_labels)):
            if file.stem in image_stems and _starts_with_label_row(file):
                dataset.skip(file, "the labels directory takes precedence")
    return label_files


def _starts_with_label_row(file: Path) -> bool:
    with suppress(InputError):  # A README may have any size and encoding.
        return bool(_ROW_PATTERN.match(next((row for row in load_lines(file) if row[0] != "#"), "")))
    return False


def _add_image(file: Path, config: YoloConfig, dataset: ParsedDataset) -> None:
    dataset.declare_classes(config.classes.values())
    split = next((config.splits[path] for path in (file, *file.parents) if path in config.splits), None)
    relative_directory = Path(os.path.relpath(file.parent, config.base))
    image_directory = replace_last_part(relative_directory, "labels", "images")
    dataset.annotations.append(
        ImageAnnotation(
            file,
            (image_directory / file.stem).as_posix(),
            partial(_parse_rows, file, config),
            omits_extension=True,
            image_directories=[Path(os.path.normpath(config.base / image_directory)), file.parent],
            split=split,
            is_held_out=split != "train" and config.has_training_split,
            has_declared_classes=bool(config.classes),
        )
    )


def _parse_rows(file: Path, config: YoloConfig) -> Iterator[EncodedShape]:
    for row in load_lines(file):
        if not (tokens := row.partition("#")[0].split()):
            continue
        first, *values = tokens
        if _is_pose_row(values, config):
            values = values[:4]
        if not re.fullmatch(r"\d+(\.0*)?", first) or len(values) < 4 or len(values) % 2:
            raise InputError(
                f"the row {row[:40]!r} is not a class number and then x y pairs. Separate the numbers "
                "with spaces, leave out any score, and declare keypoints with kpt_shape in data.yaml."
            )
        class_id = int(float(first))
        if config.classes and class_id not in config.classes:
            raise InputError(f"class {class_id} has no name. Add it to the dataset's class names.")
        name = config.classes[class_id].name if config.classes else class_id
        yield EncodedShape(name, partial(_decode_shape, values), class_id=class_id)


def _is_pose_row(values: Sequence[str], config: YoloConfig) -> bool:
    """Return whether a box is followed by declared keypoints, or by (x, y, visibility) triples."""
    if config.keypoint_value_count:
        return len(values) > 4
    visibilities = {value.rstrip("0").rstrip(".") if "." in value else value for value in values[6::3]}
    return len(values) % 3 == 1 and "2" in visibilities and visibilities <= {"0", "1", "2"}


def _decode_shape(values: list[str], size_hw: Size) -> Geometry:
    points = shapes.parse_points(values)
    if np.abs(points).max() > 1.5:
        raise InputError("its coordinates are not between 0 and 1. Divide them by the image's size.")
    points *= size_hw[::-1]
    if len(points) > 2:
        return shapes.rasterize_inclusive_polygon(points, size_hw)
    center, extent = points
    return shapes.make_box_prompt([center - extent / 2, center + extent / 2], size_hw)
