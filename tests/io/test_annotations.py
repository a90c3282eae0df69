"""Read the exports of annotation tools as examples."""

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
from doc_examples import get_code_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import points_in_poly

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io import annotations, rle
from masklike.io.annotations import documents, read_annotations, shapes
from masklike.io.images import Frame, read_image


def write_labelme_dataset(directory):
    write_image(directory / "images/a.jpg")
    shape_specs = [
        *(("猫", "polygon", points) for points in PIXEL_OUTLINES),
        ("dog", "rectangle", [[15, 20], [5, 8]]),
    ]
    return write_file(
        directory / "a.json",
        make_labelme_document(*shape_specs, ("__ignore__", "polygon", OUTLINE), name="images\\a.jpg"),
    )


def write_coco_dataset(directory):
    write_image(directory / "train2017/a.jpg")
    entries = [
        {"segmentation": [OUTLINE.ravel().tolist(), [1, 1, 2, 2]]},
        {"segmentation": rle.encode_coco(RIGHT), "iscrowd": 1},
        {"segmentation": [], "bbox": [5, 8, 10, 12], "category_id": "9"},
    ]
    return write_file(directory / "annotations/instances.json", make_coco_document(["a.jpg"], *entries))


def write_yolo_dataset(directory):
    write_image(directory / "images/train/a.JPG")
    rows = [f"0 {' '.join(map(str, (points / (W, H)).ravel()))}" for points in PIXEL_OUTLINES]
    write_file(directory / "labels/train/a.txt", "\ufeff" + "\r\n".join([*rows, "", "1\t0.2 0.35 0.2 0.3"]))
    return write_file(directory / "data.yaml", "names:\n  0: 猫\n  1: dog\n")


def write_cvat_dataset(directory):
    write_image(directory / "images/a.jpg")
    return write_file(
        directory / "annotations.xml",
        f"""<annotations><image id="0" name="a.jpg" width="{W}" height="{H}">
        <polygon label="猫" points="5,8;15,8;15,20;5,20"/>
        <mask label="猫" rle="0, 120" left="30" top="8" width="10" height="12"/>
        <box label="dog" xtl="4" ytl="9" xbr="16" ybr="19" rotation="90"/></image></annotations>""",
    )


def write_label_studio_dataset(directory):
    write_image(directory / "a b.jpg")
    values = [
        {"points": (OUTLINE / (W, H) * 100).tolist(), "polygonlabels": ["猫"]},
        {"format": "rle", "rle": rle.encode_brush(RIGHT), "brushlabels": ["猫"]},
        {"x": 30, "y": 20, "width": 24, "height": 25, "rotation": 90, "rectanglelabels": ["dog"]},
    ]
    result = [{"original_width": W, "original_height": H, "value": value} for value in values]
    versions = [{"result": result}, {"result": [], "was_cancelled": True}]
    task = {"data": {"image": "/data/upload/3/e97d4735-a%20b.jpg"}, "annotations": versions}
    return write_file(directory / "export.json", [task])


DATASET_WRITERS = [
    write_labelme_dataset,
    write_coco_dataset,
    write_yolo_dataset,
    write_cvat_dataset,
    write_label_studio_dataset,
]


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
@pytest.mark.parametrize("by_directory", [False, True])
def test_each_format_gives_a_merged_mask_and_a_box(tmp_path, write_dataset, by_directory):
    file = write_dataset(tmp_path)
    cat, dog = read_annotations(tmp_path if by_directory else file)
    assert cat.class_name == "猫" and (cat.mask == LEFT | RIGHT).all()
    assert dog.class_name == "dog" and dog.box == pytest.approx(BOX) and dog.mask is None
    assert cat.image == dog.image and cat.image.is_file()


@pytest.mark.parametrize("write_dataset", DATASET_WRITERS)
def test_truncated_file_gives_one_line_error_with_its_name(tmp_path, write_dataset):
    write_dataset(tmp_path)
    for file in (f for f in tmp_path.rglob("*") if f.suffix in (".json", ".xml", ".txt")):
        file.write_bytes(file.read_bytes()[:-9])
        with pytest.raises(InputError, match=rf"^Cannot read \S*{file.name}[^\n]*\.$"):
            read_annotations(tmp_path)


def test_labelme_shapes_and_embedded_image(tmp_path):
    document = make_labelme_document(
        ("circle", "circle", [[25, 20], [25, 30]]),
        ("line", "linestrip", [[0, 20], [20, 20], [50, 20]]),
        ("point", "point", [[3, 4]]),
        ("mask", "mask", [[5, 8], [14, 19]]),
        imageData=encode_base64_png(np.zeros((H, W), np.uint8)),
    )
    document["shapes"][-1]["mask"] = encode_base64_png(np.ones((12, 10), np.uint8))
    circle, line, point, mask = read_annotations(write_file(tmp_path / "a.json", document))
    assert circle.mask.sum() == pytest.approx(314, abs=10) and line.mask.sum() == 10 * W
    assert (
        point.clicks == ((3, 4),) and (mask.mask == LEFT).all() and read_image(mask.image).size_hw == (H, W)
    )


def test_a_renamed_pair_of_image_and_annotation(tmp_path):
    image_path = write_image(tmp_path / "new.png")
    write_file(tmp_path / "new.json", make_labelme_document(("a", "polygon", OUTLINE), name="../old.jpg"))
    assert read_annotations(tmp_path)[0].image == image_path


def test_one_name_spelled_two_ways_is_one_class(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.json",
        make_labelme_document(*((name, "polygon", OUTLINE) for name in ("caf\xe9", "cafe\u0301 "))),
    )
    assert [example.class_name for example in read_annotations(tmp_path)] == ["caf\xe9"]


def test_uncompressed_coco_runs(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "a.json",
        make_coco_document(["a.jpg"], {"segmentation": {"size": [H, W], "counts": [H, H, H * W - 2 * H]}}),
    )
    assert np.flatnonzero(read_annotations(tmp_path)[0].mask.all(axis=0)).tolist() == [1]


def test_label_studio_short_form_with_an_ellipse_and_a_keypoint(tmp_path):
    write_image(tmp_path / "photos/a.jpg")
    regions = [
        {"x": 50, "y": 50, "radiusX": 20, "radiusY": 10, "rotation": 90, "ellipselabels": ["egg"]},
        {"x": 10, "y": 10, "width": 0.3, "keypointlabels": ["dot"]},
    ]
    task = {"image": "/data/local-files/?d=photos/a.jpg", "annotation_id": 1, "label": regions}
    egg, dot = read_annotations(write_file(tmp_path / "min.json", [task]))
    assert (egg.mask.any(axis=1).sum(), egg.mask.any(axis=0).sum()) == (20, 8) and dot.clicks == ((5, 4),)


def test_cvat_tracks_mark_frames_of_a_video(tmp_path):
    import av

    with av.open(video := tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 25, width=W, height=H)
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", (W, H))) for _ in range(3)), None]:
            file.mux(stream.encode(frame))
    entries = "".join(f'<points frame="{n}" outside="{n - 1}" points="3,4"/>' for n in (1, 2))
    write_file(tmp_path / "a.xml", f'<annotations><track label="ball">{entries}</track></annotations>')
    (example,) = read_annotations(tmp_path / "a.xml", video)
    assert (example.image, example.class_name, example.clicks) == (Frame(video, 1), "ball", ((3, 4),))


@pytest.mark.parametrize(
    ("names_file", "text", "mode", "expected"),
    [
        ("class_names.txt", "_background_\na\nb", "P", ["a", "b"]),
        ("class_names.txt", "_background_\na\nb", "L", ["a", "b"]),
        ("labelmap.txt", "# label:color\na:9,0,0::\nb:c:0,9,0::\nbackground:0,0,0::", "RGB", ["b:c", "a"]),
        ("other.txt", "", "P", ["1", "2"]),
    ],
)
def test_voc_label_maps(tmp_path, names_file, text, mode, expected):
    image_path = write_image(tmp_path / "JPEGImages/a.jpg")
    labels = Image.fromarray(np.uint8(LEFT + 2 * RIGHT + 255 * (np.arange(W) == 0)))
    if mode != "L":
        labels.putpalette([0, 0, 0, 9, 0, 0, 0, 9, 0, *[224, 224, 192] * 253])
    labels.convert(mode).save(write_image(tmp_path / "SegmentationClass/a.png"))
    write_file(tmp_path / names_file, text)
    examples = read_annotations(tmp_path)
    assert [example.class_name for example in examples] == expected and examples[0].image == image_path
    assert (examples[mode == "RGB"].mask == LEFT).all()


def test_voc_boxes_count_from_one(tmp_path):
    write_image(tmp_path / "JPEGImages/a.jpg")
    box = "<bndbox><xmin>6</xmin><ymin>9</ymin><xmax>15</xmax><ymax>20</ymax></bndbox>"
    write_file(
        tmp_path / "Annotations/a.xml", f"<annotation><object><name>dog</name>{box}</object></annotation>"
    )
    assert [example.box for example in read_annotations(tmp_path / "Annotations")] == [BOX]


@pytest.mark.parametrize(
    ("names_file", "text", "name"),
    [("classes.txt", "x\nred car\n", "red car"), ("d.yml", "names: [x, no]", "no")],
)
def test_yolo_labels_beside_their_images(tmp_path, names_file, text, name):
    write_image(tmp_path / "a.b.png")
    write_file(tmp_path / "a.b.txt", "1 0.2 0.35 0.2 0.3")
    write_file(tmp_path / "README.txt", "Some words.")
    write_file(tmp_path / names_file, text)
    assert [example.class_name for example in read_annotations(tmp_path)] == [name]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-30, 80), st.floats(-30, 70)), min_size=3, max_size=6))
def test_polygon_covers_the_pixel_centers_inside_it(points):
    mask = np.zeros((H, W), bool)
    if instance := shapes.rasterize_polygons((H, W), points).to_instance("a", (H, W)):
        mask = instance.mask
    centers = np.mgrid[:H, :W][::-1].reshape(2, -1).T + 0.5
    shifted = [
        points_in_poly(centers + np.array((x, y)), points) for x in (-0.4, 0, 0.4) for y in (-0.4, 0, 0.4)
    ]
    outline = np.hypot(*np.diff([*points, points[0]], axis=0).T).sum()
    assert (mask.ravel() != shifted[4]).sum() <= outline / 4
    assert mask.ravel()[np.all(shifted, axis=0)].all()


def test_class_image_and_count_filters(tmp_path, monkeypatch):
    names = [write_image(tmp_path / f"{number}.jpg").name for number in range(4)]
    entries = [{"image_id": number, "segmentation": [OUTLINE.ravel().tolist()]} for number in range(4)]
    never_decoded = {"image_id": 3, "category_id": 9, "segmentation": {"size": [H, W], "counts": "damaged"}}
    file = write_file(tmp_path / "all.json", make_coco_document(names, *entries, never_decoded))
    with pytest.warns(MasklikeWarning, match="--max-per-class"):
        assert [e.image.name for e in read_annotations(file, classes=["猫"], max_per_class=2)] == names[:2]
    assert [e.image.name for e in read_annotations(file, image_names=["2", "some/1.jpg"])] == [
        "2.jpg",
        "1.jpg",
    ]
    with pytest.raises(InputError, match=r"no class 'cow'.*'dog', '猫'"):
        read_annotations(file, classes=["cow"])
    with pytest.raises(InputError, match=r"no image '9\.jpg'"):
        read_annotations(file, image_names=["9.jpg"])
    monkeypatch.setattr(annotations, "MAX_MASK_BYTES", 2 * H * W)
    with pytest.raises(InputError, match="Read fewer"):
        read_annotations(file, classes=["猫"])


def test_missing_image_never_resolves_to_another_with_the_same_name(tmp_path):
    entries = [{"image_id": number, "bbox": [1, 1, 5, 5]} for number in range(2)]
    file = write_file(
        tmp_path / "export/all.json", make_coco_document(["C:\\old\\a\\1.jpg", "/old/b/1.jpg"], *entries)
    )
    image_path = write_image(tmp_path / "photos/b/1.jpg")
    with pytest.raises(InputError, match="--annotation-images"):
        read_annotations(file)
    with pytest.warns(MasklikeWarning, match=r"old.*1\.jpg.*no such image"):
        assert [example.image for example in read_annotations(file, tmp_path / "photos")] == [image_path]
    write_image(tmp_path / "photos/copy/b/1.jpg")
    with pytest.raises(InputError, match="both"):
        read_annotations(file, tmp_path / "photos")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", make_labelme_document(("a", "polygon", OUTLINE), imageHeight=W, imageWidth=H), "swapped"),
        ("a.json", make_labelme_document(("a", "polygon", OUTLINE * 1e9)), "outline"),
        ("a.json", make_labelme_document(("a", "polygon", OUTLINE * np.nan)), "not a number"),
        ("a.json", make_labelme_document(("a", "polygon", OUTLINE[:2])), "no annotated region"),
        ("a.json", make_labelme_document(("a", "star", OUTLINE)), "'star'"),
        ("a.json", {"shapes": [{"label": "a"}]}, "'points' is missing"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", {"other": 1}, "no annotations"),
        ("a.xml", "<a>" * 100, "nested"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotations>&e;</annotations>', "Entities"),
        ("a.txt", "0 5 8 15 8 15 20", "between 0 and 1"),
        ("a.txt", "0 0.5 0.5 0.2 0.2 0.9", "score"),
        ("a.yaml", "names: [", "a.yaml"),
        ("a.zip", "PK", "unzipped"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_annotations(tmp_path, name, content, cause):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(InputError, match=cause):
        read_annotations(write_file(tmp_path / name, content))


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(documents.MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(InputError, match="512 MiB"):
        read_annotations(tmp_path / "a.json")


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco_dataset(tmp_path / "export")
    write_image(tmp_path / "cells.tif")
    Image.fromarray(np.uint8(LEFT + 2 * RIGHT)).save("labels.png")
    exec(get_code_blocks("docs/inputs.md", "python")[0], names := {})
    assert [example.class_name for example in names["examples"]] == ["dog", "nucleus", "vacuole"]


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
def test_exports_of_real_tools(sample_directory):
    def read_masks(directory):
        examples = read_annotations(sample_directory / "files" / directory)
        return {(e.image.stem, e.class_name): e.mask for e in examples if e.mask is not None}

    drawn, as_coco, as_voc = (
        read_masks("labelme"),
        read_masks("coco_from_labelme"),
        read_masks("voc_from_labelme"),
    )
    assert as_coco.keys() == as_voc.keys() <= drawn.keys() and len(as_voc) == 7
    for key, mask in as_coco.items():
        assert min((mask & other[key]).sum() / (mask | other[key]).sum() for other in (drawn, as_voc)) > 0.9
    assert ("000000000025", "giraffe") in read_masks("yolo_seg")
    assert {name for _, name in read_masks("cvat_masks")} == {"CAR", "PEDESTRIAN", "ROAD_SURFACE"}
    (example,) = read_annotations(
        sample_directory / "files/label_studio", sample_directory / "files/yolo_seg"
    )
    giraffes = read_masks("yolo_seg")["000000000025", "giraffe"]
    assert (example.mask & giraffes).sum() > 0.8 * example.mask.sum()
