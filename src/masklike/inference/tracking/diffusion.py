"""Diffuse the labels of keyframes into a volume with a random walker, which shows where a structure ends.

A walker steps easily between similar voxels and is absorbed by voxels that look like the background. A
voxel's value is the probability that a walker from it first reaches a keyframe inside the object.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.linalg import cg

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.result import Instance
from masklike.inference.tracking.patches import (
    Patch,
    compute_signed_distance,
    crop_mask,
    enclose_boxes,
    get_window,
    pad_box,
)
from masklike.inference.tracking.spans import Span
from masklike.inference.tracking.tracks import Pixels
from masklike.methods.encoded_image import Box
from masklike.ops.maps import resize_array

MAX_BLOCK_SIDE = 48  # In voxels. Larger objects are downsampled.
PADDING = 1.0  # Around an object's box, as a fraction of its longest side.
EDGE_SHARPNESS = 3.0  # For differences in units of the object's standard deviation.
MIN_CONDUCTANCE = 1e-3
BACKGROUND_ABSORPTION, MIN_ABSORPTION = 0.15, 1e-3
RING_WIDTH = 0.7  # Of the background sample around an object, in units of its radius.
HISTOGRAM_SIGMA, HISTOGRAM_FLOOR = 5, 2e-4


@dataclass(frozen=True, eq=False)
class Diffusion:
    """One object's probabilities in a block of the volume."""

    instance: Instance  # In one of the keyframes.
    box: Box
    indices: NDArray[np.int64]  # (d,) the ascending frame indices of the block's planes.
    probabilities: NDArray[np.float16]  # (d, h, w)

    def sample_frame(self, index: int) -> Patch | None:
        """Return the probabilities at a frame's pixels, or None beyond the block."""
        if not self.indices[0] <= index <= self.indices[-1]:
            return None
        position = float(np.interp(index, self.indices, np.arange(len(self.indices))))
        lower, upper = self.probabilities[[math.floor(position), math.ceil(position)]].astype(np.float32)
        left, top, right, bottom = self.box
        return Patch(
            self.box, resize_array(lower + position % 1 * (upper - lower), (bottom - top, right - left))
        )


@dataclass(frozen=True, eq=False)
class _Block:
    """The voxels around one object."""

    instances: Mapping[int, Instance]  # By keyframe index.
    box: Box
    indices: NDArray[np.int64]  # (d,)
    voxels: NDArray[np.uint8]  # (d, h, w) gray levels.
    depth_ratio: float  # The distance between planes over that between rows.


def diffuse_keyframes(
    span: Span,
    keyframes: Mapping[int, Sequence[Instance]],
    read_pixels: Callable[[int], Pixels],
    depth_ratio: float,
) -> dict[int | None, Diffusion]:
    """Return the diffusion of each object through a span, by track id. Each frame is read at most once.

    Args:
        span: The slices to fill.
        keyframes: The objects of the span's one or two keyframes, by index.
        read_pixels: Returns a slice by its index.
        depth_ratio: The distance between slices, in pixels.
    """
    objects: dict[int | None, dict[int, Instance]] = {}
    labeled = {}
    for index, instances in keyframes.items():
        labeled[index] = np.zeros(read_pixels(index).shape[:2], bool)
        for instance in instances:
            objects.setdefault(instance.track_id, {})[index] = instance
            labeled[index][instance.window] |= instance.crop
    blocks = {track_id: _create_block(span, each, depth_ratio) for track_id, each in objects.items()}
    planes: dict[int, list[tuple[Box, np.ndarray]]] = {}
    for block in blocks.values():
        for index, plane in zip(block.indices.tolist(), block.voxels, strict=True):
            planes.setdefault(index, []).append((block.box, plane))
    for index in sorted(planes):
        raise_if_cancelled()
        gray = cv2.cvtColor(read_pixels(index), cv2.COLOR_RGB2GRAY)
        for box, plane in planes[index]:
            plane[:] = resize_array(gray[get_window(box)], plane.shape)
    return {track_id: _diffuse_block(block, labeled) for track_id, block in blocks.items()}


def _create_block(span: Span, instances: Mapping[int, Instance], depth_ratio: float) -> _Block:
    """Allocate a block of nearly cubic voxels that starts at the object's keyframes."""
    box = enclose_boxes(instance.box for instance in instances.values())
    padding = max(8, round(PADDING * max(box[2] - box[0], box[3] - box[1])))
    left, top, right, bottom = box = pad_box(box, padding, next(iter(instances.values())).size_hw)
    voxel_size = max(1, (right - left) / MAX_BLOCK_SIDE, (bottom - top) / MAX_BLOCK_SIDE)
    stride = max(1, voxel_size / depth_ratio)
    reach = int(stride * MAX_BLOCK_SIDE)
    first = span.frames.start if span.previous_keyframe is None else span.previous_keyframe
    last = span.frames.stop - 1 if span.next_keyframe is None else span.next_keyframe
    first, last = max(first, min(instances) - reach), min(last, max(instances) + reach)
    step_count = int(np.clip(round((last - first) / stride), min(2, last - first), MAX_BLOCK_SIDE))
    indices = np.linspace(first, last, step_count + 1).round().astype(np.int64)
    shape = len(indices), math.ceil((bottom - top) / voxel_size), math.ceil((right - left) / voxel_size)
    block_ratio = (last - first) / step_count * depth_ratio / voxel_size
    return _Block(instances, box, indices, np.zeros(shape, np.uint8), block_ratio)


def _diffuse_block(block: _Block, labeled: Mapping[int, NDArray[np.bool_]]) -> Diffusion:
    """Solve one block. `labeled` holds the (H, W) union of all objects of each keyframe."""
    raise_if_cancelled()
    voxels = block.voxels
    seeds, histograms = np.zeros(voxels.shape, np.float32), np.zeros((2, 256))
    for index, instance in block.instances.items():
        plane = int(np.searchsorted(block.indices, index))
        seeds[plane], coverage = (
            resize_array(mask.astype(np.float32), voxels.shape[1:])
            for mask in (crop_mask(instance, block.box), labeled[index][get_window(block.box)])
        )
        inside = seeds[plane] >= seeds[plane].max() / 2
        ring_width = max(2, RING_WIDTH * math.sqrt(inside.sum() / math.pi))
        ring = (compute_signed_distance(inside) > -ring_width) & ~inside & (coverage < 0.5)
        histograms += [np.bincount(voxels[plane][mask], minlength=256) for mask in (inside, ring)]
    histograms /= histograms.sum(axis=1, keepdims=True).clip(1)
    deviation = math.sqrt(histograms[0] @ (np.arange(256) - histograms[0] @ np.arange(256)) ** 2 + 1)
    foreground, background = ndimage.gaussian_filter1d(histograms, HISTOGRAM_SIGMA) + HISTOGRAM_FLOOR
    absorption = BACKGROUND_ABSORPTION * ((background - foreground) / (background + foreground)).clip(0)
    is_seed = np.broadcast_to(np.isin(block.indices, list(labeled))[:, None, None], voxels.shape)
    probabilities = solve_random_walker(
        _compute_conductances(voxels / deviation, block.depth_ratio),
        absorption[voxels] + MIN_ABSORPTION,
        seeds,
        is_seed,
    )
    return Diffusion(
        next(iter(block.instances.values())), block.box, block.indices, probabilities.astype(np.float16)
    )


def _compute_conductances(values: np.ndarray, depth_ratio: float) -> sparse.csr_array:
    """Return the symmetric (N, N) weights between the 6-neighbors of (d, h, w) values."""
    numbers = np.arange(values.size).reshape(values.shape)
    rows, columns, weights = [], [], []
    for axis, distance in enumerate((depth_ratio, 1, 1)):
        rows.append(np.delete(numbers, 0, axis).ravel())
        columns.append(np.delete(numbers, -1, axis).ravel())
        similarity = np.exp(-EDGE_SHARPNESS * np.diff(values, axis=axis).ravel() ** 2)
        weights.append((similarity + MIN_CONDUCTANCE) / distance**2)
    entries = np.concatenate(weights), (np.concatenate(rows), np.concatenate(columns))
    one_way = sparse.csr_array(entries, (values.size, values.size), dtype=np.float32)
    return one_way + one_way.T


def solve_random_walker(
    conductances: sparse.csr_array, absorption: np.ndarray, seeds: np.ndarray, is_seed: np.ndarray
) -> np.ndarray:
    """Return `seeds`, with each value outside `is_seed` set to the expected seed that a walker reaches.

    Args:
        conductances: (N, N) symmetric weights between the N voxels.
        absorption: Each voxel's weight towards a seed of value 0.
        seeds: The values, 0 outside `is_seed`.
        is_seed: Bool, with the same shape as `absorption` and `seeds`.
    """
    is_free, values = ~is_seed.ravel(), seeds.flatten()
    free_rows = conductances[is_free]
    degrees = (free_rows.sum(axis=1) + absorption.ravel()[is_free]).astype(np.float32)
    laplacian = sparse.diags_array(degrees) - free_rows[:, is_free]
    preconditioner = sparse.diags_array(1 / degrees)
    values[is_free], _ = cg(laplacian.tocsr(), free_rows @ values, rtol=1e-3, maxiter=300, M=preconditioner)
    return values.reshape(seeds.shape)
