"""Combine the predictions of overlapping tiles into one prediction for the image."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from masklike.methods.base import Prediction, ScoreMaps
from masklike.methods.encoded_image import Box
from masklike.ops.maps import resize_bilinear, resize_nearest, scale_size

TILE_OVERLAP = 1 / 6  # Of a tile's side: two instance widths, so that every instance is whole in some tile.
Window = tuple[slice, slice]


def stitch_tiles(
    tiles: Mapping[Box, Prediction], presence: float, size_hw: Sequence[int], boxes: Sequence[Box]
) -> Prediction:
    """Blend the tiles with weights that taper at their edges. A box without a prediction is background."""
    scale = min(1.0, len(next(iter(tiles.values())).logits) / max(boxes[0][2:]))
    canvas_hw = [max(1, round(length * scale)) for length in size_hw]
    weighted_sums, weight_sums = torch.zeros(4, *canvas_hw), torch.zeros(canvas_hw)
    windows = {box: scale_box(box, size_hw, canvas_hw) for box in boxes}
    for box, window in windows.items():
        weights = _compute_blend_weights(weight_sums[window].shape)
        weight_sums[window] += weights
        if tile := tiles.get(box):
            priority = tile.logits if tile.priority is None else tile.priority
            confidence = (
                torch.full_like(tile.logits, tile.presence) if tile.confidence is None else tile.confidence
            )
            maps = torch.stack([tile.logits + 0.5, priority, confidence, torch.ones_like(priority)])
            weighted_sums[:, *window] += weights * resize_bilinear(maps, weights.shape)
    votes, priority, confidence, predicted_weight = weighted_sums.div_(weight_sums)
    priority /= predicted_weight.clamp(min=1e-6)  # A neighbor without a prediction must not dilute it.
    marked = [(windows[box], tile.markers) for box, tile in tiles.items() if tile.markers is not None]
    stages = {"priority": priority, "votes": votes}
    return Prediction(votes - 0.5, presence, stages, priority, confidence, _stitch_markers(marked, canvas_hw))


def stitch_responses(tiles: Mapping[Box, ScoreMaps], size_hw: Sequence[int]) -> Tensor:
    """Return the (h, w) maximum over the tiles of score times squared similarity."""
    (left, top, right, bottom), first = next(iter(tiles.items()))
    scale = len(first.similarity) / max(right - left, bottom - top)
    canvas = torch.zeros(scale_size(size_hw, scale))
    for box, scores in tiles.items():
        window = canvas[scale_box(box, size_hw, canvas.shape)]
        response = scores.foreground_score * scores.similarity.clamp(min=0).square()
        window.clamp_(min=resize_nearest(response, window.shape))
    return canvas


def scale_box(box: Box, size_hw: Sequence[int], canvas_hw: Sequence[int]) -> Window:
    """Return the cells of a map of size `canvas_hw` that a box in the image touches."""
    rows, columns = (
        slice(start * new // old, -(-stop * new // old))
        for start, stop, old, new in zip((box[1], box[0]), (box[3], box[2]), size_hw, canvas_hw, strict=True)
    )
    return rows, columns


def _compute_blend_weights(size_hw: Sequence[int]) -> Tensor:
    """Return (h, w) weights: 1 in the center, falling to nearly 0 across the overlap."""
    positions = ((torch.arange(length) + 0.5) / length for length in size_hw)
    rows, columns = ((torch.minimum(x, 1 - x) / TILE_OVERLAP).clamp(max=1).square() for x in positions)
    return rows[:, None] * columns


def _stitch_markers(tiles: Sequence[tuple[Window, Tensor]], canvas_hw: Sequence[int]) -> Tensor:
    """Give each instance one marker, from the tile in which it is farthest from an edge."""
    candidates = []
    for window, markers in tiles:
        labels = resize_nearest(markers, [span.stop - span.start for span in window]).numpy()
        weights = _compute_blend_weights(labels.shape).numpy()
        # An instance that touches an inner edge is whole in the neighboring tile.
        excluded = [np.zeros(1, labels.dtype)]
        for axis, (span, length) in enumerate(zip(window, canvas_hw, strict=True)):
            inner_edges = [0] * (span.start > 0) + [-1] * (span.stop < length)
            excluded += [labels.take(edge, axis) for edge in inner_edges]
        for label in np.setdiff1d(labels, np.concatenate(excluded)):
            rows, columns = np.nonzero(labels == label)
            candidates.append(
                (weights[rows, columns].min(), rows + window[0].start, columns + window[1].start)
            )
    stitched = np.zeros(canvas_hw, dtype=np.int32)
    for label, (_, rows, columns) in enumerate(sorted(candidates, key=lambda candidate: -candidate[0]), 1):
        is_unclaimed = stitched[rows, columns] == 0
        if is_unclaimed.mean() > 0.5:
            stitched[rows[is_unclaimed], columns[is_unclaimed]] = label
    return torch.from_numpy(stitched)
