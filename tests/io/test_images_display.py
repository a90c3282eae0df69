"""Display metadata, auxiliary pages, animations and corruption in each image format."""

import io
from fractions import Fraction

import av
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.images import Frame, ReadOptions, count_frames, is_image_file, read_image

pytestmark = pytest.mark.filterwarnings("error::masklike.core.errors.MasklikeWarning")

Y, X = np.mgrid[:96, :128]
PHOTO = np.dstack([40 + X, 60 + 2 * Y, 128 + 100 * np.sin(X / 9) * np.cos(Y / 13)]).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
GEOTIFF = {"metadata": None, "extratags": [(34735, "H", 4, (1, 1, 0, 0))]}


def read_gray(source, **options):
    return read_image(source, ReadOptions(**options)).pixels[..., 0]


def encode_image(values, image_format, **settings):
    Image.fromarray(values).save(file := io.BytesIO(), image_format, **settings)
    return file.getvalue()


@pytest.mark.parametrize("settings", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}])
@pytest.mark.parametrize("min_side", [None, 40, 20, 1])
@pytest.mark.parametrize("values", [NOISE[:91, :125], NOISE[..., 0], NOISE[:3, :5]])
def test_jpeg_pixels_match_pillow(tmp_path, settings, min_side, values):
    (path := tmp_path / "a.jpg").write_bytes(encode_image(values, "JPEG", **settings))
    with Image.open(path) as image:
        image.draft(None, min_side and (min_side, min_side))
        assert np.array_equal(read_image(path, min_side=min_side).pixels, image.convert("RGB"))


@pytest.mark.parametrize(
    ("settings", "replacement"),
    [
        *(({"progressive": value}, data) for value in (False, True) for data in (b"", b"\xff\xd9")),
        ({}, bytes(600)),
        ({"optimize": True}, bytes(64)),
        ({"restart_marker_rows": 1}, b"\x55" * 600),
    ],
)
def test_corrupt_jpeg_is_reported_by_name(tmp_path, settings, replacement):
    data = encode_image(NOISE, "JPEG", **settings)
    (path := tmp_path / "bad.jpg").write_bytes(data[:-1600] + replacement + data[-1000:])
    with pytest.raises(InputError, match=r"bad\.jpg.*damaged"):  # Warnings are errors here.
        read_image(path, min_side=20)


def test_jpeg_padding_is_not_corruption(tmp_path):
    data = encode_image(PHOTO, "JPEG")
    expected = np.array(Image.open(io.BytesIO(data)))
    path = tmp_path / "a.jpg"
    for padded in (data + b"trailer", data[:-2] + bytes(99) + data[-2:], data[:20] + b"\0\0" + data[20:]):
        path.write_bytes(padded)
        assert (read_image(path).pixels == expected).all()
    path.write_bytes(data[:-2] + b"unused data " * 9 + data[-2:])
    with pytest.warns(MasklikeWarning, match=r"a\.jpg may be damaged"):
        assert (read_image(path).pixels == expected).all()


def test_flat_jpeg_with_runs_of_zero_bytes_is_intact(tmp_path):
    data = encode_image(np.zeros((512, 512, 3), np.uint8), "JPEG", optimize=True)
    (tmp_path / "a.jpg").write_bytes(data)
    assert bytes(200) in data and not read_image(tmp_path / "a.jpg").pixels.any()


def test_png_checksums_are_verified(tmp_path):
    data = bytearray(encode_image(NOISE, "PNG", compress_level=0))
    data[-100] ^= 1
    (tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(InputError, match=r"bad\.png.*checksum"):
        read_image(tmp_path / "bad.png")


def write_animation(path, frame_count=40, **settings):
    """Frame i has a white bar in columns 0 to 3 i."""
    frames = [
        Image.fromarray((3 * index >= X) * np.uint8(255)).convert("RGB") for index in range(frame_count)
    ]
    frames[0].save(path, save_all=True, append_images=frames[1:], lossless=True, **settings)
    return path


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.apng", "a.webp", "a.avif"])
def test_animation_frames_in_any_order(tmp_path, name):
    path = write_animation(tmp_path / name)
    assert is_image_file(path) and count_frames(path) == 40
    for index in (39, 0, 2, 1, 20, 38, 3):
        assert ((read_gray(Frame(path, index)) > 127) == (3 * index >= X)).all()
    assert ((read_gray(path, page=7) > 127) == (X <= 21)).all()
    with pytest.raises(InputError, match=r"40 .*--page"):
        read_image(path)
    with pytest.raises(InputError, match="--max-frames"):
        count_frames(path, ReadOptions(max_frames=39))


def test_apng_default_image_is_not_a_frame(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("Comment", "long " * 2000)
    path = write_animation(tmp_path / "a.png", 4, default_image=True, pnginfo=text)
    assert count_frames(path) == 3 and (read_gray(Frame(path, 0)) == 255 * (X <= 3)).all()


@pytest.mark.parametrize("name", ["cut.gif", "cut.png", "cut.webp"])
def test_truncated_animation_is_rejected(tmp_path, name):
    data = (path := write_animation(tmp_path / name)).read_bytes()
    for size in range(len(data) // 2, len(data) // 2 + 60, 7):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=name):
            read_image(Frame(path, count_frames(path) - 1))


def write_video(path, codec="h264", frame_count=1, *, matrix=None, aspect=None, options=None):
    with av.open(path, "w", options=options or {}) as file:
        stream = file.add_stream(codec, 25, width=128, height=96)
        if matrix:
            a, b, c, d = (entry << 16 for entry in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.roll(PHOTO, 5 * index, axis=1))
            frame.pts = index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_video_display_matrix(tmp_path, signs, is_transposed):
    a, b, c, d = matrix = (0, *signs, 0) if is_transposed else (signs[0], 0, 0, signs[1])
    columns, rows = a * X + c * Y, b * X + d * Y  # ISO/IEC 14496-12, 6.2.2.
    pixels = read_image(write_video(tmp_path / "a.mp4", matrix=matrix)).pixels
    assert np.abs(pixels[rows - rows.min(), columns - columns.min()] - PHOTO.astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("name", "aspect", "matrix", "size_hw"),
    [
        ("a.mp4", Fraction(3, 2), None, (96, 192)),
        ("a.mkv", Fraction(3, 4), None, (96, 96)),
        ("a.mov", Fraction(3, 2), (0, 1, -1, 0), (192, 96)),
    ],
)
def test_anamorphic_video_has_square_pixels(tmp_path, name, aspect, matrix, size_hw):
    assert read_image(write_video(tmp_path / name, aspect=aspect, matrix=matrix)).size_hw == size_hw


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "h264", {}),
        ("a.mkv", "h264", {"live": "1"}),
        ("a.webm", "libvpx", {}),
        ("a.mp4", "h264", {"movflags": "faststart"}),
        ("a.mp4", "h264", {"movflags": "frag_every_frame+empty_moov"}),
        ("a.avi", "mpeg4", {}),
        ("a.wmv", "wmv2", {}),
        ("a.mts", "h264", {}),
    ],
)
def test_truncated_video_is_rejected(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, codec, 30, options=options)
    assert count_frames(path) == 30
    data = path.read_bytes()
    with av.open(path) as file:
        packet = [packet for packet in file.demux() if packet.size][20]
    for size in (packet.pos + 1, packet.pos + 30):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=f"{name}.*truncated"):
            count_frames(path)


def test_corrupt_video_frame_is_rejected(tmp_path):
    data = bytearray((path := write_video(tmp_path / "a.avi", "mpeg4", 3)).read_bytes())
    with av.open(path) as file:
        packet = next(file.demux())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size // 2 + 200] = bytes(200)
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"a\.avi.*damaged"):
        read_image(Frame(path, 0))


def make_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def make_lut(descriptor, data):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "SS" if descriptor[1] < 0 else "US", descriptor)
    item.add_new("LUTData", "OW" if isinstance(data, bytes) else "US", data)
    return [item]


def write_dicom(path, row, dtype=np.uint16, photometric="MONOCHROME2", **tags):
    dataset = make_dataset(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    dataset.set_pixel_data(np.atleast_2d(np.array(row, dtype)), photometric, 16)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    "lut",
    [
        make_lut([4, 10, 8], bytes([0, 51, 204, 255])),
        make_lut([4, 10, 8], np.array([0, 51, 204, 255], "<u2").tobytes()),
        make_lut([4, 10, 8], [51 << 8, 255 << 8 | 204]),
        make_lut([4, 10, 12], np.array([0, 819, 3276, 4095], "<u2").tobytes()),
        make_lut([0, 10, 16], np.array([0, 13107, 52428] + [65535] * 65533, "<u2").tobytes()),
    ],
)
@pytest.mark.parametrize(
    "group", [None, "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"]
)
def test_dicom_voi_lut(tmp_path, lut, group):
    tags = {"VOILUTSequence": lut}
    if group:
        tags = {group: [make_dataset(FrameVOILUTSequence=[make_dataset(**tags)])]}
    path = write_dicom(tmp_path / "a.dcm", [2, 10, 11, 12, 13, 900], **tags)
    assert read_gray(path).tolist() == [[0, 0, 51, 204, 255, 255]]


@pytest.mark.parametrize("first_input", [-1000, 64536])
def test_dicom_voi_lut_with_negative_input(tmp_path, first_input):
    tags = {
        "RescaleSlope": 1,
        "RescaleIntercept": -1000,
        "VOILUTSequence": make_lut([3, first_input, 8], [0, 9, 255]),
    }
    assert read_gray(write_dicom(tmp_path / "a.dcm", [0, 1, 2], **tags)).tolist() == [[0, 9, 255]]


def test_dicom_modality_lut_in_a_functional_group(tmp_path):
    transform = make_dataset(ModalityLUTSequence=make_lut([3, 0, 16], [200, 100, 7]))
    groups = [make_dataset(PixelValueTransformationSequence=[transform])]
    tags = {"SharedFunctionalGroupsSequence": groups, "WindowCenter": 128, "WindowWidth": 256}
    assert read_gray(write_dicom(tmp_path / "a.dcm", [0, 1, 2], **tags)).tolist() == [[200, 100, 7]]


@pytest.mark.parametrize(
    ("photometric", "tags", "expected"),
    [
        ("MONOCHROME2", {"PresentationLUTShape": "IDENTITY"}, [0, 55, 255]),
        ("MONOCHROME2", {"PresentationLUTShape": "INVERSE"}, [255, 200, 0]),
        ("MONOCHROME1", {"PresentationLUTShape": "INVERSE"}, [255, 200, 0]),
        (
            "MONOCHROME2",
            {"PresentationLUTSequence": make_lut([256, 0, 8], [*range(255, -1, -1)])},
            [255, 200, 0],
        ),
    ],
)
def test_dicom_presentation_lut(tmp_path, photometric, tags, expected):
    window = {"WindowCenter": 128, "WindowWidth": 256}
    path = write_dicom(tmp_path / "a.dcm", [0, 55, 255], photometric=photometric, **window, **tags)
    assert read_gray(path).tolist() == [expected]


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(("padding", "limit"), [(-32768, None), (30000, None), (-2000, -1900)])
def test_dicom_padding_is_black_and_excluded_from_the_window(tmp_path, photometric, padding, limit):
    stored = 1000 + 3 * X + Y
    expected = read_gray(write_dicom(tmp_path / "a.dcm", stored[:, 32:], np.int16, photometric))
    stored[:, :32] = padding + (X[:, :32] if limit else 0)
    dataset = pydicom.dcmread(write_dicom(tmp_path / "b.dcm", stored, np.int16, photometric))
    dataset.add_new("PixelPaddingValue", "SS", padding)
    dataset.add_new("PixelPaddingRangeLimit", "SS", limit)
    dataset.save_as(tmp_path / "b.dcm")
    gray = read_gray(tmp_path / "b.dcm")
    assert not gray[:, :32].any() and np.abs(gray[:, 32:] - expected.astype(int)).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "text"),
    [(np.float32, "-9999"), (np.float32, "-3.402823e+38"), (np.int16, "-32768"), (np.uint16, "65535")],
)
@pytest.mark.parametrize("band_count", [1, 3])
def test_geotiff_nodata_is_black_and_excluded_from_the_window(tmp_path, dtype, text, band_count):
    values = np.dstack([100 + X // 4] * band_count).astype(dtype).squeeze()
    values[:, :32] = np.finfo(dtype).min if "e" in text else int(text)
    settings = {"photometric": "rgb" if band_count == 3 else None, "extratags": [(42113, "s", 0, text)]}
    tifffile.imwrite(tmp_path / "a.tif", values, **settings)
    gray = read_gray(tmp_path / "a.tif")
    assert not gray[:, :32].any() and (gray[:, 32:] == read_gray(values[:, 32:])).all()
    tifffile.imwrite(tmp_path / "b.tif", values[:, :32], **settings)
    assert not read_gray(tmp_path / "b.tif").any()


def test_geotiff_fourth_band_is_alpha_only_if_it_has_opaque_regions(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.dstack([PHOTO, NOISE[..., 0]]), **GEOTIFF)
    assert (read_image(path).pixels == PHOTO).all() and (read_gray(path, channel=3) == NOISE[..., 0]).all()
    tifffile.imwrite(path, np.dstack([PHOTO, (X > 9) * np.uint8(255)]), **GEOTIFF)
    assert (read_image(path).pixels == np.where(X[..., None] > 9, PHOTO, 255)).all()


@pytest.mark.parametrize("planarconfig", ["separate", "contig"])
def test_four_measured_channels_are_not_rgba(tmp_path, planarconfig):
    planes = np.stack([*np.moveaxis(PHOTO, 2, 0), NOISE[..., 0]]).astype(np.uint16) * 16
    values = planes if planarconfig == "separate" else np.moveaxis(planes, 0, -1)
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb", planarconfig=planarconfig)
    with pytest.raises(InputError, match=r"4 channels.*--channel"):
        read_image(path)
    assert (read_gray(path, channel=3) == NOISE[..., 0]).all()


@pytest.mark.parametrize(("dtype", "opaque"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("opacity", [X / 127, np.full(X.shape, 0.6)])
def test_premultiplied_tiff_is_composited_once(tmp_path, dtype, opaque, opacity):
    color = np.array([1, 0.2, 0]) * opacity[..., None]
    values = np.dstack([color, opacity]) * opaque + (0 if opaque == 1 else 0.5)
    tifffile.imwrite(tmp_path / "a.tif", values.astype(dtype), photometric="rgb", extrasamples=["assocalpha"])
    assert np.abs(read_image(tmp_path / "a.tif").pixels - 255 * (color + 1 - opacity[..., None])).max() <= 2


@pytest.mark.parametrize(("channel_count", "metadata"), [(2, {}), (5, {}), (2, {"axes": "YXC"})])
def test_channels_last_tiff(tmp_path, channel_count, metadata):
    values = np.dstack([PHOTO, NOISE])[..., :channel_count]
    tifffile.imwrite(path := tmp_path / "a.tif", values, metadata=metadata)
    assert count_frames(path) == 1 and (read_gray(path, channel=channel_count - 1) == values[..., -1]).all()


def test_channels_last_time_series(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([PHOTO, NOISE])[..., :2])
    assert count_frames(path) == 2 and (read_image(Frame(path, 1)).pixels == NOISE * (1, 1, 0)).all()


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("subfiletype", [0, 1])
@pytest.mark.parametrize("steps", [(1, 4), (4, 1), (1, 2, 4)])
def test_thumbnails_and_pyramid_levels_are_not_frames(tmp_path, metadata, subfiletype, steps):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for step in steps:
            values = np.array(Image.fromarray(PHOTO).reduce(step))
            file.write(values, subfiletype=subfiletype * (step > 1), metadata=metadata)
    assert count_frames(path) == 1 and (read_image(path).pixels == PHOTO).all()


def test_smaller_page_with_other_content_is_a_frame(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(PHOTO, metadata=None)
        file.write(NOISE[::2, ::2], metadata=None)
    assert count_frames(path) == 2


def test_full_image_in_a_subifd_of_its_thumbnail(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(PHOTO[::4, ::4], subfiletype=1, subifds=1, metadata=None)
        file.write(PHOTO, metadata=None)
    assert (read_image(path).pixels == PHOTO).all()


def test_aperio_slide_is_one_image(tmp_path):
    header = "Aperio Image Library v12\n"
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(PHOTO, tile=(32, 32), description=header + "128x96|MPP = 0.25", metadata=None)
        file.write(PHOTO[::8, ::8], description=header + "128x96 -> 16x12", metadata=None)
        file.write(PHOTO[::2, ::2], tile=(32, 32), description=header + "128x96 -> 64x48", metadata=None)
        file.write(NOISE[:40, :40], description=header + "label 40x40", metadata=None)
        file.write(NOISE[:30], description=header + "macro 128x30", metadata=None)
    image = read_image(path)
    assert (image.pixels == PHOTO).all() and image.spacing_xy_mm == (0.00025, 0.00025)
