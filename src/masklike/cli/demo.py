"""`masklike demo`: run the full pipeline on the bundled sample images."""

import argparse
from pathlib import Path

from masklike.cli.options import add_settings_arguments, parse_settings
from masklike.cli.segment import log_errors, print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("masklike-demo"), metavar="OUT", help="default: %(default)s"
    )
    add_settings_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Learn three classes from one box each, and segment them in four other images."""
    from masklike.batch.run import segment_folder
    from masklike.core.atomic import write_atomic
    from masklike.core.paths import get_cache_directory
    from masklike.evaluation import sample_images
    from masklike.inference.segmenter import Segmenter
    from masklike.io.exports.encoders import encode_png
    from masklike.storage import layout

    segmenter = Segmenter.from_settings(parse_settings(arguments))
    image_directory = get_cache_directory() / "demo"
    for name, pixels in sample_images.load_demo_queries().items():
        write_atomic(image_directory / f"{name}.png", encode_png(pixels))
    if not arguments.quiet:
        print("Learning 'gland', 'coin' and 'eye' from one box each.")
        print("The first run also downloads and converts the networks.")
    examples = sample_images.load_demo_examples()
    summary = segment_folder(
        image_directory, arguments.output, segmenter, examples, overlays=True, progress=not arguments.quiet
    )
    log_errors(summary)
    if not arguments.quiet:
        print_summary(summary)
        print(
            f"Open {summary.path / layout.CONTACT_SHEET}, or the images in {summary.path / layout.OVERLAYS}."
        )
        print("For your own images: masklike segment DIRECTORY --example IMAGE MASK -o OUT")
    return int(bool(summary.failed))
