"""Reviewed results and manually edited output files are never lost."""

import shutil

import numpy as np
import pytest
from batch_support import (
    create_box_mask,
    create_result,
    read_file_tree,
    read_output_files,
    read_result_rows,
    save_mask,
    write_scene,
)
from PIL import Image

from masklike import Example, Segmenter
from masklike.batch.discover import find_images
from masklike.batch.folder import RunFolder
from masklike.batch.job import Job
from masklike.core.errors import MasklikeWarning, OutputError
from masklike.core.result import Instance, Result
from masklike.core.segment_options import SegmentOptions
from masklike.io.read_options import ReadOptions
from masklike.storage import artifacts


def process_images(run_folder, job, items):
    for item in items:
        run_folder.update_result(item, job.process)


@pytest.mark.parametrize("name", ["masks/user.png", "overlays/a.jpg", "results.csv", "contact-sheet.jpg"])
def test_directory_with_user_files_is_rejected(run_batch, output_directory, name):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_bytes(b"user data")
    with pytest.raises(OutputError, match="not from a masklike run"):
        run_batch()
    assert read_file_tree(output_directory) == {name: b"user data"}


@pytest.mark.parametrize(
    "mask",
    [
        create_box_mask(1, 2, 5, 7),
        ~create_box_mask(9, 9, 12, 12),
        create_box_mask(0, 0, 0, 0),
        create_box_mask(0, 0, 48, 56),
    ],
)
def test_edited_mask_is_kept_and_becomes_the_result(run_batch, image_directory, output_directory, mask):
    run_batch()
    mask_bytes = save_mask(output_directory / "masks/a.png", mask)
    assert run_batch(overlays=True).manual_count == 1
    row = read_result_rows(output_directory)[0]
    assert (row["origin"], int(row["area"]), row["status"] == "found") == ("edited", mask.sum(), mask.any())
    with RunFolder(output_directory) as run_folder:
        assert np.array_equal(next(run_folder.records()).result.mask, mask)

    write_scene(image_directory / "a.png", 30)
    assert "changed after its mask was edited" in run_batch().errors[0]
    assert (output_directory / "masks/a.png").read_bytes() == mask_bytes
    (output_directory / "masks/a.png").unlink()
    assert (run_batch().failed, read_result_rows(output_directory)[0]["origin"]) == (0, "model")


@pytest.mark.parametrize("name", ["renamed.png", "sub/a.png", "b.bmp"])
@pytest.mark.parametrize("moves_mask", [False, True])
def test_edit_follows_a_moved_image(
    run_batch, disable_networks, image_directory, output_directory, name, moves_mask
):
    run_batch(overlays=True)
    disable_networks()
    mask_bytes = save_mask(output_directory / "masks/a.png", create_box_mask(1, 2, 5, 7))
    (image_directory / "a.png").replace(image_directory / name)
    stem = name.partition(".")[0]
    if moves_mask and name != "b.bmp":
        run_batch(image_directory / "b.bmp")  # Imports the edit, and marks a.png as missing.
        (output_directory / "masks/a.png").replace(output_directory / f"masks/{stem}.png")
    assert run_batch().failed == 0
    rows, files = read_result_rows(output_directory), read_output_files(output_directory)
    assert [(row["image"], row["area"]) for row in rows if row["origin"] == "edited"] == [(name, "20")]
    assert files[f"masks/{stem}.png"] == mask_bytes and f"overlays/{stem}.jpg" in files
    assert len(files) == 2 + 2 * len(rows) and "a.png" not in [row["image"] for row in rows]


def test_duplicate_images_have_their_own_masks_and_edits(run_batch, image_directory, output_directory):
    for name in ("a2.png", "a3.png"):
        shutil.copy(image_directory / "a.png", image_directory / name)
    assert run_batch().found == 5
    save_mask(output_directory / "masks/a.png", create_box_mask(0, 0, 2, 2))
    save_mask(output_directory / "masks/a3.png", create_box_mask(0, 0, 3, 3))
    (image_directory / "a3.png").rename(image_directory / "a4.png")
    run_batch()
    rows = read_result_rows(output_directory)
    assert [(row["image"], row["area"]) for row in rows if row["origin"] == "edited"] == [
        ("a.png", "4"),
        ("a4.png", "9"),
    ]
    assert len(rows) == 5


def test_annotation_of_an_overwritten_image_is_kept(run_batch, image_directory, output_directory):
    run_batch()
    mask_bytes = save_mask(output_directory / "masks/a.png", create_box_mask(1, 2, 5, 7))
    (image_directory / "b.bmp").replace(image_directory / "a.png")
    run_batch()
    rows = [(row["image"], row["status"], row["origin"]) for row in read_result_rows(output_directory)]
    assert rows[:2] == [("a.png", "found", "model"), ("a~2.png", "missing", "edited")]
    assert (output_directory / "masks/a~2.png").read_bytes() == mask_bytes


def test_deleting_an_edited_mask_restores_the_review_and_instance_ids_are_stable(run_batch, output_directory):
    run_batch()
    with RunFolder(output_directory) as run_folder:
        item, masks = run_folder.items[0], [create_box_mask(1, 1, 9, 9), create_box_mask(20, 20, 30, 30)]
        run_folder.save_review(item, create_result(*masks))
        review = run_folder.get_entry(item)
        save_mask(output_directory / "masks/a.png", masks[1] | create_box_mask(25, 25, 33, 33))
        assert [instance.id for instance in run_folder.get_entry(item).instances] == [review.instances[1].id]
        (output_directory / "masks/a.png").unlink()
        assert run_folder.get_entry(item) == review


def test_edit_survives_the_removal_of_the_whole_mask_directory(run_batch, output_directory):
    run_batch()
    save_mask(output_directory / "masks/b.png", create_box_mask(1, 2, 5, 7))
    run_batch()
    original_files = read_output_files(output_directory)
    shutil.rmtree(output_directory / "masks")
    assert run_batch().manual_count == 1
    assert read_output_files(output_directory) == original_files


def test_user_mask_for_a_new_image_is_kept(run_batch, image_directory, output_directory):
    run_batch()
    write_scene(image_directory / "new.png", 5)
    mask_bytes = save_mask(output_directory / "masks/new.png", create_box_mask(1, 1, 9, 9))
    assert run_batch().manual_count == 1
    assert (output_directory / "masks/new.png").read_bytes() == mask_bytes


@pytest.mark.parametrize("pixels", [np.eye(5, dtype=bool), create_box_mask(1, 1, 9, 9) * np.uint8(128)])
def test_invalid_edited_mask_is_kept_and_reported(run_batch, image_directory, output_directory, pixels):
    run_batch()
    mask_bytes = save_mask(output_directory / "masks/a.png", pixels)
    assert "masks/a.png" in run_batch().errors[0]
    assert (output_directory / "masks/a.png").read_bytes() == mask_bytes
    (image_directory / "a.png").rename(image_directory / "z.png")
    assert run_batch(min_score=1).failed == 1
    assert (output_directory / "masks/z.png").read_bytes() == mask_bytes
    save_mask(output_directory / "masks/z.png", create_box_mask(1, 1, 9, 9))
    assert run_batch().manual_count == 1


@pytest.mark.parametrize("name", ["results.csv", "contact-sheet.jpg", "overlays/a.jpg"])
def test_other_edited_files_are_renamed(run_batch, image_directory, output_directory, name):
    run_batch(overlays=True)
    for index in (1, 2):
        (output_directory / name).write_text(f"notes {index}")
        write_scene(image_directory / "a.png", 30 + index)
        with pytest.warns(MasklikeWarning, match="edited manually"):
            run_batch(overlays=True)
    assert [(output_directory / name.replace(".", f".edited-{n}.")).read_text() for n in (1, 2)] == [
        "notes 1",
        "notes 2",
    ]
    assert not (output_directory / name).read_bytes().startswith(b"notes")


def test_no_run_replaces_a_reviewed_result(run_batch, image_directory, output_directory):
    run_batch()
    with RunFolder(output_directory) as run_folder:
        run_folder.save_review(run_folder.items[0], create_result(create_box_mask(1, 1, 5, 5)))
    mask_bytes = (output_directory / "masks/a.png").read_bytes()
    (output_directory / "masks/a.png").unlink()
    assert run_batch(overlays=True).manual_count == 1
    assert (
        read_result_rows(output_directory)[0]["origin"],
        read_result_rows(output_directory)[0]["area"],
    ) == ("reviewed", "16")

    write_scene(image_directory / "a.png", 30)
    assert "changed after its mask was reviewed" in run_batch().errors[0]
    assert (output_directory / "masks/a.png").read_bytes() == mask_bytes
    with RunFolder(output_directory) as run_folder:
        run_folder.delete_result(run_folder.items[0])
    assert (run_batch().failed, read_result_rows(output_directory)[0]["origin"]) == (0, "model")


def test_review_supersedes_a_task_in_flight(tiny_segmenter, concept, image_directory, output_directory):
    job = Job(tiny_segmenter, concept, SegmentOptions(min_score=0))
    with RunFolder(output_directory, create=True) as run_folder:
        item = run_folder.add_images(find_images([image_directory]))[0]
        run_folder.start_job(job)

        def process_during_review(task):
            run_folder.save_review(item, create_result())
            return job.process(task)

        run_folder.update_result(item, process_during_review)
        run_folder.flush()
        assert (run_folder.get_entry(item).origin, run_folder.get_entry(item).instances) == ("reviewed", ())
        assert not np.array(Image.open(output_directory / "masks/a.png")).any()


def test_new_concept_replaces_only_predictions(
    tiny_segmenter, concept, example_paths, image_directory, output_directory
):
    first_job = Job(tiny_segmenter, concept, SegmentOptions(min_score=0))
    second_job = Job(
        tiny_segmenter, tiny_segmenter.learn([Example(*example_paths, "square")]), SegmentOptions(min_score=0)
    )
    with RunFolder(output_directory, create=True) as run_folder:
        items = run_folder.add_images(find_images([image_directory]))
        run_folder.save_review(
            items[0], create_result(create_box_mask(1, 1, 5, 5), name="manual")
        )  # Before any job starts.
        run_folder.start_job(first_job)
        process_images(run_folder, first_job, items)
        run_folder.start_job(second_job)
        assert run_folder.classes == ("square", "manual")
        process_images(run_folder, first_job, items[1:])  # The outcomes of a superseded job are discarded.
        assert [run_folder.get_entry(item) is None for item in items] == [False, True, True]
        assert run_folder.get_entry(items[1], stale=True).instances[0].class_name == "object"

        process_images(run_folder, second_job, [item for item in items if not run_folder.is_complete(item)])
        run_folder.flush()
        class_names = [
            {instance.class_name for instance in record.result.instances} for record in run_folder.records()
        ]
        assert class_names == [{"manual"}, {"square"}, {"square"}]
        assert np.array_equal(Image.open(output_directory / "masks/a.png"), 2 * create_box_mask(1, 1, 5, 5))


def test_edit_after_reordering_classes_uses_the_new_numbers(
    run_batch, tiny_segmenter, example_paths, output_directory
):
    image_path, mask_path = example_paths
    examples = [
        Example(image_path, mask_path, "cup"),
        Example(image_path, create_box_mask(40, 0, 48, 8), "pen"),
    ]
    concepts = [tiny_segmenter.learn(examples), tiny_segmenter.learn(examples[::-1])]
    assert [concept.classes for concept in concepts] == [("cup", "pen"), ("pen", "cup")]
    run_batch(concept=concepts[0])
    edited_path = output_directory / "masks/a.png"
    class_map = create_box_mask(0, 0, 10, 10) * 1 + create_box_mask(20, 0, 40, 10) * 2
    Image.fromarray(class_map.astype(np.uint8)).save(edited_path)
    run_batch(concept=concepts[1], update=True)
    with Image.open(edited_path) as image:
        class_map = np.array(image)
    class_map[:5, 20:30] = 1
    Image.fromarray(class_map).save(edited_path)
    run_batch(concept=concepts[1])
    rows = [row for row in read_result_rows(output_directory) if row["image"] == "a.png"]
    assert {row["class"]: row["area"] for row in rows} == {"cup": "100", "pen": "250"}


@pytest.mark.parametrize("is_file_replaced", [False, True])
def test_edit_after_an_interrupted_reordering_keeps_its_classes(
    image_directory, output_directory, monkeypatch, is_file_replaced
):
    cup, pen, stroke = (
        create_box_mask(0, 0, 10, 10),
        create_box_mask(20, 0, 40, 10),
        create_box_mask(0, 20, 4, 24),
    )
    instances = Instance.from_mask(cup, "cup", 1), Instance.from_mask(pen, "pen", 1)
    with RunFolder(output_directory, create=True) as run_folder:
        item, *_ = run_folder.add_images(find_images([image_directory]))
        run_folder.save_review(item, Result(cup.shape, {"cup": 1, "pen": 1}, instances))

    def write_and_crash(path, data, durable):
        if is_file_replaced:
            path.write_bytes(data)
        raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        monkeypatch.context() as patches,
        RunFolder(output_directory) as run_folder,
        run_folder.transaction(),
    ):
        patches.setattr(artifacts, "write_atomic", write_and_crash)
        run_folder.store.classes.set_active(["pen", "cup"])
        run_folder.update_result(item)
    path = output_directory / "masks/a.png"
    class_map = np.array(Image.open(path))
    assert class_map[0, 0] == 1 + is_file_replaced
    class_map[stroke] = class_map[0, 0]
    Image.fromarray(class_map).save(path)
    with RunFolder(output_directory) as run_folder:
        result = next(run_folder.records()).result
    assert (result.mask_of("cup") == cup | stroke).all() and (result.mask_of("pen") == pen).all()


def test_edited_mask_that_was_absent_during_a_read_is_imported_again(run_batch, output_directory, tmp_path):
    run_batch()
    edited_data = save_mask(output_directory / "masks/sub/c.png", create_box_mask(1, 2, 5, 7))
    run_batch()
    (output_directory / "masks/sub").rename(tmp_path / "moved")
    with RunFolder(output_directory) as run_folder:
        list(run_folder.records())
    (tmp_path / "moved").rename(output_directory / "masks/sub")
    assert run_batch().manual_count == 1
    assert (output_directory / "masks/sub/c.png").read_bytes() == edited_data


def test_error_of_an_invalid_edit_names_the_renamed_mask(run_batch, image_directory, output_directory):
    run_batch()
    save_mask(output_directory / "masks/a.png", np.ones((5, 5), bool))
    run_batch()
    (image_directory / "a.png").rename(image_directory / "z.png")
    [message] = run_batch().errors
    assert "masks/z.png" in message


@pytest.mark.parametrize("new_page", [1, None])
def test_update_does_not_attach_an_edit_to_another_page(
    run_batch, tiny_settings, image_directory, output_directory, new_page
):
    def run_on_page(page):
        segmenter = Segmenter.from_settings(tiny_settings, reading=ReadOptions(page=page))
        return run_batch(segmenter=segmenter, update=True)

    first, second = (Image.new("RGB", (56, 48), color) for color in ("red", "blue"))
    first.save(image_directory / "stack.tif", save_all=True, append_images=[second])
    run_on_page(1)
    save_mask(output_directory / "masks/a.png", create_box_mask(1, 2, 5, 7))
    assert run_on_page(0).manual_count == 1  # A single-frame file ignores the page.
    save_mask(output_directory / "masks/stack.png", create_box_mask(1, 2, 5, 7))
    with pytest.raises(OutputError, match=r"page 0 of stack\.tif"):
        run_on_page(new_page)
    assert run_on_page(0).manual_count == 2
