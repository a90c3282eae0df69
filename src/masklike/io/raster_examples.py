"""Turn GeoJSON labels into arrays, and cut the examples on a large raster into windows."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS, Example
from masklike.core.result import Instance
from masklike.core.sampling import sample_evenly
from masklike.io.annotations.documents import parse_class_name
from masklike.io.decoders import translate_read_errors
from masklike.io.geo import Raster, RasterWindow
from masklike.io.geo.tiff_windows import Box
from masklike.io.geojson import is_geojson_file, read_geojson_instances
from masklike.io.images import ImageLike, describe_source, open_raster, read_image
from masklike.io.instance_labels import clip_instance, paint_instances, shift_instance
from masklike.io.read_options import ReadOptions

MAX_WINDOW_COUNT = 8  # For each class on one raster.
MIN_WINDOW_SIDE, DEFAULT_WINDOW_SIDE, MAX_WINDOW_SIDE = 128, 1024, 4096
MIN_WINDOW_DIAMETERS, MAX_WINDOW_DIAMETERS = 3, 32  # A window's side, in instance diameters.
MAX_ASPECT_RATIO = 1.5
_MAX_CENTER_COUNT = 256


def read_geojson_examples(
    image: ImageLike,
    path: str | os.PathLike[str],
    options: ReadOptions = ReadOptions(),
    class_name: str = DEFAULT_CLASS,
) -> list[Example]:
    """Return an example for each class of a GeoJSON file: QuPath's classification, or the property `class`.

    Args:
        image: The annotated image. Only its header is read if it is a GeoTIFF or a large slide.
        path: The GeoJSON file.
        options: The level and bands that the image will be read with.
        class_name: The class of the features if none is classified.

    Raises:
        InputError: A file is unreadable, or no polygon lies on the image.
    """
    instances, definitions = read_geojson_instances(path, image, *_read_grid(image, options))
    names = dict.fromkeys(instance.class_name or class_name for instance in instances)
    return [Example(image, path, name, class_definitions=definitions) for name in names]


def resolve_raster_examples(examples: Sequence[Example], options: ReadOptions) -> Iterator[Example]:
    """Yield equivalent examples without GeoJSON. Those on a large raster become examples on its windows."""
    labeled_by_key: dict[tuple[Raster, str, bool], list[tuple[Example, list[Instance]]]] = {}
    for example in examples:
        labels = example.mask if example.instance_labels is None else example.instance_labels
        if is_geojson_file(labels):
            size_hw, raster = _read_grid(example.image, options)
            instances = _select_class(
                example, *read_geojson_instances(str(labels), example.image, size_hw, raster)
            )
            if raster and raster.is_large:
                key = raster, example.class_name, example.negative
                labeled_by_key.setdefault(key, []).append((example, instances))
            else:
                yield _attach_labels(example, paint_instances(instances, size_hw), raster)
        elif labels is None and (raster := _open_large_raster(example.image, options)):
            yield from (
                _crop_prompt(example, raster) if example.is_prompted else _crop_negative(example, raster)
            )
        else:
            yield example
    for (raster, *_), labeled in labeled_by_key.items():
        yield from _crop_labels(labeled[0][0], [x for _, instances in labeled for x in instances], raster)


def select_label_windows(instances: Sequence[Instance], size_hw: tuple[int, int]) -> list[Box]:
    """Return tight windows around the densest groups of instances, since the rest may be unlabeled."""
    boxes = np.array([instance.box for instance in instances])
    diameter = float(np.median((boxes[:, 2:] - boxes[:, :2]).max(axis=1)))
    max_side = min(max(MAX_WINDOW_DIAMETERS * diameter, 2 * MIN_WINDOW_SIDE), MAX_WINDOW_SIDE)
    centers, remaining = (boxes[:, :2] + boxes[:, 2:]) / 2, np.arange(len(boxes))
    windows: list[Box] = []
    while len(remaining) and len(windows) < MAX_WINDOW_COUNT:
        groups = (
            remaining[np.abs(centers[remaining] - centers[index]).max(axis=1) <= max_side / 2]
            for index in sample_evenly(remaining.tolist(), _MAX_CENTER_COUNT)
        )
        group = max(groups, key=len)
        start, stop = boxes[group, :2].min(axis=0), boxes[group, 2:].max(axis=0)
        center, extent = (start + stop) / 2, stop - start + diameter
        if (stop - start).max() > 1.5 * MAX_WINDOW_SIDE:  # Show an outline, so that there is background.
            largest = max((instances[index] for index in group), key=lambda instance: instance.area)
            center = np.add(largest.box[:2], (largest.crop[0].argmax(), 0))
        min_side = max(MIN_WINDOW_SIDE, MIN_WINDOW_DIAMETERS * diameter, extent.max() / MAX_ASPECT_RATIO)
        extent = np.minimum(np.maximum(extent, min_side), 1.5 * MAX_WINDOW_SIDE)
        windows.append(_fit_window(center, extent, size_hw))
        remaining = np.setdiff1d(remaining, group)
    return windows


def _read_grid(image: ImageLike, options: ReadOptions) -> tuple[tuple[int, int], Raster | None]:
    raster = open_raster(image, options)
    return raster.size_hw if raster else read_image(image, options, min_side=1).size_hw, raster


def _open_large_raster(image: ImageLike, options: ReadOptions) -> Raster | None:
    try:
        raster = open_raster(image, options)
    except InputError:  # Decoding reports it, or skips a negative image.
        return None
    return raster if raster and raster.is_large else None


def _select_class(
    example: Example, instances: list[Instance], definitions: Sequence[ClassDefinition]
) -> list[Instance]:
    """Return the instances of the example's class, or all if the file has none or needs no choice."""
    if not definitions or (len(definitions) == 1 and example.class_name == DEFAULT_CLASS):
        return instances
    if selected := [x for x in instances if x.class_name == parse_class_name(example.class_name)]:
        return selected
    names = ", ".join(dict.fromkeys(repr(instance.class_name) for instance in instances))
    raise InputError(
        f"The GeoJSON for {describe_source(example.image)} has no class {example.class_name!r} on it. "
        f"Set --class (class_name) to one of {names}, or use read_geojson_examples."
    )


def _attach_labels(example: Example, labels: np.ndarray, raster: Raster | None) -> Example:
    """Return the example with (H, W) `labels`, except on nodata."""
    if raster:
        with translate_read_errors(describe_source(example.image)):
            box = example.image.box if isinstance(example.image, RasterWindow) else raster.box
            labels[raster.read_nodata_mask(box)] = 0
    return replace(example, mask=None, instance_labels=labels)


def _crop_labels(example: Example, instances: Sequence[Instance], raster: Raster) -> Iterator[Example]:
    cropped = []
    for box in select_label_windows(instances, raster.size_hw):
        size_hw = box[3] - box[1], box[2] - box[0]
        inside = [
            shift_instance(x, -box[0], -box[1], size_hw)
            for each in instances
            if (x := clip_instance(each, box))
        ]
        windowed = replace(example, image=RasterWindow(raster, box, describe_source(example.image)))
        cropped.append(_attach_labels(windowed, paint_instances(inside, size_hw), raster))
    # If all labels are on nodata, an empty example remains to be reported.
    yield from [each for each in cropped if np.asarray(each.instance_labels).any()] or cropped[:1]


def _crop_prompt(example: Example, raster: Raster) -> Iterator[Example]:
    try:
        box, clicks, background = (
            np.array(() if x is None else x, float).reshape(-1, 2)
            for x in (example.box, example.clicks, example.background_clicks)
        )
    except TypeError, ValueError:
        raise InputError("A box or click is not a list of numbers. Give pixel coordinates.") from None
    points = np.concatenate([box, clicks, background])
    if not ((points >= 0) & (points <= raster.size_hw[::-1])).all():
        raise InputError(
            f"A box or click lies outside {describe_source(example.image)}. Give its level's pixels."
        )
    extent = MIN_WINDOW_DIAMETERS * np.ptp(points, axis=0).max()
    # Prompts share a window where possible, so that one's object is not the other's background.
    side = DEFAULT_WINDOW_SIDE * 2 ** max(0, math.ceil(math.log2(max(1, extent) / DEFAULT_WINDOW_SIDE)))
    center = ((points.min(axis=0) + points.max(axis=0)) / side).round() * side / 2
    window = _fit_window(center, np.full(2, side), raster.size_hw)
    yield replace(
        example,
        image=RasterWindow(raster, window, describe_source(example.image)),
        box=(box - window[:2]).ravel().tolist() or None,
        clicks=(clicks - window[:2]).tolist(),
        background_clicks=(background - window[:2]).tolist(),
    )


def _crop_negative(example: Example, raster: Raster) -> Iterator[Example]:
    """Yield windows at the centers of the raster's quadrants."""
    for position in ((0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)):
        center = np.multiply(position, raster.size_hw[::-1])
        box = _fit_window(center, np.full(2, DEFAULT_WINDOW_SIDE), raster.size_hw)
        yield replace(example, image=RasterWindow(raster, box, describe_source(example.image)))


def _fit_window(center_xy: np.ndarray, extent_xy: np.ndarray, size_hw: tuple[int, int]) -> Box:
    """Return the window with this center and extent, shifted and then clipped to fit the raster."""
    extent = np.minimum(np.ceil(extent_xy), size_hw[::-1])
    start = np.clip((center_xy - extent / 2).round(), 0, size_hw[::-1] - extent)
    left, top, right, bottom = np.r_[start, start + extent].astype(int).tolist()
    return left, top, right, bottom
