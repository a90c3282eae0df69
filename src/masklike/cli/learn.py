"""`masklike learn`: fit a concept and save it for later runs."""

import argparse
from pathlib import Path

from masklike.cli.examples import add_example_arguments, load_examples
from masklike.cli.options import add_settings_arguments, parse_settings
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.core.errors import OutputError
from masklike.core.validation import MAX_FOLD_COUNT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the concept file")
    parser.add_argument("--show", type=Path, metavar="JPEG", help="also write overlays of the examples")
    add_example_arguments(parser, allow_concept=False)
    add_settings_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import numpy as np

    from masklike.core.atomic import write_atomic
    from masklike.inference.segmenter import Segmenter
    from masklike.io.exports.encoders import encode_jpeg

    if arguments.show and arguments.show.exists():
        raise OutputError(f"{arguments.show} already exists. Delete it, or choose another --show path.")
    if arguments.show and arguments.show.resolve() == arguments.output.resolve():
        raise OutputError(f"-o and --show are both {arguments.output}. Choose different paths.")
    examples = load_examples(arguments)
    segmenter = Segmenter.from_settings(parse_settings(arguments), reading=parse_read_options(arguments))
    concept = segmenter.learn(examples, false_alarm_rate=arguments.false_alarm_rate)
    concept.save(arguments.output)
    if arguments.show:
        write_atomic(arguments.show, encode_jpeg(np.asarray(segmenter.show(examples)), quality=85))
    if not arguments.quiet:
        classes = ", ".join(map(repr, concept.classes))
        print(f"Saved {classes} with the threshold {concept.min_score} to {arguments.output}")
        for name, validation in concept.validation.items():
            kind = "leave-one-out" if 0 < len(validation.example_ious) <= MAX_FOLD_COUNT else "held-out"
            print(f"{name!r}: {kind} IoU {validation.iou:.2f}")
    return 0
