"""Matcher (Liu et al., 2024): match patches both ways, prompt SAM with subsets, and rank by transport."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from masklike.methods.base import Method, Prediction, Reference, ScoreMaps, State, get_max_similarity
from masklike.methods.baselines.proposals import Proposals, decode_proposals, suppress_overlaps
from masklike.methods.encoded_image import EncodedImage, SamPredictor
from masklike.models.protocols import Prompts
from masklike.ops.features import l2_normalize
from masklike.ops.maps import (
    resize_nearest,
    union_logits,
    unravel_xy,
)
from masklike.ops.matching import compute_cluster_centers, compute_transport_similarity, find_mutual_matches

CLUSTER_COUNT = 8
_GRID_PROPOSALS: WeakKeyDictionary[EncodedImage, Proposals] = WeakKeyDictionary()  # Shared by the classes.


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One column of the authors' settings, which differ between benchmarks."""

    sizes: tuple[int, int]  # The minimum and maximum number of points in a prompt.
    draw_count: int  # Prompts of each size; 0 uses every subset of eight cluster centers.
    box: bool = False
    is_multi_instance: bool = False  # Triple output, grid proposals, filters, suppression and merge rule A.
    weights: tuple[float, float, float]  # Of transport, of purity, and coverage's exponent.
    min_purity: float = 0.0
    min_coverage: float = 0.0
    top_k: tuple[int, int]  # Masks merged, with one reference and with several.


PROFILES = {
    "coco": Profile(
        sizes=(1, 6), draw_count=64, is_multi_instance=True, weights=(1, 0, 0), min_purity=0.02, top_k=(9, 5)
    ),
    "fss": Profile(sizes=(4, 6), draw_count=0, weights=(0.8, 0.2, 1), top_k=(10, 5)),
    "parts": Profile(
        sizes=(3, 6), draw_count=128, box=True, weights=(0.5, 0.5, 0), min_coverage=0.3, top_k=(5, 5)
    ),
}


@dataclass(frozen=True, eq=False)
class MatcherScores(ScoreMaps):
    """Both maps are each patch's highest cosine to a foreground patch of the references."""

    cosines: Tensor  # (k N, N) between all reference patches and the query's.


@dataclass(frozen=True, kw_only=True)
class Matcher(Method[MatcherScores]):
    """`profile` picks the settings published for COCO and LVIS, for FSS-1000, or for parts."""

    profile: Literal["coco", "fss", "parts"] = "parts"

    def fit(self, references: Sequence[Reference]) -> State:
        grids = torch.stack([reference.image.features.raw for reference in references])  # (k, h, w, C)
        channel_mask = self.draw_channel_mask(references, grids.shape[-1])
        frame_side = (references[0].image.encoder.side,) * 2
        masks = torch.stack([resize_nearest(reference.mask, frame_side) for reference in references]).float()
        is_foreground = F.adaptive_max_pool2d(masks, grids.shape[1:3]).flatten() > 0
        return {
            "kept": channel_mask,
            "features": l2_normalize(self.drop_channels(grids, channel_mask)).flatten(0, 2),
            "inside": is_foreground,
        }

    def score_image(self, image: EncodedImage, state: State) -> MatcherScores:
        grid = l2_normalize(self.drop_channels(image.features.raw, state["kept"]))  # (h, h, C)
        cosines = state["features"] @ grid.flatten(0, 1).T  # (k N, N)
        # A mask that vanished when it was resized has no foreground rows.
        foreground_rows = cosines[state["inside"]] if state["inside"].any() else 0 * cosines[:1]
        best_match = foreground_rows.amax(dim=0).view(grid.shape[:2])
        return MatcherScores(get_max_similarity(best_match), best_match, best_match, cosines)

    def predict_masks(self, image: EncodedImage, scores: MatcherScores, state: State) -> Prediction:
        profile, frame_side, is_foreground = PROFILES[self.profile], image.encoder.side, state["inside"]
        if not is_foreground.any():
            return Prediction.create_empty()
        side, similarity = len(scores.similarity), scores.cosines
        matches = find_mutual_matches(similarity, is_foreground)
        points = ((unravel_xy(matches, side) + 0.5) * frame_side / side).long()  # (n, 2)

        # As published, SAM's input is the encoder's downscaled image.
        sam = image.with_pixels(image.resize_pixels((frame_side, frame_side)).numpy()).sam
        box = torch.cat([points.amin(dim=0), points.amax(dim=0)])[None] / frame_side if profile.box else None
        thresholds = (0.85, 0.90) if profile.is_multi_instance else None
        batches = [
            Prompts(points=sets, boxes=None if box is None else box.expand(len(sets), 4))
            for sets in (
                torch.from_numpy(s) / frame_side for s in sample_prompt_sets(points.numpy(), profile)
            )
        ]
        proposals = decode_proposals(
            sam,
            batches,
            frame_side,
            outputs="triple" if profile.is_multi_instance else "single",
            thresholds=thresholds,
        )
        if profile.is_multi_instance:
            if image not in _GRID_PROPOSALS:
                _GRID_PROPOSALS[image] = decode_grid_proposals(sam, frame_side)
            proposals = suppress_overlaps(Proposals.concatenate([proposals, _GRID_PROPOSALS[image]]), 0.65)

        logits = proposals.logits
        if len(logits):
            top_k = profile.top_k[len(is_foreground) > side**2]
            passed, proposal_scores = score_proposals(
                proposals, points, similarity[is_foreground], frame_side, profile, top_k
            )
            logits = logits[
                passed[(merge_near_best if profile.is_multi_instance else merge_top)(proposal_scores, top_k)]
            ]
        stages = {"best match": scores.similarity, "points": points / frame_side}
        return Prediction(union_logits(logits, image.map_hw), scores.presence, stages)


@dataclass(frozen=True, kw_only=True)
class MatcherNubbleDrop(Matcher):
    """Matcher with NubbleDrop. The paper does not state the fraction of dropped channels."""

    drop: float = 0.1


def sample_prompt_sets(points: NDArray[np.int64], profile: Profile) -> list[NDArray[np.int64]]:
    """Sample subsets of (n, 2) matched points: one (B, j, 2) batch for each prompt size j."""
    generator = np.random.default_rng(0)  # Local, so that a result does not depend on earlier calls.
    pool = (
        points
        if profile.draw_count
        else compute_cluster_centers(points, min(CLUSTER_COUNT, len(points)), generator)
    )
    min_size, max_size = (min(size, len(pool)) for size in profile.sizes)
    if len(pool) <= CLUSTER_COUNT:
        return [np.array(list(itertools.combinations(pool, size))) for size in range(min_size, max_size + 1)]
    orders = [
        generator.random((profile.draw_count, len(pool))).argsort(axis=1)
        for _ in range(min_size, max_size + 1)
    ]
    # A set drawn twice would only repeat a proposal, which suppression then removes.
    subsets = [np.sort(order[:, :size], axis=1) for size, order in enumerate(orders, min_size)]
    return [pool[np.unique(subset, axis=0) if profile.is_multi_instance else subset] for subset in subsets]


def decode_grid_proposals(sam: SamPredictor, frame_side: int) -> Proposals:
    """Decode stable masks from one point in each cell of SAM's embedding: 64 x 64 for the original SAM."""
    centers = (torch.arange(len(sam.embedding.grid)) + 0.5) / len(sam.embedding.grid)
    points = torch.cartesian_prod(centers, centers).flip(1)
    return decode_proposals(sam, [Prompts(points=points[:, None])], frame_side, thresholds=(0.88, 0.95))


def score_proposals(
    proposals: Proposals, points: Tensor, similarity: Tensor, frame_side: int, profile: Profile, top_k: int
) -> tuple[Tensor, Tensor]:
    """Score the proposals that reach the profile's minimum purity and coverage.

    Args:
        proposals: At least one.
        points: (n, 2) matched pixels in the frame.
        similarity: (F, N) cosines of the references' object patches to the query's patches.
        top_k: How many will be merged. Rule B reads no other scores, so those need not be exact.

    Returns:
        Their indices (M,) and scores (M,).
    """
    covered_cells, point_counts = proposals.compute_footprints(
        frame_side, round(similarity.shape[1] ** 0.5), points
    )  # (P, N), (P,)
    covered_cells[~covered_cells.any(dim=1)] = True
    purity, coverage = point_counts / covered_cells.sum(dim=1) + 1e-6, point_counts / len(points) + 1e-6
    passes = purity >= purity.max().clamp(max=profile.min_purity)
    passes &= coverage >= coverage.max().clamp(max=profile.min_coverage)
    alpha, beta, exponent = profile.weights
    bonus = beta / alpha * (purity * coverage**exponent)[passes]
    transport = compute_transport_similarity(
        similarity, covered_cells[passes], bonus, len(bonus) if profile.is_multi_instance else top_k
    )
    return passes.nonzero()[:, 0], alpha * (transport + bonus)


def merge_near_best(scores: Tensor, top_k: int) -> Tensor:
    """Apply merge rule A: return the indices of proposals with a high score that is close to the best."""
    distance, order = (1 - scores).sort(stable=True)
    good = (distance < 0.33) & ((distance - distance[0]) / (distance[-1] + 1e-6) < 0.1)
    good[0] = True
    return order[good][:top_k]


def merge_top(scores: Tensor, top_k: int) -> Tensor:
    """Apply merge rule B: return the indices of the best proposals that reach 0.7 of the best score."""
    top, order = scores.sort(descending=True, stable=True)
    return order[:top_k][top[:top_k] > 0.7 * top[0]]
