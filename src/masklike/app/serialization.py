"""Convert instances to and from their JSON form: a lossless run-length code plus an SVG outline."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import cv2
import numpy as np
from pydantic import BaseModel, Field

from masklike.annotation.geometry import view_as_uint8
from masklike.core.errors import InputError
from masklike.core.overlay import downscale_image
from masklike.core.result import Instance
from masklike.storage.entry import EncodedInstance

MAX_TOTAL_BOX_PIXELS = 2**30  # Limits a request's memory: each decoded pixel takes one byte.
EDITOR_OUTLINE_SIDE, TILE_OUTLINE_SIDE = 4096, 320


class InstancePayload(BaseModel):
    class_name: str
    score: Annotated[float, Field(ge=0, le=1)] = 1
    box: tuple[int, int, int, int] = Field(description="Left, top, right and bottom, in pixels.")
    counts: str = Field(description="The COCO run-length string of the mask within `box`.")
    track_id: Annotated[int, Field(ge=1, lt=2**31)] | None = Field(None, description="In a sequence.")
    outline: str = Field("", description="An SVG path in pixels, filled even-odd. Ignored in requests.")


def serialize_instances(instances: Iterable[Instance | None]) -> list[InstancePayload]:
    """Convert instances to payloads, skipping None."""
    present = [instance for instance in instances if instance]
    return [
        InstancePayload(
            class_name=encoded.class_name,
            score=encoded.score,
            box=instance.box,
            counts=encoded.counts,
            track_id=instance.track_id,
            outline=trace_outline(instance, EDITOR_OUTLINE_SIDE),
        )
        for instance, encoded in zip(present, map(EncodedInstance.from_instance, present), strict=True)
    ]


def deserialize_instances(payloads: Sequence[InstancePayload], size_hw: tuple[int, int]) -> list[Instance]:
    """Validate payloads against the image size and decode their masks."""
    pixel_count = 0
    for left, top, right, bottom in (payload.box for payload in payloads):
        if not (0 <= left < right <= size_hw[1] and 0 <= top < bottom <= size_hw[0]):
            raise InputError("An object lies outside the image, which may have changed. Reopen the image.")
        pixel_count += (right - left) * (bottom - top)
    if pixel_count > MAX_TOTAL_BOX_PIXELS:
        raise InputError(f"The objects' boxes exceed {MAX_TOTAL_BOX_PIXELS:,} pixels in total. Mark fewer.")
    encoded = (EncodedInstance(p.class_name, p.score, p.box, 0, p.counts, 0, p.track_id) for p in payloads)
    instances = [instance.to_instance(size_hw) for instance in encoded]
    if not all(instance.crop.any() for instance in instances):
        raise InputError("An object has an empty mask. Remove it.")
    return instances


def trace_outline(instance: Instance, max_side: int) -> str:
    """Return an SVG path along pixel edges, traced with the image downscaled to at most `max_side`."""
    crop = view_as_uint8(instance.crop)
    if (scale := max_side / max(instance.size_hw)) < 1:
        coverage = downscale_image(crop * np.uint8(255), max(1, round(max(crop.shape) * scale)))
        crop = (coverage >= min(64, int(coverage.max()))).view(np.uint8)  # Keeps thin instances visible.
    scale_xy = np.divide(instance.crop.shape, crop.shape)[::-1]
    upsampled = cv2.resize(crop, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    paths = []
    for contour in cv2.findContours(upsampled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        vertices = np.rint((contour[:, 0] + 1) // 2 * scale_xy + instance.box[:2]).astype(int)
        deltas = np.diff(vertices, axis=0)
        segments = " ".join(map(str, deltas[deltas.any(axis=1)].ravel().tolist()))
        paths.append(f"M{vertices[0, 0]} {vertices[0, 1]}l{segments or '0 0'}z")
    return "".join(paths)
