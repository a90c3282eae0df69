import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from masklike.core.result import Result
from masklike.inference.postprocessing import extract_instances
from masklike.methods.base import Prediction
from masklike.ops.maps import (
    resize_bilinear,
)


def make_blobs(seed):
    return resize_bilinear(torch.randn((5, 5), generator=torch.Generator().manual_seed(seed)), (30, 30))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 99))
def test_instances_upsampled_separately_equal_the_upsampled_map(height, width, seed):
    size = height, width
    instances = extract_instances({"a": Prediction(make_blobs(seed), 1.0)}, size, False)
    upsampled, result = resize_bilinear(make_blobs(seed), size).numpy(), Result(size, {"a": 1.0}, instances)
    assert (result.mask == (upsampled > 0))[np.abs(upsampled) > 0.02].all()
    assert sum(instance.area for instance in instances) == result.mask.sum()
    for crop in (instance.crop for instance in instances):
        assert crop[0].any() and crop[-1].any() and crop[:, 0].any() and crop[:, -1].any()


def test_markers_split_a_region_without_losing_a_pixel():
    logits, markers = -torch.ones(6, 12), torch.zeros(6, 12, dtype=torch.int32)
    logits[1:5, 1:11], markers[2, 2], markers[2, 9] = 1, 7, 3
    confidence = torch.linspace(0, 1, 12).expand(6, 12)
    split = extract_instances(
        {"a": Prediction(logits, 0.8, confidence=confidence, markers=markers)}, (60, 120), False
    )
    assert [instance.box for instance in split] == [(60, 10, 110, 50), (10, 10, 60, 50)]
    assert [round(instance.score, 2) for instance in split] == [0.8, 0.45]
    (whole,) = extract_instances({"a": Prediction(logits, 0.8)}, (60, 120), False)
    assert (whole.mask == (split[0].mask | split[1].mask)).all()
