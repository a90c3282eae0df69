"""MkDocs hooks that add the repository's top-level pages and generate the command reference."""

import io
import os
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from masklike.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE"):
        content = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    if "<!-- command-help -->" not in markdown:
        return markdown
    sections = (f"## masklike {name}\n\n```text\n{format_help(name)}```" for name in COMMANDS)
    return markdown.replace("<!-- command-help -->", "\n\n".join(sections))


def format_help(command: str) -> str:
    """Return the output of `masklike COMMAND --help`, independent of the terminal's width and colors."""
    with (
        mock.patch.dict(os.environ, COLUMNS="88", PYTHON_COLORS="0"),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        main([command, "--help"])
    return output.getvalue()
