import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from evaluation.synthetic_datasets import make_square_scene, save_image

from masklike import Segmenter
from masklike.core.result import Result
from masklike.evaluation.benchmarks import load_benchmark
from masklike.evaluation.benchmarks.labeled import is_labeled_directory
from masklike.evaluation.episodes import Episode, LabeledImage, Sample
from masklike.evaluation.metrics import Outcome, PixelCounts, SetBootstrap, compare_objects
from masklike.evaluation.object_metrics import InstanceCounts, compute_boundary_f, count_instances
from masklike.io.exports import Record, export
from masklike.io.instance_labels import split_instances
from masklike.storage.outcome_cache import CACHE_FILE_NAME


def parse_labels(row):
    return np.array([[int(digit) for digit in row]])


@pytest.mark.parametrize(
    ("prediction", "truth", "expected", "accuracy"),
    [
        ("2222111100", "1111222200", (2, 2, [2] * 10), 1),
        ("1111111100", "1111222200", (1, 2, [0] * 10), 0),  # An IoU of exactly 0.5 is no match.
        ("1110222203", "1111222200", (3, 2, [2] * 5 + [1] * 5), (2 / 3 + 1 / 4) / 2),
        ("0000000000", "1111222200", (0, 2, [0] * 10), 0),
        ("0000000000", "0000000000", (0, 0, [0] * 10), 1),
    ],
)
def test_instances_are_matched_by_iou(prediction, truth, expected, accuracy):
    counts = count_instances(split_instances(parse_labels(prediction), "cell"), parse_labels(truth))
    assert counts == expected
    assert counts.segmentation_accuracy == pytest.approx(accuracy)


def make_stripes(*edges):
    """Return 200 x 200 labels that increase at each column in `edges`. The tolerance is 3 pixels."""
    return np.tile(np.searchsorted(edges, np.arange(200), side="right"), (200, 1))


@pytest.mark.parametrize(
    ("predicted_edges", "true_edges", "expected"),
    [([53], [50], 1), ([54], [50], 0), ([50], [50, 100], 2 / 3), ([], [50], 0), ([], [], 1)],
)
def test_boundary_f(predicted_edges, true_edges, expected):
    actual = compute_boundary_f(make_stripes(*predicted_edges), make_stripes(*true_edges))
    assert actual == pytest.approx(expected)


def test_boundaries_between_objects_count_only_if_the_labels_have_instances():
    labels = make_stripes(50, 100)
    result = Result(labels.shape, {"cell": 1.0}, tuple(split_instances(make_stripes(50), "cell")))
    assert compare_objects(result, LabeledImage("a.png", labels > 0)) == (1, None)
    boundary_f, counts = compare_objects(result, LabeledImage("a.png", labels > 0, instance_labels=labels))
    assert (boundary_f, counts[:2]) == (pytest.approx(2 / 3), (1, 2))


def test_f1_and_count_error_are_pooled_and_the_others_are_averaged():
    episodes = [Episode("set", "cell", Sample(name, (), read=None), ()) for name in "ab"]
    outcomes = [
        Outcome(PixelCounts(1, 0, 0, 0), 1.0, True, 1.0, False, boundary_f, counts)
        for boundary_f, counts in [(1, InstanceCounts(4, 2, [2] * 10)), (0.5, InstanceCounts(6, 8, [0] * 10))]
    ]
    metrics = SetBootstrap(episodes).compute_object_metrics(outcomes)
    expected = {"boundary_f": 75, "instance_f1": 20, "segmentation_accuracy": 25, "count_error": 40}
    assert {name: replicates[0] for name, replicates in metrics.items()} == pytest.approx(expected)
    assert Outcome.from_dict(json.loads(json.dumps(outcomes[0].to_dict()))) == outcomes[0]


@pytest.fixture
def records(tmp_path):
    """Two images in `set/images`, each with a square that consists of two objects."""
    records = []
    for seed, name in enumerate("ab"):
        pixels, mask = make_square_scene(seed)
        labels = (mask > 0) * (1 + (np.cumsum(mask > 0, axis=1) > 9))
        result = Result(labels.shape, {"object": 1.0}, tuple(split_instances(labels, "object")))
        records.append(
            Record(f"{name}.png", name, save_image(tmp_path / f"set/images/{name}.png", pixels), result)
        )
    return records


@pytest.mark.parametrize(
    ("format_name", "destination", "source"),
    [
        ("instances", "set/labels", "set"),
        ("imagej-roi", "set/labels", "set"),
        ("coco", "x", "x"),
        ("labelme", "x", "x"),
    ],
)
def test_samples_have_instances(format_name, destination, source, records, tmp_path):
    export(format_name, records, ["object"], tmp_path / destination)
    queries = [episode.query.read() for episode in load_benchmark(str(tmp_path / source)).episodes]
    for query, record in zip(queries, records, strict=True):
        assert count_instances(record.result.instances, query.instance_labels) == (2, 2, [2] * 10)


def test_yolo_labels_are_not_mistaken_for_label_images(records, tmp_path):
    export("yolo", records, ["object"], tmp_path / "yolo")
    save_image(tmp_path / "yolo/labels/preview.png", np.zeros((4, 4)))
    assert not is_labeled_directory(tmp_path / "yolo")


def test_command_reports_instance_metrics_and_passes_instances(run_eval, records, tmp_path, monkeypatch):
    export("instances", records, ["object"], tmp_path / "set/labels")
    learned, learn = [], Segmenter.learn
    monkeypatch.setattr(
        Segmenter, "learn", lambda self, each, **options: learned.extend(each) or learn(self, each, **options)
    )
    output, record, directory = run_eval("set", "--method", "rebase")
    assert [example.instance_labels.max() for example in learned] == [2, 2]
    counts = [
        json.loads(line)["instances"] for line in (directory / "episodes.jsonl").read_text().splitlines()
    ]
    (row,) = record["rows"]
    assert row["count_error"]["value"] == 100 * sum(abs(each["predicted"] - 2) for each in counts) / 4
    for name in ("instance_f1", "segmentation_accuracy", "count_error", "boundary_f"):
        assert row[name] == row["sets"]["set"][name] is not None
    assert "instance F1" in output and "count error" in output
    assert run_eval("set", "--method", "rebase")[1]["rows"][0]["instance_f1"] == row["instance_f1"]


def test_masks_get_only_boundary_f_and_older_outcomes_are_recomputed(
    run_eval, table_path, tmp_path, monkeypatch
):
    arguments = table_path, "--method", "rebase", "--sets", "cells"
    with monkeypatch.context() as patch:
        patch.setattr("masklike.evaluation.measurement.OUTCOME_VERSION", 1)
        run_eval(*arguments)
    with closing(
        sqlite3.connect(tmp_path / "masklike-eval" / CACHE_FILE_NAME, autocommit=True)
    ) as connection:
        connection.execute("UPDATE outcomes SET outcome = json_remove(outcome, '$.boundary_f')")
    output, record, _ = run_eval(*arguments)
    assert record["reused_outcomes"] == 0 and record["rows"][0]["instance_f1"] is None
    assert "boundary F" in output and "instance F1" not in output
