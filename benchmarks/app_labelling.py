"""Count the clicks to label a set through the page: PYTHONPATH=tests python benchmarks/app_labelling.py -h

A simulated user knows the ground truth, needs no time to think, and stops once the whole set reaches the
target: a mean IoU of 0.85, or with --instances an F1 of 0.9 at IoU 0.5. It visits the images in review order,
corrects each one that is below the target, and undoes a click that lowers the score. With --sam-only it never
adds an example: it clicks every object once, and then corrects the images in the same way.
A drag counts as one click.
"""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from app_support import TIMEOUT_SECONDS, BrowserTab, launch_chromium, start_server_process
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

from masklike.app.serialization import InstancePayload, deserialize_instances
from masklike.io.instance_labels import compact_labels, label_components, paint_instances
from masklike.ops.labels import count_matches

PASS_COUNT, PASS_INCREMENT = 3, 0.03  # Each further pass raises the score that an image must reach.
MIN_OBJECT_FRACTION = 0.1  # Smaller components of a semantic mask, relative to the largest, get no click.
MIN_PRECISION, MAX_BOXED_IOU = 0.2, 0.75  # Below these, an object is deleted, or boxed again.
MARKED_INSTANCE_COUNT = 3  # Before "Find the rest".


def find_deepest_point(mask):
    """Return the (x, y) farthest from the boundary of a mask, and that distance."""
    [(rows, columns)] = ndimage.find_objects(mask.view(np.uint8))
    depth = ndimage.distance_transform_edt(np.pad(mask[rows, columns], 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return (columns.start + x, rows.start + y), depth.max()


class SemanticTruth:
    """A mask with 255 for foreground and 128 for ignored pixels."""

    target, max_corrections = 0.85, 4

    def __init__(self, path):
        values = np.array(Image.open(path))
        self.mask, self.is_scored, self.size_hw = values == 255, values != 128, values.shape
        self.labels = label_components(self.mask)

    def count_score(self, labels):
        """Return the numerator and denominator of the image's term in the set's score."""
        mask = (labels > 0) & self.is_scored
        return (mask & self.mask).sum() / max(1, (mask | self.mask).sum()), 1

    def list_objects(self):
        areas = np.bincount(self.labels[self.mask])
        labels = np.flatnonzero(areas >= MIN_OBJECT_FRACTION * areas.max())
        return [find_deepest_point(self.labels == label)[0] for label in labels]

    def iterate_corrections(self, labels):
        """Yield (tool, points): delete a false object, box a poor one, or click the deepest error."""
        for label in np.unique(labels[labels > 0]):
            if self.mask[labels == label].mean() < MIN_PRECISION:
                yield "q", [find_deepest_point(labels == label)[0]]
        for x, y in self.list_objects():
            truth, mask = self.labels == self.labels[y, x], (labels == labels[y, x]) & (labels > 0)
            if (truth & mask).sum() < MAX_BOXED_IOU * (truth | mask).sum():
                [(rows, columns)] = ndimage.find_objects(truth.view(np.uint8))
                yield "c", [(columns.start, rows.start), (columns.stop - 1, rows.stop - 1)]
        corrections = []
        for errors in (self.mask & (labels == 0), ~self.mask & self.is_scored & (labels > 0)):
            components = label_components(errors)
            for label in np.argsort(-np.bincount(components[errors]))[:3]:
                if label and (component := components == label).any():
                    corrections.append(find_deepest_point(component))
        for (x, y), _ in sorted(corrections, key=lambda pair: -pair[1]):
            if labels[y, x]:
                yield "x", [(x, y)]
            else:
                yield "a" if labels[self.labels == self.labels[y, x]].any() else "c", [(x, y)]


class InstanceTruth:
    """A label image in which each non-zero value is one object."""

    target, max_corrections = 0.9, 100

    def __init__(self, path):
        self.labels = compact_labels(np.array(Image.open(path))).astype(np.int32)
        self.size_hw = self.labels.shape

    def count_score(self, labels):
        return count_matches(labels.astype(np.int32), self.labels)

    def list_objects(self):
        labels = np.random.default_rng(0).permutation(self.labels.max()) + 1
        return [find_deepest_point(self.labels == label)[0] for label in labels]

    def iterate_corrections(self, labels):
        """Yield (tool, points) for the objects without a match, the largest first."""
        overlaps = np.zeros((int(labels.max()) + 1, self.labels.max() + 1), int)
        np.add.at(overlaps, (labels, self.labels), 1)
        areas, true_areas = overlaps.sum(axis=1), overlaps.sum(axis=0)
        is_match = 3 * overlaps > areas[:, None] + true_areas
        is_match[0], is_match[:, 0] = False, False

        def find_point(label, true_label):
            return find_deepest_point((labels == label) & (self.labels == true_label))[0]

        errors = [
            (true_areas[i], overlaps[:, i].argmax(), i) for i in np.flatnonzero(~is_match.any(axis=0))[1:]
        ]
        errors += [(areas[i], i, 0) for i in np.flatnonzero(~is_match.any(axis=1))[1:] if areas[i]]
        for _, label, true_label in sorted(errors, reverse=True):
            if not true_label:
                owner = overlaps[label].argmax()
                siblings = [
                    i for i in np.flatnonzero(overlaps[1:, owner]) + 1 if overlaps[i].argmax() == owner
                ]
                if owner and len(siblings) > 1:
                    yield "m", [find_point(sibling, owner) for sibling in siblings[:2]]
                elif not owner:
                    yield "q", [find_point(label, 0)]
            else:
                yield "s" if label else "c", [find_point(label, true_label)]


class SimulatedUser:
    def __init__(self, tab, client, truths):
        self.tab, self.client, self.truths = tab, client, truths
        self.counts, self._attempts = Counter(), {stem: [] for stem in truths}
        self.ids = {Path(image["name"]).stem: image["id"] for image in self._get_statuses()}
        self.stem = self._tool = None
        self._scores, self._start_time = {}, time.monotonic()

    def read_labels(self, stem):
        payloads = [InstancePayload(**each) for each in self.client.get_result(self.ids[stem])["instances"]]
        size_hw = self.truths[stem].size_hw
        return paint_instances(deserialize_instances(payloads, size_hw), size_hw)

    def compute_score(self, *stems):
        """Return the score of these images, or of all."""
        statuses, terms = self._get_statuses(), []
        for stem in stems or self.truths:
            if (key := (stem, statuses[self.ids[stem]]["revision"])) not in self._scores:
                self._scores[key] = self.truths[stem].count_score(self.read_labels(stem))
            terms.append(self._scores[key])
        return np.divide(*np.sum(terms, axis=0))

    def press_key(self, key):
        self.tab.press_keys(key)
        expect(self.tab["#stage.busy"]).to_have_count(0, timeout=5000 * TIMEOUT_SECONDS)
        self.counts["keys"] += 1

    def use_tool(self, tool, points):
        """Click or drag. Add and Cut use the Shift key and the right button instead of their own tools."""
        if (selected_tool := "c" if tool in "ax" else tool) != (self._tool or "c"):
            self.press_key(selected_tool)
        self._tool = selected_tool
        height, width = self.truths[self.stem].size_hw
        positions = [((x + 0.5) / width, (y + 0.5) / height) for x, y in points]
        if tool == "a":
            self.tab.page.keyboard.down("Shift")
        if len(positions) > 1:
            self.tab.drag_pointer(*positions)
        else:
            self.tab.click_image(*positions[0], button="right" if tool == "x" else "left")
        self.tab.page.keyboard.up("Shift")
        self.counts["clicks"] += 1

    def click_objects(self, max_count=None):
        """Click each object that no earlier click has covered."""
        for x, y in self.truths[self.stem].list_objects()[:max_count]:
            if not self.read_labels(self.stem)[y, x]:
                self.use_tool("c", [(x, y)])

    def correct_image(self, target):
        truth, attempts = self.truths[self.stem], self._attempts[self.stem]
        for _ in range(truth.max_corrections):
            if (score := self.compute_score(self.stem)) >= target:
                break
            corrections = truth.iterate_corrections(self.read_labels(self.stem))
            if not (correction := next((each for each in corrections if each not in attempts), None)):
                break
            attempts.append(correction)
            self.use_tool(*correction)
            if self.compute_score(self.stem) < score:
                self.press_key("Control+z")
                wait_until_idle(self.client)
                self.wait_for_image()
        self.counts["corrected images"] = sum(map(bool, self._attempts.values()))

    def wait_for_image(self):
        """Wait until the open image shows its latest result."""
        self.tab.wait_for_image()
        self.stem = Path(self.tab["#image-name"].text_content()).stem
        outlines = [each["outline"] for each in self.client.get_result(self.ids[self.stem])["instances"]]
        self.tab.page.wait_for_function(
            """(outlines) => outlines === [...document.querySelectorAll("#instance-outlines path")]
              .map((path) => path.getAttribute("d")).sort().join("")""",
            arg="".join(sorted(outlines)),
            polling=50,
        )

    def leave_image(self, key):
        name = self.tab["#image-name"].text_content()
        self.press_key(key)
        expect(self.tab["#editor:not([hidden]) #image-name"].get_by_text(name, exact=True)).to_have_count(0)

    def iterate_images(self):
        """Open each image in name order."""
        if self.tab["#editor"].is_visible():
            self.leave_image("Escape")
        self.tab["#tiles .tile"].first.focus()
        self.press_key("Home")
        self.press_key("Enter")
        for index in range(len(self.truths)):
            if index:
                self.leave_image("ArrowRight")
            self.wait_for_image()
            yield

    def print_progress(self, stage):
        cpu_seconds = sum(psutil.Process(self.client.process.pid).cpu_times()[:2])
        times = f"{time.monotonic() - self._start_time:.0f} s elapsed, {cpu_seconds:.0f} server CPU s"
        print(f"{stage}: score {self.compute_score():.3f}, {dict(self.counts)}, {times}", flush=True)

    def _get_statuses(self):
        return self.client.wait_until(lambda _: True)["images"]


def wait_until_idle(client):
    """Wait without a timeout, since a search of the whole set may take minutes."""
    while client.wait_until(lambda _: True)["is_busy"]:
        time.sleep(0.3)


def label_with_examples(user, target, is_dense, max_examples):
    tab, client = user.tab, user.client
    tab["#suggestions .tile"].first.click(timeout=5000 * TIMEOUT_SECONDS)
    user.counts["clicks"] += 1
    user.wait_for_image()
    user.click_objects(MARKED_INSTANCE_COUNT if is_dense else None)
    if is_dense:
        user.press_key("p")
        print(f"completion: F1 {user.compute_score(user.stem):.3f} from {MARKED_INSTANCE_COUNT} clicks")
    user.correct_image(target)
    user.leave_image("Enter")
    wait_until_idle(client)
    user.print_progress("one example")
    expect(tab["#review"]).to_be_enabled()
    user.press_key("r")
    while user.compute_score() < target and tab["#editor"].is_visible():
        user.wait_for_image()
        status = client.wait_until(lambda _: True)
        if status["learns_from_corrections"] and len(status["example_ids"]) == max_examples:
            user.print_progress(f"{max_examples} examples")
            tab["#learn-from-corrections"].click()
            user.counts["clicks"] += 1
        user.correct_image(target)
        user.leave_image("Enter")
        wait_until_idle(client)
    if user.compute_score() < target:
        user.print_progress("reviewed")


def correct_in_passes(user, target):
    for pass_index in range(PASS_COUNT):
        if user.compute_score() >= target:
            return
        for _ in user.iterate_images():
            user.correct_image(target + pass_index * PASS_INCREMENT)
            if user.compute_score() >= target:
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("mask_directories", type=Path, nargs="+")
    parser.add_argument("--instances", action="store_true", help="the masks are instance label images")
    parser.add_argument("--sam-only", action="store_true", help="the baseline")
    parser.add_argument("--max-images", type=int, default=40)
    parser.add_argument("--max-examples", type=int, help="then turn off 'Learn from my corrections'")
    arguments = parser.parse_args()
    truth_type = InstanceTruth if arguments.instances else SemanticTruth
    paths = sorted(path for directory in arguments.mask_directories for path in directory.glob("*.png"))
    truths = {path.stem: truth_type(path) for path in paths[: arguments.max_images]}
    with tempfile.TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        (image_directory := Path(temporary_directory, "images")).mkdir()
        for path in arguments.image_directory.iterdir():
            if path.stem in truths:
                shutil.copy(path, image_directory)
        with start_server_process(image_directory, "-o", Path(temporary_directory, "out")) as client:
            user = SimulatedUser(BrowserTab(browser, client.url), client, truths)
            if arguments.sam_only:
                client.request_json("PATCH", "settings", learns_from_corrections=False)  # Encodes no drafts.
                for _ in user.iterate_images():
                    user.click_objects()
                user.print_progress("one click per object")
            else:
                label_with_examples(user, truth_type.target, arguments.instances, arguments.max_examples)
            correct_in_passes(user, truth_type.target)
            user.print_progress(f"{len(truths)} images, end")


if __name__ == "__main__":
    main()
