"""INSID3 (2026): remove positional bias, cluster the target, and keep the clusters that match. No SAM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from masklike.methods.base import Method, Prediction, Reference, ScoreMaps, State, get_max_similarity
from masklike.methods.encoded_image import EncodedImage
from masklike.models.protocols import Encoder
from masklike.ops.crf import refine_boundary
from masklike.ops.features import l2_normalize
from masklike.ops.maps import (
    resize_bilinear,
    resize_nearest,
)
from masklike.ops.subspace import compute_background_basis, compute_principal_directions, project_out_subspace

PUBLISHED_RANK, PUBLISHED_CHANNELS, PUBLISHED_PATCHES = 500, 1024, 4096
BACKGROUND_RANK = 0.005
CLUSTER_DISTANCE = 0.4
MERGE_SCORE = 0.2
_POSITIONAL_DIRECTIONS: WeakKeyDictionary[Encoder, Tensor] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Insid3Scores(ScoreMaps):
    """Both maps are the cosine of the debiased features to the prototype."""

    features: Tensor  # (N, C) unit.
    debiased_features: Tensor  # (N, C) unit.


@dataclass(frozen=True, kw_only=True)
class Insid3(Method[Insid3Scores]):
    """`debias` can put REBASE's background projection in place of the positional one, or after it."""

    debias: Literal["positional", "background", "stacked", "none"] = "positional"
    crf: bool = False  # The boundary refinement behind the published scores.

    def fit(self, references: Sequence[Reference]) -> State:
        encoder = references[0].image.encoder
        grids = torch.stack([reference.image.features.normed for reference in references])  # (k, h, w, C)
        channel_mask = self.draw_channel_mask(references, grids.shape[-1])
        plain = l2_normalize(self.drop_channels(grids, channel_mask)).flatten(1, 2)  # (k, N, C)
        is_foreground = torch.stack(
            [
                find_foreground_cells(reference.mask, encoder.side, grids.shape[1:3])
                for reference in references
            ]
        )  # (k, N)
        basis = (
            compute_positional_basis(encoder)
            if self.debias in ("positional", "stacked")
            else plain[0].T[:, :0]
        )
        if self.debias in ("background", "stacked"):
            background = l2_normalize(project_out_subspace(plain, basis))[~is_foreground]
            basis = torch.cat([basis, compute_background_basis(background, BACKGROUND_RANK)], dim=1)
        debiased = l2_normalize(project_out_subspace(plain, basis))
        means = torch.stack(
            [patches[cells].mean(dim=0) for patches, cells in zip(debiased, is_foreground, strict=True)]
        )
        return {
            "kept": channel_mask,
            "basis": basis,
            "features": debiased,
            "inside": is_foreground,
            "prototype": l2_normalize(means.mean(0)),
        }

    def score_image(self, image: EncodedImage, state: State) -> Insid3Scores:
        grid = l2_normalize(self.drop_channels(image.features.normed, state["kept"]))  # (h, w, C)
        plain = grid.flatten(0, 1)
        debiased = l2_normalize(project_out_subspace(plain, state["basis"]))  # (N, C)
        similarity = (debiased @ state["prototype"]).view(grid.shape[:2])
        return Insid3Scores(get_max_similarity(similarity), similarity, similarity, plain, debiased)

    def predict_masks(self, image: EncodedImage, scores: Insid3Scores, state: State) -> Prediction:
        similarity, grid_hw = scores.similarity.flatten(), scores.similarity.shape
        plain, debiased = scores.features, scores.debiased_features
        forward = similarity > (0 if similarity.max() > 0 else similarity.quantile(0.9))
        votes = state["inside"].gather(1, (debiased @ state["features"].mT).argmax(dim=2)).sum(dim=0)
        candidates = forward & (votes >= math.ceil(len(state["inside"]) / 2))
        members = cluster_patches(plain)  # (G, N)
        patch_scores = (
            score_clusters(members, candidates, plain, debiased, state["prototype"]) @ members
        )  # (N,)

        frame_hw = (image.encoder.side,) * 2
        mask = resize_bilinear((patch_scores > MERGE_SCORE).view(grid_hw), frame_hw) > 0.5
        if self.crf:
            mask = refine_boundary(mask, image.resize_pixels(frame_hw))
        maps = {"similarity": similarity, "candidates": candidates.float(), "cluster scores": patch_scores}
        stages = {title: values.view(grid_hw) for title, values in maps.items()}
        return Prediction(resize_bilinear(mask, image.map_hw) - 0.5, scores.presence, stages)


def compute_positional_basis(encoder: Encoder) -> Tensor:
    """Return the (C, s) principal directions of the features of a black image.

    The published rank of 500 is a fraction of DINOv3-L's channels and of its patches. Another encoder or
    size gets the smaller of the same two fractions.
    """
    if encoder not in _POSITIONAL_DIRECTIONS:
        black = torch.zeros(encoder.side, encoder.side, 3, dtype=torch.uint8)
        features = l2_normalize(encoder.encode(black).normed.flatten(0, 1))
        patches, channels = features.shape
        rank = round(PUBLISHED_RANK * min(channels / PUBLISHED_CHANNELS, patches / PUBLISHED_PATCHES))
        _POSITIONAL_DIRECTIONS[encoder] = compute_principal_directions(features - features.mean(dim=0), rank)
    return _POSITIONAL_DIRECTIONS[encoder]


def find_foreground_cells(mask: Tensor, frame_side: int, grid_hw: Sequence[int]) -> Tensor:
    """Downsample (H, W) to (N,) bool. Try bilinear, nearest and the centroid until one is not empty."""
    framed = resize_nearest(mask, (frame_side, frame_side))
    cells = resize_bilinear(framed, grid_hw) > 0.5
    if not cells.any():
        cells = resize_nearest(framed, grid_hw)
    if not cells.any():
        centroid = mask.nonzero().float().mean(dim=0) / torch.tensor(mask.shape)
        cells[tuple((centroid * torch.tensor(grid_hw)).long())] = True
    return cells.flatten()


def cluster_patches(features: Tensor) -> Tensor:
    """Cluster (N, C) unit features by average linkage on cosine distance into (G, N) one-hot rows."""
    distance = (1 - (features @ features.T).clamp(-1, 1)).numpy()
    labels = fcluster(linkage(squareform(distance, checks=False), "average"), CLUSTER_DISTANCE, "distance")
    return F.one_hot(torch.from_numpy(labels).long() - 1).T.to(features)


def score_clusters(
    members: Tensor, candidates: Tensor, plain: Tensor, debiased: Tensor, prototype: Tensor
) -> Tensor:
    """Return (G,): prototype similarity, times similarity to the seed cluster, times the candidate fraction.

    Args:
        members: (G, N) 0 or 1.
        candidates: (N,) bool. With none, every score is 0.
        plain: (N, C) unit features.
        debiased: (N, C) unit features after the projection.
        prototype: (C,) unit.
    """
    average = members / members.sum(dim=1, keepdim=True)
    fraction, means, plain_means = (
        average @ candidates.float(),
        average @ debiased,
        l2_normalize(average @ plain),
    )
    seed = torch.where(fraction > 0, l2_normalize(means) @ prototype, -torch.inf).argmax()
    fraction[seed] = candidates.any()
    return (means @ prototype) * (plain_means @ plain_means[seed]) * fraction
