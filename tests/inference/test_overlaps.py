from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from masklike.inference.overlaps import resolve_class_overlaps
from masklike.methods.base import Prediction
from masklike.ops.maps import resize_bilinear


def make_blobs(seed):
    return resize_bilinear(torch.randn((5, 5), generator=torch.Generator().manual_seed(seed)), (30, 30))


def make_square(start, stop, priority, confidence):
    logits = -torch.ones(30, 30)
    logits[start:stop, start:stop] = 1
    return Prediction(
        logits, 1.0, priority=torch.full((30, 30), priority), confidence=torch.full((5, 5), confidence)
    )


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.sampled_from([0.6, 1.0]))
def test_each_pixel_goes_to_one_class_whatever_the_order(seed, confidence):
    logits = {name: make_blobs(seed + 100 * index) for index, name in enumerate("abc")}
    highest = np.max([x.numpy() for x in logits.values()], axis=0)
    first, *others = (
        resolve_class_overlaps(
            {name: Prediction(logits[name], 1.0, confidence=torch.full((5, 5), confidence)) for name in order}
        )
        for order in permutations(logits)
    )
    assert (sum(x > 0 for x in first.values()) == (highest > 0)).all()
    for name, resolved in first.items():
        assert all((other[name] == resolved).all() for other in others)
        assert confidence == 1 or (resolved == highest)[resolved > 0].all()


@pytest.mark.parametrize(
    ("start", "stop", "confidence", "expected_area"),
    [(8, 14, 0.8, 36), (8, 14, 0.6, 0), (3, 19, 0.8, 0), (17, 23, 0.8, 27)],
    ids=["part", "weak match inside", "nearly the same region", "neighbor"],
)
def test_only_a_confident_part_wins_against_a_higher_priority(start, stop, confidence, expected_area):
    predictions = {"whole": make_square(2, 20, 0.9, 1.0), "other": make_square(start, stop, 0.5, confidence)}
    assert (resolve_class_overlaps(predictions)["other"] > 0).sum() == expected_area


def test_a_part_of_a_part_wins():
    squares = {"cell": (2, 28, 0.9), "nucleus": (8, 22, 0.8), "nucleolus": (12, 16, 0.5)}
    resolved = resolve_class_overlaps({name: make_square(*x, 0.8) for name, x in squares.items()})
    assert [(logits > 0).sum() for logits in resolved.values()] == [26**2 - 14**2, 14**2 - 4**2, 4**2]


def test_one_of_several_touching_instances_is_not_a_part():
    markers = torch.zeros(30, 30, dtype=torch.int32)
    markers[5:20:10, 5:20:10] = torch.tensor([[1, 2], [3, 4]])
    predictions = {"group": replace(make_square(0, 20, 0.9, 1.0), markers=markers)}
    predictions["similar"] = make_square(0, 10, 0.5, 0.8)
    assert not (resolve_class_overlaps(predictions)["similar"] > 0).any()
