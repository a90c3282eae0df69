"""Commands print to consoles whose encoding lacks some characters."""

import io
import sys

import pytest
from PIL import Image
from scenes import make_scene

from masklike.cli import COMMANDS, main


@pytest.fixture(params=["cp1252", "ascii"])
def run_command(request, monkeypatch):
    def run_command(*argv):
        console = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        monkeypatch.setattr(sys, "stdout", console)
        try:
            status = main(argv)
        except SystemExit as exit_error:
            status = exit_error.code
        assert status == 0
        return console.buffer.getvalue().decode(request.param)

    return run_command


@pytest.mark.parametrize("command", COMMANDS)
def test_help_prints(run_command, command):
    assert f"masklike {command}" in run_command(command, "--help")


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
def test_class_names_and_paths_are_escaped(run_command, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels, labels = make_scene((96, 128), 1, 30, 0)
    (tmp_path / "in").mkdir()
    Image.fromarray(pixels).save("in/猫.png")
    Image.fromarray(labels > 0).save("mask.png")
    for command_line in (
        "learn --class 猫 --example in/猫.png mask.png -o 猫.masklike",
        "segment in --concept 猫.masklike -o 猫",
        "suggest in",
    ):
        assert "\\u732b" in run_command(*command_line.split(), *tiny_flags)
    assert "\\u732b" in run_command("export", "猫", "--format", "coco")
