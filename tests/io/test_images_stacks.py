"""TIFF, DICOM and video."""

from concurrent.futures import ThreadPoolExecutor

import av
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import uid

from masklike.core.errors import InputError
from masklike.io.images import Frame, ReadOptions, count_frames, is_image_file, read_image

GRAY = np.add.outer(np.arange(24), 3 * np.arange(32)).astype(np.uint8) + 20
COLOR = np.dstack([GRAY, GRAY[::-1], GRAY[:, ::-1]])
GRAY_12BIT = GRAY.astype(np.uint16) * 16


def read_gray(source, **options):
    return read_image(source, ReadOptions(**options)).pixels[..., 0]


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (GRAY_12BIT, {"byteorder": ">"}),
        (GRAY_12BIT, {"compression": "lzw", "predictor": True}),
        (GRAY_12BIT, {"bitspersample": 12}),
        (GRAY_12BIT, {"tile": (16, 16), "bigtiff": True, "compression": "zlib"}),
        (GRAY_12BIT.astype(np.int32), {"metadata": None}),
        (GRAY / np.float32(255), {"imagej": True}),
        (GRAY / 255, {"ome": True}),
        (255 - GRAY, {"photometric": "miniswhite"}),
    ],
)
def test_tiff_encodings(tmp_path, values, settings):
    tifffile.imwrite(tmp_path / "a.tif", values, **settings)
    assert (read_gray(tmp_path / "a.tif") == GRAY).all()


def test_planar_and_jpeg_color_tiff(tmp_path):
    planes = np.moveaxis(COLOR, 2, 0).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "b.tif", COLOR, compression="jpeg")
    assert (read_image(tmp_path / "a.tif").pixels == COLOR).all()
    assert np.abs(read_image(tmp_path / "b.tif").pixels.astype(int) - COLOR).mean() < 3


@pytest.mark.parametrize(
    ("axes", "settings"),
    [
        ("ZCYX", {"imagej": True}),
        ("ZCYX", {"imagej": True, "truncate": True}),
        ("CZYX", {"ome": True}),
        ("TCYX", {}),
    ],
)
def test_channel_and_page_of_a_hyperstack(tmp_path, axes, settings):
    stack = np.array([[GRAY_12BIT + 16 * (10 * page + channel) for channel in range(5)] for page in range(2)])
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, stack.swapaxes(0, 1) if axes[0] == "C" else stack, metadata={"axes": axes}, **settings
    )
    assert count_frames(path) == 2 and count_frames(path, ReadOptions(page=1)) == 1
    assert (read_gray(path, page=1, channel=3) == GRAY + 13).all()
    assert (read_gray(Frame(path, 0), channel=4) == GRAY + 4).all()
    for options, remedy in [
        ({"channel": 0}, "--page"),
        ({"channel": 0, "page": 2}, "0 to 1 with --page"),
        ({"page": 0}, "5 channels.*--channel"),
        ({"page": 0, "channel": 5}, "0 to 4 with --channel"),
        ({"page": 0, "max_frames": 1}, "--max-frames"),
    ]:
        with pytest.raises(InputError, match=remedy):
            read_gray(path, **options)


def test_channels_are_scaled_independently(tmp_path):
    stack = np.stack([GRAY + np.uint16(300), GRAY * np.uint16(99)])
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "CYX"})
    assert np.ptp(read_image(tmp_path / "a.tif").pixels, axis=(0, 1)).tolist() == [255, 255, 0]


@pytest.mark.parametrize("metadata", [None, {}])
def test_page_order_is_preserved_and_thumbnails_are_skipped(tmp_path, metadata):
    pages = [GRAY, GRAY.T, GRAY + 1]
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for page in pages:
            file.write(page, metadata=metadata)
        file.write(GRAY[::4, ::4], subfiletype=1, metadata=metadata)
    assert count_frames(path) == 3
    assert all((read_gray(Frame(path, index)) == page).all() for index, page in enumerate(pages))
    with pytest.raises(InputError, match="--page"):
        read_gray(Frame(path, 0), channel=1)


def test_modified_tiff_is_reopened_and_truncated_tiff_is_rejected(tmp_path):
    for count in (5, 6):
        tifffile.imwrite(
            path := tmp_path / "a.tif",
            np.stack([GRAY + count] * count),
            imagej=True,
            metadata={"axes": "ZYX"},
        )
        assert (read_gray(Frame(path, 0)) == GRAY + count).all()
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="truncated"):
        count_frames(path)


@pytest.mark.parametrize(
    ("settings", "spacing"),
    [
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": "um"}}, (0.0005, 0.00025)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 2}}, (0.0005, 0.002)),
        ({"imagej": True, "resolution": (254, 127), "metadata": {"unit": "inch"}}, (0.1, 0.2)),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "mm", "yunit": "um"}}, (0.5, 0.0005)),
        *(
            ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": unit}}, (0.0005, 0.0005))
            for unit in ("micrometer", "Micrometres", "microns", r"\u00B5m")
        ),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "pixel"}}, None),
        (
            {"ome": True, "metadata": {"PhysicalSizeX": 5, "PhysicalSizeXUnit": "Å", "PhysicalSizeY": 2}},
            (5e-7, 0.002),
        ),
        ({"resolution": (72, 72)}, None),
        ({"ome": True}, None),
    ],
)
def test_tiff_spacing(tmp_path, settings, spacing):
    tifffile.imwrite(tmp_path / "a.tif", GRAY_12BIT, **settings)
    assert read_image(tmp_path / "a.tif").spacing_xy_mm == pytest.approx(spacing)


def make_dataset(**tags):
    data = pydicom.Dataset()
    data.update(tags)
    return data


def write_dicom(path, values, photometric="MONOCHROME2", *, syntax=None, encode=None, **tags):
    data = make_dataset(SOPClassUID=uid.SecondaryCaptureImageStorage, PatientName="Private^Name")
    data.set_pixel_data(values, photometric, 8 * values.itemsize)
    data.update(tags)
    if encode:
        data.file_meta.TransferSyntaxUID = syntax
        data.PixelData = pydicom.encaps.encapsulate([bytes(encode(values))])
    elif syntax:
        data.compress(syntax)
    data.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_is_rescaled_then_windowed_then_inverted(tmp_path, photometric):
    stored = np.array([[0, 450, 475, 550, 2000]], np.int16)  # -1000, -100, -50, 100 and 3000 once rescaled.
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [28, 500], "WindowWidth": [256, 9]}
    path = write_dicom(tmp_path / "a.dcm", stored, photometric, PixelSpacing=[0.5, 2], **tags)

    def apply_polarity(levels):
        return [255 - level for level in levels] if photometric == "MONOCHROME1" else levels

    assert read_gray(path)[0].tolist() == apply_polarity([0, 0, 50, 200, 255])
    assert read_gray(path, intensity_range=(-110, 145))[0].tolist() == apply_polarity([0, 10, 60, 210, 255])
    assert read_image(path).spacing_xy_mm == (2, 0.5)


def test_ct_without_window_uses_default_window(tmp_path):
    for max_value in (1101, 2903):
        stored = np.array([[25, 1424, max_value]], np.int16)
        path = write_dicom(tmp_path / "a.dcm", stored, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024)
        assert read_gray(path)[0, :2].tolist() == [0, 178]


def test_dicom_lookup_table_and_sigmoid(tmp_path):
    stored = np.array([[10, 11, 12]], np.uint16)
    table = make_dataset(LUTDescriptor=[3, 10, 8])
    table.add_new("LUTData", "US", [0, 200, 255])
    assert read_gray(write_dicom(tmp_path / "a.dcm", stored, VOILUTSequence=[table])).tolist() == [
        [0, 200, 255]
    ]
    path = write_dicom(tmp_path / "b.dcm", stored, VOILUTFunction="SIGMOID", WindowCenter=11, WindowWidth=4)
    assert read_gray(path).tolist() == [[69, 128, 186]]


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, None),
        (
            uid.JPEGLosslessSV1,
            lambda a: imagecodecs.jpeg8_encode(a, lossless=True, bitspersample=8 * a.itemsize),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True)),
    ],
)
def test_compressed_dicom(tmp_path, syntax, encode):
    assert (
        read_gray(write_dicom(tmp_path / "a.dcm", GRAY_12BIT, syntax=syntax, encode=encode)) == GRAY
    ).all()
    path = write_dicom(tmp_path / "b.dcm", COLOR, "RGB", syntax=syntax, encode=encode)
    assert (read_image(path).pixels == COLOR).all()


def test_enhanced_dicom_has_a_rescale_for_each_frame(tmp_path):
    path = write_dicom(
        tmp_path / "a.dcm",
        np.stack([GRAY, GRAY]).astype(np.uint16),
        PerFrameFunctionalGroupsSequence=[
            make_dataset(
                PixelValueTransformationSequence=[make_dataset(RescaleSlope=1, RescaleIntercept=shift)]
            )
            for shift in (0, 7)
        ],
        SharedFunctionalGroupsSequence=[
            make_dataset(
                FrameVOILUTSequence=[make_dataset(WindowCenter=128, WindowWidth=256)],
                PixelMeasuresSequence=[make_dataset(PixelSpacing=[3, 3])],
            )
        ],
    )
    assert count_frames(path) == 2 and read_image(Frame(path, 1)).spacing_xy_mm == (3, 3)
    assert (read_gray(Frame(path, 0)) == GRAY).all() and (read_gray(path, page=1) == GRAY + 7).all()


def test_dicom_is_detected_without_suffix_and_errors_omit_patient_name(tmp_path):
    for name in ("IM0001", "1.2.840.113619.77"):
        path = write_dicom(tmp_path / name, GRAY_12BIT)
        assert is_image_file(path) and (read_gray(path) == GRAY).all()
    (tmp_path / "README").write_text("words " * 50)
    assert not is_image_file(tmp_path / "README") and not is_image_file(
        write_dicom(tmp_path / "DICOMDIR", GRAY_12BIT)
    )
    content = path.read_bytes()
    for size in (140, 500, len(content) - 100):
        path.write_bytes(content[:size])
        with pytest.raises(InputError) as caught:
            read_image(path)
        assert "Private" not in str(caught.value)


def write_video(path, codec, count=60, rotation=0):
    """Frame i is the gray level 4 i, beside a white corner."""
    with av.open(path, "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        stream = file.add_stream(codec, 25, width=64, height=48)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.gop_size = 12
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(count):
            pixels = np.full((48, 64, 3), 4 * index, np.uint8)
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.MP4", "h264"),
        ("a.mkv", "h264"),
        ("a.avi", "h264"),
        ("a.avi", "mjpeg"),
        ("a.mts", "h264"),
        ("a.mpg", "mpeg2video"),
    ],
)
def test_video_frames_are_the_same_in_any_order(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec)
    assert count_frames(path) == 60
    random_access = {index: read_gray(Frame(path, index)) for index in (59, 13, 58, 0, 47, 2, 24)}
    in_order = [read_gray(Frame(path, index)) for index in range(60)]
    assert np.abs(np.array(in_order)[:, 40, 40] - np.arange(0, 240, 4)).mean() < 2
    assert all((pixels == in_order[index]).all() for index, pixels in random_access.items())
    assert (read_gray(path, page=50) == in_order[50]).all()


def test_concurrent_reads_of_adjacent_frames_decode_once(tmp_path, monkeypatch):
    path, opened, real_open = write_video(tmp_path / "a.avi", "h264"), [], av.open  # Not seekable.
    monkeypatch.setattr(av, "open", lambda *a, **k: opened.append(a) or real_open(*a, **k))
    order = np.arange(60).reshape(-1, 3)[:, ::-1].tolist()
    with ThreadPoolExecutor(3) as pool:
        levels = [
            list(pool.map(lambda index: int(read_gray(Frame(path, index))[40, 40]), indices))
            for indices in order
        ]
    assert np.abs(np.array(levels) - 4 * np.array(order)).mean() < 2
    assert len(opened) == 2  # Once to list the frames, once to decode them.


def test_a_portrait_video_is_upright(tmp_path):
    path = write_video(tmp_path / "a.mov", "h264", count=1, rotation=-90)
    pixels = read_gray(path)
    assert pixels.shape == (64, 48) and pixels[4, -4] > 240


def test_truncated_or_misnamed_video_is_rejected(tmp_path):
    path = write_video(tmp_path / "a.mp4", "h264")
    with pytest.raises(InputError, match="--max-frames"):
        count_frames(path, ReadOptions(max_frames=59))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "cut.mp4").write_bytes(path.read_bytes()[:-203])
    Image.fromarray(GRAY).save(tmp_path / "photo.mp4", "BMP")
    for name in ("list.mp4", "cut.mp4", "photo.mp4"):
        with pytest.raises(InputError, match=name):
            count_frames(tmp_path / name)
