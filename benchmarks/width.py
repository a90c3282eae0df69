"""Time demanding jobs through each interface: PYTHONPATH=tests python benchmarks/width.py PRESET [JOB...]

The library's times exclude model loading. The command's and the app's are for the whole job,
from starting the process to the last result.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import tifffile
from app_support import start_server_process
from PIL import Image
from scenes import EXAMPLE_COINS, add_stripes, make_scene

from masklike import Result, Segmenter
from masklike.core.paths import get_cache_directory
from masklike.core.result import Instance
from masklike.io.annotations import read_annotations
from masklike.io.exports import Record, export

DEFAULT_SCENE = {"size_hw": (480, 640), "count": 3, "diameter": 110}
# By name: (overrides of DEFAULT_SCENE, target count, example count, class count).
JOBS = {
    "usual": ({}, 8, 1, 1),
    "absent": ({"count": 0}, 8, 1, 1),
    "24-megapixels": ({"size_hw": (4000, 6000), "diameter": 900}, 4, 1, 1),
    "16-bit-tiff": ({"size_hw": (2048, 2048), "diameter": 400}, 4, 1, 1),
    "50-examples": ({}, 4, 50, 1),
    "20-classes": ({}, 4, 20, 20),
    "300-instances": ({"size_hw": (1500, 2000), "count": 300, "diameter": 40, "touching": 0.6}, 1, 1, 1),
    "tiling": ({"size_hw": (4000, 6000), "count": 2, "diameter": 40}, 1, 1, 1),
    "cluttered": ({"size_hw": (4000, 6000), "count": 2, "diameter": 40}, 1, 1, 1),
}


def write_job(name, directory):
    """Write the images and a COCO file of the examples, and return the targets' paths."""
    overrides, target_count, example_count, class_count = JOBS[name]
    target_scene, records = DEFAULT_SCENE | overrides, []
    example_scene = (
        target_scene | {"count": 3}
        if target_scene["diameter"] > 40
        else {"size_hw": (400, 400), "count": 2, "diameter": 40}
    )
    (directory / "in").mkdir()
    for index in range(example_count + target_count):
        is_example = index < example_count
        pixels, labels = make_scene(
            seed=index, **(example_scene | {"coins": EXAMPLE_COINS} if is_example else target_scene)
        )
        if name == "cluttered" and not is_example:
            pixels = add_stripes(pixels, labels)
        path = directory / "in" / f"{index:03}.{'tif' if 'tiff' in name else 'jpg'}"
        if "tiff" in name:
            tifffile.imwrite(path, pixels[..., 1].astype(np.uint16) * 13 + 100)
        else:
            Image.fromarray(pixels).save(path, quality=92)
        if is_example:
            instance = Instance.from_mask(labels > 0, f"class {index % class_count}", 1)
            records.append(Record(path.name, path.stem, path, Result(labels.shape, {}, (instance,))))
    export(
        "coco",
        records,
        [f"class {index}" for index in range(class_count)],
        directory / "labels",
        images=False,
    )
    return sorted((directory / "in").iterdir())[example_count:]


def time_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def benchmark_job(name, preset, segmenter, directory):
    targets, labels = write_job(name, directory), directory / "labels" / "annotations.json"
    examples = read_annotations(labels, images=directory / "in", max_per_class=50)
    concept, learn_seconds = time_call(lambda: segmenter.learn(examples))
    _, segment_seconds = time_call(lambda: [segmenter.segment(path, concept).mask for path in targets])

    flags = ["--annotations", labels, "--preset", preset]
    arguments = [
        "segment",
        *targets,
        *flags,
        "--annotation-images",
        directory / "in",
        "--max-per-class",
        "50",
    ]
    command = [sys.executable, "-m", "masklike", *arguments, "-o", directory / "out"]
    _, command_seconds = time_call(lambda: subprocess.run(command, check=True, capture_output=True))

    (directory / "cache").mkdir()
    (directory / "cache" / "networks").symlink_to(get_cache_directory() / "networks")
    environment, start = os.environ | {"MASKLIKE_CACHE": str(directory / "cache")}, time.perf_counter()
    with start_server_process(directory / "in", "-o", directory / "app", *flags, env=environment) as client:
        client.wait_until(
            lambda status: status["config_hash"] and not (status["remaining_count"] or status["is_busy"])
        )
        app_seconds = time.perf_counter() - start
    seconds_per_image = segment_seconds / len(targets)
    print(
        f"{name:15}{len(targets):8}{learn_seconds:8.1f}{seconds_per_image:8.2f}{command_seconds:8.1f}{app_seconds:8.1f}",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    preset, *names = sys.argv[1:]
    segmenter, blank = Segmenter(preset), np.zeros((64, 64, 3), np.uint8)
    segmenter.prompt(blank, clicks=[(9, 9)])
    segmenter.suggest([blank], 1)
    print(f"{'':15}{'images':>8}{'learn':>8}{'each':>8}{'command':>8}{'app':>8}")
    for job in names or JOBS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmark_job(job, preset, segmenter, Path(temporary_directory))
