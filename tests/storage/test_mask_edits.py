import io
import tracemalloc

import cv2
import numpy as np
import pytest
from batch_support import create_box_mask, create_result
from PIL import Image

from masklike import Instance, Result
from masklike.core.errors import InputError
from masklike.core.overlay import get_class_color
from masklike.storage.mask_edits import apply_edits

FIRST, SECOND = create_box_mask(0, 0, 20, 20), create_box_mask(24, 0, 44, 20)
ERASED, ADDED = create_box_mask(0, 0, 8, 20), create_box_mask(30, 30, 42, 42)
ONE_CLASS = create_result(FIRST)
TWO_CLASSES = Result(
    FIRST.shape,
    {"cell": 0.9, "core": 0.8},
    create_result(FIRST, name="cell").instances + create_result(SECOND, name="core").instances,
)
BINARY = (FIRST & ~ERASED) | ADDED
NUMBERS = np.uint8((FIRST & ~ERASED) + 2 * (SECOND | ADDED))
LEGEND = np.uint8([(0, 0, 0), get_class_color(0), get_class_color(1)])
GRAY_RAMP = np.arange(256).repeat(3)


def encode_image(pixels, palette=None, image_format="PNG", **options):
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if palette is not None:
        image.putpalette(np.uint8(palette).tobytes())
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def paint_region(pixels, region, value):
    pixels = pixels.copy()
    pixels[region] = value
    return pixels


def add_alpha(pixels, is_transparent):
    return np.dstack([pixels, np.uint8(255 * ~is_transparent)])


WHITE = np.uint8(255 * BINARY)
BINARY_FILES = {
    "transparent eraser": encode_image(add_alpha(paint_region(WHITE, ERASED, 255), ERASED)),
    "transparent background": encode_image(add_alpha(np.full((48, 56, 3), 255, np.uint8), ~BINARY)),
    "dark gray stroke": encode_image(paint_region(WHITE, ERASED, 60)),
    "light gray stroke": encode_image(paint_region(WHITE, ADDED, 220)),
    "red stroke": encode_image(paint_region(np.dstack([WHITE] * 3), ADDED, (255, 0, 0))),
    "zero and one": encode_image(np.uint8(BINARY)),
    "class number beside white": encode_image(paint_region(WHITE, ADDED, 1)),
    "1-bit": encode_image(BINARY),
    "16-bit": encode_image(BINARY * np.uint16(65535)),
    "white first in the palette": encode_image(np.uint8(~BINARY), [255] * 3 + [0] * 3),
    "inverted lookup table": encode_image(WHITE, GRAY_RAMP[::-1]),
    "JPEG": encode_image(WHITE, image_format="JPEG", quality=90),
}
LABEL_FILES = {
    "palette": encode_image(NUMBERS, LEGEND),
    "8-bit numbers": encode_image(NUMBERS),
    "16-bit numbers": encode_image(np.uint16(NUMBERS)),
    "RGB numbers": encode_image(np.dstack([NUMBERS] * 3)),
    "gray lookup table": encode_image(NUMBERS, GRAY_RAMP),
    "other lookup table": encode_image(NUMBERS, [(255, 255, 255), (0, 0, 255), (255, 0, 0)]),
    "reordered palette": encode_image(2 - NUMBERS, LEGEND[::-1]),
    "RGB": encode_image(LEGEND[NUMBERS]),
    "similar color": encode_image(paint_region(LEGEND[NUMBERS], ADDED, LEGEND[2] * 0.9)),
    "dark gray stroke": encode_image(paint_region(LEGEND[NUMBERS], ERASED, 50)),
    "transparent eraser": encode_image(add_alpha(LEGEND[paint_region(NUMBERS, ERASED, 1)], ERASED)),
    "grayscale conversion": encode_image(cv2.cvtColor(LEGEND[NUMBERS], cv2.COLOR_RGB2GRAY)),
}
AMBIGUOUS_FILES = {
    "mid gray": (ONE_CLASS, encode_image(paint_region(WHITE, ERASED, 128))),
    "instance numbers": (ONE_CLASS, encode_image(NUMBERS)),
    "many instance numbers": (ONE_CLASS, encode_image(np.uint8(BINARY * np.arange(56)))),
    "unknown class number": (TWO_CLASSES, encode_image(paint_region(NUMBERS, ADDED, 3))),
    "unknown palette index": (TWO_CLASSES, encode_image(paint_region(NUMBERS, ADDED, 3), LEGEND, bits=8)),
    "white": (TWO_CLASSES, encode_image(WHITE)),
    "unknown color": (TWO_CLASSES, encode_image(paint_region(LEGEND[NUMBERS], ADDED, (255, 0, 255)))),
    "truncated": (ONE_CLASS, encode_image(WHITE)[:60]),
}


@pytest.mark.parametrize("name", BINARY_FILES)
def test_single_class_edit_is_read_as_it_looks(name):
    assert np.array_equal(apply_edits(ONE_CLASS, BINARY_FILES[name], "m.png").mask, BINARY)


@pytest.mark.parametrize("name", LABEL_FILES)
def test_multiclass_edit_is_read_by_number_or_color(name):
    result = apply_edits(TWO_CLASSES, LABEL_FILES[name], "m.png")
    assert np.array_equal(result.mask_of("cell") + 2 * result.mask_of("core"), NUMBERS)


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_ambiguous_edit_is_rejected_by_name(name):
    with pytest.raises(InputError, match=r"masks/m\.png"):
        apply_edits(*AMBIGUOUS_FILES[name], "masks/m.png")


def test_soft_edges_are_cut_at_half_brightness():
    pixels = cv2.GaussianBlur(LEGEND[NUMBERS], (0, 0), 0.7)
    result = apply_edits(TWO_CLASSES, encode_image(pixels), "m.png")
    assert np.array_equal(result.mask_of("cell") + 2 * result.mask_of("core"), NUMBERS)


def test_edits_keep_adjacent_instances_separate():
    left, right, erased = (create_box_mask(*box) for box in ((0, 0, 9, 9), (0, 9, 9, 18), (20, 0, 25, 5)))
    edited = create_box_mask(0, 0, 12, 18) | ADDED
    result = apply_edits(create_result(left, right, erased), encode_image(edited), "m.png")
    assert [instance.score for instance in result.instances] == [1, 0.5, 0.5]
    expected = [ADDED, create_box_mask(0, 0, 12, 9), create_box_mask(0, 9, 12, 18)]
    assert np.array_equal([instance.mask for instance in result.instances], expected)


def test_edits_preserve_overlapping_classes():
    core = create_box_mask(5, 5, 9, 9)
    instances = create_result(FIRST, name="cell").instances + create_result(core, name="core").instances
    pixels = LEGEND[paint_region(np.uint8(FIRST), core | ADDED, 2)]
    edited = apply_edits(Result(FIRST.shape, TWO_CLASSES.scores, instances), encode_image(pixels), "m.png")
    assert np.array_equal([edited.mask_of("cell"), edited.mask_of("core")], [FIRST, core | ADDED])


def test_memory_is_a_few_bytes_per_pixel():
    mask = np.zeros((3000, 4000), bool)
    mask[100:2000, 100:3000] = True
    result = Result(mask.shape, {"object": 1}, (Instance.from_mask(mask, "object", 1),))
    mask[:50, :50] = mask[-50:, -50:] = True
    data = encode_image(mask)
    tracemalloc.start()
    try:
        assert len(apply_edits(result, data, "m.png").instances) == 3
        assert tracemalloc.get_traced_memory()[1] < 12 * mask.size
    finally:
        tracemalloc.stop()
