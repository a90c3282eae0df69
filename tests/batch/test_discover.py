import os

import numpy as np
import pytest
import tifffile

from masklike.batch.discover import find_images
from masklike.batch.folder import RunFolder
from masklike.core.errors import InputError
from masklike.io.images import Frame, ReadOptions


@pytest.fixture
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create_files(*paths):
        for name in paths:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(b"x")

    return create_files


def list_names(*inputs, **options):
    return [item.name for item in find_images(inputs, **options)]


def test_directory_lists_visible_images_in_order(create_files):
    create_files("in/b.JPG", "in/a.png", "in/猫/é.webp", "in/notes.txt", "in/README")
    create_files("in/.hidden.png", "in/._a.png", "in/.git/x.png", "in/__MACOSX/a.png", "in/@eaDir/a.jpg")
    os.mkfifo("in/pipe.png")
    assert list_names("in") == ["a.png", "b.JPG", "猫/é.webp"]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["a/1.jpg", "b/2.jpg"], ["1.jpg", "2.jpg"]),
        (["a", "b/2.jpg"], ["1.jpg", "2.jpg", "deep/3.png"]),
        (["a", "b"], ["a/1.jpg", "a/deep/3.png", "b/1.jpg", "b/2.jpg"]),
        (["a/1.jpg", "b/1.jpg"], ["a/1.jpg", "b/1.jpg"]),
        (["a/deep", "a/", "a/deep/3.png", "./b/../a"], ["1.jpg", "deep/3.png"]),
        (["b/*"], ["1.jpg", "2.jpg"]),
        (["*/1.jpg"], ["a/1.jpg", "b/1.jpg"]),
        (["a/**/*.png"], ["deep/3.png"]),
        (["a/**"], ["1.jpg", "deep/3.png"]),
        (["a/d*"], ["deep/3.png"]),
        (["set [1]"], ["4.jpg"]),
        (["set [1]/*.jpg"], ["4.jpg"]),
    ],
)
def test_files_directories_and_globs_are_expanded(create_files, inputs, expected):
    create_files("a/1.jpg", "a/deep/3.png", "b/1.jpg", "b/2.jpg", "b/2.json", "set [1]/4.jpg")
    assert list_names(*inputs) == expected


@pytest.mark.parametrize("pattern", ["in", "in/**/*.png"])
def test_symlinks_are_followed_without_cycles(create_files, tmp_path, pattern):
    create_files("in/z/a.png", "elsewhere/b.png", "private/c.png")
    links = {
        "in/z/up": "in",
        "in/z/again": "in",
        "in/alias": "in/z",
        "in/more": "elsewhere",
        "in/parent": ".",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list_names(pattern) == ["more/b.png", "z/a.png"]


def test_broken_symlink_is_listed(create_files, tmp_path):
    create_files("in/a.png")
    (tmp_path / "in/dangling.png").symlink_to("nowhere")
    (tmp_path / "in/self.png").symlink_to("self.png")
    assert list_names("in") == ["a.png", "dangling.png", "self.png"]


@pytest.mark.parametrize("inputs", [["in"], ["in/**/*.*g"], ["in/*"], ["in/a.png", "in/old/masks/a.png"]])
@pytest.mark.parametrize("output", ["in/old", "in/new", "in"])
def test_no_run_reads_the_output_of_any_run(create_files, tmp_path, inputs, output):
    for directory in {"in/old", output}:
        RunFolder(directory, create=True).close()
        create_files(
            *(f"{directory}/{name}" for name in ("masks/a.png", "exports/yolo/a.jpg", "contact-sheet.jpg"))
        )
    create_files("in/a.png")
    assert list_names(*inputs, exclude=output) == ["a.png"]


def test_output_is_detected_by_marker_file_not_by_name(create_files):
    create_files("in/masks/a.png", "in/dataset/.masklike-export", "in/dataset/images/a.png")
    assert list_names("in") == ["masks/a.png"]


def test_stack_lists_all_pages_unless_one_is_selected(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.zeros((2, 8, 8), np.uint8), photometric="minisblack")
    (tmp_path / "broken.tif").write_bytes(b"II*\0")
    items = find_images([tmp_path])
    assert [item.stem for item in items] == ["broken", "s.tif/000000", "s.tif/000001"]
    assert items[2].source == Frame(tmp_path / "s.tif", 1)
    assert list_names(tmp_path, reading=ReadOptions(page=1)) == ["broken.tif", "s.tif"]


@pytest.mark.parametrize(
    ("pattern", "message"), [("typo", "No file"), ("in/*.gif", "No file"), ("in", "no images")]
)
def test_input_without_images_is_rejected(create_files, pattern, message):
    create_files("in/notes.txt")
    with pytest.raises(InputError, match=message):
        find_images([pattern])
