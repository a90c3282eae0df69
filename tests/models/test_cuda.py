"""Tests that need an NVIDIA GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scenes import EXAMPLE_COINS, compute_iou, make_scene

from masklike import Example, Segmenter
from masklike.core.errors import MasklikeWarning
from masklike.core.settings import METHODS
from masklike.models import runtime

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def examples():
    pixels, labels = make_scene((300, 400), 2, 90, 0, coins=EXAMPLE_COINS)
    return [Example(pixels, labels > 0)]


@pytest.mark.filterwarnings("ignore:INSID3")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_what_it_finds_on_the_cpu(method, examples):
    gpu, cpu = (
        Segmenter("fast", method=method),
        Segmenter("fast", method=method, device="cpu", runtime="torch"),
    )
    query, _ = make_scene((300, 400), 1, 100, 1)
    actual, plain = (each.segment(query, each.learn(examples), min_score=0) for each in (gpu, cpu))
    assert gpu.describe()["runtime"] == "cuda"
    assert compute_iou(actual.mask, plain.mask) > 0.95 and actual.score == pytest.approx(
        plain.score, abs=0.02
    )
    assert gpu.explain(query, gpu.learn(examples)).width


def test_a_result_does_not_depend_on_what_shares_its_batch(examples):
    segmenter = Segmenter("fast", options={"sam": True})
    concept = segmenter.learn(examples)
    queries = [make_scene((300, 400), 1 + seed % 5, 70, seed, touching=0.5)[0] for seed in range(48)]
    with ThreadPoolExecutor(segmenter.workers) as pool:
        together = list(pool.map(lambda query: segmenter.segment(query, concept), queries))
    for network in segmenter.networks:
        network._memory_cache.clear()
    for query, result in zip(queries, together, strict=True):
        alone = segmenter.segment(query, concept)
        assert alone.score == result.score and np.array_equal(alone.mask, result.mask)


def test_full_gpu_falls_back_to_the_cpu(examples):
    runtime.select_runtime.cache_clear()
    segmenter = Segmenter("fast")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.warns(MasklikeWarning, match="GPU cannot be used.*out of memory"):
            concept = segmenter.learn(examples)
        assert segmenter.segment(examples[0].image, concept).mask.any()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        runtime.select_runtime.cache_clear()
    assert segmenter.describe()["device"] == "cpu"
