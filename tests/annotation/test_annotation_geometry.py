import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from masklike.annotation import geometry
from masklike.annotation.overlaps import assign_shared_pixels
from masklike.core.result import Instance

SIZE_HW = (9, 12)
nonempty_masks = arrays(bool, SIZE_HW).filter(np.any)
deterministic = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def make_instance(mask, class_name="object"):
    return Instance.from_mask(mask, class_name, 1)


def get_mask(instance):
    return instance.mask if instance else np.zeros(SIZE_HW, bool)


@deterministic
@given(nonempty_masks, nonempty_masks)
def test_union_difference_and_intersection_match_boolean_operators(first, second):
    instances = make_instance(first), make_instance(second)
    assert (geometry.union_masks(*instances).mask == first | second).all()
    assert (get_mask(geometry.subtract_mask(*instances)) == first & ~second).all()
    assert (get_mask(geometry.intersect_masks(*instances)) == first & second).all()


@deterministic
@given(st.lists(nonempty_masks, min_size=1, max_size=4), nonempty_masks)
def test_resolve_overlaps_partitions_each_class_separately(masks, other_mask):
    *disjoint, other = geometry.resolve_overlaps(
        [*map(make_instance, masks), make_instance(other_mask, "other")]
    )
    assert (
        np.sum([instance.mask for instance in disjoint if instance], axis=0) == np.any(masks, axis=0)
    ).all()
    assert (other.mask == other_mask).all()


@deterministic
@given(nonempty_masks, st.integers(0, 5), st.integers(0, 5))
def test_resampled_mask_is_aligned_with_its_region(mask, left, top):
    template, region = geometry.create_template("object", (40, 50)), (left, top, left + 36, top + 27)
    resampled = geometry.resample_to_image(mask, region, template).mask
    assert (resampled[top + 1 : top + 27 : 3, left + 1 : left + 36 : 3] == mask).all()
    assert resampled.sum() == resampled[top : top + 27, left : left + 36].sum()


@deterministic
@given(st.floats(-5, 17), st.floats(-5, 14), st.floats(0.5, 6))
def test_single_point_stroke_is_a_disk_clipped_to_the_image(x, y, radius):
    rows, columns = np.indices(SIZE_HW)
    distance = np.hypot(columns + 0.5 - x, rows + 0.5 - y)
    mask = get_mask(geometry.rasterize_stroke([(x, y)], radius, geometry.create_template("object", SIZE_HW)))
    assert mask[distance < radius - 1.3].all() and not mask[distance > radius + 1.3].any()


def test_subtracting_a_dilated_part_removes_only_adjacent_slivers():
    kept, removed, part = np.zeros((3, 80, 160), bool)
    kept[10:70, 10:70], kept[5:10, 12], removed[20:60, 70:130], part[21:59, 70:129] = True, True, True, True
    instance = make_instance(kept | removed)
    dilated = geometry.dilate_into_slivers(make_instance(part), instance)
    assert (geometry.subtract_mask(instance, dilated).mask == kept).all()


def test_despeckle_keeps_only_clicked_holes_and_islands():
    clean = np.zeros((60, 60), bool)
    clean[5:45, 5:45] = True
    noisy = clean.copy()
    noisy[20, 20], noisy[55, 55] = False, True
    assert (geometry.despeckle_mask(noisy, []) == clean).all()
    assert (geometry.despeckle_mask(noisy, [(20.5, 20.5), (55.5, 55.5)]) == noisy).all()


@deterministic
@given(nonempty_masks, st.lists(st.tuples(st.floats(0, 12), st.floats(0, 9)), min_size=2, max_size=3))
def test_splitting_partitions_the_instance(mask, points):
    instance = make_instance(mask)
    line = geometry.rasterize_stroke(points, 1.5, instance)
    seeds = np.argwhere(mask)[[0, -1], ::-1] + 0.5
    for parts in (geometry.split_along_line(instance, line), geometry.split_at_points(instance, seeds)):
        assert (np.sum([part.mask for part in parts], axis=0) == mask).all()


@deterministic
@given(nonempty_masks, nonempty_masks, st.sampled_from(["edited", "existing", "smaller"]))
def test_shared_pixels_go_to_one_instance_and_the_winner_is_unchanged(first, second, winner):
    edited, existing = map(
        get_mask, assign_shared_pixels([make_instance(first)], [make_instance(second)], winner)
    )
    assert not (edited & existing).any() and (edited <= first).all() and (existing <= second).all()
    assert {"edited": edited == first, "existing": existing == second, "smaller": np.True_}[winner].all()
