"""Search an image in overlapping tiles when downscaling it would lose the instances."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from masklike.inference.stitching import stitch_tiles
from masklike.inference.tile_scheduling import score_tiles, select_tiles
from masklike.inference.tiles import compute_tile_boxes, map_tiles
from masklike.methods.base import Method, Prediction, ScoreMaps, State
from masklike.methods.encoded_image import EncodedImage, get_centered_box
from masklike.ops.maps import compute_peak, find_peak_xy

MAX_TILE_COUNT = 1024
# Image sides, in tiles, from which instances are under one patch wide, and from which they can be missed.
MIN_TILES_ACROSS, UNRESOLVED_TILES_ACROSS = 2.05, 3
CLEAR_MATCH_FRACTION = 0.5  # Of the way from the baseline similarity to 1.
SIMILARITY_TOLERANCE = 0.02  # Within it, tiles are preferred because their masks are finer.


def select_tile_side(method: Method[Any], image: EncodedImage, scores: ScoreMaps, state: State) -> int:
    """Return the tile side for this image and class, or 0 if the whole image's `scores` suffice.

    One probe tile at the strongest response decides: if the query shows the instances larger than the
    references did, the whole image is the better match.
    """
    side, (height, width) = method.get_tile_side(image, state), image.size_hw
    while side and len(compute_tile_boxes(image.size_hw, side)) > MAX_TILE_COUNT:
        side *= 2
    if not side or max(height, width) < MIN_TILES_ACROSS * side:
        return 0
    if method.is_scale_known(image, state):
        return side
    x, y = find_peak_xy(scores.foreground_score, image.size_hw)
    (probe,) = image.iterate_crops([get_centered_box(x, y, side, image.size_hw)])
    tile_similarity = compute_peak(method.score_image(probe, state).similarity)
    whole_similarity, baseline = compute_peak(scores.similarity), image.encoder.baseline_similarity
    clear_match = baseline + CLEAR_MATCH_FRACTION * (1 - baseline)
    is_unresolved = max(height, width) >= UNRESOLVED_TILES_ACROSS * max(side, image.encoder.side)
    may_be_missed = is_unresolved and (whole_similarity < clear_match or scores.presence < 0.5)
    is_tile_better = tile_similarity >= max(whole_similarity - SIMILARITY_TOLERANCE, clear_match)
    return side if is_tile_better or may_be_missed else 0


def predict_in_tiles(
    method: Method[Any],
    image: EncodedImage,
    side: int,
    whole_scores: Mapping[str, ScoreMaps],
    states: Mapping[str, State],
    min_score: float,
) -> dict[str, Prediction]:
    """Predict those classes of `whole_scores` that match some tile at least as well as the whole image."""
    boxes = compute_tile_boxes(image.size_hw, side)
    image = replace(image, load_full_pixels=cache(image.load_full_pixels))  # Decode once for all rounds.
    all_scores = score_tiles(method, image, boxes, {name: states[name] for name in whole_scores})
    selected = {
        name: select_tiles(tile_scores)
        for name, tile_scores in all_scores.items()
        if max(0.0, *(compute_peak(scores.similarity) for scores in tile_scores.values()))
        >= compute_peak(whole_scores[name].similarity) - SIMILARITY_TOLERANCE
    }
    presences = {name: max(scores.presence for scores in tiles.values()) for name, tiles in selected.items()}
    tile_predictions = map_tiles(
        image,
        {name: tiles for name, tiles in selected.items() if presences[name] >= min_score},
        lambda tile, name, box: method.predict_masks(tile, selected[name][box], states[name]),
    )
    return {
        name: method.refine_stitched_tiles(
            stitch_tiles(tile_predictions[name], presence, image.size_hw, boxes)
        )
        if name in tile_predictions
        else Prediction.create_empty(presence)
        for name, presence in presences.items()
    }
