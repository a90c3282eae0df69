"""Combine the evidence for one frame: the forward and backward passes and, in a volume, the diffusion."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from masklike.core.result import Instance
from masklike.inference.tracking.diffusion import Diffusion
from masklike.inference.tracking.patches import (
    Patch,
    compute_iou,
    compute_signed_distance,
    crop_mask,
    enclose_boxes,
    get_window,
    pad_box,
    resolve_overlaps,
    shift_box,
)
from masklike.inference.tracking.tracks import Observation
from masklike.methods.encoded_image import Box

MIN_BLENDED_IOU = 0.5  # Blending masks that agree less would shrink the object.
MIN_THRESHOLD, PEAK_FRACTION = 0.06, 0.3  # A slice's diffusion threshold rises with its peak.
OUTLINE_WIDTH = 0.8  # Over which a mask's vote rises from 0 to 1, in units of its radius.
type WeightedPass = tuple[
    Sequence[Observation], float
]  # A pass and the nearness of its keyframe, from 0 to 1.


def merge_frame(passes: Sequence[WeightedPass]) -> list[Instance]:
    """Return the objects of a video's frame. One that a pass has lost is taken from the other."""
    if len(passes) == 1:
        return [each.instance for each in passes[0][0] if each.instance]
    patches, templates = [], []
    for observations in _group_observations(passes).values():
        visible = [
            (each.instance, weight * each.instance.score) for each, weight in observations if each.instance
        ]
        if visible:
            best = max(visible, key=lambda pair: pair[1])
            blended = visible if compute_iou(visible[0][0], visible[-1][0]) >= MIN_BLENDED_IOU else [best]
            box = pad_box(enclose_boxes(each.box for each, _ in blended), 1, best[0].size_hw)
            votes = [(weight + 1e-6) * _compute_vote(each, box) for each, weight in blended]
            patches.append(Patch(box, np.sum(votes, axis=0)))
            templates.append(best[0])
    return _extract_instances(patches, templates)


def merge_slice(
    passes: Sequence[WeightedPass], diffusions: Mapping[int | None, Diffusion], index: int
) -> list[Instance]:
    """Return the objects of a slice. The diffusion decides to the extent that the passes are unreliable."""
    patches, templates = [], []
    for track_id, observations in _group_observations(passes).items():
        total = sum(weight for _, weight in observations)
        weighted = [(each.instance, each.reliability * weight / total) for each, weight in observations]
        diffusion_weight = 1 - sum(weight for _, weight in weighted)
        template, diffused = diffusions[track_id].instance, diffusions[track_id].sample_frame(index)
        if not (boxes := [each.box for each in (diffused, *(instance for instance, _ in weighted)) if each]):
            continue
        box = pad_box(enclose_boxes(boxes), 1, template.size_hw)
        votes = np.full((box[3] - box[1], box[2] - box[0]), -1, np.float32)
        if diffused:
            threshold = MIN_THRESHOLD + PEAK_FRACTION * diffused.values.max()
            votes[get_window(shift_box(diffused.box, -box[0], -box[1]))] += diffused.values / threshold
        votes = diffusion_weight * votes.clip(max=1)
        score = diffusion_weight * float(diffused.values.max()) if diffused else 0
        for instance, weight in weighted:
            votes += weight * (_compute_vote(instance, box) if instance else -1)
            score += weight * (instance.score if instance else 0)
        patches.append(Patch(box, votes))
        templates.append(replace(template, score=min(max(score, 0), 1)))
    return _extract_instances(patches, templates)


def _group_observations(passes: Sequence[WeightedPass]) -> dict[int | None, list[tuple[Observation, float]]]:
    groups: dict[int | None, list[tuple[Observation, float]]] = {}
    for observations, weight in passes:
        for observation in observations:
            groups.setdefault(observation.track_id, []).append((observation, weight))
    return groups


def _compute_vote(instance: Instance, box: Box) -> np.ndarray:
    """Return (h, w) values that rise from -1 outside a mask to 1 inside it."""
    width = max(1, OUTLINE_WIDTH * math.sqrt(instance.area / math.pi))
    return np.tanh(compute_signed_distance(crop_mask(instance, box)) / width)


def _extract_instances(patches: Sequence[Patch], templates: Sequence[Instance]) -> list[Instance]:
    """Return the disjoint, non-empty instances of the patches, with the identities of `templates`."""
    patches = resolve_overlaps(patches, templates[0].size_hw) if templates else []
    instances = (patch.to_instance(each, each.score) for patch, each in zip(patches, templates, strict=True))
    return [instance for instance in instances if instance]
