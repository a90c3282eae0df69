"""Model normal appearance from negative images alone, and score a query's deviation from it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from masklike.methods.base import State
from masklike.methods.default.calibration import estimate_unseen_scores
from masklike.methods.default.patch_classifier import PatchScores
from masklike.methods.default.samples import Patches, ReferenceSample
from masklike.ops.maps import compute_peak
from masklike.ops.whitening import compute_whitened_norms, fit_whitening

LAYERS = slice(0, 2)  # The last layer is nearly invariant to scratches and stains.
RIDGE = 3.0
# In units of the logarithm of the distance:
MIN_MARGIN = 0.08  # From the typical normal image's peak to the threshold.
SINGLE_IMAGE_OFFSET = 0.22  # From the peak of the only image that was fitted to that of other normal images.
TEMPERATURE = 0.04


def fit_anomaly_model(samples: Sequence[ReferenceSample], get_features: Callable[[int], Tensor]) -> State:
    """Fit a Gaussian to the negatives' patches, and a threshold to the peak distances of held-out images.

    An image with only a negative region may have a defect elsewhere, so it does not set the threshold.

    Args:
        samples: One for each negative reference.
        get_features: Returns the (3, g, g, C) unit features of the reference at an index.
    """
    state = _fit_gaussian(samples)
    scored = [i for i, sample in enumerate(samples) if sample.is_negative_image] or list(range(len(samples)))
    regions = [sample for index, sample in enumerate(samples) if index not in scored]
    peaks = estimate_unseen_scores(
        len(scored),
        state,
        lambda indices: _fit_gaussian([samples[scored[index]] for index in indices] + regions),
        lambda model, index: compute_peak(_compute_log_distance(get_features(scored[index]), model)),
    )
    peaks += SINGLE_IMAGE_OFFSET * (len(scored) == 1)
    return {**state, "anomaly_threshold": peaks.mean() + peaks.std(correction=0).clamp(min=MIN_MARGIN)}


def _fit_gaussian(samples: Sequence[ReferenceSample]) -> State:
    mean, covariance = Patches.concatenate([sample.background for sample in samples]).compute_moments(LAYERS)
    return {"normal_mean": mean, "normal_whitening": fit_whitening(covariance, RIDGE)}


def _compute_log_distance(features: Tensor, state: State) -> Tensor:
    """Map (3, g, g, C) unit features to the (g, g) logarithm of their Mahalanobis distance."""
    centered = features[LAYERS].flatten(1, 2) - state["normal_mean"][:, None]
    norms = compute_whitened_norms(centered, state["normal_whitening"])
    return norms.log().mean(dim=0).view(features.shape[1:3])


def compute_anomaly_logits(features: Tensor, state: State) -> Tensor:
    """Map (3, g, g, C) unit features to (g, g) logits. The peak of a normal image is usually negative."""
    return (_compute_log_distance(features, state) - state["anomaly_threshold"]) / TEMPERATURE


def score_anomalies(features: Tensor, state: State) -> PatchScores:
    """Score (3, g, g, C) unit features. The foreground score is the squared distance over a typical one."""
    logits = compute_anomaly_logits(features, state)
    foreground_score = (2 * TEMPERATURE * (logits - logits.quantile(0.25))).expm1().clamp(min=0)
    presence = float(torch.tensor(compute_peak(logits)).sigmoid())
    return PatchScores(presence, torch.zeros_like(logits), foreground_score, logits.sigmoid())


def is_anomaly_model(state: State) -> bool:
    """Return whether the class was learned from negative images alone."""
    return "prototypes" not in state
