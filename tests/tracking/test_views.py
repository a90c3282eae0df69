"""The geometry of crops."""

import numpy as np
import pytest

from masklike.inference.tracking.patches import Patch, get_window
from masklike.inference.tracking.refinement import refine_outline
from masklike.inference.tracking.views import (
    assign_views,
    compute_overview,
    compute_region,
    get_region_cells,
    select_overview_tile,
)

GRID_SIDE = 20


def draw_boxes(generator, count, size_hw):
    frame_wh = np.array(size_hw[::-1])
    starts = generator.integers(0, frame_wh, (count, 2))
    stops = np.minimum(starts + generator.integers(1, 60, (count, 2)), frame_wh)
    return list(map(tuple, np.hstack([starts, stops]).tolist()))


@pytest.mark.parametrize("size_hw", [(1, 1), (3, 500), (240, 432), (2160, 3840)])
@pytest.mark.parametrize("count", [1, 3, 100])
def test_every_object_lies_in_its_window_and_coordinates_round_trip(size_hw, count):
    boxes, cells = (
        draw_boxes(np.random.default_rng(count), count, size_hw),
        get_region_cells(count, GRID_SIDE),
    )
    regions = [compute_region(box, cells, size_hw) for box in boxes]
    views = assign_views(regions, cells, GRID_SIDE)
    assert sorted(index for _, indices in views for index in indices) == list(range(count))
    ramp = Patch((0, 0, *size_hw[::-1]), np.add.outer(*(np.arange(n, dtype=np.float32) for n in size_hw)))
    for view, indices in views[:10]:
        window, box = view.get_window(regions[indices[0]]), boxes[indices[0]]
        patch = view.resize_to_frame(view.resize_to_window(ramp, window), window)
        assert (np.subtract(box, patch.box) * (1, 1, -1, -1) >= 0).all()
        assert np.median(np.abs(patch.values - ramp.values[patch.window])) < 0.1


def test_a_hundred_cells_share_a_few_views():
    boxes = [(x, y, x + 25, y + 25) for x in range(10, 500, 50) for y in range(10, 500, 50)]
    cells = get_region_cells(len(boxes), GRID_SIDE)
    assert (
        len(assign_views([compute_region(box, cells, (512, 512)) for box in boxes], cells, GRID_SIDE)) <= 16
    )


@pytest.mark.parametrize("size_hw", [(100, 100), (360, 640), (1080, 1920)])
def test_a_wide_search_covers_the_frame(size_hw):
    overview, is_covered = compute_overview((10, 10, 50, 50), size_hw), np.zeros(size_hw, bool)
    for number in range(15):
        is_covered[get_window(select_overview_tile(overview, size_hw, number))] = True
    assert is_covered.all()


def test_an_outline_moves_onto_a_color_edge():
    columns = np.tile(np.arange(40, dtype=np.float32), (20, 1))
    pixels = np.repeat(np.where(columns < 20, 200, 50)[..., None], 3, axis=2).astype(np.uint8)
    refined = refine_outline(Patch((0, 0, 40, 20), 0.4 * (18.5 - columns)), pixels, 4)
    assert np.array_equal(refined.values > 0, columns < 20)
