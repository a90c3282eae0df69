"""The pure stages, on maps small enough to read and on seeded random ones."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from masklike.inference.tiles import compute_tile_boxes
from masklike.methods.baselines.gfsam import (
    FRAME_SIDE,
    SampledMasks,
    apply_consistency_gate,
    apply_positive_gate,
    select_prompt_cells,
)
from masklike.methods.baselines.insid3 import cluster_patches, find_foreground_cells
from masklike.methods.baselines.matcher import PROFILES, merge_near_best, merge_top, sample_prompt_sets
from masklike.methods.baselines.persam import fit_scale_weights
from masklike.methods.baselines.proposals import Proposals, suppress_overlaps
from masklike.methods.baselines.rebase import compute_dense_prior, find_candidate_region
from masklike.methods.default.instances import add_core_markers
from masklike.methods.encoded_image import get_centered_box
from masklike.ops.channels import diagnose_channels, draw_channel_mask, shuffle_per_patch, trim_channels
from masklike.ops.crf import refine_boundary
from masklike.ops.discriminant import compute_moments, fit_discriminant
from masklike.ops.labels import measure_width
from masklike.ops.maps import (
    compute_bounding_boxes,
    compute_coverage,
    resize_bilinear,
    resize_nearest,
)
from masklike.ops.matching import compute_transport_similarity, find_mutual_matches
from masklike.ops.sampling import sample_farthest_points, select_representatives
from masklike.ops.subspace import compute_background_basis, project_out_subspace
from masklike.ops.whitening import compute_whitened_norms, compute_whitened_templates, fit_whitening

quick_settings = settings(max_examples=40, derandomize=True, deadline=None)
sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))


def make_random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@quick_settings
@given(sizes, sizes, st.integers(0, 99))
def test_coverage_keeps_the_area_and_loses_no_pixel(size, grid, seed):
    mask = make_random(*size, seed=seed) > 1.5
    coverage_map = compute_coverage(mask, grid)
    assert float(coverage_map.mean()) == pytest.approx(float(mask.float().mean()), abs=1e-5)
    assert bool(coverage_map.any()) == bool(mask.any())


@quick_settings
@given(sizes, st.integers(0, 99))
def test_a_box_is_the_extremes_of_its_mask(size, seed):
    values = make_random(*size, seed=seed)
    mask = values >= values.max() - 0.5
    rows, columns = mask.nonzero().T
    assert compute_bounding_boxes(mask).tolist() == [columns.min(), rows.min(), columns.max(), rows.max()]


@quick_settings
@given(st.tuples(st.integers(1, 900), st.integers(1, 900)), st.integers(60, 400))
def test_tiles_cover_the_image_and_show_every_small_object_whole(size, side):
    boxes = compute_tile_boxes(size, side)
    assert all(
        box == get_centered_box((box[0] + box[2]) / 2, (box[1] + box[3]) / 2, side, size) for box in boxes
    )
    for axis, length in enumerate(size[::-1]):
        spans = sorted({(box[axis], box[axis + 2]) for box in boxes})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert all(spans[i][1] - spans[i + 1][0] >= side // 6 - 1 for i in range(len(spans) - 1))


def test_width_is_a_discs_diameter():
    rows, columns = np.mgrid[-30:30, -30:30] + 0.5
    assert measure_width(np.hypot(rows, columns) < 20) == pytest.approx(40, abs=1)


def test_the_basis_is_the_leading_singular_vectors_and_is_removed():
    background = make_random(600, 16) * torch.tensor([9.0, 6, 4] + [1] * 13)
    basis = compute_background_basis(background, 0.005)
    expected = torch.linalg.svd(background, full_matrices=False).Vh[:3].T
    torch.testing.assert_close(basis @ basis.T, expected @ expected.T, atol=1e-4, rtol=0)
    assert (project_out_subspace(make_random(5, 16), basis) @ basis).abs().max() < 1e-5
    assert compute_background_basis(background[:0], 0.005).shape == (16, 0)


def test_points_trade_similarity_against_distance():
    points_xy, scores = torch.tensor([[0.0, 0], [1, 0], [2, 0], [10, 0]]), torch.tensor([1, 0.9, 0, 0.5])
    assert sample_farthest_points(points_xy, scores, 2, 0.0)[:, 0].tolist() == [0, 1]
    assert sample_farthest_points(points_xy, scores, 2, 0.5)[:, 0].tolist() == [0, 10]
    assert sorted(sample_farthest_points(points_xy, scores, 8, 0.5)[:, 0].tolist()) == [0, 1, 2, 10]


def test_the_prior_is_eroded_and_the_region_is_never_empty():
    similarity = torch.zeros(7, 7)
    similarity[2:5, 2:5] = 1
    prior = compute_dense_prior(similarity)
    assert (prior > 0).nonzero().tolist() == [[3, 3]] and (prior == -2).sum() == 48
    assert find_candidate_region(-1 - torch.arange(4.0).view(2, 2)).nonzero().tolist() == [[0, 0]]


def test_the_channel_drop_is_exact_and_seeded():
    channel_mask = draw_channel_mask(1024, 0.1, [0, 7])
    assert (channel_mask == 0).sum() == 102 and torch.equal(
        channel_mask, draw_channel_mask(1024, 0.1, [0, 7])
    )
    assert not torch.equal(channel_mask, draw_channel_mask(1024, 0.1, [1, 7]))
    assert trim_channels(torch.tensor([[1.0, -5, 2, 4]]), 2).tolist() == [[1, 0, 2, 0]]


def test_round_objects_are_split_at_their_necks_and_a_large_one_is_not():
    rows, columns = np.indices((60, 120))
    chain = np.any([np.hypot(rows - 10, columns - x) < 8 for x in (10, 24, 38)], axis=0)
    regions = chain + 2 * (np.hypot(rows - 35, columns - 90) < 20)
    markers = add_core_markers(np.zeros((60, 120), np.int32), regions, 64 * np.pi)
    assert len(np.unique(markers[chain])) == 1 + 3 and not markers[regions == 2].any()


def test_the_three_diagnostics():
    is_foreground = torch.tensor([True, True, False, False])
    healthy = make_random(2, 4096).sign().repeat_interleave(2, dim=0)
    assert diagnose_channels(healthy, is_foreground) == []
    assert len(diagnose_channels(torch.eye(64)[[0, 1, 0, 1]], is_foreground)) == 3


@pytest.mark.parametrize("channel_count", [384, 768, 1024, 2048])
def test_submergence_does_not_depend_on_the_channel_count(channel_count):
    gaussian, is_foreground = make_random(64, channel_count), torch.ones(64, dtype=torch.bool)
    assert "submergence" not in diagnose_channels(gaussian, is_foreground)
    assert "submergence" in diagnose_channels(gaussian * gaussian.abs(), is_foreground)


def test_each_patch_drops_as_many_channels_but_other_ones():
    masks = shuffle_per_patch(draw_channel_mask(100, 0.2, [0]), (3, 4)).flatten(0, 1)
    assert masks.sum(dim=1).tolist() == [80] * 12 and len(masks.unique(dim=0)) == 12


@pytest.mark.parametrize("seed", range(3))
def test_low_rank_whitening_matches_the_inverse_covariance(seed):
    factors, vectors = make_random(2, 64, 8, seed=seed), make_random(2, 20, 64, seed=seed + 9)
    covariance = factors @ factors.mT + 0.5 * torch.eye(64)
    products = 0.5 * vectors @ covariance.inverse() @ vectors.mT
    norms, basis = products.diagonal(dim1=1, dim2=2).sqrt(), fit_whitening(covariance, 0)
    assert torch.allclose(compute_whitened_norms(vectors, basis), norms, rtol=0.01)
    assert torch.allclose(
        vectors @ compute_whitened_templates(vectors, basis).mT, products / norms[:, None], atol=0.1
    )


def test_a_match_must_hold_in_both_directions():
    similarity = torch.tensor([[0.9, 0.1, 0.0], [0.1, 0.6, 0.0], [0.0, 0.95, 0.2]])
    assert find_mutual_matches(similarity, torch.tensor([True, True, False])).tolist() == [0]
    assert (
        len(find_mutual_matches(torch.eye(50) + 0.01 * make_random(50, 50), torch.ones(50, dtype=torch.bool)))
        == 25
    )


def test_transport_must_move_all_the_mass():
    regions = torch.tensor([[True, True, False], [True, False, False], [False, False, True]])
    assert compute_transport_similarity(torch.eye(2, 3), regions, torch.zeros(3), 3).tolist() == [
        1.0,
        0.75,
        0.5,
    ]


@quick_settings
@given(seed=st.integers(0, 999), top_k=st.integers(1, 6), weight=st.sampled_from([0, 0.02, 1]))
def test_transport_ranks_the_best_as_if_every_region_were_solved(seed, top_k, weight):
    generator = torch.Generator().manual_seed(seed)
    similarity, regions, bonus = (
        torch.rand(size, generator=generator) for size in ((9, 20), (15, 20), (30,))
    )
    regions = (regions >= regions.amax(dim=1, keepdim=True) / 2).repeat(2, 1)
    some, every = (compute_transport_similarity(similarity, regions, weight * bonus, n) for n in (top_k, 30))
    torch.testing.assert_close(*((each + weight * bonus).topk(top_k).values for each in (some, every)))
    assert (some >= every - 1e-6).all()


def test_matchers_prompt_sets_and_merge_rules():
    points = np.stack([np.arange(30) * 9, np.arange(30) ** 2], axis=1)
    assert sum(map(len, sample_prompt_sets(points, PROFILES["fss"]))) == 154
    assert [batch.shape for batch in sample_prompt_sets(points, PROFILES["parts"])] == [
        (128, j, 2) for j in (3, 4, 5, 6)
    ]
    assert [batch.shape for batch in sample_prompt_sets(points[:2], PROFILES["parts"])] == [(1, 2, 2)]
    assert merge_near_best(torch.tensor([0.5, 0.8, 0.77, 0.7]), 9).tolist() == [1, 2]
    assert merge_near_best(torch.tensor([0.2, 0.3]), 9).tolist() == [1]
    assert merge_top(torch.tensor([0.5, 1.0, 0.8, 0.75]), 2).tolist() == [1, 2]


def test_suppression_keeps_the_better_of_two_overlapping_boxes():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 5]])
    channel_mask = suppress_overlaps(
        Proposals(torch.zeros(3, 1, 1), torch.tensor([0.8, 0.9, 0.7]), boxes), 0.65
    )
    assert channel_mask.boxes[:, 3].tolist() == [9, 5]


def test_gf_sams_sampled_masks_equal_the_full_size_ones():
    logits = resize_bilinear(make_random(3, 9, 9), (256, 256))
    full, sampled = resize_bilinear(logits, (FRAME_SIDE, FRAME_SIDE)) > 0, SampledMasks(logits, 37)
    assert torch.equal(sampled.nearest, resize_nearest(full, (37, 37)).flatten(1))
    torch.testing.assert_close(
        sampled.downsample_to_grid(sampled.samples), resize_bilinear(full, (37, 37)).flatten(1)
    )


def test_gf_sams_points_and_gates():
    assert select_prompt_cells(torch.tensor([0.0, 1, 1, 0.5]), torch.tensor([1.0, 0, 0, 0]), 2).tolist() == [
        2,
        1,
    ]
    positive, negative = torch.tensor([0.9, 0.9, 0.1, 0.1]), torch.tensor([0.1, 0.1, 0.9, 0.9])
    masks, one_group = torch.tensor([[1.0, 1, 1, 0], [1, 1, 0, 0]]), torch.ones(1, 2, dtype=torch.bool)
    passes, fallback = apply_positive_gate(masks, one_group, positive, negative)
    assert passes.tolist() == [False, True] and fallback.tolist() == [-1, -1]
    similarity, points_xy = torch.tensor([[0.9, 0.8], [0.1, 0.3]]), torch.tensor([[0, 0], [2, 0]])
    assert apply_consistency_gate(similarity, torch.eye(2, dtype=torch.bool), points_xy).tolist() == [
        True,
        False,
    ]


def test_persam_f_fits_the_best_scale():
    truth = make_random(400) > 0
    scales = torch.stack([3 * make_random(400, seed=1), 3 * make_random(400, seed=2), 6 * truth - 3.0])
    blend = fit_scale_weights([(scales, truth, 4.0)])
    assert blend.argmax() == 2 and blend[2] > 0.65 and float(blend.sum()) == pytest.approx(1)


def test_insid3s_cells_clusters_and_boundary():
    speck = torch.zeros(90, 90, dtype=torch.bool)
    speck[50, 80] = True
    assert find_foreground_cells(speck, 56, (4, 4)).nonzero().tolist() == [[11]]
    assert sorted(cluster_patches(torch.eye(3)[[0, 0, 1, 0, 1]]).sum(dim=1).tolist()) == [2, 3]
    pixels, rough = torch.zeros(512, 512, 3, dtype=torch.uint8), torch.zeros(512, 512, dtype=torch.bool)
    pixels[:, :200], rough[:, :203] = 200, True
    assert torch.equal(refine_boundary(rough, pixels)[20:-20], pixels[20:-20, :, 0] > 0)


def test_the_discriminant_ignores_a_direction_that_varies_within_the_classes():
    noise = make_random(1, 800, 8) * torch.tensor([5.0] + [0.1] * 7)
    is_foreground = compute_moments(noise + torch.tensor([1.0, 1] + [0] * 6), torch.ones(800))
    outside = compute_moments(noise, torch.ones(800))
    weights, offsets = fit_discriminant(is_foreground, outside)
    assert weights[0, 1] > 4 * weights[0, 0] > 0
    assert [float(weights[0] @ m.mean[0] + offsets) for m in (outside, is_foreground)] == pytest.approx(
        [0, 1], abs=1e-4
    )


def test_suggestions_start_with_the_largest_cluster_and_then_cover_the_rest():
    kinds = [2, 0, 1, 0, 1, 0]
    assert [
        kinds[index] for index in select_representatives(torch.eye(3)[kinds], 3, -torch.ones(len(kinds)))
    ] == [0, 1, 2]
    is_covered = (torch.tensor(kinds) == 0).float()
    assert kinds[select_representatives(torch.eye(3)[kinds], 1, is_covered)[0]] == 1
