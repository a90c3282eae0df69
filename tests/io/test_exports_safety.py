"""Exports never leak metadata, misalign pixels, interpret names or destroy a user's files."""

import csv
import io
import json
import shutil
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from export_samples import (
    CLASSES,
    SIZE,
    make_complex_result,
    make_photo,
    make_record,
    make_result,
    read_files,
)
from PIL import Image, ImageOps, PngImagePlugin

from masklike.core.errors import InputError, OutputError
from masklike.io.exports import FORMATS, Record, export
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.manifest import MANIFEST_NAME
from masklike.io.exports.names import sanitize_class_names, sanitize_stem
from masklike.io.exports.source_images import encode_source_image
from masklike.io.images import Frame, ReadOptions, read_image

SECRET = "Confidential"
SPECIAL_NAMES = (
    "../x",
    "=cmd|'a'!A1",
    "a\x00\x1b\r\nb",
    "猫",
    '<a b="&">',
    "no",
    "a: #b",
    "$image",
    "background",
    "\udcff",
)


def make_exif(orientation=1):
    tags = Image.Exif()
    tags[0x0112], tags[0x013B] = orientation, SECRET
    return tags


def open_exported_copy(source, reading=None):
    reading = reading or ReadOptions()
    size_hw = read_image(source, reading).size_hw
    _, data = encode_source_image(Record("a", "a", source, make_result(size_hw=size_hw)), reading)
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("name", FORMATS)
def test_exports_contain_no_metadata_or_source_paths(name, tmp_path, output_directory):
    image, text, directory = Image.fromarray(make_photo()), PngImagePlugin.PngInfo(), tmp_path / SECRET
    directory.mkdir()
    text.add_text("Author", SECRET)
    image.save(directory / "a.jpg", exif=make_exif(), comment=SECRET, xmp=SECRET.encode(), progressive=True)
    (directory / "b.jpg").write_bytes((directory / "a.jpg").read_bytes() * 2)  # As phones append previews.
    image.save(directory / "c.png", exif=make_exif(), pnginfo=text)
    image.save(directory / "d.tif", description=SECRET)
    image.save(directory / "e.webp", exif=make_exif())
    assert all(SECRET.encode() in data for data in read_files(directory).values())
    records = [Record(path.name, path.stem, path, make_complex_result()) for path in directory.iterdir()]
    assert export(name, records, CLASSES, output_directory).images == 5
    assert not any(SECRET.encode() in data for data in read_files(output_directory).values())
    assert not any(path.is_symlink() for path in output_directory.rglob("*"))


def test_dicom_exports_pixels_and_spacing_only(tmp_path, output_directory):
    examples = pytest.importorskip("pydicom.examples")
    scan, path = examples.ct.copy(), tmp_path / "scan.dcm"
    scan.save_as(path)
    image = read_image(path)
    result = make_result((np.ones(image.size_hw, bool), "ring"), size_hw=image.size_hw)
    record = Record("scan.dcm", "scan", path, result, image.spacing_xy_mm)
    for name in FORMATS:
        export(name, [record], CLASSES, output_directory / name)
    for tag in (scan.PatientName, scan.InstitutionName, scan.StudyInstanceUID):
        assert not any(str(tag).encode() in data for data in read_files(output_directory).values())
    assert np.array_equal(Image.open(output_directory / "coco/images/scan.png"), image.pixels)
    row = next(csv.DictReader((output_directory / "measurements/objects.csv").read_text().splitlines()))
    assert float(row["width_mm"]) == pytest.approx(scan.Columns * scan.PixelSpacing[1], rel=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_copies_are_upright(orientation, tmp_path):
    Image.fromarray(make_photo()).save(tmp_path / "a.jpg", exif=make_exif(orientation))
    upright, copy = (
        ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")),
        open_exported_copy(tmp_path / "a.jpg"),
    )
    assert copy.size == upright.size and not copy.getexif()
    assert np.abs(np.array(copy, int) - upright).mean() < 1


@pytest.mark.parametrize(
    ("mode", "options", "error"),
    [
        ("RGB", {}, 0),
        ("RGB", {"progressive": True}, 0),
        ("RGB", {"restart_marker_blocks": 1}, 0),
        ("L", {}, 0),
        ("RGB", {"keep_rgb": True}, 3),
        ("CMYK", {}, 3),
    ],
)
def test_jpegs_keep_their_pixels(mode, options, error, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    Image.fromarray(noise // 4 + 60).convert(mode).save(tmp_path / "a.JPG", exif=make_exif(), **options)
    copy = open_exported_copy(tmp_path / "a.JPG")
    assert copy.mode in ("RGB", "L")
    assert np.abs(np.array(copy.convert("RGB"), int) - read_image(tmp_path / "a.JPG").pixels).mean() <= error


def test_copies_equal_the_model_input(tmp_path):
    pages = [Image.fromarray(make_photo()[..., axis].astype(np.uint16) * 12 + 300) for axis in (0, 1)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    copy = np.array(open_exported_copy(Frame(tmp_path / "a.tif", 1)))
    assert np.array_equal(copy, read_image(Frame(tmp_path / "a.tif", 1)).pixels) and np.ptp(copy[0]) > 200
    Image.fromarray(make_photo()).save(tmp_path / "a.jpg")
    green = np.array(open_exported_copy(tmp_path / "a.jpg", ReadOptions(channel=1)), int)
    assert np.abs(green - make_photo()[..., 1:2]).mean() < 3


@pytest.mark.parametrize("name", ["coco", "overlays", "cutouts"])
def test_images_that_are_gone_or_changed_are_listed_and_never_mislabelled(name, records, output_directory):
    records[0].source.unlink()
    Image.new("RGB", SIZE).save(records[2].source)
    good = make_record(records[0].source.parent, "good.png", make_complex_result())
    report = export(name, [*records, good], CLASSES, output_directory)
    assert (report.images, report.objects, report.skipped) == (2, 5, 2)
    files = read_files(output_directory)
    assert [line.split(b",")[0] for line in files["skipped.csv"].splitlines()[1:]] == [
        b"busy.png",
        b"plain.jpg",
    ]
    assert not any("plain" in path or "busy" in path for path in files)
    shutil.rmtree(good.source.parent)
    with pytest.raises(InputError, match="None of the images can be read"):
        export(name, [*records, good], CLASSES, output_directory)
    assert read_files(output_directory) == files


def test_labels_alone_name_the_originals_and_need_no_images(tmp_path, output_directory):
    record = Record("day 1/a.tif", "day 1/a", tmp_path / "gone.tif", make_complex_result())
    export("coco", [record], CLASSES, output_directory, images=False)
    assert list(read_files(output_directory)) == ["annotations.json"]
    assert (
        json.loads((output_directory / "annotations.json").read_text())["images"][0]["file_name"]
        == "day 1/a.tif"
    )


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-1", "@a", "\t=1", "\r=1", " =1", "＝1"])
def test_csv_cells_never_start_a_formula(cell):
    line = encode_csv_row([cell, -1.5, 'a,"b"\n', None]).decode()
    assert next(csv.reader(io.StringIO(line, newline=""))) == [f"'{cell}", "-1.5", 'a,"b"\n', ""]


def test_ordinary_stems_stay_and_others_become_safe_and_distinct():
    for stem in ("a", "día 1/照片.v2", "clip.mp4/000012", "=a&b #1", ".hidden"):
        assert sanitize_stem(stem) == stem
    unsafe_stems = ["../a", "/a", "a\n", "a\r", "a_", "..\\a", "C:a", "\udcff", "猫" * 85, "猫" * 84 + "狗"]
    safe = list(map(sanitize_stem, unsafe_stems))
    assert len(set(safe)) == len(unsafe_stems)
    for stem in safe:
        assert stem.isprintable() and len(stem.encode()) < 245 and not {"", ".."} & set(stem.split("/"))


def test_sanitized_class_names_stay_distinct():
    names = sanitize_class_names(["a:b", "a_b", "a;b", "background"], "[:;]", ["background"])
    assert list(names.values()) == ["a_b_", "a_b", "a_b__", "background_"]


def test_special_names_are_escaped_in_every_format(tmp_path, output_directory):
    source = make_record(tmp_path, "a.png", make_result()).source
    mask = make_complex_result().instances[0].mask
    result = make_result(*[(mask, name) for name in SPECIAL_NAMES], classes=SPECIAL_NAMES)
    records = [Record(f"{name}.png", name, source, result) for name in SPECIAL_NAMES]
    reports = {name: export(name, records, SPECIAL_NAMES, output_directory / name) for name in FORMATS}
    assert {report.images for report in reports.values()} == {len(SPECIAL_NAMES)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "out"]
    assert {path.name for path in output_directory.iterdir()} == set(FORMATS)
    for path, data in read_files(output_directory).items():
        assert path.isprintable()
        if path.endswith(".xml"):
            assert ElementTree.fromstring(data).find(".//a") is None
        if path.endswith(".csv"):
            cells = [cell for row in csv.reader(io.StringIO(data.decode(), newline="")) for cell in row]
            assert "猫" in cells and not any(cell.startswith("=") for cell in cells)
    assert (
        tuple(yaml.safe_load((output_directory / "yolo/data.yaml").read_bytes())["names"].values())
        == SPECIAL_NAMES
    )
    coco = json.loads((output_directory / "coco/annotations.json").read_text("ascii"))
    assert tuple(category["name"] for category in coco["categories"]) == SPECIAL_NAMES
    labelmap = [
        line.split(":")
        for line in (output_directory / "voc/labelmap.txt").read_text("utf-8").splitlines()[1:]
    ]
    assert {len(row) for row in labelmap} == {4} and len({row[0] for row in labelmap}) == len(
        SPECIAL_NAMES
    ) + 1
    assert any("'a: #b'" in loss for loss in reports["voc"].losses)
    for task in json.loads((output_directory / "label-studio/tasks.json").read_text()):
        assert (
            output_directory / "label-studio" / parse_qs(urlsplit(task["data"]["image"]).query)["d"][0]
        ).is_file()


def test_new_export_replaces_previous_and_keeps_user_files(records, tmp_path, output_directory):
    export(
        "yolo",
        [*records, make_record(tmp_path, "old/deep/a.png", make_complex_result())],
        CLASSES,
        output_directory,
    )
    (output_directory / "labels/notes.md").write_text("mine")
    (output_directory / "images/busy.png").unlink()
    export("yolo", records[:2], CLASSES, output_directory)
    export("yolo", records[:2], CLASSES, tmp_path / "fresh")
    assert read_files(output_directory) == read_files(tmp_path / "fresh") | {"labels/notes.md": b"mine"}
    assert not (output_directory / "images/old").exists()


@pytest.mark.parametrize("when", ["before any export", "after an export", "during an export"])
def test_user_file_is_never_overwritten(when, records, output_directory):
    def iter_records_then_edit():
        yield from records
        (output_directory / "busy.json").write_text("corrected")

    output_directory.mkdir()
    if when != "before any export":
        export("labelme", records, CLASSES, output_directory)
    expected = read_files(output_directory) | {"busy.json": b"corrected"}
    source = iter_records_then_edit() if when == "during an export" else list(iter_records_then_edit())
    with pytest.raises(OutputError, match=r"busy\.json .* another directory"):
        export("labelme", source, CLASSES, output_directory)
    assert read_files(output_directory) == expected


def test_files_behind_a_link_are_never_deleted(records, tmp_path, output_directory):
    export("coco", records, CLASSES, output_directory)
    (output_directory / "images").rename(tmp_path / "mine")
    (output_directory / "images").symlink_to(tmp_path / "mine")
    with pytest.raises(OutputError, match="was changed"):
        export("coco", records, CLASSES, output_directory)
    assert len(read_files(tmp_path / "mine")) == 3


@pytest.mark.parametrize(
    "text", ["masklike export 2\n", "masklike export 1\n[", 'masklike export 1\n["../a",0]']
)
def test_invalid_manifest_deletes_nothing(text, records, tmp_path, output_directory):
    output_directory.mkdir()
    (output_directory / MANIFEST_NAME).write_text(text)
    (tmp_path / "a").touch()
    with pytest.raises(OutputError, match="Move or delete"):
        export("masks", records, CLASSES, output_directory)
    assert (tmp_path / "a").exists()


def test_concurrent_export_is_rejected(records, output_directory):
    def iter_records_with_concurrent_export():
        with pytest.raises(OutputError, match="Another export"):
            export("coco", records, CLASSES, output_directory)
        yield from records

    assert export("masks", iter_records_with_concurrent_export(), CLASSES, output_directory).images == 3


def test_unwritable_directory_raises_output_error(records):
    with pytest.raises(OutputError, match="Cannot export to"):
        export("masks", records, CLASSES, records[0].source / "out")
    with pytest.raises(OutputError, match="Cannot export to"):
        export("masks", records, CLASSES, records[0].source)
    assert len(list(records[0].source.parent.iterdir())) == len(records)


@pytest.mark.parametrize("name", FORMATS)
def test_no_absolute_path_is_exported(name, records, tmp_path, output_directory):
    records[0].source.unlink()
    video = Record("a.mp4/000001", "a.mp4/000001", Frame(tmp_path / "a.mp4", 1), records[0].result)
    absolute = replace(records[2], name=str(records[2].source), stem=str(tmp_path / "plain"))
    export(name, [records[0], video, absolute], CLASSES, output_directory)
    for path, data in read_files(output_directory).items():
        assert tmp_path.name not in path and tmp_path.name.encode() not in data


@pytest.mark.parametrize("name", FORMATS)
def test_pillows_pixel_limit_does_not_apply(name, records, output_directory, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert export(name, records, CLASSES, output_directory).images == 3


def test_image_too_wide_for_jpeg_is_listed(records, tmp_path, output_directory):
    wide = make_record(tmp_path, "wide.png", make_result(size_hw=(2, 70_000)))
    assert export("voc", [*records, wide], CLASSES, output_directory).skipped == 1
    assert "wide.png has a side over" in (output_directory / "skipped.csv").read_text()
