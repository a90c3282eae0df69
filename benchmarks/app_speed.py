"""Time the app in Chromium: PYTHONPATH=tests python benchmarks/app_speed.py {click,example,grid} FOLDER

FOLDER holds 100 or more different images with an object in the middle. No image is in the cache at the start.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from app_support import BrowserTab, launch_chromium, start_server_process
from playwright.sync_api import expect

from masklike.batch.discover import find_images
from masklike.core.paths import get_cache_directory

# The first two set `timing` to a promise of the milliseconds from an input to its rendered effect.
TIME_CLICK_TO_MASK = """() => { window.timing = new Promise((done) => {
  addEventListener("pointerup", ({ timeStamp }) => {
    new MutationObserver((_, observer) => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp)));
    }).observe(document.getElementById("instance-outlines"), { childList: true });
  }, { once: true });
})}"""
TIME_ENTER_TO_TILES = """() => { window.timing = new Promise((done) => {
  addEventListener("keydown", ({ timeStamp }) => {
    let wereStale = false;
    new MutationObserver((_, observer) => {
      const areStale = [...document.querySelectorAll("#tiles .stale")].some((tile) => tile.dataset.id < 24);
      if (wereStale && !areStale) {
        observer.disconnect();
        requestAnimationFrame(() => done(performance.now() - timeStamp));
      }
      wereStale ||= areStale;
    }).observe(document.getElementById("tiles"), { subtree: true, attributeFilter: ["class"] });
  }, { once: true });
})}"""
TIME_SCROLL_FRAMES = """async (step) => {
  const times = [];
  while (times.length < 300) {
    document.getElementById("grid").scrollTop += step;
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, index) => time - times[index]);
}"""


def print_percentiles(label, times):
    median, p95, maximum = np.percentile(times, [50, 95, 100])
    print(f"{label}: median {median:.0f} ms, 95th percentile {p95:.0f}, worst {maximum:.0f} of {len(times)}")


def draw_box(tab, index):
    tab.open_image(index)
    time.sleep(0.7)  # Simulated time to view the image.
    tab.drag_pointer((0.2, 0.2), (0.8, 0.8))


def benchmark_click(tab, client):
    tab.open_image(1)
    tab["#editor"].get_by_label("Add a class").click()  # Otherwise a click could select a prediction.
    tab.page.keyboard.type("other\n")
    expect(tab["#editor-classes .selected"]).to_contain_text("other")
    times = []
    for x, y in np.random.default_rng(0).uniform(0.2, 0.8, (16, 2)):
        time.sleep(1.2 + x / 2)  # Longer than the cooldown, so that each click competes with the search.
        tab.page.evaluate(TIME_CLICK_TO_MASK)
        tab.page.mouse.click(*tab.to_viewport(x, y))
        times.append(tab.page.evaluate("timing"))
        tab.press_keys("Delete")
    assert client.request_json("GET", "status")["remaining_count"], (
        "The search ended too soon. Give more images."
    )
    print_percentiles("click to mask", times)


def benchmark_example(tab, client):
    client.wait_until(lambda status: all(image["state"] != "pending" for image in status["images"][:30]))
    times = []
    for index in range(1, 6):
        draw_box(tab, index)
        time.sleep(0.7)  # Simulated time to view the mask.
        tab.page.evaluate(TIME_ENTER_TO_TILES)
        tab.press_keys("Enter")
        expect(tab["#position"]).to_contain_text(f"{index + 2} of")
        tab.press_keys("Escape")
        times.append(tab.page.evaluate("timing"))
    print_percentiles("example to 24 thumbnails", times)


def benchmark_grid(tab, client):
    for label, step in (("wheel", 20), ("scroll bar", 1700)):
        print_percentiles(
            f"frames, by {label}, during the search", tab.page.evaluate(TIME_SCROLL_FRAMES, step)
        )


def main(name, directory):
    with tempfile.TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        work_directory = Path(temporary_directory)
        (work_directory / "cache").mkdir()
        (work_directory / "cache" / "networks").symlink_to(get_cache_directory() / "networks")
        if name == "grid":
            originals, directory = find_images([directory])[:100], work_directory / "images"
            directory.mkdir()
            for index in range(20_000):
                source = originals[index % 100].path
                copy = directory / f"{index:05d}{source.suffix}"
                if index < 100:
                    copy.write_bytes(source.read_bytes())
                else:
                    copy.hardlink_to(copy.with_stem(f"{index % 100:05d}"))
        start = time.monotonic()
        with start_server_process(
            directory,
            "-o",
            work_directory / "out",
            env=os.environ | {"MASKLIKE_CACHE": str(work_directory / "cache")},
        ) as client:
            tab = BrowserTab(browser, client.url)
            print(f"command to grid: {time.monotonic() - start:.1f} s")
            draw_box(tab, 0)
            tab.press_keys("Enter")
            expect(tab["#stop"]).to_be_visible()
            {"click": benchmark_click, "example": benchmark_example, "grid": benchmark_grid}[name](
                tab, client
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
