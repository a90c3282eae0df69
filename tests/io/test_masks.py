"""Mask encodings and foreground selection."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.images import ReadOptions
from masklike.io.masks import read_label_map, read_mask

SIZE = (90, 120)
Y, X = np.mgrid[:90, :120]
DISK = np.hypot(Y - 40, X - 43) < 20.5
SQUARE = (abs(Y - 62) < 13) & (abs(X - 93) < 13)
OUTLINE = (np.hypot(Y - 40, X - 43) < 21.5) & ~DISK
NOISE = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), dtype=np.uint8)


def paint_mask(background, *layers, dtype=np.uint8):
    values = np.full((*SIZE, *np.shape(background)), background, dtype)
    for region, value in layers:
        values[region] = value
    return values


def make_palette_image(values, palette, **info):
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(palette)
    image.info.update(info)
    return image


def encode_image(values, image_format="PNG", **settings):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    image.save(file := io.BytesIO(), image_format, **settings)
    return Image.open(file)


def blur_image(values, radius):
    return np.array(Image.fromarray(values).filter(ImageFilter.GaussianBlur(radius)))


def read_test_mask(source, value=None):
    return read_mask(source, SIZE, ReadOptions(mask_value=value))


def compute_iou(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


EXACT = {
    "bool": DISK,
    "0/1": encode_image(paint_mask(0, (DISK, 1))),
    "0/255": encode_image(paint_mask(0, (DISK, 255))),
    "one bit": encode_image(DISK),
    "16-bit": encode_image(paint_mask(0, (DISK, 65535), dtype=np.uint16)),
    "float": DISK.astype(np.float32),
    "float with NaN": np.where(DISK, 1, np.nan),
    "probabilities": np.where(DISK, 0.6, 0.1) + NOISE[..., 0] / 1000,
    "one channel": DISK[..., None],
    "gray as RGB": np.dstack([DISK] * 3).astype(np.uint8),
    "green": encode_image(paint_mask((0, 0, 0), (DISK, (0, 128, 0)))),
    "blue on white": encode_image(paint_mask((255, 255, 255), (DISK, (0, 0, 255)))),
    "white on blue": encode_image(paint_mask((0, 0, 255), (DISK, (255, 255, 255)))),
    "viridis": encode_image(paint_mask((68, 1, 84, 255), (DISK, (253, 231, 36, 255)))),
    "alpha only": encode_image(paint_mask((0, 0, 0, 0), (DISK, (0, 0, 0, 255)))),
    "faint stroke": encode_image(paint_mask((255, 255, 255, 0), (DISK, (255, 0, 0, 90)))),
    "faint stroke on black": encode_image(paint_mask((0, 0, 0, 255), (DISK, (255, 0, 0, 128)))),
    "cut-out": encode_image(np.dstack([NOISE, DISK * np.uint8(255)])),
    "palette": encode_image(make_palette_image(DISK, [0, 0, 0, 128, 0, 0])),
    "palette, white first": encode_image(make_palette_image(DISK, [255, 255, 255, 0, 0, 0])),
    "palette, object first": encode_image(make_palette_image(~DISK, [255, 255, 255, 0, 0, 0])),
    "palette, white last": encode_image(make_palette_image(~DISK, [200, 0, 0, 255, 255, 255])),
    "palette, transparent": encode_image(make_palette_image(DISK, [9, 9, 9, 0, 0, 0], transparency=0)),
    "ignore": encode_image(paint_mask(0, (DISK, 15), (OUTLINE, 255))),
    "ignore, 0/1": encode_image(paint_mask(0, (DISK, 1), (SQUARE, 255))),
    "ignore, colored": encode_image(paint_mask((0, 0, 0), (DISK, (128, 0, 0)), (SQUARE, (224, 224, 192)))),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_encodings(name):
    mask = read_test_mask(EXACT[name])
    assert mask.dtype == bool and (mask == DISK).all()


def test_bool_tiffs_from_either_writer(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DISK)
    Image.fromarray(DISK).save(tmp_path / "b.tif", compression="group4")
    assert (read_test_mask(tmp_path / "a.tif") == DISK).all() and (
        read_test_mask(tmp_path / "b.tif") == DISK
    ).all()


@pytest.mark.parametrize(
    ("background", "foreground"),
    [(0, 255), (0, 38), ((0, 0, 0), (128, 0, 0)), ((0, 0, 0), (0, 255, 0)), ((255, 255, 255), (255, 0, 0))],
)
@pytest.mark.parametrize(
    "degrade",
    [
        lambda values: encode_image(values, "JPEG", quality=40),
        lambda values: encode_image(values, "JPEG", quality=95),
        lambda values: encode_image(values, "WEBP"),
        lambda values: np.array(encode_image(values, "JPEG")),
        lambda values: blur_image(values, 0.7),
        lambda values: blur_image(values, 4),
    ],
)
def test_soft_and_lossy_masks_are_thresholded_at_midpoint(background, foreground, degrade):
    assert compute_iou(read_test_mask(degrade(paint_mask(background, (DISK, foreground)))), DISK) > 0.94


def test_soft_alpha_and_a_tiny_jpeg_keep_their_area():
    alpha = blur_image(paint_mask(0, (DISK, 255)), 2)
    assert compute_iou(read_test_mask(np.dstack([paint_mask((255, 0, 0)), alpha])), DISK) > 0.97
    small_region = np.hypot(Y - 40, X - 43) < 3.7
    assert (read_test_mask(encode_image(paint_mask(0, (small_region, 255)), "JPEG")) == small_region).all()


@pytest.mark.parametrize(
    "values", [paint_mask(0), paint_mask((9, 9, 9, 0)), np.zeros(SIZE), encode_image(paint_mask(0), "JPEG")]
)
def test_a_blank_mask_is_empty(values):
    assert not read_test_mask(values).any() and not read_test_mask(values, 7).any()


def test_a_full_mask_and_one_that_touches_the_border():
    assert read_test_mask(paint_mask(255)).all()
    assert (read_test_mask(paint_mask(0, (Y < 70, 255))) == (Y < 70)).all()


@pytest.mark.parametrize(
    ("source", "value"),
    [
        (paint_mask(0, (DISK, 1), (SQUARE, 2)), 1),
        (paint_mask(0, (DISK, 2), (SQUARE, 15), (OUTLINE, 255)), 2),
        (paint_mask(255, (DISK, 128), (SQUARE, 0)), 128),
        (paint_mask(0, (DISK, 1), (SQUARE, 2)) / 255, 1),
        (paint_mask(255, (DISK, 0)), 0),
        (paint_mask(0, (DISK, 300), (SQUARE, 2), dtype=np.uint16), 300),
        (make_palette_image(DISK + 2 * SQUARE, [0, 0, 0, 9, 99, 9, 200, 0, 0]), 1),
        (make_palette_image(DISK + 2 * SQUARE, [0, 0, 0, 9, 99, 9, 200, 0, 0], transparency=0), (9, 99, 9)),
        (paint_mask((0, 0, 0, 0), (DISK, (0, 0, 255, 255)), (SQUARE, (0, 0, 0, 255))), (0, 0, 255)),
        (paint_mask((0, 0, 0, 0), (DISK, (0, 0, 0, 255)), (SQUARE, (0, 0, 255, 255))), (0, 0, 0)),
        (
            encode_image(paint_mask((0, 0, 0), (DISK, (255, 0, 0)), (SQUARE, (0, 255, 0))), "JPEG"),
            (255, 0, 0),
        ),
        (encode_image(paint_mask(0, (DISK, 255), (SQUARE, 100)), "JPEG"), 255),
        (blur_image(paint_mask(0, (DISK, 255), (SQUARE, 100)), 0.5), 255),
    ],
)
def test_ambiguous_mask_requires_mask_value(source, value):
    with pytest.raises(InputError, match=r"--mask-value \(ReadOptions.mask_value\)"):
        read_test_mask(source)
    assert compute_iou(read_test_mask(source, value), DISK) > 0.88


@pytest.mark.parametrize("colors", [(255, 128), (128, 255), ((200, 0, 0), (0, 90, 200))])
def test_small_class_is_not_quantized_away(colors):
    small_region = (Y == 3) & (X < 3)
    labels = paint_mask(np.zeros_like(colors[0]), (DISK, colors[0]), (small_region, colors[1]))
    assert (read_test_mask(labels, colors[0]) == DISK).all() and (
        read_test_mask(labels, colors[1]) == small_region
    ).all()
    assert len(read_label_map(labels, SIZE)) == 2


@pytest.mark.parametrize("unknown", [127, 128])
def test_trimap_selects_white_and_warns(unknown):
    trimap = paint_mask(0, (DISK, 255), (SQUARE, unknown))
    with pytest.warns(UserWarning, match="trimap.*--mask-value"):
        assert (read_test_mask(trimap) == DISK).all()
    assert (read_test_mask(trimap, unknown) == SQUARE).all()


def test_mask_value_all_and_missing_value():
    labels = paint_mask(0, (DISK, 1), (SQUARE, 2), (OUTLINE, 255))
    assert (read_test_mask(labels, "all") == DISK | SQUARE).all()
    with pytest.raises(InputError, match="0; 1; 2; 255"):
        read_test_mask(labels, 3)


@pytest.mark.parametrize(("pitch", "dtype"), [(30, np.uint16), (10, np.uint8), (5, np.int32)])
def test_instance_label_image_selects_all_instances(pitch, dtype):
    cells = (Y % pitch < 0.6 * pitch) & (X % pitch < 0.6 * pitch)
    with pytest.warns(MasklikeWarning, match="objects of one class"):
        assert (
            read_test_mask(((Y // pitch * (120 // pitch) + X // pitch + 1) * cells).astype(dtype)) == cells
        ).all()
    with pytest.raises(InputError, match="several labels"):  # Five classes, each with several components.
        read_test_mask((((Y // pitch + X // pitch) % 5 + 1) * cells).astype(dtype))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (DISK.T, "swapped.*EXIF"),
        (DISK[::2, ::2], "60x45 pixels but its image is 120x90"),
        (np.stack([DISK, SQUARE, DISK]), "shape"),
        (np.dstack([DISK, SQUARE, DISK]), "stack"),
        (np.dstack([DISK, SQUARE]), "stack"),
        (NOISE, "photo"),
        (DISK - 0.5, "Threshold"),
        ("no-such-mask.png", "no-such-mask"),
    ],
)
def test_invalid_masks_are_rejected(source, cause):
    with pytest.raises(InputError, match=cause):
        read_test_mask(source)


def test_a_label_map_as_named_classes():
    labels = paint_mask(0, (DISK, 1), (SQUARE, 3), (OUTLINE, 255))
    classes = read_label_map(labels, SIZE, ["background", "cat", "dog", "box"])
    assert list(classes) == ["cat", "box"] and (classes["box"] == SQUARE).all()
    assert list(read_label_map(labels, SIZE)) == ["1", "3"]
    assert (read_label_map(labels, SIZE, {1: "thing", 3: "thing"})["thing"] == DISK | SQUARE).all()


def test_the_voc_label_map(sample_directory):
    path = sample_directory / "files/voc2012/2007_000129.png"
    with pytest.raises(InputError, match="0; 2; 15; 255"):
        read_mask(path, (500, 334))
    assert (
        read_mask(path, (500, 334), ReadOptions(mask_value=15)) == (np.array(Image.open(path)) == 15)
    ).all()
