"""Learning from examples, and the concept as a value and as a file."""

import json
import threading
from concurrent.futures import CancelledError
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene

from masklike import Concept, Example, Segmenter
from masklike.core.cancellation import cancel_on
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, MasklikeWarning, OutputError
from masklike.inference.calibration import (
    MAX_FITTED_NEGATIVES,
    compute_shared_threshold,
    compute_threshold,
    split_negatives,
)

pytestmark = pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
PIXELS, LABELS = make_scene((120, 160), 2, 36, 0)


@pytest.fixture(scope="module")
def concept(tiny_segmenter):
    return tiny_segmenter.learn([Example(PIXELS, LABELS == 1, "a/b"), Example(PIXELS, LABELS == 2, "=硬币")])


def test_a_saved_concept_gives_the_same_results(tiny_segmenter, concept, tmp_path):
    concept.save(tmp_path / "c")
    loaded = Concept.load(tmp_path / "c")
    assert (loaded.classes, loaded.fingerprint) == (("a/b", "=硬币"), concept.fingerprint)
    first, second = (tiny_segmenter.segment(PIXELS, each, min_score=0) for each in (concept, loaded))
    assert first.scores == second.scores and first.mask.any() and (first.mask == second.mask).all()
    assert tiny_segmenter.settings.encoder.encode() not in (tmp_path / "c").read_bytes()


def test_a_concept_cannot_be_changed(concept):
    with pytest.raises(FrozenInstanceError):
        concept.min_score = 0
    with pytest.raises(ValueError, match="read-only"):
        concept.states["a/b"]["mean"][0] = 1


@pytest.mark.parametrize("change", [{"preset": "best"}, {"method": "rebase"}, {"options": {"gate": False}}])
def test_mismatched_settings_error_names_the_remedy(tiny_settings, concept, change):
    with pytest.raises(InputError, match=f"Choose the concept's {next(iter(change))}, or learn it again"):
        Segmenter.from_settings(replace(tiny_settings, **change)).segment(PIXELS, concept)


def test_a_concept_keeps_the_options_that_it_was_learned_with(tiny_settings, tiny_segmenter):
    learner = Segmenter.from_settings(replace(tiny_settings, options={"drop": 0.5, "trim": 3}))
    concept = learner.learn([Example(PIXELS, PIXELS[..., 0] > 127)])
    made_by = {**concept.made_by, "options": {**concept.made_by["options"], "removed_stage": True}}
    actual = tiny_segmenter.segment(PIXELS, replace(concept, made_by=made_by), min_score=0)
    expected = learner.segment(PIXELS, concept, min_score=0)
    assert actual.scores == expected.scores and (actual.mask == expected.mask).all()


def test_other_files_are_neither_loaded_nor_overwritten(concept, tmp_path):
    whole = concept.to_bytes()
    for content in (b"", b"my notes", whole[:-9], safetensors.numpy.save({"weight": np.zeros(2)})):
        (tmp_path / "c").write_bytes(content)
        with pytest.raises(InputError, match="not a masklike concept"):
            Concept.load(tmp_path / "c")
        with pytest.raises(OutputError, match="Choose another name"):
            concept.save(tmp_path / "c")
        assert (tmp_path / "c").read_bytes() == content
    newer = np.frombuffer(json.dumps({"version": 99}).encode(), np.uint8)
    with pytest.raises(InputError, match="Upgrade"):
        Concept.from_bytes(safetensors.numpy.save({"masklike-concept": newer}))


def test_masks_of_one_class_in_one_image_merge(tiny_segmenter):
    apart = tiny_segmenter.learn([Example(PIXELS, LABELS == 1), Example(PIXELS.copy(), LABELS == 2)])
    together = tiny_segmenter.learn([Example(PIXELS, LABELS > 0)])
    assert all(
        (apart.states["object"][key] == value).all() for key, value in together.states["object"].items()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "No example is positive"),
        (lambda: [Example(PIXELS, LABELS > 0, negative=True)], "No example is positive"),
        (lambda: [(PIXELS, LABELS > 0)], "list of examples"),
        (lambda: [Example(PIXELS)], "marks nothing"),
        (lambda: [Example(PIXELS, LABELS > 9)], "is empty"),
        (lambda: [Example(PIXELS, LABELS[:50] > 0)], "160"),
        (lambda: [Example("nowhere.jpg", LABELS > 0)], "nowhere.jpg"),
        (lambda: [Example(PIXELS, LABELS > 0, box=(0, 0, 9, 9))], "one or the other"),
        (lambda: [Example(PIXELS, box=(50, 50, 20, 90))], "left, top, right, bottom"),
        (lambda: [Example(PIXELS, box=(1, 2, 3))], "left, top, right, bottom"),
        (lambda: [Example(PIXELS, clicks=[(170, 5)])], "outside the 160 x 120"),
        (lambda: [Example(PIXELS, clicks=(17, 5))], r"list of \(x, y\)"),
        (lambda: [Example(PIXELS, LABELS > 0, " ")], "class name"),
    ],
)
def test_a_bad_example_names_the_remedy(tiny_segmenter, make, message):
    with pytest.raises(InputError, match=message):
        tiny_segmenter.learn(make())


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from([0.02, 0.05, 0.1, 0.3]), st.integers(49, 200))
def test_the_threshold_keeps_the_false_alarm_rate(rate, count):
    scores = np.random.default_rng(count).random((400, count))
    expected_rate = 1 - np.mean(
        [compute_threshold(list(row), rate) for row in scores]
    )  # The scores are uniform.
    assert rate - 1 / count - 0.005 < expected_rate < rate + 0.005


def test_a_changed_or_missing_array_is_detected(concept):
    arrays = safetensors.numpy.load(concept.to_bytes())
    mean = arrays.pop("0/mean")
    for change in ({}, {"0/mean": mean + 1}, {"0/mean": mean[None]}, {"0/other": mean}):
        with pytest.raises(InputError, match="damaged"):
            Concept.from_bytes(safetensors.numpy.save({**arrays, **change}))


def test_a_change_to_any_header_field_is_detected(concept):
    arrays = safetensors.numpy.load(concept.to_bytes())
    header = json.loads(arrays["masklike-concept"].tobytes())
    changes = {
        "version": 1,
        "classes": header["classes"][::-1],
        "made_by": {**header["made_by"], "preset": "best"},
        "min_score": 0.1,
        "examples_digest": "0",
        "read_with": {"channel": 1},
        "state_version": 0,
        "instances_digest": "0",
        "class_definitions": [],
        "validation": {"a": [0.5, [], None]},
        "checksum": 0,
    }
    assert changes.keys() == header.keys()
    for key, value in changes.items():
        arrays["masklike-concept"] = np.frombuffer(json.dumps({**header, key: value}).encode(), np.uint8)
        with pytest.raises(InputError, match="checksum"):
            Concept.from_bytes(safetensors.numpy.save(arrays))


def test_imported_class_definitions_survive_learning_and_saving(tiny_segmenter):
    imported = ClassDefinition("unused", 9), ClassDefinition("coin", 41, "#102030")
    examples = [
        Example(PIXELS, LABELS == 1, "coin", class_definitions=imported),
        Example(PIXELS, LABELS == 2, "other", class_definitions=[ClassDefinition("other", 41)]),
        Example(PIXELS, LABELS > 0, "plain"),
    ]
    concept = Concept.from_bytes(tiny_segmenter.learn(examples).to_bytes())
    assert concept.class_definitions == (*imported, ClassDefinition("other"), ClassDefinition("plain"))


def test_segment_stops_once_it_is_cancelled(tiny_segmenter, concept):
    with cancel_on(event := threading.Event()):
        assert tiny_segmenter.segment(PIXELS, concept).scores
        event.set()
        with pytest.raises(CancelledError):
            tiny_segmenter.segment(PIXELS, concept)


def test_the_false_alarm_rate_holds_for_every_class(tiny_segmenter, concept):
    scored = [("a", {"a": 0.2, "b": 0.9}), ("b", {"a": 0.8, "b": 0.4})]
    assert compute_shared_threshold(scored, ["a", "b"], 0.5) == 0.401
    assert compute_shared_threshold([("neither", scored[0][1])], ["a", "b"], 0.5) == 0.901
    with pytest.raises(InputError, match=r"without '=硬币'.*before any --class"):
        tiny_segmenter.calibrate(concept, [Example(PIXELS, None, "a/b", negative=True)], 0.5)
    with pytest.raises(InputError, match="list of images"):
        tiny_segmenter.calibrate(concept, "good/parts", 0.5)


def test_any_number_of_negative_images_costs_what_a_few_do(tiny_segmenter, monkeypatch):
    sizes, learn = [], type(tiny_segmenter._method).fit
    monkeypatch.setattr(
        type(tiny_segmenter._method),
        "fit",
        lambda self, given: (sizes.append(len(given)), learn(self, given))[1],
    )
    images = np.random.default_rng(0).integers(256, size=(1500, 8, 8, 3), dtype=np.uint8)
    tiny_segmenter.learn([Example(PIXELS, LABELS > 0), *(Example(image, negative=True) for image in images)])
    assert sizes == [1 + MAX_FITTED_NEGATIVES]


def test_a_class_with_few_negatives_keeps_them_beside_one_with_many():
    negatives = [Example(PIXELS, None, name, negative=True) for name in ["many"] * 500 + ["few"] * 5]
    assert [example.class_name for example in split_negatives(negatives, None)[0]].count("few") == 5


@pytest.mark.filterwarnings("error:The given NumPy array")
@pytest.mark.parametrize(
    "view", [np.fliplr, np.rot90, lambda x: np.broadcast_to(x, x.shape), lambda x: x[::2]]
)
def test_any_view_of_an_array_is_equivalent_to_its_copy(tiny_segmenter, view):
    pixels, mask = view(PIXELS), view(LABELS > 0)
    viewed, copied = (
        tiny_segmenter.learn(
            [Example(form(pixels), form(mask)), Example(form(pixels), form(~mask), negative=True)]
        )
        for form in (np.asarray, np.copy)
    )
    assert viewed.to_bytes() == copied.to_bytes()
    assert tiny_segmenter.segment(pixels, viewed).score == tiny_segmenter.segment(pixels.copy(), viewed).score


def test_one_unreadable_image_among_many_is_skipped(tiny_segmenter, concept, tmp_path):
    broken = tmp_path / "broken.png"
    broken.write_text("not an image")
    for attempt in (
        lambda: tiny_segmenter.suggest([broken, PIXELS], 2) == [1],
        lambda: tiny_segmenter.calibrate(concept, [broken, PIXELS], 0.5),
        lambda: tiny_segmenter.learn([Example(PIXELS, LABELS > 0), Example(broken, negative=True)]),
    ):
        with pytest.warns(MasklikeWarning, match=r"Skipped.*broken\.png"):
            assert attempt()
    with pytest.raises(InputError, match="needs 1 images"):
        tiny_segmenter.calibrate(concept, [broken], 0.5)
