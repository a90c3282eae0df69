"""Decide which tiles to encode, and which of those to segment."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np
from torch import Tensor

from masklike.core.sampling import sample_evenly
from masklike.inference.stitching import scale_box, stitch_responses
from masklike.inference.tiles import compute_tile_boxes, map_tiles
from masklike.methods.base import Method, ScoreMaps, State
from masklike.methods.encoded_image import Box, EncodedImage
from masklike.ops.maps import compute_peak

MIN_TILE_PRIORITY = 0.5  # Relative to the best tile's.
HIGH_PRESENCE, MIN_HIGH_PRESENCE_PRIORITY = 0.95, 0.25  # The same for a tile with at least this presence.
ROUND_TILE_COUNT = 8  # This many tiles without a match end the search among those that are not salient.
SCAN_SCALE = 2  # The side of a scan's tiles, in tiles.
SCAN_PASS_FRACTION = 1 / 6  # Of the tiles, which count as salient after a scan.
SCAN_OVERHEAD_TILES, PROBE_TILE_COUNT = 20, 4


def score_tiles(
    method: Method[Any], image: EncodedImage, boxes: Sequence[Box], states: Mapping[str, State]
) -> dict[str, dict[Box, ScoreMaps]]:
    """Score each class's salient tiles, then its others in rounds until a round has no match.

    A match reaches the method's default threshold, so that no score depends on the caller's `min_score`.
    """
    peaks = {
        name: _measure_peaks(boxes, method.find_salient_regions(image, state), image.size_hw)
        for name, state in states.items()
    }
    cluttered = {x: states[x] for x in states if _should_scan(method, image, peaks[x], states[x])}
    peaks |= _scan_image(method, image, boxes, cluttered)
    rounds = {name: _schedule_tiles(peaks[name]) for name in states}
    scores: dict[str, dict[Box, ScoreMaps]] = {name: {} for name in states}
    pending = {name: next(rounds[name]) for name in states}
    while pending:
        scored = _score_boxes(method, image, pending, states)
        for name, tiles in scored.items():
            is_first_round = not scores[name]
            scores[name] |= tiles
            matches = [x for box, x in select_tiles(scores[name]).items() if box in tiles]
            should_continue = is_first_round or any(match.presence >= method.min_score for match in matches)
            pending[name] = next(rounds[name], frozenset()) if should_continue else frozenset()
        pending = {name: next_boxes for name, next_boxes in pending.items() if next_boxes}
    return scores


def _score_boxes(
    method: Method[Any],
    image: EncodedImage,
    boxes_by_class: Mapping[str, Collection[Box]],
    states: Mapping[str, State],
) -> dict[str, dict[Box, ScoreMaps]]:
    return map_tiles(image, boxes_by_class, lambda tile, name, _: method.score_image(tile, states[name]))


def _measure_peaks(boxes: Sequence[Box], saliency: Tensor | None, size_hw: Sequence[int]) -> dict[Box, float]:
    """Return each tile's maximum of an (h, w) `saliency`. Without one, every tile is infinitely salient."""
    if saliency is None:
        return dict.fromkeys(boxes, math.inf)
    return {box: float(saliency[scale_box(box, size_hw, saliency.shape)].max()) for box in boxes}


def _should_scan(method: Method[Any], image: EncodedImage, peaks: Mapping[Box, float], state: State) -> bool:
    """Return whether more tiles are salient than a scan costs, and most of a few probes are empty."""
    salient = [box for box, peak in peaks.items() if 1 <= peak < math.inf]
    if len(salient) < len(peaks) * (SCAN_SCALE**-2 + SCAN_PASS_FRACTION) + SCAN_OVERHEAD_TILES:
        return False
    probes = image.iterate_crops(sample_evenly(salient, PROBE_TILE_COUNT))
    return sum(method.score_image(x, state).presence >= HIGH_PRESENCE for x in probes) < PROBE_TILE_COUNT / 2


def _scan_image(
    method: Method[Any], image: EncodedImage, boxes: Sequence[Box], states: Mapping[str, State]
) -> dict[str, dict[Box, float]]:
    """Return each class's peak response in each tile, from a pass over larger tiles. It replaces saliency."""
    scan_boxes = compute_tile_boxes(image.size_hw, SCAN_SCALE * max(boxes[0][2:]))
    scanned = _score_boxes(method, image, dict.fromkeys(states, scan_boxes), states)
    all_peaks = {}
    for name, tiles in scanned.items():
        peaks = _measure_peaks(boxes, stitch_responses(tiles, image.size_hw), image.size_hw)
        cutoff = max(float(np.quantile(list(peaks.values()), 1 - SCAN_PASS_FRACTION)), 1e-9)
        all_peaks[name] = {box: peak / cutoff for box, peak in peaks.items()}
    return all_peaks


def _schedule_tiles(peaks: Mapping[Box, float]) -> Iterator[frozenset[Box]]:
    """Yield the tiles whose peak reaches 1, and then the others by descending peak."""
    ranked = sorted(peaks, key=lambda box: -peaks[box])
    salient_count = max(1, sum(peak >= 1 for peak in peaks.values()))
    yield frozenset(ranked[:salient_count])
    yield from map(frozenset, batched(ranked[salient_count:], ROUND_TILE_COUNT, strict=False))


def select_tiles(tiles: Mapping[Box, ScoreMaps]) -> dict[Box, ScoreMaps]:
    """Keep the tiles that are worth segmenting. An empty tile can have a high score but a low similarity."""
    priorities = {
        box: max(compute_peak(scores.foreground_score), 1e-6) * max(compute_peak(scores.similarity), 0.0) ** 2
        for box, scores in tiles.items()
    }
    max_priority = max(priorities.values())

    def is_selected(box: Box) -> bool:
        fraction = MIN_HIGH_PRESENCE_PRIORITY if tiles[box].presence >= HIGH_PRESENCE else MIN_TILE_PRIORITY
        return priorities[box] >= fraction * max_priority

    return {box: tiles[box] for box in filter(is_selected, tiles)}
