"""REBASE (Gopal et al., 2026): remove the reference's background subspace, then prompt SAM once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from masklike.methods.base import Method, Prediction, Reference, ScoreMaps, State, get_max_similarity
from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Prompts
from masklike.ops.features import l2_normalize
from masklike.ops.maps import (
    compute_coverage,
    erode_mask,
    normalize_min_max,
    normalize_xy,
    resize_bilinear,
    standardize_values,
)
from masklike.ops.sampling import sample_farthest_points
from masklike.ops.subspace import compute_background_basis, project_out_subspace

BACKGROUND_FRACTION = 0.08
OUTSIDE_LOGIT = -2.0


@dataclass(frozen=True, kw_only=True)
class Rebase(Method[ScoreMaps]):
    """The first six options are the paper's. The others resolve its ambiguities."""

    rank: float = 0.005  # Directions removed, as a fraction of the background patches.
    points: int = 8
    spread: float = 0.5  # The weight of distance against similarity when choosing points.
    sampling: Literal["spread", "top", "argmax"] = "spread"
    prior: bool = True
    projection: Literal["both", "reference", "none"] = "both"

    background: Literal["touched", "clear"] = "touched"  # At least 8% background, or at most 8% object.
    tap: Literal["normed", "raw", "unit"] = "normed"  # After the final norm, before it, or at length 1.
    erosion_grid: Literal["patches", "pixels"] = "pixels"
    point_grid: Literal["pixels", "patches"] = "pixels"
    scaling: Literal["region", "grid"] = "region"  # Where the similarity's minimum and maximum are taken.
    output: Literal["single", "triple"] = "single"
    frame: Literal["stretched", "padded"] = "stretched"
    shots: Literal["averaged", "pooled"] = "averaged"  # A subspace and map for each reference, or for all.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_range("rank", 0, 1)
        self.check_range("points", 1, 256)
        self.check_range("spread", 0, 1)

    def fit(self, references: Sequence[Reference]) -> State:
        grids = torch.stack([self._extract_features(reference.image) for reference in references])
        _, *grid_hw, channel_count = grids.shape
        channel_mask = self.draw_channel_mask(references, channel_count)
        group_count = 1 if self.shots == "pooled" else len(references)
        features = self.drop_channels(grids, channel_mask).view(group_count, -1, channel_count)  # (G, N, C)
        coverage = torch.stack([compute_coverage(reference.mask, grid_hw) for reference in references])
        coverage = coverage.view(group_count, -1)  # (G, N)
        max_coverage = 1 - BACKGROUND_FRACTION if self.background == "touched" else BACKGROUND_FRACTION
        backgrounds = [x[rows] for x, rows in zip(features, coverage <= max_coverage, strict=True)]
        rank = self.rank * (self.projection != "none")
        bases = [compute_background_basis(background, rank).T for background in backgrounds]
        basis = pad_sequence(bases, batch_first=True).mT  # (G, C, s)
        weights = (coverage / coverage.sum(dim=1, keepdim=True))[..., None]  # (G, N, 1)
        prototype = (weights * l2_normalize(project_out_subspace(features, basis))).sum(dim=1)  # (G, C)
        plain = (weights * l2_normalize(features)).sum(dim=1).mean(dim=0)  # (C,) without the projection.
        return {"kept": channel_mask, "basis": basis, "prototype": prototype, "plain": plain}

    def score_image(self, image: EncodedImage, state: State) -> ScoreMaps:
        features = self.drop_channels(self._extract_features(image), state["kept"])  # (h, w, C)
        bases = state["basis"] * (self.projection == "both")
        maps = [
            l2_normalize(project_out_subspace(features, basis)) @ prototype
            for basis, prototype in zip(bases, state["prototype"], strict=True)
        ]
        projected = torch.stack(maps).mean(dim=0)  # (h, w)
        return ScoreMaps(get_max_similarity(projected), l2_normalize(features) @ state["plain"], projected)

    def predict_masks(self, image: EncodedImage, scores: ScoreMaps, state: State) -> Prediction:
        similarity = scores.foreground_score
        upsampled = resize_bilinear(similarity, image.map_hw)  # (H, W)

        points = self._sample_points(upsampled if self.point_grid == "pixels" else similarity)  # (K, 2)
        prior = compute_dense_prior(similarity if self.erosion_grid == "patches" else upsampled)
        sam = image.sam if self.frame == "stretched" else image.padded_sam
        mask_prompt = sam.resize_to_square(prior, sam.mask_side, OUTSIDE_LOGIT) if self.prior else None
        logits = sam.decode(Prompts(points=points[None], prior=mask_prompt), self.output).best_logits[0]

        stages = {
            "similarity before the projection": scores.similarity,
            "similarity after the projection": similarity,
            "points": points,
            "prior": prior,
        }
        return Prediction(sam.resize_to_image(logits, image.map_hw), scores.presence, stages)

    def _extract_features(self, image: EncodedImage) -> Tensor:
        features = image.features.raw if self.tap == "raw" else image.features.normed
        return l2_normalize(features) if self.tap == "unit" else features

    def _sample_points(self, similarity: Tensor) -> Tensor:
        region = find_candidate_region(similarity)
        points_xy = region.nonzero().flip(1) + 0.5 * (self.point_grid == "patches")
        count = 1 if self.sampling == "argmax" else self.points
        spread = self.spread if self.sampling == "spread" else 0.0
        is_global = self.scaling == "grid"
        scores = normalize_min_max(similarity)[region] if is_global else normalize_min_max(similarity[region])
        selected = sample_farthest_points(points_xy, scores, count, spread)
        return normalize_xy(selected, similarity.shape)


def find_candidate_region(similarity: Tensor) -> Tensor:
    """Threshold (h, w) half a standard deviation above the mean positive value. Never empty."""
    positive = similarity[similarity > 0]
    threshold = positive.mean() + positive.std() / 2 if len(positive) > 1 else similarity.max()
    return similarity >= torch.minimum(threshold, similarity.max())


def compute_dense_prior(similarity: Tensor) -> Tensor:
    """Return (h, w) logits: the standardized similarity inside its eroded positive region, and -2 outside."""
    z = standardize_values(similarity)
    return torch.where(erode_mask(z > 0), z, OUTSIDE_LOGIT)
