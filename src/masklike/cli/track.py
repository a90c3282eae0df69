"""`masklike track`: follow objects through videos and volumes, from keyframes, examples or a concept."""

import argparse
import logging
from collections import Counter
from typing import TYPE_CHECKING, Any

from masklike.cli.examples import (
    add_example_arguments,
    load_examples_or_concept,
    parse_coordinates,
    select_example_frames,
)
from masklike.cli.options import add_settings_arguments, parse_settings
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.cli.segment import EXIT_SOME_FAILED
from masklike.core.errors import InputError
from masklike.storage import layout

if TYPE_CHECKING:
    import numpy as np

    from masklike.batch.tracking.run import TrackSummary
    from masklike.inference.segmenter import Segmenter

_MAX_LISTED_KEYFRAMES = 8

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a video, a volume, a directory of frames or of those, or a glob",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the output directory; an earlier run resumes"
    )
    group = parser.add_argument_group("keyframes (instead of examples; frames are indexed from 0)")
    group.add_argument(
        "--keyframes",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="a partly drawn label volume; label images or labelme files named by frame; or INDEX=FILE",
    )
    for flag, metavar, text in (
        ("--keyframe-box", "LEFT,TOP,RIGHT,BOTTOM", "a box around one object"),
        ("--keyframe-click", "X,Y[,X,Y...]", "points on one object"),
    ):
        group.add_argument(
            flag,
            nargs=2,
            action=_AppendPromptAction,
            dest="prompts",
            default=[],
            metavar=("INDEX", metavar),
            help=f"{text}; each frame's objects are numbered from 1 in the order of the flags",
        )
    add_example_arguments(parser)
    group = parser.add_argument_group("results")
    group.add_argument(
        "--min-score", type=float, metavar="S", help="the examples' presence threshold, 0 to 1"
    )
    group.add_argument(
        "--update", action="store_true", help="replace the results of other keyframes, examples or settings"
    )
    group.add_argument(
        "--export", nargs="+", action="extend", default=[], metavar="FORMAT", help="also write these formats"
    )
    group.add_argument(
        "--pixel-size", type=float, metavar="MM", help="of the inputs; overrides their metadata"
    )
    group.add_argument(
        "--slice-spacing", type=float, metavar="MM", help="likewise; makes a directory of images a volume"
    )
    add_settings_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Start or resume a run. The exit status is 1 if one of several inputs failed."""
    settings, read_options = parse_settings(arguments), parse_read_options(arguments)
    has_examples = arguments.example_flags or arguments.annotations or arguments.concept
    if sum(map(bool, (arguments.keyframes, arguments.prompts, has_examples))) != 1:
        raise InputError("Pass one of: --keyframes, keyframe boxes and clicks, or examples or --concept.")

    from masklike.io.volumes.examples import adopt_example_axis

    concept = load_examples_or_concept(arguments) if has_examples else None
    if isinstance(concept, list):
        concept, _, read_options = select_example_frames(concept, None, arguments.inputs, read_options)
        read_options = adopt_example_axis(concept, read_options)
    elif concept is not None:
        read_options = read_options.with_defaults(concept.read_with)
    elif read_options.page is not None:
        raise InputError(f"--page selects no keyframe. Pass --keyframes {read_options.page}=IMAGE instead.")

    from masklike.batch.tracking.run import track_sequences
    from masklike.inference.segmenter import Segmenter

    segmenter = Segmenter.from_settings(settings, reading=read_options)
    summary = track_sequences(
        arguments.inputs,
        arguments.output,
        segmenter,
        _predict_keyframes(arguments, segmenter) if arguments.prompts else arguments.keyframes,
        concept=concept,
        false_alarm_rate=arguments.false_alarm_rate,
        class_names={k: name for k, name in arguments.labels or () if concept is None or isinstance(k, int)},
        min_score=arguments.min_score,
        pixel_size=arguments.pixel_size,
        slice_spacing=arguments.slice_spacing,
        update=arguments.update,
        exports=arguments.export,
        progress=not arguments.quiet,
    )
    for message in summary.errors:
        logger.error("%s", message)
    if not arguments.quiet:
        _print_summary(summary)
    return EXIT_SOME_FAILED if summary.errors else 0


class _AppendPromptAction(argparse.Action):
    """Collects (flag, index, coordinates) in order, which numbers the objects."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.prompts = [*namespace.prompts, (self.option_strings[0], *values)]


def _predict_keyframes(arguments: argparse.Namespace, segmenter: Segmenter) -> dict[int, np.ndarray]:
    """Return (H, W) labels by frame index, with SAM's mask for each box and set of clicks."""
    import numpy as np

    from masklike.batch.tracking.inputs import find_sequences
    from masklike.io.sequences import open_sequence

    source = find_sequences(arguments.inputs)[0]
    frames = open_sequence(source.frame_paths or source.path, segmenter.reading)
    keyframes: dict[int, np.ndarray] = {}
    object_counts: Counter[int] = Counter()
    for flag, index_text, text in arguments.prompts:
        if not index_text.isdecimal() or (index := int(index_text)) >= len(frames):
            raise InputError(f"{flag} needs a frame index from 0 to {len(frames) - 1}; got {index_text!r}.")
        if flag == "--keyframe-box":
            mask = segmenter.prompt(frames[index], box=parse_coordinates(flag, text, 4))
        else:
            numbers = parse_coordinates(flag, text, 2)
            mask = segmenter.prompt(frames[index], clicks=list(zip(numbers[::2], numbers[1::2], strict=True)))
        object_counts[index] += 1
        keyframes.setdefault(index, np.zeros(frames.size_hw, np.uint16))[mask] = object_counts[index]
    return keyframes


def _print_summary(summary: TrackSummary) -> None:
    for each in summary.sequences:
        line = f"{each.name}: {each.object_count:,} object{'s' * (each.object_count != 1)} in "
        unit = f"slices along {each.axis}" if each.axis and each.axis != "t" else "frames"
        line += f"{each.frame_count:,} {unit}"
        if each.keyframes:
            line += f", from keyframe{'s' * (len(each.keyframes) > 1)} "
            line += ", ".join(map(str, each.keyframes[:_MAX_LISTED_KEYFRAMES]))
            line += " and more" * (len(each.keyframes) > _MAX_LISTED_KEYFRAMES)
        print(f"{line}.")
        if each.edited_count:
            print(f"Edited masks kept, which tables and exports do not reflect: {each.edited_count:,}.")
    for name in (layout.MASKS, layout.INSTANCE_MASKS, layout.RESULTS_CSV, layout.EXPORTS):
        if (summary.path / name).exists():
            print(f"  {summary.path / name}")
