import errno
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from batch_support import (
    CRASH_ON_OPEN_SCRIPT,
    create_box_mask,
    create_result,
    read_file_tree,
    read_result_rows,
    write_scene,
)

from masklike.batch.folder import RunFolder
from masklike.cli import main
from masklike.core.errors import InputError, MasklikeWarning, OutputError


def inject_rename_error(monkeypatch, step, error):
    """Raise `error` from rename number `step` onward. Every atomic write ends with a rename."""
    steps = itertools.count()

    def wrap_function(original_function):
        def call_or_raise(path, target):
            if next(steps) >= step:
                raise error
            return original_function(path, target)

        return call_or_raise

    monkeypatch.setattr(Path, "replace", wrap_function(Path.replace))
    monkeypatch.setattr(Path, "rename", wrap_function(Path.rename))


@pytest.mark.filterwarnings("error::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize(
    ("error", "is_update"), [(KeyboardInterrupt(), False), (OSError(errno.ENOSPC, "No space left"), True)]
)
def test_run_interrupted_at_any_write_resumes_to_identical_output(
    run_batch, image_directory, tmp_path, error, is_update
):
    initial_directory = tmp_path / "start"
    initial_directory.mkdir()
    if is_update:
        run_batch(output=initial_directory, overlays=True)
        write_scene(image_directory / "b.bmp", 10)
        write_scene(image_directory / "a.jpg", 11)
    run_batch(output=shutil.copytree(initial_directory, tmp_path / "uninterrupted"), overlays=True)
    for step in itertools.count():
        output_directory = shutil.copytree(initial_directory, tmp_path / str(step))
        with pytest.MonkeyPatch.context() as patch:
            inject_rename_error(patch, step, error)
            try:
                run_batch(output=output_directory, overlays=True)
                break
            except KeyboardInterrupt, OutputError:
                pass
        run_batch(output=output_directory, overlays=True)
        assert read_file_tree(output_directory) == read_file_tree(tmp_path / "uninterrupted"), step
    assert step > 5


def test_command_locks_the_directory_and_resumes_after_sigkill(tiny_flags, example_paths, tmp_path, capsys):
    for index in range(120):
        write_scene(tmp_path / f"in/{index}.png", index)
    argv = [
        "segment",
        str(tmp_path / "in"),
        "--example",
        *map(str, example_paths),
        *tiny_flags,
        "--min-score",
        "0",
    ]
    output_directory = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "masklike", *argv, "-o", output_directory]) as process:
        try:
            while len(list(output_directory.glob("masks/*.png"))) < 3:
                assert process.poll() is None
                time.sleep(0.005)
            os.kill(process.pid, signal.SIGSTOP)
            assert main([*argv, "-o", str(output_directory)]) == 2
            assert "Another masklike command is using" in capsys.readouterr().err
        finally:
            process.kill()
    assert not (output_directory / "results.csv").exists()
    for directory in ("", "masks", "masklike-state"):
        (output_directory / directory / ".0123.masklike-partial").write_bytes(b"partial")
    assert main([*argv, "-o", str(output_directory)]) == 0
    assert main([*argv, "-o", str(tmp_path / "uninterrupted")]) == 0
    assert read_file_tree(output_directory) == read_file_tree(tmp_path / "uninterrupted")


def test_crashing_image_gets_an_error_row_on_the_next_run(
    tiny_flags, example_paths, image_directory, output_directory, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_OPEN_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    argv = [
        "segment",
        str(image_directory),
        "--example",
        *map(str, example_paths),
        *tiny_flags,
        "-o",
        str(output_directory),
    ]
    assert subprocess.run([sys.executable, "-m", "masklike", *argv]).returncode == -signal.SIGKILL
    for _ in range(2):
        assert main(argv) == 1
        assert [row["image"] for row in read_result_rows(output_directory) if "crashed" in row["error"]] == [
            "b.bmp"
        ]
        assert len(list(output_directory.glob("masks/**/*.png"))) == 2
    (tmp_path / "sitecustomize.py").unlink()
    assert main(argv) == 0


def execute_sql(output_directory, statement):
    path = output_directory / "masklike-state/store.sqlite3"
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute(statement)


def test_corrupt_prediction_is_named_and_recomputed(run_batch, output_directory):
    run_batch()
    original_files = read_file_tree(output_directory)
    for table in ("sources", "predictions"):
        execute_sql(output_directory, f"UPDATE {table} SET entry = replace(entry, '48', '49')")
    with pytest.warns(MasklikeWarning, match="is corrupt") as caught:
        run_batch()
    assert any("sub/c.jpg" in str(warning.message) for warning in caught)
    assert read_file_tree(output_directory) == original_files


def test_corrupt_annotation_is_an_error_that_names_its_image(run_batch, output_directory):
    run_batch()
    with RunFolder(output_directory) as run_folder:
        run_folder.save_review(run_folder.items[0], create_result(create_box_mask(1, 1, 5, 5)))
    mask_bytes = (output_directory / "masks/a.png").read_bytes()
    execute_sql(output_directory, "UPDATE annotations SET entry = substr(entry, 1, 30)")
    assert "annotation of a.png" in run_batch().errors[0]
    assert (output_directory / "masks/a.png").read_bytes() == mask_bytes
    with RunFolder(output_directory) as run_folder, pytest.warns(MasklikeWarning, match=r"a\.png.*corrupt"):
        assert len(list(run_folder.records())) == 2
    (output_directory / "masks/a.png").unlink()
    assert run_batch().found == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 3}', "has format 3"),
        ("run.json", '{"format"', "corrupt"),
        ("store.sqlite3", "not a database", "corrupt"),
        ("store.sqlite3", "", "missing or empty"),
    ],
)
def test_corrupt_or_unsupported_state_is_rejected(output_directory, name, content, message):
    RunFolder(output_directory, create=True).close()
    (output_directory / "masklike-state" / name).write_text(content)
    for _ in range(2):  # The first failure must release the lock.
        with pytest.raises(OutputError, match=message):
            RunFolder(output_directory)


def test_opening_without_create_writes_nothing(output_directory):
    with pytest.raises(InputError, match="not an output directory"):
        RunFolder(output_directory)
    assert not output_directory.exists()
