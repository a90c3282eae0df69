"""`masklike export`: write a finished run in other formats, without loading a model."""

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.exports import ALL_FORMATS, export

if TYPE_CHECKING:
    from masklike.io.exports.job import ExportReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "formats:\n" + "\n".join(
        f"  {name:<19}{summary}" for name, summary in ALL_FORMATS.items()
    )
    parser.add_argument("run_directory", type=Path, metavar="OUT", help="the output directory of a run")
    parser.add_argument(
        "-f",
        "--format",
        required=True,
        nargs="+",
        action="extend",
        type=str.lower,
        choices=ALL_FORMATS,
        metavar="F",
        help="one or more of the formats below",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="write to DIR/F instead of OUT/exports/F"
    )
    parser.add_argument(
        "--no-images", action="store_true", help="write labels that name the original images, and no copies"
    )


def run(arguments: argparse.Namespace) -> int:
    """Write each format. Return 1 if an image with a result could not be exported."""
    from tqdm import tqdm

    from masklike.batch.folder import RunFolder
    from masklike.batch.tracking.directory import is_track_directory
    from masklike.storage.layout import EXPORTS, RESULTS_CSV

    if is_track_directory(arguments.run_directory):
        return _export_tracks(arguments)
    status = 0
    with RunFolder(arguments.run_directory) as run_directory:
        if next(run_directory.records(), None) is None:
            raise InputError(f"{run_directory.path} holds no results. Run `masklike segment` on it first.")
        image_count = len(run_directory.items)
        classes, reading = run_directory.class_definitions, run_directory.reading
        for name in dict.fromkeys(arguments.format):
            directory = (arguments.output or run_directory.path / EXPORTS) / name
            with tqdm(
                run_directory.records(), name, image_count, leave=False, unit="image", disable=None
            ) as records:
                report = export(name, records, classes, directory, reading, images=not arguments.no_images)
            status |= _print_report(name, report, directory)
    if missing_count := image_count - report.images - report.skipped:
        _warn(
            f"Left out {_format_count(missing_count, 'image')} that failed, changed or had not been reached. "
            f"Run `masklike segment` again and see {run_directory.path / RESULTS_CSV}."
        )
    return status


def _export_tracks(arguments: argparse.Namespace) -> int:
    from masklike.batch.tracking.directory import TrackDirectory
    from masklike.storage.layout import EXPORTS

    status = 0
    with TrackDirectory(arguments.run_directory) as tracks:
        for name in dict.fromkeys(arguments.format):
            directory = arguments.output and arguments.output / name
            report = tracks.export(name, directory, images=not arguments.no_images)
            status |= _print_report(name, report, directory or tracks.path / EXPORTS / name)
    return status


def _print_report(name: str, report: ExportReport, directory: Path) -> bool:
    """Print an export's counts and losses. Return whether it skipped an image."""
    from masklike.io.exports.job import SKIPPED_NAME

    counts = f"{_format_count(report.objects, 'object')} in {_format_count(report.images, 'image')}"
    print(f"{name}: {counts}: {directory}")
    for loss in report.losses:
        _warn(f"{name}: {loss}")
    if report.skipped:
        skipped = _format_count(report.skipped, "image")
        _warn(f"{name}: {skipped} could not be read. See {directory / SKIPPED_NAME}.")
    return report.skipped > 0


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _warn(message: str) -> None:
    warnings.warn(message, MasklikeWarning, stacklevel=2)
