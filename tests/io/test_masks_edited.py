"""Masks as image editors and ImageJ save them: transparency, retouching, palettes and thin labels."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.images import ReadOptions, read_image
from masklike.io.masks import read_label_map, read_mask

pytestmark = pytest.mark.filterwarnings("error")

SIZE = (90, 120)
Y, X = np.mgrid[:90, :120]
DISK = np.hypot(Y - 40, X - 43) < 20.5
SQUARE = (abs(Y - 62) < 13) & (abs(X - 93) < 13)
STROKE = (abs(Y - 40) < 4) & (abs(X - 55) < 15)
CORNER = (Y == 0) & (X == 0)
BLACK, WHITE, RED, BLUE = (0, 0, 0, 255), (255, 255, 255, 255), (255, 0, 0, 255), (0, 0, 255, 255)
CLEAR = (0, 0, 0, 0)


def paint_mask(background, *layers, dtype=np.uint8):
    values = np.full((*SIZE, *np.shape(background)), background, dtype)
    for region, value in layers:
        values[region] = value
    return values


def blur_region(region, radius):
    return np.array(Image.fromarray(region * np.uint8(255)).filter(ImageFilter.GaussianBlur(radius)))


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(palette).tolist())
    return image


@pytest.mark.parametrize(
    ("background", "foreground"),
    [
        (BLACK, WHITE),
        (BLACK, RED),
        (BLACK, (1, 1, 1, 255)),
        (WHITE, BLUE),
        ((68, 1, 84, 255), (253, 231, 36, 255)),
    ],
)
@pytest.mark.parametrize("erased", [CORNER, STROKE, (Y == 40) & (X == 43)])
@pytest.mark.parametrize("hidden_color", [None, 0, 255])
def test_erased_pixels_are_background(background, foreground, erased, hidden_color):
    values = paint_mask(background, (DISK, foreground))
    values[erased, 3] = 0
    if hidden_color is not None:
        values[erased, :3] = hidden_color
    for value in (None, "all"):
        if value is None or background in (BLACK, WHITE):
            assert (read_mask(values, SIZE, ReadOptions(mask_value=value)) == DISK & ~erased).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("erased", [CORNER, X > 55, (X % 119 == 0) | (Y % 89 == 0)])
def test_erased_files_in_each_mode(tmp_path, mode, erased):
    image = Image.fromarray(paint_mask(BLACK, (DISK, WHITE), (erased, CLEAR)))
    image.convert(mode).save(tmp_path / "mask.png")
    assert (read_mask(tmp_path / "mask.png", SIZE) == DISK & ~erased).all()


def test_soft_mask_with_a_soft_eraser():
    gray = blur_region(DISK, 2)
    values = np.dstack([gray, gray, gray, 255 - blur_region(X > 55, 2)])
    assert (read_mask(values, SIZE) != DISK & (X <= 55)).sum() < 0.03 * DISK.sum()


def test_erased_pixels_are_in_no_class():
    values = paint_mask(BLACK, (DISK, RED), (SQUARE, BLUE), (STROKE, (255, 0, 0, 0)))
    classes = read_label_map(values, SIZE)
    assert (classes["255,0,0"] == DISK & ~STROKE).all() and len(classes) == 2


@pytest.mark.parametrize("radius", [0.6, 2, 6])
@pytest.mark.parametrize("color", [(255, 255, 255), (255, 40, 0), (0, 0, 0)])
def test_premultiplied_soft_mask_is_its_alpha(radius, color):
    alpha = blur_region(DISK, radius)
    values = np.dstack([(alpha[..., None] / 255 * color).round().astype(np.uint8), alpha])
    assert (read_mask(values, SIZE) == (alpha > 127)).all()


def test_premultiplied_layer_has_no_edge_classes():
    red, blue = blur_region(DISK, 0.8), blur_region(SQUARE, 0.8)
    classes = read_label_map(np.dstack([red, 0 * red, blue, red | blue]), SIZE, {(255, 0, 0): "a"})
    assert (classes["a"] == (red > 127)).all()


@pytest.mark.parametrize("gray", [10, 20, 51, 64, (30, 32, 35)])
@pytest.mark.parametrize("stroke", [STROKE, (Y < 9) & (X < 9), np.hypot(Y - 40, X - 43) < 6])
def test_dark_gray_stroke_is_background(gray, stroke):
    values = paint_mask((0, 0, 0), (DISK, 255), (stroke, gray))
    with pytest.warns(MasklikeWarning, match="dark gray"):
        assert (read_mask(values, SIZE) == DISK & ~stroke).all()


def test_small_class_with_a_thick_ignore_outline():
    radius = np.hypot(Y - 40, X - 43)
    assert (read_mask(paint_mask(0, (radius < 10, 255), (radius < 5, 20)), SIZE) == (radius < 5)).all()


@pytest.mark.parametrize(
    "values",
    [
        paint_mask(0, (DISK, 255), (X > 105, 20)),
        paint_mask(0, (DISK, 255), (STROKE, 1)),
        np.where((abs(Y - 40) < 12) & (X > 45), 60, blur_region(DISK, 2)),
        paint_mask(0, (DISK, 255), (STROKE, 90)),
        paint_mask(BLACK, (CORNER, CLEAR)),
        paint_mask(WHITE, (DISK, BLACK), (CORNER, CLEAR)),
        paint_mask(CLEAR, (DISK, BLACK), (STROKE, WHITE)),
        make_palette_image(X > 20, [(200, 0, 0), (0, 0, 200)]),
        make_palette_image(255 * (X > 70), np.arange(256)[::-1].repeat(3)),
    ],
)
def test_ambiguous_mask_is_rejected_by_name(tmp_path, values):
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(tmp_path / "drawn.png")
    with pytest.raises(InputError, match=r"drawn\.png.*--mask-value"):
        read_mask(tmp_path / "drawn.png", SIZE)


@pytest.mark.parametrize("indices", [(0, 1), (1, 0), (7, 3), (0, 255), (255, 0)])
@pytest.mark.parametrize("colors", [(BLACK, WHITE), (BLACK, RED), (WHITE, RED)])
def test_palette_order_does_not_matter(indices, colors):
    palette = np.full((256, 3), 99)
    palette[list(indices)] = np.array(colors)[:, :3]
    assert (read_mask(make_palette_image(np.take(indices, DISK), palette), SIZE) == DISK).all()


def test_reordered_palette_keeps_every_class():
    image = make_palette_image(paint_mask(2, (DISK, 0), (SQUARE, 1)), np.array([RED, BLUE, WHITE])[:, :3])
    assert (read_mask(image, SIZE, ReadOptions(mask_value="all")) == DISK | SQUARE).all()


@pytest.mark.parametrize("photometric", ["palette", "miniswhite"])
def test_imagej_inverting_lut_changes_only_the_display(tmp_path, photometric):
    expected = DISK | (X > 100)
    colormap = (
        np.tile(np.arange(255, -1, -1, dtype=np.uint16) << 8, (3, 1)) if photometric == "palette" else None
    )
    settings = {
        "photometric": photometric,
        "colormap": colormap,
        "description": "ImageJ=1.54f",
        "metadata": None,
    }
    tifffile.imwrite(tmp_path / "mask.tif", expected * np.uint8(255), **settings)
    assert (read_mask(tmp_path / "mask.tif", SIZE) == expected).all()
    assert (read_image(tmp_path / "mask.tif").pixels[..., 0] == 255 * ~expected).all()


@pytest.mark.parametrize(
    ("pitch", "step", "dtype"), [(2, 1, np.uint16), (2, 1, np.uint8), (3, 6, np.uint8), (1, 1, np.uint16)]
)
def test_thin_instances_are_not_a_soft_edge(pitch, step, dtype):
    expected = (X % pitch == 0) & (abs(Y - 45) < 30)
    with pytest.warns(MasklikeWarning, match=f"{120 // pitch} objects"):
        assert (read_mask(((X // pitch + 1) * step * expected).astype(dtype), SIZE) == expected).all()


def test_nodata_in_a_mask_is_background(tmp_path):
    values = paint_mask(0, (DISK, 1), (X > 100, -9999), dtype=np.int16)
    tifffile.imwrite(tmp_path / "mask.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert (read_mask(tmp_path / "mask.tif", SIZE) == DISK).all()


@pytest.mark.parametrize(
    ("name", "mode", "max_bytes"), [("a.png", "L", 5), ("a.png", "RGBA", 10), ("a.jpg", "RGB", 9)]
)
def test_memory_is_a_few_bytes_per_pixel(tmp_path, name, mode, max_bytes):
    soft = Image.fromarray(blur_region(DISK, 1)).resize((2400, 1800), Image.Resampling.BILINEAR)
    image = soft.convert(mode)
    image.putpixel((0, 0), 0)
    image.save(tmp_path / name, compress_level=1)
    tracemalloc.start()
    try:
        mask = read_mask(tmp_path / name, (1800, 2400))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mask.mean() == pytest.approx(DISK.mean(), rel=0.02) and peak_bytes < max_bytes * mask.size
