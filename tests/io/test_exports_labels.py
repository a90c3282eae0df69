"""Imported labels keep every object and class through an export."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from export_samples import SIZE, make_complex_result, make_masks, make_record, make_result, read_files
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import ndimage

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError
from masklike.core.result import Result
from masklike.io.annotations import read_dataset
from masklike.io.exports import Record, export
from masklike.io.images import Frame

pytestmark = pytest.mark.filterwarnings("error::masklike.core.errors.MasklikeWarning")

DATASET_FORMATS = ("coco", "yolo", "labelme", "voc", "cvat", "label-studio")
FORMATS_WITH_COLORS = ("coco", "voc", "cvat", "label-studio")
DEFINITIONS = (
    ClassDefinition("ring", 41, "#102030"),
    ClassDefinition("speck", 7, "#405060"),
    ClassDefinition("unused", 9),
)


def import_dataset(path):
    dataset = read_dataset(path)
    scores = {definition.name: 1.0 for definition in dataset.classes}
    records = [
        Record(item.image.name, item.image.stem, item.image, Result(item.size_hw, scores, item.instances))
        for item in dataset
    ]
    return dataset.classes, records


def list_objects(records):
    return sorted(
        (record.stem, instance.class_name, instance.box, instance.crop.tobytes())
        for record in records
        for instance in record.result.instances
    )


@st.composite
def draw_dataset(draw, format_name):
    """Return classes that the format can hold, and (mask, class name) pairs for each image."""
    words = st.text("abé猫 #&<'07", min_size=1, max_size=4).map(lambda word: f"x{word}x")
    names = draw(st.lists(words | st.sampled_from(["no", "007"]), min_size=1, max_size=4, unique=True))
    count = len(names)
    any_ids = st.lists(st.integers(0, 999), min_size=count, max_size=count, unique=True)
    ids = draw(
        {
            "coco": any_ids,
            "label-studio": any_ids,
            "yolo": st.permutations(range(count)),
            "cvat": st.just([None] * count),
        }.get(format_name, st.just(range(1, count + 1)))
    )
    values = draw(st.lists(st.integers(1, 0xDFFFFF), min_size=count, max_size=count, unique=True))
    colors = [f"#{value:06x}" if format_name in FORMATS_WITH_COLORS else None for value in values]
    images = []
    # Random label images have touching objects, holes, single pixels and objects in several parts.
    for labels in draw(
        st.lists(
            arrays(np.uint8, (5, 7), elements=st.integers(0, 4), fill=st.nothing()), min_size=1, max_size=2
        )
    ):
        masks = [labels == value for value in np.unique(labels[labels > 0])]
        if format_name == "yolo":  # One polygon cannot hold separate parts exactly.
            components = [ndimage.label(mask, np.ones((3, 3))) for mask in masks]
            masks = [index == value for index, total in components for value in range(1, total + 1)]
        images.append([(mask, draw(st.sampled_from(names))) for mask in masks])
    return tuple(map(ClassDefinition, names, ids, colors, strict=True)), images


@pytest.mark.parametrize("format_name", DATASET_FORMATS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_import_then_export_keeps_every_object_and_class(format_name, data):
    classes, images = data.draw(draw_dataset(format_name))
    other_format = data.draw(st.sampled_from([name for name in DATASET_FORMATS if name != "yolo"]))
    names = [definition.name for definition in classes]
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        records = [
            make_record(root / "in", f"{index}.png", make_result(*objects, classes=names, size_hw=(5, 7)))
            for index, objects in enumerate(images)
        ]
        export(format_name, records, classes, root / "source")
        imported_classes, imported_records = import_dataset(root / "source")
        for name in (format_name, other_format):
            export(name, imported_records, imported_classes, root / name)
            actual_classes, actual_records = import_dataset(root / name)
            assert list_objects(actual_records) == list_objects(records) and len(actual_records) == len(
                records
            )
            assert sorted(definition.name for definition in actual_classes) == sorted(names)
            assert name != format_name or actual_classes == classes


def test_coco_keeps_ids_order_and_unused_classes_and_numbers_new_ones(records, output_directory):
    assert not export(
        "coco", records, [*DEFINITIONS, "new", ClassDefinition("clash", 7)], output_directory
    ).losses
    document = json.loads((output_directory / "annotations.json").read_text())
    assert [category["id"] for category in document["categories"]] == [41, 7, 9, 42, 43]
    assert [entry["category_id"] for entry in document["annotations"]] == [41, 41, 41, 7, 7, 7]


@pytest.mark.parametrize("name", ["yolo", "voc", "labelme"])
def test_ids_that_a_format_cannot_hold_are_reported_and_the_order_is_kept(name, records, output_directory):
    assert any("class ids" in loss for loss in export(name, records, DEFINITIONS, output_directory).losses)
    assert [item.name for item in read_dataset(output_directory).classes] == ["ring", "speck", "unused"]


def test_mask_palette_has_the_ids_and_colors(records, output_directory):
    export("masks", records, DEFINITIONS, output_directory)
    image, masks = Image.open(output_directory / "busy.png"), make_masks()
    assert set(np.array(image)[masks["ring"]]) == {41} and set(np.array(image)[masks["dot"]]) == {7}
    assert np.array(image.convert("RGB"))[masks["dot"]].tolist() == [[0x40, 0x50, 0x60]]
    assert (output_directory / "classes.csv").read_text().split()[1:] == ["41,ring", "7,speck", "9,unused"]


def test_overlay_has_the_class_colors(tmp_path, output_directory):
    record = make_record(tmp_path, "a.png", make_result((np.ones(SIZE, bool), "ring"), classes=["ring"]))
    Image.new("RGB", SIZE[::-1]).save(record.source)
    export("overlays", [record], [ClassDefinition("ring", color="#ff0000")], output_directory)
    assert Image.open(output_directory / "a.jpg").getpixel((28, 20)) == pytest.approx((102, 0, 0), abs=4)


def test_voc_replaces_colors_that_would_merge_classes(records, output_directory):
    classes = [ClassDefinition("ring", color="#000000"), ClassDefinition("speck", color="#800000")]
    (loss,) = export("voc", records, classes, output_directory).losses
    actual_classes, actual_records = import_dataset(output_directory)
    assert "'ring'" in loss and actual_classes[1].color == "#800000" != actual_classes[0].color
    assert list_objects(actual_records) == list_objects(records)


@pytest.mark.parametrize(("name", "class_name"), [("cvat", "background"), ("labelme", "_background_")])
def test_class_with_a_reserved_name_keeps_its_objects(name, class_name, tmp_path, output_directory):
    record = make_record(tmp_path, "a.png", make_complex_result([class_name]))
    (loss,) = export(name, [record], [class_name], output_directory).losses
    assert class_name in loss and len(import_dataset(output_directory)[1][0].result.instances) == 5


def test_overlapping_objects_of_one_class_are_reported_if_lost(tmp_path, output_directory):
    result = make_result((np.ones(SIZE, bool), "ring"), (make_masks()["ring"], "ring"))
    records = [make_record(tmp_path, "a.png", result)]
    assert "objects overlap" in export("instances", records, list(result.scores), output_directory).losses[0]
    assert not export("masks", records, list(result.scores), output_directory).losses


def test_repeated_class_is_rejected(records, output_directory):
    with pytest.raises(InputError, match="'ring' more than once"):
        export("coco", records, [*DEFINITIONS, "ring"], output_directory)


@pytest.fixture(params=[("1", "1"), ("1.jpg", "1.png")], ids=["equal stems", "distinct stems"])
def same_stem_records(request, tmp_path):
    results = [make_result((make_masks()[name], "ring")) for name in ("ring", "block")]
    sources = [make_record(tmp_path / "in", name, make_result()).source for name in ("1.jpg", "1.png")]
    return [
        Record(path.name, stem, path, result)
        for path, stem, result in zip(sources, request.param, results, strict=True)
    ]


@pytest.mark.parametrize("name", DATASET_FORMATS)
def test_images_with_one_stem_keep_their_own_labels(name, same_stem_records, output_directory):
    export(name, same_stem_records, ["ring"], output_directory)
    records = import_dataset(output_directory)[1]
    assert len({record.source for record in records}) == 2
    boxes = {record.name.startswith("1.png"): record.result.instances[0].box for record in records}
    assert [boxes[False], boxes[True]] == [record.result.instances[0].box for record in same_stem_records]


@pytest.mark.parametrize("images", [True, False])
def test_yolo_trainer_finds_distinct_labels_for_one_stem(images, same_stem_records, output_directory):
    report = export("yolo", same_stem_records, ["ring"], output_directory, images=images)
    files = read_files(output_directory)
    listed = (files["train.txt"] + files["val.txt"]).decode().split()
    labels = [files[path.replace("./images/", "labels/").rpartition(".")[0] + ".txt"] for path in listed]
    assert len(set(labels)) == 2
    assert any("renamed copy" in loss for loss in report.losses) != images


@pytest.mark.parametrize("clip_count", [2, 12])
def test_no_clip_is_in_both_splits(clip_count, tmp_path, output_directory):
    names = [(f"{clip}.mp4", index) for index in range(12) for clip in range(clip_count)]
    result = make_result((make_masks()["block"], "ring"))
    records = [
        Record(f"{clip}/{i:06}", f"{clip}/{i:06}", Frame(tmp_path / clip, i), result) for clip, i in names
    ]
    report = export("yolo", records, ["ring"], output_directory, images=False)
    config = yaml.safe_load((output_directory / "data.yaml").read_text())
    train, val = (
        {Path(line).parent for line in (output_directory / config[split]).read_text().split()}
        for split in ("train", "val")
    )
    assert not train & val and len(train | val) == clip_count
    assert val and not report.losses
