"""Segment a query with the pixel path: choose its scale, score its windows, and run the network."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from masklike.methods.base import Prediction, State
from masklike.methods.default.patch_classifier import PatchScores
from masklike.methods.default.pixel_head.context import (
    PatchPath,
    compute_context,
    compute_window_boxes,
    iterate_windows,
    join_windows,
)
from masklike.methods.default.pixel_head.decoding import decode_instances, predict_maps
from masklike.methods.default.pixel_head.geometry import Geometry
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.encoded_image import EncodedImage, get_centered_box
from masklike.ops.labels import Labels, measure_width
from masklike.ops.maps import compute_peak, find_peak_xy, scale_size

SAME_SIZE_RATIO = 1.45  # A query within this factor of the references' size is taken at their pixel size.
SIMILARITY_TOLERANCE = 0.02  # Within it, the references' pixel size is preferred.
MAX_WORKING_PIXELS = 150_000_000
MAX_WORKING_SCALE = 8  # A query that needs more has instances under 4 pixels wide, or lines under 1.


@dataclass(frozen=True, eq=False)
class PixelScores(PatchScores):
    """The patch scores of all windows, joined."""

    context: Tensor  # (K, h, w)
    working_scale: float


def score_windows(
    method: PatchPath, image: EncodedImage, state: State, magnification: float | None
) -> PixelScores:
    """Run the patch classifier on each window. `magnification` is the query's pixels per reference pixel."""
    geometry = Geometry.from_state(state)
    magnification = magnification or _estimate_magnification(method, image, state, geometry)
    max_scale = math.sqrt(MAX_WORKING_PIXELS / math.prod(image.size_hw))
    working_scale = min(geometry.working_scale / magnification, max_scale, MAX_WORKING_SCALE)
    window_side = geometry.window_side * geometry.working_scale / working_scale
    allows_tiles = method.tiles and image.allows_tiles
    boxes, row_count = compute_window_boxes(image.size_hw, window_side if allows_tiles else math.inf)
    maps, presence = [], 0.0
    for window in iterate_windows(image, boxes):
        context, scores = compute_context(method, window, state)
        patch_maps = torch.stack([scores.similarity, scores.foreground_score, scores.confidence])
        maps.append(torch.cat([patch_maps, context]))
        presence = max(presence, scores.presence)
    joined = join_windows(maps, row_count)
    return PixelScores(presence, joined[0], joined[1], joined[2], joined[3:], working_scale)


def predict_instances(image: EncodedImage, scores: PixelScores, state: State) -> Prediction:
    """Run the network at the working scale, and decode its instances."""
    maps, labels, instance_scores = _run_head(image, scores.context, scores.working_scale, state)
    probability = torch.from_numpy(maps[0]).half().div_(255)
    stages = {"patch score": scores.foreground_score, "foreground": torch.from_numpy(maps[0])}
    if not state["is_thin"]:
        stages["boundary distance"] = torch.from_numpy(maps[1])
    return Prediction(
        probability - 0.5,
        scores.presence,
        stages,
        probability,
        labels=labels,
        instance_scores=instance_scores,
    )


def _run_head(
    image: EncodedImage, context: Tensor, working_scale: float, state: State
) -> tuple[np.ndarray, Labels, np.ndarray]:
    """Return the outputs of `predict_maps` and `decode_instances`."""
    weights = {key.removeprefix("head."): tensor for key, tensor in state.items() if key.startswith("head.")}
    pixels = image.resize_full_pixels(scale_size(image.size_hw, working_scale))
    maps = predict_maps(weights, HeadInput(pixels, context))
    seed_thresholds = state["seed_thresholds"].tolist() if "seed_thresholds" in state else ()
    return maps, *decode_instances(maps, bool(state["is_thin"]), float(state["min_area"]), seed_thresholds)


def _estimate_magnification(
    method: PatchPath, image: EncodedImage, state: State, geometry: Geometry
) -> float:
    """Decide whether a query of another size has the references' pixel size (1) or their field of view."""
    size_ratio = math.sqrt(math.prod(image.size_hw)) / geometry.image_side
    is_field_unresolved = geometry.working_scale / size_ratio > MAX_WORKING_SCALE
    if is_field_unresolved or 1 / SAME_SIZE_RATIO < size_ratio < SAME_SIZE_RATIO:
        return 1.0
    context, scores = compute_context(method, image, state)
    if size_ratio < 1:  # A small query is cheap to segment, and the width of its instances decides.
        labels = _run_head(image, context, geometry.working_scale, state)[1]
        width_ratio = measure_width(labels) / geometry.working_scale / geometry.width
        return 1.0 if width_ratio > math.sqrt(size_ratio) else size_ratio
    x, y = find_peak_xy(scores.foreground_score, image.size_hw)
    boxes = [get_centered_box(x, y, geometry.window_side * ratio, image.size_hw) for ratio in (1, size_ratio)]
    same_pixel_size, same_field = (
        compute_peak(compute_context(method, probe, state)[1].similarity)
        for probe in image.iterate_crops(boxes)
    )
    return 1.0 if same_pixel_size >= same_field - SIMILARITY_TOLERANCE else size_ratio
