"""Tiled search with the real `fast` networks, and which tiles it may skip."""

import cv2
import numpy as np
import pytest
from PIL import Image
from scenes import EXAMPLE_COINS, add_stripes, count_matches, make_background, make_scene

from masklike import Example, Segmenter
from masklike.inference import tile_scheduling, tiling
from masklike.inference.tiles import compute_tile_boxes
from masklike.io.images import read_image

SIZE_HW = 2100, 2400  # 36 tiles.
PIXELS, LABELS = make_scene((400, 400), 1, 40, 1, coins=EXAMPLE_COINS)
EXAMPLE = Example(PIXELS, LABELS > 0)


@pytest.fixture(scope="module")
def coin_concept(fast_segmenter):
    return fast_segmenter.learn([EXAMPLE])


@pytest.fixture
def scored_boxes(monkeypatch):
    """Receives the tiles that are scored."""
    boxes, score_tiles = [], tiling.score_tiles

    def record_tiles(*arguments):
        scores = score_tiles(*arguments)
        boxes.extend(scores["object"])
        return scores

    monkeypatch.setattr(tiling, "score_tiles", record_tiles)
    return boxes


def test_small_objects_in_a_large_image_are_found_once_each(fast_segmenter, coin_concept, tmp_path):
    pixels, labels = make_scene(SIZE_HW, 12, 40, 5)
    Image.fromarray(pixels).save(path := tmp_path / "large.jpg", quality=95)  # Decoded small at first.
    result = fast_segmenter.segment(path, coin_concept)
    assert len(result.instances) == count_matches(result.instances, labels) == 12
    assert count_matches(fast_segmenter.segment(path, coin_concept, tile=False).instances, labels) < 6


def test_skipping_tiles_changes_no_mask(fast_segmenter, coin_concept, scored_boxes):
    pixels, labels = make_scene(SIZE_HW, 2, 40, 6)
    result = fast_segmenter.segment(pixels, coin_concept)
    assert count_matches(result.instances, labels) == 2 and len(scored_boxes) <= 15
    scored_boxes.clear()
    exhaustive = fast_segmenter.segment(
        pixels, Segmenter("fast", options={"saliency": False}).learn([EXAMPLE])
    )
    assert len(scored_boxes) == 36 and (exhaustive.mask == result.mask).all()


def make_cluttered_scene(count):
    """Return a scene of 20 tiles that are all salient."""
    pixels, labels = make_scene((1600, 2000), count, 40, 6)
    return add_stripes(pixels, labels), labels


def test_a_scan_skips_the_tiles_of_a_cluttered_image(fast_segmenter, coin_concept, scored_boxes, monkeypatch):
    monkeypatch.setattr(tile_scheduling, "SCAN_OVERHEAD_TILES", 0)
    monkeypatch.setattr(tile_scheduling, "ROUND_TILE_COUNT", 2)
    pixels, labels = make_cluttered_scene(2)
    result = fast_segmenter.segment(pixels, coin_concept)
    assert count_matches(result.instances, labels) == 2 and len(scored_boxes) <= 10


def test_a_dense_image_is_not_scanned(fast_segmenter, coin_concept, monkeypatch):
    monkeypatch.setattr(tile_scheduling, "SCAN_OVERHEAD_TILES", 0)
    image = fast_segmenter._encode_image(read_image(make_cluttered_scene(150)[0]))
    fast_segmenter.check_concept(coin_concept)
    method, states = fast_segmenter._fitted[coin_concept]
    peaks = dict.fromkeys(compute_tile_boxes(image.size_hw, 475), 1.0)
    assert not tile_scheduling._should_scan(method, image, peaks, states["object"])


def test_objects_far_fainter_than_the_reference_are_all_found(fast_segmenter, coin_concept, scored_boxes):
    pixels, labels = make_scene(SIZE_HW, 12, 40, 5)
    faded = cv2.convertScaleAbs(pixels, alpha=0.3, beta=80)
    assert count_matches(fast_segmenter.segment(faded, coin_concept).instances, labels) == 12
    assert len(scored_boxes) > 1 + tile_scheduling.ROUND_TILE_COUNT


def test_no_tile_is_skipped_if_the_reference_differs_only_in_texture(fast_segmenter, scored_boxes):
    pixels, mask = make_background((400, 400), 1), np.zeros((400, 400), bool)
    mask[180:220, 180:220] = True
    pixels[mask] = pixels[140:260, 140:260].mean(axis=(0, 1))
    concept = fast_segmenter.learn([Example(pixels, mask)], validate=False)
    fast_segmenter.segment(make_background((2000, 2000), 2), concept, object_size=45)
    assert len(scored_boxes) == 16
