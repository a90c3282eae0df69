"""The plugin's operations. Each runs in a worker thread and reports its progress."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
from skimage.measure import label as label_regions

from masklike.adapters.napari.planes import (
    FrameView,
    LabelSampler,
    PlaneIndex,
    PlaneStack,
    Window,
    get_axis_steps,
)
from masklike.core.concept import Concept
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS, MAX_CLASSES, MAX_EXAMPLES, Example
from masklike.core.result import Instance, Result
from masklike.core.sampling import sample_evenly
from masklike.io.annotations import MAX_PER_CLASS
from masklike.io.sequences import open_sequence

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

type ReportProgress = Callable[[int, int], None]  # Takes the finished and total counts; 0 of 0 is unknown.


class LabelsOutput:
    """Labels on a stack's grid, which a cancelled job leaves partly filled.

    Attributes:
        data: int32 labels with the image's shape.
        scores: The score of each label that is a detected object.
        plane_count: The number of planes written.
    """

    def __init__(self, stack: PlaneStack) -> None:
        try:
            self.data = np.zeros(stack.image.shape, np.int32)
        except MemoryError as error:
            raise InputError(
                f"Labels of shape {stack.image.shape} do not fit in memory. Crop the image layer."
            ) from error
        self.scores: list[float] = []
        self.plane_count = 0
        self._stack = stack

    def add_result(self, index: PlaneIndex, result: Result) -> None:
        """Write one plane."""
        labels = np.zeros(result.size_hw, np.int32)
        for instance in result.instances:
            labels[instance.window][instance.crop] = self._assign_label(instance)
        self._stack.write_plane(self.data, index, labels)
        self.plane_count += 1

    def _assign_label(self, instance: Instance) -> int:
        """Return the instance's track id, or its class's label value, or else a new label."""
        if instance.track_id is not None:
            return instance.track_id
        if instance.class_name != DEFAULT_CLASS:
            return int(instance.class_name)
        self.scores.append(instance.score)
        return len(self.scores)


def learn_concept(
    segmenter: Segmenter, stack: PlaneStack, sampler: LabelSampler, has_classes: bool, report: ReportProgress
) -> Concept:
    """Learn from up to `MAX_PER_CLASS` evenly spaced labeled planes per class. Other planes are ignored.

    With `has_classes`, each label value is a class that is named after it. Otherwise there is one class,
    and each connected region of one value is an object.
    """
    indices_by_class = defaultdict(list)
    for index, labels, _ in _iterate_labeled_planes(sampler, report):
        for value in np.unique(labels[labels != 0]).tolist() if has_classes else [1]:
            indices_by_class[int(value)].append(index)
    if len(indices_by_class) > MAX_CLASSES:
        raise InputError(f"{sampler.name!r} has over {MAX_CLASSES} classes. Set Label values to objects.")
    max_count = min(MAX_PER_CLASS, MAX_EXAMPLES // len(indices_by_class))
    values_by_index = defaultdict(list)
    for value, indices in sorted(indices_by_class.items()):
        for index in sample_evenly(indices, max_count):
            values_by_index[index].append(value)
    examples = []
    for index, values in values_by_index.items():
        report(0, 0)
        if plane := sampler.read_plane(index):  # The user may have erased it meanwhile.
            labels, image = plane[0][plane[1]], stack.read_plane(index, plane[1])
            examples += [
                Example(image, labels == value, str(value))
                if has_classes
                else Example(image, instance_labels=label_regions(labels))
                for value in values
            ]
    return segmenter.learn(examples)


def segment_planes(
    segmenter: Segmenter,
    concept: Concept,
    stack: PlaneStack,
    indices: Sequence[PlaneIndex],
    output: LabelsOutput,
    report: ReportProgress,
) -> None:
    """Segment each of the planes `indices` independently."""
    for finished_count, index in enumerate(indices):
        report(finished_count, len(indices))
        output.add_result(index, segmenter.segment(stack.read_plane(index), concept))


def propagate_labels(
    segmenter: Segmenter,
    stack: PlaneStack,
    sampler: LabelSampler,
    axis: int | None,
    is_volume: bool,
    output: LabelsOutput,
    report: ReportProgress,
) -> None:
    """Track the objects of the labeled planes along the array axis `axis`, keeping their label values.

    None selects the last stack axis with several planes. Sequences without a labeled plane stay empty.
    """
    axes = [each for each in stack.stack_axes if stack.image.shape[each] > 1 and axis in (None, each)]
    if not axes:
        raise InputError(f"{stack.image.name!r} has no planes along that axis. Select a stack and a slider.")
    position = stack.stack_axes.index(axes[-1])
    frame_count = stack.stack_shape[position]
    sequences: dict[tuple[PlaneIndex, PlaneIndex], dict[int, np.ndarray]] = defaultdict(dict)
    for index, labels, _ in _iterate_labeled_planes(sampler, report):
        if labels.min() < 0 or labels.max() >= 2**31:
            raise InputError(f"{sampler.name!r} has labels outside 0 to {2**31 - 1:,}. Renumber them.")
        sequences[index[:position], index[position + 1 :]][index[position]] = labels
    step_z, step_y, step_x = get_axis_steps(stack, (axes[-1], *stack.plane_axes))
    visited: set[PlaneIndex] = set()  # A backward pass visits planes long before it yields them.

    def visit_frame(indices: list[PlaneIndex], frame: int) -> None:
        visited.add(indices[frame])
        report(len(visited), len(sequences) * frame_count)

    for (before, after), keyframes in sequences.items():
        indices = [(*before, frame, *after) for frame in range(frame_count)]
        results = segmenter.track_objects(
            open_sequence(FrameView(stack, indices), stack.options),
            keyframes,
            is_volume=is_volume,
            spacing_zyx=(step_z, step_y, step_x) if is_volume else None,
            on_progress=partial(visit_frame, indices),
        )
        with closing(cast("Generator[Result]", results)):
            for frame, result in enumerate(results):
                output.add_result(indices[frame], result)
                visit_frame(indices, frame)


def _iterate_labeled_planes(
    sampler: LabelSampler, report: ReportProgress
) -> Iterator[tuple[PlaneIndex, np.ndarray, Window]]:
    """Yield the planes that have labels. Raise `InputError` if there is none."""
    is_empty = True
    for index in sampler.get_plane_indices():
        report(0, 0)
        if plane := sampler.read_plane(index):
            is_empty = False
            yield index, *plane
    if is_empty:
        raise InputError(f"{sampler.name!r} has no label over the image. Paint at least one object.")
