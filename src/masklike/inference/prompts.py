"""Validate a user's box or clicks, and turn them into a mask with SAM."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from masklike.core.errors import InputError
from masklike.core.example import MAX_CLICKS
from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Prompts
from masklike.ops.maps import normalize_xy, resize_bilinear

Points = Sequence[Sequence[float]]


def predict_prompted_mask(
    image: EncodedImage, box: Sequence[float] | None, clicks: Points, background_clicks: Points
) -> NDArray[np.bool_]:
    """Return SAM's (H, W) mask for a box or clicks, given in the image's pixels."""
    height, width = size_hw = image.size_hw
    try:
        points = torch.tensor([[float(x), float(y)] for x, y in (*clicks, *background_clicks)]).view(-1, 2)
        boxes = None if box is None else torch.tensor([float(value) for value in box]).view(1, 4)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            "Give clicks as a list of (x, y), and a box as (left, top, right, bottom)."
        ) from error
    if len(points) > MAX_CLICKS or (boxes is None and len(clicks) == 0):
        raise InputError(f"Give a box or a click on the object, and {MAX_CLICKS} clicks at most.")
    points = normalize_xy(points, size_hw)
    if not ((points >= 0) & (points <= 1)).all():
        raise InputError(f"A click lies outside the {width} x {height} image. Give it as (x, y) in pixels.")
    if boxes is not None:
        boxes = normalize_xy(boxes, size_hw).clamp(0, 1)
        if not (boxes[0, 2:] > boxes[0, :2]).all():
            raise InputError(
                f"The box {box} encloses none of the {width} x {height} image. "
                "Give it as left, top, right, bottom in pixels."
            )
    prompts = Prompts(
        points=points[None], positive=torch.arange(len(points))[None] < len(clicks), boxes=boxes
    )
    is_ambiguous = boxes is None and len(points) == 1  # One click may mean a part or the whole.
    sam = image.native_sam
    logits = sam.decode(prompts, "triple" if is_ambiguous else "single").best_logits[0]
    return (resize_bilinear(sam.resize_to_image(logits, image.map_hw), size_hw) > 0).numpy()
