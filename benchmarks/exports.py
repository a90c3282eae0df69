"""Time `masklike export` in every format: PYTHONPATH=tests python benchmarks/exports.py COUNT

One directory has COUNT small images, and the other one large image. A time covers the whole process.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from scenes import make_scene

from masklike import Result
from masklike.batch.discover import find_images
from masklike.batch.folder import RunFolder
from masklike.core.result import Instance
from masklike.io.exports import FORMATS


def write_run(root, count, size_hw, objects, diameter):
    pixels, labels = make_scene(size_hw, objects, diameter, 0)
    (root / "in").mkdir(parents=True)
    Image.fromarray(pixels).save(root / "image.jpg", quality=90)
    for index in range(count):
        shutil.copy(root / "image.jpg", root / f"in/{index}.jpg")
    instances = tuple(Instance.from_mask(labels == number + 1, "coin", 1) for number in range(objects))
    with RunFolder(root / "out", create=True) as run_directory:
        for item in run_directory.add_images(find_images([root / "in"])):
            run_directory.save_review(item, Result(size_hw, {"coin": 1}, instances))
    return root / "out"


def time_export(run, name):
    start = time.perf_counter()
    command = [sys.executable, "-m", "masklike", "export", run, "-f", name]
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    shutil.rmtree(run / "exports")
    os.sync()
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        many_images_run = write_run(Path(temporary_directory, "many"), int(sys.argv[1]), (240, 320), 3, 50)
        large_image_run = write_run(Path(temporary_directory, "large"), 1, (4000, 6000), 300, 100)
        for format_name in FORMATS:
            seconds = [time_export(run, format_name) for run in (many_images_run, large_image_run)]
            print(f"{format_name:15}{seconds[0]:8.1f}{seconds[1]:8.1f}", flush=True)
