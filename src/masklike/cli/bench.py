"""`masklike bench`: time the presets and the unoptimized baseline in one run."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from masklike.cli.options import add_settings_arguments, parse_positive_int, parse_settings
from masklike.core.errors import InputError
from masklike.core.settings import PRESETS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("directory", nargs="?", type=Path, help="images to time (default: 640 x 480 samples)")
    parser.add_argument("--example", nargs=2, metavar=("IMAGE", "MASK"), help="reference for those images")
    parser.add_argument(
        "--seconds", type=parse_positive_int, default=15, help="duration per row (default: %(default)s)"
    )
    parser.add_argument("--no-plain", action="store_true", help="skip the baseline, which downloads 3.6 GB")
    parser.add_argument("--json", action="store_true", help="print JSON lines instead of a table")
    add_settings_arguments(parser, several=True, all_presets=True)


def run(arguments: argparse.Namespace) -> int:
    """Print a row as soon as it is measured. Without `--preset`, all four are timed."""
    from masklike.core.example import Example
    from masklike.evaluation.timing import BASELINE_NAME, measure_timings

    if bool(arguments.directory) != bool(arguments.example):
        raise InputError("Pass a directory together with --example IMAGE MASK, or neither.")
    all_settings = [
        parse_settings(arguments, preset=preset, method=method)
        for preset in arguments.preset or PRESETS
        for method in arguments.method or [Settings.method]
    ]
    dataset = (arguments.directory, Example(*arguments.example)) if arguments.directory else None
    baseline_seconds = None
    if not arguments.json:
        print(f"{'':28}{'s/image':>9}{'x plain':>9}{'first mask':>12}{'memory':>9}  on")
    for timing in measure_timings(all_settings, dataset, arguments.seconds, baseline=not arguments.no_plain):
        baseline_seconds = timing.seconds if timing.name == BASELINE_NAME else baseline_seconds
        ratio = baseline_seconds and baseline_seconds / timing.seconds
        line = (
            f"{timing.name:28}{timing.seconds:9.3f}{f'{ratio:.1f}' if ratio else '':>9}"
            f"{timing.first_seconds:10.1f} s{timing.peak_bytes / 1e9:6.2f} GB  {timing.hardware}"
        )
        print(json.dumps({**asdict(timing), "ratio": ratio}) if arguments.json else line, flush=True)
    return 0
