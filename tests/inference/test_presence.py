"""Presence, anomaly concepts and leave-one-out validation, with the real `fast` networks."""

import warnings

import numpy as np
import pytest
from PIL import Image
from scenes import EXAMPLE_COINS, compute_iou, make_background, make_scene

from masklike import Concept, Example, Segmenter
from masklike.cli import main
from masklike.core.errors import InputError, MasklikeWarning

SIZE_HW = (300, 300)
GOOD = [make_background(SIZE_HW, seed) for seed in range(7)]
NEGATIVES = [Example(pixels, negative=True) for pixels in GOOD[:4]]
SCENES = [make_scene(SIZE_HW, 1, 90, seed, coins=EXAMPLE_COINS) for seed in range(1, 5)]
EXAMPLES = [Example(pixels, labels > 0, "coin") for pixels, labels in SCENES]


@pytest.mark.parametrize("negative_count", [1, 2, 4])
def test_negatives_alone_give_a_concept_of_what_deviates(fast_segmenter, negative_count):
    concept = Concept.from_bytes(fast_segmenter.learn(NEGATIVES[:negative_count]).to_bytes())
    assert concept.classes == ("anomaly",) and not concept.validation
    assert not any(fast_segmenter.segment(pixels, concept).instances for pixels in GOOD[4:])
    for pixels, labels in SCENES[:2]:
        assert compute_iou(fast_segmenter.segment(pixels, concept).mask, labels > 0) > 0.7


def test_an_anomaly_concept_takes_the_negatives_name_and_a_false_alarm_rate(fast_segmenter):
    negatives = [Example(pixels, None, "scratch", negative=True) for pixels in GOOD[:4]]
    concept = fast_segmenter.learn(negatives, false_alarm_rate=0.25)
    assert concept.classes == ("scratch",)
    assert not any(fast_segmenter.segment(pixels, concept).instances for pixels in GOOD[:4])
    with pytest.raises(InputError, match="needs 3 images"):
        fast_segmenter.learn(negatives[:3], false_alarm_rate=0.25)


def test_unreadable_negatives_alone_are_an_error(tiny_segmenter, tmp_path):
    with pytest.warns(MasklikeWarning), pytest.raises(InputError, match="None of the negative images"):
        tiny_segmenter.learn([Example(tmp_path / "missing.png", negative=True)])


@pytest.mark.parametrize("size_hw", [(1, 1), (40, 50)])
def test_a_uniform_negative_gives_finite_scores(tiny_segmenter, size_hw):
    uniform = np.full((*size_hw, 3), 7, np.uint8)
    for examples in ([], EXAMPLES[:1]):
        concept = tiny_segmenter.learn([*examples, Example(uniform, negative=True)], validate=False)
        for image in (uniform, GOOD[0]):
            assert 0 <= tiny_segmenter.segment(image, concept, min_score=0).score <= 1


def test_the_examples_own_background_is_rejected_without_negatives(fast_segmenter):
    concept = fast_segmenter.learn(EXAMPLES[:1])
    assert max(fast_segmenter.segment(pixels, concept).score for pixels in GOOD[4:]) < 0.5
    assert min(fast_segmenter.segment(pixels, concept).score for pixels, _ in SCENES[1:]) > 0.75


def test_a_class_does_not_depend_on_the_other_classes(fast_segmenter):
    eyes, labels = make_scene(SIZE_HW, 0, 90, 3, eyes=1)
    alone, together = (
        fast_segmenter.segment(SCENES[3][0], fast_segmenter.learn([EXAMPLES[0], *others]))
        for others in ([], [Example(eyes, labels < 0, "eye")])
    )
    assert alone.scores["coin"] == together.scores["coin"]
    assert compute_iou(alone.mask, together.mask_of("coin")) > 0.99


def test_learn_reports_the_iou_of_each_example_when_left_out(fast_segmenter):
    with warnings.catch_warnings(action="error", category=MasklikeWarning):
        concept = fast_segmenter.learn([*EXAMPLES[:3], NEGATIVES[0]])
    validation = Concept.from_bytes(concept.to_bytes()).validation["coin"]
    assert validation == concept.validation["coin"] and validation.outlier_index is None
    others = fast_segmenter.learn([*EXAMPLES[1:3], NEGATIVES[0]], validate=False)
    expected = compute_iou(fast_segmenter.segment(SCENES[0][0], others).mask, SCENES[0][1] > 0)
    assert validation.example_ious[0] == pytest.approx(expected, abs=0.06)
    assert validation.iou == pytest.approx(np.mean(validation.example_ious))
    assert not others.validation and not fast_segmenter.learn(EXAMPLES[:1]).validation


def test_validation_does_not_change_the_concept(tiny_segmenter):
    with warnings.catch_warnings(action="ignore"):
        first, second = (tiny_segmenter.learn(EXAMPLES[:2], validate=flag) for flag in (True, False))
    assert first.fingerprint == second.fingerprint
    assert all(np.array_equal(x, second.states["coin"][key]) for key, x in first.states["coin"].items())


def test_learn_names_an_example_whose_mask_misses_its_object(tmp_path, capsys):
    arguments = ["learn", "--preset", "fast", "-o", str(tmp_path / "coin.masklike")]
    for index, (pixels, labels) in enumerate(SCENES):
        mask = np.roll(labels > 0, 150, axis=(0, 1)) if index == 2 else labels > 0
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        Image.fromarray(mask).save(tmp_path / f"{index}_mask.png")
        arguments += ["--example", str(tmp_path / f"{index}.png"), str(tmp_path / f"{index}_mask.png")]
    assert main(arguments) == 0
    output = capsys.readouterr()
    assert "'object': leave-one-out IoU 0." in output.out
    assert [f"{index}.png" in output.err for index in range(4)] == [False, False, True, False]
    assert Concept.load(tmp_path / "coin.masklike").validation["object"].outlier_index == 2


def test_suggestions_for_a_concept_skip_what_its_examples_cover(fast_segmenter):
    eyes = [make_scene(SIZE_HW, 0, 90, seed, eyes=1)[0] for seed in (3, 4)]
    images = [pixels for pixels, _ in SCENES] + eyes
    assert fast_segmenter.suggest(images, 1)[0] < 4
    assert fast_segmenter.suggest(images, 1, concept=fast_segmenter.learn(EXAMPLES))[0] >= 4


def test_cached_features_spare_learn_the_encoder(tiny_settings, tmp_path, monkeypatch):
    segmenter = Segmenter.from_settings(tiny_settings, cache=tmp_path)
    segmenter.cache_features(EXAMPLES[:1])
    monkeypatch.setattr(segmenter.networks[0], "_run_batch", None)
    assert segmenter.learn(EXAMPLES[:1], validate=False).classes == ("coin",)
