"""The overview's filters, table, URL, focus and layout, in headless Chromium."""

import re

import pytest
from app_support import encode_mask, make_box_mask
from PIL import Image
from playwright.sync_api import expect

from masklike.annotation import measurement_table


@pytest.fixture
def drafts(client):
    """Give image i a draft of i squares, whose sides are 4, 6, 8, ... pixels. Image 0 has no result."""
    for index in range(1, 5):
        masks = [make_box_mask(14 * i, 0, 14 * i + 4 + 2 * i, 4 + 2 * i) for i in range(index)]
        client.save_result(index, *map(encode_mask, masks), accept=False)
    return client


def test_filters_select_the_images_to_accept_and_survive_a_reload(drafts, open_tab):
    tab = open_tab(drafts)
    tab["[name=min_count]"].fill("2")
    tab["[name=max_area]"].fill("116")
    tab["#order"].select_option("area")
    tab["#tabs"].get_by_text("To review").click()
    tab.open_image(3)
    expect(tab.page).to_have_url(
        re.compile("#show=to-review&order=area&min_count=2&max_area=116&image=3.png$")
    )
    tab.page.reload()
    tab.wait_for_image("3.png")
    expect(tab["#position"]).to_have_text("1 of 2")
    tab.page.go_back()
    expect(tab["#editor"]).to_be_hidden()
    expect(tab.page).to_have_url(re.compile("max_area=116$"))
    tab["#accept-shown"].press("Enter")
    expect(tab["#no-tiles"]).to_be_visible()
    expect(tab["#undo-accept"]).to_be_visible()
    expect(tab["#filters :focus"]).to_have_count(1)
    states = [image["state"] for image in drafts.wait_until_idle()["images"]]
    assert states == ["pending", "draft", "reviewed", "reviewed", "draft", "pending"]
    tab.page.goto(f"{drafts.url}#image=5.png&order=unknown&min_area=x")
    tab.wait_for_image("5.png")
    expect(tab["#position"]).to_have_text("6 of 6")


def test_table_sorts_pages_and_opens_objects(drafts, open_tab, monkeypatch):
    monkeypatch.setattr(measurement_table, "PAGE_SIZE", 4)
    tab = open_tab(drafts)
    tab["#view"].select_option("objects")
    expect(tab["#measurements-note"]).to_have_text("Objects 1 to 4 of 10")
    areas = tab["#measurements-body td:nth-child(4)"]
    for _ in range(2):
        tab["#measurements-head"].get_by_text("Perimeter").click()
    expect(areas).to_have_text(["100", "64", "64", "36"])
    tab["#next-page"].click()
    expect(areas).to_have_text(["36", "36", "16", "16"])
    tab["[name=min_area]"].fill("60")
    expect(areas).to_have_text(["100", "64", "64"])
    tab["#measurements-body button"].first.click()
    tab.wait_for_image("4.png")
    expect(tab["#instances .selected"]).to_contain_text("object 4")
    tab.press_keys("Delete", "Escape")
    expect(areas).to_have_text(["64", "64"])

    monkeypatch.setattr(measurement_table, "MAX_MEASURED_OBJECTS", 1)
    response = drafts.post("measurements", json={"ids": [4], "column": "solidity"})
    assert "Cannot sort by solidity 3 objects" in response.json()["detail"]


def test_mask_edited_in_another_program_appears_on_return(drafts, open_tab, output_directory):
    tab = open_tab(drafts)
    outline = tab.get_tile(2).locator(".outlines path")
    expect(outline).to_have_attribute("d", re.compile("^M[^M]*M[^M]*$"))
    drafts.wait_until_idle()
    Image.fromarray(make_box_mask()).save(output_directory / "masks/2.png")
    tab.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(outline).to_have_attribute("d", re.compile("^M8 8[^M]*$"))
    drafts.wait_until_idle()
    assert "2.png,object,found,1.0,1,384,edited" in (output_directory / "results.csv").read_text("utf-8")


def test_focus_stays_near_a_control_that_disappears(client, open_tab):
    for name in ("cat", "dog"):
        client.request_json("POST", "classes", name=name)
    client.add_example()
    tab = open_tab(client)
    tab["#overview-classes .name"].last.press("Enter")
    tab.page.keyboard.type("fox\n")
    expect(tab["#overview-classes button.name"]).to_have_text(["object", "cat", "fox"])
    expect(tab["#overview-classes :focus"]).to_have_count(1)
    tab["#overview-classes .name"].last.focus()
    tab.page.get_by_label("Remove fox").first.press("Enter")
    expect(tab["#overview-classes .name"]).to_have_count(2)
    expect(tab["#overview-classes :focus"]).to_have_count(1)
    tab["#examples .remove"].press("Enter")
    expect(tab["#examples .tile"]).to_have_count(0)
    expect(tab["#overview :focus"]).to_have_count(1)


def test_controls_fit_a_window_of_800_pixels(drafts, open_tab):
    find_clipped_controls = """(root) => [...document.querySelectorAll(`${root} :is(button, input, select)`)]
      .filter((control) => control.checkVisibility() && !control.closest("table"))
      .filter((x) => x.getBoundingClientRect().right > innerWidth || x.scrollWidth > x.clientWidth + 8)
      .map((control) => control.outerHTML)"""
    drafts.request_json("POST", "classes", name="a class with a very long name " * 3)
    tab = open_tab(drafts)
    tab.page.set_viewport_size({"width": 800, "height": 600})
    for action in (lambda: None, drafts.add_example, lambda: tab["#view"].select_option("objects")):
        action()
        # The grid lays its tiles out a frame after a resize.
        drafts.wait_until(lambda _: tab.page.evaluate(find_clipped_controls, "#overview") == [])
    for selector in ("#export", "#import", "#overview-help", "#overview-classes [aria-label^=Reorder]"):
        tab[selector].click()
        assert tab.page.evaluate(find_clipped_controls, "dialog[open]") == []
        assert tab["dialog[open]"].evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")
        tab.press_keys("Escape")
