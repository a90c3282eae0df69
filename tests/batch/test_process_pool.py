"""Runs on the process pool executor."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from batch_support import (
    CRASH_ON_OPEN_SCRIPT,
    append_unused_scan_data,
    read_file_tree,
    read_result_rows,
    write_scene,
    write_video,
)
from PIL import Image

from masklike.batch.executors import process_pool
from masklike.batch.folder import RunFolder
from masklike.core.cancellation import cancel_on
from masklike.core.errors import InputError, MasklikeWarning, ModelError

PATCH_NETWORK_SCRIPT = """
import os, torch
from unittest.mock import Mock
torch.nn.Conv2d.forward = Mock(side_effect={})
"""


def find_worker_processes(process):
    return [child for child in process.children() if process_pool.__name__ in child.as_dict()["cmdline"]]


def test_output_matches_the_thread_executor(run_batch, image_directory, tmp_path):
    (image_directory / "bad.jpg").write_text("not an image")
    for processes in (0, 2):
        assert run_batch(output=tmp_path / str(processes), processes=processes, overlays=True).failed == 1
    assert read_file_tree(tmp_path / "2") == read_file_tree(tmp_path / "0")
    assert not find_worker_processes(psutil.Process())


def test_a_video_is_decoded_once_and_not_by_each_process(run_batch, tmp_path, monkeypatch):
    write_video(tmp_path / "clip.mp4", [np.full((48, 56, 3), value, np.uint8) for value in range(0, 250, 50)])
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['av'] = None")
    monkeypatch.syspath_prepend(tmp_path)
    for processes in (0, 1):
        assert not run_batch(tmp_path / "clip.mp4", tmp_path / str(processes), processes=processes).failed
    assert read_file_tree(tmp_path / "1") == read_file_tree(tmp_path / "0")


def test_an_animation_is_decoded_by_the_parent(run_batch, tmp_path, monkeypatch):
    first, *others = (Image.new("L", (56, 48), value) for value in (0, 100, 200))
    first.save(tmp_path / "clip.gif", append_images=others)
    monkeypatch.setattr(process_pool, "read_image", Mock(wraps=process_pool.read_image))
    assert not run_batch(tmp_path / "clip.gif", processes=1).failed
    assert [call.args[0].index for call in process_pool.read_image.call_args_list] == [0, 1, 2]


def test_warnings_reach_the_parent(run_batch, image_directory):
    append_unused_scan_data(image_directory / "sub/c.jpg")
    with pytest.warns(MasklikeWarning, match="c.jpg may be damaged"):
        assert not run_batch(processes=1).failed


def test_worker_crash_fails_one_image_and_stdout_does_not_corrupt_the_channel(
    run_batch, output_directory, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_OPEN_SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_batch(processes=1).failed == 1
    assert [row["image"] for row in read_result_rows(output_directory) if "crashed" in row["error"]] == [
        "b.bmp"
    ]


@pytest.mark.parametrize(
    ("effect", "message"),
    [("torch.OutOfMemoryError()", "out of memory"), ("lambda _: os._exit(1)", "lower --processes")],
)
def test_network_failures_stop_the_run(run_batch, tmp_path, monkeypatch, effect, message):
    (tmp_path / "sitecustomize.py").write_text(PATCH_NETWORK_SCRIPT.format(effect))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModelError, match=message):
        run_batch(processes=1)
    assert not find_worker_processes(psutil.Process())


def test_cancellation_kills_a_blocked_worker(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(3600)")
    monkeypatch.syspath_prepend(tmp_path)
    job, cancelled = Mock(create_factory=lambda _: None), threading.Event()
    cancelled.set()
    with process_pool.open_local_executor(job, 1) as executor, cancel_on(cancelled):
        with pytest.raises(CancelledError):
            executor.process(Mock())
        assert not find_worker_processes(psutil.Process())


def test_worker_start_failure_stores_no_image_error(run_batch, output_directory, monkeypatch):
    with pytest.raises(InputError, match="from 0 to"):
        run_batch(processes=-1)
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(ModelError, match="Cannot start"):
        run_batch(processes=2)
    with RunFolder(output_directory) as run_folder:
        assert not any(map(run_folder.get_entry, run_folder.items))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(
    tiny_flags, example_paths, tmp_path, output_directory, signal_number
):
    for index in range(300):
        write_scene(tmp_path / f"in/{index}.png", index)
    argv = [
        "segment",
        tmp_path / "in",
        "--example",
        *example_paths,
        *tiny_flags,
        "-o",
        output_directory,
        "--processes",
        "2",
    ]
    with psutil.Popen(
        [sys.executable, "-m", "masklike", *argv],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while len(list(output_directory.glob("masks/*.png"))) < 3:
            assert command.poll() is None
            time.sleep(0.005)
        assert len(find_worker_processes(command)) == 2
        os.killpg(command.pid, signal_number)
        stderr = command.communicate(timeout=60)[1]  # The workers keep this pipe open until they exit.
    assert "Traceback" not in stderr and not (output_directory / "results.csv").exists()
