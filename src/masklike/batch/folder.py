"""Read and write an output directory: the operations that the command, the library and the app share."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from masklike.batch.job import Job, Outcome, Task
from masklike.core.atomic import write_atomic
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, MasklikeWarning, OutputError
from masklike.core.result import Result
from masklike.io.exports.rasters import OVERLAY_SIDE, encode_mask_png, encode_overlay_jpeg
from masklike.io.exports.record import Record
from masklike.io.images import count_frames, read_image
from masklike.io.read_options import ReadOptions
from masklike.io.volumes import is_volume
from masklike.storage import files, layout
from masklike.storage.database import open_locked_database
from masklike.storage.entry import ResultEntry
from masklike.storage.fingerprint import FileFingerprint
from masklike.storage.items import ImageItem
from masklike.storage.layout import MASKS, OVERLAYS
from masklike.storage.migration import open_store
from masklike.storage.run_config import RunConfig, describe_difference, hash_search_config
from masklike.storage.store import Source, hash_render_inputs

# Predictions are committed in batches, because a commit waits for the disk several times.
MAX_UNCOMMITTED_RESULTS = 128  # At the time an image is decoded.
_MAX_BATCH_SECONDS, _MAX_BATCH_BYTES = 0.5, 32 << 20


class RunFolder:
    """An output directory, locked against other processes until it is closed. Thread-safe.

    Use it as a context manager. Reading results requires neither PyTorch nor the images. Opening a format 1
    directory migrates it. A read-only directory is read through a temporary copy of its database.

    Args:
        path: The output directory of `segment_folder`, `masklike segment` or `masklike app`.
        create: Initialize the directory if it holds no run.

    Attributes:
        path: The output directory.
        state_directory: The subdirectory that holds masklike's internal state.
        concept_path: The saved concept that produced the results.

    Raises:
        InputError: `path` holds no run and `create` is false.
        OutputError: The directory is locked, unwritable, corrupt or of a newer format, or it holds no run
            but has files that a run would overwrite.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.path = Path(path)
        self.state_directory = self.path / layout.STATE
        self.concept_path = self.state_directory / layout.CONCEPT
        self._uncommitted_count, self._flush_time, self._is_in_transaction = 0, 0.0, False
        with ExitStack() as stack, files.convert_os_errors(self.path):
            if not any((self.state_directory / n).is_file() for n in (layout.DATABASE, layout.FORMAT_MARKER)):
                self._check_can_create(create)
                self.state_directory.mkdir(parents=True, exist_ok=True)
            subdirectories = [layout.STATE, layout.EXPORTS, *layout.SUFFIXES]
            self._database = stack.enter_context(
                open_locked_database(self.path, layout.DATABASE, subdirectories, create=create)
            )
            self.store = open_store(self._database, self.path)
            with self.transaction():  # Its end completes the file operations that a crash interrupted.
                if not (self.path / MASKS).is_dir():  # Moved or offline, which is no request to revert edits.
                    self.store.forget_edited_files()
            stack.callback(self.flush)
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        """Commit any remaining results, and release the lock on the directory."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of the masks and of results.csv, in the order of their class numbers."""
        return self.store.classes.active_names

    @property
    def class_definitions(self) -> tuple[ClassDefinition, ...]:
        """Every class in order, even if unused, with its imported ID and color. Pass it to `export`."""
        return self.store.classes.definitions

    @property
    def run_config(self) -> RunConfig | None:
        """The configuration of the current job, or None if no job has been started."""
        return deepcopy(self.store.predictions.run_config)

    @property
    def reading(self) -> ReadOptions:
        """The options that the images were decoded with."""
        return ReadOptions(**self._database.get_setting("reading", {}))

    @property
    def items(self) -> list[ImageItem]:
        """The images, including missing ones, sorted by name."""
        return list(self.store.iterate_items())

    def records(self) -> Iterator[Record]:
        """Iterate over the results in order of image name, loading one at a time.

        Yields:
            A `Record` with the image's `name`, `source` and `result`, even if the image is now unreadable.
            Images without a current result are skipped, with a warning if they have an unusable annotation.

        Raises:
            OutputError: A file in the output directory cannot be read.
        """
        for item in self.store.iterate_items():
            entry = self._get_current_entry(self.store.load_source(item))
            if entry and entry.error:
                warnings.warn(f"Skipped {item.name}: {entry.error}", MasklikeWarning, stacklevel=2)
            elif entry:
                result = entry.with_classes(self.classes).to_result()
                yield Record(item.name, item.stem, item.source, result, entry.spacing_xy_mm)

    def get_entry(self, item: ImageItem, *, stale: bool = False) -> ResultEntry | None:
        """Return an image's annotation, else its prediction, with any error; or None if it is pending.

        With `stale`, also return a prediction of an earlier job or for an earlier version of the image.
        If the app started the current job, a prediction of an earlier job is returned in any case.
        """
        source = self.store.load_source(item)
        entry = self._get_current_entry(source)
        if source.error or source.is_missing:
            entry = entry or self._resolve_classes(source.entry or ResultEntry())
            error = entry.error or ("" if source.is_missing else source.error)
            return replace(entry, error=error, is_missing=source.is_missing)
        return entry or (self._resolve_classes(source.entry) if stale and source.entry else None)

    def is_complete(self, item: ImageItem, *, overlay: bool = False) -> bool:
        """Return whether an image's result, mask and any overlay are up to date. `overlay` requires one."""
        source = self.store.load_source(item)
        entry, fingerprint = source.entry, source.fingerprint
        if source.error or not entry or not (fingerprint and fingerprint.matches(source.path)):
            return False
        if entry.origin == "model" and entry.job != self.store.predictions.job_digest:
            return False
        inputs = hash_render_inputs(fingerprint, self._resolve_classes(entry).with_classes(self.classes))
        return source.mask.inputs == inputs and not self._needs_overlay(item, inputs, overlay)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Apply all of the block's changes or none. They are durable when the outermost block ends."""
        with self._database.lock:
            is_nested, self._is_in_transaction = self._is_in_transaction, True
            try:
                with self._database.transaction():
                    yield
            finally:
                self._is_in_transaction = is_nested
            self.flush()

    def flush(self) -> None:
        """Commit the results so far and write their files. Within `transaction`, this waits for its end."""
        with self._database.lock:
            if not self._is_in_transaction:
                self.store.artifacts.flush()
                self._uncommitted_count, self._flush_time = 0, time.monotonic()

    def add_images(self, listing: Sequence[ImageItem], reading: ReadOptions | None = None) -> list[ImageItem]:
        """Register the output of `find_images`. Return the items with their final names and stems.

        Raises:
            OutputError: `reading`, the options of the listing, selects another page of an annotated file.
        """
        if reading and reading.page != self.reading.page:
            self._check_no_page_is_annotated(reading.page)
        if reading:
            self._check_same_slices(reading)
        with self.transaction():
            if reading and not self.run_config:  # The app can store reviews before its first job.
                self._database.set_setting("reading", asdict(reading))
            items, renamed_items = self.store.add_items(listing)
        for item in renamed_items:
            self.update_result(item)
        self.flush()
        return items

    def check_job(self, job: Job, *, ignore_concept: bool = False) -> None:
        """Raise `OutputError` if the stored results' configuration differs in more than `min_score`."""
        old, new = self.run_config, job.run_config
        if old and ignore_concept:
            new = {**new, "concept": old["concept"]}
        if old and hash_search_config(old) != hash_search_config(new) and self.store.has_results():
            raise OutputError(
                f"{self.path} holds results made with {describe_difference(old, new)}. Pass --update "
                "(update=True) to recompute them and keep reviewed and edited results, revert that change, "
                "or choose another output directory."
            )

    def start_job(self, job: Job, *, is_interactive: bool = False) -> None:
        """Make `job` the current job, and other predictions stale. Annotations are always kept.

        A new concept reorders the classes, and removes those that neither it nor an annotation has.
        With `is_interactive`, the classes stay, and so does each stale prediction until it is replaced.
        """
        classes, concept = self.store.classes, job.concept
        with self.transaction():
            if not is_interactive and (self.run_config or {}).get("concept") != job.run_config["concept"]:
                annotated_names = self.store.find_annotated_classes()
                extra_names = [name for name in self.classes if name in annotated_names]
                names = dict.fromkeys([*(each.name for each in concept.class_definitions), *extra_names])
                classes.set_definitions(list(map(classes.get_definition, names)))
                classes.merge_definitions(concept.class_definitions)
                classes.set_active([*concept.classes, *extra_names])
            elif not (is_interactive or self.store.predictions.is_interactive):
                classes.merge_definitions(concept.class_definitions)
            classes.activate_classes(concept.classes)
            self.store.predictions.set_run_config(job.run_config, is_interactive=is_interactive)
            self._database.set_setting("reading", asdict(job.segmenter.reading))
            write_atomic(self.concept_path, concept.to_bytes(), durable=True)

    def update_result(
        self, item: ImageItem, process: Callable[[Task], Outcome] | None = None, *, overlay: bool = False
    ) -> None:
        """Bring an image's result and files up to date with the current job. `flush` makes that durable.

        Args:
            item: The image.
            process: Called only if inference or an overlay is needed. If None, both are omitted.
            overlay: Write an overlay even if the image has none yet.
        """
        with self._database.lock:
            source = self.store.load_source(item)
            job_digest, classes, colors = job_state = self._get_job_state()
        # Fingerprint before decoding, so that the next run detects a file that changes in between.
        fingerprint, error = _read_fingerprint(source)
        is_retry = process is not None  # Otherwise an earlier read error stays.
        if not fingerprint or (source.annotation and (source.annotation.error or source.is_image_modified())):
            fingerprint, process = source.fingerprint, None
        with self._database.lock:
            if job_state != self._get_job_state():
                return  # Whoever changes the job or the classes updates every image afterward.
            entry = source.annotation or self._find_prediction(source, fingerprint)
            if entry and not entry.error:
                entry = self._resolve_classes(entry).with_classes(classes)
            last_prediction = None if entry else self._find_last_prediction(source, classes)
        needs_overlay = self._needs_overlay(item, hash_render_inputs(fingerprint, entry), overlay)
        prediction, contents = None, dict[str, bytes]()
        if process and (needs_overlay or not entry):
            if self._uncommitted_count >= MAX_UNCOMMITTED_RESULTS:
                self.flush()
            outcome, contents = process(Task(item, entry, classes, needs_overlay, colors=colors))
            if not entry and (outcome.job != job_digest or not outcome.scores.keys() <= set(classes)):
                return  # `process` belongs to a superseded job.
            if not (error := outcome.error) and not entry:
                prediction, entry = outcome, outcome.with_classes(classes)
        if not entry:
            entry, fingerprint = last_prediction, source.fingerprint
        if entry and MASKS not in contents and source.mask.inputs != hash_render_inputs(fingerprint, entry):
            contents[MASKS] = self._encode_mask(source, entry)
        with self._database.lock:
            current = self.store.load_source(item)
            if job_state != self._get_job_state() or current.annotation != source.annotation:
                return  # A newer job, a class change, a review or an edit has superseded this result.
            if not prediction and current.rendered != source.rendered and current.entry:
                return  # Another thread has just stored a result.
            with self._database.transaction():
                if prediction and fingerprint:
                    self.store.predictions.add_prediction(fingerprint.sha256, item.frame, prediction)
                if entry:
                    self.store.stage_outputs(current, fingerprint, entry, contents)
                elif current.entry:
                    self.store.clear_result(current)
                if error != current.error and (error or is_retry):
                    self.store.set_error(item, error)
            self._uncommitted_count += 1
            is_due = time.monotonic() - self._flush_time > _MAX_BATCH_SECONDS
            if is_due or self.store.artifacts.staged_bytes > _MAX_BATCH_BYTES:
                self.flush()

    def restore_overlay(self, item: ImageItem) -> None:
        """Render an overlay that a change has made outdated. This needs no networks."""
        name = layout.get_output_name(item.stem, OVERLAYS)
        with self._database.lock:
            if self.store.artifacts.get_inputs(name) != "":
                return
            source, colors = self.store.load_source(item), self.store.classes.colors
            inputs = self.store.hash_overlay_inputs(hash_render_inputs(source.fingerprint, source.rendered))
        if source.rendered and source.entry and not source.entry.error:
            with suppress(InputError):  # A run reports an unreadable image.
                pixels = read_image(item.source, self.reading, min_side=OVERLAY_SIDE).pixels
                data = encode_overlay_jpeg(pixels, source.rendered.to_result(), colors=colors)
                with self._database.transaction():
                    if self.store.load_source(item).rendered == source.rendered:
                        self.store.artifacts.stage_file(name, data, inputs)

    def save_review(
        self,
        item: ImageItem,
        result: Result,
        spacing_xy_mm: tuple[float, float] | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        """Durably store a result that the user accepted or drew. No job replaces it."""
        with files.convert_os_errors(item.path):
            fingerprint = FileFingerprint.from_path(item.path, self.store.load_source(item).fingerprint)
        with self.transaction():
            source = self.store.load_source(item)
            names = (instance.class_name for instance in result.instances)
            self.store.classes.activate_classes([*result.scores, *names])
            spacing_xy_mm = spacing_xy_mm or (source.entry or ResultEntry()).spacing_xy_mm
            entry = ResultEntry.from_result(result, spacing_xy_mm, source.entry).with_classes(self.classes)
            entry = replace(entry, origin="reviewed", is_draft=is_draft)
            self.store.delete_annotations(source)
            self.store.set_annotation(source.id, entry)
            self.store.set_error(item, "")
            contents = {MASKS: encode_mask_png(replace(result, scores=entry.scores))}
            self.store.stage_outputs(source, fingerprint, entry, contents)

    def delete_result(self, item: ImageItem) -> None:
        """Delete an image's annotation and files, so that the next run restores its prediction."""
        with self.transaction():
            source = self.store.load_source(item)
            self.store.delete_annotations(source)
            self.store.set_error(item, "")
            self.store.clear_result(source)

    def write_report(self, name: str, data: bytes) -> None:
        """Write a top-level file such as `results.csv`, or remove it if `data` is empty."""
        self.flush()
        with self.transaction():
            self.store.artifacts.stage_file(name, data)

    def _check_same_slices(self, reading: ReadOptions) -> None:
        """Refuse to give a volume's frame indices, which identify its results, another meaning."""
        stored = self.reading
        for name in ("axis", "series"):
            old_value, new_value = getattr(stored, name), getattr(reading, name)
            if old_value != new_value and any(map(is_volume, {item.path for item in self.items})):
                remedy = f"Pass --{name} {old_value}" if old_value else f"Omit --{name}"
                raise OutputError(
                    f"{self.path} holds slices read with {name} {old_value}, but {name} is {new_value}. "
                    f"{remedy}, or choose another output directory."
                )

    def _check_no_page_is_annotated(self, new_page: int | None) -> None:
        """Refuse to attach an annotation to another page: a source that `--page` selected has no frame."""
        old_page = self.reading.page
        if old_page is None:
            return
        for item in self.store.iterate_items():
            if item.frame is None and self.store.load_source(item).annotation and _is_multi_frame(item.path):
                raise OutputError(
                    f"{self.path} holds a reviewed or edited result for page {old_page} of {item.name}, but "
                    f"page is {new_page}. Pass --page {old_page}, or choose another output directory."
                )

    def _get_job_state(self) -> tuple[str, tuple[str, ...], dict[str, str]]:
        """Return what every image's files depend on: the job's digest, the classes and their colors."""
        return self.store.predictions.job_digest, self.classes, self.store.classes.colors

    def _get_current_entry(self, source: Source) -> ResultEntry | None:
        entry, predictions = source.entry and self._resolve_classes(source.entry), self.store.predictions
        if entry and entry.origin == "model":
            is_current = entry.job == predictions.job_digest or (
                predictions.is_interactive and predictions.run_config
            )
            return entry if is_current and not source.is_image_modified() else None
        if entry and not entry.error and source.is_image_modified():
            remedy = "Review it again" if entry.origin == "reviewed" else "Remove the mask to recompute it"
            return replace(
                entry, error=f"{source.item.name} changed after its mask was {entry.origin}. {remedy}."
            )
        return entry

    def _resolve_classes(self, entry: ResultEntry) -> ResultEntry:
        """Apply class merges and removals. A stale prediction can also have undeclared classes."""
        entry = entry.resolve_classes(self.store.classes)
        is_shown_if_stale = entry.origin == "model" and self.store.predictions.is_interactive
        return entry.select_instances(set(self.classes)) if is_shown_if_stale else entry

    def _find_last_prediction(self, source: Source, classes: Sequence[str]) -> ResultEntry | None:
        """Return the result that an image keeps while it has no prediction of the current job."""
        predictions = self.store.predictions
        if not (source.entry and source.fingerprint and predictions.is_interactive):
            return source.entry
        if not predictions.run_config:  # The last example has been removed.
            return None
        entry = predictions.find_nearest_prediction(source.fingerprint.sha256, source.item.frame)
        return self._resolve_classes(entry or source.entry).with_classes(classes)

    def _find_prediction(self, source: Source, fingerprint: FileFingerprint | None) -> ResultEntry | None:
        if not fingerprint or not self.store.predictions.run_config:
            return None
        entry, predictions = source.entry, self.store.predictions
        is_same_image = source.fingerprint and source.fingerprint.sha256 == fingerprint.sha256
        if entry and is_same_image and entry.job == predictions.job_digest:
            return entry
        return predictions.find_prediction(fingerprint.sha256, source.item.frame)

    def _needs_overlay(self, item: ImageItem, inputs: str, is_requested: bool) -> bool:
        """Return whether the overlay is outdated, or is absent and `is_requested`."""
        rendered_inputs = self.store.artifacts.get_inputs(layout.get_output_name(item.stem, OVERLAYS))
        return (
            is_requested
            if rendered_inputs is None
            else rendered_inputs != self.store.hash_overlay_inputs(inputs)
        )

    def _encode_mask(self, source: Source, entry: ResultEntry) -> bytes:
        """Render a mask. An edited one stays as the user saved it, unless the classes have changed."""
        data = self.store.get_edited_mask(source) if source.annotation else None
        if entry.error or (
            data and source.annotation and list(source.annotation.scores) == list(entry.scores)
        ):
            return data or source.mask.data
        return encode_mask_png(entry.to_result())

    def _check_can_create(self, create: bool) -> None:
        if (self.state_directory / layout.TRACK_DATABASE).exists():
            raise OutputError(f"{self.path} holds results of `masklike track`. Choose another directory.")
        if not create:
            raise InputError(f"{self.path} is not an output directory. Pass the -o path of an earlier run.")
        for path in (self.path / name for name in layout.RESULT_NAMES):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise OutputError(f"{path} is not from a masklike run. Choose another output directory.")


def _is_multi_frame(path: Path) -> bool:
    try:
        return count_frames(path) > 1
    except InputError:  # It may be offline, and its format allows several frames.
        return True


def _read_fingerprint(source: Source) -> tuple[FileFingerprint | None, str]:
    """Return the file's fingerprint, or None and the error. A missing image has neither."""
    path = source.path
    try:
        return None if source.is_missing else FileFingerprint.from_path(path, source.fingerprint), ""
    except OSError as error:
        return None, f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
