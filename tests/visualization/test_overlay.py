import io
from dataclasses import replace

import numpy as np
import pytest
from export_samples import SIZE, make_complex_result, make_photo, make_result
from PIL import Image

from masklike.core.overlay import draw_overlay, encode_preview_png, get_class_color
from masklike.io.exports.rasters import encode_overlay_jpeg
from masklike.visualization.contact_sheet import draw_contact_sheet


def test_class_colours_differ_and_are_bright():
    colours = {get_class_color(index) for index in range(1000)}
    assert len(colours) == 1000 and min(map(max, colours)) > 127


def test_only_the_objects_are_painted_each_in_its_class_colour():
    pixels, result = make_photo(), make_complex_result()
    overlay = draw_overlay(pixels, result)
    assert np.array_equal((overlay != pixels).any(axis=2), result.mask)
    assert np.array_equal(pixels, make_photo())
    assert tuple(overlay[2, 3]) == get_class_color(0) and tuple(overlay[10, 12]) == get_class_color(1)
    assert tuple(overlay[4, 5]) != get_class_color(0)  # Inside the outline, the image shows through.


@pytest.mark.parametrize("size_hw", [(1, 1), (7, 9), (20, 28), (39, 55), (80, 112)])
def test_every_object_shows_in_place_at_any_scale(size_hw):
    for instance in make_complex_result().instances:
        overlay = draw_overlay(np.zeros((*size_hw, 3), np.uint8), make_result((instance.mask, "ring")))
        painted = np.argwhere(overlay.any(axis=2)) + 0.5
        centre = (np.argwhere(instance.mask).mean(axis=0) + 0.5) * size_hw / SIZE
        assert np.abs(painted.mean(axis=0) - centre).max() < 1


def test_saved_overlays_are_reduced():
    result = make_result(size_hw=(1200, 2400))
    assert Image.open(io.BytesIO(encode_overlay_jpeg(np.zeros((600, 1200, 3), np.uint8), result))).size == (
        1024,
        512,
    )


def test_a_result_draws_itself_with_or_without_a_preview():
    result = make_complex_result()
    shown = Image.open(io.BytesIO(encode_preview_png(replace(result, preview=make_photo()))))
    assert np.array_equal(shown, draw_overlay(make_photo(), result))
    assert np.array_equal(
        (np.array(Image.open(io.BytesIO(encode_preview_png(result)))) != 64).any(axis=2), result.mask
    )


def test_a_contact_sheet_shows_every_tile_whatever_its_caption():
    captions = ["", "x" * 5000, "猫\n\udcff", "plain"]
    tiles = [(np.full((300, 90 * n, 3), (n, 0, 255), np.uint8), text) for n, text in enumerate(captions, 1)]
    colours = {colour for _, colour in draw_contact_sheet(tiles).getcolors(1000)}
    assert {(n, 0, 255) for n in range(1, 5)} <= colours
    assert min(draw_contact_sheet([]).size) > 0
