"""Run a method on one image for every class, on the whole image or in tiles."""

from collections.abc import Mapping
from typing import Any

from masklike.inference.tiling import predict_in_tiles, select_tile_side
from masklike.methods.base import Method, Prediction, ScoreMaps, State
from masklike.methods.encoded_image import EncodedImage


def predict_classes(
    method: Method[Any], image: EncodedImage, states: Mapping[str, State], min_score: float
) -> dict[str, Prediction]:
    """Return each class's prediction, in order. Masks are not predicted for a class below `min_score`."""

    def predict_whole_image(name: str, scores: ScoreMaps) -> Prediction:
        if scores.presence < min_score:
            return Prediction.create_empty(scores.presence)
        return method.predict_masks(image, scores, states[name])

    if coarse_scores := method.score_coarse_pass(image, states):
        return {name: predict_whole_image(name, scores) for name, scores in coarse_scores.items()}
    predictions: dict[str, Prediction] = {}
    scores_by_tile_side: dict[int, dict[str, ScoreMaps]] = {}  # Classes with the same side share their tiles.
    for name, state in states.items():
        scores = method.score_image(image, state)
        if image.allows_tiles and (tile_side := select_tile_side(method, image, scores, state)):
            scores_by_tile_side.setdefault(tile_side, {})[name] = scores
        else:
            predictions[name] = predict_whole_image(name, scores)
    for tile_side, whole_scores in scores_by_tile_side.items():
        tiled = predict_in_tiles(method, image, tile_side, whole_scores, states, min_score)
        for name, scores in whole_scores.items():
            predictions[name] = tiled.get(name) or predict_whole_image(name, scores)
    return {name: predictions[name] for name in states}
