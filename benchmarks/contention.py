"""Throughput of two simultaneous commands relative to one: python benchmarks/contention.py [PRESET] [COUNT]

Run it on an idle machine. Each time spans a whole `masklike segment`, from process start to exit.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from masklike.evaluation.sample_images import write_timing_images

ENVIRONMENTS = {
    "masklike's spin limits": {},
    "the libraries' defaults": {
        "GOMP_SPINCOUNT": "300000",
        "KMP_BLOCKTIME": "200",
        "OPENBLAS_THREAD_TIMEOUT": "28",
    },
}


def time_commands(arguments, command_count, environment):
    """Return the wall and CPU seconds until all commands have exited."""
    with tempfile.TemporaryDirectory() as directory:
        start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
        commands = [
            subprocess.Popen([*arguments, "-o", f"{directory}/{index}"], env=os.environ | environment)
            for index in range(command_count)
        ]
        if any([command.wait() for command in commands]):  # noqa: C419
            sys.exit("A command failed.")
        return time.perf_counter() - start_time, sum(os.times()[2:4]) - start_cpu_time


def measure_contention(directory, preset="fast", image_count="60"):
    example = write_timing_images(directory / "images", int(image_count))
    Image.fromarray(example.image).save(directory / "example.png")
    command = [sys.executable, "-m", "masklike", "segment"]
    flags = ["--preset", preset, "--min-score", "0", "--quiet"]
    flags += ["--box", directory / "example.png", ",".join(map(str, example.box))]
    time_commands([*command, directory / "example.png", *flags], 1, {})  # Converts the networks.
    for name, environment in ENVIRONMENTS.items():
        (one, one_cpu), (two, two_cpu) = (
            time_commands([*command, directory / "images", *flags], count, environment) for count in (1, 2)
        )
        print(
            f"{name}: one run {one:.1f} s ({one_cpu:.1f} CPU s), two runs {two:.1f} s ({two_cpu:.1f} CPU s), "
            f"combined throughput {2 * one / two:.0%} of one run's"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_contention(Path(temporary_directory), *sys.argv[1:])
