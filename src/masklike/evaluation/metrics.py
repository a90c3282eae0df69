"""Segmentation metrics from pixel counts, with bootstrap confidence intervals over query images.

A `Replicates` array holds a metric's point estimate at index 0 and one bootstrap replicate at each further
index. All runs use the same resamples, so subtracting two such arrays gives a paired comparison.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from masklike.core.result import Result
from masklike.evaluation.episodes import Episode, LabeledImage, Mask, hash_values, resize_nearest
from masklike.evaluation.object_metrics import InstanceCounts, compute_boundary_f, count_instances
from masklike.io.instance_labels import paint_instances

type Replicates = NDArray[np.float64]

RESAMPLE_COUNT = 2000
CONFIDENCE_LEVEL = 0.95
_CHUNK_SIZE = 250  # Resamples processed at once, which bounds the memory.
# The JSON keys of `PixelCounts`' fields and of `Outcome`'s other fields, in order.
_OUTCOME_KEYS = ("hit", "extra", "missed", "rest", "score", "found", "seconds", "shared", "boundary_f")
OUTCOME_VERSION = 3  # Part of the cache key. Increment when an outcome's fields or their meaning change.


class PixelCounts(NamedTuple):
    true_positive: int
    false_positive: int
    false_negative: int
    true_negative: int

    @property
    def iou(self) -> float:
        return self.true_positive / max(1, self.true_positive + self.false_positive + self.false_negative)


class Outcome(NamedTuple):
    """The result of one episode, segmented with `min_score=0`."""

    counts: PixelCounts
    score: float
    is_detected: bool  # Whether `score` reaches the concept's default threshold.
    seconds: float | None  # Wall time of learning and segmenting; None if it overlapped loading the networks.
    shares_work: bool  # Whether `seconds` may reflect feature cache hits or another variant's work.
    boundary_f: float
    instance_counts: InstanceCounts | None = None  # None if the ground truth has no instances.

    @property
    def thresholded_counts(self) -> PixelCounts:
        """The counts at the default threshold, under which the prediction is empty."""
        true_positive, false_positive, false_negative, true_negative = self.counts
        if self.is_detected:
            return self.counts
        return PixelCounts(0, 0, true_positive + false_negative, false_positive + true_negative)

    def to_dict(self) -> dict[str, Any]:
        fields = dict(zip(_OUTCOME_KEYS, (*self.counts, *self[1:-1]), strict=True))
        return {**fields, "instances": self.instance_counts and self.instance_counts._asdict()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Outcome:
        values = [fields[key] for key in _OUTCOME_KEYS]
        outcome = cls(PixelCounts(*values[:4]), *values[4:])
        return outcome._replace(instance_counts=fields["instances"] and InstanceCounts(**fields["instances"]))


def count_pixels(prediction: Mask, truth: LabeledImage, side: int | None = None) -> PixelCounts:
    """Compare the masks outside `truth.ignore_mask`, on a square of `side` or at the ground truth's size."""
    size_hw = truth.mask.shape if side is None else (side, side)
    prediction, target = resize_nearest(prediction, size_hw), resize_nearest(truth.mask, size_hw)
    if truth.ignore_mask is not None:
        is_scored = ~resize_nearest(truth.ignore_mask, size_hw)
        prediction, target = prediction[is_scored], target[is_scored]
    both, predicted, true = (int(np.count_nonzero(m)) for m in (prediction & target, prediction, target))
    return PixelCounts(both, predicted - both, true - both, target.size - predicted - true + both)


def compare_objects(result: Result, truth: LabeledImage) -> tuple[float, InstanceCounts | None]:
    """Return the boundary F-measure and, if `truth` has instances, their counts, at its own size."""
    if truth.instance_labels is not None:
        boundary_f = compute_boundary_f(
            paint_instances(result.instances, result.size_hw), truth.instance_labels
        )
        return boundary_f, count_instances(result.instances, truth.instance_labels)
    is_scored = np.True_ if truth.ignore_mask is None else ~truth.ignore_mask
    prediction = resize_nearest(result.mask, truth.mask.shape)
    return compute_boundary_f(prediction & is_scored, truth.mask & is_scored), None


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its percentile confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_replicates(cls, replicates: Replicates) -> Estimate:
        low, high = np.nanquantile(replicates[1:], [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
        return cls(*(round(float(number), 4) for number in (replicates[0], low, high)))


class SetMetrics(NamedTuple):
    """One set's metrics, in percent. `fb_iou` is the mean of foreground and background IoU."""

    miou: Replicates
    fb_iou: Replicates
    recall: Replicates
    class_ious: NDArray[np.float64]  # (classes,) point estimates.


class SetBootstrap:
    """Resamples one set's query images with replacement, each image with all its episodes."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = episodes
        queries, self._query_indices = np.unique([e.query.name for e in episodes], return_inverse=True)
        classes, self._class_indices = np.unique([e.class_name for e in episodes], return_inverse=True)
        self.class_names: list[str] = classes.tolist()
        # Seeded by the set's name, so that a set's interval does not depend on the other sets.
        generator = np.random.default_rng(int(hash_values(episodes[0].set_name), 16))
        self._query_weights = np.ones((1 + RESAMPLE_COUNT, len(queries)), np.uint8)
        for row in self._query_weights[1:]:
            row[:] = np.bincount(generator.integers(len(queries), size=len(queries)), minlength=len(queries))
        self._is_class_sampled = self._sum_by_class(np.ones(len(episodes))) > 0

    def compute_metrics(self, counts: Sequence[PixelCounts]) -> SetMetrics:
        """Compute the metrics from each episode's counts, summed by class."""
        sums = map(self._sum_by_class, np.array(counts, np.float64).T)
        true_positive, false_positive, false_negative, true_negative = sums
        errors = false_positive + false_negative
        iou = _compute_percentage(true_positive, true_positive + errors)
        recall = _compute_percentage(true_positive, true_positive + false_negative)
        foreground_iou, background_iou = (
            _compute_percentage(correct.sum(axis=1), (correct + errors).sum(axis=1))
            for correct in (true_positive, true_negative)
        )
        # A class that a resample lacks is excluded from its mean; counting it as 0 would bias the interval.
        miou, mean_recall = (values.mean(axis=1, where=self._is_class_sampled) for values in (iou, recall))
        return SetMetrics(miou, (foreground_iou + background_iou) / 2, mean_recall, iou[0])

    def compute_object_metrics(self, outcomes: Sequence[Outcome]) -> dict[str, Replicates]:
        """Compute boundary F and, if every episode has instances, the instance metrics, by JSON key."""
        ones = np.ones(len(outcomes))
        ratios = {"boundary_f": (np.array([outcome.boundary_f for outcome in outcomes]), ones)}
        counts = [outcome.instance_counts for outcome in outcomes if outcome.instance_counts]
        if len(counts) == len(outcomes):
            predicted, true, matched = np.array(
                [(c.predicted, c.true, c.matches[0]) for c in counts], float
            ).T
            ratios["instance_f1"] = 2 * matched, predicted + true
            ratios["segmentation_accuracy"] = np.array([each.segmentation_accuracy for each in counts]), ones
            ratios["count_error"] = np.abs(predicted - true), true
        return {
            name: _compute_percentage(*map(self._sum_by_class, pair)).mean(
                axis=1, where=self._is_class_sampled
            )
            for name, pair in ratios.items()
        }

    def get_episode_weights(self) -> NDArray[np.uint8]:
        """Return how often each replicate contains each episode, as (replicates, episodes)."""
        return self._query_weights[:, self._query_indices]

    def _sum_by_class(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Reduce (episodes,) values to (replicates, classes) weighted sums."""
        matrix = sparse.csr_array((values, (self._class_indices, self._query_indices)))
        chunks = np.split(self._query_weights, range(_CHUNK_SIZE, len(self._query_weights), _CHUNK_SIZE))
        return np.concatenate([(matrix @ chunk.T).T for chunk in chunks])


def pool_seeds(replicates_by_seed: Sequence[Replicates]) -> Replicates:
    """Average runs that differ in their seed, resampling the seeds along with the images."""
    stacked, seed_count = np.stack(replicates_by_seed, axis=1), len(replicates_by_seed)
    # Sampling n - 1 of n seeds corrects the bootstrap's underestimate of the variance for small n.
    seed_indices = np.random.default_rng(0).integers(seed_count, size=(len(stacked), max(1, seed_count - 1)))
    pooled = np.take_along_axis(stacked, seed_indices, axis=1).mean(axis=1)
    pooled[0] = stacked[0].mean()
    return pooled


def compute_auroc(scores: NDArray[np.float64], is_present: Mask, weights: NDArray[np.uint8]) -> Replicates:
    """Compute the AUROC of (episodes,) scores for each row of `weights`; NaN if it has only one label."""
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    areas = np.full(len(weights), np.nan)
    for index, row in enumerate(weights):
        present, absent = (np.bincount(ranks, row * m, len(unique_scores)) for m in (is_present, ~is_present))
        if pair_count := present.sum() * absent.sum():
            areas[index] = present @ (absent.cumsum() - absent / 2) / pair_count  # A tie counts half.
    return areas


def _compute_percentage(part: NDArray[np.float64], total: NDArray[np.float64]) -> NDArray[np.float64]:
    return 100 * part / np.maximum(total, 1)
