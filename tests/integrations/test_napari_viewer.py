"""The plugin in a real, hidden napari viewer, with the `fast` preset."""

import threading
import time

import numpy as np
import pytest
from PIL import Image
from scenes import EXAMPLE_COINS, compute_iou, make_scene

from masklike import Concept

# napari's own models use deprecated features of pydantic.
pytestmark = [pytest.mark.napari, pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")]

SCENES = [
    make_scene((280, 320), 2, 70, 1, coins=EXAMPLE_COINS),
    *(make_scene((280, 320), 2, 70, s) for s in (2, 3)),
]
FRAMES, TRUE_LABELS = (np.stack(arrays) for arrays in zip(*SCENES, strict=True))


@pytest.fixture
def viewer():
    import napari
    from qtpy.QtWidgets import QApplication

    viewer = napari.Viewer(show=False)
    yield viewer
    viewer.close()
    QApplication.processEvents()


@pytest.fixture
def widget(viewer):
    _, widget = viewer.window.add_plugin_dock_widget("masklike", "Segment by example")
    widget.form.preset_box.setCurrentText("fast")
    return widget


def wait_until(predicate):
    from qtpy.QtWidgets import QApplication

    deadline = time.monotonic() + 600
    while not predicate():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.02)


def press_button(widget, text):
    """Press a button, wait for its job, and return the status text."""
    assert widget.buttons[text].isEnabled()
    widget.buttons[text].click()
    wait_until(lambda: widget.job is None)
    return widget.status_label.text()


def add_first_scene(viewer, frames=FRAMES):
    viewer.add_image(frames, rgb=True)
    viewer.dims.set_current_step(0, 0)
    viewer.add_labels(TRUE_LABELS[0])


def test_partly_labeled_rgb_stack_with_scale_translation_and_units(viewer, widget):
    image = viewer.add_image(FRAMES, scale=(3, 0.5, 0.5), translate=(6, 100, -40), units="um", name="coins")
    labels = np.zeros((3, 140, 160), np.uint8)
    labels[0] = TRUE_LABELS[0, ::2, ::2]
    viewer.add_labels(labels, scale=(3000, 1000, 1000), translate=(6000, 100_000, -40_000), units="nm")
    assert press_button(widget, "Learn") == "Learned: object."
    assert press_button(widget, "Segment stack") == "Planes: 3. Objects: 6."
    output = viewer.layers["coins segmented"]
    assert all(compute_iou(a > 0, b > 0) > 0.8 for a, b in zip(output.data, TRUE_LABELS, strict=True))
    assert np.allclose(output.data_to_world((2, 9, 9)), image.data_to_world((2, 9, 9)))
    assert output.units == image.units and len(output.features) == 6
    viewer.dims.set_current_step(0, 2)
    assert press_button(widget, "Segment plane") == "Planes: 1. Objects: 2."
    assert viewer.layers[-1].data.any(axis=(1, 2)).tolist() == [False, False, True]


def test_classes_on_a_rotated_lazy_multiscale_image_with_a_channel_axis(viewer, widget):
    import dask.array

    data = dask.array.from_array(np.moveaxis(FRAMES[:2], 3, 1).astype(np.uint16) * 13)
    grid = {"rotate": 30, "translate": (0, 0, 5, 7)}
    image = viewer.add_image([data, data[..., ::2, ::2]], axis_labels=("t", "c", "y", "x"), **grid)
    viewer.add_labels(np.zeros(data.shape, np.uint8), **grid).data[0, 2] = 5 * (TRUE_LABELS[0] > 0)
    assert widget.form.channel_axis_box.currentData() == 1
    widget.form.values_box.setCurrentText("classes")
    assert press_button(widget, "Learn") == "Learned: 5."
    assert press_button(widget, "Segment stack") == "Planes: 2."
    output = viewer.layers[-1]
    assert all(compute_iou(channel == 5, TRUE_LABELS[1] > 0) > 0.8 for channel in output.data[1])
    assert np.allclose(output.data_to_world((1, 0, 9, 50)), image.data_to_world((1, 0, 9, 50)))


def test_channels_in_separate_layers(viewer, widget):
    viewer.add_image(FRAMES[:2], channel_axis=3, name=["red", "green", "blue"])
    viewer.add_labels(TRUE_LABELS[:1])
    for box, name in zip(widget.form.channel_layer_boxes, ("green", "blue"), strict=True):
        box.setCurrentText(name)
    viewer.layers["green"].name = "renamed"
    assert np.array_equal(widget.form.read_stack().read_plane((1,)).pixels, FRAMES[1])


def test_propagation_in_both_directions(viewer, widget):
    frames, expected = (
        np.stack([np.roll(array[0], 6 * t, 1) for t in range(4)]) for array in (FRAMES, TRUE_LABELS)
    )
    grid = {"scale": (1, 2, 2), "translate": (0, 30, 30)}
    viewer.add_image(frames, **grid)
    viewer.add_labels(np.zeros_like(expected), name="coins", **grid).data[1] = 10 * expected[1]
    assert press_button(widget, "Propagate") == "Planes: 4."
    output = viewer.layers["coins propagated"]
    assert output.scale.tolist() == [1, 2, 2]
    for actual, labels in zip(output.data, expected, strict=True):
        assert all(compute_iou(actual == 10 * value, labels == value) > 0.8 for value in (1, 2))


def test_viewer_responds_during_a_job_and_cancelling_keeps_finished_planes(viewer, widget, monkeypatch):
    from masklike.adapters.napari.planes import PlaneStack

    add_first_scene(viewer)
    press_button(widget, "Learn")
    may_continue, read_values = threading.Event(), PlaneStack.read_values

    def read_values_later(stack, index):
        assert index == (0,) or may_continue.wait(600)
        return read_values(stack, index)

    monkeypatch.setattr(PlaneStack, "read_values", read_values_later)
    widget.buttons["Segment stack"].click()
    try:
        wait_until(lambda: (widget.progress_bar.value(), widget.progress_bar.maximum()) == (1, 3))
        assert [text for text, button in widget.buttons.items() if button.isEnabled()] == ["Cancel"]
        viewer.dims.set_current_step(0, 2)
        viewer.layers.clear()
        widget.buttons["Cancel"].click()
    finally:
        may_continue.set()
    wait_until(lambda: widget.job is None)
    assert widget.status_label.text().startswith("Cancelled.")
    (output,) = viewer.layers
    assert output.name.endswith("(partial)") and output.data[0].any() and not output.data[2].any()


def test_directory_and_saved_concept(viewer, widget, tmp_path, monkeypatch):
    add_first_scene(viewer)
    press_button(widget, "Learn")
    (tmp_path / "in").mkdir()
    Image.fromarray(FRAMES[1]).save(tmp_path / "in/a.png")
    (tmp_path / "in/broken.png").write_bytes(b"")
    directories = iter([str(tmp_path / "in"), str(tmp_path / "out")])
    dialog = "masklike.adapters.napari.widget.QFileDialog"
    monkeypatch.setattr(f"{dialog}.getExistingDirectory", lambda *_: next(directories))
    monkeypatch.setattr(f"{dialog}.getSaveFileName", lambda *_: (str(tmp_path / "coin.masklike"), ""))
    status = press_button(widget, "Segment directory...")
    assert status.startswith("1 found, 0 absent, 1 failed.") and "broken.png" in status
    assert compute_iou(np.asarray(Image.open(tmp_path / "out/masks/a.png")) > 0, TRUE_LABELS[1] > 0) > 0.8
    press_button(widget, "Save concept...")
    assert Concept.load(tmp_path / "coin.masklike").fingerprint == widget.concept.fingerprint


def test_bad_input_is_reported_in_the_widget(viewer, widget):
    assert not widget.buttons["Segment stack"].isEnabled()
    assert "no Image layer" in press_button(widget, "Learn")
    viewer.add_image(FRAMES[0])
    assert "no Labels layer" in press_button(widget, "Learn")
    viewer.add_labels(TRUE_LABELS[0] * 0)
    assert "no label over the image" in press_button(widget, "Learn")
    assert "no planes along that axis" in press_button(widget, "Propagate")
    widget.form.channels_field.setText("red")
    assert "Channels is 'red'" in press_button(widget, "Learn")
    assert len(viewer.layers) == 2


def test_deleting_the_widget_cancels_its_job(viewer):
    from concurrent.futures import CancelledError

    from qtpy.QtCore import QCoreApplication, QEvent

    from masklike.adapters.napari.widget import MasklikeWidget

    widget = MasklikeWidget(viewer)
    widget.form.preset_box.setCurrentText("fast")
    add_first_scene(viewer)
    widget.buttons["Learn"].click()
    job = widget.job
    widget.deleteLater()
    QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert isinstance(job.future.exception(600), CancelledError)
    viewer.add_image(FRAMES[0])  # The deleted form must not receive this event.
