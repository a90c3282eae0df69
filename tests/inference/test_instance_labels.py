import json
from dataclasses import replace

import numpy as np
import pytest
import roifile
import tifffile
from PIL import Image

from masklike import Example, MasklikeError
from masklike.core.errors import MasklikeWarning
from masklike.inference.references import load_labeled_images
from masklike.io.annotations import read_annotations
from masklike.io.images import ReadOptions
from masklike.io.masks import read_instance_labels

PIXELS = np.random.default_rng(0).integers(0, 255, (40, 60, 3), dtype=np.uint8)
LABELS = np.zeros((40, 60), np.uint8)  # Objects 1 and 2 touch.
LABELS[5:15, 5:15], LABELS[5:15, 15:30], LABELS[25:35, 40:50] = 1, 2, 3
BOXES = [(5, 5, 15, 15), (15, 5, 30, 15), (40, 25, 50, 35)]
POLYGONS = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for x0, y0, x1, y1 in BOXES]


@pytest.fixture
def load_image(tiny_segmenter):
    """Return a function from examples of one image to its labels, instances digest and examples digest."""

    def load(*examples, options=ReadOptions()):
        (image,), digest = load_labeled_images(examples, options, tiny_segmenter._encode_image)
        reference = image.to_reference("object", ["object"])
        if reference.instance_labels is None:
            return None, image.instances_digest, digest
        labels = reference.instance_labels.numpy()
        assert labels.dtype == np.int32 and np.array_equal(labels > 0, reference.mask)
        return labels, image.instances_digest, digest

    return load


def test_labels_are_compacted_and_digests_ignore_the_id_values(load_image):
    labels, instances_digest, digest = load_image(Example(PIXELS, instance_labels=LABELS))
    assert np.array_equal(labels, LABELS) and instances_digest
    renumbered = load_image(Example(PIXELS, instance_labels=np.array([0, 2**40, 7, 300])[LABELS]))
    assert np.array_equal(renumbered[0], LABELS) and renumbered[1:] == (instances_digest, digest)
    assert load_image(Example(PIXELS, LABELS > 0)) == (None, "", digest)
    assert load_image(Example(PIXELS, instance_labels=LABELS.clip(0, 2)))[1] not in ("", instances_digest)


def test_labels_that_equal_the_connected_components_are_dropped(load_image):
    assert load_image(Example(PIXELS, instance_labels=np.array([0, 9, 9, 4])[LABELS]))[:2] == (None, "")


def test_several_examples_are_separate_objects_and_duplicates_are_merged(load_image):
    examples = [Example(PIXELS, np.equal(LABELS, label)) for label in (3, 2, 1, 2)]
    assert np.array_equal(load_image(*examples)[0], LABELS)
    assert load_image(*examples[:2])[0] is None


def test_each_prompt_is_one_object(load_image, monkeypatch):
    def predict_mask(image, box, *clicks):
        return np.equal(LABELS, BOXES.index(box) + 1)

    monkeypatch.setattr("masklike.inference.references.predict_prompted_mask", predict_mask)
    assert np.array_equal(load_image(*(Example(PIXELS, box=box) for box in BOXES))[0], LABELS)


def write_palette_image(path):
    image = Image.fromarray(LABELS)
    image.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0, 0, 0, 0])
    image.save(path)


COLORS = np.array([(0, 0, 0), (255, 0, 0), (250, 0, 0), (255, 255, 255)], np.uint8)
WRITERS = {
    "8-bit.png": lambda path: Image.fromarray(np.array([0, 1, 2, 255], np.uint8)[LABELS]).save(path),
    "16-bit.png": lambda path: Image.fromarray(LABELS.astype(np.uint16) * 1000).save(path),
    "32-bit.tif": lambda path: tifffile.imwrite(path, LABELS.astype(np.int32) * 100_000),
    "float.tif": lambda path: tifffile.imwrite(path, LABELS.astype(np.float32)),
    "palette.png": write_palette_image,
    "color.png": lambda path: Image.fromarray(COLORS[LABELS]).save(path),
    "RoiSet.zip": lambda path: roifile.roiwrite(path, map(roifile.ImagejRoi.frompoints, POLYGONS)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_label_files_are_read(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert np.array_equal(read_instance_labels(tmp_path / name, LABELS.shape), LABELS)


@pytest.mark.parametrize("name", ["16-bit.png", "RoiSet.zip"])
def test_a_mask_file_passes_its_objects_through(name, tmp_path, load_image):
    WRITERS[name](tmp_path / name)
    labels, *_ = load_image(Example(PIXELS, tmp_path / name), options=ReadOptions(mask_value="all"))
    assert np.array_equal(labels, LABELS)


def test_imagej_ovals_and_lines_are_rasterized_and_points_are_skipped(tmp_path):
    types = roifile.ROI_TYPE
    rois = [
        roifile.ImagejRoi(roitype=types.OVAL, name="oval", left=10, top=4, right=40, bottom=24),
        roifile.ImagejRoi(roitype=types.LINE, name="line", x1=5, y1=30, x2=24, y2=30),
        replace(roifile.ImagejRoi.frompoints([(3, 3)], name="point"), roitype=types.POINT),
    ]
    roifile.roiwrite(tmp_path / "set.zip", rois)
    with pytest.warns(MasklikeWarning, match="Skipped 1 of the 3 ROIs"):
        labels = read_instance_labels(tmp_path / "set.zip", (40, 60))
    assert (labels == 1).sum() == pytest.approx(np.pi * 15 * 10, rel=0.03)
    assert np.argwhere(labels == 1).mean(axis=0) == pytest.approx((13.5, 24.5), abs=0.1)
    assert (labels == 2).sum() == (labels[30, 5:25] == 2).sum() == 20
    with pytest.raises(MasklikeError, match="none of its 3 ROIs"):
        read_instance_labels(tmp_path / "set.zip", (3, 3))


def test_annotations_have_both_a_mask_and_instance_labels(tmp_path, load_image):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 60}],
        "categories": [{"id": 1, "name": "object"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": 1, "segmentation": [np.ravel(polygon).tolist()]}
            for index, polygon in enumerate(POLYGONS)
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    (example,) = read_annotations(tmp_path / "coco.json")
    assert np.array_equal(example.mask, LABELS > 0) and np.array_equal(example.instance_labels, LABELS)
    labels, _, digest = load_image(example)
    assert np.array_equal(labels, LABELS) and digest == load_image(Example(PIXELS, LABELS > 0))[2]
    edited = replace(example, mask=np.isin(LABELS, (1, 2)))
    assert np.array_equal(load_image(edited)[0], LABELS % 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"instance_labels": LABELS.astype(float)}, "float64"),
        ({"instance_labels": LABELS > 0}, "bool"),
        ({"instance_labels": LABELS[None]}, r"\(H, W\) integers"),
        ({"instance_labels": LABELS.astype(int) - 1}, "negative value -1"),
        ({"instance_labels": LABELS[1:]}, "60x39 pixels but its image is 60x40"),
        ({"instance_labels": LABELS * 0}, "is empty"),
        ({"instance_labels": "missing.zip"}, "Check the path"),
        ({"instance_labels": LABELS, "mask": LABELS > 0}, "both a mask and instance_labels"),
        ({"instance_labels": LABELS, "clicks": [(8, 8)]}, "both instance_labels and a box"),
    ],
)
def test_invalid_labels_are_rejected(arguments, message, load_image):
    with pytest.raises(MasklikeError, match=message):
        load_image(Example(PIXELS, **arguments))


def test_show_outlines_each_object(tiny_segmenter):
    separate = np.array(tiny_segmenter.show([Example(PIXELS, instance_labels=LABELS)]))
    assert (separate != np.array(tiny_segmenter.show([Example(PIXELS, LABELS > 0)]))).any()
