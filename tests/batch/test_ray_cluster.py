import ipaddress
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from batch_support import append_unused_scan_data, read_file_tree, write_scene

from masklike import Segmenter
from masklike.batch.executors.ray_cluster import allocate_workers
from masklike.cli import main
from masklike.core.errors import InputError, MasklikeWarning, ModelError

GPU_NODES = [{"CPU": 0}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 1}]


@pytest.mark.parametrize(
    ("nodes", "device", "worker_count", "expected"),
    [
        (GPU_NODES, "auto", None, (5, {"num_gpus": 1})),
        (GPU_NODES, "cuda", 9, (5, {"num_gpus": 1})),
        (GPU_NODES, "cpu", None, (2, {"num_cpus": 8})),
        (GPU_NODES, "cpu", 5, (5, {"num_cpus": 2})),
        ([{"CPU": 2}], "auto", 3, (3, {"num_cpus": 0.666})),
    ],
)
def test_worker_allocation_fits_the_cluster_resources(nodes, device, worker_count, expected):
    assert allocate_workers(nodes, device, worker_count) == expected


def test_cuda_without_a_gpu_is_rejected():
    with pytest.raises(InputError, match="no GPU"):
        allocate_workers([{"CPU": 2}], "cuda", None)


def get_command_lines(process):
    """Return the command line of each descendant of `process`."""
    argv_by_process = {
        child: child.as_dict(["cmdline"])["cmdline"] for child in process.children(recursive=True)
    }
    return {child: " ".join(argv or []) for child, argv in argv_by_process.items()}


def test_worker_with_a_process_pool_matches_a_local_run(run_batch, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    run_batch(output=tmp_path / "plain")
    run_batch(output=tmp_path / "ray", ray=True, processes=1)
    assert read_file_tree(tmp_path / "ray") == read_file_tree(tmp_path / "plain")


def test_warnings_reach_the_driver(run_batch, image_directory, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    append_unused_scan_data(image_directory / "sub/c.jpg")
    with pytest.warns(MasklikeWarning, match="c.jpg may be damaged"):
        assert not run_batch(ray=True).failed


def test_a_model_error_in_a_worker_has_no_traceback(run_batch, tiny_settings, concept, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    encoder_directory = shutil.copytree(tiny_settings.encoder, tmp_path / "corrupt")
    (encoder_directory / "model.safetensors").write_bytes(b"truncated")
    segmenter = Segmenter.from_settings(replace(tiny_settings, encoder=str(encoder_directory)))
    concept = replace(concept, made_by={**concept.made_by, "encoder": segmenter.describe()["encoder"]})
    with pytest.raises(ModelError, match="corrupt") as raised:
        run_batch(segmenter=segmenter, concept=concept, ray=True)
    assert "Traceback" not in str(raised.value)


def test_killed_worker_is_restarted_and_output_matches_a_local_run(tiny_flags, example_paths, tmp_path):
    for index in range(300):
        write_scene(tmp_path / f"in/{index}.png", index)
    (tmp_path / "in/bad.jpg").write_text("not an image")
    argv = ["segment", "--example", *map(str, example_paths), *tiny_flags, "--min-score", "0", "--overlays"]
    local_directory, output_directory, image_directory = (
        tmp_path / "plain",
        tmp_path / "out",
        str(tmp_path / "in"),
    )
    for directory in (local_directory, output_directory):  # An earlier run for Ray to resume.
        assert main([*argv, f"{image_directory}/1?.png", "-o", str(directory)]) == 0
    assert main([*argv, image_directory, "-o", str(local_directory)]) == 1
    original_mtime = (output_directory / "masks/10.png").stat().st_mtime_ns

    command = [
        sys.executable,
        "-m",
        "masklike",
        *argv,
        image_directory,
        "-o",
        output_directory,
        "--ray",
        "--ray-workers",
        "2",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        try:
            while len(list(output_directory.glob("masks/*.png"))) < 30:
                assert driver.poll() is None, driver.stderr.read()
                time.sleep(0.02)
            command_lines = get_command_lines(driver)
            workers = [
                child
                for child, command_line in command_lines.items()
                if command_line.startswith("ray::_Worker")
            ]
            assert len(workers) == 2
            max(workers, key=lambda worker: command_lines[worker].endswith(".process")).kill()
            assert not (output_directory / "results.csv").exists()  # The run is still in progress.

            assert not [
                command_line for command_line in command_lines.values() if "dashboard.py" in command_line
            ]
            sockets = [
                socket
                for socket in psutil.net_connections()
                if socket.pid in {driver.pid, *(child.pid for child in command_lines)}
            ]
            hosts = {
                ipaddress.ip_address(address.ip.removeprefix("::ffff:"))
                for socket in sockets
                for address in (socket.laddr, socket.raddr)
                if address
            }
            assert hosts and all(host.is_loopback for host in hosts), hosts
            stderr = driver.communicate(timeout=240)[1]
        finally:
            if driver.poll() is None:
                driver.terminate()
    assert driver.returncode == 1, stderr
    assert "Traceback" not in stderr
    assert read_file_tree(output_directory) == read_file_tree(local_directory)
    assert (output_directory / "masks/10.png").stat().st_mtime_ns == original_mtime
