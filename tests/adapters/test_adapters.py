import logging
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from export_samples import SIZE, make_complex_result, make_masks, make_photo, make_record, make_result
from PIL import Image

from masklike import Example, Segmenter
from masklike.adapters import cvat, label_samples, to_fiftyone, to_supervision
from masklike.core.errors import MasklikeWarning
from masklike.io.images import ReadOptions


@pytest.fixture
def fiftyone(monkeypatch):
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    return pytest.importorskip("fiftyone")


@pytest.fixture
def concept(tiny_segmenter):
    return tiny_segmenter.learn([Example(make_photo(), make_masks()["ring"], "ring")])


def test_supervision_detections():
    sv = pytest.importorskip("supervision")
    result = make_complex_result()
    actual = to_supervision(result)
    assert np.array_equal(actual.mask, list(make_masks().values()))
    assert np.array_equal(actual.xyxy, sv.mask_to_xyxy(actual.mask) + np.array([0, 0, 1, 1]))
    assert actual.class_id.tolist() == [0, 0, 0, 1, 1] and actual["class_name"][-1] == "speck"
    assert actual.confidence == pytest.approx([instance.score for instance in result.instances])
    assert np.array_equal(
        (sv.MaskAnnotator().annotate(make_photo(), actual) != make_photo()).any(axis=2), result.mask
    )


def test_empty_supervision_detections_keep_their_shapes():
    pytest.importorskip("supervision")
    actual = to_supervision(make_result())
    assert (actual.xyxy.shape, actual.mask.shape) == ((0, 4), (0, *SIZE))


def test_many_objects_in_a_large_image_stay_compact():
    sv = pytest.importorskip("supervision")
    size_hw = (4000, 6000)
    instances = tuple(replace(instance, size_hw=size_hw) for instance in make_complex_result().instances) * 3
    actual = to_supervision(replace(make_complex_result(), size_hw=size_hw, instances=instances))
    assert isinstance(actual.mask, sv.CompactMask)
    assert actual.area.tolist() == [instance.area for instance in instances]
    assert np.array_equal(actual.mask[1], instances[1].mask)


def test_fiftyone_detections(fiftyone):
    result = make_complex_result()
    for actual, instance in zip(to_fiftyone(result).detections, result.instances, strict=True):
        expected = fiftyone.Detection.from_mask(instance.mask, instance.class_name)
        assert actual.bounding_box == pytest.approx(expected.bounding_box)
        assert np.array_equal(actual.mask, expected.mask)
        assert (actual.label, actual.confidence) == (instance.class_name, instance.score)
    assert to_fiftyone(make_result()).detections == []


def test_fiftyone_sends_no_usage_statistics(fiftyone):
    del os.environ["FIFTYONE_DO_NOT_TRACK"]
    to_fiftyone(make_result())
    assert fiftyone.core.config.FiftyOneConfig().do_not_track


def test_label_samples_keeps_existing_labels_and_skips_unreadable_files(
    fiftyone, tiny_segmenter, concept, tmp_path
):
    paths = [make_record(tmp_path, f"{name}.png", make_result()).source for name in ("done", "bad", "new")]
    paths[1].write_bytes(b"")
    dataset = fiftyone.Dataset()
    dataset.add_samples([fiftyone.Sample(paths[0], masklike=to_fiftyone(make_complex_result()))])
    dataset.add_samples([fiftyone.Sample(path) for path in paths[1:]])
    with pytest.warns(MasklikeWarning, match="bad.png"):
        label_samples(dataset, tiny_segmenter, concept)
    done, bad, new = dataset.values("masklike")
    assert len(done.detections) == 5 and bad is None
    assert len(new.detections) == len(tiny_segmenter.segment(paths[2], concept).instances)


def test_cvat_masks_decode_to_the_objects():
    masks = pytest.importorskip("cvat_sdk.masks")
    actual = cvat.to_cvat(make_complex_result())
    assert [shape.label_id for shape in actual] == [0, 0, 0, 1, 1]
    for shape, mask in zip(actual, make_masks().values(), strict=True):
        assert np.array_equal(
            masks.decode_mask(shape.points, image_width=SIZE[1], image_height=SIZE[0]), mask
        )


def test_cvat_polygons_of_one_object_share_a_group():
    pytest.importorskip("cvat_sdk")
    actual = cvat.to_cvat(make_complex_result(), polygons=True)
    assert [shape.group for shape in actual] == [0, 0, 3, 3, 0, 0]
    assert min(len(shape.points) for shape in actual) >= 6


@pytest.mark.parametrize("polygons", [False, True])
def test_cvat_function_passes_the_sdks_own_checks(polygons, tiny_settings, concept, tmp_path):
    driver = pytest.importorskip("cvat_sdk.auto_annotation.driver")
    concept.save(tmp_path / "ring.masklike")
    settings = {name: getattr(tiny_settings, name) for name in ("encoder", "decoder", "runtime")}
    function = cvat.create(str(tmp_path / "ring.masklike"), **settings)
    label = driver.models.Label._from_openapi_data(id=7, name="ring", type="any", sublabels=[], attributes=[])
    task = driver._AnnotationMapper(
        logging.getLogger(),
        function.spec.labels,
        [label],
        allow_unmatched_labels=False,
        conv_mask_to_poly=polygons,
    )

    def detect(threshold):
        context = driver._DetectionFunctionContextImpl(
            frame_name="a.png", conf_threshold=threshold, conv_mask_to_poly=polygons
        )
        return task.validate_and_remap(function.detect(context, Image.fromarray(make_photo())), 0)[1]

    actual = detect(0.0)
    assert {(shape.label_id, shape.type.value) for shape in actual} == {
        (7, "polygon" if polygons else "mask")
    }
    threshold = min(1.0, min(shape.score for shape in actual) + 1e-6)
    assert all(shape.score >= threshold for shape in detect(threshold))


def test_adapters_read_images_as_the_concept_was_learned(
    tiny_settings, tiny_segmenter, tmp_path, monkeypatch
):
    pytest.importorskip("cvat_sdk")
    reading = ReadOptions(channel=1, intensity_range=(0, 4000))
    learner = Segmenter.from_settings(tiny_settings, reading=reading)
    concept = learner.learn([Example(make_photo(), make_masks()["ring"], "ring")])
    concept.save(tmp_path / "ring.masklike")
    settings = {name: getattr(tiny_settings, name) for name in ("encoder", "decoder", "runtime")}
    function = cvat.create(str(tmp_path / "ring.masklike"), **settings)
    context = SimpleNamespace(conf_threshold=0.0, conv_mask_to_poly=False)
    expected = cvat.to_cvat(learner.segment(make_photo(), concept, min_score=0))
    assert function.detect(context, Image.fromarray(make_photo())) == expected != []

    used_readings = []
    monkeypatch.setattr(Segmenter, "segment", lambda self, *_: used_readings.append(self.reading))
    monkeypatch.setattr("masklike.adapters.fiftyone.to_fiftyone", lambda result: result)
    sample = MagicMock(**{"has_field.return_value": False})
    label_samples(SimpleNamespace(iter_samples=lambda autosave: [sample]), tiny_segmenter, concept)
    assert used_readings == [reading] and tiny_segmenter.reading == ReadOptions()
