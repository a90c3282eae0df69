"""The `masklike` command. Each subcommand is a module with `add_arguments` and `run`.

Those modules import the library inside `run`, so that `--help` loads neither NumPy nor PyTorch.
"""

import argparse
import atexit
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NoReturn

from masklike import __version__
from masklike.core.errors import MasklikeError, MasklikeWarning
from masklike.core.spinning import limit_thread_spinning

COMMANDS = {
    "demo": "segment the bundled sample images",
    "app": "annotate, review and export a directory of images in the browser",
    "segment": "segment images from one or more examples",
    "track": "follow objects through videos and volumes",
    "learn": "fit a concept and save it for later runs",
    "suggest": "list the images to annotate first",
    "export": "convert the results of a run to other formats",
    "label-studio": "serve an ML backend that pre-labels Label Studio projects",
    "eval": "evaluate methods and presets on labeled images",
    "bench": "time the presets against the unoptimized networks",
}
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_NETWORK_FLAGS = ("preset", "method", "set", "encoder", "decoder", "device", "runtime")

logger = logging.getLogger("masklike")


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_BAD_INPUT, f"masklike: error: {message}. See '{self.prog} --help'.\n")


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"masklike: {record.levelname.lower()}: {super().format(record)}"


def main(argv: Sequence[str] | None = None, *, preload: bool = False) -> int:
    """Run one subcommand and return its exit status. `preload` loads its networks in a daemon thread."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class names and paths may contain characters that the console's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    arguments = create_parser(argv[:1]).parse_args(argv)
    if preload and isinstance(getattr(arguments, "preset", None), str):  # Not for a list of presets.
        from masklike.models.preloading import PRELOADER

        PRELOADER.start_loading(
            repr([argv[0], __version__, *(getattr(arguments, n, None) for n in _NETWORK_FLAGS)])
        )
    level = {0: logging.WARNING, 1: logging.INFO}.get(arguments.verbose, logging.DEBUG)
    with _log_to_stderr(logging.ERROR if arguments.quiet else level):
        try:
            return int(arguments.run(arguments))
        except MasklikeError as error:
            logger.error("%s", error)
            return EXIT_BAD_INPUT
        except KeyboardInterrupt:
            logger.warning("Interrupted. Run the same command again to resume.")
            return EXIT_INTERRUPTED


def run_and_exit() -> NoReturn:
    """Run the command and end the process without interpreter teardown, which takes seconds with PyTorch.

    `gc.freeze` saves the same time, but makes nanobind extensions such as Triton print leak reports.
    """
    status: int | None = None

    @atexit.register  # Before the dependencies are imported, so that their exit handlers run first.
    def skip_teardown() -> None:
        if status is not None:
            with suppress(OSError, ValueError, AttributeError):  # The interpreter reports an unusable stream.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    limit_thread_spinning()
    status = main(preload=True)
    sys.exit(status)


def create_parser(loaded_commands: Sequence[str] = tuple(COMMANDS)) -> argparse.ArgumentParser:
    """Create the argument parser. Only the subcommands in `loaded_commands` are imported and get flags."""
    parser = _ArgumentParser(
        prog="masklike", description="Mark an object in one image; get its masks in others."
    )
    parser.add_argument("--version", action="version", version=f"masklike {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in loaded_commands:
            group = subparser.add_mutually_exclusive_group()
            group.add_argument(
                "-v", "--verbose", action="count", default=0, help="log each step; repeat for debug messages"
            )
            group.add_argument(
                "-q", "--quiet", action="store_true", help="log errors only, with no progress bar or summary"
            )
            module = import_module(f"masklike.cli.{name.replace('-', '_')}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


@contextmanager
def _log_to_stderr(level: int) -> Iterator[None]:
    """Send masklike's log records and warnings to stderr, and restore the configuration on exit."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False  # A root handler that a dependency installs would repeat every line.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", append=True)  # Filters from -W or a test runner take precedence.
            warnings.simplefilter("default", MasklikeWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate
