"""Dynamic batching, with a GPU's batch size on the CPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from scenes import EXAMPLE_COINS, compute_iou, make_scene

from masklike import Example, Segmenter
from masklike.models.batching import DynamicBatcher
from masklike.models.runtime.base import Runtime

pytestmark = pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")


@contextmanager
def synchronized_pool(thread_count):
    """Yield a pool whose threads all queue their input before any is processed, as beside a busy GPU."""
    barrier, acquire, arrived = (
        threading.Barrier(thread_count, timeout=60),
        DynamicBatcher._acquire_leadership,
        set(),
    )

    def acquire_after_barrier(batcher, future):
        if (threading.get_ident(), future) not in arrived:
            arrived.add((threading.get_ident(), future))
            barrier.wait()
        return acquire(batcher, future)

    with (
        patch.object(DynamicBatcher, "_acquire_leadership", acquire_after_barrier),
        ThreadPoolExecutor(thread_count) as pool,
    ):
        yield pool


@pytest.fixture
def create_segmenter(tiny_model, monkeypatch):
    def create(batch_size, **settings):
        runtime = Runtime(torch.device("cpu"))
        runtime.max_batch_size = batch_size
        monkeypatch.setattr("masklike.models.loader.select_runtime", lambda *_: runtime)
        return Segmenter("fast", encoder=tiny_model("dinov2"), decoder=tiny_model("sam2"), **settings)

    return create


def learn_coin(segmenter, diameter=90):
    pixels, labels = make_scene((240, 320), 1, diameter, 1, coins=EXAMPLE_COINS)
    return segmenter.learn([Example(pixels, labels > 0)])


def test_each_caller_gets_its_own_output_and_equal_keys_are_processed_once():
    batcher, batches = DynamicBatcher(), []

    def negate(numbers):
        batches.append(numbers[:3])
        return [-number for number in numbers[:3]]

    with synchronized_pool(9) as pool:
        futures = [pool.submit(batcher.submit, number, number, negate) for number in (*range(8), 7)]
    assert [future.result() for future in futures] == [0, -1, -2, -3, -4, -5, -6, -7, -7]
    assert list(map(len, batches)) == [3, 3, 2] and not batcher._queue


def test_exception_fails_only_the_oldest_input():
    batcher = DynamicBatcher()
    with synchronized_pool(4) as pool:
        futures = [pool.submit(batcher.submit, n, n, lambda numbers: [6 // numbers[0]]) for n in range(4)]
    assert isinstance(futures[0].exception(), ZeroDivisionError)
    assert [future.result() for future in futures[1:]] == [6, 3, 2]


@pytest.mark.parametrize("step", ["_acquire_leadership", "_process_batch", "_release_leadership"])
@pytest.mark.parametrize("is_after_step", [False, True])
def test_keyboard_interrupt_at_any_step_blocks_no_later_batch(step, is_after_step):
    batcher = DynamicBatcher()

    def interrupt(*arguments):
        delattr(batcher, step)
        if is_after_step:
            getattr(batcher, step)(*arguments)
        raise KeyboardInterrupt

    setattr(batcher, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        batcher.submit(1, 1, list)
    assert batcher._leader_id is None
    assert batcher.submit(2, 2, list) == 2 and not batcher._queue


@pytest.mark.parametrize("settings", [{"options": {"sam": True}}, {"method": "rebase"}])
def test_batched_results_equal_unbatched_ones(create_segmenter, settings):
    unbatched, batched = create_segmenter(1, **settings), create_segmenter(4, **settings)
    concept, queries = learn_coin(unbatched), [make_scene((240, 320), 1, 90, seed)[0] for seed in range(2, 9)]
    with synchronized_pool(7) as pool:  # No image reaches this threshold, so each calls only the encoder.
        results = list(pool.map(lambda query: batched.segment(query, concept, min_score=1), queries))
    for query, result in zip(queries, results, strict=True):
        actual, expected = (
            segmenter.segment(query, concept, min_score=0) for segmenter in (batched, unbatched)
        )
        assert result.score == actual.score == pytest.approx(expected.score, abs=1e-3)
        assert compute_iou(actual.mask, expected.mask) > 0.98


def test_tiles_fill_the_batches(create_segmenter, monkeypatch):
    monkeypatch.setattr("masklike.inference.search.select_tile_side", lambda *_: 168)
    monkeypatch.setattr("masklike.inference.tiling.SIMILARITY_TOLERANCE", 2)
    unbatched, batched = create_segmenter(1), create_segmenter(4)
    concept, (query, _), batch_sizes = learn_coin(unbatched, 20), make_scene((560, 560), 5, 20, 2), []
    encoder, run_batch = batched.networks[0], batched.networks[0]._run_batch

    def run_when_tiles_are_queued(images):
        batch_sizes.append(min(4, len(images)))
        deadline = time.monotonic() + 20
        while len(batch_sizes) == 2 and len(encoder._batcher._queue) < 8 and time.monotonic() < deadline:
            time.sleep(0.01)
        return run_batch(images)

    encoder._run_batch = run_when_tiles_are_queued
    masks = (segmenter.segment(query, concept, min_score=0).mask for segmenter in (batched, unbatched))
    assert compute_iou(*masks) > 0.98
    assert batch_sizes[0] == 1 and batch_sizes[2] == 4  # The whole image, the first tiles, the queued tiles.


def test_batch_size_is_halved_until_it_fits(create_segmenter):
    encoder, batch_sizes = create_segmenter(8).networks[0], []
    black, white = (torch.full((encoder.side, encoder.side, 3), x, dtype=torch.uint8) for x in (0, 255))
    encoder.encode(black)
    ((key, network),) = encoder._graphs.items()

    def run_with_little_memory(pixels):
        batch_sizes.append(len(pixels))
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return network(pixels)

    encoder._graphs[key] = run_with_little_memory
    assert encoder.encode(white).normed.isfinite().all() and batch_sizes == [8, 4, 2]
