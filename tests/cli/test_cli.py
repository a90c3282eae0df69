import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scenes import make_scene

from masklike import Concept
from masklike.cli import COMMANDS, main


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for seed in range(4):
        pixels, labels = make_scene((120, 160), 1, 50, seed)
        Image.fromarray(pixels).save(f"photos/{seed}.png")
    Image.fromarray(pixels).save("a.png")
    Image.fromarray(labels > 0).save("m.png")
    Image.new("L", (160, 120)).save("empty.png")
    Image.new("L", (50, 50), 255).save("small.png")
    (tmp_path / "text.png").write_text("not an image")
    return tmp_path


def test_help_imports_neither_numpy_nor_torch():
    script = f"""
import contextlib, sys
from masklike.cli import main
for argv in [[], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(argv)
assert not {{"numpy", "torch", "transformers", "cv2"}} & set(sys.modules)
"""
    stdout = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert all(f"usage: masklike {name}" in stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("nowhere --example a.png m.png -o out", "No file or directory matches nowhere"),
        ("photos --example missing.png m.png -o out", "missing.png"),
        ("photos --example text.png m.png -o out", "text.png"),
        ("photos --example a.png empty.png -o out", "is empty"),
        ("photos --example a.png small.png -o out", "own size"),
        ("photos --example a.png m.png -o out --preset quick", "fast, balanced, best, paper"),
        ("photos --example a.png m.png -o out --method sam", "rebase"),
        ("photos --example a.png m.png -o a.png/out", "a.png/out"),
        ("photos --example a.png m.png -o out --set gate", "NAME=VALUE"),
        ("photos --example a.png m.png --class cat -o out", "before the examples"),
        ("photos --box a.png 1,2,3 -o out", "4 numbers"),
        ("photos --concept m.png -o out", "not a masklike concept"),
        ("photos -o out", "--example IMAGE MASK"),
    ],
)
def test_bad_input_prints_one_error_line(working_directory, tiny_flags, capsys, command_line, message):
    assert main(["segment", *tiny_flags, *command_line.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("masklike: error: ") and message in line


def test_a_learned_concept_is_used_later_and_stages_are_drawn(working_directory, tiny_flags):
    example_flags = [
        "--class",
        "coin",
        "--example",
        "a.png",
        "m.png",
        "--class",
        "corner",
        "--box",
        "a.png",
        "0,0,60,60",
    ]
    assert (
        main(
            ["learn", *example_flags, "--negative", "photos/0.png", "-o", "c", "--show", "c.jpg", *tiny_flags]
        )
        == 0
    )
    assert Concept.load("c").classes == ("coin", "corner") and Image.open("c.jpg").width > 500
    assert main(["segment", "photos", "--concept", "c", "--stages", "a.png", "-o", "out", *tiny_flags]) == 0
    assert len(list(csv.DictReader((working_directory / "out/results.csv").open(encoding="utf-8-sig")))) == 8
    assert Image.open("out/stages.png").size == (5 * 326 - 6, 2 * 266)


def test_rebase_draws_its_five_stages(working_directory, tiny_flags):
    command_line = "segment a.png --example a.png m.png --method rebase --stages a.png -o out"
    assert main([*command_line.split(), *tiny_flags]) == 0
    panels = np.asarray(Image.open("out/stages.png"))[:240]
    assert len({panels[:, left : left + 320].tobytes() for left in range(0, 5 * 326, 326)}) == 5


def test_suggest_lists_distinct_images(working_directory, tiny_flags, capsys):
    assert main(["suggest", "photos", "-n", "3", *tiny_flags]) == 0
    listed_paths = capsys.readouterr().out.splitlines()
    assert len(set(listed_paths)) == 3 and all(
        (working_directory / "photos" / name).is_file() for name in listed_paths
    )


def test_bench_times_a_row(working_directory, tiny_flags, capsys):
    assert main(["bench", "photos", "--example", "a.png", "m.png", "--no-plain", "--json", *tiny_flags]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row["name"] == "masklike fast" and row["seconds"] > 0 and "torch float32" in row["hardware"]


def test_demo_finds_each_class_with_the_default_networks(working_directory, capsys):
    assert main(["demo"]) == 0
    rows = csv.DictReader((working_directory / "masklike-demo/results.csv").open(encoding="utf-8-sig"))
    found = {(row["image"], row["class"]): int(row["count"]) for row in rows if row["status"] == "found"}
    assert set(found) == {("cat.png", "eye"), ("coins.png", "coin"), ("tissue.png", "gland")}
    assert found["coins.png", "coin"] == 16
    assert "masklike-demo/overlays" in capsys.readouterr().out


def test_saved_concept_restores_its_channel(working_directory, tiny_flags):
    example_flags = ["--example", "a.png", "m.png", "--channel", "1"]
    assert main(["learn", *example_flags, "-o", "c", *tiny_flags]) == 0
    assert main(["learn", *example_flags, "-o", "same", "--show", "same", *tiny_flags]) == 2
    assert main(["segment", "photos", *example_flags, "-o", "direct", *tiny_flags]) == 0
    assert main(["segment", "photos", "--concept", "c", "-o", "saved", *tiny_flags]) == 0
    assert (working_directory / "saved/results.csv").read_bytes() == (
        working_directory / "direct/results.csv"
    ).read_bytes()
