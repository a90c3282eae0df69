"""The state that every format's writer shares: records, output files, counts and losses."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path, PureWindowsPath
from posixpath import splitext
from typing import Any

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, check_choice
from masklike.core.overlay import get_class_hex
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.destination import ExportDestination
from masklike.io.exports.names import UNPRINTABLE_PATTERN, sanitize_class_names, sanitize_stem
from masklike.io.exports.record import Record
from masklike.io.exports.source_images import encode_source_image
from masklike.io.exports.stems import StemRegistry
from masklike.io.images import Frame, ReadOptions
from masklike.io.sequences import FrameSequence, open_sequence
from masklike.io.volumes.frames import index_stored_frames

SKIPPED_NAME = "skipped.csv"


@dataclass(frozen=True)
class ExportReport:
    """The outcome of an export.

    Attributes:
        images: The number of exported images, including those without instances.
        objects: The number of exported instances.
        skipped: The number of unreadable images. `skipped.csv` lists them.
        losses: One message for each kind of information that the format could not represent.
    """

    images: int
    objects: int
    skipped: int
    losses: tuple[str, ...]


class ExportJob:
    """One pass over the records, through `iter_records`, `iter_loaded` or `copy_images`."""

    def __init__(
        self,
        records: Iterable[Record],
        classes: Sequence[str | ClassDefinition],
        destination: ExportDestination,
        reading: ReadOptions,
        copies_images: bool,
    ) -> None:
        self.definitions = tuple(ClassDefinition(item) if isinstance(item, str) else item for item in classes)
        self.classes = tuple(definition.name for definition in self.definitions)
        if repeated := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise InputError(
                f"classes contains {repeated[0]!r} more than once. Give each class its own name."
            )
        self.colors = {item.name: item.color or get_class_hex(i) for i, item in enumerate(self.definitions)}
        self.output = destination
        self.reading = reading
        self.copies_images = copies_images
        self._records = records
        self._counts: Counter[str] = Counter()
        self._losses: Counter[str] = Counter()
        self._open_file = lru_cache(maxsize=1)(partial(_open_file, options=reading))
        self._stems = StemRegistry()

    def close(self) -> None:
        self._stems.close()

    def iter_records(self, *, stem_from_name: bool = False) -> Iterator[Record]:
        """Yield each record with a relative name, a unique and safe stem, and scores in class order."""
        for record in self._records:
            result = record.result
            for name in {instance.class_name for instance in result.instances}:
                check_choice("class", name, self.classes)
            result = replace(result, scores={name: result.scores.get(name, 0.0) for name in self.classes})
            self._counts.update(images=1, objects=len(result.instances))
            name = _strip_absolute_directory(record.name)
            stem = splitext(name)[0] if stem_from_name else _strip_absolute_directory(record.stem)
            stem = self._stems.claim(sanitize_stem(stem), fallback=sanitize_stem(name))
            yield replace(record, name=name, stem=stem, result=result)

    def iter_loaded[Loaded](
        self, load: Callable[[Record], Loaded | None], *, stem_from_name: bool = False
    ) -> Iterator[tuple[Record, Loaded]]:
        """Yield (record, `load(record)`) unless that is None. List unreadable images in `skipped.csv`."""
        first_error, has_loaded = None, False
        with ExitStack() as stack:
            for record in self.iter_records(stem_from_name=stem_from_name):
                try:
                    loaded = load(record)
                except InputError as error:
                    if first_error is None:
                        first_error = str(error)
                        skipped = stack.enter_context(self.output.open(SKIPPED_NAME))
                        skipped.write(encode_csv_row(["image", "error"]))
                    skipped.write(encode_csv_row([record.name, _strip_source_directory(str(error), record)]))
                    self._counts.update(images=-1, objects=-len(record.result.instances), skipped=1)
                    continue
                if loaded is not None:
                    has_loaded = True
                    yield record, loaded
        if first_error and not has_loaded:
            raise InputError(f"None of the images can be read, so nothing was exported. {first_error}")

    def copy_images(
        self,
        directory: str,
        *,
        as_jpeg: bool = False,
        rename: Callable[[str], str] = str,
        pairs_by_stem: bool = False,
    ) -> Iterator[tuple[Record, str]]:
        """Copy each image into `directory`, and yield its record with the copy's relative path.

        If the job copies no images, the path is the original's. With `pairs_by_stem`, that path must be the
        record's stem and an extension, so an image that shares its stem with an earlier one is still copied.
        """

        def load_image(record: Record) -> tuple[str, bytes | None]:
            original_name = sanitize_stem(record.name)
            if not self.copies_images and (not pairs_by_stem or splitext(original_name)[0] == record.stem):
                return original_name, None
            suffix, data = encode_source_image(record, self.reading, as_jpeg=as_jpeg)
            if not self.copies_images:
                self.record_loss(
                    "the file name cannot identify the labels, so the export has a renamed copy."
                )
            return record.stem + suffix, data

        stem_from_name = pairs_by_stem and not self.copies_images
        for record, (name, data) in self.iter_loaded(load_image, stem_from_name=stem_from_name):
            if data is not None:
                self.output.write(directory + rename(name), data)
            yield record, rename(name)

    def locate_frame(self, record: Record) -> tuple[FrameSequence, int] | None:
        """Return a frame's sequence and its index there, or None if it has none or that is unreadable."""
        if record.position or not isinstance(record.source, Frame):
            return record.position
        path, index = Path(record.source.path), record.source.index
        frames, indices = self._open_file(path)
        index = index if indices is None else indices.get((path, index), -1)
        return (frames, index) if frames and 0 <= index < len(frames) else None

    def get_class_ids(self, first: int, valid_ids: range) -> dict[str, int]:
        """Map each class to its source id or an unused one. Count from `first` if any is invalid."""
        owners = {item.source_id: item.name for item in reversed(self.definitions)}
        source_ids = {name: number for number, name in owners.items() if number is not None}
        if not all(number in valid_ids for number in source_ids.values()):
            self.record_note(f"The format cannot hold the imported class ids, so they count from {first}.")
            source_ids = {}
        # Prefer ids above all source ids: a gap may be the id of a class that the dataset omits.
        candidates = chain(range(max(source_ids.values(), default=first - 1) + 1, valid_ids.stop), valid_ids)
        unused_ids = (number for number in candidates if number not in source_ids.values())
        return {name: source_ids[name] if name in source_ids else next(unused_ids) for name in self.classes}

    def get_class_labels(
        self, invalid_pattern: str = UNPRINTABLE_PATTERN, reserved: Sequence[str] = ()
    ) -> dict[str, str]:
        """Map each class to a name without `invalid_pattern` that is not `reserved`."""
        labels = sanitize_class_names(self.classes, invalid_pattern, reserved)
        for name, label in labels.items():
            if label != name:
                self.record_note(f"The format cannot hold the class name {name!r}, so it is {label!r}.")
        return labels

    def record_loss(self, message: str) -> None:
        """Count one image in which the format lost the information that `message` describes."""
        self._losses[message] += 1

    def record_note(self, message: str) -> None:
        """Record a loss that concerns the whole export."""
        self._losses[message] = 0

    def get_report(self) -> ExportReport:
        losses = tuple(
            f"In {count:,} {'image' if count == 1 else 'images'}, {message}" if count else message
            for message, count in self._losses.items()
        )
        return ExportReport(self._counts["images"], self._counts["objects"], self._counts["skipped"], losses)


def _open_file(
    path: Path, options: ReadOptions
) -> tuple[FrameSequence | None, dict[tuple[Path, int], int] | None]:
    """Return a readable file's sequence and, if it may differ, each stored frame's index in that."""
    with suppress(InputError):
        frames = open_sequence(path, options)
        if frames.volume and (indices := index_stored_frames(frames.volume)) is not None:
            return open_sequence(frames.volume, replace(options, axis="z")), indices
        return frames, None
    return None, None


def _strip_absolute_directory(name: str) -> str:
    """Return the last component of an absolute POSIX or Windows path, and any other name unchanged."""
    return PureWindowsPath(name).name if PureWindowsPath(name).root else name


def _strip_source_directory(message: str, record: Record) -> str:
    """Replace the path of the record's source with its file name, because exports are shared."""
    path = record.path
    spellings = {os.fspath(path), os.fspath(path.absolute()), os.path.realpath(path)}
    spellings |= {repr(spelling)[1:-1] for spelling in spellings}
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.sub(pattern, lambda _: path.name, message)


def encode_json(value: Any) -> bytes:
    """Encode compact ASCII JSON, which is valid in any encoding that a reader assumes."""
    return json.dumps(value, separators=(",", ":"), default=lambda array: array.tolist()).encode()


def round_score(score: float) -> float:
    return round(float(score), 4)
