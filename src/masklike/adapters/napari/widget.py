"""The dock widget. It reads the form in the viewer's thread, and runs everything else as a job."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtCore import QCoreApplication, Qt, QTimer
from qtpy.QtWidgets import QFileDialog, QLabel, QProgressBar, QPushButton, QWidget

from masklike.adapters.napari import jobs
from masklike.adapters.napari.form import InputForm
from masklike.adapters.napari.jobs import LabelsOutput, ReportProgress
from masklike.adapters.napari.layers import add_labels_layer, get_grid_options
from masklike.adapters.napari.loading import load_segmenter
from masklike.adapters.napari.worker import BackgroundJob
from masklike.core.concept import Concept
from masklike.core.errors import MasklikeError
from masklike.io.read_options import ReadOptions

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

POLL_INTERVAL_MS = 50


class MasklikeWidget(QWidget):
    """Learns from a Labels layer, and segments or propagates into new Labels layers.

    Attributes:
        form: The inputs.
        buttons: The buttons by their text.
        concept: The concept that was learned last.
        job: The running job, if any.
    """

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.concept: Concept | None = None
        self.job: BackgroundJob | None = None
        self._viewer = napari_viewer
        self._segmenter: Segmenter  # The one that learned `concept`.
        self._on_finish: Callable[[Any, bool], str]
        self.form = InputForm(napari_viewer, self)
        actions = {
            "Learn": self._learn_concept,
            "Segment plane": partial(self._segment_planes, is_whole_stack=False),
            "Segment stack": partial(self._segment_planes, is_whole_stack=True),
            "Propagate": self._propagate_labels,
            "Segment directory...": self._segment_directory,
            "Save concept...": self._save_concept,
            "Cancel": self._cancel_job,
        }
        self.buttons = {text: QPushButton(text) for text in actions}
        for text, button in self.buttons.items():
            button.clicked.connect(lambda *_, action=actions[text]: self._run_action(action))
        self.progress_bar = QProgressBar()
        self.status_label = QLabel("Paint the objects of one plane in a Labels layer, then press Learn.")
        self.status_label.setTextFormat(Qt.TextFormat.PlainText)
        self.status_label.setWordWrap(True)
        for widget in (*self.buttons.values(), self.progress_bar, self.status_label):
            self.form.addRow(widget)
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._poll_job)
        self._update_buttons()

    def _run_action(self, action: Callable[[], None]) -> None:
        try:
            action()
        except MasklikeError as error:
            self.status_label.setText(str(error))

    def _learn_concept(self) -> None:
        stack = self.form.read_stack()
        sampler, has_classes = self.form.read_labels(stack), self.form.values_box.currentText() == "classes"
        preset, channels = self.form.preset_box.currentText(), list(stack.channels)
        if len(channels) == 1:
            reading = ReadOptions(channel=channels[0])
        else:
            reading = ReadOptions(bands=tuple(channel + 1 for channel in channels) or None)

        def learn(report: ReportProgress) -> tuple[Segmenter, Concept]:
            segmenter = copy(load_segmenter(preset))
            segmenter.reading = reading  # For files, and for the concept's `read_with`.
            return segmenter, jobs.learn_concept(segmenter, stack, sampler, has_classes, report)

        def store_concept(value: tuple[Segmenter, Concept], is_complete: bool) -> str:
            if not is_complete:
                return ""
            self._segmenter, self.concept = value
            return f"Learned: {', '.join(value[1].classes)}."

        self._start_job("Learning", learn, store_concept)

    def _segment_planes(self, *, is_whole_stack: bool) -> None:
        assert self.concept is not None
        stack = self.form.read_stack()
        indices = list(np.ndindex(stack.stack_shape)) if is_whole_stack else [stack.get_current_index()]
        output = LabelsOutput(stack)
        function = partial(jobs.segment_planes, self._segmenter, self.concept, stack, indices, output)
        self._start_labels_job("Segmenting", function, output, f"{stack.image.name} segmented")

    def _propagate_labels(self) -> None:
        stack = self.form.read_stack()
        sampler, output = self.form.read_labels(stack), LabelsOutput(stack)
        preset, axis = self.form.preset_box.currentText(), self.form.sequence_axis_box.currentData()
        is_volume = self.form.volume_box.isChecked()

        def propagate_labels(report: ReportProgress) -> None:
            jobs.propagate_labels(load_segmenter(preset), stack, sampler, axis, is_volume, output, report)

        self._start_labels_job("Propagating", propagate_labels, output, f"{sampler.name} propagated")

    def _segment_directory(self) -> None:
        if not (input_directory := QFileDialog.getExistingDirectory(self, "Image directory")):
            return
        if not (output_directory := QFileDialog.getExistingDirectory(self, "Output directory")):
            return
        segmenter, concept, update = self._segmenter, self.concept, self.form.update_box.isChecked()

        def segment(report: ReportProgress) -> Any:
            from masklike.batch.run import segment_folder

            assert concept is not None
            return segment_folder(
                input_directory,
                output_directory,
                segmenter,
                concept,
                update=update,
                on_progress=report,
            )

        def describe_summary(summary: Any, is_complete: bool) -> str:
            if not is_complete:
                return "Select the same directories to resume."
            counts = f"{summary.found:,} found, {summary.absent:,} absent, {summary.failed:,} failed."
            return " ".join([counts, f"Results are in {summary.path}.", *summary.errors[:1]])

        self._start_job("Segmenting", segment, describe_summary)

    def _save_concept(self) -> None:
        assert self.concept is not None
        if path := QFileDialog.getSaveFileName(self, "Save concept", "concept.masklike")[0]:
            self.concept.save(path)
            self.status_label.setText(f"Saved {path}.")

    def _start_labels_job(
        self, description: str, function: Callable[[ReportProgress], None], output: LabelsOutput, name: str
    ) -> None:
        grid_options = get_grid_options(self.form.get_image_layer())

        def add_layer(_: None, is_complete: bool) -> str:
            if output.plane_count:
                add_labels_layer(self._viewer, output, name + " (partial)" * (not is_complete), grid_options)
            objects = f" Objects: {len(output.scores):,}." if output.scores else ""
            return f"Planes: {output.plane_count:,}.{objects}" if output.plane_count else ""

        self._start_job(description, function, add_layer)

    def _start_job(
        self,
        description: str,
        function: Callable[[ReportProgress], Any],
        on_finish: Callable[[Any, bool], str],
    ) -> None:
        """Run `function`. `on_finish` takes its value and whether it completed, and returns a status."""
        self.job = job = BackgroundJob(function)
        self._on_finish = on_finish
        self._exit_signals = self.destroyed, QCoreApplication.instance().aboutToQuit
        self._on_exit = lambda *_: job.request_cancellation()
        for signal in self._exit_signals:
            signal.connect(self._on_exit)
        self.status_label.setText(f"{description}...")
        self._update_buttons()
        self._timer.start(POLL_INTERVAL_MS)

    def _cancel_job(self) -> None:
        if self.job:
            self.job.request_cancellation()
            self.status_label.setText("Cancelling...")

    def _poll_job(self) -> None:
        assert self.job is not None
        finished_count, total_count = self.job.progress
        self.progress_bar.setMaximum(total_count)
        self.progress_bar.setValue(finished_count)
        if not (future := self.job.future).done():
            return
        self._timer.stop()
        for signal in self._exit_signals:
            signal.disconnect(self._on_exit)
        self.job, error = None, future.exception()
        try:
            outcome = self._on_finish(None if error else future.result(), error is None)
        finally:
            self._update_buttons()
        cause = "Cancelled." if isinstance(error, CancelledError) else str(error or "")
        self.status_label.setText(f"{cause} {outcome}".strip())
        if error and not isinstance(error, CancelledError | MasklikeError):
            raise error  # napari shows its traceback.

    def _update_buttons(self) -> None:
        is_idle = self.job is None
        for text, button in self.buttons.items():
            needs_concept = text.startswith(("Segment", "Save"))
            button.setEnabled(is_idle and not (needs_concept and self.concept is None))
        self.buttons["Cancel"].setEnabled(not is_idle)
        self.progress_bar.setVisible(not is_idle)
