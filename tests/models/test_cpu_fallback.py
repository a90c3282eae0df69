"""A GPU that PyTorch lists but cannot use, simulated on the CPU."""

import warnings

import numpy as np
import pytest
import torch
from scenes import EXAMPLE_COINS, make_scene

from masklike import Example, MasklikeError, Segmenter
from masklike.core.errors import MasklikeWarning
from masklike.models import runtime

PIXELS, LABELS = make_scene((120, 160), 1, 50, 1, coins=EXAMPLE_COINS)


@pytest.fixture
def create_segmenter(tiny_model, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path_factory.getbasetemp() / "fallback-cache"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(runtime, "_REPORTED_FALLBACKS", set())
    runtime.select_runtime.cache_clear()
    networks = {"encoder": tiny_model("dinov2"), "decoder": tiny_model("sam")}
    yield lambda **settings: Segmenter("fast", options={"sam": True}, **networks | settings)
    runtime.select_runtime.cache_clear()


def raise_error(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def exhaust_gpu_memory(monkeypatch):
    monkeypatch.setattr(runtime, "_probe_device", print)
    monkeypatch.setattr(runtime.CudaRuntime, "load", raise_error(torch.OutOfMemoryError()))


def segment_example(segmenter):
    return segmenter.segment(PIXELS, segmenter.learn([Example(PIXELS, LABELS > 0)]), min_score=0).mask


@pytest.mark.parametrize("stage", ["probe", "load"])
def test_unusable_gpu_gives_one_warning_and_the_cpu_result(create_segmenter, monkeypatch, stage):
    unsupported = RuntimeError(
        "CUDA error: no kernel image is available for execution on the device\nDetails"
    )
    monkeypatch.setattr(runtime, "_probe_device", raise_error(unsupported) if stage == "probe" else print)
    monkeypatch.setattr(
        runtime.CudaRuntime, "load", raise_error(torch.OutOfMemoryError("CUDA out of memory. 2 GiB"))
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        segmenter = create_segmenter()
        mask = segment_example(segmenter)
    cause = "CUDA out of memory" if stage == "load" else str(unsupported).splitlines()[0]
    messages = [str(warning.message) for warning in caught if "GPU" in str(warning.message)]
    assert messages == [f"The GPU cannot be used ({cause}), so masklike runs on the CPU."]
    assert segmenter.describe()["device"] == "cpu" and segmenter.workers == 2
    assert mask.any() and np.array_equal(mask, segment_example(create_segmenter(device="cpu")))


def test_fallback_selects_the_precision_of_the_cpu(create_segmenter, exhaust_gpu_memory, monkeypatch):
    monkeypatch.setattr(runtime.select_runtime("cpu", "auto"), "prefers_int8", True)
    monkeypatch.setattr(runtime.select_runtime("cpu", "int8"), "load", lambda *_: print)
    encoder = create_segmenter(encoder="dinov2-small").networks[0]
    with pytest.warns(MasklikeWarning, match="GPU cannot be used"):
        encoder.load_graph(encoder.image_graph_builder)
    assert encoder.runtime.precision == "int8"


def test_explicitly_chosen_gpu_does_not_fall_back(create_segmenter, exhaust_gpu_memory):
    with pytest.raises(MasklikeError, match="out of memory"):
        segment_example(create_segmenter(device="cuda"))


def test_outputs_after_a_fallback_are_cached_under_the_cpu_key(create_segmenter, exhaust_gpu_memory):
    encoder = create_segmenter().networks[0]
    pixels = torch.zeros(encoder.side, encoder.side, 3, dtype=torch.uint8)
    with pytest.warns(MasklikeWarning, match="GPU cannot be used"):
        encoder.encode(pixels)
    assert list(encoder._memory_cache) == [encoder._compute_cache_key(pixels)]
