"""Partition a raster into overlapping blocks, and merge their instances so that each object has one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from masklike.core.result import Instance
from masklike.io.geo.tiff_windows import Box
from masklike.io.instance_labels import clip_instance, intersect_boxes, slice_crop, trim_instance

BLOCK_OVERLAP = 1 / 16  # Of a block's side, at least.
EDGE_TOLERANCE = 1 / 8  # Of that overlap. An instance nearer to an inner edge is taken as cut by it.
MIN_SHARED_FRACTION = 0.5  # From which two blocks' instances are the same object.
_INDEX_CELL_SIDE = 256


@dataclass(frozen=True)
class Block:
    """A window of a raster. The cores of all blocks partition the raster."""

    box: Box
    core: Box

    def measure_clearance(self, box: Box) -> float:
        """Return the distance from `box` to the nearest edge that is inside the raster, in block sides."""
        distances = [
            sign * (value - edge)
            for sign, value, edge, core_edge in zip((1, 1, -1, -1), box, self.box, self.core, strict=True)
            if edge != core_edge
        ]
        return min(distances, default=math.inf) / max(self.box[2] - self.box[0], self.box[3] - self.box[1])


def compute_blocks(size_hw: Sequence[int], side: int) -> list[Block]:
    """Return equal blocks of at most `side` pixels that cover the raster, row by row."""
    rows, columns = (_compute_spans(length, side) for length in size_hw)
    return [Block((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3])) for y, x in product(rows, columns)]


def merge_blocks(candidates: list[tuple[Block, Instance]], overlap: bool) -> tuple[Instance, ...]:
    """Merge instances in raster coordinates, best first. Empties `candidates` to release their memory.

    An object that is whole in some block comes from the block in which it is farthest from an edge. One
    that is cut in every block is assembled from its parts in the blocks' cores.
    """
    candidates.sort(key=lambda pair: pair[0].measure_clearance(pair[1].box))
    whole, parts = _BoxIndex(), _BoxIndex()
    part_blocks: list[Block] = []
    while candidates:
        block, instance = candidates.pop()
        if not intersect_boxes(instance.box, block.core):
            continue
        if (remainder := _subtract_claimed(instance, whole, overlap)) is None:
            continue
        if block.measure_clearance(instance.box) >= EDGE_TOLERANCE * BLOCK_OVERLAP:
            whole.add_instance(remainder)
        else:
            parts.add_instance(remainder)
            part_blocks.append(block)
    instances = [*whole.instances, *_assemble_parts(parts, part_blocks)]
    return tuple(sorted(instances, key=lambda instance: (-instance.score, -instance.area, instance.box)))


class _BoxIndex:
    """Finds the instances whose boxes intersect a box, in time independent of their total number."""

    def __init__(self) -> None:
        self.instances: list[Instance] = []
        self._cells: dict[tuple[int, int], list[int]] = defaultdict(list)

    def add_instance(self, instance: Instance) -> None:
        for cell in _iterate_cells(instance.box):
            self._cells[cell].append(len(self.instances))
        self.instances.append(instance)

    def find_intersections(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the index of each such instance and the intersection of the boxes."""
        for index in {index for cell in _iterate_cells(box) for index in self._cells.get(cell, ())}:
            if shared := intersect_boxes(box, self.instances[index].box):
                yield index, shared


def _iterate_cells(box: Box) -> Iterator[tuple[int, int]]:
    left, top, right, bottom = (value // _INDEX_CELL_SIDE for value in box)
    return product(range(left, right + 1), range(top, bottom + 1))


def _compute_spans(length: int, side: int) -> list[tuple[int, int, int, int]]:
    """Return each block's start and stop along one axis, and those of its core."""
    overlap = math.ceil(side * BLOCK_OVERLAP)
    count = max(1, math.ceil((length - overlap) / (side - overlap)))
    side = math.ceil((length + (count - 1) * overlap) / count)
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((first + side + second) // 2 for first, second in pairwise(starts)), length]
    return [(start, start + side, *core) for start, core in zip(starts, pairwise(borders), strict=True)]


def _subtract_claimed(instance: Instance, accepted: _BoxIndex, overlap: bool) -> Instance | None:
    """Remove the pixels of accepted instances. Return None if the instance repeats them."""
    crop: NDArray[np.bool_] | None = None
    for index, shared in accepted.find_intersections(instance.box):
        other = accepted.instances[index]
        if not overlap or other.class_name == instance.class_name:
            crop = instance.crop.copy() if crop is None else crop
            slice_crop(replace(instance, crop=crop), shared)[slice_crop(other, shared)] = False
    if crop is None:
        return instance
    is_new = np.count_nonzero(crop) > (1 - MIN_SHARED_FRACTION) * instance.area
    return trim_instance(replace(instance, crop=crop)) if is_new else None


def _assemble_parts(parts: _BoxIndex, blocks: Sequence[Block]) -> Iterator[Instance]:
    """Join the parts that agree where their blocks overlap. Empties `parts.instances`."""
    from scipy.cluster.hierarchy import DisjointSet  # Its import would delay every command by 0.2 s.

    groups = DisjointSet(range(len(blocks)))
    for index, part in enumerate(parts.instances):
        for other_index, shared in parts.find_intersections(part.box):
            other = parts.instances[other_index]
            if (
                other_index < index
                and blocks[index] != blocks[other_index]
                and other.class_name == part.class_name
            ):
                min_area = min(
                    np.count_nonzero(slice_crop(part, blocks[other_index].box)),
                    np.count_nonzero(slice_crop(other, blocks[index].box)),
                )
                shared_area = np.count_nonzero(slice_crop(part, shared) & slice_crop(other, shared))
                if shared_area > MIN_SHARED_FRACTION * min_area:
                    groups.merge(index, other_index)
    remaining = dict(enumerate(parts.instances))
    parts.instances.clear()
    for group in groups.subsets():
        clipped = (clip_instance(remaining.pop(index), blocks[index].core) for index in group)
        if members := [part for part in clipped if part]:
            yield _join_parts(members)


def _join_parts(parts: list[Instance]) -> Instance:
    """Return the union with the highest score. Empties `parts`."""
    boxes = np.array([part.box for part in parts])
    left, top, right, bottom = np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)].tolist()
    crop = np.zeros((bottom - top, right - left), bool)
    joined = replace(max(parts, key=lambda part: part.score), box=(left, top, right, bottom), crop=crop)
    while parts:
        part = parts.pop()
        slice_crop(joined, part.box)[part.crop] = True
    return joined
