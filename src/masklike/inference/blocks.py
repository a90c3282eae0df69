"""Segment a raster that is too large for memory, block by block at one scale. Also remove its nodata."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.overlay import Pixels
from masklike.core.result import Instance
from masklike.core.segment_options import SegmentOptions
from masklike.inference.block_merging import Block, compute_blocks, merge_blocks
from masklike.inference.postprocessing import extract_instances
from masklike.inference.search import predict_classes
from masklike.io.decoders import translate_read_errors
from masklike.io.geo import Raster
from masklike.io.instance_labels import shift_instance, trim_instance
from masklike.methods.base import Method, State
from masklike.methods.default.scale import get_magnification
from masklike.methods.encoded_image import EncodedImage

BLOCK_SIDE_WIDTHS = 160  # A block's side, in instance widths.
MIN_BLOCK_SIDE, MAX_BLOCK_SIDE = 1024, 4096  # In the pixels that the method gets.
MAX_UNREDUCED_SIDE = 8192  # In the raster's pixels.
MIN_REDUCED_WIDTH = 40  # A block is reduced while its instances stay this wide.
_MIN_SIDE_FRACTION = 1 / 8  # Of `MIN_BLOCK_SIDE`, for a block that the method enlarges.
_DEFAULT_WIDTH = MIN_BLOCK_SIDE / BLOCK_SIDE_WIDTHS  # For a method that does not measure its instances.
_RASTER_LOCK = threading.Lock()  # One raster at a time, so that threads do not multiply the memory.
logger = logging.getLogger(__name__)


def segment_blocks(
    method: Method[Any],
    raster: Raster,
    name: str,
    states: Mapping[str, State],
    options: SegmentOptions,
    min_score: float,
    encode_pixels: Callable[[Pixels], EncodedImage],
) -> tuple[dict[str, float], tuple[Instance, ...]]:
    """Return each class's highest presence in any block, and the instances of those that reach `min_score`.

    The method's default threshold selects a class's blocks, or else its best block is used. Thus `min_score`
    decides only whether the class is present, as in any image.
    """
    magnifications = _get_magnifications(raster, states, options, encode_pixels)
    side, reduction = _select_block_scale(states, magnifications)
    if not options.tile:
        side = 2 * max(raster.size_hw)
        reduction = max(1, math.ceil(max(raster.size_hw) / MAX_BLOCK_SIDE))
    # With both pixel sizes set, no block estimates a scale of its own.
    scaled_states = {
        class_name: {**state, "pixel_size": torch.tensor(magnifications[class_name] / reduction)}
        for class_name, state in states.items()
    }
    candidates: list[tuple[Block, Instance]] = []

    def process_block(block: Block, class_names: Iterable[str], threshold: float) -> dict[str, float]:
        raise_if_cancelled()
        with translate_read_errors(name):
            pixels, nodata = raster.read_pixels(block.box, reduction)
        if nodata is not None and nodata.all():
            return {}
        image = replace(
            encode_pixels(pixels), allows_tiles=options.tile, pixel_size=1.0, is_pixel_size_explicit=True
        )
        predictions = predict_classes(method, image, {x: scaled_states[x] for x in class_names}, threshold)
        present = {x: prediction for x, prediction in predictions.items() if prediction.presence >= threshold}
        left, top, right, bottom = block.box
        instances = extract_instances(present, (bottom - top, right - left), options.overlap)
        for instance in remove_nodata(instances, nodata):
            candidates.append((block, shift_instance(instance, left, top, raster.size_hw)))
        return {x: prediction.presence for x, prediction in predictions.items()}

    blocks, scores, best_blocks = compute_blocks(raster.size_hw, side), dict.fromkeys(states, 0.0), {}
    with _RASTER_LOCK:
        for number, block in enumerate(blocks, 1):
            logger.info("Block %d of %d of %s", number, len(blocks), name)
            for class_name, score in process_block(block, states, method.min_score).items():
                if class_name not in best_blocks or score > scores[class_name]:
                    scores[class_name], best_blocks[class_name] = score, block
        for class_name, block in best_blocks.items():
            if min_score <= scores[class_name] < method.min_score:
                process_block(block, [class_name], 0)
        candidates[:] = [pair for pair in candidates if scores[pair[1].class_name] >= min_score]
        return scores, merge_blocks(candidates, options.overlap)


def remove_nodata(instances: tuple[Instance, ...], nodata: np.ndarray | None) -> tuple[Instance, ...]:
    """Remove the pixels of an (H, W) `nodata` mask from the instances, and drop those that become empty."""
    if nodata is None or not nodata.any():
        return instances
    trimmed = (trim_instance(replace(each, crop=each.crop & ~nodata[each.window])) for each in instances)
    return tuple(instance for instance in trimmed if instance)


def _get_magnifications(
    raster: Raster,
    states: Mapping[str, State],
    options: SegmentOptions,
    encode_pixels: Callable[[Pixels], EncodedImage],
) -> dict[str, float]:
    """Return each class's raster pixels per reference pixel. Unless stated otherwise, that is 1."""
    spacing = raster.spacing_xy_mm
    image = replace(
        encode_pixels(np.zeros((1, 1, 3), np.uint8)),
        pixel_size=options.pixel_size or (math.sqrt(math.prod(spacing)) if spacing else None),
        is_pixel_size_explicit=options.pixel_size is not None,
        object_size=options.object_size,
    )

    def get_class_magnification(state: State) -> float | None:
        if state.get("object_width"):
            return get_magnification(image, state)
        # Without an instance size, only pixel sizes relate the scales.
        return get_magnification(replace(image, object_size=None), state) if state.get("pixel_size") else None

    return {name: get_class_magnification(state) or 1.0 for name, state in states.items()}


def _select_block_scale(states: Mapping[str, State], magnifications: Mapping[str, float]) -> tuple[int, int]:
    """Return a block's side in the raster's pixels and its reduction factor, for the narrowest class."""
    if all("image_side" in state and "object_width" not in state for state in states.values()):
        # An anomaly model holds at the scale of its references only, so a block covers as much as they do.
        side = min(magnifications[x] * float(state["image_side"]) for x, state in states.items())
        side = round(min(max(side, _MIN_SIDE_FRACTION * MIN_BLOCK_SIDE), MAX_UNREDUCED_SIDE))
        return side, max(1, side // MIN_BLOCK_SIDE)
    width = min(
        magnifications[x] * float(state.get("object_width") or _DEFAULT_WIDTH) for x, state in states.items()
    )
    reduction = int(np.clip(width // MIN_REDUCED_WIDTH, 1, MAX_UNREDUCED_SIDE // MIN_BLOCK_SIDE))
    # The method enlarges a raster that is coarser than the references.
    min_side = MIN_BLOCK_SIDE * max(_MIN_SIDE_FRACTION, min(1.0, *magnifications.values()))
    max_side = min(reduction * MAX_BLOCK_SIDE, MAX_UNREDUCED_SIDE)
    return round(min(max(BLOCK_SIDE_WIDTHS * width, min_side), max_side)), reduction
