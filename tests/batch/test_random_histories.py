"""Random sequences of runs, kills and file operations lose no edit and end in the same files."""

import itertools
import random
import shutil

import numpy as np
import pytest
from batch_support import (
    call_until_killed,
    create_box_mask,
    read_output_files,
    read_result_rows,
    save_mask,
    write_scene,
)
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from PIL import Image

from masklike.batch import crashes, folder
from masklike.batch.folder import RunFolder

KILL_COUNT = 12
HISTORY_COUNT = 15
NAMES = ["a.png", "b.png", "a.bmp", "sub/a.png", "sub/c.png", "d.png"]
THRESHOLDS = st.sampled_from([0, 0.5, 1])
INDICES = st.integers(0, 9)

pytestmark = pytest.mark.filterwarnings("error::masklike.core.errors.MasklikeWarning")


@pytest.fixture(autouse=True)
def skip_crash_detection(monkeypatch):
    """It starts an interpreter after each kill, and has its own test."""
    monkeypatch.setattr(crashes, "_find_crashing_images", lambda *_: ())


def test_randomly_killed_runs_end_in_identical_output(
    run_batch, image_directory, tmp_path, tmp_path_factory, monkeypatch
):
    run_batch(output=tmp_path / "start", overlays=True, min_score=1)
    save_mask(tmp_path / "start/masks/a.png", create_box_mask(1, 1, 9, 9))
    (image_directory / "a.png").rename(image_directory / "sub/c.png")
    write_scene(image_directory / "a.png", 10)
    options = {"overlays": True, "exports": ["coco"]}
    run_batch(output=shutil.copytree(tmp_path / "start", tmp_path / "expected"), **options)
    rng, kill_count = random.Random(0), 0
    while kill_count < KILL_COUNT:
        output = shutil.copytree(tmp_path / "start", tmp_path_factory.mktemp("killed"), dirs_exist_ok=True)
        monkeypatch.setattr(folder, "_MAX_BATCH_SECONDS", rng.choice([0, 10]))
        for _ in range(2):
            kill_count += call_until_killed(
                lambda o=output: run_batch(output=o, **options), rng.randrange(60)
            )
        run_batch(output=output, **options)
        assert read_output_files(output) == read_output_files(tmp_path / "expected")


class OutputDirectoryMachine(RuleBasedStateMachine):
    """Each image has its own height, which identifies it in the results wherever it moves."""

    def __init__(self, root, run_batch):
        super().__init__()
        self.root, self.run_batch, self.output_directory = root, run_batch, root / "out"
        self.counter = itertools.count(1)
        self.image_directory, self.heights, self.edits = root / "in", {}, {}
        for name in NAMES[:2]:
            self.write_image(name)
        self.run(0)

    def write_image(self, name):
        self.heights[name] = 24 + next(self.counter)
        write_scene(self.image_directory / name, 0, side=self.heights[name])

    def select_name(self, index):
        return sorted(self.heights)[index % len(self.heights)]

    @rule(min_score=THRESHOLDS)
    def run(self, min_score):
        summary = self.run_batch(self.image_directory, self.output_directory, min_score=min_score)
        assert (summary.found + summary.absent, summary.failed) == (len(self.heights), 0)
        with RunFolder(self.output_directory) as run_folder:
            records = {record.result.size_hw[0]: record for record in run_folder.records()}
        rows = {row["image"]: row for row in read_result_rows(self.output_directory)}
        for name, height in self.heights.items():
            assert records[height].source == self.image_directory / name
        for height, record in records.items():
            row, mask = rows[record.name], record.result.mask
            assert np.array_equal(
                np.array(Image.open(self.output_directory / row["mask"]).convert("1")), mask
            )
            assert (int(row["area"]), row["origin"] == "edited") == (mask.sum(), height in self.edits)
        for height, mask in self.edits.items():
            assert np.array_equal(records[height].result.mask, mask)
        assert len(list(self.output_directory.glob("masks/**/*.png"))) == len(rows)

    @rule(min_score=THRESHOLDS, step_count=st.integers(0, 25))
    def kill_run(self, min_score, step_count):
        arguments = self.image_directory, self.output_directory
        call_until_killed(lambda: self.run_batch(*arguments, min_score=min_score), step_count)

    @rule(index=INDICES)
    def edit_mask(self, index):
        with RunFolder(self.output_directory):  # Completes the removal of masks whose image has moved.
            paths = sorted(self.output_directory.glob("masks/**/*.png"))
        if paths:
            path = paths[index % len(paths)]
            mask = np.zeros(Image.open(path).size[::-1], bool)
            mask.flat[: next(self.counter)] = True
            save_mask(path, mask)
            self.edits[len(mask)] = mask

    @rule(index=INDICES, new_name=st.sampled_from(NAMES))
    def rename_or_swap_images(self, index, new_name):
        if (name := self.select_name(index)) == new_name:
            return
        old_path, new_path = self.image_directory / name, self.image_directory / new_name
        temporary_path, height = old_path.rename(self.root / "temporary"), self.heights.pop(name)
        if new_name in self.heights:
            new_path.rename(old_path)
            self.heights[name] = self.heights[new_name]
        new_path.parent.mkdir(exist_ok=True)
        temporary_path.rename(new_path)
        self.heights[new_name] = height

    @rule()
    def move_directory(self):
        self.image_directory = self.image_directory.rename(self.root / f"in{next(self.counter)}")

    @rule()
    def add_image(self):
        self.write_image(f"new{next(self.counter)}.png")

    @precondition(lambda self: len(self.heights) > 1)
    @rule(index=INDICES)
    def delete_image(self, index):
        name = self.select_name(index)
        (self.image_directory / name).unlink()
        del self.heights[name]

    def teardown(self):
        self.run(0)


def test_random_histories_never_lose_an_edit(run_batch, tmp_path_factory):
    run_state_machine_as_test(
        lambda: OutputDirectoryMachine(tmp_path_factory.mktemp("history"), run_batch),
        settings=settings(
            max_examples=HISTORY_COUNT,
            stateful_step_count=14,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
