"""Give each pixel that several classes claim to one of them."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from masklike.inference.labeling import FloatMap, label_instances
from masklike.methods.base import Prediction
from masklike.ops.maps import resize_bilinear

# An instance is a part, such as a cell's nucleus, if this fraction of it lies in instances of other classes
# that are this many times larger.
MIN_PART_COVERAGE, MIN_WHOLE_RATIO = 0.8, 1.5
MIN_PART_CONFIDENCE = 0.7  # Below it, an instance is more likely a false match on the whole.
PART_BONUS = 1000  # Exceeds every priority, because a part also matches the class of its whole.


class _Claim(NamedTuple):
    """One class at the N contested pixels, and its K instances."""

    priorities: FloatMap  # (N,): -inf outside its mask.
    labels: np.ndarray  # (N,)
    areas: np.ndarray  # (K + 1,): 0 for the background.
    is_confident: NDArray[np.bool_]  # (K + 1,)


def resolve_class_overlaps(predictions: Mapping[str, Prediction]) -> dict[str, FloatMap]:
    """Resize each class's logits to one grid, and negate them where another class has a higher priority."""
    grid_hw = max((prediction.logits for prediction in predictions.values()), key=lambda x: x.numel()).shape
    all_logits = {name: resize_bilinear(x.logits, grid_hw).numpy().copy() for name, x in predictions.items()}
    is_contested = reduce(np.add, ((logits > 0).view(np.uint8) for logits in all_logits.values())) > 1
    if not is_contested.any():
        return all_logits
    claims = {name: _measure_claim(predictions[name], x, is_contested) for name, x in all_logits.items()}
    max_areas = reduce(np.maximum, (claim.areas[claim.labels] for claim in claims.values()))
    priorities = {name: x.priorities + _compute_part_bonus(x, max_areas) for name, x in claims.items()}
    max_priorities = reduce(np.maximum, priorities.values())
    for name, logits in all_logits.items():
        contested = logits[is_contested]
        logits[is_contested] = np.where(priorities[name] < max_priorities, -np.abs(contested), contested)
    return all_logits


def _measure_claim(prediction: Prediction, logits: FloatMap, is_contested: NDArray[np.bool_]) -> _Claim:
    labels = label_instances(prediction, logits)
    areas = np.bincount(labels[labels > 0], minlength=1)
    if prediction.instance_scores is not None:
        is_confident = prediction.instance_scores[: len(areas)] >= MIN_PART_CONFIDENCE
    elif prediction.confidence is not None:
        confidence = resize_bilinear(prediction.confidence, logits.shape).numpy()
        is_confident = np.bincount(labels[confidence >= MIN_PART_CONFIDENCE], minlength=len(areas)) > 0
    else:
        is_confident = np.zeros(len(areas), dtype=bool)
    priority = (
        logits if prediction.priority is None else resize_bilinear(prediction.priority, logits.shape).numpy()
    )
    priorities = np.where(logits[is_contested] > 0, priority[is_contested], -np.inf)
    return _Claim(priorities, labels[is_contested], areas, is_confident)


def _compute_part_bonus(claim: _Claim, max_areas: np.ndarray) -> np.ndarray:
    """Return (N,), given the largest instance's area at each pixel. A part of a part gets a larger bonus."""
    ratios = max_areas / claim.areas[claim.labels].clip(min=1)
    covered_areas = np.bincount(claim.labels[ratios >= MIN_WHOLE_RATIO], minlength=len(claim.areas))
    is_part = claim.is_confident & (covered_areas >= MIN_PART_COVERAGE * claim.areas) & (claim.areas > 0)
    return PART_BONUS * is_part[claim.labels] * np.ceil(np.log2(ratios.clip(min=1)))
