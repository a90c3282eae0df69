import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from batch_support import read_file_tree, read_result_rows, write_video
from doc_examples import get_code_blocks, parse_commands
from PIL import Image

import masklike
from masklike.batch.folder import RunFolder
from masklike.cli import main

DOC_PAGE = "docs/runs.md"


@pytest.fixture
def argv(tiny_flags, example_paths, image_directory, output_directory):
    return [
        "segment",
        str(image_directory),
        "--example",
        *map(str, example_paths),
        *tiny_flags,
        "-o",
        str(output_directory),
    ]


def test_summary_counts_images_and_truncates_errors(argv, image_directory, output_directory, capsys):
    for index in range(7):
        (image_directory / f"bad{index}.jpg").touch()
    assert main([*argv, "--min-score", "0"]) == 1
    captured = capsys.readouterr()
    assert "10 images: 3 found, 0 absent, 7 failed." in captured.out
    assert str(output_directory / "contact-sheet.jpg") in captured.out
    assert captured.err.count("masklike: error: Cannot read") == 5
    assert "2 more errors are in results.csv" in captured.err
    assert "10/10" in captured.err


def test_summary_names_unsupported_files_and_counts_sidecars(argv, image_directory, capsys):
    names = ["scan.mha.gz", *(f"sub/{index}.{suffix}" for index in range(7) for suffix in ("czi", "json"))]
    for name in names:
        (image_directory / name).write_bytes(b"data")
    assert main(argv) == 0
    stdout = capsys.readouterr().out
    assert "Skipped scan.mha.gz: .mha.gz is not a supported image format." in stdout
    assert "sub/4.czi and 2 more (-v lists them): .czi is not" in stdout
    assert "text files: 7." in stdout and ".json" not in stdout


@pytest.mark.parametrize("name", ["clip.mp4", "stack.tif"])
def test_page_selects_only_the_example_frame_of_an_input(
    argv, example_paths, output_directory, tmp_path, name
):
    pixels, path = np.array(Image.open(example_paths[0])), tmp_path / name
    frames = [pixels, pixels[::-1].copy(), pixels[:, ::-1].copy()]
    if name == "clip.mp4":
        write_video(path, frames)
    else:
        tifffile.imwrite(path, np.stack(frames), photometric="rgb")
    argv[1] = argv[3] = str(path)
    assert main([*argv, "--page", "0"]) == 0
    assert [row["image"] for row in read_result_rows(output_directory)] == [f"{name}/00000{i}" for i in "012"]


def test_update_flag_applies_other_settings(argv, capsys):
    assert main([*argv, "--export", "coco"]) == 0
    assert main([*argv, "--channel", "1"]) == 2
    assert "--update" in capsys.readouterr().err
    assert main([*argv, "--channel", "1", "--update"]) == 0
    assert "Pass --export coco" in capsys.readouterr().err


def test_quiet_prints_only_errors(argv, image_directory, capsys):
    (image_directory / "bad.jpg").touch()
    assert main([*argv, "-q"]) == 1
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert captured.out == "" and line.startswith("masklike: error: ") and "bad.jpg" in line


def test_verbose_logs_steps_and_images(argv, capsys):
    assert main([*argv, "-vv"]) == 0
    stderr = capsys.readouterr().err
    assert "masklike: info: Processing 3 of 3 images." in stderr and "masklike: debug: sub/c.jpg" in stderr


def test_flags_are_stored_in_the_run_config(argv, output_directory):
    assert main([*argv, "--min-score", "0.25", "--overlap", "--no-tile", "--channel", "1"]) == 0
    with RunFolder(output_directory) as run_folder:
        run_config = run_folder.run_config
    assert [run_config[name] for name in ("min_score", "overlap", "tile", "channel")] == [
        0.25,
        True,
        False,
        1,
    ]


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize(
    ("mode", "values"), [("L", ("15", "2")), ("P", ("15", "0,128,0")), ("RGB", ("#c08080", "0,128,0"))]
)
def test_a_label_map_gives_named_classes(
    argv, example_paths, tiny_segmenter, output_directory, tmp_path, mode, values
):
    person = np.array(Image.open(example_paths[1]))
    bicycle = np.zeros_like(person)
    bicycle[-6:] = True
    labels = Image.fromarray(np.uint8(15 * person + 2 * bicycle))
    labels.paste(255, (0, 0, 9, 1))
    if mode != "L":
        colors = {2: (0, 128, 0), 15: (192, 128, 128), 255: (224, 224, 192)}
        labels.putpalette([part for index in range(256) for part in colors.get(index, (0, 0, 0))])
    labels.convert(mode).save(tmp_path / "labels.png")
    argv[4] = str(tmp_path / "labels.png")
    assert main([*argv, "--labels", f"{values[0]}=person", f"{values[1]}=a=b"]) == 0
    expected = [
        masklike.Example(example_paths[0], person, "person"),
        masklike.Example(example_paths[0], bicycle, "a=b"),
    ]
    concept = masklike.Concept.load(output_directory / "masklike-state/concept.masklike")
    assert concept.fingerprint == tiny_segmenter.learn(expected).fingerprint


@pytest.mark.parametrize("label", ["cat", "cat=1", "1=", "1,2=cat", "#fff=cat", "all=cat"])
def test_malformed_label_error_shows_the_syntax(argv, capsys, label):
    with pytest.raises(SystemExit):
        main([*argv, "--labels", label])
    assert "7=cat" in capsys.readouterr().err


def test_the_stored_concept_resumes_its_run(argv, tiny_flags, image_directory, output_directory):
    assert main(argv) == 0
    original_files = read_file_tree(output_directory)
    concept = output_directory / "masklike-state/concept.masklike"
    assert (
        main(
            [
                "segment",
                str(image_directory),
                "--concept",
                str(concept),
                *tiny_flags,
                "-o",
                str(output_directory),
            ]
        )
        == 0
    )
    assert read_file_tree(output_directory) == original_files


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        (["-o", f"{__file__}/out"], "writable output directory"),
        (["--export", "docx"], "coco"),
        (["--labels", "7=cat"], "none of the --labels"),
        (["--labels", "255=cat", "7=dog"], "label of 'dog'"),
        (["--min-score", "nan"], "from 0 to 1"),
        (["--example", "missing.jpg", "missing.png"], "missing.jpg"),
    ],
)
def test_bad_input_prints_one_line_and_leaves_the_directory_usable(argv, capsys, extra_flags, message):
    assert main([*argv, *extra_flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert main(argv) == 0


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "masklike", "segment", "--help"]
    captured = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--ray" in captured.stdout
    assert not re.search(r"\| +(numpy|torch)$", captured.stderr, re.MULTILINE)


def test_the_examples_in_the_docs_run(
    tiny_flags, tiny_settings, example_paths, image_directory, monkeypatch, capsys
):
    monkeypatch.chdir(image_directory.parent)
    image_directory.rename("photos")
    for source, name in zip(example_paths, ("cat.jpg", "cat.png"), strict=True):
        shutil.copy(source, name)
    monkeypatch.setattr(masklike, "Segmenter", partial(masklike.Segmenter, **vars(tiny_settings)))
    # The --ray command finds no pending image, so it starts no cluster.
    assert {
        main([*argv, *tiny_flags])
        for code in get_code_blocks(DOC_PAGE, "sh")
        for argv in parse_commands(code)
    } == {0}
    for code in get_code_blocks(DOC_PAGE, "python"):
        exec(code, {})
    assert "sub/c.jpg [" in capsys.readouterr().out
    assert [
        len(json.loads(path.read_text())["images"]) for path in Path("out/exports/coco").glob("*.json")
    ] == [3]
