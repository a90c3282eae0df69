"""The -v and -q flags that every subcommand accepts."""

import logging
import subprocess
import sys
import warnings

import pytest

from masklike.cli import COMMANDS, create_parser, main
from masklike.core.errors import InputError, MasklikeWarning

EXPECTED_LINES = [f"masklike: {level}: {level} 100%" for level in ("debug", "info", "warning", "error")]


@pytest.fixture
def logging_command(monkeypatch):
    """Replace `demo` with a command that emits one message at each level."""

    def emit_messages(_arguments):
        logger = logging.getLogger("masklike.batch.run")
        logger.debug("debug 100%")
        logger.info("info 100%")
        warnings.warn("warning 100%", MasklikeWarning, stacklevel=1)
        raise InputError("error 100%")

    monkeypatch.setattr("masklike.cli.demo.run", emit_messages)


@pytest.mark.parametrize(
    ("flags", "line_count"),
    [(["-q"], 1), (["--quiet"], 1), ([], 2), (["--verbose"], 3), (["-vv"], 4), (["-v", "-v", "-v"], 4)],
)
def test_flags_select_the_log_level(logging_command, capsys, flags, line_count):
    assert main(["demo", *flags]) == 2
    captured = capsys.readouterr()
    assert (captured.out, captured.err.splitlines()) == ("", EXPECTED_LINES[-line_count:])


def test_main_restores_the_logger_and_never_duplicates_lines(logging_command, capsys):
    logger = logging.getLogger("masklike")
    expected_configuration = (list(logger.handlers), logger.level, logger.propagate)
    for _ in range(2):
        main(["demo", "-vv"])
        assert capsys.readouterr().err.splitlines() == EXPECTED_LINES
    assert (logger.handlers, logger.level, logger.propagate) == expected_configuration


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_accepts_either_flag_but_not_both(command, capsys):
    with pytest.raises(SystemExit):
        create_parser([command]).parse_args([command, "-v", "-q"])
    assert "-q/--quiet: not allowed with argument -v/--verbose" in capsys.readouterr().err


def test_process_exit_runs_exit_handlers_and_flushes_but_skips_teardown():
    script = """
import atexit
from masklike import cli

class Finalized:
    def __del__(self):
        print("teardown")

def run_command(preload):
    atexit.register(print, "exit handler")
    return 130

instance, cli.main = Finalized(), run_command
cli.run_and_exit()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (130, "exit handler\n", "")
