"""The database of a tracking run: each sequence's configuration, and the result of each frame."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from masklike.core.errors import OutputError
from masklike.core.result import Result
from masklike.storage.database import ARTIFACT_SCHEMA, Database, decode_text, encode_text
from masklike.storage.entry import PARSE_ERRORS, EncodedInstance

TRACK_FORMAT_VERSION = 1

_SCHEMA = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE sequences (name BLOB PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE frames (name BLOB, frame INTEGER, result TEXT NOT NULL, PRIMARY KEY (name, frame))
"""


@dataclass(frozen=True, kw_only=True)
class SequenceEntry:
    """What is stored about one sequence.

    Attributes:
        name: The input's name in the output directory.
        source: The path of the input, or those of its frames, relative to the output directory.
        frame_count: The number of frames.
        reading: The fields of the `ReadOptions` that reproduce its frames.
        pixel_size: The side of a pixel in millimeters, if the user gave it.
        slice_spacing: The distance between slices in millimeters, if the user gave it.
        classes: The fields of each `ClassDefinition`.
        class_values: The value of each class in a label volume, or None if it holds track ids.
        config: Everything that affects the results. Its "input" is a hash of the frames.
    """

    name: str
    source: str | list[str]
    frame_count: int
    reading: dict[str, Any]
    pixel_size: float | None
    slice_spacing: float | None
    classes: list[dict[str, Any]]
    class_values: dict[str, int] | None
    config: dict[str, Any]


class TrackStore:
    """The tables of a tracking run. The caller commits."""

    def __init__(self, database: Database) -> None:
        self._database = database
        if (version := database.read_version()) > TRACK_FORMAT_VERSION:
            raise OutputError(
                f"{database.path} has format {version}; this masklike reads up to format "
                f"{TRACK_FORMAT_VERSION}. Upgrade masklike, or choose another output directory."
            )
        if not version:
            with database.transaction():
                database.create_schema(f"{_SCHEMA};{ARTIFACT_SCHEMA}", TRACK_FORMAT_VERSION)
            database.commit()

    def list_sequences(self) -> list[str]:
        return [
            decode_text(name)
            for (name,) in self._database.execute("SELECT name FROM sequences ORDER BY name")
        ]

    def load_sequence(self, name: str) -> SequenceEntry | None:
        rows = self._database.execute("SELECT description FROM sequences WHERE name = ?", encode_text(name))
        with self._report_corruption():
            return SequenceEntry(**json.loads(rows[0][0])) if rows else None

    def save_sequence(self, entry: SequenceEntry) -> None:
        description = json.dumps(asdict(entry))
        self._database.execute("REPLACE INTO sequences VALUES (?, ?)", encode_text(entry.name), description)

    def delete_results(self, name: str) -> None:
        self._database.execute("DELETE FROM frames WHERE name = ?", encode_text(name))

    def count_results(self, name: str) -> int:
        return int(
            self._database.execute("SELECT COUNT(*) FROM frames WHERE name = ?", encode_text(name))[0][0]
        )

    def save_result(self, name: str, index: int, result: Result) -> None:
        instances = [EncodedInstance.from_instance(instance) for instance in result.instances]
        text = json.dumps(
            [result.size_hw, dict(result.scores), instances], default=lambda scalar: scalar.item()
        )
        self._database.execute("REPLACE INTO frames VALUES (?, ?, ?)", encode_text(name), index, text)

    def load_instances(self, name: str, index: int) -> list[EncodedInstance] | None:
        """Return a frame's instances without decoding their masks, or None if it has no result."""
        row = self._load_row(name, index)
        return row and row[2]

    def load_result(self, name: str, index: int) -> Result:
        row = self._load_row(name, index)
        with self._report_corruption():
            size_hw, scores, instances = row  # type: ignore[misc]
            return Result(size_hw, scores, tuple(instance.to_instance(size_hw) for instance in instances))

    def _load_row(self, name: str, index: int) -> tuple[Any, dict[str, float], list[EncodedInstance]] | None:
        rows = self._database.execute(
            "SELECT result FROM frames WHERE name = ? AND frame = ?", encode_text(name), index
        )
        if not rows:
            return None
        with self._report_corruption():
            size_hw, scores, instances = json.loads(rows[0][0])
            return tuple(size_hw), scores, [EncodedInstance(*instance) for instance in instances]

    @contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except PARSE_ERRORS as error:
            raise OutputError(
                f"{self._database.path} is corrupt ({error!r}). Restore it, or use another directory."
            ) from error
