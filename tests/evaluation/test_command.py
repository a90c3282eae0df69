import json
import re
import shlex
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from doc_examples import read_page
from evaluation.synthetic_datasets import make_square_scene, save_image, write_labeled_set
from PIL import Image

from masklike import Example, Segmenter
from masklike.cli import main
from masklike.storage.outcome_cache import CACHE_FILE_NAME

REBASE = ("--method", "rebase")


def get_metrics(record):
    return [(row["miou"], row["fb_iou"], row["sets"]) for row in record["rows"]]


def read_outcomes(directory):
    return [json.loads(line) for line in (directory / "episodes.jsonl").read_text().splitlines()]


def test_miou_matches_segmenter_predictions(run_eval, table_path, tiny_settings):
    segmenter, cells = (
        Segmenter.from_settings(replace(tiny_settings, method="rebase")),
        table_path.parent / "cells",
    )
    intersection = union = 0
    for query, reference in ("ab", "ba"):
        example = Example(cells / f"images/{reference}.jpg", cells / f"masks/cell/{reference}.png")
        prediction = segmenter.segment(
            cells / f"images/{query}.jpg", segmenter.learn([example]), min_score=0
        ).mask
        truth = np.asarray(Image.open(cells / f"masks/cell/{query}.png")) > 0
        intersection, union = intersection + (prediction & truth).sum(), union + (prediction | truth).sum()

    output, record, directory = run_eval(table_path, *REBASE)
    (row,) = record["rows"]
    assert intersection > 0
    assert row["sets"]["cells"]["miou"]["value"] == pytest.approx(100 * intersection / union, abs=1e-4)
    assert row["runs"] == [segmenter.describe()]
    assert f"{row['miou']['value']:.1f} [" in output
    assert "episodes, 1-shot: 5 episodes on 4 query images" in output
    assert "Includes cache hits" in output
    assert record["environment"]["versions"]["torch"]
    assert Image.open(directory / "worst-1-rebase-fast.jpg").height > 3 * 256


def test_superset_reuses_cached_outcomes_and_equals_fresh_run(run_eval, table_path):
    output, narrow, first = run_eval(table_path, *REBASE, "--limit", 1, "--sets", "cells")
    assert "PARTIAL (only cells; at most 1 query images a set)" in output
    _, wide, second = run_eval(table_path, *REBASE, "--sweep", "rank=0.005,0.5")
    _, fresh, _ = run_eval(table_path, *REBASE, "--sweep", "rank=0.005,0.5", "--fresh", "--no-cache")
    assert [record["reused_outcomes"] for record in (narrow, wide, fresh)] == [0, 1, 0]
    assert get_metrics(wide) == get_metrics(fresh)
    assert not fresh["rows"][0]["seconds_shared"]
    assert first != second
    assert json.loads((first / "record.json").read_text()) == narrow
    assert {path.name for path in second.glob("*.png")} == {"scores.png", "sweep-rank.png", "seconds.png"}


def test_interrupted_run_resumes_and_recomputes_changed_files(run_eval, table_path, tmp_path):
    _, complete, _ = run_eval(table_path)
    with closing(sqlite3.connect(tmp_path / "masklike-eval" / CACHE_FILE_NAME)) as database, database:
        database.execute("DELETE FROM outcomes WHERE rowid > 2")
    _, resumed, _ = run_eval(table_path)
    assert resumed["reused_outcomes"] == 2
    assert get_metrics(resumed) == get_metrics(complete)

    save_image(table_path.parent / "cells/masks/cell/a.png", make_square_scene(99)[1])
    assert run_eval(table_path)[1]["reused_outcomes"] == 3
    assert run_eval(table_path, "--score-at", 64)[1]["reused_outcomes"] == 0


@pytest.mark.parametrize(
    ("flags", "expected_directory"), [([], "cache/features"), (["--cache", "c"], "c"), (["--no-cache"], "")]
)
def test_feature_cache_directory(run_eval, table_path, tmp_path, flags, expected_directory):
    save_image(
        table_path.parent / "cells/images/a.jpg", make_square_scene(1000 + len(expected_directory))[0]
    )  # Not in an in-memory cache.
    run_eval(table_path, "--sets", "cells", *flags)
    assert {path.parent for path in tmp_path.rglob("*.features")} == (
        {tmp_path / expected_directory} if expected_directory else set()
    )


def test_absence_metrics_match_episode_scores(run_eval, table_path):
    output, record, directory = run_eval(table_path, "--absent", table_path.with_name("absent.csv"))
    lines = [line for line in read_outcomes(directory) if line["set"] == "shapes"]
    present, absent = ([line for line in lines if line["absent"] is kind] for kind in (False, True))
    comparisons = [np.sign(one["score"] - other["score"]) for one in present for other in absent]
    absence = record["rows"][0]["absence"]
    assert len(comparisons) == 6
    assert absence["auroc"]["value"] == pytest.approx((np.mean(comparisons) + 1) / 2, abs=1e-4)
    assert absence["absent_empty"]["value"] == 100 * np.mean([not line["found"] for line in absent])
    assert "AUROC" in output


def test_published_benchmark_uses_published_options_and_prints_score(run_eval, data_directory):
    arguments = "fss-1000", "--data", data_directory, "--limit", 1, "--method", "matcher"
    output, record, directory = run_eval(*arguments)
    assert record["rows"][0]["runs"][0]["options"]["profile"] == "fss"
    assert record["protocol"]["published_options"]["matcher"] == {"profile": "fss"}
    assert sum(read_outcomes(directory)[0][name] for name in ("hit", "extra", "missed", "rest")) == 1024**2
    assert all(part in output for part in ("87.0", "Published score of #1", "PARTIAL", "not comparable"))

    for flags, expected_cut in (([], 0.966), (["--set", "cell_cut=0.5"], 0.5)):
        output, record, _ = run_eval("perseg", "--data", data_directory, "--method", "persam", *flags)
        assert record["rows"][0]["runs"][0]["options"]["cell_cut"] == expected_cut
    assert "accuracy" in output
    assert record["published"] == {}


def test_table_named_like_benchmark_has_no_published_score(run_eval, table_path):
    _, record, _ = run_eval(table_path.rename(table_path.with_name("isic.csv")), *REBASE, "--limit", 1)
    assert record["published"] == {}


def test_unreadable_image_is_excluded_from_every_variant(run_eval, table_path):
    (table_path.parent / "shapes/images/001.jpg").write_bytes(b"not an image")
    output, record, _ = run_eval(table_path, "--sweep", "drop=0,0.5", expected_status=1)
    assert set(record["failures"]) == {"shapes/square/001", "shapes/block/001"}
    assert "PARTIAL (failed episodes: 2): 3 episodes" in output
    assert "001.jpg" in output


def test_special_characters_in_names_are_preserved(run_eval, tmp_path):
    directory = write_labeled_set(tmp_path / "a $\\b$ 'set'", ["é 1", "=2"], ["<b>&"])
    _, record, record_directory = run_eval(directory, "--sweep", "drop=0,0.5")
    assert list(record["rows"][0]["sets"][directory.name]["classes"]) == ["<b>&"]
    assert record_directory.parent == tmp_path / "masklike-eval"
    assert (record_directory / "scores.png").exists()


def test_metrics_do_not_require_matplotlib(run_eval, table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    output, _, directory = run_eval(table_path, "--limit", 1, "--sweep", "drop=0,0.5")
    assert "'plots' extra" in output
    assert not list(directory.glob("*.png"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "sam"], "Unknown method"),
        (["--study", "all"], "Unknown study"),
        (["--sweep", "rank"], "has no value"),
        (["--sweep", "rank=1,,2"], "empty value"),
        (["--sweep", "flavour=red,blue"], "Unknown option"),
        (["--method", "rebase", "--sweep", "rank=0.1,much"], "Give a number"),
        (["--absent", "nowhere.csv"], "Cannot read nowhere.csv"),
        (["--data", "."], "published benchmarks"),
        (["--classes", "cell"], "not an annotation export"),
        (["-o", "tables/episodes.csv"], "Cannot store outcomes"),
        (["--max-pixels", "10"], "No episode could be scored"),
    ],
)
def test_invalid_input_prints_one_line_error(run_eval, table_path, arguments, message):
    assert message in run_eval(table_path, *arguments, expected_status=2)


def test_unknown_benchmark_error_lists_published_names(run_eval):
    assert "coco-20i, lvis-92i" in run_eval("coco", expected_status=2)


@pytest.mark.parametrize("arguments", [["--shots", "0"], ["--limit", "-1"], ["--score-at", "100000"]])
def test_out_of_range_counts_are_rejected(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["eval", "table.csv", *arguments])
    assert arguments[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", re.findall(r"^masklike eval (.*)$", read_page("docs/evaluation.md"), re.MULTILINE)
)
def test_documented_commands_succeed(run_eval, table_path, data_directory, tmp_path, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # Plots are slow, and tested above.
    (tmp_path / "data").symlink_to(data_directory)
    write_labeled_set(tmp_path / "labelled", "ab")
    arguments = shlex.split(re.sub(r" --preset( \w+)+", "", command))
    narrow = {"tables/episodes.csv": ["--sets", "shapes"], "coco-20i": ["--sets", "0"]}.get(arguments[0], [])
    _, record, _ = run_eval(*arguments, *narrow, "--limit", 1)
    assert record["protocol"]["queries"] == 1
    assert all(0 <= row["miou"]["value"] <= 100 for row in record["rows"])
