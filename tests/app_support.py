"""Server, HTTP client and browser drivers shared by the app's tests and benchmarks."""

import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from masklike.app.serialization import InstancePayload, deserialize_instances, serialize_instances
from masklike.app.server import open_server
from masklike.core.result import Instance, Result
from masklike.io.read_options import ReadOptions

TIMEOUT_SECONDS = 240  # The first use of a real preset downloads and converts it.
SIZE_HW = (48, 64)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
expect.set_options(timeout=30_000)


def write_images(directory, names):
    for seed, name in enumerate(names):
        blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(blocks.repeat(16, 0).repeat(16, 1)).save(directory / name, "PNG")
    return directory


def make_box_mask(left=8, top=8, right=32, bottom=24):
    mask = np.zeros(SIZE_HW, bool)
    mask[top:bottom, left:right] = True
    return mask


def encode_mask(mask, class_name="object"):
    return serialize_instances([Instance.from_mask(mask, class_name, 1)])[0].model_dump()


def decode_mask(payloads, size_hw=SIZE_HW):
    instances = deserialize_instances([InstancePayload(**payload) for payload in payloads], size_hw)
    return Result(size_hw, {}, tuple(instances)).mask


def read_saved_mask(output_directory, stem):
    return np.array(Image.open(output_directory / "masks" / f"{stem}.png")) > 0


class ApiClient(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=f"{url}api/", timeout=TIMEOUT_SECONDS, trust_env=False)
        self.url = url

    def request_json(self, method, path, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def wait_until(self, predicate):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            status = self.request_json("GET", "status")
            status["images"].sort(key=lambda image: image["id"])
            if predicate(status):
                return status
            assert not status["error"] and time.monotonic() < deadline, status
            time.sleep(0.03)

    def wait_until_idle(self):
        return self.wait_until(lambda status: not status["is_busy"] and status["phase"] == "ready")

    def get_result(self, index):
        return self.request_json("GET", f"images/{index}/result")

    def save_result(self, index, *instances, accept=True, **fields):
        version = self.get_result(index)["status"]["version"]
        return self.request_json(
            "PUT", f"images/{index}/result", version=version, instances=instances, accept=accept, **fields
        )

    def add_example(self, index=0, class_name="object"):
        self.save_result(index, encode_mask(make_box_mask(), class_name), as_example=True)
        return self.wait_until_idle()


@contextmanager
def start_server_thread(image_directory, output_directory, settings, read_options=ReadOptions(), **options):
    with open_server(image_directory, output_directory, settings, read_options, **options) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with ApiClient(server.auth.url) as client:
                client.launch_url = server.auth.launch_url
                client.session = server.auth._app.state.session
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def start_server_process(*arguments, env=None):
    command = [sys.executable, "-m", "masklike", "app", *map(str, arguments), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            with ApiClient(process.stdout.readline().strip()) as client:
                client.process = process
                yield client
        finally:
            process.terminate()


@contextmanager
def launch_chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


class BrowserTab:
    """A page object for the app. Coordinates are fractions of the open image's width and height."""

    def __init__(self, browser, url, fragment=""):
        self.page = browser.new_page(
            viewport={"width": 1366, "height": 768}, permissions=["clipboard-read", "clipboard-write"]
        )
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on(
            "console", lambda line: "Content Security" in line.text and self.errors.append(line.text)
        )
        self.page.on(
            "request", lambda request: request.url.startswith(url) or self.errors.append(request.url)
        )
        self.page.goto(url + fragment)
        expect(self["#tiles .tile"].first).to_be_visible()

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def get_tile(self, index):
        return self[f'#tiles .tile[data-id="{index}"]']

    def open_image(self, index):
        self.get_tile(index).click()
        self.wait_for_image()

    def wait_for_image(self, name=None):
        if name:
            expect(self["#image-name"]).to_have_text(name)
        expect(self["#image-layer img"]).to_be_visible()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def to_viewport(self, x, y):
        box = self["#image-layer img"].bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def click_image(self, x, y, **options):
        self.page.mouse.click(*self.to_viewport(x, y), **options)
        self.wait_for_edits()

    def drag_pointer(self, start, end):
        mouse, end = self.page.mouse, self.to_viewport(*end)
        mouse.move(*self.to_viewport(*start))
        mouse.down()
        mouse.move(*end, steps=3)
        mouse.up()
        self.wait_for_edits()

    def wait_for_edits(self):
        expect(self["#stage.busy"]).to_have_count(0)
