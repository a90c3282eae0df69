"""Draw ground-truth and predicted masks side by side."""

from collections.abc import Sequence

import numpy as np

from masklike.core.overlay import Pixels, downscale_image, draw_overlay
from masklike.core.result import Instance, Result
from masklike.io.exports.encoders import encode_jpeg
from masklike.visualization.contact_sheet import draw_contact_sheet

TILE_SIDE = 256


def draw_mask_tile(pixels: Pixels, mask: np.ndarray, kind: str = "truth") -> Pixels:
    """Overlay an (H, W) mask on a thumbnail. `kind`, "truth" or "prediction", selects the color."""
    instances = (Instance.from_mask(mask, kind, 1),) if mask.any() else ()
    result = Result((len(mask), mask.shape[1]), {"truth": 1, "prediction": 1}, instances)
    return draw_overlay(downscale_image(np.asarray(pixels), TILE_SIDE), result)


def draw_gallery(tile_groups: Sequence[Sequence[tuple[Pixels, str]]]) -> bytes:
    """Arrange equally long groups of captioned tiles in two columns, and encode them as a JPEG."""
    strips = [np.asarray(draw_contact_sheet(tiles, TILE_SIDE)) for tiles in tile_groups]
    strips += [np.zeros_like(strips[0])] * (len(strips) % 2)
    rows = [np.hstack(pair) for pair in zip(strips[::2], strips[1::2], strict=True)]
    return encode_jpeg(np.vstack(rows), quality=85)
