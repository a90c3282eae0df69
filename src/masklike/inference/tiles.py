"""Cut an image into overlapping tiles, and run a function on them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np
import torch

from masklike.inference.stitching import TILE_OVERLAP
from masklike.methods.encoded_image import Box, EncodedImage


def compute_tile_boxes(size_hw: Sequence[int], side: int) -> list[Box]:
    """Return squares that cover the image and overlap evenly."""
    height, width = (min(side, length) for length in size_hw)
    tops, lefts = (
        np.linspace(0, slack, math.ceil(slack / (side * (1 - TILE_OVERLAP))) + 1).round().astype(int).tolist()
        for slack in (size_hw[0] - height, size_hw[1] - width)
    )
    return [(left, top, left + width, top + height) for top in tops for left in lefts]


def map_tiles[T](
    image: EncodedImage,
    boxes_by_class: Mapping[str, Collection[Box]],
    function: Callable[[EncodedImage, str, Box], T],
) -> dict[str, dict[Box, T]]:
    """Call `function(tile, class_name, box)` on each class's boxes. Each tile is encoded once."""
    boxes = sorted(set().union(*boxes_by_class.values()), key=lambda box: (box[1], box[0]))
    context = copy_context()  # Pool threads do not inherit `cancel_on`.

    @torch.inference_mode()
    def process_tile(box: Box, tile: EncodedImage) -> dict[str, T]:
        class_names = [name for name in boxes_by_class if box in boxes_by_class[name]]
        return {name: context.copy().run(function, tile, name, box) for name in class_names}

    outputs = _get_map_function(image.encoder.batch_size)(process_tile, boxes, image.iterate_crops(boxes))
    by_box = dict(zip(boxes, outputs, strict=True))
    return {name: {box: by_box[box][name] for box in boxes if name in by_box[box]} for name in boxes_by_class}


@cache
def _get_map_function(batch_size: int) -> Callable[..., Iterator[Any]]:
    """Return a `map` with enough threads to queue one batch while another runs. All images share them."""
    return map if batch_size == 1 else ThreadPoolExecutor(2 * batch_size).map
