"""The coarse pass with the real `fast` networks: when it decides, and that it changes little."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scenes import EXAMPLE_COINS, compute_iou, count_matches, make_scene
from skimage import data

from masklike import Example, Segmenter
from masklike.methods.default.cascade import FINE_REFERENCE_COUNT, MIN_REFERENCE_COUNT
from masklike.models.network import PretrainedNetwork

SIZE_HW, DIAMETER = (400, 480), 120


def make_example(seed, diameter=DIAMETER, class_name="object"):
    pixels, labels = make_scene(SIZE_HW, 1, diameter, seed, coins=EXAMPLE_COINS)
    return Example(pixels, labels > 0, class_name)


@pytest.fixture(scope="module")
def coin_concept(fast_segmenter):
    return fast_segmenter.learn([make_example(0)])


@pytest.fixture(scope="module")
def full_concept():
    return Segmenter("fast", options={"cascade": False}).learn([make_example(0)])


@pytest.fixture
def network_calls(monkeypatch):
    """Receives the class and the input side of each network that is run on an image."""
    calls, run_on_image = [], PretrainedNetwork.run_on_image

    def record_pass(network, pixels):
        calls.append((type(network).__name__, network.side))
        return run_on_image(network, pixels)

    monkeypatch.setattr(PretrainedNetwork, "run_on_image", record_pass)
    return calls


@pytest.mark.parametrize("seed", [1, 2])
def test_a_wide_clear_instance_needs_only_the_coarse_pass(
    fast_segmenter, coin_concept, full_concept, network_calls, seed
):
    pixels, _ = make_scene(SIZE_HW, 1, 130, seed)
    actual = fast_segmenter.segment(pixels, coin_concept)
    assert ("FeatureEncoder", 224) in network_calls and ("FeatureEncoder", 336) not in network_calls
    expected = fast_segmenter.segment(pixels, full_concept)
    assert ("FeatureEncoder", 336) in network_calls
    assert compute_iou(actual.mask, expected.mask) > 0.93 and abs(actual.score - expected.score) < 0.05


def test_another_scene_is_rejected_by_the_coarse_pass(fast_segmenter, coin_concept, network_calls):
    assert not fast_segmenter.segment(data.rocket(), coin_concept).instances
    assert network_calls == [("FeatureEncoder", 224)]


@pytest.mark.parametrize("diameter", [35, 50])
def test_smaller_instances_get_the_full_pass(fast_segmenter, coin_concept, full_concept, diameter):
    pixels, _ = make_scene(SIZE_HW, 3, diameter, 3)
    actual, expected = (fast_segmenter.segment(pixels, x) for x in (coin_concept, full_concept))
    assert actual.score == expected.score and np.array_equal(actual.mask, expected.mask) and actual.mask.any()


def test_no_coarse_pass_for_a_narrow_class_or_a_far_larger_image(fast_segmenter, coin_concept, network_calls):
    mixed = fast_segmenter.learn([make_example(0), make_example(1, 40, "narrow")], validate=False)
    fast_segmenter.segment(data.rocket(), mixed, tile=False)
    fast_segmenter.segment(np.tile(data.rocket(), (2, 2, 1)), coin_concept, tile=False)
    assert ("FeatureEncoder", 224) not in network_calls


def test_wide_touching_instances_are_split_at_a_smaller_side(fast_segmenter, coin_concept, network_calls):
    pixels, labels = make_scene((480, 560), 3, DIAMETER, 4, touching=1)
    instances = fast_segmenter.segment(pixels, coin_concept).instances
    assert len(instances) == count_matches(instances, labels) == 3
    assert {side for name, side in network_calls if name == "MaskDecoder"} == {224}


@pytest.mark.parametrize("size_hw", [(400, 1200), (1200, 400)])
def test_touching_instances_are_split_in_elongated_images(fast_segmenter, coin_concept, size_hw):
    pixels, labels = make_scene(size_hw, 4, DIAMETER, 1, touching=1)
    assert count_matches(fast_segmenter.segment(pixels, coin_concept).instances, labels) == 4


def test_a_forced_mask_of_a_rejected_image_comes_from_the_full_pass(
    fast_segmenter, coin_concept, full_concept
):
    forced, expected = (
        fast_segmenter.segment(data.rocket(), x, min_score=0) for x in (coin_concept, full_concept)
    )
    assert np.array_equal(forced.mask, expected.mask)
    assert forced.score == fast_segmenter.segment(data.rocket(), coin_concept).score != expected.score


def test_a_concept_without_the_option_keeps_the_full_pass(fast_segmenter, coin_concept, network_calls):
    options = {name: value for name, value in coin_concept.made_by["options"].items() if name != "cascade"}
    fast_segmenter.segment(
        data.rocket(), replace(coin_concept, made_by={**coin_concept.made_by, "options": options})
    )
    assert network_calls == [("FeatureEncoder", 336)]


def test_many_references_are_encoded_once_and_mostly_coarse(fast_segmenter, network_calls):
    concept = fast_segmenter.learn([make_example(seed) for seed in range(MIN_REFERENCE_COUNT)])
    assert Counter(side for _, side in network_calls) == {
        336: FINE_REFERENCE_COUNT,
        224: MIN_REFERENCE_COUNT - FINE_REFERENCE_COUNT,
    }
    assert concept.validation["object"].iou > 0.85
