"""Seconds for `masklike segment` on one image: python benchmarks/startup.py PRESET [SOURCE_DIRECTORY...]

Each source directory, such as another checkout's `src`, is timed in turn, because they share the list of
networks to preload.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from contention import time_commands
from PIL import Image

import masklike
from masklike.evaluation.sample_images import write_timing_images

REPEAT_COUNT = 3


def measure_startup(directory, preset, *source_directories):
    example = write_timing_images(directory / "images", 1)
    left, top, right, bottom = example.box
    mask = np.zeros(example.image.shape[:2], dtype=bool)
    mask[top:bottom, left:right] = True
    paths = directory / "example.png", directory / "mask.png"
    for pixels, path in zip((example.image, mask), paths, strict=True):
        Image.fromarray(pixels).save(path)
    command = [sys.executable, "-m", "masklike", "segment", directory / "images", "--example", *paths]
    command += ["--preset", preset, "--min-score", "0", "--quiet"]
    for source in (Path(masklike.__file__).parents[1], *source_directories):
        environment = {"PYTHONPATH": os.fspath(source)}
        # The first run converts the networks.
        _, *rows = (time_commands(command, 1, environment) for _ in range(1 + REPEAT_COUNT))
        wall_seconds, cpu_seconds = map(statistics.median, zip(*rows, strict=True))
        print(f"{source}: {wall_seconds:.2f} s ({cpu_seconds:.2f} CPU s)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_startup(Path(temporary_directory), *sys.argv[1:])
