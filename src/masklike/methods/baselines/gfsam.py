"""GF-SAM (Zhang et al., 2024): one mask per likely point, then two gates over the graph that they form."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from masklike.methods.base import Method, Prediction, Reference, ScoreMaps, State, get_max_similarity
from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Prompts
from masklike.ops.features import l2_normalize
from masklike.ops.maps import (
    normalize_min_max,
    resize_bilinear,
    resize_nearest,
    union_logits,
)

FRAME_SIDE = 1024  # The square that the published program works in.
MAX_POINTS = 128


@dataclass(frozen=True, eq=False)
class GfSamScores(ScoreMaps):
    """`similarity` is the mean cosine to the foreground. `foreground_score` is the mean times the max."""

    background_similarity: Tensor  # (h, w)
    features: Tensor  # (N, C)
    prompt_cells: Tensor  # (K,)


@dataclass(frozen=True, kw_only=True)
class GfSam(Method[GfSamScores]):
    """The paper uses one configuration for all data sets, so there are no options."""

    def fit(self, references: Sequence[Reference]) -> State:
        grids = [extract_raw_features(reference.image) for reference in references]
        channel_mask = self.draw_channel_mask(references, grids[0].shape[-1])
        masks = torch.stack(
            [resize_nearest(reference.mask, (FRAME_SIDE, FRAME_SIDE)) for reference in references]
        )
        return {
            "kept": channel_mask,
            "features": torch.stack(
                [self._normalize_channels(grid, channel_mask) for grid in grids]
            ),  # (k, N, C)
            "weights": resize_bilinear(masks, grids[0].shape[:2], align_corners=True).flatten(1),  # (k, N)
        }

    def score_image(self, image: EncodedImage, state: State) -> GfSamScores:
        grid = extract_raw_features(image)
        side, target, weights = len(grid), self._normalize_channels(grid, state["kept"]), state["weights"]
        cosines = state["features"] @ target.T  # (k, N, N)
        positive = compute_weighted_mean(weights[:, None], cosines).mean(dim=0)[0]  # (N,)
        negative = compute_weighted_mean(1 - weights[:, None], cosines).mean(dim=0)[0]
        max_similarity = (weights[..., None] * cosines).amax(dim=1).mean(dim=0)
        cells = select_prompt_cells(positive * max_similarity, negative, side)  # (K,)
        similarity, foreground_score, background_similarity = torch.stack(
            [positive, positive * max_similarity, negative]
        ).view(3, side, side)
        presence = get_max_similarity(max_similarity) if len(cells) else 0.0
        return GfSamScores(presence, similarity, foreground_score, background_similarity, target, cells)

    def predict_masks(self, image: EncodedImage, scores: GfSamScores, state: State) -> Prediction:
        side, target, cells = len(scores.similarity), scores.features, scores.prompt_cells
        positive, negative = scores.similarity.flatten(), scores.background_similarity.flatten()
        if len(cells) == 0:
            return Prediction.create_empty()
        points_xy = torch.stack([cells % side, cells // side], dim=1)  # (K, 2)
        points = points_xy * FRAME_SIDE // side / FRAME_SIDE  # As published: each cell's corner.
        logits = image.sam.decode(Prompts(points=points[:, None])).logits[:, 0]  # (K, m, m)

        masks = SampledMasks(logits, side)
        groups = torch.from_numpy(connected_components(masks.nearest[:, cells].numpy(), directed=False)[1])
        members = F.one_hot(groups.long()).T.bool()  # (G, K)
        passes, fallback = apply_positive_gate(
            masks.downsample_to_grid(masks.samples), members, positive, negative
        )
        unions = masks.downsample_to_grid(
            torch.stack([masks.samples[member].any(dim=0) for member in members])
        )  # (G, N)
        consistent = apply_consistency_gate(
            compute_weighted_mean(unions, target @ target[cells].T), members, points_xy
        )

        selected = passes & consistent
        if not selected.any():
            selected[(fallback * (passes ^ consistent)).argmax()] = True
        stages = {
            "similarity": scores.similarity,
            "background similarity": scores.background_similarity,
            "points": points,
        }
        return Prediction(union_logits(logits[selected], image.map_hw), scores.presence, stages)

    def _normalize_channels(self, grid: Tensor, channel_mask: Tensor) -> Tensor:
        """Map (h, w, C) to unit (N, C), after scaling each channel to length 1 over the image."""
        return l2_normalize(F.normalize(self.drop_channels(grid, channel_mask).flatten(0, 1), dim=0))


def extract_raw_features(image: EncodedImage) -> Tensor:
    """Return (h, w, C). As published, the image is resized to 1024², then again without antialiasing."""
    pixels = resize_bilinear(
        image.resize_pixels((FRAME_SIDE, FRAME_SIDE)).permute(2, 0, 1), (image.encoder.side,) * 2
    )
    return image.encoder.encode(pixels.permute(1, 2, 0).round().to(torch.uint8)).raw


def compute_weighted_mean(weights: Tensor, cosines: Tensor) -> Tensor:
    """Average (..., N, Q) cosines with (..., G, N) weights to (..., G, Q)."""
    return weights @ cosines / (weights.sum(dim=-1, keepdim=True) + 1e-7 * weights.shape[-1])


def select_prompt_cells(positive: Tensor, negative: Tensor, side: int) -> Tensor:
    """Return the top K indices of an (N,) map, column-major. K is its sum where it exceeds `negative`."""
    score = normalize_min_max(positive)
    score = score * (normalize_min_max(negative) <= score)
    mass = float(score.sum())
    cells = score.topk(min(max(int(mass), int(mass > 0)), MAX_POINTS)).indices
    return cells[(cells % side * side + cells // side).argsort()]


class SampledMasks:
    """K masks at 1024², evaluated only at the few rows and columns that downsampling to the grid reads."""

    def __init__(self, logits: Tensor, side: int) -> None:
        upsampling = resize_bilinear(torch.eye(logits.shape[-1]), (FRAME_SIDE, logits.shape[-1]))
        downsampling = resize_bilinear(torch.eye(FRAME_SIDE), (side, FRAME_SIDE))
        is_sampled = downsampling.any(dim=0)
        self._downsampling = downsampling[:, is_sampled]
        self.samples = upsampling[is_sampled] @ logits @ upsampling[is_sampled].T > 0  # (K, s, s)
        corners = resize_nearest(upsampling, (side, logits.shape[-1]))
        self.nearest = (corners @ logits @ corners.T > 0).flatten(1)  # (K, N)

    def downsample_to_grid(self, samples: Tensor) -> Tensor:
        """Convert (n, s, s) bool samples to (n, N) soft masks, by bilinear."""
        return (self._downsampling @ samples.float() @ self._downsampling.T).flatten(1)


def apply_positive_gate(
    masks: Tensor, members: Tensor, positive: Tensor, negative: Tensor
) -> tuple[Tensor, Tensor]:
    """Pass each mask whose part not yet covered in its group is mostly object-like.

    Args:
        masks: (K, N) soft masks.
        members: (G, K) bool: the groups.
        positive: (N,) similarity to the object.
        negative: (N,) similarity to the background.

    Returns:
        (K,) bool, and (K,) fallback scores: as published, the margin of the group's last mask.
    """
    margin_map = positive.square() - (positive.max() + positive.min()) / 2 * negative
    votes = torch.where(margin_map > 0, 1.0, -1.0)
    order = (masks @ margin_map / (masks.sum(dim=1) + 1e-6)).argsort(descending=True, stable=True)
    passes, fallback = torch.zeros_like(members[0]), masks.new_zeros(len(masks))
    for member in members:
        cover = torch.zeros_like(margin_map)
        for index in order[member[order]]:
            new = masks[index] * (1 - cover)
            margin = new @ votes
            passes[index] = margin > 0
            cover = cover + new * (margin > 0)
        fallback[member] = margin
    return passes, fallback


def apply_consistency_gate(similarity: Tensor, members: Tensor, points_xy: Tensor) -> Tensor:
    """Return (K,) bool: the points most similar to their own group, in groups where at least half are.

    Args:
        similarity: (G, K) each point's mean cosine to each group's masks.
        members: (G, K) bool: the groups.
        points_xy: (K, 2) the points' cells.
    """
    pairwise_distance = (points_xy[:, None] - points_xy).float().norm(dim=-1)  # (K, K)
    distance = torch.stack([pairwise_distance[member].amin(dim=0) for member in members]).clamp(
        min=1
    )  # (G, K)
    group_indices = members.byte().argmax(dim=0)
    consistent = (similarity / distance).argmax(dim=0) == group_indices
    return consistent & (2 * (members & consistent).sum(dim=1) >= members.sum(dim=1))[group_indices]
