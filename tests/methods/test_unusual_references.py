"""The default method on unusual sets of references and query sizes, with tiny networks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scenes import make_background

from masklike import Example, Segmenter
from masklike.inference.references import load_labeled_images
from masklike.methods.default.anomaly import fit_anomaly_model
from masklike.methods.default.method import MaskLike
from masklike.methods.default.pixel_head import fitting, preparation, samples
from masklike.methods.default.pixel_head.context import compute_window_boxes
from masklike.methods.default.pixel_head.geometry import measure_geometry
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.samples import sample_references

BACKGROUNDS = [make_background((75, 75), seed) for seed in range(4)]


def draw_discs():
    """Return 36 identical discs and their labels, row by row."""
    labels = np.zeros((192, 192), np.int32)
    for index in range(36):
        cv2.circle(labels, (16 + 32 * (index % 6), 16 + 32 * (index // 6)), 8, index + 1, -1)
    return np.dstack([np.where(labels, 220, 30).astype(np.uint8)] * 3), labels


DISCS, DISC_LABELS = draw_discs()


def load_references(segmenter, examples, class_names=("object",)):
    images, _ = load_labeled_images(examples, segmenter.reading, segmenter._encode_image)
    return [image.to_reference("object", class_names) for image in images]


@pytest.mark.parametrize("size_hw", [(75, 75), (61, 97), (300, 300)])
def test_a_mask_of_the_whole_image_gives_no_background(tiny_segmenter, size_hw):
    example = Example(make_background(size_hw, 0), np.ones(size_hw, bool))
    state = tiny_segmenter.learn([example], validate=False).states["object"]
    assert not state["background_means"].any() and state["labels"].min() > 0.99


@pytest.mark.parametrize("negative_count", [1, 3])
def test_a_defect_beside_a_negative_region_does_not_raise_the_threshold(tiny_segmenter, negative_count):
    examples = [Example(pixels, negative=True) for pixels in BACKGROUNDS[:negative_count]]
    examples.insert(0, Example(BACKGROUNDS[3], np.indices((75, 75))[0] < 15, negative=True))
    references, method = load_references(tiny_segmenter, examples), MaskLike()
    features = [method.extract_features(reference.image, torch.ones(1)) for reference in references]
    sampled = method.sample_references(references, torch.ones(1), False)
    expected = fit_anomaly_model(sampled, features.__getitem__)["anomaly_threshold"]
    features[0][:, -3:] *= -1
    assert fit_anomaly_model(sampled, features.__getitem__)["anomaly_threshold"] == expected


@pytest.mark.parametrize("negative_count", [10, 11, 16, 32, 64])
def test_many_references_sample_every_patch_position(tiny_segmenter, negative_count):
    (reference,) = load_references(tiny_segmenter, [Example(BACKGROUNDS[0], negative=True)])
    side = len(reference.image.features.last_block)
    positions = torch.arange(side**2).view(1, side, side, 1).expand(3, -1, -1, -1).float()
    references = [replace(reference) for _ in range(negative_count)]
    sampled = sample_references(references, lambda _: positions, False)
    assert len(torch.cat([sample.background.features.flatten() for sample in sampled]).unique()) == side**2


@pytest.mark.parametrize(("negative_count", "expected_fraction"), [(0, 1), (1, 0.75), (16, 0.75)])
def test_negative_images_do_not_displace_positive_crops(negative_count, expected_fraction):
    inputs, is_known = HeadInput(DISCS, torch.zeros(1, 2, 2)), np.ones(DISC_LABELS.shape, bool)
    positive, negative = (samples.TrainingImage(inputs, x, is_known) for x in (DISC_LABELS, 0 * DISC_LABELS))
    images, generator = [positive, *[negative] * negative_count], np.random.default_rng(0)
    foreground = torch.cat([samples.sample_batch(images, False, generator)[2][:, 0] for _ in range(25)])
    assert foreground.flatten(1).any(dim=1).float().mean() == pytest.approx(expected_fraction, abs=0.12)


@pytest.mark.parametrize("kind", ["negative region", "other class", "enclosing class"])
def test_pseudo_labels_respect_the_other_labels(tiny_segmenter, monkeypatch, kind):
    monkeypatch.setattr(preparation, "_compute_relative_similarity", lambda _, labels: np.ones(labels.shape))
    is_last_row = DISC_LABELS > 30
    other = {
        "negative region": Example(DISCS, is_last_row, negative=True),
        "other class": Example(DISCS, is_last_row, "other"),
        "enclosing class": Example(DISCS, DISC_LABELS > 0, "other"),
    }[kind]
    references = load_references(
        tiny_segmenter, [Example(DISCS, DISC_LABELS == 1), other], ("object", "other")
    )
    image = preparation.prepare_reference(
        MaskLike(), references[0], measure_geometry(references), torch.ones(1)
    ).image
    rows, columns = np.mgrid[16:192:32, 16:192:32] * len(image.labels) // 192  # The discs' centers.
    is_labeled = image.labels[rows, columns] > 0
    assert image.is_known[rows, columns].all() and is_labeled[:-1].all()
    assert is_labeled[-1].tolist() == [kind == "enclosing class"] * 6


@pytest.mark.parametrize("size_hw", [(1, 1), (2, 50), (700, 3)])
def test_windows_are_never_empty(size_hw):
    boxes, _ = compute_window_boxes(size_hw, 0.3)
    assert all(left < right and top < bottom for left, top, right, bottom in boxes)


@pytest.mark.parametrize("tiles", [True, False])
def test_query_windows_follow_the_tiles_option_and_the_scale_limit(tiny_settings, monkeypatch, tiles):
    for name, value in (("STEP_COUNT", 2), ("compute_required_score", lambda *_: -1)):
        monkeypatch.setattr(fitting, name, value)
    segmenter = Segmenter.from_settings(replace(tiny_settings, options={"tiles": tiles}))
    concept = segmenter.learn([Example(DISCS, instance_labels=DISC_LABELS)], validate=False)
    segmenter.check_concept(concept)
    method, states = segmenter._fitted[concept]
    (reference,) = load_references(segmenter, [Example(DISCS, negative=True)])

    def score_pixels(pixels, object_size=None):
        image = replace(reference.image.with_pixels(pixels), object_size=object_size)
        return method.score_image(image, states["object"])

    height, width = score_pixels(np.tile(DISCS, (1, 2, 1)), 16).foreground_score.shape
    assert width == (2 if tiles else 1) * height
    assert score_pixels(DISCS[:8, :8]).working_scale == pytest.approx(1, abs=0.1)
    assert score_pixels(DISCS[:8, :8], 0.01).working_scale == 8
