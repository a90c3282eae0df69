"""Time the editor's frames with 2,000 objects: PYTHONPATH=tests python benchmarks/app_dense.py [FLAGS]

Reports the CPU time of the page's main thread per frame (script, style, layout and paint), which other
processes do not inflate. FLAGS are passed to `masklike app`.
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from app_support import BrowserTab, launch_chromium, start_server_process
from PIL import Image
from playwright.sync_api import expect

from masklike.app.serialization import serialize_instances
from masklike.io.instance_labels import split_instances

ROW_COUNT, COLUMN_COUNT, CELL_SIDE = 40, 50, 40
SAMPLE_COUNT = 30
WAIT_FOR_FRAME = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def draw_labels():
    generator = np.random.default_rng(0)
    labels = np.zeros((ROW_COUNT * CELL_SIDE, COLUMN_COUNT * CELL_SIDE), np.int32)
    for label, position in enumerate(np.ndindex(ROW_COUNT, COLUMN_COUNT), 1):
        center = [round((index + 0.5) * CELL_SIDE) for index in position[::-1]]
        cv2.ellipse(
            labels,
            center,
            generator.integers(12, 20, 2).tolist(),
            generator.uniform(0, 180),
            0,
            360,
            label,
            -1,
        )
    return labels


def measure_steps(tab, label, run_step):
    """Print the main thread's CPU time for each call of `run_step` and the frames that it causes."""
    session = tab.page.context.new_cdp_session(tab.page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    totals = []
    for index in range(SAMPLE_COUNT + 1):
        metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
        totals.append((metrics["ScriptDuration"], metrics["TaskDuration"]))
        run_step(index)
        tab.page.evaluate(WAIT_FOR_FRAME)
    script_ms, task_ms = 1000 * np.diff(totals, axis=0).T
    print(
        f"{label}: script median {np.median(script_ms):.1f} ms, worst {script_ms.max():.1f}; "
        f"main thread median {np.median(task_ms):.1f} ms, worst {task_ms.max():.1f}",
        flush=True,
    )
    session.detach()


def measure_editor(tab):
    mouse, (x, y) = tab.page.mouse, tab.to_viewport(0.3, 0.5)
    positions = [tab.to_viewport((i + 0.5) / COLUMN_COUNT, 5.5 / ROW_COUNT) for i in range(SAMPLE_COUNT + 1)]

    def measure_drag(label, key):
        tab.press_keys(key)
        mouse.move(x, y)
        mouse.down()
        measure_steps(tab, label, lambda index: mouse.move(x + 3 * index, y + index))
        mouse.up()
        tab.wait_for_edits()

    measure_drag("brush", "b")
    tab.press_keys("v")
    measure_steps(tab, "select", lambda index: mouse.click(*positions[index]))
    tab.press_keys("q")
    measure_steps(tab, "delete", lambda index: mouse.click(*positions[index]))
    tab.wait_for_edits()
    measure_steps(tab, "zoom", lambda _: mouse.wheel(0, -20))
    measure_drag("pan", "v")


def main(*flags):
    labels = draw_labels()
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        (image_directory := Path(directory, "images")).mkdir()
        Image.fromarray(np.where(labels > 0, 180, 20).astype(np.uint8)).save(image_directory / "cells.png")
        with start_server_process(image_directory, "-o", Path(directory, "out"), *flags) as client:
            client.request_json("PATCH", "settings", learns_from_corrections=False)
            payloads = serialize_instances(split_instances(labels, "object"))
            client.save_result(0, *(payload.model_dump() for payload in payloads), accept=False)
            tab = BrowserTab(browser, client.url)
            tab.open_image(0)
            expect(tab["#instances-title"]).to_contain_text("2,000")
            client.wait_until_idle()
            measure_editor(tab)


if __name__ == "__main__":
    main(*sys.argv[1:])
