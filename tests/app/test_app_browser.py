"""End-to-end tests of the page in headless Chromium."""

import json
import os
import re
import shlex

import numpy as np
from app_support import (
    TIMEOUT_SECONDS,
    encode_mask,
    make_box_mask,
    read_saved_mask,
    start_server_process,
    start_server_thread,
    write_images,
)
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from skimage import data

from masklike.cli import main
from masklike.core.settings import Settings

BALL_CENTERS = [(0.3, 0.4), (0.7, 0.5), (0.5, 0.65), (0.35, 0.6), None, None]


def write_scenes(directory):
    """Write grass images with and without a ball, and return their ground-truth masks."""
    directory.mkdir()
    ground_truths = []
    for index, center in enumerate(BALL_CENTERS):
        grass = data.grass()[40 * index : 40 * index + 240, :320, None] * np.array([0.4, 0.8, 0.3])
        scene, ground_truth = Image.fromarray(grass.astype(np.uint8)), Image.new("1", (320, 240))
        if center:
            ImageDraw.Draw(ground_truth).circle((320 * center[0], 240 * center[1]), 40, fill=1)
            scene.paste((230, 40, 30), mask=ground_truth)
        scene.save(directory / f"{index}.png")
        ground_truths.append(np.array(ground_truth))
    return ground_truths


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_end_to_end_workflow_with_real_models(open_tab, tmp_path, output_directory):
    ground_truths = write_scenes(tmp_path / "scenes")
    with start_server_thread(tmp_path / "scenes", output_directory, Settings(preset="fast")) as client:
        tab = open_tab(client)
        expect(tab["#suggestions .tile"]).to_have_count(3, timeout=1000 * TIMEOUT_SECONDS)

        tab.open_image(0)
        tab["#editor-classes .name"].hover()
        tab["#editor"].get_by_label("Rename object").click()
        tab.page.keyboard.type("ball\n")
        expect(tab["#editor-classes .name"]).to_have_text("ball")
        tab.click_image(*BALL_CENTERS[0])
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0]) > 0.85
        tab.press_keys("Enter")
        expect(tab["#progress-text"]).to_have_text("1 reviewed · 5 to review")
        expect(tab.get_tile(1).locator("path[d^=M]")).to_have_count(1)
        assert all(
            compute_iou(read_saved_mask(output_directory, index), ground_truths[index]) > 0.7
            for index in (1, 2, 3)
        )

        tab["#threshold"].fill("0")
        expect(tab["#found-count"]).to_have_text("5 found")
        expect(tab.get_tile(4).locator(".outlines path")).to_have_count(1)
        first = client.wait_until(lambda status: status["threshold"] == 0 and not status["is_busy"])
        assert sorted(first["review_ids"])[:3] == [1, 2, 3]
        tab.open_image(4)
        tab.press_keys("n")
        tab.wait_for_image("5.png")
        second = client.wait_until_idle()
        assert second["example_ids"] == [0, 4] and second["config_hash"] != first["config_hash"]
        tab.press_keys("n")
        expect(tab["#editor"]).to_be_hidden()
        client.wait_until_idle()
        tab.press_keys("r")
        expect(tab["#position"]).to_have_text("3 to review")
        for remaining_count in (2, 1, 0):
            expect(tab["#image-state"]).to_contain_text("Found")
            tab.wait_for_image()
            tab.press_keys("Enter")
            expect(tab["#progress-text"]).to_have_text(
                f"{6 - remaining_count} reviewed · {remaining_count} to review"
            )
        expect(tab["#toasts"]).to_contain_text("Every image is reviewed")

        tab.press_keys("e")
        tab["#write-export"].click()
        expect(tab["#export-result"]).to_contain_text("4 objects in 6 images")
        [path] = (output_directory / "exports" / "coco").rglob("*.json")
        assert [entry["name"] for entry in json.loads(path.read_bytes())["categories"]] == ["ball"]
        tab["#target-directory"].fill(str(tmp_path / "scenes"))
        tab["#save-concept"].click()
        tab.page.get_by_role("button", name="Copy command").click()
        expect(tab.page.get_by_role("button", name="Copied")).to_be_visible()
        assert main(shlex.split(tab.page.evaluate("navigator.clipboard.readText()"))[1:]) == 0
        assert compute_iou(read_saved_mask(tmp_path / "scenes-masks", 2), ground_truths[2]) > 0.7


def test_prompts_use_the_zoom_region_on_a_large_image(open_tab, tmp_path, output_directory):
    photo, ground_truths = Image.new("RGB", (4800, 3200), (60, 110, 50)), []
    for center, color in (((3600, 800), "red"), ((3750, 800), "yellow")):
        ground_truth = Image.new("1", photo.size)
        ImageDraw.Draw(ground_truth).circle(center, 75, fill=1)
        photo.paste(color, mask=ground_truth)
        ground_truths.append(np.array(ground_truth))
    (tmp_path / "photos").mkdir()
    photo.save(tmp_path / "photos" / "0.jpg")
    red, yellow = (3600 / 4800, 0.25), (3750 / 4800, 0.25)
    with start_server_thread(tmp_path / "photos", output_directory, Settings(preset="fast")) as client:
        client.wait_until_idle()
        tab = open_tab(client)
        tab.open_image(0)
        tab.page.mouse.move(*tab.to_viewport(*red))
        tab.page.mouse.wheel(0, -1000)
        expect(tab["#zoom"]).to_have_text(re.compile(r"1\d\d%"))
        tab.page.keyboard.down(" ")
        tab.drag_pointer(red, (red[0] - 0.04, red[1] + 0.02))
        tab.page.keyboard.up(" ")

        tab.drag_pointer((0.733, 0.224), (0.767, 0.276))
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0]) > 0.85
        tab.press_keys("Delete")
        tab.click_image(*red)
        tab.press_keys("a")
        tab.click_image(*yellow)
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0] | ground_truths[1]) > 0.8
        tab.click_image(*yellow, button="right")
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0]) > 0.75
        tab.press_keys("a")
        tab.click_image(red[0], red[1] + 0.027)  # Just outside the edge: must not add the background.
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0]) > 0.6
        tab.click_image(*yellow)
        assert compute_iou(read_saved_mask(output_directory, 0), ground_truths[0] | ground_truths[1]) > 0.85


def test_brush_eraser_undo_and_classes(client, open_tab, output_directory):
    tab = open_tab(client)
    tab.open_image(1)
    tab.press_keys("b")
    tab.drag_pointer((0.2, 0.5), (0.8, 0.5))
    line = read_saved_mask(output_directory, 1)
    assert line[23:25, 14:50].any(axis=0).all() and not line[:20].any()
    tab.press_keys("e")
    tab.drag_pointer((0.5, 0.2), (0.5, 0.8))
    erased = read_saved_mask(output_directory, 1)
    assert erased.any() and not erased[:, 31:33].all(axis=1).any()
    for key, expected in (("Control+z", line), ("Control+Shift+z", erased)):
        tab.press_keys(key)
        tab.wait_for_edits()
        assert (read_saved_mask(output_directory, 1) == expected).all()

    tab["#editor"].get_by_label("Add a class").click()
    tab.page.keyboard.type("next\n")  # Each of its letters is also a shortcut.
    expect(tab["#editor-classes .selected"]).to_contain_text("next")
    tab.press_keys("v", "o", "2")
    expect(tab["#instances .name"]).to_have_text("next 1")
    tab.press_keys("Control+z", "Control+z", "Control+z")
    tab.wait_for_edits()
    assert (
        client.get_result(1)["status"]["state"] == "pending"
        and not (output_directory / "masks" / "1.png").exists()
    )


def test_concurrent_tabs_do_not_overwrite_each_other(client, open_tab, output_directory):
    first, second = open_tab(client), open_tab(client)
    for tab in (first, second):
        tab.open_image(0)
        tab.press_keys("b")
    first.drag_pointer((0.2, 0.2), (0.8, 0.2))
    expect(second["#instance-outlines path"]).to_have_count(1)
    second.page.route("**/status?*", lambda route: route.abort())  # Blocks updates from the first tab.
    first.drag_pointer((0.2, 0.5), (0.8, 0.5))
    expected_mask = read_saved_mask(output_directory, 0)
    second.drag_pointer((0.2, 0.8), (0.8, 0.8))
    expect(second["#toasts"]).to_contain_text("another tab")
    assert (read_saved_mask(output_directory, 0) == expected_mask).all()
    second.drag_pointer((0.2, 0.8), (0.8, 0.8))
    assert (read_saved_mask(output_directory, 0) >= expected_mask).all() and read_saved_mask(
        output_directory, 0
    )[36:].any()


def test_names_are_escaped_and_corrupt_images_show_an_error(start_app, open_tab, image_directory):
    markup = "<img src=x onerror=alert(1)>\"'&"
    write_images(image_directory, [f"{markup}.png"])
    (image_directory / f"{markup}broken.jpg").write_bytes(b"not an image")
    with start_app() as client:
        client.request_json("PATCH", "classes", name="object", new_name=markup)
        tab = open_tab(client)
        expect(tab.get_tile(7)).to_contain_text("Error")
        client.add_example(6, markup)
        tab.open_image(6)
        expect(tab["#image-name"]).to_have_text(f"{markup}.png")
        expect(tab["#instances .name"]).to_have_text(f"{markup} 1")
        tab.press_keys("ArrowRight")
        expect(tab["#stage-message"]).to_contain_text(f"{markup}broken.jpg")
        assert tab["img[src=x]"].count() == 0
        find_unlabeled_controls = "[...document.querySelectorAll('button, input:not([hidden]), select')]"
        find_unlabeled_controls += (
            ".filter(e => !(e.ariaLabel || e.labels.length || e.textContent.trim())).map(e => e.outerHTML)"
        )
        assert tab.page.evaluate(find_unlabeled_controls) == []
        tab.page.go_back()
        expect(tab.get_tile(7)).to_be_focused()


def test_grid_renders_only_visible_tiles(start_app, open_tab, image_directory):
    for index in range(6, 3000):
        os.link(image_directory / f"{index % 6}.png", image_directory / f"x{index:04d}.png")
    with start_app() as client:
        tab = open_tab(client)
        tab.get_tile(0).focus()
        tab.press_keys("End")
        expect(tab.get_tile(2999)).to_be_focused()
        assert tab["#tiles .tile"].count() < 50
        client.save_result(0, encode_mask(make_box_mask()), as_example=True)
        expect(tab.get_tile(2999)).to_have_attribute("aria-label", re.compile("score"))
        tab["#stop"].click()
        expect(tab["#progress-text"]).to_contain_text("Stopped at")
        assert client.wait_until_idle()["images"][2000]["state"] == "pending"
        tab["#name-filter"].fill("X123")
        expect(tab["#tiles .tile"]).to_have_count(10)


def test_annotations_are_imported_from_an_uploaded_directory(client, open_tab, tmp_path):
    (tmp_path / "set" / "labels").mkdir(parents=True)
    (tmp_path / "set" / "labels" / "3.txt").write_text("0 0.1 0.1 0.6 0.1 0.6 0.6\n")
    (tmp_path / "set" / "data.yaml").write_text("names: [leaf]\n")
    tab = open_tab(client)
    tab["#import"].click()
    tab["#import-directory-input"].set_input_files(tmp_path / "set")
    expect(tab["#import-result"]).to_contain_text("Imported 1 image")
    expect(tab["#examples .tile"]).to_have_count(1)
    expect(tab["#overview-classes .name"]).to_have_text("leaf")


def test_saved_edits_survive_a_killed_server(
    open_tab, image_directory, output_directory, tiny_flags, tmp_path
):
    env = os.environ | {"MASKLIKE_CACHE": str(tmp_path / "cache")}
    with start_server_process(image_directory, "-o", output_directory, *tiny_flags, env=env) as client:
        tab = open_tab(client)
        tab.open_image(0)
        tab.press_keys("b")
        tab.drag_pointer((0.2, 0.5), (0.8, 0.5))
        tab.press_keys("Enter")
        expect(tab["#editor"]).to_be_hidden()
        tab.open_image(1)
        tab.drag_pointer((0.5, 0.2), (0.5, 0.8))
        expect(tab["#save-state"]).to_have_text("Saved")
        displayed_outlines = tab["#instance-outlines path"].evaluate_all(
            "paths => paths.map(path => path.getAttribute('d')).sort()"
        )
        client.process.kill()
        expect(tab["#error-banner"]).to_contain_text("not running")
    with start_server_process(image_directory, "-o", output_directory, *tiny_flags, env=env) as client:
        tab = open_tab(client)
        expect(tab["#progress-text"]).to_have_text("1 reviewed · 5 to review")
        expect(tab["#examples .tile"]).to_have_count(1)
        tab.press_keys("r")
        tab.wait_for_image("1.png")
        assert displayed_outlines == sorted(entry["outline"] for entry in client.get_result(1)["instances"])
    assert client.process.returncode == 0 and (output_directory / "results.csv").is_file()


def test_model_download_failure_is_shown(open_tab, image_directory, output_directory, tmp_path):
    env = os.environ | {name: str(tmp_path / name) for name in ("MASKLIKE_CACHE", "HF_HOME", "HF_HUB_CACHE")}
    with start_server_process(
        image_directory, "-o", output_directory, env=env | {"HF_HUB_OFFLINE": "1"}
    ) as client:
        assert len(client.request_json("GET", "status")["downloads"]) == 2
        tab = open_tab(client)
        expect(tab["#error-banner"]).to_contain_text("Cannot download facebook/")
        expect(tab["#retry"]).to_be_visible()
