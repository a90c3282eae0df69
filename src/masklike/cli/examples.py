"""Flags that provide examples or a saved concept, shared by the subcommands."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from masklike.cli.options import parse_positive_int
from masklike.cli.reading import parse_label, parse_read_options
from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS, Example
from masklike.io.read_options import ReadOptions

if TYPE_CHECKING:
    from masklike.core.concept import Concept

_EXAMPLE_FLAGS = (
    ("--example", ("IMAGE", "MASK"), "an image and its mask, label image or volume, ImageJ ROIs or GeoJSON"),
    ("--box", ("IMAGE", "LEFT,TOP,RIGHT,BOTTOM"), "a box around the object; SAM predicts the mask"),
    ("--click", ("IMAGE", "X,Y[,X,Y...]"), "points on one object; SAM predicts the mask"),
    ("--negative", ("INPUT",), "an image, directory or glob that lacks the class"),
    ("--not-this", ("IMAGE", "MASK"), "a region that does not belong to the class"),
    ("--class", ("NAME",), "the class of the examples that follow"),
)


class _AppendFlagAction(argparse.Action):
    """Collects (flag, values) pairs in order, because `--class` applies to the flags that follow it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.example_flags = [*namespace.example_flags, (self.option_strings[0], values)]


def add_example_arguments(parser: argparse.ArgumentParser, *, allow_concept: bool = True) -> None:
    """Add the flags that provide examples and, if `allow_concept`, the `--concept` flag."""
    group = parser.add_argument_group("examples (the flags can be repeated and combined)")
    parser.set_defaults(example_flags=[])
    for flag, metavar, text in _EXAMPLE_FLAGS:
        group.add_argument(flag, nargs=len(metavar), metavar=metavar, action=_AppendFlagAction, help=text)
    group.add_argument(
        "--labels",
        type=parse_label,
        nargs="+",
        action="extend",
        metavar="VALUE=NAME",
        help="read each --example mask as a label map with these classes",
    )
    group.add_argument(
        "--annotations", type=Path, metavar="PATH", help="labelme, COCO, YOLO, VOC, CVAT or Label Studio data"
    )
    group.add_argument(
        "--false-alarm-rate", type=float, metavar="R", help="target false positive rate on the negatives"
    )
    if allow_concept:
        group.add_argument("--concept", type=Path, metavar="FILE", help="use a concept saved by 'learn'")
    add_annotation_arguments(parser)


def add_annotation_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select a subset of an annotation export."""
    group = parser.add_argument_group("reading an annotation export")
    group.add_argument("--annotation-images", type=Path, metavar="DIRECTORY", help="its image directory")
    group.add_argument("--classes", nargs="+", metavar="NAME", help="only these classes")
    group.add_argument("--only-images", nargs="+", metavar="NAME", help="only these images")
    group.add_argument(
        "--max-per-class", type=parse_positive_int, metavar="N", help="only a class's first N images"
    )


def get_annotation_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the annotation flags as keyword arguments for `read_annotations`."""
    options = {
        "images": arguments.annotation_images,
        "classes": arguments.classes,
        "image_names": arguments.only_images,
        "max_per_class": arguments.max_per_class,
    }
    return {name: value for name, value in options.items() if value is not None}


def load_examples(arguments: argparse.Namespace) -> list[Example]:
    """Build the examples that the flags specify."""
    from masklike.batch.discover import find_images
    from masklike.io.annotations import read_annotations
    from masklike.io.geojson import is_geojson_file
    from masklike.io.masks import read_label_map_examples
    from masklike.io.raster_examples import read_geojson_examples
    from masklike.io.volumes.examples import expand_volume_examples, is_volume_example, read_volume_examples

    read_options, labels = parse_read_options(arguments), dict(arguments.labels or ())
    examples, class_name = [], DEFAULT_CLASS
    label_map_examples: list[Example] = []
    for flag, (first, *rest) in arguments.example_flags:
        if flag == "--class":
            class_name = first
        elif flag == "--box":
            examples.append(Example(first, class_name=class_name, box=parse_coordinates(flag, rest[0], 4)))
        elif flag == "--click":
            numbers = parse_coordinates(flag, rest[0], 2)
            clicks = list(zip(numbers[::2], numbers[1::2], strict=True))
            examples.append(Example(first, class_name=class_name, clicks=clicks))
        elif flag == "--negative":
            items = find_images([first], None, read_options)
            examples += [Example(item.source, None, class_name, negative=True) for item in items]
        elif flag == "--example" and class_name == DEFAULT_CLASS and is_geojson_file(rest[0]):
            examples += read_geojson_examples(first, rest[0], read_options)
        elif flag == "--example" and labels and is_volume_example(first, rest[0], read_options):
            label_map_examples += read_volume_examples(first, rest[0], labels, read_options)
        elif flag == "--example" and labels and not is_geojson_file(rest[0]):
            label_map_examples += read_label_map_examples(first, rest[0], labels, read_options)
        else:
            examples.append(Example(first, rest[0], class_name, negative=flag == "--not-this"))
    if arguments.example_flags and arguments.example_flags[-1][0] == "--class":
        raise InputError(f"No example follows --class {class_name}. Put --class before the examples.")
    for _, label in arguments.labels or ():
        if not any(example.class_name == label for example in label_map_examples):
            raise InputError(f"No --example mask holds the label of {label!r}. Check its value in --labels.")
    examples = label_map_examples + expand_volume_examples(examples, read_options)
    if arguments.annotations:
        selection = get_annotation_options(arguments)
        examples += read_annotations(arguments.annotations, options=read_options, **selection)
    if not examples:
        raise InputError("No examples given. Pass --example IMAGE MASK, or see --help for other flags.")
    return examples


def load_examples_or_concept(arguments: argparse.Namespace) -> list[Example] | Concept:
    """Load the `--concept` file if there is one, and the examples otherwise."""
    from masklike.core.concept import Concept

    if not arguments.concept:
        return load_examples(arguments)
    has_examples = arguments.example_flags or arguments.labels or arguments.annotations
    if has_examples or arguments.false_alarm_rate is not None:
        raise InputError("--concept cannot be combined with examples. Pass one or the other.")
    return Concept.load(arguments.concept)


def select_example_frames(
    examples: list[Example], stages: Any, inputs: list[str], read_options: ReadOptions
) -> tuple[list[Example], Any, ReadOptions]:
    """Apply `--page` to the examples and the `--stages` image only, where it cannot be meant for the inputs.

    That is so if an example is a frame of a video, or if every input is an example's own file.
    """
    from masklike.io.decoders import VIDEO_SUFFIXES
    from masklike.io.images import Frame, VolumeSlice, count_frames

    page, all_frames = read_options.page, replace(read_options, page=None)
    paths = [Path(example.image) for example in examples if isinstance(example.image, str | os.PathLike)]
    paths += [each.image.slices.volume.path for each in examples if isinstance(each.image, VolumeSlice)]
    has_video = any(path.suffix.lower() in VIDEO_SUFFIXES for path in paths)
    if page is None or not (
        has_video or set(map(os.path.realpath, inputs)) <= set(map(os.path.realpath, paths))
    ):
        return examples, stages, read_options

    def select_frame(source: Any) -> Any:
        is_stack = isinstance(source, str | os.PathLike) and count_frames(source, all_frames) > 1
        return Frame(Path(source), page) if is_stack else source

    examples = [
        replace(each, image=select_frame(each.image), mask=select_frame(each.mask)) for each in examples
    ]
    return examples, select_frame(stages), all_frames


def parse_coordinates(flag: str, text: str, group_size: int) -> list[float]:
    """Parse the comma-separated numbers of `flag`, whose count is a multiple of `group_size`."""
    try:
        numbers = list(map(float, text.split(",")))
    except ValueError:
        numbers = []
    if not numbers or len(numbers) % group_size:
        raise InputError(f"{flag} needs {group_size} numbers in pixels, separated by commas; got {text!r}.")
    return numbers
