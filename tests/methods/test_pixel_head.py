"""The pixel path with the real `fast` networks, on synthetic images whose instances are known."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from scenes import EXAMPLE_COINS, compute_iou, count_matches, make_background, make_scene
from skimage import data

from masklike import Concept, Example, MasklikeError, Segmenter
from masklike.io.images import read_image
from masklike.methods.base import Reference
from masklike.methods.default.method import uses_pixel_head
from masklike.methods.default.pixel_head import decoding, fitting
from masklike.methods.default.pixel_head.geometry import has_thick_parts
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.pixel_head.network import initialize_weights

PIXELS, LABELS = make_scene((320, 320), 40, 20, 1, coins=EXAMPLE_COINS, touching=0.8)
QUERY, QUERY_LABELS = make_scene((320, 320), 40, 20, 2, touching=0.8)


def compute_f1(result, labels):
    return 2 * count_matches(result.instances, labels) / (len(result.instances) + labels.max())


def with_pixel_size(pixels, millimeters):
    return replace(read_image(pixels), spacing_xy_mm=(millimeters, millimeters))


def draw_cracks(seed, thickness=2):
    generator, mask = np.random.default_rng(seed), np.zeros((320, 320), np.uint8)
    for top in (70, 160, 250):
        points = np.stack([np.arange(0, 330, 10), top + generator.normal(0, 6, 33).cumsum()], axis=1)
        cv2.polylines(mask, [points.astype(np.int32)], False, 1, thickness)
    gray = np.roll(data.gravel(), 90 * seed, axis=0)[:320, :320] // 3 + 110
    return np.where(mask, gray // 2, gray), mask > 0


@pytest.fixture(scope="module")
def concept(fast_segmenter):
    learned = fast_segmenter.learn([Example(with_pixel_size(PIXELS, 0.5), instance_labels=LABELS)])
    return Concept.from_bytes(learned.to_bytes())


def test_touching_instances_are_counted_and_ranked(fast_segmenter, concept):
    assert uses_pixel_head(concept.states["object"])
    result = fast_segmenter.segment(QUERY, concept)
    assert compute_f1(result, QUERY_LABELS) > 0.95 and compute_iou(result.mask, QUERY_LABELS > 0) > 0.85
    assert min(instance.area for instance in result.instances) >= 20
    best = fast_segmenter.segment(QUERY, concept, max_instances=10).instances
    assert count_matches(best, QUERY_LABELS) == 10 and best[0].score > best[-1].score
    assert fast_segmenter.explain(QUERY, concept).width > 320


@pytest.mark.parametrize("image", [data.rocket(), make_background((320, 320), 4)])
def test_image_without_the_class_has_no_instances(fast_segmenter, concept, image):
    assert fast_segmenter.segment(image, concept).instances == ()


@pytest.mark.parametrize(("size_hw", "count"), [((700, 1000), 200), ((130, 170), 6)])
def test_scene_of_another_size_is_searched_at_the_same_pixel_size(fast_segmenter, concept, size_hw, count):
    pixels, labels = make_scene(size_hw, count, 20, 3, touching=0.6)
    assert compute_f1(fast_segmenter.segment(pixels, concept), labels) > 0.95


@pytest.mark.parametrize("source", ["estimate", "metadata", "pixel_size", "object_size"])
def test_magnified_query_is_scaled_back(fast_segmenter, concept, source):
    pixels, labels = cv2.resize(QUERY, None, fx=3, fy=3), QUERY_LABELS.repeat(3, axis=0).repeat(3, axis=1)
    # The overrides must win over wrong metadata.
    image = (
        pixels if source == "estimate" else with_pixel_size(pixels, 0.5 / 3 if source == "metadata" else 1)
    )
    options = {"pixel_size": {"pixel_size": 0.5 / 3}, "object_size": {"object_size": 60}}.get(source, {})
    assert compute_f1(fast_segmenter.segment(image, concept, **options), labels) > 0.95


def test_downscaled_query_is_scaled_back(fast_segmenter, concept):
    pixels = cv2.resize(QUERY, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    assert compute_f1(fast_segmenter.segment(pixels, concept), QUERY_LABELS[::2, ::2]) > 0.85


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
def test_scale_overrides_are_validated(tiny_segmenter):
    mask = np.indices(LABELS.shape)[0] < 100
    concept = tiny_segmenter.learn([Example(with_pixel_size(PIXELS, 0.0005), mask)])
    for options, message in (({"pixel_size": 0.5}, "in millimeters"), ({"object_size": 0}, "positive")):
        with pytest.raises(MasklikeError, match=message):
            tiny_segmenter.segment(QUERY, concept, **options)


def test_pixel_size_for_measurements_needs_none_in_the_examples(tiny_segmenter):
    concept = tiny_segmenter.learn([Example(PIXELS, np.indices(LABELS.shape)[0] < 100)], validate=False)
    actual, expected = (tiny_segmenter.segment(QUERY, concept, pixel_size=size) for size in (0.1, None))
    assert actual.scores == expected.scores


def test_one_box_finds_the_other_instances(fast_segmenter):
    rows, columns = np.nonzero(LABELS == 1)
    box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    result = fast_segmenter.segment(QUERY, fast_segmenter.learn([Example(PIXELS, box=box)]))
    assert compute_f1(result, QUERY_LABELS) > 0.85


def test_thin_lines_keep_their_width(fast_segmenter):
    pixels, mask = draw_cracks(2)
    result = fast_segmenter.segment(pixels, fast_segmenter.learn([Example(*draw_cracks(1))]))
    assert compute_iou(result.mask, mask) > 0.65 and len(result.instances) <= 6
    assert result.mask.sum() == pytest.approx(mask.sum(), rel=0.15)


def test_choice_of_the_head_for_narrow_lines_does_not_depend_on_its_calibration(fast_segmenter, monkeypatch):
    monkeypatch.setattr(fitting, "STEP_COUNT", 60)
    monkeypatch.setattr(fitting, "predict_maps", lambda *args, **kw: decoding.predict_maps(*args, **kw) // 3)
    assert uses_pixel_head(fast_segmenter.learn([Example(*draw_cracks(1))]).states["object"])


@pytest.mark.parametrize(("thickness", "expected"), [(2, True), (3, True), (7, False)])
def test_a_tie_selects_the_head_for_lines_under_one_patch(fast_segmenter, monkeypatch, thickness, expected):
    monkeypatch.setattr(fitting, "STEP_COUNT", 2)
    monkeypatch.setattr(fitting, "has_thick_parts", lambda *_: False)
    monkeypatch.setattr(fitting, "score_labels", lambda *_, **__: 0.75)
    concept = fast_segmenter.learn([Example(*draw_cracks(1, thickness))], validate=False)
    assert uses_pixel_head(concept.states["object"]) == expected


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize("labels", [LABELS, draw_cracks(1)[1].astype(int)], ids=["instances", "lines"])
def test_labels_that_the_pixels_do_not_explain_keep_the_patch_path(fast_segmenter, labels):
    concept = fast_segmenter.learn([Example(make_background((320, 320), 1), instance_labels=labels)])
    assert not uses_pixel_head(concept.states["object"])


def test_lines_attached_to_a_body_count_as_thick():
    _, lines = draw_cracks(1)
    body = np.hypot(*(np.indices(lines.shape) - 150)) < 35
    references = [Reference(None, torch.from_numpy(mask)) for mask in (lines, lines | body)]
    assert [has_thick_parts([reference], 24) for reference in references] == [False, True]


def test_fitting_is_seeded_and_instances_change_the_fingerprint(tiny_settings, monkeypatch):
    monkeypatch.setattr(fitting, "STEP_COUNT", 4)
    monkeypatch.setattr(fitting, "compute_required_score", lambda *_: -1)

    def learn(labels, seed):
        examples = [Example(PIXELS, instance_labels=labels), Example(data.coffee(), negative=True)]
        return Segmenter.from_settings(replace(tiny_settings, options={"seed": seed})).learn(examples)

    first, second, other_seed, merged = (
        learn(LABELS, 0),
        learn(LABELS, 0),
        learn(LABELS, 1),
        learn((LABELS + 1) // 2, 0),
    )
    kernels = [concept.states["object"]["head.output.kernel"] for concept in (first, other_seed)]
    assert first.to_bytes() == second.to_bytes() and not np.array_equal(*kernels)
    assert first.examples_digest == merged.examples_digest and first.fingerprint != merged.fingerprint


@pytest.mark.parametrize("size_hw", [(1, 1), (3, 200), (203, 181)])
def test_blocks_leave_no_seams(monkeypatch, size_hw):
    generator = torch.Generator().manual_seed(0)
    weights = {key: 2.5 * x if x.ndim > 1 else x for key, x in initialize_weights(2, generator).items()}
    inputs = HeadInput(QUERY[: size_hw[0], : size_hw[1]].copy(), torch.randn(2, 5, 5, generator=generator))
    whole = decoding.predict_maps(weights, inputs)
    monkeypatch.setattr(decoding, "BLOCK_SIDE", 48)
    assert np.abs(decoding.predict_maps(weights, inputs).astype(int) - whole).max() <= 1
    assert whole.shape == (2, *size_hw) and np.ptp(whole) > 5
