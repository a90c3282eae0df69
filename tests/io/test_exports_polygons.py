import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy import ndimage

from masklike.core.result import Instance
from masklike.io.exports.polygons import join_rings, trace_edge_polygons, trace_pixel_rings


def generate_masks():
    """Yield masks with holes, nested components, thin walls and diagonal contacts."""
    random = np.random.default_rng(0)
    for _ in range(200):
        noise = ndimage.uniform_filter(random.random(random.integers(1, 40, size=2)), random.integers(1, 5))
        yield noise >= np.quantile(noise, random.choice([0.05, 0.2, 0.5, 0.9]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_edge_polygons_are_exact_under_pycocotools():
    for mask in generate_masks():
        polygons = [
            part.ravel().tolist() for part in trace_edge_polygons(Instance.from_mask(mask, "thing", 1))
        ]
        assert min(map(len, polygons)) >= 8
        rle = coco_mask.merge(coco_mask.frPyObjects(polygons, *mask.shape))
        assert np.array_equal(coco_mask.decode(rle), mask)


def rasterize_joined_rings(mask):
    path = join_rings(trace_pixel_rings(Instance.from_mask(mask, "thing", 1)))
    return cv2.fillPoly(np.zeros(mask.shape, np.uint8), [path.astype(np.int32)], 1) > 0


def test_one_path_keeps_every_hole_of_a_connected_object():
    for mask in generate_masks():
        labels, _ = ndimage.label(mask, np.ones((3, 3)))
        largest = labels == np.bincount(labels[mask]).argmax()
        assert np.array_equal(rasterize_joined_rings(largest), largest)


def test_one_path_covers_every_separate_part():
    for mask in generate_masks():
        assert rasterize_joined_rings(mask)[mask].all()


def test_straight_sides_need_no_points_between_corners():
    instance = Instance.from_mask(np.pad(np.ones((30, 20), bool), 2), "thing", 1)
    assert sorted(join_rings(trace_pixel_rings(instance)).tolist()) == [[2, 2], [2, 31], [21, 2], [21, 31]]
    assert sorted(trace_edge_polygons(instance)[0].tolist()) == [[2, 2], [2, 32], [22, 2], [22, 32]]
