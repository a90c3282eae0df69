"""The annotation workflow through the HTTP API, with tiny models."""

import base64
import csv
import json
import shlex
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from app_support import SIZE_HW, decode_mask, encode_mask, make_box_mask, read_saved_mask, write_images
from PIL import Image

from masklike import Segmenter
from masklike.annotation import importing
from masklike.cli import main
from masklike.core.errors import InputError
from masklike.io.annotations import read_dataset
from masklike.io.exports import FORMATS
from masklike.io.read_options import ReadOptions
from masklike.io.rle import encode_coco


def get_states(status):
    return [image["state"] for image in status["images"]]


def read_results_csv(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def compute_median_score(status):
    scores = sorted(image["scores"][0] for image in status["images"] if image["scores"])
    return (scores[1] + scores[2]) / 2


def test_search_starts_after_the_first_example(client):
    status = client.wait_until_idle()
    assert get_states(status) == ["pending"] * 6 and len(set(status["suggested_ids"])) == 3
    assert get_states(client.add_example(2)) == ["predicted"] * 2 + ["reviewed"] + ["predicted"] * 3


def test_touching_instances_of_an_example_stay_separate(client):
    masks = make_box_mask(8, 8, 20, 24), make_box_mask(20, 8, 32, 24)
    with patch.object(Segmenter, "learn", autospec=True, side_effect=Segmenter.learn) as learn:
        client.save_result(0, *map(encode_mask, masks), as_example=True)
        client.wait_until_idle()
    (example,) = learn.call_args.args[1]
    assert np.array_equal(example.instance_labels, masks[0] + 2 * masks[1])


def test_stop_suspends_the_search_and_visible_images_have_priority(client, output_directory):
    client.request_json("PATCH", "settings", is_stopped=True)
    status = client.add_example()
    assert status["remaining_count"] == 5 and get_states(status).count("pending") == 5
    client.request_json("PUT", "visible-images", ids=[5, 4, 3, 99])
    client.request_json("PATCH", "settings", is_stopped=False)
    statuses = sorted(client.wait_until_idle()["images"][1:], key=lambda image: image["revision"])
    assert statuses[0]["id"] in (4, 5)


def test_user_annotations_survive_new_examples_thresholds_and_restarts(start_app, output_directory):
    draft_mask = make_box_mask(2, 3, 9, 30)
    with start_app() as client:
        client.request_json("PATCH", "settings", threshold=0)
        first = client.add_example()
        client.save_result(1, *(accepted := client.get_result(1)["instances"]))
        client.save_result(2, encode_mask(draft_mask), accept=False)
        client.save_result(3)
        second = client.add_example(4)
        assert second["images"][5]["config_hash"] == second["config_hash"] != first["config_hash"]
        client.request_json("PATCH", "settings", threshold=1)
    with start_app() as client:
        status = client.wait_until_idle()
        assert get_states(status) == ["reviewed", "reviewed", "draft", "reviewed", "reviewed", "predicted"]
        assert (status["example_ids"], status["threshold"], status["config_hash"]) == (
            [0, 4],
            1,
            second["config_hash"],
        )
    assert accepted and (read_saved_mask(output_directory, 1) == decode_mask(accepted)).all()
    assert (read_saved_mask(output_directory, 2) == draft_mask).all() and not read_saved_mask(
        output_directory, 3
    ).any()
    origins = [row["origin"] for row in read_results_csv(output_directory)]
    assert origins == ["reviewed", "reviewed", "draft", "reviewed", "reviewed", "model"]


def test_new_example_reuses_cached_features(client, tmp_path_factory):
    features = tmp_path_factory.getbasetemp() / "app-cache" / "features"
    client.add_example()
    before = {path.name: path.stat().st_ino for path in features.iterdir()}
    client.add_example(1)
    assert before and all((features / name).stat().st_ino == inode for name, inode in before.items())


@pytest.mark.parametrize("rejection", ["empty image", "deleted prediction"])
def test_negative_example_changes_the_concept(client, rejection):
    client.add_example()
    kept = [] if rejection == "empty image" else [encode_mask(make_box_mask())]
    client.save_result(1, *kept, as_example=bool(kept))
    before = client.wait_until_idle()["config_hash"]
    client.save_result(1, *kept, as_example=True, rejected=[encode_mask(make_box_mask(40, 30, 60, 46))])
    assert client.wait_until_idle()["config_hash"] != before


def test_discarding_annotations_and_examples_reverts_predictions(client):
    config_hash = client.add_example()["config_hash"]
    client.add_example(1)
    client.request_json("DELETE", "images/1/result?version=1")
    status = client.wait_until_idle()
    assert (status["config_hash"], status["example_ids"], get_states(status)[1]) == (
        config_hash,
        [0],
        "predicted",
    )
    client.request_json("DELETE", "images/0/example")
    status = client.wait_until_idle()
    assert (status["config_hash"], get_states(status)[0], client.get_result(2)["instances"]) == (
        "",
        "reviewed",
        [],
    )
    assert client.request_json("POST", "exports", formats=["masks"])[0]["image_count"] == 1


def test_write_with_an_outdated_version_is_rejected(client, output_directory):
    client.save_result(0, encode_mask(make_box_mask()))
    assert client.put("images/0/result", json={"version": 0, "instances": []}).status_code == 409
    assert client.delete("images/0/result?version=0").status_code == 409
    assert (read_saved_mask(output_directory, 0) == make_box_mask()).all()


def test_generated_command_reproduces_the_masks_after_threshold_changes(
    start_app, image_directory, output_directory, tmp_path
):
    other_directory = write_images(tmp_path / "it's $more", [f"{index}.png" for index in range(6)])
    with start_app(read_options=ReadOptions(channel=1)) as client:
        client.request_json("PATCH", "settings", threshold=0)
        threshold = compute_median_score(client.add_example())
        for value in (1, threshold):
            client.request_json("PATCH", "settings", threshold=value, is_stopped=True)
            client.wait_until_idle()
        arguments = shlex.split(
            client.request_json("POST", "concept", image_directory=str(other_directory))["command"]
        )
    assert arguments[0] == "masklike" and main(arguments[1:]) == 0
    command_output = tmp_path / "it's $more-masks"
    assert read_results_csv(command_output)[1:] == read_results_csv(output_directory)[1:]
    assert {row["status"] for row in read_results_csv(command_output)[1:]} == {"found", "absent"}
    assert all(
        (read_saved_mask(command_output, index) == read_saved_mask(output_directory, index)).all()
        for index in range(1, 6)
    )


def test_export_writes_every_format_for_all_or_reviewed_images(client, output_directory):
    client.add_example()
    client.save_result(1, encode_mask(make_box_mask()), accept=False)
    assert client.request_json("GET", "project")["formats"] == FORMATS
    summaries = client.request_json("POST", "exports", formats=list(FORMATS))
    assert [(entry["format"], entry["image_count"]) for entry in summaries] == [(name, 6) for name in FORMATS]
    client.request_json("POST", "exports", formats=["masks"], reviewed_only=True)
    assert [path.name for path in (output_directory / "exports" / "masks").rglob("*.png")] == ["0.png"]


def test_class_rename_updates_results_and_used_class_cannot_be_removed(client, output_directory):
    client.request_json("POST", "classes", name="dog")
    client.add_example(0)
    client.save_result(1, encode_mask(make_box_mask(), "dog"))
    client.request_json("PATCH", "classes", name="object", new_name=" cat ", color="#112233")
    assert client.wait_until_idle()["classes"][0] == {"name": "cat", "color": "#112233"}
    assert "1.png" in client.delete("classes?name=dog").json()["detail"]
    assert client.post("classes", json={"name": "cat"}).status_code == 400
    client.request_json("POST", "exports", formats=["masks"])
    assert [row["class"] for row in read_results_csv(output_directory)] == ["cat", "dog"] * 6
    assert [np.array(Image.open(output_directory / f"masks/{index}.png")).max() for index in (0, 1)] == [1, 2]


def test_threshold_set_just_before_exit_is_applied_to_every_file(start_app, output_directory):
    with start_app() as client:
        client.request_json("PATCH", "settings", threshold=0)
        client.add_example()
        client.save_result(1, encode_mask(make_box_mask()), accept=False)  # Pauses the search.
        client.request_json("PATCH", "settings", threshold=1)
    assert [row["status"] for row in read_results_csv(output_directory)] == ["found"] * 2 + ["absent"] * 4
    assert not any(read_saved_mask(output_directory, index).any() for index in range(2, 6))


def test_threshold_change_needs_no_inference(client, output_directory, monkeypatch):
    client.add_example()
    original_mask = read_saved_mask(output_directory, 3)
    monkeypatch.setattr(Segmenter, "segment", None)
    for threshold, expected in ((1, np.zeros(SIZE_HW, bool)), (0, original_mask)):
        client.request_json("PATCH", "settings", threshold=threshold)
        assert "error" not in get_states(client.wait_until_idle())
        assert original_mask.any() and (read_saved_mask(output_directory, 3) == expected).all()


def test_examples_persist_when_images_are_added_or_renamed(start_app, image_directory):
    with start_app() as client:
        client.add_example(2)
    write_images(image_directory, ["00.png"])
    (image_directory / "2.png").rename(image_directory / "renamed.png")
    with start_app() as client:
        status = client.wait_until_idle()
        assert [status["images"][index]["name"] for index in status["example_ids"]] == ["renamed.png"]


def test_segment_run_can_be_reviewed(
    start_app, image_directory, output_directory, tiny_settings, tiny_flags, tmp_path
):
    Image.fromarray(make_box_mask()).save(tmp_path / "mask.png")
    example = ["--example", str(image_directory / "0.png"), str(tmp_path / "mask.png"), "--min-score", "0"]
    command = ["segment", str(image_directory), "-o", str(output_directory), *example, *tiny_flags]
    with start_app():  # Opening the app before the run must not hide the run's results.
        assert not (output_directory / "masks").exists()
    assert main(command) == 0
    with pytest.raises(InputError, match="method"), start_app(replace(tiny_settings, method="persam")):
        pass
    with start_app() as client:
        status = client.wait_until_idle()
        assert (
            get_states(status) == ["predicted"] * 6
            and not status["learns_from_corrections"]
            and status["threshold"] == 0
        )
        client.save_result(1)
    assert (
        main(command) == 0
        and not read_saved_mask(output_directory, 1).any()
        and read_saved_mask(output_directory, 2).any()
    )


def test_candidates_ignore_the_threshold_and_exclude_existing_instances(client):
    client.request_json("PATCH", "settings", threshold=1)
    client.add_example()
    candidates = client.request_json("POST", "images/1/candidates", instances=[])
    assert candidates and not client.get_result(1)["instances"]
    assert client.request_json("POST", "images/1/candidates", instances=candidates) == []


def test_example_indistinguishable_from_its_background_gives_a_warning(start_app, image_directory):
    Image.new("RGB", SIZE_HW[::-1], "grey").save(image_directory / "0.png")
    with start_app() as client:
        assert " in 0.png " in client.add_example()["example_warnings"][0]


def test_strokes_paint_and_erase(client):
    stroke = {"class_name": "object", "points": [[10, 10], [50, 10]], "radius": 3}
    line = client.request_json("POST", "images/0/stroke", instances=[], **stroke)
    painted = client.request_json(
        "POST", "images/0/stroke", instances=[encode_mask(make_box_mask())], **stroke
    )
    assert (
        decode_mask(line)[10, 10:50].all()
        and (decode_mask(painted) == decode_mask(line) | make_box_mask()).all()
    )
    remainder, erased = client.request_json(
        "POST", "images/0/stroke", instances=[*painted, *line], erase=True, **stroke
    )
    assert erased is None and (decode_mask([remainder]) == make_box_mask() & ~decode_mask(line)).all()


def make_coco_json(*names):
    height, width = SIZE_HW
    squares = [[8, 8, 32, 8, 32, 24, 8, 24], [40, 30, 50, 30, 50, 40, 40, 40]]
    return json.dumps(
        {
            "categories": [{"id": 1, "name": "seed"}],
            "images": [
                {"id": i, "file_name": n, "height": height, "width": width} for i, n in enumerate(names)
            ],
            "annotations": [
                {"image_id": i, "category_id": 1, "segmentation": [s]}
                for i in range(len(names))
                for s in squares
            ],
        }
    ).encode()


def test_import_adds_examples_and_preserves_user_annotations(
    client, image_directory, output_directory, tmp_path
):
    write_images(tmp_path, ["secret.png"])
    client.save_result(1)
    files = {
        "../../labels.json": base64.b64encode(make_coco_json("1.png", "2.png", "../secret.png")).decode()
    }
    message = client.request_json("POST", "annotations", files=files)["message"]
    assert (
        "Imported 1 image " in message
        and "'1.png': marked here already" in message
        and "secret.png" in message
    )
    status = client.wait_until_idle()
    assert (status["example_ids"], get_states(status)[:3]) == ([2], ["predicted", "reviewed", "draft"])
    assert [entry["class_name"] for entry in client.get_result(2)["instances"]] == ["seed"] * 2
    assert not read_saved_mask(output_directory, 1).any()
    (image_directory / "labels.json").write_bytes(make_coco_json("3.png"))
    assert client.request_json("POST", "annotations", files={})["imported_count"] == 1


def test_annotations_can_be_imported_at_startup(start_app, tmp_path):
    (tmp_path / "labels.json").write_bytes(make_coco_json("4.png"))
    with start_app(annotations=tmp_path / "labels.json") as client:
        status = client.wait_until_idle()
        assert (status["example_ids"], [entry["name"] for entry in status["classes"]]) == ([4], ["seed"])


def test_import_then_export_keeps_every_image_instance_and_class(
    start_app, image_directory, output_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(importing, "MAX_IMPORTED_EXAMPLES_PER_CLASS", 1)
    categories = [
        {"id": 41, "name": "cup", "color": [1, 2, 3]},
        {"id": 9, "name": "unused"},
        {"id": 7, "name": "train"},
    ]
    labels = [  # Two touching instances, one that overlaps them, and one with two parts.
        (41, make_box_mask(0, 0, 10, 10)),
        (41, make_box_mask(10, 0, 20, 10)),
        (41, make_box_mask(5, 5, 15, 15)),
        (7, make_box_mask(30, 20, 40, 30) | make_box_mask(50, 30, 60, 45)),
    ]
    images = [{"id": i, "file_name": f"{i}.png", "height": SIZE_HW[0], "width": SIZE_HW[1]} for i in range(6)]
    annotations = [
        {"image_id": image_id, "category_id": category_id, "segmentation": encode_coco(mask)}
        for image_id in range(5)  # The last image is labeled as empty.
        for category_id, mask in labels
    ]
    path = tmp_path / "labels.json"
    path.write_text(json.dumps({"categories": categories, "images": images, "annotations": annotations}))
    with start_app(annotations=path) as client:
        status = client.wait_until_idle()
        assert (get_states(status), status["example_ids"]) == (["draft"] * 6, [0])
        client.request_json("POST", "exports", formats=["coco"])

    def read_labels(dataset):
        return dataset.classes, [
            [(each.class_name, each.mask.tobytes()) for each in image.instances] for image in dataset
        ]

    expected = read_labels(read_dataset(path, image_directory))
    assert read_labels(read_dataset(output_directory / "exports/coco")) == expected
    assert [(each.source_id, each.color) for each in expected[0]] == [(41, "#010203"), (9, None), (7, None)]
