"""Fit a foreground classifier on reference patches, and score the patches of a query with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.methods.base import ScoreMaps, State
from masklike.methods.default.presence import Statistics, fit_presence_model
from masklike.methods.default.samples import Patches, ReferenceSample
from masklike.ops.discriminant import fit_discriminant
from masklike.ops.features import compute_dot_products, l2_normalize

LAYER_WEIGHTS = (0.2, 0.2, 0.6)
NEIGHBOR_WEIGHT = 0.3
NEIGHBOR_TEMPERATURE = 0.03
MAX_FOREGROUND_PATCHES, MAX_BACKGROUND_PATCHES = 256, 384  # In the bank, for each of up to four references.
MAX_REQUIRED_SCORE = 0.6


@dataclass(frozen=True, eq=False)
class PatchScores(ScoreMaps):
    """`foreground_score` is about 0 on background and 1 on a perfect match."""

    confidence: Tensor  # (g, g) in [0, 1], with the decision boundary at 0.5.
    statistics: Statistics | None = field(default=None, kw_only=True)  # What `presence` is computed from.
    is_coarse: bool = field(default=False, kw_only=True)  # Upsampled from a coarse pass.


def fit_patch_classifier(samples: Sequence[ReferenceSample]) -> State:
    """Fit a linear discriminant per layer, a bank of labeled patches, and one prototype per reference."""
    raise_if_cancelled()
    foreground = Patches.concatenate([sample.foreground for sample in samples])
    background = Patches.concatenate([sample.background for sample in samples])
    prototypes = [sample.prototype for sample in samples if sample.prototype is not None]
    foreground_moments, background_moments = foreground.compute_moments(), background.compute_moments()
    weights, offsets = fit_discriminant(foreground_moments, background_moments, len(prototypes))
    scale = min(len(prototypes), 4)
    bank = Patches.concatenate(
        [
            foreground.sample_patches(MAX_FOREGROUND_PATCHES * scale),
            replace(background, weights=background.weights * (background.coverage == 0)).sample_patches(
                MAX_BACKGROUND_PATCHES * scale
            ),
        ]
    )
    return {
        "weights": weights,  # (3, C)
        "offsets": offsets,  # (3,)
        "mean": l2_normalize(foreground_moments.mean[-1]),  # (C,)
        "prototypes": torch.stack(prototypes),  # (k, C)
        "patches": bank.features[-1].float(),  # (n, C)
        "labels": bank.coverage,  # (n,)
        **fit_presence_model(foreground_moments, background_moments),
    }


def compute_patch_scores(
    features: Tensor,
    state: State,
    baseline_similarity: float,
    use_early_layers: bool,
    use_neighbors: bool,
    use_gate: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Map (3, h, w, C) unit features to the (h, w) foreground score, prototype similarity and confidence."""
    last_layer = features[-1]
    layer_weights = LAYER_WEIGHTS if use_early_layers else (0, 0, 1)
    layers = zip(layer_weights, features, state["weights"], state["offsets"], strict=True)
    score = torch.stack([weight * (x @ w + b) for weight, x, w, b in layers]).sum(dim=0)
    bank_similarity = compute_dot_products(last_layer, state["patches"])  # (h, w, n)
    if use_neighbors:
        neighbor_score = (bank_similarity / NEIGHBOR_TEMPERATURE).softmax(dim=-1) @ state["labels"]
        score = torch.lerp(score, neighbor_score, NEIGHBOR_WEIGHT)
    score = score.clamp(min=0)
    # A discriminant gives an arbitrary score to patches that are unlike both of its classes.
    foreground_score = score * (last_layer @ state["mean"]).clamp(min=0).sqrt() if use_gate else score
    similarity = (last_layer @ state["prototypes"].T).amax(dim=-1)
    background_similarity = (bank_similarity * (state["labels"] == 0)).amax(dim=-1)
    return (
        foreground_score,
        similarity,
        _compute_confidence(similarity, score, background_similarity, baseline_similarity),
    )


def _compute_confidence(
    similarity: Tensor, score: Tensor, background_similarity: Tensor, baseline: float
) -> Tensor:
    """Return the minimum of two tests in [0, 1], each undecided at 0.5.

    A patch's similarity to a prototype must exceed the `baseline` of unrelated images. And the more similar
    it is to a background patch of the references, the higher its classifier score must be.
    """
    similarity_test = 0.5 + 0.5 * (similarity - baseline) / torch.where(
        similarity > baseline, 1 - baseline, baseline
    )
    score_test = 0.5 + 2 * (score - (background_similarity - baseline).clamp(0, MAX_REQUIRED_SCORE))
    return torch.minimum(similarity_test, score_test).clamp(0, 1)
