import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import mannwhitneyu

from masklike.core.settings import Settings
from masklike.evaluation.episodes import Benchmark, Episode, LabeledImage, Sample, resize_nearest
from masklike.evaluation.measurement import Run
from masklike.evaluation.metrics import (
    RESAMPLE_COUNT,
    Estimate,
    Outcome,
    PixelCounts,
    SetBootstrap,
    compute_auroc,
    count_pixels,
    pool_seeds,
)
from masklike.evaluation.summary import summarize_variants
from masklike.evaluation.variants import Variant
from masklike.storage.outcome_cache import open_outcome_cache

MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9))
FEW_EXAMPLES = settings(max_examples=30, derandomize=True, deadline=None)


def make_episode(query, class_name="c", set_name="s"):
    return Episode(set_name, class_name, Sample(str(query), (), read=None), ())


def make_outcome(
    true_positive, false_positive=0, false_negative=0, true_negative=0, score=1.0, is_detected=True
):
    counts = PixelCounts(true_positive, false_positive, false_negative, true_negative)
    return Outcome(counts, score, is_detected, 1.0, False, 1.0)


def summarize_outcomes(episodes, absent=(), **seeds_by_name):
    """Summarize variants, each given as a list of outcomes for each seed."""
    benchmark = Benchmark(name="b", source=None, episodes=episodes, absent_episodes=absent, shots=1)
    runs = {
        name: [Run(Settings(), {}, {}, dict(zip([*episodes, *absent], each, strict=True))) for each in seeds]
        for name, seeds in seeds_by_name.items()
    }
    return summarize_variants(
        benchmark, [(Variant(name[0], {"v": name}, ()), each) for name, each in runs.items()]
    )


def test_ignored_pixels_are_excluded_from_counts():
    prediction = np.array([[1, 1, 0, 0, 0, 1, 0]], bool)
    truth = LabeledImage(
        None, np.array([[1, 0, 1, 0, 0, 0, 0]], bool), np.array([[0, 0, 0, 0, 0, 1, 1]], bool)
    )
    assert count_pixels(prediction, truth, None) == (1, 1, 1, 2)
    assert count_pixels(prediction, truth, 14) == (28, 28, 28, 56)


@FEW_EXAMPLES
@given(MASKS, st.integers(1, 20), st.integers(1, 20))
def test_resize_nearest_floors_scaled_index(mask, height, width):
    old_height, old_width = mask.shape
    expected = [
        [mask[y * old_height // height, x * old_width // width] for x in range(width)] for y in range(height)
    ]
    assert np.array_equal(resize_nearest(mask, (height, width)), expected)


@FEW_EXAMPLES
@given(MASKS)
def test_outcome_cache_round_trip(tmp_path_factory, mask):
    expected = make_outcome(2**40, score=0.25)
    with open_outcome_cache(tmp_path_factory.getbasetemp() / "outcomes") as cache:
        cache.put_outcome("key", expected.to_dict(), mask)
        cache.put_outcome("other", make_outcome(1).to_dict(), mask)
        cache.delete_outcomes(["other", "unknown"])
        assert cache.get_outcome("other") is None
        assert Outcome.from_dict(cache.get_outcome("key")) == expected
        assert np.array_equal(cache.get_mask("key"), mask)


def test_outcome_json_keys():
    expected = {"hit": 1, "extra": 2, "missed": 3, "rest": 4}
    expected |= {"score": 0.5, "found": True, "seconds": 1.0, "shared": False}
    expected |= {"boundary_f": 1.0, "instances": None}
    assert make_outcome(1, 2, 3, 4, score=0.5).to_dict() == expected


def test_miou_sums_pixels_then_averages_classes_then_sets():
    episodes = [
        make_episode(1, "a"),
        make_episode(2, "a"),
        make_episode(1, "b"),
        make_episode(1, "a", "other"),
    ]
    counts = [
        make_outcome(90, 10, 0, 100),
        make_outcome(0, 0, 20, 80),
        make_outcome(10, 20, 10, 60),
        make_outcome(10, 0, 0, 5),
    ]
    (row,) = summarize_outcomes(episodes, only=[counts])
    assert row.sets["s"].classes == {"a": 75, "b": 25}
    assert row.sets["s"].miou.value == 50
    assert row.miou.value == 75
    assert row.sets["s"].fb_iou.value == pytest.approx(50 * (100 / 160 + 240 / 300), abs=1e-4)
    assert row.recall.value == pytest.approx((100 + (100 * 90 / 110 + 50) / 2) / 2, abs=1e-4)


def test_interval_width_matches_standard_error():
    true_positives = np.random.default_rng(0).integers(0, 101, 200)
    scores = SetBootstrap([make_episode(number) for number in range(200)]).compute_metrics(
        [(h, 100 - h, 0, 0) for h in true_positives]
    )
    estimate = Estimate.from_replicates(scores.miou)
    assert estimate.value == pytest.approx(true_positives.mean())
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * true_positives.std() / 200**0.5, rel=0.1)


def test_episodes_of_one_query_are_resampled_together():
    true_positives = range(0, 100, 5)
    once = SetBootstrap([make_episode(true_positive) for true_positive in true_positives]).compute_metrics(
        [(true_positive, 100 - true_positive, 0, 0) for true_positive in true_positives]
    )
    thrice = SetBootstrap(
        [make_episode(true_positive, name) for name in "abc" for true_positive in true_positives]
    )
    assert np.allclose(
        thrice.compute_metrics(
            [(true_positive, 100 - true_positive, 0, 0) for true_positive in true_positives] * 3
        ).miou,
        once.miou,
    )


def test_class_missing_from_resample_does_not_count_as_zero():
    (row,) = summarize_outcomes(
        [make_episode(name, name) for name in "abcdef"], only=[[make_outcome(3, 1)] * 6]
    )
    assert row.miou == Estimate(75, 75, 75)


def test_gains_are_paired_and_relative_to_family_baseline():
    def make_outcomes_with_gain(points):
        return [
            [
                make_outcome(true_positive + points, 100 - true_positive - points)
                for true_positive in range(0, 90, 3)
            ]
        ]

    summaries = summarize_outcomes(
        list(map(make_episode, range(30))),
        a0=make_outcomes_with_gain(0),
        b1=make_outcomes_with_gain(1),
        b3=make_outcomes_with_gain(3),
    )
    assert [row.baseline for row in summaries] == [None, "a v=a0", "b v=b1"]
    assert summaries[2].miou.high - summaries[2].miou.low > 10
    assert summaries[2].gains == {"a v=a0": Estimate(3, 3, 3), "b v=b1": Estimate(2, 2, 2)}
    assert summaries[2].sets["s"].gain == Estimate(2, 2, 2)


def test_pooled_seeds_widen_interval_by_standard_error():
    by_seed = [40, 44, 50, 52, 59]
    pooled = pool_seeds([np.full(1 + RESAMPLE_COUNT, float(score)) for score in by_seed])
    assert pooled[0] == 49
    assert pooled[1:].std() == pytest.approx(np.std(by_seed, ddof=1) / 5**0.5, rel=0.05)
    (row,) = summarize_outcomes(
        [make_episode(1), make_episode(2)], only=[[make_outcome(score, 100 - score)] * 2 for score in by_seed]
    )
    assert row.miou_by_seed == by_seed
    assert row.miou.low < 45 < 53 < row.miou.high


@FEW_EXAMPLES
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=9), st.lists(st.integers(0, 4), min_size=1, max_size=9)
)
def test_auroc_matches_mann_whitney(present, absent):
    scores, is_present = np.array(present + absent, float), np.arange(len(present + absent)) < len(present)
    expected = mannwhitneyu(present, absent).statistic / len(present) / len(absent)
    assert compute_auroc(scores, is_present, np.full((1, len(scores)), 2, np.uint8))[0] == pytest.approx(
        expected
    )


def test_absence_auroc_uses_matching_sets_and_cost_uses_all_sets():
    episodes = [make_episode(1), make_episode(2), make_episode(1, set_name="other")]
    present = [
        make_outcome(10, score=0.9),
        make_outcome(10, score=0.4, is_detected=False),
        make_outcome(10, score=0, is_detected=False),
    ]
    absent = [make_outcome(0, 5, score=0.6), *[make_outcome(0, 5, score=0.1, is_detected=False)] * 3]
    (row,) = summarize_outcomes(
        episodes, [make_episode(number) for number in range(3, 7)], only=[present + absent]
    )
    assert row.miou.value == 100
    assert row.absence.auroc.value == row.absence.auroc_by_set["s"].value == 7 / 8
    assert (row.absence.absent_empty.value, row.absence.present_empty.value) == (75, 50)
    assert (row.absence.miou.value, row.absence.cost.value) == (25, 75)
