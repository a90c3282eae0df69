"""An interrupted export leaves the previous one or the new one whole, with the user's files."""

import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from export_samples import CLASSES, read_files

from masklike.core.errors import OutputError
from masklike.io.exports import destination, export

USER_FILES = {"notes.txt": b"mine", "images/extra/notes.txt": b"also mine"}
# Forks one export for each line of input, and kills it before its nth file system operation.
KILLING_SERVER = """
import itertools, os, pathlib, signal, sys
from export_samples import CLASSES, make_sample_records
from masklike.io.exports import coco, destination, export

directory = pathlib.Path(sys.argv[1])
records = make_sample_records(directory.with_name("in"))[:2]
exec(sys.argv[2])
for line in sys.stdin:
    if (pid := os.fork()) == 0:
        counter = itertools.count()
        def kill_at_step(event, arguments):
            if event in ("os.rename", "os.remove", "os.link", "os.rmdir") and next(counter) == int(line):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_step)
        export("coco", records, CLASSES, directory)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
MODES = {
    "exchange": "",
    "two renames": "destination.exchange_directories = lambda *paths: False",
    "mount point": "pathlib.Path.is_mount = lambda path: True",
}


@pytest.fixture
def previous_files(records, output_directory):
    export("coco", records, CLASSES, output_directory)
    for path, data in USER_FILES.items():
        (output_directory / path).parent.mkdir(exist_ok=True)
        (output_directory / path).write_bytes(data)
    return read_files(output_directory)


@pytest.mark.skipif(sys.platform != "linux", reason="uses fork")
@pytest.mark.parametrize("mode", MODES)
def test_kill_at_every_step(mode, records, previous_files, output_directory, tmp_path, monkeypatch):
    export("coco", records[:2], CLASSES, tmp_path / "new")
    new_files = read_files(tmp_path / "new") | USER_FILES
    is_atomic = mode == "exchange" and destination.exchange_directories(tmp_path / "new", tmp_path / "new")
    monkeypatch.setattr(Path, "is_mount", lambda path: mode == "mount point")
    command = [sys.executable, "-c", KILLING_SERVER, output_directory, MODES[mode]]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen(command, text=True, **options) as server:
        for step in count():
            print(step, file=server.stdin, flush=True)
            if (status := int(server.stdout.readline())) == 0:
                break
            assert status == -9
            assert not is_atomic or read_files(output_directory) in (previous_files, new_files)
            with pytest.raises(KeyboardInterrupt):  # The next export recovers before it reads a record.
                export("coco", iter_then_interrupt([]), CLASSES, output_directory)
            assert read_files(output_directory) in (previous_files, new_files)
            export("coco", records, CLASSES, output_directory)
            assert read_files(output_directory) == previous_files
    assert step > 5 and read_files(output_directory) == new_files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "new", "out"]


def iter_then_interrupt(records):
    yield from records
    raise KeyboardInterrupt


def test_cancelled_export_changes_nothing(records, previous_files, output_directory):
    with pytest.raises(KeyboardInterrupt):
        export("coco", iter_then_interrupt(records[:1]), CLASSES, output_directory)
    assert read_files(output_directory) == previous_files


@pytest.mark.parametrize("name", ["labels", "data.yaml"])
def test_conflict_with_a_new_user_file_changes_nothing(name, records, previous_files, output_directory):
    def iter_records_then_add_file():
        yield from records
        (output_directory / name).write_bytes(b"late")

    with pytest.raises(OutputError, match="no export wrote it"):
        export("yolo", iter_records_then_add_file(), CLASSES, output_directory)
    assert read_files(output_directory) == previous_files | {name: b"late"}


def test_edit_during_the_exchange_is_kept(records, previous_files, output_directory, monkeypatch):
    def edit_file(*paths):
        (output_directory / "annotations.json").write_bytes(b"edited")
        return False

    monkeypatch.setattr(destination, "exchange_directories", edit_file)
    export("coco", records, CLASSES, output_directory)
    assert read_files(output_directory) == previous_files | {"annotations.json~1": b"edited"}


def test_user_files_survive_without_hard_links(records, previous_files, output_directory, monkeypatch):
    def reject_link(*paths, **options):
        raise PermissionError

    monkeypatch.setattr(os, "link", reject_link)
    (output_directory / "empty").mkdir()
    export("coco", records, CLASSES, output_directory)
    assert read_files(output_directory) == previous_files and (output_directory / "empty").is_dir()


def test_export_to_the_current_directory_or_a_link(records, previous_files, output_directory, monkeypatch):
    monkeypatch.chdir(output_directory)
    (link := output_directory.with_name("link")).symlink_to(output_directory)
    for directory in (Path(), link):
        export("coco", records, CLASSES, directory)
        assert read_files(Path()) == previous_files and link.is_symlink()
