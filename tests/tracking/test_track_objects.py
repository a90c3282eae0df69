"""`Segmenter.track_objects` on tiny models: order, identity, resuming, ranges and bad input."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tracking_samples import draw_clip, paint_track_ids

from masklike import Example, MasklikeError, Segmenter
from masklike.core.cancellation import cancel_on
from masklike.inference.tracking.journal import JOURNAL_NAME
from masklike.inference.tracking.spans import get_affected_range

FRAMES, LABELS = draw_clip(12)


@pytest.fixture(scope="module")
def memory_segmenter(tiny_settings, tiny_model):
    return Segmenter.from_settings(replace(tiny_settings, decoder=tiny_model("sam2_video")))


def track_labels(segmenter, *arguments, **options):
    return [paint_track_ids(result) for result in segmenter.track_objects(*arguments, **options)]


@pytest.mark.parametrize("indices", [[0], [11], [5], [2, 3, 9]])
def test_objects_keep_their_values_in_both_directions(tiny_segmenter, indices):
    actual = np.array(track_labels(tiny_segmenter, FRAMES, {index: LABELS[index] for index in indices}))
    assert np.array_equal(actual[indices], LABELS[indices])
    for track_id in (3, 700):
        masks, expected = actual == track_id, track_id == LABELS
        assert ((masks & expected).sum(axis=(1, 2)) / (masks | expected).sum(axis=(1, 2))).min() > 0.5


def test_class_names_and_scores(tiny_segmenter):
    keyframes = {0: LABELS[0], 1: np.zeros_like(LABELS[0])}
    first, second = tiny_segmenter.track_objects(FRAMES[:2], keyframes, class_names={700: "box"})
    assert {(each.track_id, each.class_name) for each in first.instances} == {(3, "object"), (700, "box")}
    assert (first.scores, second.scores) == ({"object": 1, "box": 1}, {"object": 0, "box": 0})


@pytest.mark.parametrize("is_volume", [False, True])
@pytest.mark.parametrize("step_count", [3, 9])
def test_an_interrupted_run_resumes_with_identical_results(memory_segmenter, tmp_path, step_count, is_volume):
    arguments, steps = (memory_segmenter, FRAMES, {11: LABELS[11]}), []
    expected = track_labels(*arguments, is_volume=is_volume)
    assert is_volume or expected[0].any()

    def count_step(index):
        steps.append(index)
        if len(steps) == step_count:
            raise KeyboardInterrupt

    options = {"state_directory": tmp_path, "on_progress": count_step, "is_volume": is_volume}
    with pytest.raises(KeyboardInterrupt):
        track_labels(*arguments, **options)
    assert np.array_equal(track_labels(*arguments, **options), expected)
    assert len(steps) == 11 + step_count % 8


def test_a_corrected_frame_changes_only_its_range(tiny_segmenter):
    keyframes = {index: LABELS[index] for index in (1, 4, 9)}
    before = track_labels(tiny_segmenter, FRAMES, keyframes)
    keyframes[6] = np.roll(LABELS[6], 3, axis=0)
    affected, steps = get_affected_range(keyframes, 6, len(FRAMES)), []
    before[affected.start : affected.stop] = track_labels(
        tiny_segmenter, FRAMES, keyframes, start=affected.start, stop=affected.stop, on_progress=steps.append
    )
    assert affected == range(5, 9) and set(steps) == {5, 7, 8}
    assert np.array_equal(before, track_labels(tiny_segmenter, FRAMES, keyframes))


def test_the_affected_range_extends_past_a_keyframe_that_lacks_an_object():
    keyframes = {1: LABELS[1], 4: LABELS[4], 6: LABELS[6] * (LABELS[6] == 3), 9: LABELS[9]}
    assert get_affected_range(keyframes, 4, 12) == range(2, 9)


def test_a_concept_gives_track_ids_and_resumes(tiny_segmenter, tmp_path):
    concept, steps = tiny_segmenter.learn([Example(FRAMES[0], LABELS[0] == 3, "disk")]), []
    options = {"concept": concept, "min_score": 0, "state_directory": tmp_path, "on_progress": steps.append}
    expected = track_labels(tiny_segmenter, FRAMES[[0, 0, 0]], **options)
    assert expected[0].any() and np.array_equal(expected[0], expected[2])
    assert np.array_equal(track_labels(tiny_segmenter, FRAMES[[0, 0, 0]], start=1, **options), expected[1:])
    assert steps == [0, 1, 2]


def test_cancellation_stops_a_backward_pass(tiny_segmenter):
    event = threading.Event()
    with cancel_on(event), pytest.raises(CancelledError):
        next(tiny_segmenter.track_objects(FRAMES, {11: LABELS[11]}, on_progress=lambda _: event.set()))


@pytest.mark.parametrize(
    ("mode", "expected_ids"), [("I;16", {3, 700}), ("P", {3, 9}), ("RGB", {3, 0x090000})]
)
def test_a_keyframe_file_keeps_its_values(tiny_segmenter, tmp_path, mode, expected_ids):
    small = np.minimum(LABELS[0], 9).astype(np.uint8)
    colors = np.stack([small * (small == 9), 0 * small, small * (small == 3)], axis=2)
    image = Image.fromarray({"I;16": LABELS[0], "P": small, "RGB": colors}[mode])
    if mode == "P":
        image.putpalette([value for index in range(10) for value in (20 * index, 0, 10 * index)])
    image.save(tmp_path / "labels.png")
    (result,) = tiny_segmenter.track_objects(FRAMES[:1], {0: tmp_path / "labels.png"})
    assert {instance.track_id for instance in result.instances} == expected_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either keyframes"),
        ({"keyframes": [LABELS[0]]}, "keyframes is a list"),
        ({"keyframes": {12: LABELS[0]}}, "index 12. Give integers from 0 to 11"),
        ({"keyframes": {0: 0 * LABELS[0]}}, "no object"),
        ({"keyframes": {2: LABELS[0][1:]}}, "Keyframe 2: .*pixels"),
        ({"keyframes": {0: LABELS[0] / 2}}, "integers"),
        ({"keyframes": {0: LABELS[0]}, "start": 5, "stop": 4}, "start is 5"),
        ({"keyframes": {0: LABELS[0]}, "spacing_zyx": (1, 0, 1)}, "spacing_zyx"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tiny_segmenter, options, message):
    with pytest.raises(MasklikeError, match=message):
        tiny_segmenter.track_objects(FRAMES, **options)


def test_a_corrupt_journal_is_reported_by_name(tiny_segmenter, tmp_path):
    (tmp_path / JOURNAL_NAME).write_text("not a database" * 100)
    with pytest.raises(MasklikeError, match=JOURNAL_NAME):
        next(tiny_segmenter.track_objects(FRAMES, {0: LABELS[0]}, state_directory=tmp_path))
