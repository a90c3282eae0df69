"""The output directory of a tracking run: stored results, and the masks and exports derived from them."""

import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from posixpath import dirname, join
from typing import TYPE_CHECKING, Self

from masklike.batch.tracking.inputs import hash_frames
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, MasklikeWarning, OutputError
from masklike.core.result import Result
from masklike.io.exports import Record, export
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.rasters import encode_track_labels, rasterize_instances, rasterize_tracks
from masklike.io.read_options import ReadOptions
from masklike.io.sequences import FrameSequence, open_sequence
from masklike.io.volumes import Volume
from masklike.io.volumes.formats import encode_label_volume
from masklike.storage import files, layout
from masklike.storage.artifacts import ArtifactTable
from masklike.storage.database import encode_text, open_locked_database
from masklike.storage.run_config import describe_difference
from masklike.storage.track_store import SequenceEntry, TrackStore

if TYPE_CHECKING:
    from masklike.io.exports.job import ExportReport

_MAX_BATCH_SECONDS = 1.0  # A commit waits for the disk several times.
_TRACK_COLUMNS = ("sequence", "track_id", "class", "mask_value", "first_frame", "last_frame", "frames")


def is_track_directory(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is the output directory of a tracking run."""
    return Path(path, layout.STATE, layout.TRACK_DATABASE).is_file()


class TrackDirectory:
    """The output directory of `track_sequences`, locked until it is closed. Use it as a context manager.

    Args:
        path: The output directory.
        create: Initialize the directory if it holds no tracking run.

    Raises:
        InputError: `path` holds no tracking run and `create` is false.
        OutputError: The directory is locked, unwritable or corrupt, or holds other results.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.path, self._flush_time = Path(path), 0.0
        with ExitStack() as stack, files.convert_os_errors(self.path):
            if not is_track_directory(path):
                self._check_can_create(create)
                (self.path / layout.STATE).mkdir(parents=True, exist_ok=True)
            self._database = stack.enter_context(
                open_locked_database(
                    self.path, layout.TRACK_DATABASE, layout.TRACK_DIRECTORIES, create=create
                )
            )
            self.store = TrackStore(self._database)
            self._artifacts = ArtifactTable(self._database, self.path)
            self._artifacts.flush()  # Completes the file operations that a crash interrupted.
            stack.callback(self._artifacts.flush)
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        """Commit any remaining results, and release the lock."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def class_definitions(self) -> tuple[ClassDefinition, ...]:
        """The classes of all finished sequences."""
        fields = {each["name"]: each for entry in self._iterate_finished() for each in entry.classes}
        return tuple(ClassDefinition(**each) for each in fields.values())

    def records(self) -> Iterator[Record]:
        """Yield each frame of each finished sequence. One whose input is gone or changed gives a warning."""
        for entry in self._iterate_finished():
            try:
                frames = self._open_frames(entry)
            except InputError as error:
                warnings.warn(f"Skipped {entry.name}: {error}", MasklikeWarning, stacklevel=2)
                continue
            for index in range(len(frames)):
                source, stem = frames.get_source(index), f"{entry.name}/{frames.get_name(index)}"
                name = stem + (source.suffix if isinstance(source, Path) else "")
                result = self.store.load_result(entry.name, index)
                yield Record(name, stem, source, result, frames.spacing_xy_mm, (frames, index))  # type: ignore[arg-type]

    def export(self, format_name: str, directory: Path | None = None, *, images: bool = True) -> ExportReport:
        """Write an export, by default into `exports/`, where later runs keep it up to date."""
        records = self.records()
        if (first := next(records, None)) is None or first.position is None:
            raise InputError(f"{self.path} holds no results to export. Run `masklike track` on it first.")
        target, reading = directory or self.path / layout.EXPORTS / format_name, first.position[0].options
        report = export(
            format_name, chain([first], records), self.class_definitions, target, reading, images=images
        )
        if directory is None:
            self._database.set_setting("exports", {**self.get_exports(), format_name: images})
        return report

    def get_exports(self) -> dict[str, bool]:
        """Return the formats that are in `exports/`, and whether each includes images."""
        exports = self._database.get_setting("exports", {})
        return {
            name: images for name, images in exports.items() if (self.path / layout.EXPORTS / name).is_dir()
        }

    def get_state_directory(self, name: str) -> Path:
        """Return the directory for the tracker's checkpoints of a sequence."""
        return self.path / layout.STATE / "tracker" / _hash_name(name)

    def remove_state(self, name: str) -> None:
        with files.convert_os_errors(directory := self.get_state_directory(name)):
            if directory.exists():
                shutil.rmtree(directory)

    def start_sequence(self, entry: SequenceEntry, frames: FrameSequence, *, update: bool) -> None:
        """Store a sequence's configuration. With `update`, discard the results of another one."""
        if frames.volume is not None:  # A DICOM directory and its NIfTI copy have the same label name.
            name = _get_volume_name(layout.MASKS, entry, frames.volume)
            if self._artifacts.get_digest(name) and name not in self._artifacts.find_files(
                _hash_name(entry.name)
            ):
                raise InputError(f"{self.path / name} labels another input. Choose another output directory.")
        stored = self.store.load_sequence(entry.name)
        is_changed = stored is not None and stored.config != entry.config
        if stored and is_changed and not update and self.store.count_results(entry.name):
            raise OutputError(
                f"{self.path} holds results for {entry.name} that were made with "
                f"{_describe_change(stored.config, entry.config)}. "
                "Pass --update to replace them, or choose another output directory."
            )
        if not stored or any(stored.config[key] != entry.config[key] for key in ("input", "reading")):
            self.remove_state(entry.name)
        with self._database.transaction():
            if is_changed:
                self.store.delete_results(entry.name)
                for file_name in (layout.RESULTS_CSV, *self._artifacts.find_files(_hash_name(entry.name))):
                    self._artifacts.stage_file(file_name, b"", None)
            self.store.save_sequence(entry)
        self._artifacts.flush()

    def save_result(self, entry: SequenceEntry, frames: FrameSequence, index: int, result: Result) -> None:
        """Store a frame's result and, unless it is a slice of a volume, write its mask."""
        with self._database.transaction():
            self.store.save_result(entry.name, index, result)
            if frames.volume is None:
                self._stage_frame_mask(entry, frames.get_name(index), result)
        self._flush_if_due()

    def write_masks(self, entry: SequenceEntry, frames: FrameSequence) -> int:
        """Write the missing masks of a finished sequence. Return how many edited ones were kept."""
        edited_count = 0
        if frames.volume is not None:
            edited_count = self._stage_label_volume(entry, frames, layout.MASKS, entry.class_values)
            if entry.class_values:
                edited_count += self._stage_label_volume(entry, frames, layout.INSTANCE_MASKS, None)
        for index in range(0 if frames.volume else len(frames)):
            result = self.store.load_result(entry.name, index)
            edited_count += self._stage_frame_mask(entry, frames.get_name(index), result)
            self._flush_if_due()
        self._artifacts.flush()
        return edited_count

    def write_table(self) -> dict[str, int]:
        """Write one row per object to `results.csv`. Return the object count of each finished sequence."""
        rows, object_counts = [encode_csv_row(_TRACK_COLUMNS)], {}
        for entry in self._iterate_finished():
            extents: dict[tuple[int, str], tuple[int, int, int]] = {}
            for index in range(entry.frame_count):
                for each in self.store.load_instances(entry.name, index) or ():
                    first, _, count = extents.get(key := (each.track_id or 0, each.class_name), (index, 0, 0))
                    extents[key] = first, index, count + 1
            object_counts[entry.name] = len(extents)
            for (track_id, class_name), extent in sorted(extents.items()):
                value = entry.class_values[class_name] if entry.class_values else track_id
                rows.append(encode_csv_row([entry.name, track_id, class_name, value, *extent]))
        with self._database.transaction():
            self._artifacts.stage_file(layout.RESULTS_CSV, b"".join(rows))
        self._artifacts.flush()
        return object_counts

    def _check_can_create(self, create: bool) -> None:
        if not create:
            raise InputError(f"{self.path} holds no tracking run. Pass the -o path of `masklike track`.")
        state_names = (f"{layout.STATE}/{name}" for name in (layout.DATABASE, layout.FORMAT_MARKER))
        for path in (
            self.path / name
            for name in (*state_names, layout.MASKS, layout.INSTANCE_MASKS, layout.RESULTS_CSV)
        ):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise OutputError(f"{path} is not from `masklike track`. Choose another output directory.")

    def _iterate_finished(self) -> Iterator[SequenceEntry]:
        for name in self.store.list_sequences():
            if (entry := self.store.load_sequence(name)) and self.store.count_results(
                name
            ) == entry.frame_count:
                yield entry

    def _open_frames(self, entry: SequenceEntry) -> FrameSequence:
        def resolve_path(relative_path: str) -> Path:
            return Path(os.path.normpath(self.path.resolve() / relative_path))

        source = (
            resolve_path(entry.source)
            if isinstance(entry.source, str)
            else list(map(resolve_path, entry.source))
        )
        frames = open_sequence(source, ReadOptions(**entry.reading))
        if hash_frames(frames) != entry.config["input"]:
            raise InputError("it has changed since it was tracked. Track it again with --update.")
        frames.set_spacing(entry.pixel_size, entry.slice_spacing)
        return frames

    def _stage_frame_mask(self, entry: SequenceEntry, frame_name: str, result: Result) -> bool:
        suffix, data = encode_track_labels(result)
        return self._stage_mask(entry, f"{layout.MASKS}/{entry.name}/{frame_name}{suffix}", data)

    def _stage_label_volume(
        self, entry: SequenceEntry, frames: FrameSequence, directory: str, class_values: dict[str, int] | None
    ) -> bool:
        assert frames.volume is not None
        slices = frames.volume.get_slices(frames.axis)
        labels = frames.volume.create_labels("uint32")
        for index in range(len(frames)):
            result = self.store.load_result(entry.name, index)
            values = class_values and [class_values[instance.class_name] for instance in result.instances]
            plane = rasterize_instances(result, values) if values else rasterize_tracks(result)
            slices.select(labels, index)[...] = plane
        name = _get_volume_name(directory, entry, frames.volume)
        return self._stage_mask(entry, name, encode_label_volume(name, labels, frames.volume))

    def _stage_mask(self, entry: SequenceEntry, name: str, data: bytes) -> bool:
        """Stage a mask unless the user has edited the written one. Return whether that is so."""
        is_edited = bool(self._artifacts.get_digest(name)) and self._artifacts.inspect_file(name).is_modified
        if not is_edited:
            with self._database.transaction():
                self._artifacts.stage_file(name, data, _hash_name(entry.name))
        return is_edited

    def _flush_if_due(self) -> None:
        if time.monotonic() - self._flush_time > _MAX_BATCH_SECONDS:
            self._artifacts.flush()
            self._flush_time = time.monotonic()


def _get_volume_name(directory: str, entry: SequenceEntry, volume: Volume) -> str:
    return join(directory, dirname(entry.name), volume.label_name)


def _hash_name(name: str) -> str:
    return files.hash_bytes(encode_text(name))


def _describe_change(old: dict[str, object], new: dict[str, object]) -> str:
    for key, phrase in (
        ("input", "another input of that name"),
        ("keyframes", "other keyframes or examples"),
    ):
        if old.get(key) != new.get(key):
            return phrase
    return describe_difference({**old, "examples": None}, {**new, "examples": None})
