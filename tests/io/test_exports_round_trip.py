"""An export can serve as the examples of the next run."""

import numpy as np
import pytest
from export_samples import CLASSES, make_complex_result, make_record, make_result
from scipy import ndimage

from masklike.io.annotations import read_annotations
from masklike.io.exports import export
from masklike.io.masks import read_mask
from masklike.io.read_options import ReadOptions


@pytest.mark.parametrize("name", ["coco", "coco-polygons", "yolo", "labelme", "voc", "cvat", "label-studio"])
def test_annotation_readers_recover_the_masks(name, tmp_path):
    classes = ("ring, no. 1", "斑点")
    result = make_complex_result(classes)
    records = [
        make_record(tmp_path / "in", "day 1/猫 #2.v1.png", result),
        make_record(tmp_path / "in", "empty.jpg", make_result(classes=classes)),
    ]
    export(name, records, classes, tmp_path / "out")
    examples = read_annotations(tmp_path / "out")
    assert tuple(example.class_name for example in examples) == classes
    for example in examples:
        assert example.image.stem == "猫 #2.v1"
        mask = result.mask_of(example.class_name)
        if name == "yolo":  # A line joins the separate parts.
            assert example.mask[mask].all() and ndimage.label(example.mask & ~mask, np.ones((3, 3)))[1] <= 1
        else:
            assert np.array_equal(example.mask, mask)


def test_mask_reader_recovers_each_class(tmp_path):
    result = make_complex_result()
    export("masks", [make_record(tmp_path, "a.png", result)], CLASSES, tmp_path / "out")
    for value, name in enumerate(CLASSES, 1):
        mask = read_mask(tmp_path / "out/a.png", result.size_hw, ReadOptions(mask_value=value))
        assert np.array_equal(mask, result.mask_of(name))
