"""Instance label images: measuring, encoding as distances, and decoding by a watershed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene

from masklike.ops import labels as ops

quick_settings = settings(max_examples=20, derandomize=True, deadline=None)


@quick_settings
@given(st.integers(0, 999), st.sampled_from([37, 1536]))
def test_decoding_the_distance_recovers_touching_instances_across_blocks(seed, block_side):
    _, labels = make_scene((160, 200), 9, 22, seed, touching=0.8)
    height = (255 * ops.compute_normalized_distance(labels)).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "WATERSHED_BLOCK_SIDE", block_side)
        decoded = ops.grow_seeds(ops.find_h_maxima(height, 20, 115, 24), height, labels > 0, 24)
    assert ops.count_matches(decoded, labels) == (18, 18)


def test_h_maxima_merge_peaks_whose_saddle_is_shallow():
    height = np.array([[0, 200, 190, 200, 0, 150, 100, 180, 0, 50, 0]], np.uint8)
    seeds = ops.find_h_maxima(height, 20, 100, 5)[0]
    assert seeds[1] == seeds[3] and len({0, seeds[1], seeds[5], seeds[7]}) == 4 and seeds[9] == 0


@quick_settings
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20), st.integers(0, 9))
def test_blocks_cover_each_pixel_once_and_lie_inside_their_halo(height, width, side, halo):
    values, counts = np.arange(height * width).reshape(height, width), np.zeros((height, width))
    for block, padded, interior in ops.iterate_blocks((height, width), side, halo):
        assert np.array_equal(values[padded][interior], values[block])
        counts[block] += 1
    assert (counts == 1).all()


def test_a_match_needs_an_iou_over_one_half():
    truth = np.array([[1, 1, 1, 1, 2, 2, 2, 2, 0, 0]])
    assert ops.count_matches(np.array([[0, 7, 7, 7, 0, 0, 3, 3, 0, 9]]), truth) == (2, 5)


def test_width_counts_the_boundary_between_touching_instances():
    pair = np.repeat([[1] * 10 + [2] * 10], 10, axis=0)
    assert ops.measure_width(pair) == ops.measure_width(pair == 1) < ops.measure_width(pair > 0)
