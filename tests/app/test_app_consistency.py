"""The server, the mask files, the table and the exports agree after each kind of change."""

import base64
import json
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
from app_outputs import (
    assert_files_agree,
    assert_outputs_agree,
    read_served_results,
    read_stored_results,
    rename_objects,
    simulate_kill,
)
from app_support import encode_mask, make_box_mask, read_saved_mask
from PIL import Image

from masklike import Concept, Segmenter
from masklike.cli import main
from masklike.core.errors import InputError, OutputError
from masklike.io.exports import voc

LEFT, RIGHT = make_box_mask(2, 2, 30, 30), make_box_mask(34, 18, 62, 46)


def add_two_classes(client):
    client.request_json("PATCH", "settings", threshold=0)
    client.request_json("POST", "classes", name="dog")
    client.save_result(0, encode_mask(LEFT), encode_mask(RIGHT, "dog"), as_example=True)
    client.save_result(1, encode_mask(RIGHT, "dog"), accept=False)
    client.request_json("PATCH", "settings", threshold=0)
    return read_served_results(client)[1]


@pytest.fixture
def segment_command(image_directory, output_directory, tiny_flags, tmp_path):
    Image.fromarray(LEFT).save(tmp_path / "mask.png")
    example = ["--example", image_directory / "0.png", tmp_path / "mask.png", "--min-score", "0"]
    arguments = ["segment", image_directory, "-o", output_directory, "--overlays", *example, *tiny_flags]
    command = list(map(str, arguments))
    assert main(command) == 0
    return command


def test_renaming_reordering_and_recoloring_need_no_learning_or_inference(start_app, output_directory):
    with ExitStack() as stack:
        with start_app() as client:
            expected = add_two_classes(client)
            versions = [image["version"] for image in client.wait_until_idle()["images"]]
            for name in ("learn", "segment"):
                stack.enter_context(patch.object(Segmenter, name, side_effect=AssertionError))
            for old_name, new_name in (("object", "cat"), ("dog", "object"), ("cat", "dog")):
                client.request_json("PATCH", "classes", name=old_name, new_name=new_name)
                expected = rename_objects(expected, old_name, new_name)
            client.request_json("PUT", "classes/order", names=["object", "dog"])
            client.request_json("PATCH", "classes", name="dog", color="#123456")
            assert assert_outputs_agree(client, output_directory) == (["object", "dog"], expected)
            status = client.wait_until_idle()
            assert [entry["color"] for entry in status["classes"]] == ["#ff8c00", "#123456"]
            assert [image["version"] for image in status["images"]] == versions
            concept = Concept.load(client.request_json("POST", "concept", image_directory="")["path"])
            assert (concept.classes, concept.class_definitions[1].color) == (("object", "dog"), "#123456")
        with start_app() as client:
            assert assert_outputs_agree(client, output_directory) == (["object", "dog"], expected)


def test_merge_keeps_every_object_and_a_new_class_of_the_old_name_is_empty(client, output_directory):
    expected = rename_objects(add_two_classes(client), "dog", "object")
    client.request_json("PATCH", "settings", is_stopped=True)
    client.request_json("POST", "classes/merge", name="dog", target="object")
    assert assert_outputs_agree(client, output_directory) == (["object"], expected)
    client.request_json("POST", "classes", name="dog")
    assert assert_outputs_agree(client, output_directory) == (["object", "dog"], expected)
    client.request_json("PATCH", "settings", is_stopped=False)
    results = assert_outputs_agree(client, output_directory)[1]
    assert {name for _, objects in results.values() for name, _ in objects} == {"object"}


def test_removed_class_leaves_no_trace_and_other_classes_keep_their_objects(client, output_directory):
    add_two_classes(client)
    client.request_json("PATCH", "settings", is_stopped=True)
    client.save_result(0, encode_mask(RIGHT, "dog"))
    expected = rename_objects(read_served_results(client)[1], "object", None)
    client.request_json("DELETE", "classes?name=object")
    assert assert_outputs_agree(client, output_directory) == (["dog"], expected)


def test_class_numbers_do_not_depend_on_which_class_is_marked_first(client, output_directory):
    client.request_json("POST", "classes", name="dog")
    for index, name in enumerate(["dog", "object"]):
        client.add_example(index, name)
        assert np.array(Image.open(output_directory / "masks/0.png")).max() == 2


def test_invalid_class_changes_are_refused(client):
    client.request_json("POST", "classes", name="dog")
    for method, path, body in (
        ("PUT", "classes/order", {"names": ["dog", "dog"]}),
        ("POST", "classes/merge", {"name": "dog", "target": "dog"}),
        ("POST", "classes/merge", {"name": "dog", "target": "cat"}),
        ("PATCH", "classes", {"name": "dog", "new_name": "object"}),
    ):
        assert client.request(method, path, json=body).status_code == 400
    assert read_served_results(client)[0] == ["object", "dog"]


def test_stopped_search_keeps_earlier_predictions_everywhere(start_app, output_directory):
    with start_app() as client:
        before = add_two_classes(client)
        client.request_json("PATCH", "settings", is_stopped=True)
        assert client.add_example(2)["remaining_count"] == 3
        results = assert_outputs_agree(client, output_directory)[1]
        assert results["5.png"] == before["5.png"] and before["5.png"][1]
        client.request_json("PATCH", "settings", threshold=1)
        assert not assert_outputs_agree(client, output_directory)[1]["5.png"][1]
        client.request_json("PATCH", "settings", threshold=0)
        client.request_json("PUT", "classes/order", names=["dog", "object"])
    assert read_stored_results(output_directory) == (["dog", "object"], results)
    assert_files_agree(output_directory, ["dog", "object"], results)


def test_removing_the_last_example_removes_the_predictions(client, output_directory):
    add_two_classes(client)
    client.request_json("DELETE", "images/0/example")
    assert assert_outputs_agree(client, output_directory)[1].keys() == {"0.png", "1.png"}


def test_threshold_lowered_just_before_exit_is_applied(start_app, output_directory):
    with start_app() as client:
        client.request_json("PATCH", "settings", threshold=1)
        client.add_example()
        client.save_result(1, encode_mask(LEFT), accept=False)  # Pauses the search.
        client.request_json("PATCH", "settings", threshold=0)
    class_names, results = read_stored_results(output_directory)
    assert len(results) == 6 and all(objects for _, objects in results.values())
    assert_files_agree(output_directory, class_names, results)


def test_kill_during_a_class_change_leaves_no_outdated_table(start_app, output_directory):
    with ExitStack() as stack, start_app() as client:
        expected = add_two_classes(client)
        with client.session.engine.search.pause():
            client.request_json("PUT", "classes/order", names=["dog", "object"])
            stack.enter_context(simulate_kill(client, output_directory))
    assert not (output_directory / "results.csv").exists()
    with start_app() as client:
        assert assert_outputs_agree(client, output_directory) == (["dog", "object"], expected)


@pytest.mark.parametrize("change", ["threshold", "example", "rename"])
def test_run_command_continues_after_a_change_in_the_app(
    start_app, segment_command, output_directory, change
):
    with start_app() as client:
        client.save_result(2, encode_mask(RIGHT))
        if change == "threshold":
            client.request_json("PATCH", "settings", threshold=0.001)
        elif change == "example":
            client.request_json("PATCH", "settings", threshold=0)
            client.add_example(1)
        else:
            client.request_json("PATCH", "classes", name="object", new_name="cat", color="#ff0000")
        expected = assert_outputs_agree(client, output_directory)
    assert len(list(output_directory.glob("overlays/*.jpg"))) == 6
    assert main(segment_command) == 0
    assert read_stored_results(output_directory) == expected
    assert_files_agree(output_directory, *expected)
    if change == "rename":
        outline_color = np.array(Image.open(output_directory / "overlays/2.jpg"))[18, 40:56].mean(axis=0)
        assert outline_color[0] > outline_color[2]  # The default color is cyan.


def test_removing_the_last_example_restores_the_run(start_app, segment_command, output_directory):
    with start_app() as client:
        before = read_served_results(client)[1]
        client.request_json("PATCH", "settings", threshold=0)
        client.request_json("PATCH", "classes", name="object", new_name="cat")
        assert not client.add_example(1, "cat")["uses_saved_concept"]
    with start_app() as client:
        client.request_json("DELETE", "images/1/result?version=0")
        assert assert_outputs_agree(client, output_directory)[1] == rename_objects(before, "object", "cat")
        assert client.wait_until_idle()["uses_saved_concept"]


def test_failed_format_leaves_every_earlier_export_unchanged(client, output_directory):
    def read_exports():
        return {path: path.read_bytes() for path in output_directory.glob("exports/**/*") if path.is_file()}

    client.save_result(0, encode_mask(LEFT))
    client.request_json("POST", "exports", formats=["coco", "voc"])
    before = read_exports()
    assert client.wait_until_idle()["outdated_exports"] == []
    client.save_result(1, encode_mask(RIGHT))
    with patch.object(voc, "write_voc", side_effect=OutputError("The disk is full.")):
        assert client.post("exports", json={"formats": ["coco", "voc"]}).status_code == 503
    assert read_exports() == before and client.wait_until_idle()["outdated_exports"] == ["coco", "voc"]


def test_export_is_outdated_by_an_edit_that_keeps_counts_and_areas(client):
    client.save_result(0, encode_mask(LEFT))
    client.request_json("POST", "exports", formats=["coco"])
    for mask, expected in ((RIGHT, ["coco"]), (LEFT, [])):
        client.save_result(0, encode_mask(mask))
        status = client.wait_until(lambda status, expected=expected: status["outdated_exports"] == expected)
        assert status["images"][0]["area"] == LEFT.sum()


def test_mask_edited_in_another_program_is_learned_and_never_overwritten(client, output_directory):
    status = client.add_example()
    revisions = {image["id"]: image["revision"] for image in status["images"]}
    assert client.request_json("POST", "acceptance", revisions={1: revisions[1]}) == 1
    client.wait_until_idle()
    for index in range(4):
        Image.fromarray(RIGHT).save(output_directory / f"masks/{index}.png")
    assert client.request_json("DELETE", "acceptance") == 0
    assert client.request_json("POST", "acceptance", revisions={2: revisions[2]}) == 0
    assert client.put("images/3/result", json={"version": 0, "instances": []}).status_code == 409
    client.get_result(0)
    assert client.wait_until_idle()["config_hash"] != status["config_hash"]
    assert all(np.array_equal(read_saved_mask(output_directory, index), RIGHT) for index in range(4))


def test_import_skips_the_output_directory_and_exports(start_app, image_directory, output_directory):
    with start_app() as client:
        client.save_result(0, encode_mask(LEFT))
        client.request_json("POST", "exports", formats=["coco", "labelme"])
        client.request_json("DELETE", "images/0/result?version=1")
    output_directory.rename(image_directory / "out")
    output_directory.symlink_to(image_directory / "out")
    shape = {"label": "leaf", "points": [[2, 2], [20, 2], [20, 20]], "shape_type": "polygon"}
    (image_directory / "3.json").write_text(json.dumps({"imagePath": "3.png", "shapes": [shape]}))
    paths = (path for path in image_directory.rglob("*") if path.suffix == ".json")
    files = {
        str(x.relative_to(image_directory.parent)): base64.b64encode(x.read_bytes()).decode() for x in paths
    }
    with start_app() as client:
        client.request_json("PATCH", "settings", is_stopped=True)
        for uploaded_files in ({}, files):
            client.request_json("POST", "annotations", files=uploaded_files)
            class_names, results = read_served_results(client)
            assert (class_names, list(results)) == (["leaf"], ["3.png"])


def test_missing_example_is_named_and_its_predictions_are_kept(start_app, image_directory):
    with start_app() as client:
        client.request_json("PATCH", "settings", threshold=0)
        client.add_example()
        expected = read_served_results(client)[1]
    (image_directory / "0.png").unlink()
    del expected["0.png"]
    with start_app() as client:
        assert read_served_results(client)[1] == expected
        assert "0.png is not used" in client.wait_until_idle()["example_warnings"][0]


def test_failed_fit_does_not_report_learning(client):
    with patch.object(Segmenter, "learn", side_effect=InputError("The example is unreadable.")):
        client.save_result(0, encode_mask(LEFT), as_example=True)
        assert client.wait_until(lambda status: status["error"])["phase"] != "learning"


def test_bulk_acceptance_skips_changed_images_and_can_be_undone(client, output_directory):
    before = add_two_classes(client)
    status = client.wait_until_idle()
    revisions = {image["id"]: image["revision"] - (image["id"] == 5) for image in status["images"]}
    assert client.request_json("POST", "acceptance", revisions=revisions) == 4
    expected = {name: ("reviewed", objects) for name, (_, objects) in before.items()} | {
        "5.png": before["5.png"]
    }
    assert assert_outputs_agree(client, output_directory)[1] == expected
    assert client.wait_until_idle()["config_hash"] == status["config_hash"]
    client.save_result(4)
    assert client.request_json("DELETE", "acceptance") == 3
    assert assert_outputs_agree(client, output_directory)[1] == before | {"4.png": ("reviewed", [])}
    assert client.post("acceptance", json={"revisions": {6: 1}}).status_code == 404
