"""`masklike export` on real runs, and the examples of its page in the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from doc_examples import get_code_blocks, parse_commands, read_page
from export_samples import make_masks, make_photo, read_files
from PIL import Image

from masklike import Example
from masklike.cli import main
from masklike.io.exports import FORMATS

PAGE = "docs/exports.md"


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/day 2").mkdir(parents=True)
    for name in ("photos/a.jpg", "photos/a.png", "photos/day 2/猫.jpg", "cat.jpg", "garden.jpg"):
        Image.fromarray(make_photo()).save(name)
    Image.fromarray(make_masks()["ring"]).save("cat.png")


@pytest.fixture
def finished_run(images, tiny_flags):
    flags = ["--example", "cat.jpg", "cat.png", "--min-score", "0", *tiny_flags]
    assert main(["segment", "photos", "-o", "out", *flags]) == 0


def list_exported_images():
    coco = json.loads(Path("out/exports/coco/annotations.json").read_text())
    return [image["file_name"] for image in coco["images"]]


def test_every_format_is_written_without_torch_and_equals_the_run(finished_run):
    script = "import sys; from masklike.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, "export", "out", "--format", *FORMATS])
    assert process.returncode == 0
    assert {path.name for path in Path("out/exports").iterdir()} == set(FORMATS)
    assert read_files(Path("out/exports/masks")) == read_files(Path("out/masks"))
    assert list_exported_images() == ["a.jpg.jpg", "a.png.png", "day 2/猫.jpg"]


def test_image_replaced_since_the_run_is_omitted(finished_run, capsys):
    Image.fromarray(np.flip(make_photo())).save("photos/a.png")
    os.utime("photos/a.jpg", (0, 0))
    main(["export", "out", "-f", "coco"])
    assert list_exported_images() == ["a.jpg.jpg", "day 2/猫.jpg"]
    assert "Left out 1 image " in capsys.readouterr().err


def test_missing_images_are_reported_and_labels_alone_still_export(finished_run, capsys):
    Path("photos/a.jpg").unlink()
    assert main(["export", "out", "-f", "coco"]) == 1
    assert "1 image could not be read" in capsys.readouterr().err
    shutil.rmtree("photos")
    assert main(["export", "out", "-f", "coco"]) == 2
    assert main(["export", "out", "-f", "coco", "--no-images"]) == 0
    assert list_exported_images() == ["a.jpg", "a.png", "day 2/猫.jpg"]


def test_non_output_directory_gives_one_line_error(tmp_path, capsys):
    assert main(["export", str(tmp_path), "-f", "coco"]) == 2
    assert capsys.readouterr().err.count("\n") == 1 and not list(tmp_path.iterdir())


def test_the_docs_commands_run_and_every_format_is_described(finished_run):
    assert {
        main(arguments) for code in get_code_blocks(PAGE, "sh") for arguments in parse_commands(code)
    } == {0}
    assert re.findall(r"^\| `([a-z-]+)` \|", read_page(PAGE), re.MULTILINE) == list(FORMATS)


def test_the_docs_python_runs(images, tiny_segmenter):
    pytest.importorskip("supervision")
    names = {"segmenter": tiny_segmenter, "concept": tiny_segmenter.learn([Example("cat.jpg", "cat.png")])}
    for block in get_code_blocks(PAGE, "python"):
        exec(block, names)
    assert Path("dataset/annotations.json").is_file()
    assert len(names["detections"]) == len(names["result"].instances)


@pytest.mark.parametrize("source", [["--annotations", "coco.json"], ["--concept", "saved.masklike"]])
def test_imported_class_ids_reach_every_coco_export(images, tiny_flags, source):
    expected = [(41, "cup"), (7, "train"), (9, "unused")]
    width, height = Image.fromarray(make_photo()).size
    document = {
        "images": [{"id": 1, "file_name": "cat.jpg", "width": width, "height": height}],
        "categories": [{"id": class_id, "name": name} for class_id, name in expected],
        "annotations": [
            {"image_id": 1, "category_id": class_id, "segmentation": [[x, 2, x + 12, 2, x + 12, 20, x, 20]]}
            for class_id, x in ((41, 2), (7, 20))
        ],
    }
    Path("coco.json").write_text(json.dumps(document))
    assert main(["learn", "--annotations", "coco.json", "-o", "saved.masklike", *tiny_flags]) == 0
    flags = [*source, "--min-score", "0", "--export", "coco", *tiny_flags]
    assert main(["segment", "garden.jpg", "-o", "out", *flags]) == 0
    assert main(["export", "out", "-f", "coco", "-o", "again"]) == 0
    for directory in ("out/exports", "again"):
        categories = json.loads(Path(directory, "coco/annotations.json").read_text())["categories"]
        assert [(category["id"], category["name"]) for category in categories] == expected
