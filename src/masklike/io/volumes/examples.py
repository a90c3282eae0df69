"""Convert the drawn slices of label volumes to examples."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS, Example
from masklike.core.sampling import sample_evenly
from masklike.io import decoders
from masklike.io.read_options import ReadOptions
from masklike.io.volumes.drawn import find_drawn_slices
from masklike.io.volumes.formats import has_scan_suffix, is_volume, read_volume, validate_labels
from masklike.io.volumes.labels import find_label_values, read_label_names, read_label_volume
from masklike.io.volumes.volume import Volume, VolumeSlice

MAX_SLICES_PER_CLASS = 20


def read_volume_examples(
    image: str | os.PathLike[str] | Volume,
    labels: str | os.PathLike[str] | np.ndarray,
    classes: str | Mapping[int, str] | None = None,
    options: ReadOptions = ReadOptions(),
    *,
    max_per_class: int = MAX_SLICES_PER_CLASS,
) -> list[Example]:
    """Return an example for each drawn slice and each class in it. Undrawn slices are unlabeled.

    Args:
        image: A volume or its path.
        labels: The path of a label volume, or (T, Z, Y, X) or (Z, Y, X) integers.
        classes: The class of each value to read, or one class of which each value is a separate object.
            By default, each value of a scan is a class, and each value of a TIFF stack is an object.
        options: `mask_value` selects one value, `page` one slice, and `axis` the direction of the slices.
        max_per_class: Use at most this many evenly spaced slices of each class.

    Raises:
        InputError: A file is unreadable, the grids differ, or no slice holds a selected value.
    """
    volume = image if isinstance(image, Volume) else read_volume(image, options)
    if isinstance(labels, np.ndarray):
        array, segment_names = validate_labels(labels, volume), {}
    else:
        array, segment_names = read_label_volume(labels, volume), read_label_names(Path(labels), options)
    drawn = find_drawn_slices(array, volume, options.axis)
    values = find_label_values(array)
    if isinstance(classes, Mapping):
        names = dict(classes)
    else:
        is_class_map = volume.format != "tiff" and len(values) > 1
        if classes is None and options.mask_value is None and (is_class_map or segment_names):
            names = {value: segment_names.get(value) or str(value) for value in values}
        else:
            selected = [value for value in values if options.mask_value in (None, "all", value)]
            names = dict.fromkeys(selected, classes or DEFAULT_CLASS)
    values_by_class: dict[str, list[int]] = defaultdict(list)
    for value in values:
        if value in names:
            values_by_class[names[value]].append(value)
    definitions = [
        ClassDefinition(name, ids[0] if len(ids) == 1 else None) for name, ids in values_by_class.items()
    ]
    indices = [index for index in drawn if options.page in (None, index)]
    values_by_slice = {index: set(np.unique(drawn[index]).tolist()) for index in indices}
    examples = []
    for name, class_values in values_by_class.items():
        present = [index for index in indices if not values_by_slice[index].isdisjoint(class_values)]
        for index in sample_evenly(present, max_per_class):
            mask = np.isin(drawn[index], class_values)
            example = Example(drawn.slices[index], mask, name, class_definitions=definitions)
            has_objects = len(class_values) > 1 and not isinstance(classes, Mapping)
            examples.append(
                replace(example, mask=None, instance_labels=drawn[index] * mask) if has_objects else example
            )
    if not examples:
        raise InputError(
            f"No selected slice of {volume.path} has a selected label. Its labels have the values "
            f"{values[:10]} in slices {list(drawn)[:10]}. Check --labels, --mask-value and --page."
        )
    return examples


def is_volume_example(image: object, labels: object, options: ReadOptions) -> bool:
    """Return whether `image` and `labels` are volumes. With `page`, TIFF and DICOM files are images."""
    if isinstance(image, Volume):
        return True
    if not isinstance(image, str | os.PathLike) or not isinstance(labels, str | os.PathLike):
        return False
    if has_scan_suffix(labels):
        return has_scan_suffix(image) or is_volume(image) or decoders.is_dicom(Path(image))
    if Path(image).is_dir() or has_scan_suffix(image):
        return is_volume(image) and (is_volume(labels) or decoders.is_dicom(Path(labels)))
    return (
        options.page is None and is_volume(image) and (is_volume(labels) or decoders.is_dicom(Path(labels)))
    )


def expand_volume_examples(examples: Iterable[Example], options: ReadOptions) -> list[Example]:
    """Replace each example of a whole volume by the examples of its drawn slices."""
    expanded: list[Example] = []
    for example in examples:
        image, labels = (
            example.image,
            example.mask if example.instance_labels is None else example.instance_labels,
        )
        if labels is None or not is_volume_example(image, labels, options):
            expanded.append(example)
            continue
        is_one_class = example.negative or example.mask is None or example.class_name != DEFAULT_CLASS
        classes = example.class_name if is_one_class else None
        slices = read_volume_examples(image, labels, classes, options)  # type: ignore[arg-type]
        expanded += (
            [replace(each, negative=True, class_definitions=()) for each in slices]
            if example.negative
            else slices
        )
    return expanded


def adopt_example_axis(examples: Iterable[Example], options: ReadOptions) -> ReadOptions:
    """Set an unset `options.axis` to the axis on which the examples were drawn, unless it is the default."""
    for example in () if options.axis else examples:
        if isinstance(example.image, VolumeSlice):
            slices = example.image.slices
            if slices.axis != slices.volume.get_slices().axis:
                return replace(options, axis=slices.plane or slices.axis)
    return options
