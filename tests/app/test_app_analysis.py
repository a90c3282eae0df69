"""Accuracy estimates, the review order, previews of a refit, and defect mode."""

from unittest.mock import patch

from app_outputs import assert_outputs_agree, read_served_results
from app_support import encode_mask, make_box_mask
from playwright.sync_api import expect

from masklike import Concept, Segmenter
from masklike.annotation import concepts, examples
from masklike.annotation.analysis import RANKING_SAMPLE_SIZE, select_candidates
from masklike.annotation.status_index import ImageStatus


def test_accuracy_history_follows_the_examples_across_a_rename_and_a_restart(start_app, open_tab):
    with start_app() as client:
        assert client.add_example(0)["accuracy"] == [{"class_name": "object", "history": []}]
        client.add_example(1)
        with patch.object(Segmenter, "learn", autospec=True, side_effect=Segmenter.learn) as learn:
            [accuracy] = client.add_example(2)["accuracy"]
        [(segmenter, fitted_examples)] = [call.args for call in learn.call_args_list]
        with patch("warnings.warn"):
            expected_iou = segmenter.learn(fitted_examples).validation["object"].iou
        assert accuracy["history"][0][0] == 2 and accuracy["history"][1] == [3, expected_iou]
        client.request_json("PATCH", "classes", name="object", new_name="cat")
    with start_app() as client:
        assert client.wait_until_idle()["accuracy"] == [{**accuracy, "class_name": "cat"}]
        tab = open_tab(client)
        expect(tab["#accuracy b"]).to_have_text(f"{round(100 * expected_iou)}%")
        expect(tab["#accuracy svg path"]).to_have_count(2)
        client.request_json("DELETE", "images/2/example")
        assert client.wait_until_idle()["accuracy"][0]["history"] == accuracy["history"][:1]


def test_review_follows_the_ranking_after_the_drafts(client, open_tab):
    client.save_result(1, encode_mask(make_box_mask()), accept=False)
    client.wait_until_idle()
    with patch.object(Segmenter, "suggest", return_value=[2, 0, 3, 1]) as suggest:
        assert client.add_example()["review_ids"] == [4, 2, 5, 3]
    assert suggest.call_args.kwargs["concept"].classes == ("object",)
    tab = open_tab(client)
    tab.press_keys("r")
    for index in (1, 4, 2):
        tab.wait_for_image(f"{index}.png")
        tab.press_keys("ArrowRight")


def test_ranking_sample_is_bounded_and_skips_clearly_empty_images():
    statuses = [
        ImageStatus(id=index, name="", scores=(index / 1000,), instance_count=int(index >= 500))
        for index in range(1000)
    ]
    indices = select_candidates(statuses, 0.5)
    assert len(indices) == RANKING_SAMPLE_SIZE and 400 < min(indices) < 500 and max(indices) > 900
    assert select_candidates(statuses[:300], 0.5) == []


def test_preview_fits_a_bounded_subset_and_is_replaced_by_the_full_fit(client, output_directory, monkeypatch):
    client.request_json("POST", "classes", name="dog")
    client.save_result(4, encode_mask(make_box_mask(), "dog"), as_example=True)
    for index in range(3):
        client.save_result(index, encode_mask(make_box_mask()), as_example=True)
    client.wait_until_idle()
    monkeypatch.setattr(concepts, "MAX_EXAMPLES_WITHOUT_PREVIEW", 3)
    for name in ("_PREVIEW_OLDEST_COUNT", "_PREVIEW_NEWEST_COUNT"):
        monkeypatch.setattr(examples, name, 1)
    client.request_json("PUT", "visible-images", ids=[5])
    with (
        patch.object(Segmenter, "learn", autospec=True, side_effect=Segmenter.learn) as learn,
        patch.object(Segmenter, "segment", autospec=True, side_effect=Segmenter.segment) as segment,
    ):
        client.add_example(3)
    preview_examples, all_examples = (call.args[1] for call in learn.call_args_list)
    assert [example.image.name for example in preview_examples] == ["0.png", "3.png"] and len(
        all_examples
    ) == 5
    preview, final = (call.args[2] for call in segment.call_args_list)
    assert preview.classes == final.classes == ("object", "dog")
    assert Concept.load(output_directory / "masklike-state/concept.masklike").fingerprint == final.fingerprint


def test_draft_is_encoded_without_a_fit(client):
    client.wait_until_idle()
    with (
        patch.object(Segmenter, "learn") as learn,
        patch.object(Segmenter, "cache_features") as cache_features,
    ):
        client.save_result(0, encode_mask(make_box_mask()), accept=False)
        client.wait_until_idle()
    assert (learn.call_count, cache_features.call_count) == (0, 1)


def test_defect_mode_learns_from_good_images_alone(client, open_tab, output_directory):
    tab = open_tab(client)
    tab["#start-defect-mode"].click()
    for index in (0, 1, 2, 1):
        tab.get_tile(index).click()
    tab["#submit-good-images"].click()
    expect(tab["#overview-classes .name"]).to_have_text("defect")
    expect(tab["#progress-text"]).to_have_text("2 reviewed · 4 to review")
    class_names, results = assert_outputs_agree(client, output_directory)
    assert class_names == ["defect"] and results["0.png"] == results["2.png"] == ("reviewed", [])
    assert results["1.png"][1]

    client.add_example(3, "defect")
    assert "3.png has marked objects" in client.post("good-images", json={"ids": [3]}).json()["detail"]
    for index in (0, 2, 3):
        client.request_json("DELETE", f"images/{index}/example")
    assert read_served_results(client)[1].keys() == {"0.png", "2.png", "3.png"}
