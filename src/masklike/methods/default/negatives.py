"""Adapt a class's presence score to its negative images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from masklike.core.sampling import sample_evenly
from masklike.methods.base import Reference, State
from masklike.methods.default.anomaly import compute_anomaly_logits, fit_anomaly_model
from masklike.methods.default.calibration import estimate_unseen_scores
from masklike.methods.default.patch_classifier import fit_patch_classifier
from masklike.methods.default.samples import Patches, ReferenceSample
from masklike.ops.maps import compute_peak

DEVIATION_COUNT, MIN_MARGIN = 0.5, 0.25  # From the negatives' mean contrast logit to the threshold.
MAX_ANOMALY_WEIGHT = 0.75
USELESS_ANOMALY_LOGIT = -4.0  # If the positives have it, they look no more anomalous than the negatives.
SCENE_COSINE_RANGE = (0.35, 0.55)  # Between the backgrounds of positives and negatives: unrelated, and alike.
MAX_SCORED_POSITIVES = 8


def calibrate_on_negatives(
    references: Sequence[Reference],
    samples: Sequence[ReferenceSample],
    classifier: State,
    get_features: Callable[[int], Tensor],
    compute_contrast: Callable[[Tensor, State], float],
) -> State:
    """Note negative regions. With wholly negative images, add a contrast offset and an anomaly model.

    Args:
        references: All of the class.
        samples: One for each reference.
        classifier: Fitted on all samples.
        get_features: Returns the (3, g, g, C) unit features of the reference at an index.
        compute_contrast: Returns the contrast logit of such features under a classifier.
    """
    negatives = [index for index, reference in enumerate(references) if reference.is_negative_image]
    region_count = sum(reference.negative_mask is not None for reference in references) - len(negatives)
    state = {"has_negative_regions": torch.tensor(region_count > 0)}
    if not negatives:
        return state
    others = [sample for index, sample in enumerate(samples) if index not in negatives]
    negative_samples = [samples[index] for index in negatives]
    logits = estimate_unseen_scores(
        len(negatives),
        classifier,
        lambda kept: fit_patch_classifier(others + [negative_samples[position] for position in kept]),
        lambda model, position: compute_contrast(get_features(negatives[position]), model),
    )
    # Easy negatives never lower the threshold.
    threshold = (logits.mean() + (DEVIATION_COUNT * logits.std(correction=0)).clamp(min=MIN_MARGIN)).clamp(
        min=0
    )

    model = fit_anomaly_model(negative_samples, lambda position: get_features(negatives[position]))
    positives = sample_evenly([i for i, x in enumerate(references) if x.box], MAX_SCORED_POSITIVES)
    peaks = torch.tensor([compute_peak(compute_anomaly_logits(get_features(i), model)) for i in positives])
    shortfall = peaks.mean().clamp(USELESS_ANOMALY_LOGIT, 0)
    weight = (
        MAX_ANOMALY_WEIGHT
        * (1 - shortfall / USELESS_ANOMALY_LOGIT)
        * _compute_relevance(others, negative_samples)
    )
    state["contrast_offset"] = -threshold - weight * shortfall
    return {**state, **model, "anomaly_weight": weight} if weight else state


def _compute_relevance(*groups: Sequence[ReferenceSample]) -> Tensor:
    """Return 1 if two groups have similar backgrounds. If not, any query deviates from the negatives: 0."""
    backgrounds = (Patches.concatenate([sample.background for sample in group]) for group in groups)
    first, second = (patches.weights @ patches.features[-1].float() for patches in backgrounds)
    low, high = SCENE_COSINE_RANGE
    return ((torch.cosine_similarity(first, second, dim=0) - low) / (high - low)).clamp(0, 1)
