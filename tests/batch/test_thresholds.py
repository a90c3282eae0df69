"""Running again with another threshold, or with `update`, gives the files of a fresh run."""

import warnings
from dataclasses import dataclass, replace
from unittest.mock import Mock

import numpy as np
import pytest
from batch_support import create_box_mask, read_output_files, read_result_rows, save_mask
from PIL import Image

from masklike import Example
from masklike.batch.folder import RunFolder
from masklike.core.classes import ClassDefinition
from masklike.core.segment_options import SegmentOptions
from masklike.io.annotations import read_dataset
from masklike.io.read_options import ReadOptions
from masklike.storage.run_config import create_run_config


@pytest.fixture
def segment_spy(tiny_segmenter, monkeypatch):
    monkeypatch.setattr(tiny_segmenter, "segment", Mock(wraps=tiny_segmenter.segment))
    return tiny_segmenter.segment


@pytest.fixture(scope="module")
def two_class_concept(tiny_segmenter, example_paths):
    mask = np.array(Image.open(example_paths[1]))
    masks = {"square": mask, "region": mask | create_box_mask(0, 0, 30, 30)}
    with warnings.catch_warnings(action="ignore"):  # Random weights do not find the larger region.
        return tiny_segmenter.learn([Example(example_paths[0], mask, name) for name, mask in masks.items()])


def read_scores(output_directory):
    with RunFolder(output_directory) as run_folder:
        return sorted(score for record in run_folder.records() for score in record.result.scores.values())


def test_lower_threshold_segments_only_images_without_a_mask(run_batch, segment_spy, output_directory):
    run_batch(min_score=1)
    call_counts = []
    for min_score in (*reversed(read_scores(output_directory)), 1, 0):
        segment_spy.reset_mock()
        run_batch(min_score=min_score)
        call_counts.append(segment_spy.call_count)
    assert call_counts == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("overlap", [False, True])
def test_every_threshold_matches_a_fresh_run_and_going_back_needs_no_inference(
    run_batch, two_class_concept, segment_spy, output_directory, tmp_path, overlap
):
    options = {"concept": two_class_concept, "overlap": overlap}
    run_batch(overlays=True, **options)
    expected_files = {0: read_output_files(output_directory)}
    for min_score in (*read_scores(output_directory)[1::2], 1):
        run_batch(output=tmp_path / str(min_score), min_score=min_score, overlays=True, **options)
        expected_files[min_score] = read_output_files(tmp_path / str(min_score))
    for allows_inference in (not overlap, False):
        segment_spy.reset_mock()
        for min_score, files in reversed(expected_files.items()):
            run_batch(min_score=min_score, **options)
            assert read_output_files(output_directory) == files
        assert allows_inference or not segment_spy.called


def test_concept_that_differs_only_in_its_threshold_is_a_view(run_batch, concept, disable_networks):
    run_batch()
    disable_networks()
    assert run_batch(concept=replace(concept, min_score=1), min_score=None).absent == 3


def test_update_recomputes_predictions_and_keeps_edits(
    run_batch, two_class_concept, output_directory, tmp_path
):
    run_batch()
    edited_mask = create_box_mask(1, 2, 5, 7)
    save_mask(output_directory / "masks/a.png", edited_mask)
    assert run_batch(concept=two_class_concept, update=True).manual_count == 1
    assert np.array_equal(Image.open(output_directory / "masks/a.png"), 3 * edited_mask)
    run_batch(concept=two_class_concept, output=tmp_path / "fresh")
    rows = read_result_rows(output_directory)
    assert [(row["class"], row["area"]) for row in rows[:3]] == [
        ("square", "0"),
        ("region", "0"),
        ("object", "20"),
    ]
    assert [row for row in rows[3:] if row["class"] != "object"] == read_result_rows(tmp_path / "fresh")[2:]


def test_exports_keep_imported_class_ids_order_and_colors(run_batch, concept, output_directory):
    definitions = (ClassDefinition("unused", 41, "#010203"), ClassDefinition("object", 7, "#aabbcc"))
    run_batch(concept=replace(concept, class_definitions=definitions), exports=["coco"])
    assert read_dataset(output_directory / "exports/coco").classes == definitions
    assert {row["class"] for row in read_result_rows(output_directory)} == {"object"}


def test_new_option_changes_the_run_config_only_if_it_is_set(concept):
    @dataclass(frozen=True, kw_only=True)
    class ExtendedOptions(SegmentOptions):
        future_limit: int = 0

    config = create_run_config(concept, ReadOptions(), SegmentOptions())
    assert create_run_config(concept, ReadOptions(), ExtendedOptions()) == config
    assert create_run_config(concept, ReadOptions(), ExtendedOptions(future_limit=5)) == {
        **config,
        "future_limit": 5,
    }
