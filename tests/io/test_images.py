"""Still images, arrays and intensity scaling."""

import argparse
import dataclasses
import io
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.core.errors import InputError
from masklike.io.images import Frame, ReadOptions, count_frames, is_image_file, read_image

Y, X = np.mgrid[:48, :64]
PHOTO = np.dstack([40 + 2 * X, 60 + 2 * Y, 50 + X + Y]).astype(np.uint8)  # It does not span 0 to 255.
CONVERSIONS = {
    "x16": lambda a: a.astype(np.uint16) * 16,
    "x256": lambda a: a.astype(np.uint16) * 256,
    "x257": lambda a: a.astype(np.uint16) * 257,
    "big-endian": lambda a: (a.astype(np.uint16) * 257).astype(">u2"),
    "12-bit rounded": lambda a: (a * (4095 / 255)).round().astype(np.uint16),
    "12-bit truncated": lambda a: (a / 255 * 4095).astype(np.uint16),
    "32-bit": lambda a: a.astype(np.uint32) * 0x01010101,
    "int64": lambda a: a.astype(np.int64),
    "unit float16": lambda a: (a / 255).astype(np.float16),
    "unit float32": lambda a: a.astype(np.float32) / 255,
    "float to 255": lambda a: a.astype(np.float64),
}


def is_close(pixels, expected, tolerance=3):
    return pixels.shape == expected.shape and np.abs(pixels.astype(int) - expected).mean() <= tolerance


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    "name", ["a.JPG", "猫 1.png", "b.WebP", "é.bmp", "c.tiff", "d.gif", "e.jp2", "f.ppm"]
)
def test_common_formats(tmp_path, name):
    Image.fromarray(PHOTO).save(tmp_path / name)
    image = read_image(str(tmp_path / name))
    assert is_close(image.pixels, PHOTO) and image.size_hw == (48, 64) and image.spacing_xy_mm is None
    assert image.pixels.flags.writeable and image.pixels.flags.c_contiguous
    assert is_image_file(tmp_path / name) and count_frames(tmp_path / name) == 1


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, suffix) for mode in ("1", "L", "LA", "P", "RGBA") for suffix in (".png", ".tif")]
    + [("CMYK", ".jpg"), ("CMYK", ".tif")],
)
def test_modes_match_pillow_conversion(tmp_path, mode, suffix):
    image = Image.fromarray(PHOTO).convert(mode)
    image.save(path := tmp_path / f"a{suffix}")
    for source in (path, image):
        assert is_close(read_image(source).pixels, np.array(image.convert("RGB")), tolerance=1)


def test_alpha_is_composited_on_white():
    pixels = read_image(np.dstack([PHOTO, (X < 30) * np.uint8(255)])).pixels
    assert (pixels[:, 30:] == 255).all() and (pixels[:, :30] == PHOTO[:, :30]).all()


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "really-png.jpg", "PNG")
    assert (read_image(tmp_path / "really-png.jpg").pixels == PHOTO).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_orientation_is_applied_once(tmp_path, orientation, suffix):
    stored = Image.fromarray(PHOTO)
    stored.info["exif"] = make_exif(orientation).tobytes()
    upright = np.array(ImageOps.exif_transpose(stored))
    path = tmp_path / f"a{suffix}"
    if suffix == ".heic":
        heif = pytest.importorskip("pillow_heif")
        heif.from_bytes("RGB", stored.size, stored.tobytes()).save(path, exif=stored.info["exif"], quality=90)
    else:
        stored.save(path, exif=make_exif(orientation))
        with Image.open(path) as image:
            for source in (image, image, ImageOps.exif_transpose(image)):
                assert is_close(read_image(source).pixels, upright)
    assert is_close(read_image(path).pixels, upright)


def test_malformed_exif_is_ignored(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert (read_image(tmp_path / "a.png").pixels == PHOTO).all()


def test_reduced_jpeg_reports_full_size_and_can_be_reread(tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "a.jpg", exif=make_exif(6))
    small = read_image(tmp_path / "a.jpg", min_side=90)
    assert small.size_hw == (800, 400) and small.pixels.shape == (200, 100, 3)
    assert read_image(small, min_side=100) is small
    assert read_image(small).pixels.shape == (800, 400, 3)


@pytest.mark.parametrize("conversion", CONVERSIONS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(low=st.integers(0, 200), span=st.integers(20, 255), seed=st.integers(0, 99))
def test_bit_depth_conversion_preserves_pixels(conversion, low, span, seed):
    original = np.random.default_rng(seed).integers(low, min(256, low + span), (9, 11, 3), dtype=np.uint8)
    assert (read_image(CONVERSIONS[conversion](original)).pixels == original).all()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bit_png_keeps_its_low_bits(tmp_path, channels):
    values = np.dstack([CONVERSIONS["x16"](PHOTO)[..., ::-1], np.full(X.shape, 65535, np.uint16)])[
        ..., :channels
    ]
    cv2.imencode(".png", values)[1].tofile(tmp_path / "深.png")
    assert (read_image(tmp_path / "深.png").pixels == (PHOTO if channels > 1 else PHOTO[..., 2:])).all()


def make_noisy_image(background, signal, noise, region=np.s_[20:60, 20:60]):
    values = np.random.default_rng(0).normal(background, noise, (200, 200))
    values[region] += signal
    return values


@pytest.mark.parametrize(
    "values",
    [
        make_noisy_image(30000, 200, 5).astype(np.uint16),
        make_noisy_image(20, 30, 1).astype(np.uint16),
        make_noisy_image(-800, 300, 10).astype(np.int16),
        make_noisy_image(1e-6, 1e-7, 1e-9).astype(np.float32),
        make_noisy_image(0.5, 0.01, 0.0002),
    ],
)
def test_auto_window_ignores_outliers_and_nan(values):
    values[100, 100] = 32767
    if values.dtype.kind == "f":
        values[150:, :3] = np.nan, np.inf, -np.inf
    pixels = read_image(values).pixels
    assert pixels[20:60, 20:60].mean() - pixels[70:140].mean() > 140


@pytest.mark.parametrize("signal", [500, -500])
def test_auto_window_preserves_small_objects(signal):
    pixels = read_image(make_noisy_image(2000, signal, 10, np.s_[20:24, 20:24]).astype(np.uint16)).pixels
    assert abs(pixels[20:24, 20:24].mean() - pixels[70:].mean()) > 180


@pytest.mark.parametrize(("level", "noise"), [(100, 3), (2000, 40), (30000, 200), (1000, 0), (0, 0)])
def test_auto_window_does_not_amplify_noise(level, noise):
    assert read_image(make_noisy_image(level, 0, noise).round().astype(np.uint16)).pixels.std() < 8


def test_intensity_range_applies_only_above_8_bits():
    options = ReadOptions(intensity_range=(100, 355))
    assert read_image(np.array([[0, 150, 900]], np.uint16), options).pixels[0, :, 0].tolist() == [0, 50, 255]
    assert read_image(np.array([[150.0, 151.0]]), options).pixels[0, :, 0].tolist() == [50, 51]
    assert (read_image(PHOTO, options).pixels == PHOTO).all()


def test_arrays_of_any_layout():
    assert (read_image(np.asfortranarray(PHOTO)[::-1]).pixels == PHOTO[::-1]).all()
    assert read_image(PHOTO[:3, :, 0]).size_hw == (3, 64)
    assert (read_image(X > 9).pixels[..., 1] == 255 * (X > 9)).all()
    assert (read_image(np.dstack([PHOTO, PHOTO]), ReadOptions(channel=4)).pixels == PHOTO[..., 1:2]).all()
    assert not np.shares_memory(read_image(PHOTO).pixels, PHOTO)


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (np.moveaxis(PHOTO, 2, 0), "moveaxis"),
        (PHOTO[None], "shape"),
        (PHOTO[:0], "no pixels"),
        (PHOTO.astype(complex), "numbers"),
        (np.full((4, 4), np.nan), "finite"),
        (None, "Give a path"),
        ("no/such.png", "Check the path"),
        (".", "not a file"),
    ],
)
def test_invalid_sources_are_rejected(source, remedy):
    with pytest.raises(InputError, match=remedy):
        read_image(source)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_truncated_file_raises_one_line_error(tmp_path, image_format, fraction, capfd):
    Image.fromarray(PHOTO ^ np.uint8(X * Y)[..., None]).save(data := io.BytesIO(), image_format)
    (path := tmp_path / f"cut.{image_format}").write_bytes(
        data.getvalue()[: int(fraction * len(data.getvalue()))]
    )
    with pytest.raises(InputError, match=r"^Cannot read .*cut\.[^\n]*\.$"):
        read_image(path)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_max_pixels_overrides_and_restores_pillow_limit(tmp_path, monkeypatch, suffix):
    Image.fromarray(PHOTO).save(path := tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(path, ReadOptions(max_pixels=48 * 64)).size_hw == (48, 64)
    with pytest.raises(InputError, match=r"64x48 .*--max-pixels"):
        read_image(path, ReadOptions(max_pixels=48 * 64 - 1))
    assert Image.MAX_IMAGE_PIXELS == 10


def test_oversized_image_is_rejected_from_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 50000 50000 255 no pixels follow")
    with pytest.raises(InputError, match="--max-pixels"):
        read_image(tmp_path / "a.pgm")


def test_importing_loads_no_heavy_decoder():
    heavy = {"torch", "cv2", "scipy", "tifffile", "pydicom", "av", "pillow_heif", "imagecodecs"}
    code = f"import sys, masklike.io.masks; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


@pytest.mark.parametrize(
    ("name", "header", "module", "extra"),
    [
        ("a.heic", b"\0\0\0\x18ftypheic", "pillow_heif", "heic"),
        ("a.dcm", bytes(128) + b"DICM", "pydicom", "dicom"),
        ("a.mp4", b"\0\0\0\x18ftypisom", "av", "video"),
    ],
)
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, name, header, module, extra):
    (tmp_path / name).write_bytes(header)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install .*\[{extra}\]"):
        read_image(tmp_path / name)


def test_parsed_options_round_trip_through_json():
    add_reading_arguments(parser := argparse.ArgumentParser())
    assert parse_read_options(parser.parse_args([])) == ReadOptions()
    arguments = ["--page", "2", "--intensity-range", "-160", "240", "--mask-value", "#ff0080"]
    options = parse_read_options(parser.parse_args(arguments))
    assert options == ReadOptions(page=2, intensity_range=(-160, 240), mask_value=(255, 0, 128))
    assert ReadOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options


@pytest.mark.parametrize(
    "field", [{"page": -1}, {"intensity_range": (5, 5)}, {"mask_value": (1, 2)}, {"mask_value": "red"}]
)
def test_invalid_options_are_rejected(field):
    with pytest.raises(InputError, match=f"ReadOptions.{next(iter(field))}"):
        ReadOptions(**field)


def test_files_from_real_tools(sample_directory):
    paths = sorted((sample_directory / "files/images").glob("*/*"))
    images = {path.name: read_image(Frame(path, count_frames(path) - 1)) for path in paths}
    assert all(np.ptp(image.pixels) > 60 for image in images.values())
    for number in (3, 6, 8):
        assert is_close(
            images[f"Landscape_{number}.jpg"].pixels, images["Landscape_1.jpg"].pixels, tolerance=5
        )
