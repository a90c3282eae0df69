import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from batch_support import read_file_tree, read_output_files, read_result_rows, write_scene, write_video
from PIL import Image

from masklike import Example, Segmenter
from masklike.batch.folder import RunFolder
from masklike.core.errors import InputError, ModelError, OutputError
from masklike.io.images import Frame, ReadOptions


def test_files_equal_the_results_in_memory(
    run_batch, tiny_segmenter, concept, image_directory, output_directory
):
    summary = run_batch(overlays=True)
    rows = read_result_rows(output_directory)
    assert [row["mask"] for row in rows] == ["masks/a.png", "masks/b.png", "masks/sub/c.png"]
    assert (summary.found, summary.absent, summary.failed) == (3, 0, 0)
    with RunFolder(output_directory) as run_folder:
        for row, record in zip(rows, run_folder.records(), strict=True):
            result = tiny_segmenter.segment(image_directory / row["image"], concept, min_score=0)
            assert np.array_equal(np.array(Image.open(output_directory / row["mask"])) > 0, result.mask)
            assert (row["class"], row["status"], row["error"]) == ("object", "found", "")
            assert float(row["score"]) == pytest.approx(result.score, abs=1e-4)
            assert (int(row["count"]), int(row["area"])) == (len(result.instances), result.mask.sum())
            for stored, expected in zip(record.result.instances, result.instances, strict=True):
                assert (stored.box, stored.score) == (expected.box, expected.score)
                assert np.array_equal(stored.crop, expected.crop)
    assert Image.open(output_directory / "overlays/sub/c.jpg").size == (56, 48)
    assert Image.open(output_directory / "contact-sheet.jpg").width > 256


def test_absent_is_an_empty_mask_and_a_row(run_batch, output_directory):
    assert run_batch(min_score=1).absent == 3
    assert {(row["status"], row["count"], row["area"]) for row in read_result_rows(output_directory)} == {
        ("absent", "0", "0")
    }
    assert not np.array(Image.open(output_directory / "masks/a.png")).any()


def test_a_large_jpeg_gets_a_mask_of_its_full_size(run_batch, tmp_path, output_directory):
    write_scene(tmp_path / "large.jpg", 0, side=2100)
    run_batch(tmp_path / "large.jpg", tile=False)
    assert Image.open(output_directory / "masks/large.png").size == (2108, 2100)


def test_each_frame_and_class_has_a_row(run_batch, tiny_segmenter, example_paths, tmp_path, output_directory):
    pixels, mask = (np.array(Image.open(path)) for path in example_paths)
    tifffile.imwrite(tmp_path / "s.tif", np.stack([pixels, pixels[::-1]]), photometric="rgb")
    two_class_concept = tiny_segmenter.learn([Example(pixels, mask, "=red"), Example(pixels, ~mask, "rest")])
    run_batch(tmp_path / "s.tif", concept=two_class_concept)
    row_keys = [(row["image"], row["class"]) for row in read_result_rows(output_directory)]
    assert row_keys == [(f"s.tif/00000{index}", name) for index in "01" for name in ("'=red", "rest")]
    assert (output_directory / "masks/s.tif/000001.png").exists()


def test_special_file_names_are_escaped_and_preserved(run_batch, tmp_path, output_directory):
    names = ["=1+1.png", 'a,"b"\n.png', "猫.png", "猫.bmp", os.fsdecode(b"caf\xe9.png"), "x" * 251 + ".png"]
    for name in names:
        write_scene(tmp_path / "odd" / name, 0)
    assert (
        run_batch(tmp_path / "odd", overlays=True).found
        == len(names)
        == len(list((output_directory / "masks").iterdir()))
    )
    assert {"'=1+1.png", 'a,"b"\n.png', "猫.png"} < {
        row["image"] for row in read_result_rows(output_directory)
    }


def test_unreadable_files_get_error_rows_and_are_retried(run_batch, image_directory, output_directory):
    (image_directory / "empty.jpg").touch()
    (image_directory / "text.tif").write_text("not an image")
    (image_directory / "link.png").symlink_to("gone.png")
    summary = run_batch()
    assert (summary.found, summary.failed) == (3, 3)
    errors = [row for row in read_result_rows(output_directory) if row["status"] == "error"]
    assert [row["image"] for row in errors] == ["empty.jpg", "link.png", "text.tif"]
    assert all(row["image"] in row["error"] and not row["score"] for row in errors)
    assert not (output_directory / "masks/empty.png").exists()

    write_scene(image_directory / "empty.jpg", 5)
    (image_directory / "text.tif").unlink()
    (image_directory / "link.png").unlink()
    summary = run_batch()
    assert (summary.found, summary.failed) == (4, 0)


def test_named_pipe_fails_without_blocking(run_batch, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    assert "not a file" in run_batch(tmp_path / "pipe.png").errors[0]


def test_a_video_gives_a_mask_for_each_frame_in_order(
    run_batch, tiny_segmenter, concept, tmp_path, output_directory
):
    frames = np.zeros((12, 48, 64, 3), np.uint8)
    for index, pixels in enumerate(frames):
        pixels[10:30, 3 * index : 3 * index + 20] = 230, 40, 40
    write_video(tmp_path / "clip.mp4", frames)
    assert run_batch(tmp_path / "clip.mp4").failed == 0
    for index in range(12):
        result = tiny_segmenter.segment(Frame(tmp_path / "clip.mp4", index), concept, min_score=0)
        assert np.array_equal(
            np.array(Image.open(output_directory / f"masks/clip.mp4/{index:06d}.png")) > 0, result.mask
        )


@pytest.mark.parametrize("fault", ["corrupt", "offline"])
def test_read_error_keeps_the_last_result_and_its_files(
    run_batch, disable_networks, image_directory, output_directory, tmp_path, fault
):
    (tmp_path / "drive").mkdir()
    target = (image_directory / "a.png").rename(tmp_path / "drive/a.png")
    (image_directory / "a.png").symlink_to(target)
    run_batch(overlays=True)
    disable_networks()
    original_files, original_row = read_file_tree(output_directory), read_result_rows(output_directory)[0]
    backup = target.rename(tmp_path / "backup")
    if fault == "corrupt":
        target.write_bytes(b"broken")
    assert run_batch(overlays=True).failed == 1
    row, files = read_result_rows(output_directory)[0], read_file_tree(output_directory)
    assert row == {**original_row, "status": "error", "error": row["error"]}
    assert (
        row["error"].startswith("Cannot read a.png: ") and str(tmp_path).encode() not in files["results.csv"]
    )
    assert all(files[name] == original_files[name] for name in ("masks/a.png", "overlays/a.jpg"))
    backup.replace(target)
    run_batch(overlays=True)
    assert read_file_tree(output_directory) == original_files


def test_incompatible_concept_is_rejected_before_processing(run_batch, tiny_settings, output_directory):
    with pytest.raises(InputError, match="learned with the preset"):
        run_batch(segmenter=Segmenter.from_settings(replace(tiny_settings, preset="best")))
    assert not (output_directory / "results.csv").exists()


def test_model_error_aborts_the_run(run_batch, tiny_settings, concept, tmp_path, output_directory):
    encoder_directory = shutil.copytree(tiny_settings.encoder, tmp_path / "broken")
    (encoder_directory / "model.safetensors").write_bytes(b"truncated")
    segmenter = Segmenter.from_settings(replace(tiny_settings, encoder=str(encoder_directory)))
    matching_concept = replace(
        concept, made_by={**concept.made_by, "encoder": segmenter.describe()["encoder"]}
    )
    with pytest.raises(ModelError):
        run_batch(segmenter=segmenter, concept=matching_concept)
    assert not (output_directory / "results.csv").exists()
    assert run_batch().found == 3  # The failed run stored no results.


def test_stored_results_are_reused_without_inference(
    run_batch, disable_networks, image_directory, output_directory, tmp_path
):
    run_batch(output=tmp_path / "fresh", overlays=True)
    run_batch()
    disable_networks()
    (output_directory / "masks/a.png").unlink()
    (output_directory / "masks/b.png").write_bytes(b"")
    (output_directory / "results.csv").unlink()
    run_batch(overlays=True)
    assert read_file_tree(output_directory) == read_file_tree(tmp_path / "fresh")

    moved_directory = shutil.move(shutil.copytree(image_directory, tmp_path / "copy"), tmp_path / "moved")
    shutil.rmtree(image_directory)
    assert run_batch(moved_directory).found == 3
    assert (output_directory / "overlays/a.jpg").exists()
    write_scene(moved_directory / "new.png", 7, side=53)  # A unique size, to avoid the feature cache.
    assert run_batch(moved_directory).failed == 1  # Confirms that the networks are disabled.


def test_changed_and_new_images_match_a_fresh_run(run_batch, image_directory, output_directory, tmp_path):
    run_batch(overlays=True)
    original_contents, stat = (
        (output_directory / "masks/b.png").read_bytes(),
        (image_directory / "b.bmp").stat(),
    )
    write_scene(image_directory / "b.bmp", 10)
    os.utime(image_directory / "b.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))  # Same size and mtime.
    write_scene(image_directory / "a.jpg", 11)  # Its stem collides with that of a.png.
    run_batch(overlays=True)
    run_batch(output=tmp_path / "fresh", overlays=True)
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")
    assert (output_directory / "masks/b.png").read_bytes() != original_contents
    assert (output_directory / "masks/a.png.png").exists()


def test_changed_image_has_no_record_until_it_is_reprocessed(run_batch, image_directory, output_directory):
    run_batch()
    write_scene(image_directory / "a.png", 10)
    (image_directory / "b.bmp").touch()
    with RunFolder(output_directory) as run_folder:
        assert [record.name for record in run_folder.records()] == ["b.bmp", "sub/c.jpg"]


def test_runs_accumulate_and_a_parent_input_renames_outputs(
    run_batch, image_directory, output_directory, tmp_path
):
    write_scene(image_directory / "c.jpg", 4)
    run_batch(image_directory / "sub")
    assert run_batch(image_directory / "a.png").found == 2
    run_batch()
    assert run_batch(image_directory / "sub").found == 4
    run_batch(output=tmp_path / "fresh")
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")


def test_missing_image_keeps_its_row_until_its_mask_is_deleted(run_batch, image_directory, output_directory):
    run_batch()
    original_row = read_result_rows(output_directory)[0]
    (image_directory / "a.png").unlink()
    summary, row = run_batch(), read_result_rows(output_directory)[0]
    assert (summary.found, summary.missing, summary.failed) == (2, 1, 0)
    assert row == {**original_row, "status": "missing", "error": row["error"]} and "missing" in row["error"]
    (output_directory / "masks/a.png").unlink()
    run_batch()
    assert [row["image"] for row in read_result_rows(output_directory)] == ["b.bmp", "sub/c.jpg"]


def test_different_image_with_the_name_of_a_missing_one_gets_a_prefix(run_batch, tmp_path, output_directory):
    write_scene(tmp_path / "a/1.jpg", 1)
    write_scene(tmp_path / "b/1.jpg", 2)
    run_batch(tmp_path / "a")
    first_mask = (output_directory / "masks/1.png").read_bytes()
    (tmp_path / "a").rename(tmp_path / "elsewhere")
    for _ in range(2):
        run_batch(tmp_path / "b")
        rows = [(row["image"], row["status"], row["mask"]) for row in read_result_rows(output_directory)]
        assert rows == [("1.jpg", "missing", "masks/1.png"), ("b/1.jpg", "found", "masks/b/1.png")]
        assert (output_directory / "masks/1.png").read_bytes() == first_mask


def test_different_image_with_the_same_name_is_rejected(run_batch, tmp_path, output_directory):
    run_batch()
    original_contents = read_file_tree(output_directory)
    write_scene(tmp_path / "other/a.png", 20)
    with pytest.raises(InputError, match=r"already holds a\.png"):
        run_batch(tmp_path / "other")
    assert read_file_tree(output_directory) == original_contents
    assert run_batch([tmp_path / "in", tmp_path / "other"]).found == 4


@pytest.mark.parametrize("relative_path", ["out", "."])
def test_output_directory_may_be_inside_the_input(run_batch, image_directory, relative_path):
    assert [run_batch(output=image_directory / relative_path, overlays=True).found for _ in range(2)] == [
        3,
        3,
    ]


def test_different_run_config_is_rejected(
    run_batch, tiny_segmenter, tiny_settings, example_paths, output_directory
):
    run_batch()
    original_contents = read_file_tree(output_directory)
    best_segmenter = Segmenter.from_settings(replace(tiny_settings, preset="best"))
    changes = {
        "other examples": {
            "concept": tiny_segmenter.learn([Example(example_paths[0], np.eye(48, 56, dtype=bool))])
        },
        "overlap": {"overlap": True},
        "tile": {"tile": False},
        "channel": {"segmenter": Segmenter.from_settings(tiny_settings, reading=ReadOptions(channel=1))},
        "preset": {"segmenter": best_segmenter, "concept": best_segmenter.learn([Example(*example_paths)])},
    }
    for message, change in changes.items():
        with pytest.raises(OutputError, match=f"made with .*{message}.*--update.*another output directory"):
            run_batch(**change)
        assert read_file_tree(output_directory) == original_contents


def test_device_runtime_and_limits_may_change(run_batch, tiny_settings):
    run_batch()
    settings = replace(tiny_settings, device="cpu", runtime="auto")
    assert (
        run_batch(segmenter=Segmenter.from_settings(settings, reading=ReadOptions(max_pixels=10**9))).found
        == 3
    )


@pytest.mark.parametrize(
    "invalid_options",
    [
        {"inputs": "no-such-directory"},
        {"output": __file__},
        {"exports": ["docx"]},
        {"min_score": 2},
        {"ray_workers": 0},
    ],
)
def test_arguments_are_validated_before_learning(run_batch, invalid_options):
    with pytest.raises((InputError, OutputError)) as raised:
        run_batch(concept=[Example("never-read.png", "never-read.png")], **invalid_options)
    assert "never-read" not in str(raised.value)


def test_the_contact_sheet_does_not_grow_with_the_run(run_batch, image_directory, output_directory):
    sizes = []
    for count in (24, 40):
        for index in range(count):
            write_scene(image_directory / f"many/{index}.png", index, side=16)
        run_batch(image_directory / "many")
        sizes.append(Image.open(output_directory / "contact-sheet.jpg").size)
    assert sizes[0] == sizes[1]


def test_a_finished_run_is_read_without_torch_or_images(
    run_batch, image_directory, output_directory, concept
):
    run_batch()
    shutil.rmtree(image_directory)
    code = (
        "import sys; from masklike.batch.folder import RunFolder\n"
        "print(len(list(RunFolder(sys.argv[1]).records())), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, output_directory], text=True).split() == [
        "3",
        "False",
    ]
    with RunFolder(output_directory) as run_folder:
        assert type(concept).load(run_folder.concept_path).fingerprint == concept.fingerprint
