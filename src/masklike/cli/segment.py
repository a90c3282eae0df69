"""`masklike segment`: segment files, directories or globs from examples or a saved concept."""

import argparse
import logging
from collections import defaultdict
from typing import TYPE_CHECKING

from masklike.cli.examples import add_example_arguments, load_examples_or_concept, select_example_frames
from masklike.cli.options import add_settings_arguments, parse_settings
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.storage import layout

if TYPE_CHECKING:
    from masklike.batch.report import Summary

EXIT_SOME_FAILED = 1
_MAX_NAMES_PER_REASON = 5

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an image, video, volume, directory or glob"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the output directory; an earlier run resumes"
    )
    add_example_arguments(parser)
    group = parser.add_argument_group("results")
    group.add_argument(
        "--min-score", type=float, metavar="S", help="report absent below this score, 0 to 1; 0 forces a mask"
    )
    group.add_argument(
        "--update", action="store_true", help="apply new examples or settings to OUT; keeps reviews and edits"
    )
    group.add_argument("--overlap", action="store_true", help="allow classes to overlap")
    group.add_argument("--no-tile", action="store_true", help="never split a large image into tiles")
    group.add_argument("--overlays", action="store_true", help="also write each result over its image")
    group.add_argument("--stages", metavar="IMAGE", help="also visualize the method's stages on this image")
    group.add_argument(
        "--export", nargs="+", action="extend", default=[], metavar="FORMAT", help="also write these formats"
    )
    group = parser.add_argument_group("objects")
    group.add_argument(
        "--min-area", type=int, metavar="PIXELS", help="remove smaller objects (default: slivers)"
    )
    group.add_argument("--max-area", type=int, metavar="PIXELS", help="remove larger objects")
    group.add_argument("--max-instances", type=int, metavar="N", help="keep the N best per image and class")
    group.add_argument("--exclude-border", action="store_true", help="remove objects that touch the border")
    group.add_argument(
        "--pixel-size", type=float, metavar="MM", help="of the inputs; overrides their metadata"
    )
    group.add_argument("--object-size", type=float, metavar="PIXELS", help="typical diameter in the inputs")
    add_settings_arguments(parser)
    add_reading_arguments(parser)
    group = parser.add_argument_group("parallelism")
    group.add_argument(
        "--processes", type=int, metavar="N", help="worker processes, each with its own networks"
    )
    group.add_argument("--ray", action="store_true", help="run on Ray: at RAY_ADDRESS, or on this machine")
    group.add_argument(
        "--ray-workers", type=int, metavar="N", help="use N Ray workers (default: one per GPU or node)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Start or resume a run. The exit status is 1 if any image failed."""
    settings, read_options = parse_settings(arguments), parse_read_options(arguments)
    concept = load_examples_or_concept(arguments)

    from masklike.batch.run import segment_folder
    from masklike.inference.segmenter import Segmenter
    from masklike.io.volumes.examples import adopt_example_axis

    stages = arguments.stages
    if isinstance(concept, list):
        concept, stages, read_options = select_example_frames(concept, stages, arguments.inputs, read_options)
        read_options = adopt_example_axis(concept, read_options)
    else:
        read_options = read_options.with_defaults(concept.read_with)
    segmenter = Segmenter.from_settings(settings, reading=read_options)
    summary = segment_folder(
        arguments.inputs,
        arguments.output,
        segmenter,
        concept,
        false_alarm_rate=arguments.false_alarm_rate,
        stages=stages,
        min_score=arguments.min_score,
        overlap=arguments.overlap,
        tile=not arguments.no_tile,
        min_area=arguments.min_area,
        max_area=arguments.max_area,
        max_instances=arguments.max_instances,
        exclude_border=arguments.exclude_border,
        pixel_size=arguments.pixel_size,
        object_size=arguments.object_size,
        update=arguments.update,
        overlays=arguments.overlays,
        exports=arguments.export,
        processes=arguments.processes,
        ray=arguments.ray,
        ray_workers=arguments.ray_workers,
        progress=not arguments.quiet,
    )
    log_errors(summary)
    if not arguments.quiet:
        print_summary(summary)
        if arguments.false_alarm_rate is not None and arguments.min_score is None:
            print(f"The threshold for that false-alarm rate is {summary.min_score}.")
    return EXIT_SOME_FAILED if summary.failed else 0


def log_errors(summary: Summary) -> None:
    for message in summary.errors:
        logger.error("%s", message)
    if omitted_count := summary.failed - len(summary.errors):
        logger.error("%d more errors are in %s.", omitted_count, layout.RESULTS_CSV)


def print_summary(summary: Summary) -> None:
    image_count = summary.found + summary.absent + summary.failed
    print(
        f"{image_count:,} image{'s' * (image_count != 1)}: "
        f"{summary.found:,} found, {summary.absent:,} absent, {summary.failed:,} failed."
    )
    if summary.missing:
        print(f"Missing images, whose masks and rows are kept: {summary.missing:,}.")
    _print_skipped_files(summary)
    if summary.manual_count:
        print(f"Reviewed or edited results kept: {summary.manual_count:,}.")
    for name in (*layout.RESULT_NAMES, layout.EXPORTS):
        if (summary.path / name).exists():
            print(f"  {summary.path / name}")


def _print_skipped_files(summary: Summary) -> None:
    names_by_reason = defaultdict(list)
    for name, reason in summary.skipped:
        logger.info("Skipped %s: %s.", name, reason)
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        omitted_count = len(names) - _MAX_NAMES_PER_REASON
        remainder = f" and {omitted_count:,} more (-v lists them)" if omitted_count > 0 else ""
        print(f"Skipped {', '.join(names[:_MAX_NAMES_PER_REASON])}{remainder}: {reason}.")
    if summary.sidecar_count:
        print(f"Skipped label, metadata and text files: {summary.sidecar_count:,}.")
