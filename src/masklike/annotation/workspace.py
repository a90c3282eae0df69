"""Persist the user's annotations, examples and classes. Each change is on disk before its method returns."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from masklike.annotation.geometry import Box
from masklike.annotation.image_cache import ImageCache
from masklike.annotation.status_index import ImageStatus, ImageStatusIndex
from masklike.batch.folder import RunFolder
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, check_choice
from masklike.core.example import DEFAULT_CLASS, MAX_CLASSES
from masklike.core.result import Instance, Result
from masklike.io.images import DecodedImage
from masklike.storage import layout
from masklike.storage.app_state import AppState, ExampleRecord
from masklike.storage.entry import EncodedInstance
from masklike.storage.items import ImageItem

MAX_EXAMPLE_IMAGES = 100


class ConflictError(InputError):
    """A write is based on an outdated version of an image's annotation."""


class Workspace:
    """The images, their results and the app state. Thread-safe. An `index` is a position in `items`.

    Attributes:
        lock: Held by every write. Hold it to make several operations consistent.
        revision: Incremented by every change that affects results.csv.
        examples_revision: Incremented whenever the examples may have changed.
        write_callbacks: Called with the index of each image whose annotation has been written.
    """

    def __init__(self, run_folder: RunFolder, items: Sequence[ImageItem], image_cache: ImageCache) -> None:
        self.run_folder, self.items, self.image_cache = run_folder, items, image_cache
        self.revision = self.examples_revision = 0
        self.write_callbacks: list[Callable[[int], None]] = []
        self._store = run_folder.store
        self._image_ids = [self._store.get_source_id(item) for item in items]
        self._index_by_id = {image_id: index for index, image_id in enumerate(self._image_ids)}
        self.lock = threading.RLock()
        self.state = AppState.load(self._store)
        if not self.class_names:
            with run_folder.transaction():
                self._store.classes.set_definitions([ClassDefinition(DEFAULT_CLASS)])
        self.status_index = ImageStatusIndex(run_folder, items, self._invalidate_example)
        missing_ids = self.state.examples.keys() - self._index_by_id.keys()
        self._missing_example_messages = [
            f"The example {name} is not used, because its image is missing. Restore it and restart the app."
            for name in sorted(map(self._store.get_source_name, missing_ids))
        ]

    @property
    def class_names(self) -> list[str]:
        return [definition.name for definition in self.run_folder.class_definitions]

    @property
    def example_records(self) -> dict[int, ExampleRecord]:
        """The examples whose images are in `items`, by index."""
        records, indices = self.state.examples, self._index_by_id
        return {indices[image_id]: records[image_id] for image_id in records if image_id in indices}

    @property
    def has_examples(self) -> bool:
        """Whether the examples define a concept. One that is unavailable counts, so its results are kept."""
        indices = [self._index_by_id.get(image_id) for image_id in self.state.examples]
        statuses = [None if index is None else self.status_index.statuses[index] for index in indices]
        return any(not x or x.instance_count or x.error or self.state.is_defect_mode for x in statuses)

    def describe_unavailable_examples(self) -> list[str]:
        """Return a message for each example that cannot be learned from."""
        statuses = (self.status_index.statuses[index] for index in self.example_records)
        messages = [f"The example {x.name} is not used: {x.error}" for x in statuses if x.error]
        return self._missing_example_messages + messages

    def save_annotation(
        self,
        index: int,
        version: int,
        instances: Sequence[Instance],
        *,
        accept: bool,
        as_example: bool = False,
        rejected: Sequence[Instance] = (),
        example_region: Box | None = None,
    ) -> ImageStatus:
        """Store instances exactly as given. `as_example` is ignored once there are `MAX_EXAMPLE_IMAGES`."""
        image = self.image_cache.get_display_image(self.items[index])
        ordered = tuple(sorted(instances, key=lambda instance: -instance.score))
        with self.lock:
            self._check_version(index, version)
            for instance in (*ordered, *rejected):
                check_choice("class", instance.class_name, self.class_names)
            is_draft = not accept and self.status_index.statuses[index].state != "reviewed"
            with self.write_results():
                self._save_instances(index, image, ordered, is_draft)
                if as_example:
                    self._add_example(index, bool(ordered), rejected, example_region)
            self._invalidate_example(index)
            return self.publish_write(index)

    def import_annotation(
        self, index: int, image: DecodedImage, instances: Sequence[Instance], *, as_example: bool
    ) -> None:
        """Store imported instances as a draft, exactly as given, even if they overlap."""
        with self.lock:
            with self.write_results():
                self._save_instances(index, image, tuple(instances), is_draft=True)
                if as_example:
                    self._add_example(index, bool(instances), ())
            self.examples_revision += as_example
            self.publish_write(index)

    def import_classes(self, definitions: Sequence[ClassDefinition]) -> None:
        """Add classes with their IDs and colors. They replace the default class if it is unused."""
        with self.write_results():
            if definitions and self.class_names == [DEFAULT_CLASS] and not self._is_default_class_used():
                self._store.classes.set_definitions([])
            self._store.classes.merge_definitions(definitions)
            self._store.classes.activate_classes(definition.name for definition in definitions)
            if (count := len(self.class_names)) > MAX_CLASSES:
                raise InputError(f"The import would make {count:,} classes; the limit is {MAX_CLASSES}.")

    def discard_annotation(self, index: int, version: int) -> ImageStatus:
        """Delete an image's result and example record, so that it can be predicted again."""
        with self.lock:
            self._check_version(index, version)
            with self.write_results():
                self.remove_example(index)
                self.run_folder.delete_result(self.items[index])
            return self.publish_write(index)

    def publish_write(self, index: int) -> ImageStatus:
        """Increment an image's version after its annotation has changed, and return its status."""
        status, _ = self.status_index.refresh_image(index, is_user_write=True)
        for callback in self.write_callbacks:
            callback(index)
        return status

    def remove_example(self, index: int) -> None:
        """Stop learning from an image, but keep its annotation."""
        with self.lock:
            examples = dict(self.state.examples)
            if examples.pop(self._image_ids[index], None):
                self.update_state(examples=examples)
                self.examples_revision += 1

    def update_state(self, **changes: Any) -> None:
        """Set fields of `state`, and save it if it changed."""
        with self._write_atomically():
            self.state = replace(self.state, **changes)
            self.state.save(self._store)

    def reload_state(self) -> None:
        """Read `state` again, after a change of the classes that it refers to."""
        self.state = AppState.load(self._store)
        self.examples_revision += 1

    @contextmanager
    def write_results(self) -> Iterator[None]:
        """Apply the block's changes atomically, and remove results.csv, which they make outdated."""
        with self._write_atomically():
            self.revision += 1
            yield
            self._store.artifacts.stage_file(layout.RESULTS_CSV, b"")

    @contextmanager
    def _write_atomically(self) -> Iterator[None]:
        with self.lock:
            try:
                with self.run_folder.transaction():
                    yield
            except Exception:
                self.state = AppState.load(self._store)
                raise

    def _save_instances(
        self, index: int, image: DecodedImage, instances: tuple[Instance, ...], is_draft: bool
    ) -> None:
        present_classes = {instance.class_name for instance in instances}
        scores = dict.fromkeys(self.run_folder.classes or self.class_names, 0.0)
        scores |= {name: 1.0 for name in self.class_names if name in present_classes}
        result = Result(image.size_hw, scores, instances)
        self.run_folder.save_review(self.items[index], result, image.spacing_xy_mm, is_draft=is_draft)

    def _add_example(
        self, index: int, is_positive: bool, rejected: Sequence[Instance], region: Box | None = None
    ) -> None:
        image_id = self._image_ids[index]
        previous = self.state.examples.get(image_id)
        if previous or len(self.example_records) < MAX_EXAMPLE_IMAGES:
            record = ExampleRecord(
                () if is_positive else tuple(self.class_names),
                tuple(map(EncodedInstance.from_instance, rejected))
                or (previous.rejected_instances if previous else ()),
                region,
            )
            self.update_state(examples={**self.state.examples, image_id: record})

    def _invalidate_example(self, index: int) -> None:
        self.examples_revision += self._image_ids[index] in self.state.examples

    def _is_default_class_used(self) -> bool:
        return bool(self.run_folder.run_config) or DEFAULT_CLASS in self._store.find_annotated_classes()

    def _check_version(self, index: int, version: int) -> None:
        if version != self.status_index.refresh_image(index)[0].version:
            raise ConflictError(
                "This image was changed in another tab or program, so your last step was not saved."
            )
