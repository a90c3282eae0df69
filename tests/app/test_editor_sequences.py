"""Videos and volumes in the editor: the slider, propagation, channels and the intensity window."""

import io
import re
import threading
import time

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from app_support import SIZE_HW, TIMEOUT_SECONDS, encode_mask, make_box_mask
from PIL import Image
from playwright.sync_api import expect
from volume_samples import save_series

from masklike import Segmenter
from masklike.core.cancellation import raise_if_cancelled
from masklike.io.exports import ALL_FORMATS, FORMATS, SEQUENCE_FORMATS, VOLUME_FORMATS

FRAME_COUNT = 9


@pytest.fixture
def image_directory(tmp_path):
    """Write a 16-bit stack, whose frames have the ids 0 to 8, and a two-channel image."""
    (directory := tmp_path / "images").mkdir()
    frames = np.random.default_rng(0).integers(1000, 1100, (FRAME_COUNT, *SIZE_HW), np.uint16)
    frames[:, make_box_mask()] += 2000
    tifffile.imwrite(directory / "a.tif", frames, photometric="minisblack")
    channels = np.stack([frames[0], frames[0, ::-1, ::-1]])
    tifffile.imwrite(directory / "b.tif", channels, imagej=True, metadata={"axes": "CYX"})
    return directory


def wait_for_states(client, index=0):
    """Return the first letter of each frame's state once no propagation is running."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (status := client.request_json("GET", f"images/{index}/sequence"))["is_running"]:
        assert time.monotonic() < deadline
        time.sleep(0.03)
    assert not status["error"]
    return "".join(span["state"][0] * (span["stop"] - span["start"]) for span in status["spans"])


def get_versions(client):
    images = client.wait_until(lambda _: True)["images"][:FRAME_COUNT]
    return np.array([image["version"] for image in images])


def read_display(client, source):
    return np.array(Image.open(io.BytesIO(client.get(source.removeprefix("api/")).content)))


def test_correcting_a_frame_redoes_only_the_range_between_its_neighboring_keyframes(start_app, open_tab):
    with start_app() as client:
        for index in (1, 5):
            client.save_result(index, encode_mask(make_box_mask()), accept=False)
        tab = open_tab(client)
        expect(tab["#tiles .tile"]).to_have_count(2)
        tab.open_image(0)
        expect(tab["#propagate"]).to_contain_text("Propagate to 7 frames")
        tab.press_keys("t")
        expect(tab["#instances .name"]).to_contain_text("object #1")
        assert wait_for_states(client) == "pkpppkppp"
        tab["#frame"].fill("3")
        tab.wait_for_image("a.tif/000003")
        tab.press_keys("e")
        tab.drag_pointer((0.15, 0.1), (0.15, 0.6))
        corrected = client.get_result(3)
    with start_app() as client:
        assert wait_for_states(client) == "pkokokppp"
        versions, tab = get_versions(client), open_tab(client)
        tab.open_image(0)
        expect(tab["#propagate"]).to_contain_text("Propagate to 2 frames")
        tab.press_keys("t")
        expect(tab["#frame-states .outdated"]).to_have_attribute("d", "")
        assert wait_for_states(client) == "pkpkpkppp"
        assert np.flatnonzero(get_versions(client) != versions).tolist() == [2, 4]
        assert client.get_result(3)["instances"] == corrected["instances"]
        tab["#accept-frames"].click()
        expect(tab["#toasts"]).to_contain_text("Accepted 9 frames")
        assert wait_for_states(client) == "k" * FRAME_COUNT and not client.wait_until_idle()["example_ids"]
        tab.press_keys("ArrowRight")
        tab.wait_for_image("b.tif")
        expect(tab["#timeline"]).to_be_hidden()


def test_propagation_keeps_a_concurrent_edit_and_resumes_after_a_stop(client, monkeypatch):
    track_objects, permits, is_blocked = Segmenter.track_objects, threading.Semaphore(0), True

    def track_slowly(*arguments, **options):
        for result in track_objects(*arguments, **options):
            while is_blocked and not permits.acquire(timeout=0.01):
                raise_if_cancelled()
            yield result

    monkeypatch.setattr(Segmenter, "track_objects", track_slowly)
    assert "Mark or accept one" in client.post("images/0/sequence/propagation").json()["detail"]
    assert "not a frame" in client.post(f"images/{FRAME_COUNT}/sequence/propagation").json()["detail"]
    client.save_result(0, encode_mask(make_box_mask()), accept=False)
    client.request_json("POST", "images/0/sequence/propagation")
    assert "is running" in client.post("images/0/sequence/propagation").json()["detail"]
    client.save_result(2, encode_mask(make_box_mask(10, 8, 34, 24)), accept=False)
    permits.release(3)
    client.wait_until(lambda status: status["images"][3]["state"] == "draft")
    client.request_json("DELETE", "images/0/sequence/propagation")
    assert wait_for_states(client) == "kokouuuuu"
    is_blocked = False
    client.request_json("POST", "images/0/sequence/propagation")
    assert wait_for_states(client) == "kpkpppppp"
    [instance] = client.get_result(2)["instances"]
    assert instance["box"] == [10, 8, 34, 24] and instance["track_id"] == 1


def test_time_points_of_a_scan_are_propagated_and_exported(start_app, image_directory, output_directory):
    voxels = np.zeros((*SIZE_HW[::-1], 4, 2), np.int16)
    voxels[8:32, 4:28] = 900
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), image_directory / "c.nii.gz")
    with start_app() as client:
        assert client.request_json("GET", "project")["sequences"] == [[0, 9], [10, 4], [14, 4]]
        client.save_result(15, encode_mask(read_display(client, "images/15/display")[..., 0] > 127))
        client.request_json("POST", "images/15/sequence/propagation")
        assert (wait_for_states(client, 14), wait_for_states(client, 10)) == ("pkpp", "uuuu")
        assert client.request_json("GET", "images/15/levels")["value_range"] == [0, 900]
        assert client.request_json("GET", "project")["formats"] == ALL_FORMATS
        summaries = client.request_json("POST", "exports", formats=[*SEQUENCE_FORMATS, "label-volumes"])
        assert [summary["image_count"] for summary in summaries] == [4] * len(summaries)
    [path] = output_directory.glob("exports/label-volumes/*.nii.gz")
    labels = np.asarray(nibabel.load(path).dataobj)
    assert np.array_equal(labels[..., 1, 1], voxels[..., 1, 1] > 0) and not labels[..., 0].any()


def test_dicom_series_is_exported_as_a_segmentation(start_app, image_directory, output_directory):
    for path in image_directory.iterdir():
        path.unlink()
    save_series(image_directory / "series", np.ones((2, *SIZE_HW), np.int16))
    with start_app() as client:
        assert client.request_json("GET", "project")["formats"] == FORMATS | VOLUME_FORMATS
        client.save_result(1, encode_mask(make_box_mask()))
        client.request_json("POST", "exports", formats=["dicom-seg"])
    [path] = output_directory.glob("exports/dicom-seg/**/*.dcm")
    assert np.count_nonzero(pydicom.dcmread(path).pixel_array) == make_box_mask().sum()


def test_channel_and_window_apply_to_the_display_and_to_clicks(client, open_tab):
    tab = open_tab(client)
    tab.open_image(FRAME_COUNT)
    tab["#levels summary"].click()
    tab["#channel"].select_option("1")
    image = tab["#image-layer img"]
    expect(image).to_have_attribute("src", f"api/images/{FRAME_COUNT}/display?channel=1")
    pixels = read_display(client, image.get_attribute("src"))
    assert pixels[32, 44].min() > 200 and pixels[16, 20].max() < 50
    tab["#level"].press("End")
    expect(image).to_have_attribute("src", re.compile("channel=1&low=.*&high="))
    assert 90 < read_display(client, image.get_attribute("src"))[32, 44, 0] < 140
    expect(tab["#levels-note"]).to_contain_text("--channel 1 --intensity-range")
    with tab.page.expect_request(re.compile(r"/prompt\?channel=1&low=")):
        tab.click_image(0.7, 0.7)
    tab.press_keys("ArrowLeft")  # The stack has no second channel.
    expect(image).to_have_attribute("src", re.compile(r"/0/display\?low="))
    for query in ("channel=2", "channel=-1", "low=5&high=5", "low=nan&high=1"):
        assert client.get(f"images/{FRAME_COUNT}/display?{query}").is_client_error
