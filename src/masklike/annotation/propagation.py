"""Propagate a sequence's keyframes to its other frames in a background thread."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from masklike.annotation.engine import AnnotationEngine
from masklike.annotation.keyframe_index import FrameState, KeyframeIndex, KeyframeLabels
from masklike.annotation.search import report_error
from masklike.annotation.sequences import find_sequences, open_frames
from masklike.annotation.track_ids import assign_track_ids
from masklike.core.cancellation import cancel_on, raise_if_cancelled
from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.io.read_options import ReadOptions
from masklike.io.sequences import FrameSequence
from masklike.storage.entry import ResultEntry

_INCOMPLETE_DIGEST = "incomplete"  # After a crash, such a frame is outdated instead of a keyframe.


class PropagationService:
    """Runs one propagation at a time. Thread-safe. An `index` is a position in `Workspace.items`.

    Attributes:
        sequences: The indices of each video, and of each time point of a volume.
        active_frames: The sequence of the running propagation, or None.
        errors: Why the last propagation of a sequence failed.
    """

    def __init__(self, engine: AnnotationEngine) -> None:
        self.active_frames: range | None = None
        self.errors: dict[range, str] = {}
        self._engine, self._workspace = engine, engine.workspace
        self.sequences = find_sequences(self._workspace.items, self._workspace.image_cache.read_options)
        self._sequences_by_index = {index: frames for frames in self.sequences for index in frames}
        self._keyframe_index = KeyframeIndex(self._workspace)
        self._lock, self._cancelled = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def get_frames(self, index: int) -> range:
        """Return the indices of the sequence that contains image `index`."""
        if index not in self._sequences_by_index:
            raise InputError(f"{self._workspace.items[index].name} is not a frame of a video or a volume.")
        return self._sequences_by_index[index]

    def list_states(self, frames: range) -> list[FrameState]:
        with self._lock:
            return self._keyframe_index.list_states(frames)

    @contextmanager
    def write_as_user(self, index: int) -> Iterator[None]:
        """Wrap a user's write to an image. If that is a frame, it ceases to count as propagated."""
        if index not in self._sequences_by_index:
            yield
            return
        with self._lock:
            previous_digest = self._keyframe_index.get_input_digest(index)
            self._keyframe_index.set_input_digest(index, "")
            try:
                yield
            except Exception:
                self._keyframe_index.set_input_digest(index, previous_digest)
                raise

    def start_propagation(self, frames: range, read_options: ReadOptions) -> None:
        """Assign track ids to the keyframes, then start to update the unlabeled and outdated frames."""
        with self._lock:
            if self.active_frames:
                name = self._workspace.items[self.active_frames.start].path.name
                raise InputError(f"A propagation is running in {name}. Wait for it, or stop it.")
            entries = self._identify_keyframe_objects(frames)
            states = self._keyframe_index.list_states(frames)
            spans = []
            for span, digest in self._keyframe_index.iterate_spans(frames):
                if missing := [index for index in span if states[index - frames.start] != "propagated"]:
                    spans.append((range(missing[0], missing[-1] + 1), digest))
            self.active_frames, self.errors[frames] = frames, ""
            self._cancelled.clear()
            arguments = frames, entries, spans, read_options
            self._thread = threading.Thread(target=self._run_propagation, args=arguments, daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Stop the running propagation, if any. Its finished frames stay, and the next one skips them."""
        self._cancelled.set()
        if thread := self._thread:
            thread.join()

    def _identify_keyframe_objects(self, frames: range) -> dict[int, ResultEntry]:
        """Store a track id on each keyframe's instances, and return the keyframes by index."""
        indices = filter(self._keyframe_index.is_keyframe, frames)
        entries = {index: self._keyframe_index.read_entry(index) for index in indices}
        if not any(entry.instances for entry in entries.values()):
            raise InputError("No frame of this sequence has an object of yours. Mark or accept one first.")
        for index, instances in assign_track_ids(
            {i: entry.instances for i, entry in entries.items()}
        ).items():
            if tuple(instances) != entries[index].instances:
                entries[index] = replace(entries[index], instances=tuple(instances))
                self._save_instances(index, entries[index].to_result().instances)
        return entries

    def _run_propagation(
        self,
        frames: range,
        entries: Mapping[int, ResultEntry],
        spans: Sequence[tuple[range, str]],
        read_options: ReadOptions,
    ) -> None:
        try:
            with suppress(CancelledError), cancel_on(self._cancelled), self._engine.search.pause():
                first_item = self._workspace.items[frames.start]
                sequence = open_frames(first_item.path, read_options)
                offset = frames.start - (first_item.frame or 0)
                for span, digest in spans:
                    self._propagate_span(sequence, entries, offset, span, digest)
            self._workspace.run_folder.flush()
        except Exception as error:
            self.errors[frames] = report_error(error)
        finally:
            self.active_frames = None

    def _propagate_span(
        self,
        sequence: FrameSequence,
        entries: Mapping[int, ResultEntry],
        offset: int,
        span: range,
        digest: str,
    ) -> None:
        """Track the frames of `span`. `offset` is the index of the first frame of `sequence`."""
        start, stop = span.start, span.stop
        # Only two keyframes on each side affect a span. The nearest ones decide a track's class.
        nearby = [*sorted(i for i in entries if i < start)[-2:], *sorted(i for i in entries if i >= stop)[:2]]
        nearby.sort(key=lambda index: -abs(index - start))
        class_names = {x.track_id or 0: x.class_name for index in nearby for x in entries[index].instances}
        if not class_names:
            for index in span:
                self._save_propagated_frame(index, (), digest)
            return
        labels = KeyframeLabels({index - offset: entries[index] for index in nearby})
        results = self._engine.segmenter.track_objects(
            sequence, labels, class_names=class_names, start=start - offset, stop=stop - offset
        )
        with closing(results):
            for index, result in zip(span, results, strict=True):
                self._save_propagated_frame(index, result.instances, digest)

    def _save_propagated_frame(self, index: int, instances: Sequence[Instance], digest: str) -> None:
        raise_if_cancelled()
        with self._lock:
            status, _ = self._workspace.status_index.refresh_image(index)
            if status.state != "error" and not self._keyframe_index.is_keyframe(index):
                self._keyframe_index.set_input_digest(index, _INCOMPLETE_DIGEST)
                self._save_instances(index, instances)
                self._keyframe_index.set_input_digest(index, digest)

    def _save_instances(self, index: int, instances: Sequence[Instance]) -> None:
        version = self._workspace.status_index.statuses[index].version
        self._workspace.save_annotation(index, version, instances, accept=False)
