"""Matcher's mask proposals: batched decoding, stability filtering and non-maximum suppression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from masklike.methods.encoded_image import SamPredictor
from masklike.models.protocols import MaskOutputs, Prompts
from masklike.ops.maps import (
    compute_bounding_boxes,
    resize_bilinear,
)

PUBLISHED_SIDE = 1024
PROMPT_CHUNK_SIZE = 64
MASK_CHUNK_SIZE = 8


@dataclass(frozen=True, eq=False)
class Proposals:
    """P masks, kept at SAM's own resolution."""

    logits: Tensor  # (P, m, m)
    predicted_iou: Tensor  # (P,) predicted IoU.
    boxes: Tensor  # (P, 4); measured only when the proposals were filtered.

    def __getitem__(self, index: Tensor) -> Proposals:
        return Proposals(self.logits[index], self.predicted_iou[index], self.boxes[index])

    @staticmethod
    def concatenate(parts: Sequence[Proposals]) -> Proposals:
        return Proposals(
            *map(torch.cat, zip(*((p.logits, p.predicted_iou, p.boxes) for p in parts), strict=True))
        )

    def compute_footprints(self, frame_side: int, grid: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the grid cells that each mask touches (P, N), and how many points it contains (P,)."""
        covered_cells, point_counts, cell = [], [], frame_side // grid
        for logits in self.logits.split(MASK_CHUNK_SIZE):
            upsampled = resize_bilinear(logits, (frame_side, frame_side))
            rows = upsampled.unflatten(1, (grid, cell)).amax(dim=2)
            covered_cells.append(rows.unflatten(2, (grid, cell)).amax(dim=3).flatten(1) > 0)
            point_counts.append((upsampled[:, points[:, 1], points[:, 0]] > 0).sum(dim=1))
        return torch.cat(covered_cells), torch.cat(point_counts)


def decode_proposals(
    sam: SamPredictor,
    batches: Sequence[Prompts],
    frame_side: int,
    *,
    outputs: MaskOutputs = "single",
    thresholds: tuple[float, float] | None = None,
) -> Proposals:
    """Decode the prompts. Keep only masks that reach the predicted IoU and stability in `thresholds`."""
    parts = []
    # The published thresholds are for 1024² inputs. At lower resolution the unstable band is wider.
    min_stability = 1 - (1 - thresholds[1]) * max(1, PUBLISHED_SIDE / sam.input_side) if thresholds else 0.0
    for prompts in chain.from_iterable(map(_split_prompts, batches)):
        masks = sam.decode(prompts, outputs)
        predicted_iou = masks.predicted_iou.flatten()
        part = Proposals(
            masks.logits.flatten(0, 1), predicted_iou, predicted_iou.new_zeros(len(predicted_iou), 4)
        )
        parts.append(
            part
            if thresholds is None
            else _filter_by_stability(part[predicted_iou > thresholds[0]], frame_side, min_stability)
        )
    return Proposals.concatenate(parts)


def _split_prompts(prompts: Prompts) -> Iterator[Prompts]:
    for start in range(0, len(prompts.points), PROMPT_CHUNK_SIZE):
        span = slice(start, start + PROMPT_CHUNK_SIZE)
        yield replace(
            prompts, points=prompts.points[span], boxes=None if prompts.boxes is None else prompts.boxes[span]
        )


def _filter_by_stability(proposals: Proposals, frame_side: int, min_stability: float) -> Proposals:
    """Keep masks whose area hardly changes between logits of -1 and 1, and measure their boxes."""
    if len(proposals.logits) == 0:
        return proposals
    side = min(frame_side, proposals.logits.shape[-1])  # SAM's resolution suffices for area ratios and boxes.
    logits = resize_bilinear(proposals.logits, (side, side))
    inner, outer = ((logits > threshold).flatten(1).sum(dim=1, dtype=torch.int32) for threshold in (1, -1))
    boxes = compute_bounding_boxes(logits > 0) + logits.new_tensor([0, 0, 1, 1])
    return replace(proposals, boxes=boxes)[inner / outer >= min_stability]


def suppress_overlaps(proposals: Proposals, overlap: float) -> Proposals:
    """Apply greedy non-maximum suppression by predicted IoU, with `overlap` as the box IoU threshold."""
    boxes = proposals.boxes
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
    remaining, kept = proposals.predicted_iou.argsort(descending=True, stable=True), []
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        sides = torch.minimum(boxes[remaining, 2:], boxes[best, 2:]) - torch.maximum(
            boxes[remaining, :2], boxes[best, :2]
        )
        intersection = sides.clamp(min=0).prod(dim=1)
        remaining = remaining[intersection <= overlap * (areas[remaining] + areas[best] - intersection)]
    return proposals[torch.tensor(kept, dtype=torch.long)]
