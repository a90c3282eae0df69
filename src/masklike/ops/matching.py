"""Assignment, clustering and optimal transport between sets of patches."""

import numpy as np
import ot
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import ClusterError, kmeans2
from scipy.optimize import linear_sum_assignment
from torch import Tensor

MAX_UNFILTERED_MATCHES = 40


def find_mutual_matches(similarity: Tensor, is_foreground: Tensor) -> Tensor:
    """Match foreground patches to query patches by linear assignment, and keep matches that hold in reverse.

    Args:
        similarity: (R, T) cosines of reference patches to query patches.
        is_foreground: (R,) bool, with at least one True.

    Returns:
        (n,) indices of query patches, n > 0. Of more than 40, the better half.
    """
    cosines, foreground_rows = similarity.numpy(), is_foreground.numpy()
    rows, targets = linear_sum_assignment(cosines[foreground_rows], maximize=True)
    scores = cosines[foreground_rows][rows, targets]
    is_mutual = foreground_rows[linear_sum_assignment(cosines[:, targets].T, maximize=True)[1]]
    if is_mutual.any():
        targets, scores = targets[is_mutual], scores[is_mutual]
    if len(targets) > MAX_UNFILTERED_MATCHES:
        targets = targets[np.argsort(-scores, kind="stable")[: len(targets) // 2]]
    return torch.from_numpy(targets)


def compute_cluster_centers(
    points: NDArray[np.int64], count: int, generator: np.random.Generator
) -> NDArray[np.int64]:
    """Return the (count, 2) k-means centers of (n, 2) distinct points, truncated to integers."""
    while True:
        try:
            centers, _ = kmeans2(
                points.astype(float), count, 100, minit="++", missing="raise", seed=generator
            )
        except ClusterError:  # A cluster ended empty: start again from other seeds.
            continue
        return centers.astype(np.int64)


def compute_transport_similarity(similarity: Tensor, regions: Tensor, bonus: Tensor, top_k: int) -> Tensor:
    """Return one minus the earth mover's distance from the foreground patches to each region's patches.

    The dual potentials of one solved region give a lower bound on every other region's cost, so only the
    regions that can reach the top k are solved.

    Args:
        similarity: (F, T) cosines of the object's patches to the query's.
        regions: (M, T) bool, none of them empty.
        bonus: (M,) added to each similarity before the regions are ranked.
        top_k: How many of the best must be exact.

    Returns:
        (M,) from 0 to 1. Outside the top k they are upper bounds, which still rank below it.
    """
    cost, members = ((1 - similarity) / 2).double().numpy(), regions.numpy()
    marginals, bonuses = members / members.sum(axis=1, keepdims=True), bonus.numpy()
    costs, solved = np.zeros(len(members)), np.zeros(len(members), dtype=bool)
    while not solved[best := np.argsort(costs - bonuses, kind="stable")[:top_k]].all():
        region = members[best[solved[best].argmin()]]
        plan = ot.emd([], [], np.ascontiguousarray(cost[:, region]), numItermax=10**7, log=True)[1]
        if top_k < len(members):
            bounds = plan["u"].mean() + marginals @ (cost - plan["u"][:, None]).min(axis=0)
            np.maximum(costs, bounds, out=costs, where=~solved)
        same = (members == region).all(axis=1)
        costs[same], solved[same] = plan["cost"], True
    return 1 - similarity.new_tensor(costs)
