"""Read exports with the loaders of other tools."""

import json

import numpy as np
import pytest
from export_samples import CLASSES, SIZE

from masklike.io.exports import export


@pytest.mark.parametrize("name", ["coco", "yolo", "voc"])
def test_supervision_loads_the_dataset(name, records, tmp_path):
    loaders = pytest.importorskip("supervision").DetectionDataset
    load, *paths = {
        "coco": (loaders.from_coco, "images", "annotations.json"),
        "yolo": (loaders.from_yolo, "images", "labels", "data.yaml"),
        "voc": (loaders.from_pascal_voc, "JPEGImages", "Annotations"),
    }[name]
    export(name, records, CLASSES, tmp_path / name)
    data = load(*(str(tmp_path / name / path) for path in paths))
    for (_, pixels, actual), record in zip(data, records, strict=True):
        instances = record.result.instances
        assert pixels.shape[:2] == SIZE
        assert [data.classes[index] for index in actual.class_id] == [item.class_name for item in instances]
        for index, instance in enumerate(instances):
            if name == "voc":
                assert tuple(actual.xyxy[index]) == instance.box
            else:
                is_bridged = name == "yolo" and index == 2
                assert (actual.mask[index] != instance.mask).sum() == (4 if is_bridged else 0)


def test_label_studio_accepts_the_predictions_under_the_configuration(records, tmp_path):
    interface = pytest.importorskip("label_studio_sdk.label_interface")
    brush = pytest.importorskip("label_studio_sdk.converter.brush")
    export("label-studio", records, CLASSES, tmp_path / "out")
    config = interface.LabelInterface((tmp_path / "out/config.xml").read_text())
    config.validate()
    for task, record in zip(json.loads((tmp_path / "out/tasks.json").read_text()), records, strict=True):
        (prediction,) = task["predictions"]
        assert config.validate_task({"data": task["data"]}) and config.validate_prediction(prediction)
        for region, instance in zip(prediction["result"], record.result.instances, strict=True):
            assert np.array_equal(brush.decode_rle(region["value"]["rle"])[3::4], instance.mask.ravel() * 255)


@pytest.mark.parametrize(("name", "kind"), [("cvat", "cvat"), ("voc", "voc_instance_segmentation")])
def test_datumaro_which_cvat_imports_with_reads_the_same_masks(name, kind, records, tmp_path):
    datumaro = pytest.importorskip("datumaro")
    export(name, records, CLASSES, tmp_path / name)
    data = datumaro.Dataset.import_from(str(tmp_path / name), kind)
    labels = data.categories()[datumaro.AnnotationType.label]
    items = {item.id: item for item in data}
    assert len(items) == len(records)
    for record in records:
        item = items[record.stem]
        assert item.media.data.shape[:2] == SIZE
        masks = [mask for mask in item.annotations if mask.type == datumaro.AnnotationType.mask]
        masks = [mask for mask in masks if labels[mask.label].name != "background"]
        for mask, instance in zip(masks, record.result.instances, strict=True):
            assert np.array_equal(mask.image, instance.mask)
            assert labels[mask.label].name == instance.class_name
