"""Each format's content, read back without masklike."""

import base64
import csv
import io
import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from export_samples import (
    CLASSES,
    SIZE,
    make_complex_result,
    make_masks,
    make_photo,
    make_record,
    make_result,
    read_files,
)
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from masklike.core.errors import InputError, OutputError
from masklike.core.result import Instance, Result
from masklike.io.exports import FORMATS, export
from masklike.io.exports.rasters import encode_instance_labels, encode_mask_png
from masklike.io.rle import decode_brush, decode_cvat


def open_image(data):
    return Image.open(io.BytesIO(data))


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_bytes().decode(), newline="")))


def make_single_pixel_result(count, classes):
    size = (count // 100 + 1, 100)
    instances = (
        Instance(classes[i % len(classes)], 0.5, (x, y, x + 1, y + 1), np.ones((1, 1), bool), size)
        for i, (y, x) in enumerate(divmod(i, 100) for i in range(count))
    )
    return Result(size, dict.fromkeys(classes, 0.5), tuple(instances))


def test_one_class_is_black_and_white():
    result = make_complex_result(["thing"])
    image = open_image(encode_mask_png(result))
    assert image.mode == "L"
    assert np.array_equal(image, result.mask * 255)


@pytest.mark.parametrize(("count", "mode"), [(2, "P"), (255, "P"), (300, "I;16")])
def test_several_classes_are_numbered_from_one(count, mode):
    image = open_image(
        encode_mask_png(make_single_pixel_result(count, [f"class {index}" for index in range(count)]))
    )
    assert image.mode == mode
    assert np.array(image).ravel()[: count + 1].tolist() == [*range(1, count + 1), 0]
    assert len(image.convert("RGB" if mode == "P" else "I").getcolors(999)) == count + 1


@pytest.mark.parametrize("count", [0, 1, 300])
def test_label_images_have_16_bits_and_keep_touching_objects_apart(count):
    image = open_image(encode_instance_labels(make_single_pixel_result(count, ["cell"]))[1])
    assert image.mode == "I;16"
    assert np.array(image).ravel()[: count + 1].tolist() == [*range(1, count + 1), 0]


def test_nested_instance_stays_visible_and_overlap_is_reported(tmp_path, output_directory):
    whole, part = np.ones(SIZE, bool), make_masks()["ring"]
    records = [make_record(tmp_path, "a.png", make_result((whole, "ring"), (part, "speck")))]
    for name, path in [("masks", "a.png"), ("instances", "a.png"), ("voc", "SegmentationClass/a.png")]:
        (loss,) = export(name, records, CLASSES, output_directory).losses
        assert "In 1 image, classes overlap" in loss
        assert np.array_equal(Image.open(output_directory / path), 1 + part)
    assert not export("class-masks", records, CLASSES, output_directory).losses
    assert np.array_equal(Image.open(output_directory / "1_ring/a.png"), whole * 255)
    assert np.array_equal(Image.open(output_directory / "2_speck/a.png"), part * 255)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reports_counts_and_is_deterministic(name, records, output_directory, tmp_path):
    report = export(name, iter(records), CLASSES, output_directory)
    assert (report.images, report.objects, report.skipped) == (3, 6, 0)
    assert bool(report.losses) == (name in ("yolo", "geotiff", "geotiff-instances", "geojson"))
    files = read_files(output_directory)
    assert name == "cutouts" or any("empty" in path or b"empty" in data for path, data in files.items())
    export(name, records, CLASSES, tmp_path / "again")
    assert read_files(tmp_path / "again") == files
    assert export(name, [], CLASSES, output_directory).images == 0


def test_cutouts_hold_nothing_outside_the_mask(records, output_directory):
    export("cutouts", records, CLASSES, output_directory)
    assert len(read_files(output_directory)) == 6
    ring = records[0].result.instances[0]
    cutout = np.array(Image.open(output_directory / "1_ring/busy_1.png"))
    assert np.array_equal(cutout[..., 3], ring.crop * 255)
    assert np.array_equal(cutout[..., :3], make_photo()[ring.window] * ring.crop[..., None])


def test_measurements(tmp_path, output_directory):
    mask = np.zeros(SIZE, bool)
    mask[10:14, 20:26] = True
    result = make_result((mask, "speck"))
    records = [
        make_record(tmp_path, "scan.png", result, spacing_xy_mm=(0.5, 0.0002)),
        make_record(tmp_path, "photo.png", result),
        make_record(tmp_path, "empty.png", make_result()),
    ]
    export("measurements", records, CLASSES, output_directory)
    lines = (output_directory / "objects.csv").read_text().splitlines()[1:]
    assert [",".join(line.split(",")[:16]) for line in lines] == [
        "scan.png,1,speck,0.9,24,20,10,26,14,23.0,12.0,0.0024,3.0,0.0008,11.5,0.0024",
        "photo.png,1,speck,0.9,24,20,10,26,14,23.0,12.0,,,,,",
    ]
    totals = read_csv_rows(output_directory / "images.csv")
    assert [row["objects"] for row in totals] == list("010100")
    assert [row["area_mm2"] for row in totals] == ["0.0", "0.0024", "", "", "", ""]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("name", ["coco", "coco-polygons"])
def test_pycocotools_reads_the_same_masks_and_scores_them_as_perfect(name, records, output_directory):
    export(name, records, CLASSES, output_directory)
    coco = COCO(output_directory / "annotations.json")
    for image, record in zip(coco.dataset["images"], records, strict=True):
        assert Image.open(output_directory / "images" / image["file_name"]).size == (
            image["width"],
            image["height"],
        )
        for actual, instance in zip(coco.imgToAnns[image["id"]], record.result.instances, strict=True):
            assert np.array_equal(coco.annToMask(actual), instance.mask)
            assert actual["bbox"] == list(cv2.boundingRect(instance.mask.astype(np.uint8)))
            assert (actual["iscrowd"], actual["area"]) == (0, instance.area)
            assert coco.cats[actual["category_id"]]["name"] == instance.class_name
            assert isinstance(actual["segmentation"], dict if name == "coco" else list)
    evaluator = COCOeval(coco, COCO(output_directory / "annotations.json"), "segm")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert evaluator.stats[0] == pytest.approx(1)


@pytest.mark.parametrize("to_pixel", [np.floor, np.round])
def test_yolo_rows_paint_the_masks(to_pixel, records, output_directory):
    export("yolo", records, CLASSES, output_directory)
    assert (output_directory / "labels/empty.txt").read_text() == ""
    rows = [line.split() for line in (output_directory / "labels/busy.txt").read_text().splitlines()]
    assert [row[0] for row in rows] == list("00011")
    for row, (name, mask) in zip(rows, make_masks().items(), strict=True):
        points = np.array(row[1:], float).reshape(-1, 2)
        assert len(points) >= 3 and 0 <= points.min() <= points.max() <= 1
        rasterized = cv2.fillPoly(
            np.zeros(SIZE, np.uint8), [to_pixel(points * SIZE[::-1]).astype(np.int32)], 1
        )
        assert rasterized[mask].all()
        assert rasterized[~mask].sum() == (4 if name == "split" else 0)


def test_yolo_label_paths_mirror_image_paths(tmp_path, output_directory):
    names = [
        f"{directory}{index}.png"
        for directory in ("", "images/", "images_/", "a/images/")
        for index in range(5)
    ]
    export(
        "yolo",
        [make_record(tmp_path / "in", name, make_complex_result()) for name in names],
        CLASSES,
        output_directory,
    )
    data = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert data["names"] == {0: "ring", 1: "speck"}
    train, val = (
        set((output_directory / data[split]).read_text().splitlines()) for split in ("train", "val")
    )
    assert (len(train), len(val), len(train | val)) == (18, 2, 20)
    for line in train | val:
        label = "/labels/".join(line.rsplit("/images/", 1)).replace(".png", ".txt")
        assert (output_directory / line).is_file() and (output_directory / label).read_text()


def test_yolo_with_one_image_validates_on_the_training_list(records, output_directory):
    export("yolo", records[:1], CLASSES, output_directory)
    data = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert (
        (output_directory / data["train"]).read_text()
        == (output_directory / data["val"]).read_text()
        == "./images/busy.png\n"
    )


def test_labelme_shapes_paint_the_masks(records, output_directory):
    export("labelme", records, CLASSES, output_directory)
    content = json.loads((output_directory / "busy.json").read_text())
    assert Image.open(output_directory / content["imagePath"]).size == (
        content["imageWidth"],
        content["imageHeight"],
    )
    assert [shape["shape_type"] for shape in content["shapes"]] == ["mask", "polygon", "mask", "mask", "mask"]
    for shape, mask in zip(content["shapes"], make_masks().values(), strict=True):
        canvas = Image.new("L", SIZE[::-1])
        if shape["shape_type"] == "polygon":
            ImageDraw.Draw(canvas).polygon(list(map(tuple, shape["points"])), fill=255, outline=255)
        else:
            (left, top), (right, bottom) = shape["points"]
            canvas.paste(open_image(base64.b64decode(shape["mask"])), (left, top, right + 1, bottom + 1))
        assert np.array_equal(canvas, mask * 255)


def test_voc_layout(records, output_directory):
    export("voc", records, CLASSES, output_directory)
    assert (output_directory / "labelmap.txt").read_text().splitlines()[1:] == [
        "background:0,0,0::",
        "ring:128,0,0::",
        "speck:0,128,0::",
    ]
    split_stems = [
        (output_directory / f"ImageSets/Segmentation/{split}.txt").read_text().split()
        for split in ("train", "val")
    ]
    assert split_stems == [["busy", "empty"], ["plain"]]
    result = records[0].result
    assert Image.open(output_directory / "JPEGImages/busy.jpg").format == "JPEG"
    classes, objects = (
        Image.open(output_directory / f"Segmentation{kind}/busy.png") for kind in ("Class", "Object")
    )
    assert np.array_equal(classes, result.mask_of("ring") + 2 * result.mask_of("speck"))
    assert np.array_equal(objects, sum(n * instance.mask for n, instance in enumerate(result.instances, 1)))
    box = ElementTree.parse(output_directory / "Annotations/busy.xml").find("object/bndbox")
    assert [int(edge.text) for edge in box] == [4, 3, 25, 20]


def test_label_overflow_is_reported(tmp_path, output_directory):
    record = make_record(tmp_path, "many.png", make_single_pixel_result(255, ["cell"]))
    (loss,) = export("voc", [record], ["cell"], output_directory).losses
    assert "254 objects" in loss and not (output_directory / "SegmentationObject").exists()
    with pytest.raises(OutputError, match="254 classes"):
        export("voc", [], list(map(str, range(255))), output_directory)


def test_cvat_masks(records, output_directory):
    export("cvat", records, CLASSES, output_directory)
    root = ElementTree.parse(output_directory / "annotations.xml")
    assert tuple(name.text for name in root.iterfind("meta/task/labels/label/name")) == CLASSES
    for image, record in zip(root.iterfind("image"), records, strict=True):
        assert (output_directory / "images" / image.get("name")).is_file()
        for mask, instance in zip(image, record.result.instances, strict=True):
            left, top, width, height = (int(mask.get(key)) for key in ("left", "top", "width", "height"))
            assert (left, top, left + width, top + height) == instance.box
            assert np.array_equal(decode_cvat(mask.get("rle").split(","), (height, width)), instance.crop)


def test_label_studio_tasks(records, output_directory):
    export("label-studio", records, CLASSES, output_directory)
    for task, record in zip(json.loads((output_directory / "tasks.json").read_text()), records, strict=True):
        assert (output_directory / task["data"]["image"].removeprefix("/data/local-files/?d=")).is_file()
        (prediction,) = task["predictions"]
        assert prediction["score"] == record.result.score
        for region, instance in zip(prediction["result"], record.result.instances, strict=True):
            assert np.array_equal(decode_brush(region["value"]["rle"], SIZE), instance.mask)
            assert region["value"]["brushlabels"] == [instance.class_name]


def test_unknown_formats_and_classes_are_refused(records, output_directory):
    with pytest.raises(InputError, match="Choose one of: masks"):
        export("jpeg", records, CLASSES, output_directory)
    with pytest.raises(InputError, match="Unknown class 'speck'"):
        export("coco", records, ["ring"], output_directory)
