"""Input metadata never reaches the outputs, for every input format, report and export format."""

import json
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom.examples
import pytest
import tifffile
from batch_support import read_file_tree, write_video
from PIL import Image, PngImagePlugin

from masklike.cli import main
from masklike.io.exports import FORMATS
from masklike.io.images import Frame, read_image

SECRET = "Confidential"
PIXELS = np.dstack(np.broadcast_arrays(4 * np.arange(64), 5 * np.arange(48)[:, None], 90)).astype(np.uint8)


def write_tagged_files(directory):
    directory.mkdir()
    image, exif, png_info = Image.fromarray(PIXELS), Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x013B] = SECRET
    png_info.add_text("Author", SECRET)
    image.save(directory / "plain.jpg", exif=exif, comment=SECRET, xmp=SECRET.encode())
    image.save(directory / "drawing.png", exif=exif, pnginfo=png_info)
    exif[0x0112] = 6
    image.save(directory / "rotated.jpg", exif=exif)
    pillow_heif.from_pillow(image).save(directory / "phone.heic", exif=exif.tobytes(), quality=90)
    tifffile.imwrite(
        directory / "slide.tif", PIXELS[..., 0] * np.uint16(9), description=SECRET, metadata=None
    )
    scan = pydicom.examples.ct.copy()
    scan.update(dict.fromkeys(("PatientName", "PatientID", "InstitutionName", "StudyDescription"), SECRET))
    scan.save_as(directory / "scan.dcm")
    (directory / "cut.dcm").write_bytes((directory / "scan.dcm").read_bytes()[:-999])
    write_video(directory / "clip.mp4", [PIXELS, 255 - PIXELS], title=SECRET)
    assert all(SECRET.encode() in path.read_bytes() for path in directory.iterdir())


@pytest.fixture(scope="module")
def run_root(tmp_path_factory, tiny_flags):
    """A directory with the inputs in `in` and a finished run in `out`."""
    run_root = tmp_path_factory.mktemp("tagged")
    write_tagged_files(run_root / "in")
    command_line = (
        "segment in --box in/scan.dcm 30,30,90,90 --box in/plain.jpg 9,9,40,40 --stages in/scan.dcm -o out"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(run_root)
        assert (
            main([*command_line.split(), "--min-score", "0", "--overlays", "--export", *FORMATS, *tiny_flags])
            == 1
        )
    return run_root


def test_no_output_file_contains_input_metadata(run_root):
    files = read_file_tree(run_root / "out")
    assert {"examples.jpg", "stages.png", "contact-sheet.jpg", "overlays/scan.jpg"} < files.keys()
    assert {name.split("/")[1] for name in files if name.startswith("exports/")} == set(FORMATS)
    assert [name for name, data in files.items() if SECRET.encode() in data] == []
    for name in files:
        if Path(name).suffix in (".png", ".jpg"):  # These formats may compress text.
            with Image.open(run_root / "out" / name) as image:
                assert not image.getexif() and SECRET not in repr(image.info), name


@pytest.mark.parametrize("stem", ["phone", "clip.mp4/000000", "clip.mp4/000001"])
def test_heic_and_video_frames_are_exported_as_upright_jpegs(run_root, stem):
    source = run_root / "in/phone.heic" if stem == "phone" else Frame(run_root / "in/clip.mp4", int(stem[-1]))
    pixels, exports = read_image(source).pixels, run_root / "out/exports"
    assert pixels.shape == ((64, 48, 3) if stem == "phone" else (48, 64, 3))
    for directory in (
        "coco/images",
        "yolo/images",
        "labelme",
        "voc/JPEGImages",
        "cvat/images",
        "label-studio/images",
    ):
        assert np.abs(np.array(Image.open(exports / directory / f"{stem}.jpg"), int) - pixels).mean() < 2
    for directory in ("masks", "instances", "voc/SegmentationClass"):
        assert np.shape(Image.open(exports / directory / f"{stem}.png")) == pixels.shape[:2]
    assert (exports / f"yolo/labels/{stem}.txt").read_text().startswith("0 ")
    coco_images = json.loads((exports / "coco/annotations.json").read_text())["images"]
    assert [
        (coco_image["height"], coco_image["width"])
        for coco_image in coco_images
        if coco_image["file_name"] == f"{stem}.jpg"
    ] == [pixels.shape[:2]]
