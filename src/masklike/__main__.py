"""`python -m masklike` is the `masklike` command."""

from masklike.cli import run_and_exit

run_and_exit()
