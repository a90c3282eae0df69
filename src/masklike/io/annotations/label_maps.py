"""Parse label maps, in which each pixel's value or color is a class, and Roboflow's mask exports."""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.io.annotations.documents import (
    load_lines,
    parse_class_name,
    parse_color,
    translate_parse_errors,
)
from masklike.io.annotations.parsed import (
    RESERVED_NAMES,
    EncodedShape,
    ImageAnnotation,
    ParsedDataset,
    rename_duplicates,
)
from masklike.io.annotations.shapes import MaskCrop, Size
from masklike.io.decoders import translate_read_errors
from masklike.io.images import read_raw_image
from masklike.io.mask_labels import IGNORE, Labels, extract_exact_labels
from masklike.io.masks import check_same_size
from masklike.io.read_options import ReadOptions

BACKGROUND_NAMES = ("background", *RESERVED_NAMES)
_ROBOFLOW_CLASS_TABLE, _ROBOFLOW_SUFFIX = "_classes.csv", "_mask.png"


def is_foreground_class(definition: ClassDefinition) -> bool:
    return definition.source_id != 0 and definition.name not in BACKGROUND_NAMES


def parse_roboflow_masks(files: Sequence[Path], dataset: ParsedDataset) -> None:
    """Add each `NAME_mask.png` that has a table of pixel values and class names in its directory."""

    @cache
    def read_classes(directory: Path) -> list[ClassDefinition]:
        if not (table := directory / _ROBOFLOW_CLASS_TABLE).is_file():
            return []
        with translate_parse_errors(table):
            rows = list(csv.reader(load_lines(table), skipinitialspace=True))[1:]
            classes = [ClassDefinition(parse_class_name(",".join(row[1:])), int(row[0])) for row in rows]
        classes = rename_duplicates(classes, range(1, IGNORE + 1))
        dataset.declare_classes(filter(is_foreground_class, classes))
        return classes

    for file in files:
        if file.name.endswith(_ROBOFLOW_SUFFIX) and (classes := read_classes(file.parent)):
            name = file.relative_to(dataset.root).as_posix().removesuffix(_ROBOFLOW_SUFFIX)
            parse_shapes = partial(parse_label_map, file, None, classes, dataset.options)
            dataset.annotations.append(
                ImageAnnotation(
                    file, name, parse_shapes, omits_extension=True, image_directories=[file.parent]
                )
            )


def parse_label_map(
    file: Path, instance_file: Path | None, classes: Sequence[ClassDefinition], options: ReadOptions
) -> Iterator[EncodedShape]:
    """Yield one shape per class in `file`. The label map `instance_file` separates its instances."""
    with translate_read_errors("its pixels"):
        raw_image = read_raw_image(file, options)
        labels = extract_exact_labels(raw_image)
    has_colors = raw_image.palette is not None or raw_image.values.shape[2] > 1
    classes_by_id = {definition.source_id: definition for definition in classes}
    classes_by_color = {definition.color: definition for definition in reversed(classes)}

    @cache
    def read_instance_labels() -> Labels | None:
        if instance_file is None or not instance_file.is_file():
            return None
        with translate_read_errors(str(instance_file)):
            return extract_exact_labels(read_raw_image(instance_file, options))

    for row, number in enumerate(labels.numbers):
        class_id = None if np.isnan(number) else int(number)
        definition = classes_by_id.get(class_id)
        # Colors identify the classes of a palette or RGB file. Grayscale values are class ids.
        color = parse_color(labels.colors[row]) if has_colors else None
        if color and (definition is None or definition.color != color):
            definition = classes_by_color.get(color, definition)
        if definition is None and not (
            number in (0, IGNORE) or labels.is_black[row] or labels.is_ignored[row]
        ):
            definition = ClassDefinition(labels.name(row), class_id)
        if definition is not None and is_foreground_class(definition):
            decode = partial(_split_instances, labels, row, read_instance_labels)
            yield EncodedShape(definition.name, decode, class_id=definition.source_id)


def _split_instances(
    labels: Labels, row: int, read_instance_labels: Callable[[], Labels | None], size_hw: Size
) -> list[MaskCrop]:
    """Split a class by instance label. Pixels without one are split into connected components."""
    from scipy import ndimage

    check_same_size(labels.index.shape, size_hw)
    remaining = labels.index == row
    index_maps = []
    if (instance_labels := read_instance_labels()) is not None:
        check_same_size(instance_labels.index.shape, size_hw)
        numbers = instance_labels.numbers
        is_instance = np.where(np.isnan(numbers), ~instance_labels.is_black, numbers != 0)
        indices = (np.arange(1, len(numbers) + 1) * is_instance).astype(np.min_scalar_type(len(numbers)))
        index_maps.append(indices[instance_labels.index] * remaining)
        remaining &= index_maps[0] == 0
    if remaining.any():
        index_maps.append(ndimage.label(remaining, np.ones((3, 3)))[0])
    return [
        MaskCrop(index_map[window] == index, window[1].start, window[0].start)
        for index_map in index_maps
        for index, window in enumerate(ndimage.find_objects(index_map), 1)
        if window is not None
    ]
