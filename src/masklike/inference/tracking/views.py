"""Choose the crops that the encoder sees, and convert between their pixels and the frame's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from masklike.inference.tracking.patches import Patch, enclose_boxes
from masklike.methods.encoded_image import Box
from masklike.models.video_decoder import CELL_SIDE, Window

MARGIN = 0.18  # Around an object's box, as a fraction of the box's mean side.
MAX_ASPECT_RATIO = 2.0  # A crop is stretched to a square, as the videos were that SAM 2 was trained on.
MIN_CELL_PIXELS = 5  # Limits the magnification: a cell of the embedding covers this many pixels or more.
MIN_REGION_CELLS, MIN_REGION_PIXELS = 4, 48  # These limit the number of views of many small objects.
OVERVIEW_SCALE, MIN_OVERVIEW_SIDE = 12, 320  # In object diameters, and in pixels.


@dataclass(frozen=True)
class View:
    """A box of the frame that is resized to `grid_side` x `grid_side` cells."""

    box: Box
    grid_side: int

    def get_window(self, region: Box) -> Window:
        """Return the cells that cover a box inside the view."""
        origin, cell_size = np.array(self.box[:2]), self._cell_size_xy
        left, top = np.floor((region[:2] - origin) / cell_size + 0.25).clip(0, self.grid_side - 2).astype(int)
        right, bottom = np.ceil((region[2:] - origin) / cell_size - 0.25).clip(max=self.grid_side).astype(int)
        return slice(top, max(bottom, top + 2)), slice(left, max(right, left + 2))

    def resize_to_frame(self, values: NDArray[np.float32], window: Window) -> Patch:
        """Resample a map that spans a window at the frame's pixels."""
        start, stop = self._get_corners(window)
        (left, top), (right, bottom) = np.floor(start + 1e-6).astype(int), np.ceil(stop - 1e-6).astype(int)
        scale = values.shape[::-1] / (stop - start)
        offset = ((left + 0.5, top + 0.5) - start) * scale - 0.5
        resized = _resample(values, scale, offset, (right - left, bottom - top))
        return Patch((int(left), int(top), int(right), int(bottom)), resized)

    def resize_to_window(self, patch: Patch, window: Window) -> NDArray[np.float32]:
        """Resample a patch at the encoder's input pixels in a window. Its border extends outwards."""
        start, _ = self._get_corners(window)
        scale = self._cell_size_xy / CELL_SIDE
        size_wh = [CELL_SIDE * (axis.stop - axis.start) for axis in window[::-1]]
        offset = start + scale / 2 - 0.5 - patch.box[:2]
        return _resample(patch.values, scale, offset, size_wh)

    @property
    def _cell_size_xy(self) -> np.ndarray:
        return np.subtract(self.box[2:], self.box[:2]) / self.grid_side

    def _get_corners(self, window: Window) -> np.ndarray:
        """Return a window's top left and bottom right corners as (2, 2) frame coordinates."""
        rows, columns = window
        return self.box[:2] + self._cell_size_xy * [[columns.start, rows.start], [columns.stop, rows.stop]]


def get_region_cells(object_count: int, grid_side: int) -> float:
    """Return the side in cells below which no object's region falls. More objects share fewer views."""
    return max(min(MIN_REGION_CELLS, grid_side), grid_side / math.sqrt(object_count))


def compute_region(
    box: Box,
    region_cells: float,
    size_hw: Sequence[int],
    growth: float = 1,
    min_size_wh: Sequence[float] = (0, 0),
) -> Box:
    """Return the box in which to search for an object whose visible part is expected in `box`."""
    size_wh = np.maximum(np.subtract(box[2:], box[:2]), min_size_wh)
    min_side = max(MIN_CELL_PIXELS * region_cells, MIN_REGION_PIXELS)
    size_wh = np.maximum(size_wh + 2 * MARGIN * math.sqrt(size_wh.prod()), min_side)
    return _fit_box(box, growth * np.maximum(size_wh, size_wh.max() / MAX_ASPECT_RATIO), size_hw)


def compute_overview(box: Box, size_hw: Sequence[int]) -> Box:
    """Return the largest box around `box` in which an object of that size is still recognizable."""
    side = OVERVIEW_SCALE * math.sqrt((box[2] - box[0]) * (box[3] - box[1]))
    return _fit_box(box, np.full(2, max(side, MIN_OVERVIEW_SIDE)), size_hw)


def select_overview_tile(overview: Box, size_hw: Sequence[int], number: int) -> Box:
    """Return one of the overlapping tiles of this size that cover the frame. `number` cycles through them."""
    size_wh, frame_wh = np.subtract(overview[2:], overview[:2]), np.array(size_hw[::-1])
    counts = np.ceil((frame_wh - size_wh) / (0.8 * size_wh)).astype(int) + 1
    position = np.array(np.unravel_index(number % counts.prod(), counts))
    left, top = map(int, (frame_wh - size_wh) * position // np.maximum(counts - 1, 1))
    return left, top, left + int(size_wh[0]), top + int(size_wh[1])


def assign_views(regions: Sequence[Box], region_cells: float, grid_side: int) -> list[tuple[View, list[int]]]:
    """Group the regions into few views, in which each region spans at least `region_cells` cells.

    Returns:
        Each view with the indices of its regions.
    """
    groups: list[tuple[Box, np.ndarray, list[int]]] = []  # A box, its maximum size, and its regions.
    for index in sorted(range(len(regions)), key=lambda index: regions[index][1::-1]):
        region = regions[index]
        max_size_wh = np.subtract(region[2:], region[:2]) * grid_side / region_cells
        for position, (box, group_max_wh, members) in enumerate(groups):
            merged, merged_max_wh = enclose_boxes([box, region]), np.minimum(group_max_wh, max_size_wh)
            if (np.subtract(merged[2:], merged[:2]) <= merged_max_wh).all():
                groups[position] = merged, merged_max_wh, [*members, index]
                break
        else:
            groups.append((region, max_size_wh, [index]))
    return [(View(box, grid_side), members) for box, _, members in groups]


def _fit_box(box: Box, size_wh: np.ndarray, size_hw: Sequence[int]) -> Box:
    """Return the box of this size with the center of `box`, shifted and then clipped to fit the frame."""
    frame_wh = np.array(size_hw[::-1])
    size_wh = np.minimum(np.ceil(size_wh), frame_wh)
    start = np.clip(np.round((np.add(box[:2], box[2:]) - size_wh) / 2), 0, frame_wh - size_wh)
    left, top, right, bottom = map(int, (*start, *(start + size_wh)))
    return left, top, right, bottom


def _resample(
    values: NDArray[np.float32], scale_xy: np.ndarray, offset_xy: np.ndarray, size_wh: Sequence[int]
) -> NDArray[np.float32]:
    """Return the map whose pixel p is `values` at `p * scale_xy + offset_xy`."""
    matrix = np.column_stack([np.diag(scale_xy), offset_xy])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        values, matrix, tuple(map(int, size_wh)), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
