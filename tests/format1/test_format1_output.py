"""Output directories written by the first release remain fully readable."""

import itertools
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from batch_support import call_until_killed, read_file_tree, read_output_files
from format1_support import EXPECTED, FIXTURES, read_masks, read_records, read_table
from PIL import Image

from masklike import Concept, Segmenter, segment_folder
from masklike.batch.folder import RunFolder
from masklike.core.errors import MasklikeWarning, OutputError
from masklike.storage.app_state import AppState


@pytest.mark.parametrize("name", ["output", "app-output"])
def test_output_directory_yields_every_record(project, name):
    assert read_records(project / name) == EXPECTED[name]


def test_run_resumes_on_moved_images_without_inference(project, settings, monkeypatch):
    output_directory, segmenter = project / "output", Segmenter.from_settings(settings)
    concept = Concept.load(output_directory / "masklike-state/concept.masklike")
    for network in segmenter.networks:
        monkeypatch.setattr(
            network, "run_on_image", lambda *_: pytest.fail("A stored result was recomputed.")
        )
    summary = segment_folder(
        project / "images", output_directory, segmenter, concept, min_score=0, overlays=True
    )
    assert (summary.found, summary.failed, summary.manual_count) == (6, 1, 1)
    assert read_records(output_directory) == EXPECTED["output"]
    assert read_masks(output_directory) == read_masks(FIXTURES / "output")
    assert read_table(output_directory) == read_table(FIXTURES / "output")


def test_relearned_concept_of_a_newer_state_version_resumes_with_the_stored_one(
    project, settings, monkeypatch
):
    output_directory, segmenter = project / "output", Segmenter.from_settings(settings)
    stored = Concept.load(output_directory / "masklike-state/concept.masklike")
    monkeypatch.setattr(type(segmenter._method), "state_version", 99)
    monkeypatch.setattr(segmenter, "segment", None)
    relearned = replace(stored, state_version=99, made_by=segmenter._describe_model())
    assert segment_folder(project / "images", output_directory, segmenter, relearned, min_score=0).found == 6
    assert (
        Concept.load(output_directory / "masklike-state/concept.masklike").fingerprint == stored.fingerprint
    )
    with pytest.raises(OutputError, match="other examples"):
        segment_folder(
            project / "images", output_directory, segmenter, replace(relearned, examples_digest="0")
        )


def test_migrated_predictions_follow_the_threshold_without_inference(project, settings, monkeypatch):
    output_directory, segmenter = project / "output", Segmenter.from_settings(settings)
    concept = Concept.load(output_directory / "masklike-state/concept.masklike")
    monkeypatch.setattr(segmenter, "segment", None)
    assert segment_folder(project / "images", output_directory, segmenter, concept, min_score=1).absent == 5
    segment_folder(project / "images", output_directory, segmenter, concept, min_score=0)
    assert read_masks(output_directory) == read_masks(FIXTURES / "output")


def read_app_state(output_directory):
    with RunFolder(output_directory) as run_folder:
        drafts = [item.name for item in run_folder.items if run_folder.get_entry(item).is_draft]
        return AppState.load(run_folder.store), run_folder.class_definitions, drafts


@pytest.mark.parametrize("name", ["output", "app-output"])
def test_migration_killed_at_any_step_loses_nothing(project, tmp_path, name):
    original_files, expected_state = read_file_tree(FIXTURES / name), read_app_state(project / name)
    for step_count in itertools.count():
        directory = shutil.copytree(FIXTURES / name, tmp_path / str(step_count))
        is_killed = call_until_killed(lambda path=directory: RunFolder(path).close(), step_count)
        if not (directory / "masklike-state/format1").exists():
            assert original_files.items() <= read_file_tree(directory).items()
        assert read_records(directory) == EXPECTED[name]
        assert read_app_state(directory) == expected_state
        assert read_file_tree(directory) == read_file_tree(project / name)
        if not is_killed:
            break
    assert step_count > 10
    assert read_output_files(directory) == read_output_files(FIXTURES / name)
    assert json.loads((directory / "masklike-state/run.json").read_text()) == {"format": 2}


@pytest.mark.parametrize("is_migrated", [False, True])
def test_read_only_directory_is_read_without_writes(project, monkeypatch, is_migrated):
    if is_migrated:
        RunFolder(project / "output").close()
    paths = [path for path in (project / "output").rglob("*") if path.is_file()]
    original_contents = {path: path.read_bytes() for path in paths}
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes do not restrict root.
    assert read_records(project / "output") == EXPECTED["output"]
    assert {p: p.read_bytes() for p in (project / "output").rglob("*") if p.is_file()} == original_contents


@pytest.mark.parametrize("corruption", [(b'"shapes"', b'"shap'), (b'"0', b'"1')])
def test_corrupt_entry_is_named_and_its_mask_is_kept(project, settings, corruption):
    output_directory, mask_path = project / "app-output", project / "app-output/masks/2.png"
    entry_path = output_directory / "masklike-state/entries/2.json"
    entry_path.write_bytes(entry_path.read_bytes().replace(*corruption))
    with pytest.warns(MasklikeWarning, match=r"entries/2\.json of 2\.png is corrupt"):
        assert read_records(output_directory).keys() == EXPECTED["app-output"].keys() - {"2.png"}
    concept = Concept.load(output_directory / "masklike-state/concept.masklike")
    arguments = project / "app-images", output_directory, Segmenter.from_settings(settings), concept
    assert "2.json" in segment_folder(*arguments).errors[0]
    pixels = np.array(Image.open(mask_path))
    Image.open(FIXTURES / "app-output/masks/2.png").convert("RGB").save(mask_path)
    assert segment_folder(*arguments).failed == 0
    with RunFolder(output_directory) as run_folder:
        assert pixels.any() and np.array_equal(list(run_folder.records())[2].result.mask, pixels > 0)


@pytest.mark.parametrize(
    ("name", "content"),
    [("app.json", "{"), ("images.json", ""), ("images.json", '[[0, "a", "../../a", "a", null, false]]')],
)
def test_corrupt_index_file_is_named_and_nothing_is_migrated(project, name, content):
    path = project / "app-output/masklike-state" / name
    original_bytes = path.read_bytes()
    path.write_text(content)
    with pytest.raises(OutputError, match=f"{name} is corrupt"):
        RunFolder(project / "app-output")
    path.write_bytes(original_bytes)
    assert read_records(project / "app-output") == EXPECTED["app-output"]


def test_interrupted_class_rename_is_completed(project):
    path = project / "app-output/masklike-state/app.json"
    changes = {"classes": {"cat": "#112233", "blue": "#00c8ff"}, "renaming": ["red", "cat"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    instances = read_records(project / "app-output")["0.png"]["instances"]
    assert sorted(name for name, *_ in instances) == ["blue", "cat"]
