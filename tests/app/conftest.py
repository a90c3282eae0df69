import pytest
from app_support import BrowserTab, launch_chromium, start_server_thread, write_images


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "images", [f"{index}.png" for index in range(6)])


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def start_app(image_directory, output_directory, tiny_settings, tmp_path_factory, monkeypatch):
    """Return a function that starts the app, by default with the tiny models."""
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path_factory.getbasetemp() / "app-cache"))
    return lambda settings=tiny_settings, **options: start_server_thread(
        image_directory, output_directory, settings, **options
    )


@pytest.fixture
def client(start_app):
    with start_app() as client:
        client.request_json("PATCH", "settings", threshold=0)  # Randomly initialized models score low.
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """Return a function that opens a tab. Script errors and requests to other URLs fail the test."""
    tabs = []

    def create_tab(client):
        tabs.append(BrowserTab(browser, client.url))
        return tabs[-1]

    yield create_tab
    for tab in tabs:
        tab.page.context.close()
        assert not tab.errors
