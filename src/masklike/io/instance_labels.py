"""Convert between instances and label arrays, in which 0 is background and each other value one object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from masklike.core.result import Instance


def paint_instances(instances: Sequence[Instance], size_hw: tuple[int, int]) -> np.ndarray:
    """Return (H, W) unsigned labels, `index + 1` for each instance. The smaller one gets shared pixels."""
    labels = np.zeros(size_hw, np.min_scalar_type(len(instances)))
    for label, instance in sorted(enumerate(instances, 1), key=lambda pair: -pair[1].area):
        labels[instance.window][instance.crop] = label
    return labels


def split_instances(labels: np.ndarray, class_name: str) -> Iterator[Instance]:
    """Yield an instance with score 1 for each value of compact (H, W) `labels`."""
    from scipy.ndimage import find_objects

    for label, window in enumerate(find_objects(labels), 1):
        if window is not None:
            rows, columns = window
            box = columns.start, rows.start, columns.stop, rows.stop
            yield Instance(class_name, 1.0, box, labels[window] == label, labels.shape)


def intersect_boxes(first: Sequence[int], second: Sequence[int]) -> tuple[int, int, int, int] | None:
    """Return the intersection of two (left, top, right, bottom) boxes, or None if it is empty."""
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right, bottom = min(first[2], second[2]), min(first[3], second[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def slice_crop(instance: Instance, box: Sequence[int]) -> np.ndarray:
    """Return the view of an instance's crop that lies inside `box`, which must intersect the instance's."""
    left, top = instance.box[:2]
    return instance.crop[max(0, box[1] - top) : box[3] - top, max(0, box[0] - left) : box[2] - left]


def shift_instance(instance: Instance, x: int, y: int, size_hw: tuple[int, int]) -> Instance:
    """Return the instance moved by (x, y) into an image of `size_hw`."""
    left, top, right, bottom = instance.box
    return replace(instance, box=(left + x, top + y, right + x, bottom + y), size_hw=size_hw)


def trim_instance(instance: Instance) -> Instance | None:
    """Return the instance with a tight box, or None if it has no pixel."""
    if not instance.crop.any():
        return None
    tight = Instance.from_mask(instance.crop, instance.class_name, instance.score)
    tight = shift_instance(tight, *instance.box[:2], instance.size_hw)
    return replace(instance, box=tight.box, crop=tight.crop)


def clip_instance(instance: Instance, box: Sequence[int]) -> Instance | None:
    """Return the part of an instance inside `box`, or None if there is none."""
    shared = intersect_boxes(instance.box, box)
    return trim_instance(replace(instance, box=shared, crop=slice_crop(instance, shared))) if shared else None


def compact_labels(labels: np.ndarray) -> np.ndarray:
    """Renumber (H, W) labels from 1 in raster order, in the smallest unsigned type."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))  # There are far fewer runs than pixels.
    values, first_runs, run_rows = np.unique(flat[starts], return_index=True, return_inverse=True)
    rows = np.flatnonzero(values)
    ids = np.zeros(len(values), np.min_scalar_type(len(rows)))
    ids[rows[np.argsort(first_runs[rows])]] = np.arange(1, len(rows) + 1)
    return np.repeat(ids[run_rows], np.diff(starts, append=flat.size)).reshape(labels.shape)


def label_components(mask: np.ndarray) -> np.ndarray:
    """Return the 8-connected components of an (H, W) bool mask, numbered as `compact_labels` does."""
    from scipy.ndimage import label

    components, component_count = label(mask, np.ones((3, 3)))
    return np.asarray(components, np.min_scalar_type(component_count))


def merge_labels(labels: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Paint compact (H, W) `added` over `labels`. Two objects with an IoU above 0.5 become one."""
    merged = labels.astype(np.int32)
    areas = np.bincount(labels[labels > 0], minlength=1)
    for label, instance in enumerate(split_instances(added, ""), len(areas)):
        overlaps = np.bincount(labels[instance.window][instance.crop], minlength=len(areas))
        duplicates = np.flatnonzero(3 * overlaps[1:] > areas[1:] + instance.area) + 1
        merged[instance.window][instance.crop] = duplicates[0] if len(duplicates) else label
    return compact_labels(merged)
