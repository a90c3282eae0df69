"""Prompts on a simulated SAM: the limits of Add and Cut, and the tiles around small objects."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from masklike.annotation.prompt_service import PromptService
from masklike.core.result import Instance

SIZE_HW = (48, 64)
sam_masks = arrays(bool, (6, 8)).map(lambda blocks: blocks.repeat(8, 0).repeat(8, 1))
deterministic = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def create_service(sam_mask):
    image_cache = SimpleNamespace(
        get_display_image=lambda _: SimpleNamespace(size_hw=SIZE_HW),
        get_region_pixels=lambda *_: np.zeros((*SIZE_HW, 3), np.uint8),
    )
    return PromptService(SimpleNamespace(prompt=lambda *_, **__: sam_mask), image_cache, None)


def create_instance():
    mask = np.zeros(SIZE_HW, bool)
    mask[14:34, 12:44] = True
    return Instance.from_mask(mask, "object", 1)


@deterministic
@given(sam_masks, st.integers(12, 43), st.integers(14, 33))
def test_cut_removes_the_clicked_pixel_and_keeps_a_part(sam_mask, x, y):
    instance = create_instance()
    remainder = create_service(sam_mask).remove_part(instance, (x + 0.5, y + 0.5)).mask
    assert remainder.any() and (remainder <= instance.mask).all() and not remainder[y, x]


@deterministic
@given(sam_masks, st.integers(44, 47), st.integers(14, 33))
def test_add_keeps_every_pixel_and_stays_near_the_instance(sam_mask, x, y):
    instance = create_instance()
    extended = create_service(sam_mask).add_part(instance, (x + 0.5, y + 0.5)).mask
    assert (extended >= instance.mask).all() and not extended[:, :12].any() and not extended[:, 57:].any()


@deterministic
@given(st.integers(0, 680), st.integers(0, 480), st.sampled_from([None, 20]))
def test_small_object_is_segmented_in_a_tile_and_a_large_one_in_the_image(left, top, object_side):
    for side, expected_input_side in ((20, 128), (300, 700)):
        pixels, input_sides = np.zeros((500, 700, 3), np.uint8), []
        pixels[min(top, 500 - side) :][:side, min(left, 700 - side) :][:, :side] = 255
        image_cache = SimpleNamespace(
            get_display_image=lambda _: SimpleNamespace(size_hw=(500, 700)),
            get_region_pixels=lambda _, box, pixels=pixels: pixels[box[1] : box[3], box[0] : box[2]],
        )

        def threshold_pixels(crop, input_sides=input_sides, **_):
            input_sides.append(crop.shape[1])
            return crop[..., 0] > 0

        service = PromptService(SimpleNamespace(prompt=threshold_pixels), image_cache, None)
        instance = service.predict_instance("object", None, [(left + 10, top + 10)], object_side)
        assert (instance.mask == pixels.any(axis=2)).all() and input_sides[-1] == expected_input_side
