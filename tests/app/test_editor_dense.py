"""Completing an image from a few objects, labeling a rectangle, and images with thousands of objects."""

import numpy as np
from app_support import decode_mask, encode_mask, make_box_mask
from PIL import Image
from playwright.sync_api import expect

from masklike import Segmenter
from masklike.app.serialization import serialize_instances
from masklike.core.result import Instance, Result

COUNT_MUTATED_PATHS = """() => {
  window.mutationCount = 0;
  new MutationObserver((records) => { mutationCount += records.length; }).observe(
    document.getElementById("instance-outlines"), { subtree: true, childList: true, attributes: true });
}"""


def record_examples(monkeypatch):
    """Return the list to which every `Segmenter.learn` call appends its examples."""
    calls, learn = [], Segmenter.learn
    monkeypatch.setattr(
        Segmenter,
        "learn",
        lambda self, examples, **options: calls.append(examples) or learn(self, examples, **options),
    )
    return calls


def predict_boxes(monkeypatch, boxes):
    """Make `Segmenter.segment` return these boxes, in the coordinates of the image that it receives."""

    def segment(self, image, concept, **_):
        size_hw = getattr(image, "size_hw", (48, 64))
        crops = [np.ones((bottom - top, right - left), bool) for left, top, right, bottom in boxes]
        instances = [Instance("object", 0.9, *pair, size_hw) for pair in zip(boxes, crops, strict=True)]
        return Result(size_hw, {"object": 0.9}, tuple(instances))

    monkeypatch.setattr(Segmenter, "segment", segment)


def test_completion_adds_only_the_unmarked_objects_as_one_undo_step(client, open_tab, monkeypatch):
    client.request_json("PATCH", "settings", learns_from_corrections=False)
    marked = [make_box_mask(0, 0, 10, 10), make_box_mask(10, 0, 20, 10)]
    client.save_result(0, *map(encode_mask, marked), accept=False)
    calls = record_examples(monkeypatch)
    predict_boxes(monkeypatch, [(1, 1, 10, 10), (19, 0, 30, 10), (40, 30, 50, 40)])
    tab = open_tab(client)
    tab.open_image(0)
    tab.press_keys("p")
    expect(tab["#instances-title"]).to_have_text("Objects · 4")
    tab.wait_for_edits()
    assert (calls[0][0].instance_labels == marked[0] + 2 * marked[1]).all()
    boxes = [instance["box"] for instance in client.get_result(0)["instances"]]
    assert boxes == [[0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10], [40, 30, 50, 40]]
    tab.press_keys("Control+z")
    expect(tab["#instances-title"]).to_have_text("Objects · 2")


def test_completion_within_a_rectangle_returns_image_coordinates(client, monkeypatch):
    predict_boxes(monkeypatch, [(12, 2, 18, 8)])
    body = {"class_name": "object", "instances": [encode_mask(make_box_mask(20, 10, 28, 18))]}
    proposals = client.request_json("POST", "images/0/completion", region=[20, 10, 60, 40], **body)
    assert (decode_mask(proposals) == make_box_mask(32, 12, 38, 18)).all()
    for region, message in (([40, 0, 60, 9], "Mark a few first"), ([0, 0, 65, 9], "outside")):
        assert message in client.post("images/0/completion", json=body | {"region": region}).json()["detail"]


def test_complete_rectangle_is_the_example_and_the_rest_is_proposed(
    start_app, open_tab, monkeypatch, image_directory
):
    calls, mask = record_examples(monkeypatch), make_box_mask(8, 8, 24, 24)
    predict_boxes(monkeypatch, [(26, 26, 30, 30), (40, 30, 50, 40)])  # Inside and outside the rectangle.
    with start_app() as client:
        client.request_json("PATCH", "settings", learns_from_corrections=False)
        client.save_result(0, encode_mask(mask), accept=False)
        tab = open_tab(client)
        tab.open_image(0)
        tab.press_keys("r")
        tab.drag_pointer((4.5 / 64, 2.5 / 48), (35.5 / 64, 31.5 / 48))
        expect(tab["#accept"]).to_contain_text("Rectangle is complete")
        tab.press_keys("Enter")
        expect(tab["#instances-title"]).to_have_text("Objects · 2")
        tab.wait_for_edits()
        assert client.get_result(0)["status"]["state"] == "draft"  # Not yet labeled outside the rectangle.
        tab.press_keys("Enter")
        tab.wait_for_image("1.png")
    with start_app() as client:
        client.wait_until_idle()
        result = client.get_result(0)
    assert result["example"]["region"] == [4, 2, 36, 32] and result["status"]["state"] == "reviewed"
    assert [instance["box"] for instance in result["instances"]] == [[8, 8, 24, 24], [40, 30, 50, 40]]
    assert calls
    for [example] in calls:
        assert (example.image.pixels == np.array(Image.open(image_directory / "0.png"))[2:32, 4:36]).all()
        assert ((example.instance_labels > 0) == mask[2:32, 4:36]).all()


def test_editing_2000_objects_touches_only_the_changed_elements(client, open_tab):
    client.request_json("PATCH", "settings", learns_from_corrections=False)
    boxes = [(x, y, x + 1, y + 1) for y in range(40) for x in range(50)]
    instances = serialize_instances(
        Instance("object", 1, box, np.ones((1, 1), bool), (48, 64)) for box in boxes
    )
    client.save_result(0, *(instance.model_dump() for instance in instances), accept=False)
    tab = open_tab(client)
    tab.open_image(0)
    expect(tab["#instances-title"]).to_have_text("Objects · 2,000")
    tab.page.evaluate(COUNT_MUTATED_PATHS)
    tab.click_image(25.5 / 64, 30.5 / 48)
    expect(tab["#instances .selected"]).to_have_text("object 1526")
    expect(tab["#instances .selected"]).to_be_in_viewport()
    tab.press_keys("Delete", "+", "f")
    tab.wait_for_edits()
    assert tab.page.evaluate("mutationCount") < 5 and tab["#instances li"].count() < 40
    assert client.get_result(0)["status"]["instance_count"] == 1999
