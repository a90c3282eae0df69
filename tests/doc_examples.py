"""Extract code examples from the manual for the tests that execute them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(page):
    """Return the text of `page`, a path relative to the repository root such as "docs/runs.md"."""
    return (ROOT / page).read_text(encoding="utf-8")


def get_code_blocks(page, language):
    """Return the page's code blocks fenced as `language`, in order. Fail if there are none."""
    fenced_blocks = re.findall(r"^```(\w*)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)
    blocks = [code for block_language, code in fenced_blocks if block_language == language]
    assert blocks, f"{page} has no {language} block"
    return blocks


def parse_commands(code):
    """Return the `argv` for `masklike.cli.main` of each `masklike` command in the shell code."""
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("masklike ")]
