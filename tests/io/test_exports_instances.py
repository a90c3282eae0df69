import numpy as np
import pytest
import roifile
from export_samples import CLASSES, SIZE, make_masks, make_record, make_result, make_sample_records
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from masklike.core.result import Instance, Result
from masklike.io.exports import Record, export
from masklike.io.instance_labels import compact_labels, paint_instances, split_instances
from masklike.io.masks import read_instance_labels


@pytest.mark.parametrize(("count", "name"), [(300, "a.png"), (65535, "a.png"), (65536, "a.tif")])
def test_label_images_hold_any_number_of_objects(count, name, tmp_path):
    labels = np.arange(260 * 260).reshape(260, 260)
    labels[labels > count] = 0
    result = Result(labels.shape, {"cell": 1.0}, tuple(split_instances(labels, "cell")))
    export("instances", [Record("a.png", "a", tmp_path / "a.png", result)], ["cell"], tmp_path / "out")
    assert np.array_equal(read_instance_labels(tmp_path / "out" / name, labels.shape), labels)


def test_roi_sets_keep_holes_parts_classes_and_empty_images(tmp_path):
    records = make_sample_records(tmp_path)
    assert not export("imagej-roi", records, CLASSES, tmp_path / "out").losses
    for record in records:
        expected = compact_labels(paint_instances(record.result.instances, SIZE))
        assert np.array_equal(read_instance_labels(tmp_path / "out" / f"{record.stem}.zip", SIZE), expected)
    rois = roifile.roiread(tmp_path / "out/busy.zip")
    assert [(roi.name, roi.group, roi.composite) for roi in rois] == [
        ("0001-ring", 1, True),
        ("0002-ring", 1, False),
        ("0003-ring", 1, True),
        ("0004-speck", 2, False),
        ("0005-speck", 2, False),
    ]
    assert sorted(rois[4].coordinates().tolist()) == [[12, 10], [12, 11], [13, 10], [13, 11]]


def test_overlapping_objects_stay_whole_in_roi_sets(tmp_path):
    ring = make_masks()["ring"]
    record = make_record(tmp_path, "a.png", make_result((np.ones(SIZE, bool), "ring"), (ring, "speck")))
    export("imagej-roi", [record], CLASSES, tmp_path / "out")
    roifile.roiread(tmp_path / "out/a.zip")[0].tofile(tmp_path / "whole.roi")
    assert read_instance_labels(tmp_path / "whole.roi", SIZE).all()
    assert np.array_equal(read_instance_labels(tmp_path / "out/a.zip", SIZE), 1 + ring)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)).filter(np.any))
def test_any_mask_survives_a_roi_round_trip(tmp_path_factory, mask):
    directory = tmp_path_factory.mktemp("roi")
    result = Result(mask.shape, {"cell": 1.0}, (Instance.from_mask(mask, "cell", 1.0),))
    export("imagej-roi", [Record("a.png", "a", directory / "a.png", result)], ["cell"], directory / "out")
    assert np.array_equal(read_instance_labels(directory / "out/a.zip", mask.shape), mask)


def test_roi_coordinates_may_exceed_16_bits(tmp_path):
    labels = np.zeros((3, 70_000), np.uint8)
    labels[0, 10:40_000], labels[1, 40_000:40_005], labels[2, 69_990:] = 1, 2, 3
    result = Result(labels.shape, {"cell": 1.0}, tuple(split_instances(labels, "cell")))
    export("imagej-roi", [Record("a.png", "a", tmp_path / "a.png", result)], ["cell"], tmp_path / "out")
    assert np.array_equal(read_instance_labels(tmp_path / "out/a.zip", labels.shape), labels)
