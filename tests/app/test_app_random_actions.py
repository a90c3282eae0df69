"""After each of a seeded sequence of actions in the page, the screen, masks, table and export agree."""

import os
import random
import time
from contextlib import ExitStack

import numpy as np
import pytest
from app_outputs import (
    assert_files_agree,
    assert_outputs_agree,
    get_class_masks,
    read_stored_results,
    rename_objects,
    simulate_kill,
)
from app_support import SIZE_HW, BrowserTab
from playwright.sync_api import expect

SEEDS = [int(seed) for seed in os.environ.get("MASKLIKE_TEST_SEEDS", "0").split(",")]
IMAGE_COUNT = 6

# Returns the class names, and the filled pixels of each tile's outlines by class.
READ_SCREEN = """([height, width]) => {
  const getColor = (element) => element.style.getPropertyValue("--color");
  const rows = [...document.querySelectorAll("#overview-classes li")];
  const names = new Map(rows.map((row) => [getColor(row.querySelector(".swatch")), row.textContent]));
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  const tiles = [...document.querySelectorAll("#tiles .tile")].map((tile) => {
    const masks = [...tile.querySelectorAll(".outlines path")].map((path) => {
      context.clearRect(0, 0, width, height);
      context.fill(new Path2D(path.getAttribute("d")), getComputedStyle(path).fillRule);
      const { data } = context.getImageData(0, 0, width, height);
      const pixels = [...Array(width * height).keys()].filter((index) => data[4 * index + 3] > 127);
      return [names.get(getColor(path)) ?? "unknown color", pixels.join()];
    });
    return [tile.querySelector("bdi").textContent, Object.fromEntries(masks)];
  });
  return [[...names.values()], Object.fromEntries(tiles)];
}"""


class RandomUser:
    """Each action updates `annotations`, the results that only an edit of their image may change."""

    def __init__(self, seed, start_app, browser, output_directory):
        self.rng, self.start_app, self.browser = random.Random(seed), start_app, browser
        self.output_directory, self.stack = output_directory, ExitStack()
        self.annotations, self.edited_names, self.class_names = {}, set(), ["object"]
        self.name_count = 0
        self.start_session()

    def start_session(self):
        self.client = self.stack.enter_context(self.start_app())
        self.tab = BrowserTab(self.browser, self.client.url)
        self.stack.callback(self.tab.page.context.close)

    def check_outputs(self):
        class_names, results = assert_outputs_agree(self.client, self.output_directory)
        self.check_annotations(class_names, results)
        expected = {f"{index}.png": {} for index in range(IMAGE_COUNT)}
        for image_name, (_, objects) in results.items():
            for name, mask in get_class_masks(objects).items():
                expected[image_name][name] = ",".join(map(str, np.flatnonzero(mask)))
        deadline = time.monotonic() + 30
        while (screen := self.tab.page.evaluate(READ_SCREEN, list(SIZE_HW))) != [class_names, expected]:
            assert time.monotonic() < deadline, (screen, expected)
            self.tab.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # Polls at once.
        assert not self.tab.errors

    def check_annotations(self, class_names, results):
        annotations = {name: result for name, result in results.items() if result[0] != "model"}
        for name in (annotations.keys() | self.annotations.keys()) - self.edited_names:
            assert annotations.get(name) == self.annotations.get(name), name
        assert class_names == self.class_names
        self.annotations, self.edited_names = annotations, set()

    def send_request(self, path, action):
        """Call `action`, and return whether the request that it causes succeeded."""
        with self.tab.page.expect_response(lambda response: f"/api/{path}" in response.url) as event:
            action()
        assert event.value.status in (200, 204, 400)
        return event.value.ok

    def open_random_image(self, names=()):
        name = self.rng.choice(sorted(names) or [f"{index}.png" for index in range(IMAGE_COUNT)])
        self.edited_names.add(name)
        self.tab.open_image(int(name.removesuffix(".png")))

    def close_editor(self):
        self.tab.wait_for_edits()
        self.tab.page.evaluate("history.back()")
        expect(self.tab["#editor"]).to_be_hidden()

    def draw_object(self):
        self.open_random_image()
        self.tab.press_keys("b", str(self.rng.randint(1, len(self.class_names))))
        self.tab["#radius"].fill("70")
        self.tab.drag_pointer(*[(self.rng.uniform(0.1, 0.9), self.rng.uniform(0.1, 0.9)) for _ in range(2)])
        self.tab["#stage"].focus()

    def accept_image(self, key):
        self.send_request("images/", lambda: self.tab.press_keys(key))
        self.tab.page.goto(self.client.url)  # The editor may have closed, or opened the next image.

    def add_example(self):
        self.draw_object()
        self.accept_image("Shift+Enter")

    def leave_draft(self):
        self.draw_object()
        self.close_editor()

    def undo_stroke(self):
        self.draw_object()
        self.tab.press_keys("Control+z")
        self.close_editor()

    def mark_empty(self):
        self.open_random_image()
        self.accept_image("n")

    def reset_image(self):
        if self.annotations:
            self.open_random_image(self.annotations)
            self.tab["#discard"].click()
            self.close_editor()

    def remove_example(self):
        if buttons := self.tab["#examples .remove"].all():
            self.send_request("images/", self.rng.choice(buttons).click)

    def move_threshold(self):
        slider, value = self.tab["#threshold"], self.rng.choice(["0", "0.01", "0.5", "0.6", "1"])
        if slider.is_visible():
            self.send_request("settings", lambda: slider.fill(value))

    def toggle_search(self):
        is_stopped = self.client.request_json("GET", "status")["is_stopped"]
        self.client.request_json("PATCH", "settings", is_stopped=not is_stopped)  # Six images end too soon.

    def accept_shown(self):
        if self.tab["#accept-shown"].is_visible():
            self.edited_names = {f"{index}.png" for index in range(IMAGE_COUNT)}
            self.send_request("acceptance", self.tab["#accept-shown"].click)
            self.check_outputs()
            if self.tab["#undo-accept"].is_visible():
                self.edited_names = set(self.annotations)
                self.send_request("acceptance", self.tab["#undo-accept"].click)

    def type_new_name(self):
        self.name_count += 1
        self.send_request("classes", lambda: self.tab.page.keyboard.type(f"class {self.name_count}\n"))
        return f"class {self.name_count}"

    def replace_class(self, old_name, new_name):
        names = [new_name if name == old_name else name for name in self.class_names]
        is_rename = new_name and new_name not in self.class_names
        self.class_names = names if is_rename else [name for name in self.class_names if name != old_name]
        self.annotations = rename_objects(self.annotations, old_name, new_name)

    def add_class(self):
        self.tab["#overview-classes"].get_by_label("Add a class").click()
        self.class_names = [*self.class_names, self.type_new_name()]

    def rename_class(self):
        name = self.rng.choice(self.class_names)
        self.tab["#overview-classes .name"].nth(self.class_names.index(name)).click()
        self.replace_class(name, self.type_new_name())

    def recolor_class(self):
        swatch = self.tab["#overview-classes .swatch"].nth(self.rng.randrange(len(self.class_names)))
        self.send_request("classes", lambda: swatch.fill(f"#{self.rng.randrange(1 << 24):06x}"))

    def remove_class(self):
        if len(self.class_names) > 1:
            name = self.rng.choice(self.class_names)
            self.tab["#overview-classes .name"].nth(self.class_names.index(name)).hover()
            button = self.tab["#overview-classes"].get_by_label(f"Remove {name}", exact=True)
            if self.send_request("classes", button.click):
                self.replace_class(name, None)

    def reorder_classes(self):
        if len(self.class_names) > 1:
            index = self.rng.randrange(1, len(self.class_names))
            self.tab["#overview-classes"].get_by_label("Reorder and merge classes").click()
            self.send_request(
                "classes", self.tab.page.get_by_label(f"Move {self.class_names[index]} up").click
            )
            self.class_names.insert(index - 1, self.class_names.pop(index))
            self.tab.press_keys("Escape")

    def merge_classes(self):
        if len(self.class_names) > 1:
            name, target = self.rng.sample(self.class_names, 2)
            self.tab["#overview-classes"].get_by_label("Reorder and merge classes").click()
            self.tab["#merge-source"].select_option(name)
            self.tab["#merge-target"].select_option(target)
            assert self.send_request("classes", self.tab["#merge-classes"].click)
            self.replace_class(name, target)
            self.tab.press_keys("Escape")

    def quit_app(self):
        self.stack.close()
        class_names, results = read_stored_results(self.output_directory)
        assert_files_agree(self.output_directory, class_names, results)
        self.check_annotations(class_names, results)
        self.start_session()

    def kill_app(self):
        with simulate_kill(self.client, self.output_directory):
            self.stack.close()
        class_names, results = read_stored_results(self.output_directory)
        if (self.output_directory / "results.csv").exists():
            assert_files_agree(self.output_directory, class_names, results)
        self.check_annotations(class_names, results)
        self.start_session()


ACTIONS = [
    *["add_example", "add_class", "move_threshold", "toggle_search", "reorder_classes"] * 2,
    *["leave_draft", "undo_stroke", "mark_empty", "reset_image", "remove_example", "accept_shown"],
    *["rename_class", "recolor_class", "remove_class", "merge_classes"],
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_actions_keep_all_outputs_in_agreement(seed, start_app, browser, output_directory):
    user = RandomUser(seed, start_app, browser, output_directory)
    actions = ["add_class", "add_example", "add_example", *user.rng.sample(ACTIONS, len(ACTIONS))]
    exits = dict(
        zip(user.rng.sample(range(len(actions)), 4), [user.quit_app, user.kill_app] * 2, strict=True)
    )
    with user.stack:
        user.client.request_json("PATCH", "settings", threshold=0)  # Randomly initialized models score low.
        for index, action in enumerate(actions):
            print(index, action, index in exits)
            getattr(user, action)()
            if index in exits:
                exits[index]()  # At once, before the background work has finished.
            user.check_outputs()
