"""Propose the instances that an image's annotation lacks. Nothing here is persisted."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from masklike.annotation import geometry
from masklike.annotation.geometry import Box
from masklike.annotation.overlaps import assign_shared_pixels
from masklike.annotation.regions import crop_image
from masklike.batch.job import Job
from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import Example
from masklike.core.result import Instance, Result
from masklike.io.images import ImageLike, ReadOptions
from masklike.io.instance_labels import paint_instances

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

_MIN_DUPLICATE_OVERLAP = 0.2  # The fraction of a prediction that existing instances must cover.


def find_candidates(
    job: Job, source: ImageLike, existing: Sequence[Instance], excluded_region: Box | None = None
) -> list[Instance]:
    """Return the predictions that `existing` does not cover. The top class ignores the threshold."""
    result = job.segment_image(source, min_score=0)
    min_score = min(result.score, job.run_config["min_score"])
    return [
        candidate
        for name, score in result.scores.items()
        if score >= min_score
        for candidate in _select_uncovered(
            result.instances_of(name), [each for each in existing if each.class_name == name]
        )
        if not (excluded_region and _is_centered_in(candidate, excluded_region))
    ]


def complete_annotation(
    segmenter: Segmenter,
    source: ImageLike,
    read_options: ReadOptions,
    existing: Sequence[Instance],
    class_name: str,
    region: Box | None = None,
) -> list[Instance]:
    """Learn a class from its few instances in `existing`, and return the others in the image or `region`.

    Raises:
        InputError: No instance of the class lies in the image or `region`.
    """
    marked = [instance for instance in existing if instance.class_name == class_name]
    size_hw = marked[0].size_hw if marked else (0, 0)
    left, top, right, bottom = box = region or (0, 0, size_hw[1], size_hw[0])
    labels = paint_instances(marked, size_hw)[top:bottom, left:right]
    if not labels.any():
        location = "rectangle" if region else "image"
        raise InputError(
            f"No object of the class {class_name} is marked in the {location}. Mark a few first."
        )
    image = crop_image(source, box, read_options)
    with warnings.catch_warnings(action="ignore", category=MasklikeWarning):  # They assume full labels.
        concept = segmenter.learn([Example(image, None, class_name, instance_labels=labels)])
    predicted = segmenter.segment(image, concept, min_score=0).instances
    return _select_uncovered(
        [geometry.translate_instance(x, (left, top), size_hw) for x in predicted], existing
    )


def _select_uncovered(candidates: Sequence[Instance], existing: Sequence[Instance]) -> list[Instance]:
    """Drop the candidates that duplicate existing instances, and trim the others against them."""
    if not candidates:
        return []
    covered = Result(candidates[0].size_hw, {}, tuple(existing)).mask
    uncovered = [x for x in candidates if covered[x.window][x.crop].mean() < _MIN_DUPLICATE_OVERLAP]
    return [x for x in assign_shared_pixels(uncovered, existing, "existing")[: len(uncovered)] if x]


def _is_centered_in(instance: Instance, region: Box) -> bool:
    box = instance.box
    return all(region[axis] <= (box[axis] + box[axis + 2]) / 2 < region[axis + 2] for axis in (0, 1))
