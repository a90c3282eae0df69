import re

from doc_examples import get_code_blocks, parse_commands, read_page

from masklike.app.api import STATIC_DIRECTORY
from masklike.cli import main


def test_documented_commands_reach_image_discovery(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    commands = [command for code in get_code_blocks("docs/app.md", "sh") for command in parse_commands(code)]
    assert commands
    for arguments in commands:
        assert main(arguments) == 2 and "no images in" in capsys.readouterr().err


def test_documented_shortcuts_exist():
    keys = set(re.findall(r"<kbd>(\w+)</kbd>", read_page("docs/app.md") + read_page("docs/editor.md")))
    source = (STATIC_DIRECTORY / "js" / "commands.js").read_text(encoding="utf-8")
    assert keys and all(re.search(rf'["+]{key}["+]', source) for key in keys - {"Space", "Ctrl"})
