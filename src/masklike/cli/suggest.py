"""`masklike suggest`: list the images to annotate first."""

import argparse
import logging
from pathlib import Path

from masklike.cli.options import add_settings_arguments, parse_positive_int, parse_settings
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.core.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an image, a video, a directory or a glob")
    parser.add_argument(
        "-n", "--count", type=parse_positive_int, default=5, help="images to list (default: %(default)s)"
    )
    parser.add_argument(
        "--sample",
        type=parse_positive_int,
        default=200,
        help="images to compare, sampled evenly (default: %(default)s)",
    )
    parser.add_argument(
        "--concept",
        type=Path,
        metavar="FILE",
        help="list the images whose labels would help this concept most",
    )
    add_settings_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print one image per line, the most representative first."""
    from masklike.batch.discover import find_images
    from masklike.core.concept import Concept
    from masklike.core.sampling import sample_evenly
    from masklike.inference.segmenter import Segmenter
    from masklike.io.images import describe_source

    concept, read_options = (
        arguments.concept and Concept.load(arguments.concept),
        parse_read_options(arguments),
    )
    if concept:
        read_options = read_options.with_defaults(concept.read_with)
    segmenter = Segmenter.from_settings(parse_settings(arguments), reading=read_options)
    items = find_images(arguments.inputs, None, segmenter.reading)
    sources = [item.source for item in sample_evenly(items, arguments.sample)]
    logger.info("Comparing %d images.", len(sources))
    if not (indices := segmenter.suggest(sources, arguments.count, concept=concept)):
        raise InputError("None of the images can be read. See the warnings for the causes.")
    for index in indices:
        print(describe_source(sources[index]))
    return 0
