"""Flags that select the networks and the method, shared by the subcommands."""

import argparse

from masklike.core.errors import InputError
from masklike.core.settings import DEVICES, METHODS, PRESETS, RUNTIMES, Settings


def add_settings_arguments(
    parser: argparse.ArgumentParser, *, several: bool = False, all_presets: bool = False
) -> None:
    """Add a flag for each field of `Settings`. With `several`, presets and methods are lists."""
    default = Settings()
    group = parser.add_argument_group("networks and method")
    for name, choices in (("preset", PRESETS), ("method", METHODS)):
        value = getattr(default, name)
        group.add_argument(
            f"--{name}",
            action="extend" if several else "store",
            nargs="+" if several else None,
            default=None if several else value,
            metavar=name[0].upper(),
            help=f"{', '.join(choices)} (default: {'all' if name == 'preset' and all_presets else value})",
        )
    group.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="override an option of the method"
    )
    group.add_argument("--encoder", metavar="NAME", help="the feature encoder: a model name or a directory")
    group.add_argument("--decoder", metavar="NAME", help="the SAM checkpoint: a model name or a directory")
    group.add_argument("--device", default=default.device, help=", ".join(DEVICES))
    group.add_argument("--runtime", default=default.runtime, help=", ".join(RUNTIMES))


def parse_settings(
    arguments: argparse.Namespace, *, preset: str | None = None, method: str | None = None
) -> Settings:
    """Build `Settings` from the flags. `preset` and `method` override the flags of the same name."""
    return Settings(
        preset=preset or arguments.preset,
        method=method or arguments.method,
        options=dict(map(split_assignment, arguments.set)),
        encoder=arguments.encoder,
        decoder=arguments.decoder,
        device=arguments.device,
        runtime=arguments.runtime,
    )


def split_assignment(text: str) -> tuple[str, str]:
    """Split NAME=VALUE."""
    name, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"{text!r} has no value. Write it as NAME=VALUE.")
    return name.strip().replace("-", "_"), value.strip()


def parse_positive_int(text: str) -> int:
    """Parse a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
