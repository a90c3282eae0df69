"""App projects written in format 1 open without loss."""

from app_support import start_server_thread
from format1_support import EXPECTED, FIXTURES, read_records

from masklike import Concept


def test_app_restores_classes_examples_reviews_and_drafts(project, settings):
    with start_server_thread(project / "app-images", project / "app-output", settings) as client:
        status = client.wait_until_idle()
    assert [list(entry.values()) for entry in status["classes"]] == [
        ["red", "#aa1122"],
        ["blue", "#00c8ff"],
        ["unused", "#ff8c00"],
    ]
    assert (status["example_ids"], status["threshold"], status["learns_from_corrections"]) == (
        [0, 1],
        0.25,
        False,
    )
    states = [image["state"] for image in status["images"]]
    assert states == ["reviewed", "reviewed", "reviewed", "draft", "predicted", "predicted"]
    records = read_records(project / "app-output")
    for name in ("0.png", "1.png", "2.png", "3.png"):
        assert records[name] == EXPECTED["app-output"][name]
    # The digest covers every example, including the rejected instance and the negative image.
    relearned, original = (
        Concept.load(root / "app-output/masklike-state/concept.masklike") for root in (project, FIXTURES)
    )
    assert relearned.examples_digest == original.examples_digest
