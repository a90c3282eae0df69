import numpy as np
import pytest
from pycocotools import mask as coco_mask

from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.io import rle


def generate_masks(count=150):
    random = np.random.default_rng(0)
    yield from (np.ones((1, 1), bool), np.ones((3, 5), bool), np.ones((200, 170), bool))
    for _ in range(count):
        mask = np.zeros(random.choice([1, 2, 7, 40, 300], size=2), bool)
        top, left = (random.integers(side) * random.integers(2) for side in mask.shape)
        patch = mask[top : top + random.integers(1, 50), left : left + random.integers(1, 50)]
        patch[:] = random.random(patch.shape) < random.choice([0.1, 0.9, 1])
        patch[0, 0] = True
        yield mask


def get_encoder_arguments(mask):
    instance = Instance.from_mask(mask, "thing", 1)
    return instance.crop, instance.box, instance.size_hw


def test_coco_code_from_a_crop_equals_pycocotools_on_the_whole_mask():
    for mask in generate_masks():
        expected = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
        rle_data = rle.encode_coco(*get_encoder_arguments(mask))
        assert rle_data == {"size": list(mask.shape), "counts": expected["counts"].decode()}
        assert rle_data == rle.encode_coco(mask)
        assert np.array_equal(rle.decode_coco(expected), mask)


def test_coco_counts_may_be_a_list():
    assert rle.decode_coco({"size": [2, 3], "counts": [1, 2, 3]}).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_every_code_round_trips():
    for mask in generate_masks():
        assert np.array_equal(rle.decode_coco(rle.encode_coco(mask)), mask)
        assert np.array_equal(rle.decode_cvat(rle.encode_cvat(mask), mask.shape), mask)
        assert np.array_equal(
            rle.decode_brush(rle.encode_brush(*get_encoder_arguments(mask)), mask.shape), mask
        )


def test_empty_masks_round_trip():
    mask = np.zeros((3, 4), bool)
    assert np.array_equal(rle.decode_coco(rle.encode_coco(mask)), mask)
    assert np.array_equal(rle.decode_brush(rle.encode_brush(mask), mask.shape), mask)
    assert rle.encode_cvat(mask) == [12]


def test_brush_with_literal_runs_and_a_soft_edge():
    header = f"{12:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    repeated = f"100{2 - 1:03b}{9:08b}"
    literal = f"001{10 - 1:04b}" + "".join(f"{byte:08b}" for byte in [9, 255, 9, 9, 9, 60, 0, 0, 0, 200])
    rle_data = np.packbits([int(bit) for bit in header + repeated + literal]).tolist()
    assert rle.decode_brush(rle_data, (1, 3)).tolist() == [[True, False, True]]


def test_brush_agrees_with_label_studio():
    brush = pytest.importorskip("label_studio_sdk.converter.brush")
    for mask in generate_masks(20):
        rgba = brush.decode_rle(rle.encode_brush(*get_encoder_arguments(mask))).reshape(*mask.shape, 4)
        assert np.array_equal(rgba[..., 3], mask * 255)
        assert np.array_equal(rle.decode_brush(brush.mask2rle(mask * np.uint8(255)), mask.shape), mask)


def test_runs_agree_with_cvat():
    masks = pytest.importorskip("cvat_sdk.masks")
    for mask in generate_masks(20):
        crop, box, _ = get_encoder_arguments(mask)
        assert rle.encode_cvat(crop) == masks.encode_mask(mask, box)[:-4]


@pytest.mark.parametrize(
    "counts",
    [
        [1, 2],
        [5, 5],
        [-1, 7],
        [1.5, 4.5],
        [[6]],
        [2**70],
        [float("nan")],
        None,
        {},
        "",
        "12",
        "é",
        "o" * 9 + "0",
    ],
)
def test_damaged_coco_counts_are_refused(counts):
    with pytest.raises(InputError, match="run-length mask"):
        rle.decode_coco({"size": [2, 3], "counts": counts})


@pytest.mark.parametrize("size", [(10**6, 10**6), (0, 4), (-2, -3), (3,), None, ("a", "b")])
def test_invalid_sizes_are_rejected(size):
    for decode in (rle.decode_cvat, rle.decode_brush, lambda _, size: rle.decode_coco({"size": size})):
        with pytest.raises(InputError, match="run-length mask"):
            decode([10**12], size)


def test_damaged_brush_codes_are_refused():
    rle_data = rle.encode_brush(np.eye(4, dtype=bool))
    for invalid_data, size in [
        (rle_data[:-3], (4, 4)),
        (rle_data, (4, 5)),
        ([], (4, 4)),
        ([*rle_data, 256], (4, 4)),
    ]:
        with pytest.raises(InputError, match="run-length mask"):
            rle.decode_brush(invalid_data, size)
