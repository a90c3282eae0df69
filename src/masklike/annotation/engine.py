"""The background thread that loads the models, refits the concept and runs imports and exports serially."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from masklike.annotation.analysis import BackgroundAnalysis
from masklike.annotation.concepts import BoundConcept, ConceptManager
from masklike.annotation.reports import ReportWriter
from masklike.annotation.search import BackgroundSearch, report_error
from masklike.annotation.workspace import Workspace
from masklike.batch.job import Job
from masklike.core.cancellation import cancel_on
from masklike.core.errors import MasklikeError
from masklike.core.example import Example
from masklike.core.result import Instance, Result
from masklike.core.sampling import sample_evenly
from masklike.models.checkpoints import find_local_directory
from masklike.storage.run_config import hash_search_config

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

Phase = Literal["downloading", "loading", "suggesting", "learning", "ready"]

_SUGGESTION_COUNT, _SUGGESTION_SAMPLE_SIZE = 3, 24
_POLL_INTERVAL_SECONDS = 0.25


class AnnotationEngine:
    """Keeps the job consistent with the workspace's examples, classes and threshold.

    Attributes:
        job: The job that the store is set to. The search receives it once the models are loaded.
        error: Why the models or the examples cannot be used.
        config_hash: The `ImageStatus.config_hash` of up-to-date predictions; empty if there is no concept.
        suggested_indices: Representative images to annotate first.
        downloads: The checkpoints that are being downloaded.
    """

    def __init__(self, workspace: Workspace, segmenter: Segmenter) -> None:
        self.workspace, self.segmenter = workspace, segmenter
        checkpoints = [network.checkpoint for network in segmenter.networks]
        self.downloads = [each.source for each in checkpoints if not find_local_directory(each)]
        self.phase: Phase = "downloading" if self.downloads else "loading"
        self.job: Job | None = None
        self.error = ""
        self.suggested_indices: list[int] = []
        self.concepts = ConceptManager(workspace, segmenter)
        self.supports_negatives = self.concepts.supports_negatives
        run_config = workspace.run_folder.run_config
        self.config_hash = hash_search_config(run_config) if run_config else ""
        self._concept = self.concepts.get_concept()
        self._fitted_revision: int | None = None
        self._previewed_revision: int | None = None
        self._outdated = threading.Event()  # Set when the examples of the running fit have changed.
        self._job_inputs: object = None
        self._render_inputs: object = None
        self._is_loaded = self._is_closed = False
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.search = BackgroundSearch(workspace, segmenter.workers)
        self.analysis = BackgroundAnalysis(workspace, segmenter, self.concepts, self.search)
        workspace.write_callbacks.append(self.search.requeue_image)
        self.update_job()
        self.reports = ReportWriter(workspace, self.search)
        self._thread = threading.Thread(target=self._run_event_loop, daemon=True)
        self._thread.start()

    @property
    def threshold(self) -> float:
        """The user's threshold if set, otherwise that of the learned concept or of the earlier run."""
        if (threshold := self.workspace.state.threshold) is not None:
            return threshold
        if self._concept and not self.concepts.is_run_concept(self._concept):
            return self._concept.concept.min_score
        return 0.5 if self.concepts.options.min_score is None else self.concepts.options.min_score

    @property
    def is_busy(self) -> bool:
        """Whether a refit, a prediction or a file is outstanding. Checked in the order of those stages."""
        needs_refit = not self.error and self._fitted_revision != self.workspace.examples_revision
        return needs_refit or self.search.is_busy or self.reports.is_pending or self.analysis.is_busy

    def request_update(self) -> None:
        """Apply the threshold and classes now, and queue a refit that skips the cooldown after an edit."""

        def update() -> None:
            with self.search.pause():  # Prevents tasks from starting with the outdated concept.
                self.search.cancel_cooldown()
                if self._is_loaded and not (self.error or self._is_closed):
                    self._refit_concept()

        if self._previewed_revision != self.workspace.examples_revision:
            self._outdated.set()
        self.update_job()
        self._callbacks.put(update)

    def update_job(self) -> None:
        """Start a job for the latest concept, threshold and classes, if any has changed. Learns nothing."""
        workspace, classes = self.workspace, self.workspace.run_folder.store.classes
        with workspace.lock:
            previous, self._concept = self._concept, self.concepts.get_concept()
            inputs = self._concept and self._concept.concept, self.threshold, workspace.has_examples
            if inputs != self._job_inputs:
                self._start_job(previous)
            render_inputs = self.threshold, classes.active_names, classes.colors, self.job is None
            job = self.job if self._is_loaded else None
            if render_inputs != self._render_inputs or job is not self.search.job:
                self.search.set_job(job, self.config_hash, refresh_all=render_inputs != self._render_inputs)
            self._job_inputs, self._render_inputs = inputs, render_inputs

    def precompute_features(self, image_index: int, instances: Sequence[Instance]) -> None:
        """Queue the encoding of a draft, so that its features are cached when the user accepts it."""
        mask = Result(instances[0].size_hw, {}, tuple(instances)).mask

        def encode_example() -> None:
            with suppress(MasklikeError), self.search.pause():
                self.segmenter.cache_features([Example(self.workspace.items[image_index].source, mask)])

        self._callbacks.put(encode_example)

    def resume_search(self) -> None:
        """Continue after a stop, or retry after an error."""
        self.error = ""
        self.search.set_stopped(False)
        self.request_update()

    def run_exclusive[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the engine's thread, where the concept is up to date and is not refitted."""
        future: Future[T] = Future()

        def resolve_future() -> None:
            try:
                if self._is_loaded and not self.error:
                    self._refit_concept(allows_preview=False)
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._callbacks.put(resolve_future)
        try:
            return future.result()
        finally:
            self.update_job()

    def close(self) -> None:
        """Stop all background work, and bring the files into agreement with the results."""
        self.update_job()
        with self.workspace.lock:
            self._is_closed = True
        self._outdated.set()
        self._callbacks.put(lambda: None)
        self.analysis.close()
        self.search.close()
        self.reports.close()
        self._thread.join(timeout=5)  # A running download or fit must not block the exit.

    def _start_job(self, previous: BoundConcept | None) -> None:
        """Set the store to a job for the current concept. `previous` is the concept before that."""
        workspace, current = self.workspace, self._concept
        run_folder, old_config = workspace.run_folder, workspace.run_folder.run_config
        if not current:
            self.job = None
            if old_config and not workspace.has_examples:  # Otherwise the results stay until the first fit.
                with workspace.write_results():
                    run_folder.store.predictions.set_run_config(None, is_interactive=True)
                self.config_hash, self._render_inputs = "", None
            return
        job = Job(self.segmenter, current.concept, replace(self.concepts.options, min_score=self.threshold))
        is_same_fit = old_config and previous and current.is_renamed_from(previous, old_config["concept"])
        config_hash = self.config_hash if is_same_fit else hash_search_config(job.run_config)
        workspace.status_index.register_run_config(job.run_config, config_hash)
        if job.run_config != old_config or not run_folder.store.predictions.is_interactive:
            with workspace.write_results():
                if old_config and is_same_fit and old_config["concept"] != job.run_config["concept"]:
                    run_folder.store.predictions.transfer_predictions(old_config, job.run_config)
                run_folder.start_job(job, is_interactive=True)
        self.job, self.config_hash = job, config_hash

    def _run_event_loop(self) -> None:
        suggestion_steps = self._suggest_images()
        while not self._is_closed:
            try:
                is_idle = self.phase == "ready" or self.error or self.search.is_paused
                with suppress(queue.Empty):
                    self._callbacks.get(timeout=_POLL_INTERVAL_SECONDS if is_idle else 0)()
                if self._is_closed or self.error or (self._is_loaded and self.search.is_paused):
                    continue
                if not self._is_loaded:
                    self._load_models()
                self._refit_concept()
                is_suggesting = not self.config_hash and next(suggestion_steps, False)
                self.phase = "suggesting" if is_suggesting else "ready"
            except Exception as error:
                self.error = report_error(error)

    def _load_models(self) -> None:
        """Run SAM and the encoder once, so that the first click and the first example are fast."""
        pixels = np.zeros((64, 64, 3), np.uint8)
        self.segmenter.prompt(pixels, clicks=[(32, 32)])
        self.segmenter.suggest([pixels], 1)
        self.downloads, self._is_loaded = [], True

    def _refit_concept(self, *, allows_preview: bool = True) -> None:
        """Learn the concept again if the examples have changed, and update the job.

        With many examples, a preview concept updates the visible images first. A later call replaces it.
        """
        revision = self.workspace.examples_revision
        has_preview = revision == self._previewed_revision
        if revision == self._fitted_revision or (
            has_preview and allows_preview and self.search.has_visible_tasks
        ):
            self._apply_concept()
            return
        examples = self.concepts.read_changed_examples()
        with self.search.pause() if examples else nullcontext():
            self._outdated = outdated = threading.Event()
            previous_phase, self.phase = self.phase, "learning" if examples else self.phase
            try:
                if examples and allows_preview and not has_preview and self.concepts.fit_preview(examples):
                    self._previewed_revision = revision
                    self._apply_concept()
                    return
                # Only a fit that follows a preview is cancelled, so frequent edits cannot starve the updates.
                with cancel_on(outdated) if has_preview and allows_preview else nullcontext():
                    if examples:
                        self.concepts.fit_concept(examples)
            except CancelledError:
                return
            finally:
                self.phase = previous_phase
            self._apply_concept(is_final=True)
        self._fitted_revision = revision

    def _apply_concept(self, *, is_final: bool = False) -> None:
        with self.workspace.lock:
            if not self._is_closed:
                self.update_job()
                if is_final:
                    self.analysis.restart_analysis(self._concept)

    def _suggest_images(self) -> Iterator[bool]:
        """Yield True before encoding each sampled image, and set `suggested_indices` after the last.

        The event loop advances one step at a time, so that a click waits for at most one image.
        """
        items, readable = self.workspace.items, []
        for index in sample_evenly(range(len(items)), _SUGGESTION_SAMPLE_SIZE):
            yield True
            readable += [index for _ in self.segmenter.suggest([items[index].source], 1)]
        selected = self.segmenter.suggest([items[index].source for index in readable], _SUGGESTION_COUNT)
        self.suggested_indices = [readable[position] for position in selected]
