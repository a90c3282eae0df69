"""Flags that control how images and masks are decoded, shared by the subcommands."""

import argparse
from contextlib import suppress
from dataclasses import fields

from masklike.core.errors import InputError
from masklike.io.read_options import SLICE_AXES, ReadOptions


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `ReadOptions`."""
    default = ReadOptions()
    group = parser.add_argument_group("reading images and masks")
    group.add_argument("--channel", type=int, metavar="N", help="read only this channel, indexed from 0")
    group.add_argument(
        "--bands", type=parse_bands, metavar="R,G,B", help="read these one to three bands, numbered from 1"
    )
    group.add_argument("--level", type=int, metavar="N", help="read this pyramid level; 0 is the largest")
    group.add_argument("--page", type=int, metavar="N", help="read only this page or frame, indexed from 0")
    group.add_argument(
        "--intensity-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values mapped to black and white in images of more than 8 bits; for DICOM, the window",
    )
    group.add_argument(
        "--axis", choices=SLICE_AXES, help="slice volumes along this axis of the file or patient"
    )
    group.add_argument("--series", metavar="ID", help="read this series of a DICOM directory or an OME-TIFF")
    group.add_argument(
        "--mask-value", type=parse_mask_value, metavar="V", help="foreground: N, R,G,B, #rrggbb or all"
    )
    for name, unit in (
        ("pixels", "pixels per image"),
        ("frames", "frames per file"),
        ("voxels", "values per volume"),
    ):
        limit = getattr(default, f"max_{name}")
        group.add_argument(
            f"--max-{name}", type=int, default=limit, metavar="N", help=f"maximum {unit} (default: {limit})"
        )


def parse_read_options(arguments: argparse.Namespace) -> ReadOptions:
    """Build `ReadOptions` from the flags."""
    return ReadOptions(**{field.name: getattr(arguments, field.name) for field in fields(ReadOptions)})


def parse_bands(text: str) -> tuple[int, ...]:
    """Parse 4 or 4,3,2."""
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form 4 or 4,3,2") from None


def parse_label(text: str) -> tuple[int | tuple[int, ...] | str, str]:
    """Parse 7=cat, 255,0,0=cat or #ff0000=cat."""
    value, _, name = text.partition("=")
    with suppress(argparse.ArgumentTypeError, InputError):
        if name.strip() and value != "all":
            ReadOptions(mask_value=parse_mask_value(value))  # type: ignore[arg-type]
            return parse_mask_value(value), name.strip()
    raise argparse.ArgumentTypeError(f"{text!r} must have the form 7=cat, 255,0,0=cat or #ff0000=cat")


def parse_mask_value(text: str) -> int | tuple[int, ...] | str:
    """Parse 7, 255,0,0, #ff0000 or all."""
    if text == "all":
        return text
    try:
        if text.startswith("#"):
            return tuple(bytes.fromhex(text[1:]))
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form 7, 255,0,0, #ff0000 or all") from None
