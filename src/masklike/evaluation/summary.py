"""Aggregate episode outcomes into metrics for each variant. Field names are keys of record.json."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from masklike.evaluation.episodes import Benchmark, Episode, Mask, group_by_set
from masklike.evaluation.measurement import Run
from masklike.evaluation.metrics import Estimate, Replicates, SetBootstrap, compute_auroc, pool_seeds
from masklike.evaluation.variants import Variant

type VariantRuns = Sequence[tuple[Variant, Sequence[Run]]]  # Each variant with one run for each seed.


@dataclass(frozen=True, kw_only=True)
class ObjectSummary:
    """Boundary and instance metrics, in percent. The latter are None if the labels have no instances."""

    boundary_f: Estimate
    instance_f1: Estimate | None = None
    segmentation_accuracy: Estimate | None = None
    count_error: Estimate | None = None


@dataclass(frozen=True)
class SetSummary(ObjectSummary):
    """A variant's metrics on one set or fold, in percent."""

    miou: Estimate
    fb_iou: Estimate
    gain: Estimate | None  # In mIoU, over the variant's baseline.
    classes: dict[str, float]  # IoU by class name.


@dataclass(frozen=True)
class AbsenceSummary:
    """How well a variant separates images that contain the class from images that do not."""

    auroc: Estimate  # In [0, 1], of the result's score, over the sets that have absent episodes.
    auroc_by_set: dict[str, Estimate]
    absent_empty: Estimate  # True negative rate at the default threshold, in percent.
    present_empty: Estimate  # False negative rate at that threshold.
    miou: Estimate  # On all sets, at that threshold.
    cost: Estimate  # The mIoU that the threshold loses.


@dataclass(frozen=True)
class VariantSummary(ObjectSummary):
    """A variant's metrics, in percent and averaged over sets: one row of the report."""

    label: str
    family: str
    swept: Mapping[str, str]
    runs: list[dict[str, Any]]  # `Segmenter.describe` for each seed.
    miou: Estimate
    miou_by_seed: list[float]
    fb_iou: Estimate
    recall: Estimate
    baseline: str | None  # The label of the first variant of its family, or else of the first of all.
    gains: dict[str, Estimate]  # The paired mIoU difference from each earlier variant, by label.
    sets: dict[str, SetSummary]
    seconds: float | None  # The mean per episode.
    seconds_shared: bool  # Whether `seconds` includes cache hits.
    absence: AbsenceSummary | None


def summarize_variants(benchmark: Benchmark, variant_runs: VariantRuns) -> list[VariantSummary]:
    """Compute each variant's metrics and compare it with the earlier variants."""
    estimate = Estimate.from_replicates
    bootstraps = _create_bootstraps(benchmark.episodes)
    summarize_absence = _create_absence_summarizer(benchmark) if benchmark.absent_episodes else None
    earlier_mious: dict[str, dict[str, Replicates]] = {}  # By label, then by set.
    family_baselines: dict[str, str] = {}
    summaries = []
    for variant, runs in variant_runs:
        baseline = family_baselines.get(variant.family) or next(iter(earlier_mious), None)
        family_baselines.setdefault(variant.family, variant.label)
        set_mious, set_fb_ious, set_recalls, seed_mious, thresholded_mious, sets = {}, [], [], [], [], {}
        set_object_metrics: dict[str, list[Replicates]] = defaultdict(list)  # By metric name.
        for name, bootstrap in bootstraps.items():
            seed_outcomes = [[run.outcomes[episode] for episode in bootstrap.episodes] for run in runs]
            metrics = (bootstrap.compute_metrics([o.counts for o in each]) for each in seed_outcomes)
            mious, fb_ious, recalls, class_ious = zip(*metrics, strict=True)  # Each has one item per seed.
            set_mious[name] = pool_seeds(mious)
            set_fb_ious.append(pool_seeds(fb_ious))
            set_recalls.append(pool_seeds(recalls))
            seed_mious.append([replicates[0] for replicates in mious])
            if summarize_absence:
                counts = ([outcome.thresholded_counts for outcome in each] for each in seed_outcomes)
                thresholded_mious.append(pool_seeds([bootstrap.compute_metrics(c).miou for c in counts]))
            by_seed = [bootstrap.compute_object_metrics(each) for each in seed_outcomes]
            object_metrics = {key: pool_seeds([each[key] for each in by_seed]) for key in by_seed[0]}
            for key, replicates in object_metrics.items():
                set_object_metrics[key].append(replicates)
            sets[name] = SetSummary(
                estimate(set_mious[name]),
                estimate(set_fb_ious[-1]),
                estimate(set_mious[name] - earlier_mious[baseline][name]) if baseline else None,
                dict(
                    zip(bootstrap.class_names, _average_replicates(class_ious).round(4).tolist(), strict=True)
                ),
                **{key: estimate(replicates) for key, replicates in object_metrics.items()},
            )
        miou = _average_replicates(set_mious.values())
        outcomes = [run.outcomes[episode] for run in runs for episode in benchmark.episodes]
        durations = [outcome.seconds for outcome in outcomes if outcome.seconds is not None]
        summary = VariantSummary(
            label=variant.label,
            family=variant.family,
            swept=variant.swept_options,
            runs=[run.description for run in runs],
            miou=estimate(miou),
            miou_by_seed=[round(float(value), 4) for value in np.mean(seed_mious, axis=0)],
            fb_iou=estimate(_average_replicates(set_fb_ious)),
            recall=estimate(_average_replicates(set_recalls)),
            baseline=baseline,
            gains={
                label: estimate(miou - _average_replicates(each.values()))
                for label, each in earlier_mious.items()
            },
            sets=sets,
            seconds=round(float(np.mean(durations)), 4) if durations else None,
            seconds_shared=any(outcome.shares_work for outcome in outcomes),
            absence=summarize_absence(runs, miou, _average_replicates(thresholded_mious))
            if summarize_absence
            else None,
            **{key: estimate(_average_replicates(each)) for key, each in set_object_metrics.items()},
        )
        summaries.append(summary)
        earlier_mious[variant.label] = set_mious
    return summaries


def _create_absence_summarizer(benchmark: Benchmark) -> Callable[..., AbsenceSummary]:
    """Resample the absent episodes together with the present episodes of the same sets."""
    absent, set_names = set(benchmark.absent_episodes), group_by_set(benchmark.absent_episodes).keys()
    present = (episode for episode in benchmark.episodes if episode.set_name in set_names)
    bootstraps = _create_bootstraps([*present, *benchmark.absent_episodes])
    episodes = [episode for bootstrap in bootstraps.values() for episode in bootstrap.episodes]
    weights = np.concatenate([bootstrap.get_episode_weights() for bootstrap in bootstraps.values()], axis=1)
    is_present = np.array([episode not in absent for episode in episodes])
    set_selections = {name: np.array([e.set_name == name for e in episodes]) for name in bootstraps}

    def estimate_auroc(runs: Sequence[Run], selected: Mask) -> Estimate:
        scores = np.array([[run.outcomes[episode].score for episode in episodes] for run in runs])
        areas = [compute_auroc(row[selected], is_present[selected], weights[:, selected]) for row in scores]
        return Estimate.from_replicates(pool_seeds(areas))

    def estimate_empty_rate(runs: Sequence[Run], selected: Mask) -> Estimate:
        is_empty = ~np.array([[run.outcomes[episode].is_detected for episode in episodes] for run in runs])
        totals = weights[:, selected].sum(axis=1)
        with np.errstate(invalid="ignore"):  # A replicate with no selected episode is NaN, and is skipped.
            rates = [100 * (weights[:, selected & row].sum(axis=1) / totals) for row in is_empty]
        return Estimate.from_replicates(pool_seeds(rates))

    def summarize(runs: Sequence[Run], miou: Replicates, thresholded_miou: Replicates) -> AbsenceSummary:
        return AbsenceSummary(
            auroc=estimate_auroc(runs, np.ones_like(is_present)),
            auroc_by_set={name: estimate_auroc(runs, selected) for name, selected in set_selections.items()},
            absent_empty=estimate_empty_rate(runs, ~is_present),
            present_empty=estimate_empty_rate(runs, is_present),
            miou=Estimate.from_replicates(thresholded_miou),
            cost=Estimate.from_replicates(miou - thresholded_miou),
        )

    return summarize


def _create_bootstraps(episodes: Sequence[Episode]) -> dict[str, SetBootstrap]:
    return {name: SetBootstrap(members) for name, members in group_by_set(episodes).items()}


def _average_replicates(arrays: Iterable[Replicates]) -> Replicates:
    return np.mean(list(arrays), axis=0)
