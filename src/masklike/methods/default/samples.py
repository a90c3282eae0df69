"""Reduce each reference to a bounded sample of labeled patches, so that refitting needs no encoder."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.methods.base import Reference
from masklike.methods.default.views import View, generate_views, measure_instances
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.discriminant import Moments, compute_moments
from masklike.ops.features import l2_normalize

MAX_SAMPLE_COUNT, MIN_SAMPLES_PER_REFERENCE = 6144, 32  # Of background patches; half as many of foreground.
MAX_AUGMENTED_REFERENCES = 8  # Positives, and as many negatives. Further ones show the real variation.
# Above these reference counts, sampling the same positions in each image would omit parts of a fixed scene.
MAX_ALIGNED_COUNT_POSITIVE, MAX_ALIGNED_COUNT_NEGATIVE = 16, 10
PHASE_STEP = (math.sqrt(5) - 1) / 2  # Its multiples are spread evenly modulo 1.
NEGATIVE_REGION_WEIGHT = 0.5  # Of a negative region, relative to a whole view.
SIMILAR_THRESHOLD, DUPLICATE_THRESHOLD = 0.5, 0.85  # On a scale from background (0) to foreground (1).


@dataclass(frozen=True, eq=False)
class Patches:
    """Weighted patches."""

    features: Tensor  # (3, n, C) float16 unit features.
    weights: Tensor  # (n,)
    coverage: Tensor  # (n,): the foreground fraction.

    @classmethod
    def concatenate(cls, parts: Sequence[Patches]) -> Patches:
        return cls(
            torch.cat([part.features for part in parts], dim=1),
            torch.cat([part.weights for part in parts]),
            torch.cat([part.coverage for part in parts]),
        )

    def sample_patches(self, max_count: int, phase: float = 0.0) -> Patches:
        """Keep evenly spaced patches of nonzero weight, from `phase` of a step on, and the total weight."""
        (indices,) = self.weights.nonzero(as_tuple=True)
        if len(indices) > max_count:
            indices = indices[
                (torch.arange(max_count) * len(indices) + int(phase * len(indices))) // max_count
            ]
        weights = self.weights[indices]
        weights *= self.weights.sum() / weights.sum().clamp(min=1e-12)
        return Patches(self.features[:, indices], weights, self.coverage[indices])

    def compute_moments(self, layers: slice = slice(None)) -> Moments:
        return compute_moments(self.features[layers].float(), self.weights)


@dataclass(frozen=True, eq=False)
class ReferenceSample:
    """The patches of one reference's views."""

    foreground: Patches
    background: Patches
    prototype: Tensor | None  # (C,): the unit mean of the last layer's foreground; None in a negative image.
    is_negative_image: bool


_SAMPLES: WeakKeyDictionary[Reference, dict[tuple[int, bool], ReferenceSample]] = WeakKeyDictionary()


def sample_references(
    references: Sequence[Reference], extract_features: Callable[[EncodedImage], Tensor], augment: bool
) -> list[ReferenceSample]:
    """Sample each reference of a class once. `extract_features` returns (3, h, w, C) unit features."""
    sizes, samples, counts = measure_instances(references), [], Counter[bool]()
    for index, reference in enumerate(references):
        raise_if_cancelled()
        counts[is_positive := reference.box is not None] += 1
        is_augmented = augment and counts[is_positive] <= MAX_AUGMENTED_REFERENCES
        cached, key = _SAMPLES.setdefault(reference, {}), (len(references), is_augmented)
        if key not in cached:
            max_aligned_count = MAX_ALIGNED_COUNT_POSITIVE if is_positive else MAX_ALIGNED_COUNT_NEGATIVE
            phase = index * PHASE_STEP % 1 if len(references) > max_aligned_count else 0.0
            views = generate_views(reference, sizes, is_augmented)
            cached[key] = _sample_views(views, extract_features, len(references), phase)
        samples.append(cached[key])
    return samples


def _sample_views(
    views: Iterable[View],
    extract_features: Callable[[EncodedImage], Tensor],
    reference_count: int,
    phase: float,
) -> ReferenceSample:
    """Sample the views of one of `reference_count` references."""
    foreground, background, prototype, prototype_resolution = [], [], None, 0.0
    for view in views:
        features, coverage = extract_features(view.image).flatten(1, 2), view.coverage.flatten()
        foreground.append(patches := Patches(features.half(), coverage, coverage))
        background.append(
            Patches(patches.features, _compute_background_weights(view, features[-1]), coverage)
        )
        # The prototype comes from the first view in which an instance fills a patch, or the closest.
        if coverage.any() and (resolution := min(view.instance_width_patches, 1.0)) > prototype_resolution:
            prototype, prototype_resolution = l2_normalize(coverage @ features[-1]), resolution
    max_count = max(math.ceil(MAX_SAMPLE_COUNT / reference_count), MIN_SAMPLES_PER_REFERENCE)
    return ReferenceSample(
        Patches.concatenate(foreground).sample_patches(max_count // 2, phase),
        Patches.concatenate(background).sample_patches(max_count, phase),
        prototype,
        view.reference.is_negative_image,
    )


def _compute_background_weights(view: View, features: Tensor) -> Tensor:
    """Return the (N,) weight of each patch as a background sample, given (N, C) unit features."""
    coverage, negative = view.coverage.flatten(), view.negative_coverage.flatten()
    negative_weights = negative * (
        NEGATIVE_REGION_WEIGHT * len(coverage) / negative.sum().clamp(min=1)
    ).clamp(min=1)
    if view.reference.box is None:  # The rest of a negative image is unlabeled.
        return negative_weights
    if coverage.all() and view.reference.mask.all():  # `1 - coverage` would be rounding error alone.
        return torch.zeros_like(coverage)
    is_unlabeled = _find_unlabeled_instances(features, coverage, view.reference.is_partial)
    return torch.maximum((1 - coverage) * ~is_unlabeled, negative_weights)


def _find_unlabeled_instances(features: Tensor, coverage: Tensor, is_partial: bool) -> Tensor:
    """Return (N,) bool: patches outside the mask that are too like it to be used as background.

    Unless the reference `is_partial`, its near-duplicates must outnumber the labeled patches.
    """
    if not coverage.any() or bool((coverage > 0).all()):
        return torch.zeros_like(coverage, dtype=torch.bool)
    similarity = features @ l2_normalize(coverage @ features)
    low, high = similarity[coverage == 0].quantile(0.25), coverage @ similarity / coverage.sum()
    relative = (similarity - low) / (high - low).clamp(min=0.1) * (coverage == 0)
    has_duplicates = (relative > DUPLICATE_THRESHOLD).sum() > coverage.count_nonzero()
    return (relative > SIMILAR_THRESHOLD) & (is_partial or has_duplicates)
