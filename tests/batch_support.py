"""Test data and file readers for the tests of batch runs and of the output directory."""

import csv
import itertools
import os
import signal
import sys
import traceback
import warnings

import av
import numpy as np
from PIL import Image

from masklike import Instance, Result
from masklike.storage.database import Database
from masklike.storage.layout import DATABASE

# Contents of a sitecustomize.py that kills any Python process that opens b.bmp, like the OOM killer.
CRASH_ON_OPEN_SCRIPT = """
import os, sys

def handle_audit_event(event, arguments):
    if event == "open" and "a.png" in str(arguments[0]):
        os.write(1, b"decoder warning")
    if event == "open" and "b.bmp" in str(arguments[0]):
        os.kill(os.getpid(), 9)

sys.addaudithook(handle_audit_event)
"""


def write_scene(path, seed, side=48):
    """Save an image of a red square on noise, and return the square's mask."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 60, (side, side + 8, 3), dtype=np.uint8)
    top, left = rng.integers(2, side // 2, 2)
    mask = np.zeros(pixels.shape[:2], bool)
    mask[top : top + side // 3, left : left + side // 3] = True
    pixels[mask] = 230, 40, 40
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return mask


def write_video(path, frames, **metadata):
    with av.open(path, "w") as video:
        video.metadata.update(metadata)
        stream = video.add_stream("mpeg4", rate=10, width=frames[0].shape[1], height=frames[0].shape[0])
        for pixels in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())


def create_box_mask(top, left, bottom, right):
    mask = np.zeros((48, 56), bool)
    mask[top:bottom, left:right] = True
    return mask


def create_result(*masks, name="object"):
    return Result((48, 56), {name: 1.0}, tuple(Instance.from_mask(mask, name, 0.5) for mask in masks))


def save_mask(path, mask):
    """Save a mask as RGB, like an image editor, and return the file's contents."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).convert("RGB").save(path)
    return path.read_bytes()


def read_file_tree(directory):
    """Return the contents of every file by relative path, except the lock and the database."""
    paths = (
        path
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith(("lock", DATABASE))
    )
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_result_rows(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_output_files(output_directory):
    """Return the contents of every derived file by relative path."""
    tree = read_file_tree(output_directory)
    return {name: data for name, data in tree.items() if not name.startswith("masklike-state/")}


def call_until_killed(function, step_count):
    """Call `function` in a forked process that gets SIGKILL at its `step_count`-th commit or file operation.

    Returns whether it was killed before it finished.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Other threads are idle.
        process_id = os.fork()
    if process_id:
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        return exit_code != 0
    steps, execute = itertools.count(), Database.execute

    def count_step():
        if next(steps) == step_count:
            os.kill(os.getpid(), signal.SIGKILL)

    def handle_audit_event(event, arguments):
        if event in ("os.rename", "os.remove") or (event == "open" and "x" in str(arguments[1])):
            count_step()

    def count_and_execute(database, statement, *parameters):
        if statement.startswith(("COMMIT", "REPLACE INTO annotations", "INSERT INTO sources")):
            count_step()
        return execute(database, statement, *parameters)

    try:
        signal.alarm(120)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        Database.execute = count_and_execute
        sys.addaudithook(handle_audit_event)
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def append_unused_scan_data(jpeg_path):
    """Insert bytes before the end marker, which makes the decoder warn."""
    jpeg_path.write_bytes(jpeg_path.read_bytes()[:-2] + b"unused" * 20 + b"\xff\xd9")
