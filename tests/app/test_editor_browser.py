"""The editor's history, tools and failure handling in headless Chromium."""

import random
import re

import numpy as np
import pytest
from app_support import SIZE_HW, decode_mask, encode_mask, make_box_mask, read_saved_mask
from playwright.sync_api import expect

LEFT_MASK, RIGHT_MASK = make_box_mask(8, 8, 24, 24), make_box_mask(24, 8, 40, 24)
RESULT_URL = re.compile("/images/0/result")
FIND_OVERFLOWING_CONTROLS = """() => [...document.querySelectorAll("#editor :is(button, input, h1, #stage)")]
  .filter((element) => element.checkVisibility())
  .filter((element) => {
    const box = element.getBoundingClientRect();
    const parent = element.closest("header, main, aside, #tools").getBoundingClientRect();
    return box.width < 12 || box.left < parent.left - 1 || box.right > Math.min(parent.right, innerWidth) + 1;
  }).map((element) => element.outerHTML)"""


def to_fractions(x, y):
    return x / SIZE_HW[1], y / SIZE_HW[0]


def drag_pixels(tab, start, end):
    tab.drag_pointer(to_fractions(*start), to_fractions(*end))


def press_and_wait(tab, *keys):
    tab.press_keys(*keys)
    tab.wait_for_edits()


def get_displayed_outlines(tab):
    return sorted(tab["#instance-outlines path"].evaluate_all("paths => paths.map(x => x.getAttribute('d'))"))


def get_saved_outlines(client, index):
    return sorted(instance["outline"] for instance in client.get_result(index)["instances"])


def get_saved_masks(client, index):
    return [decode_mask([instance]) for instance in client.get_result(index)["instances"]]


def open_draft(client, open_tab, *masks):
    client.save_result(0, *map(encode_mask, masks), accept=False)
    tab = open_tab(client)
    tab.open_image(0)
    return tab


def test_undo_keeps_an_acceptance_and_reverts_a_reset(client, open_tab):
    tab = open_tab(client)
    tab.open_image(0)
    tab.press_keys("b")
    drag_pixels(tab, (10, 20), (50, 20))
    tab.press_keys("Enter")
    expect(tab["#editor"]).to_be_hidden()
    client.wait_until_idle()
    tab.open_image(1)  # A prediction, whose history starts with the model's result.
    drag_pixels(tab, (10, 5), (10, 40))
    tab.press_keys("Shift+Enter")
    tab.wait_for_image("2.png")
    for index in (1, 0):
        tab.press_keys("ArrowLeft")
        tab.wait_for_image(f"{index}.png")
        accepted = client.get_result(index)
        press_and_wait(tab, "Control+z", "Control+z")
        assert client.get_result(index) == accepted and accepted["example"]

        tab["#discard"].click()
        tab.wait_for_edits()
        assert index not in client.wait_until_idle()["example_ids"]
        expect(tab["#image-state"]).to_contain_text("score")
        for key, is_restored in (("Control+z", True), ("Control+Shift+z", False), ("Control+z", True)):
            press_and_wait(tab, key)
            assert (index in client.wait_until_idle()["example_ids"]) == is_restored
        restored = client.get_result(index)
        assert restored["status"]["state"] == "reviewed" and restored["example"] == accepted["example"]
        assert restored["instances"] == accepted["instances"]
        assert get_displayed_outlines(tab) == get_saved_outlines(client, index)


def test_undo_restores_the_objects_that_nothing_here_deleted(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK)
    tab.press_keys("n")
    tab.wait_for_image("1.png")
    tab.press_keys("ArrowLeft")
    tab.wait_for_image("0.png")
    press_and_wait(tab, "Control+z")
    assert np.array_equal(get_saved_masks(client, 0), [LEFT_MASK])


def test_double_click_and_queued_clicks_add_one_object(client, open_tab):
    tab = open_draft(client, open_tab)
    prompts = []

    def fulfill_prompt(route):
        prompts.append(route)
        if len(prompts) == 1:
            route.fulfill(json=[encode_mask(RIGHT_MASK)])  # Does not contain the click.

    tab.page.route("**/prompt", fulfill_prompt)
    tab.page.mouse.dblclick(*tab.to_viewport(0.9, 0.9))
    tab.wait_for_edits()
    for x in (10, 20):  # The second click precedes the first one's mask.
        tab.page.mouse.click(*tab.to_viewport(*to_fractions(x, 16)))
    expect(tab["#stage.busy"]).to_have_count(1)
    while len(prompts) < 2:
        tab.page.wait_for_timeout(10)
    prompts[1].fulfill(json=[encode_mask(make_box_mask(8, 8, 30, 24))])
    tab.wait_for_edits()
    assert len(prompts) == 2 and np.array_equal(get_saved_masks(client, 0), [RIGHT_MASK, LEFT_MASK])


def test_brush_extends_the_object_under_it_and_takes_pixels_from_its_neighbor(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK, RIGHT_MASK)
    tab.press_keys("b")
    drag_pixels(tab, (16, 16), (50, 16))
    left, right = get_saved_masks(client, 0)
    assert left[16, 8:50].all() and (left >= LEFT_MASK).all() and (right == RIGHT_MASK & ~left).all()
    drag_pixels(tab, (30, 22), (30, 40))  # The first object is selected, but this stroke misses it.
    assert len(masks := get_saved_masks(client, 0)) == 2 and masks[1][38, 30]
    assert get_displayed_outlines(tab) == get_saved_outlines(client, 0)


def test_add_joins_the_nearest_object_unless_the_user_selected_one(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK)
    tab.press_keys("b")
    drag_pixels(tab, (50, 40), (60, 40))  # Selects its result.
    for keys, is_left_expected in (("a", True), ("o", False)):
        tab.press_keys(*keys)
        with tab.page.expect_request("**/refinement") as request:
            tab.click_image(*to_fractions(6, 16 if is_left_expected else 40))
        assert (request.value.post_data_json["instance"]["box"][1] <= 8) == is_left_expected


def test_split_merge_and_delete(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK | RIGHT_MASK)
    for split in (
        lambda: drag_pixels(tab, (24, 2), (24, 30)),
        lambda: tab.click_image(*to_fractions(32, 16)),
    ):
        tab.press_keys("s")
        split()
        expect(tab["#instances-title"]).to_have_text("Objects · 2")
        masks = get_saved_masks(client, 0)
        assert (np.sum(masks, axis=0) == LEFT_MASK | RIGHT_MASK).all() and min(map(np.sum, masks)) > 200
        fills = tab["#instance-outlines path"].evaluate_all(
            "paths => paths.map(x => getComputedStyle(x).fill)"
        )
        assert len(set(fills)) == 2
        tab.press_keys("m")
        drag_pixels(tab, (12, 16), (36, 16))
        assert np.array_equal(get_saved_masks(client, 0), [LEFT_MASK | RIGHT_MASK])
    tab.press_keys("q")
    tab.click_image(*to_fractions(12, 16))
    assert not get_saved_masks(client, 0)


@pytest.mark.parametrize("seed", range(2))
def test_screen_equals_the_files_after_random_edits(client, open_tab, output_directory, seed):
    generator, tab = random.Random(seed), open_draft(client, open_tab, LEFT_MASK, RIGHT_MASK)
    for _ in range(16):
        key = generator.choice([*"ccaxdbbbesmq", "Control+z", "Control+Shift+z"])
        start, end = [(generator.uniform(0.1, 0.7), generator.uniform(0.1, 0.6)) for _ in range(2)]
        press_and_wait(tab, key)
        if key in "cax":
            tab.click_image(*start)
        elif len(key) == 1:
            tab.drag_pointer(start, end)
        coverage = np.sum([np.zeros(SIZE_HW), *get_saved_masks(client, 0)], axis=0)
        assert (coverage == read_saved_mask(output_directory, 0)).all(), key
        assert get_displayed_outlines(tab) == get_saved_outlines(client, 0), key


def test_failed_save_does_not_block_leaving_and_is_retried(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK, RIGHT_MASK)
    tab.page.route(RESULT_URL, lambda route: route.fulfill(status=503, json={"detail": "The disk is full."}))
    press_and_wait(tab, "o", "Delete")
    expect(tab["#save-state"]).to_have_text("Not saved")
    tab.press_keys("ArrowRight")
    tab.wait_for_image("1.png")
    expect(tab["#toasts"]).to_contain_text("0.png are not saved")
    tab.press_keys("Escape")
    tab["#accept-shown"].click()  # It would make the retry conflict.
    expect(tab["#toasts"]).to_contain_text("An edit is not saved yet")
    tab["#export"].click()
    tab["#write-export"].click()
    expect(tab["#export-result"]).to_contain_text("An edit is not saved yet")
    tab.page.unroute(RESULT_URL)
    expect(tab.get_tile(0).locator(".outlines path")).to_have_attribute("d", re.compile("^M24[^M]*$"))
    assert np.array_equal(get_saved_masks(client, 0), [RIGHT_MASK])


def test_renaming_a_class_waits_for_a_pending_edit(client, open_tab):
    tab, routes = open_draft(client, open_tab, LEFT_MASK), []
    tab.page.route("**/prompt", lambda route: routes.append(route))
    tab.page.mouse.click(*tab.to_viewport(0.9, 0.9))
    tab["#editor-classes .name"].focus()  # Reveals the class's buttons.
    tab["#editor-classes"].get_by_label("Rename object").press("Enter")
    tab.page.keyboard.type("cell\n")
    while not routes:
        tab.page.wait_for_timeout(10)
    routes[0].fulfill(json=[encode_mask(RIGHT_MASK)])
    expect(tab["#editor-classes button.name"]).to_have_text(["cell"])
    tab.wait_for_edits()
    assert [instance["class_name"] for instance in client.get_result(0)["instances"]] == ["cell", "cell"]


def test_refused_save_restores_the_stored_objects(client, open_tab):
    tab = open_draft(client, open_tab, LEFT_MASK, RIGHT_MASK)
    tab.page.route(RESULT_URL, lambda route: route.fulfill(status=422, json={"detail": "Too many."}), times=1)
    press_and_wait(tab, "o", "Delete")
    expect(tab["#toasts"]).to_contain_text("Too many.")
    assert len(get_displayed_outlines(tab)) == 2
    tab.press_keys("Escape")
    expect(tab["#editor"]).to_be_hidden()


def test_controls_fit_an_800_pixel_window(client, open_tab):
    client.add_example()
    tab = open_tab(client)
    tab.page.set_viewport_size({"width": 800, "height": 600})
    tab.open_image(0)
    tab.press_keys("b")
    tab["#levels summary"].click()
    expect(tab["#channel"]).to_be_visible()
    assert tab.page.evaluate(FIND_OVERFLOWING_CONTROLS) == []
