"""Format details that decide which pixels, classes and images an annotation file means."""

import json

import numpy as np
import pytest
from annotation_samples import (
    BOX,
    LEFT,
    OUTLINE,
    PIXEL_OUTLINES,
    RIGHT,
    H,
    W,
    encode_base64_png,
    make_coco_document,
    make_labelme_document,
    write_file,
    write_image,
)
from export_samples import CLASSES, make_sample_records
from PIL import Image

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, MasklikeWarning
from masklike.io import annotations
from masklike.io.annotations import documents, files, read_annotations, read_dataset
from masklike.io.exports import FORMATS, export

pytestmark = pytest.mark.filterwarnings("error::masklike.core.errors.MasklikeWarning")

BOX_ROW = "0 0.2 0.35 0.2 0.3"
POLYGON = {"points": (OUTLINE / (W, H) * 100).tolist(), "polygonlabels": ["cell"]}
HOLE = np.zeros((H, W), bool)
HOLE[10:14, 7:11] = True


def get_relative_images(items, directory):
    return [item.image.relative_to(directory).as_posix() for item in items]


def make_task(data, *results, **overrides):
    return {"data": data, "annotations": [{"result": list(results)}]} | overrides


def write_yolo_splits(directory, template):
    for split in ("test", "train", "val"):
        write_image(directory / template.format(kind="images", split=split) / "a.png")
        write_file(directory / template.format(kind="labels", split=split) / "a.txt", BOX_ROW)


@pytest.mark.parametrize(
    "hole", [("polygon", [[7, 10], [10, 10], [10, 13], [7, 13]]), ("rectangle", [[7, 10], [10, 13]])]
)
def test_labelme_background_erases_only_earlier_shapes(tmp_path, hole):
    write_image(tmp_path / "a.jpg")
    shapes = [
        ("below", "polygon", PIXEL_OUTLINES[0]),
        ("_background_", *hole),
        ("above", "polygon", PIXEL_OUTLINES[0]),
    ]
    write_file(tmp_path / "a.json", make_labelme_document(*shapes))
    below, above = read_annotations(tmp_path)
    assert np.array_equal(below.mask, LEFT & ~HOLE) and np.array_equal(above.mask, LEFT)
    assert np.array_equal(read_annotations(tmp_path, classes=["below"])[0].mask, below.mask)
    assert [definition.name for definition in read_dataset(tmp_path).classes] == ["below", "above"]


@pytest.mark.parametrize(("z_order", "expected"), [(2, LEFT & ~HOLE), (-1, LEFT)])
def test_cvat_background_erases_by_z_order(tmp_path, z_order, expected):
    write_image(tmp_path / "images/a.jpg")
    write_file(
        tmp_path / "annotations.xml",
        f"""<annotations><image name="a.jpg">
        <box label="background" xtl="7" ytl="10" xbr="11" ybr="14" z_order="{z_order}"/>
        <polygon label="washer" points="5,8;15,8;15,20;5,20" z_order="1"/></image></annotations>""",
    )
    (example,) = read_annotations(tmp_path)
    assert np.array_equal(example.mask, expected)


def test_grouped_shapes_are_one_instance_and_others_stay_apart(tmp_path):
    write_image(tmp_path / "a.jpg")
    document = make_labelme_document(*[("a", "polygon", outline) for outline in PIXEL_OUTLINES * 2])
    document["shapes"][0]["group_id"] = document["shapes"][1]["group_id"] = 0
    polygons = "".join(
        f'<polygon label="a" points="{x},8;{x + 10},8;{x + 10},20;{x},20" {group}/>'
        for group in ('group_id="3"', "")
        for x in (5, 30)
    )
    cvat = f'<annotations><image name="a.jpg">{polygons}</image></annotations>'
    for file in (write_file(tmp_path / "a.json", document), write_file(tmp_path / "a.xml", cvat)):
        (image,) = read_dataset(file)
        assert np.array_equal([instance.mask for instance in image.instances], [LEFT | RIGHT, LEFT, RIGHT])


@pytest.mark.parametrize(
    ("corners", "expected_box"),
    [
        ([[4.6, 7.7], [13.4, 18.4]], BOX),
        ([[4.5, 7.5], [13.5, 18.5]], (4, 8, 14, 20)),
        ([[5, 8], [12, 17]], (5, 8, 13, 18)),
        ([[-2.6, -0.6], [6.4, 10.4]], (0, 0, 7, 11)),
    ],
)
def test_labelme_mask_position(tmp_path, corners, expected_box):
    write_image(tmp_path / "a.jpg")
    document = make_labelme_document(("a", "mask", corners))
    document["shapes"][0]["mask"] = encode_base64_png(np.ones((12, 10), np.uint8))
    (image,) = read_dataset(write_file(tmp_path / "a.json", document))
    assert image.instances[0].box == expected_box


def test_unusable_shapes_and_files_are_named_and_the_rest_is_read(tmp_path):
    write_image(tmp_path / "a.jpg")
    shapes = [("plate", "quadrilateral", PIXEL_OUTLINES[0]), ("crate", "cuboid", [*OUTLINE, *OUTLINE])]
    shapes += [("odd", "star", OUTLINE), ("outside", "polygon", OUTLINE + 100)]
    write_file(tmp_path / "a.json", make_labelme_document(*shapes))
    write_file(tmp_path / "settings.json", {"theme": "dark"})
    with pytest.warns(MasklikeWarning) as caught:
        plate, crate = read_annotations(tmp_path)
    assert np.array_equal(plate.mask, LEFT) and crate.box == BOX
    assert [str(warning.message) for warning in caught] == [
        "Skipped 'settings.json': not in a known annotation format.",
        "Skipped 'odd in a.jpg': shapes of type 'star' are not supported.",
        "Skipped 'outside in a.jpg': a shape covers no pixel of the image.",
    ]


@pytest.mark.parametrize("is_explicit", [False, True])
def test_splits_with_equal_image_names(tmp_path, is_explicit):
    expected = [write_image(tmp_path / f"images/{split}/frame.png") for split in ("Test", "Train")]
    point = '<points label="a" points="1,1"/>'
    images = "".join(f'<image name="frame" subset="{split}">{point}</image>' for split in ("Test", "Train"))
    cvat = write_file(tmp_path / "project.xml", f"<annotations>{images}</annotations>")
    for split in ("Test", "Train"):
        write_file(
            tmp_path / f"annotations/instances_{split}.json",
            make_coco_document(["frame.png"], {"bbox": [1, 1, 5, 5]}),
        )
    root = tmp_path if is_explicit else None
    for path in (cvat, tmp_path / "annotations"):
        assert [example.image for example in read_annotations(path, root)] == expected
    expected[0].unlink()
    with pytest.warns(MasklikeWarning, match="no such image"):
        assert [example.image for example in read_annotations(cvat, root)] == expected[1:]


@pytest.mark.parametrize("directory", ["AnnotationsVisualization", "Visualization", "SegmentationClass_viz"])
def test_rendered_labels_are_never_the_image(tmp_path, directory):
    write_image(tmp_path / directory / "a.jpg")
    expected = write_image(tmp_path / "photos/a.jpg")
    write_file(tmp_path / "all.json", make_coco_document(["a.jpg"], {"bbox": [1, 1, 5, 5]}))
    assert read_annotations(tmp_path)[0].image == expected


def test_missing_image_is_not_replaced_by_one_with_another_extension(tmp_path):
    entries = [{"image_id": index, "bbox": [1, 1, 5, 5]} for index in range(2)]
    write_file(tmp_path / "all.json", make_coco_document(["1.jpg", "1.png"], *entries))
    expected = write_image(tmp_path / "images/1.png")
    with pytest.warns(MasklikeWarning, match=r"1\.jpg"):
        assert [example.image for example in read_annotations(tmp_path)] == [expected]


def test_coco_classes_keep_ids_and_colors_and_repeated_names_stay_distinct(tmp_path):
    write_image(tmp_path / "a.jpg")
    document = make_coco_document(["a.jpg"], {"bbox": [1, 1, 5, 5]}, {"image_id": 5, "bbox": [1, 1, 5, 5]})
    document["categories"] = [
        {"id": 0, "name": "cell"},
        {"id": 7, "name": "cell", "color": [1, 2, 3]},
        {"id": "4", "name": "dust", "color": "#ABCDEF"},
    ]
    dataset = read_dataset(write_file(tmp_path / "a.json", document))
    assert dataset.classes == (
        ClassDefinition("cell (0)", 0),
        ClassDefinition("cell", 7, "#010203"),
        ClassDefinition("dust", 4, "#abcdef"),
    )
    with pytest.warns(MasklikeWarning, match="image id 5"):
        assert read_annotations(tmp_path)[0].class_definitions == dataset.classes
    assert dataset.skipped == [("image id 5 in a.json", "the file's list of images lacks it")]


@pytest.mark.parametrize(
    "pixels",
    [np.dstack([np.zeros((H, W, 3), bool), LEFT]), np.dstack([LEFT] * 3 + [np.ones_like(LEFT)]), LEFT],
)
def test_label_studio_bitmask(tmp_path, pixels):
    write_image(tmp_path / "a.png")
    url = "data:image/png;base64," + encode_base64_png(pixels * np.uint8(255))
    task = make_task({"image": "a.png"}, {"value": {"imageDataURL": url, "bitmasklabels": ["cell"]}})
    assert np.array_equal(read_annotations(write_file(tmp_path / "a.json", [task]))[0].mask, LEFT)


def test_label_studio_vector_follows_its_vertex_chain(tmp_path):
    write_image(tmp_path / "a.png")
    vertices = [
        {"id": str(index), "x": x, "y": y, "prevPointId": str(index - 1) if index else None}
        for index, (x, y) in enumerate(POLYGON["points"])
    ]
    value = {
        "vertices": [vertices[index] for index in (2, 0, 1, 3)],
        "closed": True,
        "vectorlabels": ["cell"],
    }
    file = write_file(tmp_path / "a.json", [make_task({"image": "a.png"}, {"value": value})])
    assert np.array_equal(read_annotations(file)[0].mask, LEFT)
    vertices[1] |= {"isBezier": True, "controlPoint1": {"x": 20, "y": 0}, "controlPoint2": {"x": 30, "y": 30}}
    curved = read_annotations(write_file(file, [make_task({"image": "a.png"}, {"value": value})]))[0].mask
    assert curved[LEFT].all() and curved[6, 10]


@pytest.mark.parametrize(
    ("data", "target"),
    [
        ({"before": "a.png", "after": "b.png"}, {"to_name": "after"}),
        ({"left": "a.png", "right": "b.png"}, {"to_name": "img_right"}),
        ({"first": "a.png", "second": "b.png"}, {"to_name": "configured"}),
        ({"pages": ["a.png", "b.png"]}, {"to_name": "document", "item_index": 1}),
    ],
)
def test_label_studio_region_is_on_its_own_image(tmp_path, data, target):
    write_image(tmp_path / "a.png")
    expected = write_image(tmp_path / "b.png")
    write_file(tmp_path / "config.xml", '<View><Image name="configured" value="$second"/></View>')
    file = write_file(tmp_path / "a.json", [make_task(data, {"value": POLYGON} | target)])
    assert [example.image for example in read_annotations(file)] == [expected]


def test_label_studio_ambiguous_image_is_not_guessed(tmp_path):
    data = {name: write_image(tmp_path / f"{name}.png").name for name in ("first", "second")}
    file = write_file(tmp_path / "a.json", [make_task(data, {"value": POLYGON, "to_name": "view"}, id=12)])
    with pytest.raises(InputError, match=r"task 12.*labeling configuration"):
        read_annotations(file)


@pytest.mark.parametrize(
    ("original", "uploaded"),
    [("sample 01 (2).png", "sample_01_2.png"), ("R&D, день #1.JPG", "RD_день_1.JPG")],
)
def test_label_studio_upload_names(tmp_path, original, uploaded):
    expected = write_image(tmp_path / "photos" / original)
    task = make_task({"image": f"/data/upload/3/0a1b2c3d-{uploaded}"}, {"value": POLYGON})
    assert (
        read_annotations(write_file(tmp_path / "a.json", [task]), image_names=[original])[0].image == expected
    )


def test_voc_label_map_row_without_a_color_field_is_named(tmp_path):
    write_image(tmp_path / "SegmentationClass/a.png")
    write_file(tmp_path / "labelmap.txt", "background:0,0,0::\ncell,128,0,0")
    with pytest.raises(InputError, match=r"labelmap.txt: the row 'cell,128,0,0'"):
        read_annotations(tmp_path)


def test_roboflow_masks(tmp_path):
    write_file(tmp_path / "README.dataset.txt", "2 classes in 1 image")
    write_file(tmp_path / "train/_classes.csv", "Pixel Value, Class\n0, background\n1, unused\n2, cell\n")
    expected = write_image(tmp_path / "train/a_jpg.rf.01.jpg")
    Image.fromarray((LEFT | RIGHT) * np.uint8(2)).save(tmp_path / "train/a_jpg.rf.01_mask.png")
    (image,) = dataset = read_dataset(tmp_path)
    assert dataset.classes == (ClassDefinition("unused", 1), ClassDefinition("cell", 2))
    assert image.image == expected and np.array_equal([item.mask for item in image.instances], [LEFT, RIGHT])


def test_text_that_is_no_label_file_is_not_parsed(tmp_path):
    write_file(tmp_path / "README.txt", "2 classes in 1 image")
    with pytest.raises(InputError, match="no annotations were found"):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    ("config", "keypoints"),
    [("kpt_shape: [2, 2]", "0.1 0.1 0.3 0.3"), ("kpt_shape: [1, 3]", "0.1 0.1 1"), ("", "0.1 0.1 2.0 0 0 0")],
)
def test_yolo_pose_rows_are_boxes(tmp_path, config, keypoints):
    write_image(tmp_path / "images/a.png")
    write_file(tmp_path / "labels/a.txt", f"{BOX_ROW} {keypoints}")
    write_file(tmp_path / "data.yaml", f"names: [part]\n{config}")
    assert read_annotations(tmp_path)[0].box == pytest.approx(BOX)


@pytest.mark.parametrize("file_name", ["", "data.yaml"])
@pytest.mark.parametrize(
    ("config", "template"),
    [
        ("train: images/train\nval: images/val", "project/{kind}/{split}"),
        ("path: /elsewhere/set\ntrain: [images/train]\ntest:", "project/{kind}/{split}"),
        ("path: ../datasets/set\ntrain: images/train", "datasets/set/{kind}/{split}"),
        ("path: {root}/set\ntrain: train/images", "set/{split}/{kind}"),
        ("path: set\ntrain: images/train", "project/datasets/set/{kind}/{split}"),
        ("train: ../train/images\nval: ../val/images", "project/{split}/{kind}"),
        ("train: train.txt", "project/{kind}/{split}"),
    ],
)
def test_yolo_examples_come_from_the_train_split(tmp_path, config, template, file_name):
    write_yolo_splits(tmp_path, template)
    write_file(tmp_path / "project/data.yaml", f"names: [part]\n{config.format(root=tmp_path)}")
    write_file(tmp_path / "project/train.txt", "/elsewhere/set/images/train/a.png\n")
    path = tmp_path / "project" / file_name
    with pytest.warns(MasklikeWarning, match="test.*val.*not in the dataset's train split"):
        examples = read_annotations(path)
    assert get_relative_images(examples, tmp_path) == [
        template.format(kind="images", split="train") + "/a.png"
    ]
    assert [image.is_held_out for image in read_dataset(path)] == [True, False, True]


def test_yolo_path_setting_excludes_other_datasets(tmp_path):
    for name in ("old", "new"):
        write_image(tmp_path / name / "images/train/a.png")
        write_file(tmp_path / name / "labels/train/a.txt", BOX_ROW)
    file = write_file(tmp_path / "data.yaml", "path: new\ntrain: images/train\nnames: [part]")
    assert get_relative_images(read_annotations(file), tmp_path) == ["new/images/train/a.png"]


def test_yolo_held_out_split_is_read_on_request(tmp_path):
    write_yolo_splits(tmp_path, "{kind}/{split}")
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [part]")
    for examples in (
        read_annotations(tmp_path / "labels/val"),
        read_annotations(tmp_path, image_names=["val/a"]),
    ):
        assert get_relative_images(examples, tmp_path) == ["images/val/a.png"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_yolo_classes_without_names_keep_their_ids(tmp_path, encoding):
    write_image(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("2 0.2 0.35 0.2 0.3", encoding)
    assert read_dataset(tmp_path).classes == tuple(
        ClassDefinition(str(number), number) for number in range(3)
    )


def test_example_limit_keeps_whole_images_and_every_class_and_drops_no_labels(tmp_path):
    from masklike.inference.references import MAX_EXAMPLES

    for index in range(20):
        write_image(tmp_path / f"{index:02}.png")
        write_file(tmp_path / f"{index:02}.txt", f"{BOX_ROW}\n" * 64 + "1 0.5 0.5 0.1 0.1" * (index == 19))
    with pytest.warns(MasklikeWarning, match="--max-per-class"):
        examples = read_annotations(tmp_path)
    assert annotations.MAX_EXAMPLES == MAX_EXAMPLES
    assert [example.class_name for example in examples] == ["0"] * 15 * 64 + ["1"]
    assert len(read_annotations(tmp_path, max_per_class=None)) == 20 * 64 + 1
    assert sum(len(image.prompts) for image in read_dataset(tmp_path)) == 20 * 64 + 1


def test_own_exports_and_state_are_read_only_by_their_own_path(tmp_path):
    from masklike.storage import layout

    expected = write_image(tmp_path / "data/images/busy.png")
    write_file(tmp_path / "data/all.json", make_coco_document(["busy.png"], {"bbox": [1, 1, 5, 5]}))
    records = make_sample_records(tmp_path / "in")
    for name in FORMATS:
        export(name, records, CLASSES, tmp_path / "data/shared" / name)
    for output in ("data", "data/out"):
        write_file(tmp_path / output / layout.STATE / "damaged.json", "{")
        write_image(tmp_path / output / layout.OVERLAYS / "busy.png")
    assert [example.image for example in read_annotations(tmp_path / "data")] == [expected]
    assert {example.class_name for example in read_annotations(tmp_path / "data/shared/coco")} == set(CLASSES)
    assert {layout.STATE, layout.EXPORTS, layout.MASKS, layout.OVERLAYS} == set(files.GENERATED_DIRECTORIES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_nesting_limit_is_exact_and_ignores_strings(tmp_path, encoding):
    def load_nested(depth):
        (tmp_path / "a.json").write_text("[" * depth + json.dumps('\\"[{[\\') + "]" * depth, encoding)
        return documents.load_json(tmp_path / "a.json")

    assert load_nested(1000)
    with pytest.raises(InputError, match="nested too deeply"):
        load_nested(1001)
