"""Match a listing of image files with the sources of an output directory, by path and by content."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from posixpath import basename, splitext

from masklike.core.errors import InputError
from masklike.storage.fingerprint import FileFingerprint, read_fingerprint
from masklike.storage.items import ImageItem


@dataclass(slots=True, eq=False)
class CatalogRow:
    """The location of one source. `fingerprint` is that of the file that its result belongs to."""

    id: int | None
    name: str
    stem: str
    path: str
    frame: int | None
    fingerprint: FileFingerprint | None = None
    is_missing: bool = False
    has_result: bool = False


def match_items(rows: Sequence[CatalogRow], items: Sequence[ImageItem]) -> list[CatalogRow | None]:
    """Return the row of each item, or None if it is new. Refreshes the timestamps in the matched rows.

    In order of precedence, an item is: an unchanged file; a copy under the same name; a moved file; a
    modified file; or a file with the name of a row whose content is unknown.
    """
    matches: list[CatalogRow | None] = [None] * len(items)
    rows = sorted(rows, key=lambda row: row.is_missing)
    rows_by_location = {(row.path, row.frame): row for row in reversed(rows)}
    for index, item in enumerate(items):
        row = rows_by_location.get((str(item.path), item.frame))
        if row and (fingerprint := _read_if_unchanged(row)):
            matches[index], row.fingerprint = row, fingerprint
    matched = set(matches)
    if not (rows := [row for row in rows if row not in matched]):
        return matches
    names = {item.name for item in items}
    vacated = {row for row in rows if row.fingerprint and not _read_if_unchanged(row)}
    copied = {row for row in rows if row.fingerprint and row.name in names}
    sizes = {row.fingerprint.size for row in vacated | copied if row.fingerprint}
    candidates = {
        index: CatalogRow(None, item.name, "", str(item.path), item.frame, _read_if_size_in(item, sizes))
        for index, item in enumerate(items)
        if not matches[index]
    }

    def match_by(get_key: Callable[[CatalogRow], Hashable], eligible: Sequence[CatalogRow]) -> None:
        rows_by_key: dict[Hashable, deque[CatalogRow]] = defaultdict(deque)
        for row in eligible:
            if row not in matched and (key := get_key(row)):
                rows_by_key[key].append(row)
        for index, candidate in candidates.items():
            if not matches[index] and (queue := rows_by_key.get(get_key(candidate))):
                matches[index] = row = queue.popleft()
                matched.add(row)
                if _get_content_key(row) and _get_content_key(row) == _get_content_key(candidate):
                    row.fingerprint = candidate.fingerprint

    match_by(lambda row: _get_content_key(row, row.name), rows)
    moved = [row for row in rows if row in vacated]
    # Among identical files, a move preserves the base name, and a rename the modification time.
    match_by(lambda row: _get_content_key(row, basename(row.name)), moved)
    match_by(lambda row: _get_content_key(row, row.fingerprint and row.fingerprint.modified_ns), moved)
    match_by(_get_content_key, moved)
    match_by(lambda row: (row.path, row.frame), rows)
    match_by(lambda row: row.name, [row for row in rows if not row.fingerprint])
    return matches


def place_rows(
    items: Sequence[ImageItem], matches: Sequence[CatalogRow | None], unlisted: Sequence[CatalogRow]
) -> list[CatalogRow]:
    """Set each row's location and a unique name, and return the row of each item.

    Raises:
        InputError: An item has the name of another image that still exists.
    """
    rows = [row or CatalogRow(None, "", "", "", item.frame) for item, row in zip(items, matches, strict=True)]
    arrivals = [(item, row) for item, row in zip(items, rows, strict=True) if row.path != str(item.path)]
    arrived = {row for _, row in arrivals}
    owners = {row.name: row for row in chain(rows, unlisted) if row not in arrived}
    for item, row in zip(items, rows, strict=True):
        # A name gains a prefix when the input becomes a parent directory, and never loses it.
        if row not in arrived and item.name.endswith(f"/{row.name}") and item.name not in owners:
            owners[item.name] = owners.pop(row.name)
            row.name = item.name
        row.is_missing = False
    for item, row in arrivals:
        row.name, row.path = item.name, str(item.path)
        if owner := owners.get(item.name):
            if not owner.is_missing:
                raise InputError(
                    f"The output directory already holds {item.name} from {owner.path}, which {item.path} "
                    "would replace. Choose another output directory, or pass both inputs in one command."
                )
            if owner.path == row.path:  # Another image was moved over the owner's file.
                stem, suffix = splitext(owner.name)
                owner.name = next(name for n in count(2) if (name := f"{stem}~{n}{suffix}") not in owners)
                owners[owner.name] = owner
            else:
                root = row.path.split(os.sep)[: -(item.name.count("/") + (item.frame is None))]  # noqa: PTH206
                prefixes = chain([root[-1].rstrip(":") or "_"], (f"{root[-1]}~{n}" for n in count(2)))
                row.name = next(
                    name for prefix in prefixes if (name := f"{prefix}/{item.name}") not in owners
                )
        owners[row.name] = row
    return rows


def _get_content_key(row: CatalogRow, *extra: Hashable) -> Hashable:
    return row.fingerprint and (row.fingerprint.sha256, row.frame, *extra)


def _read_if_unchanged(row: CatalogRow) -> FileFingerprint | None:
    current = row.fingerprint and read_fingerprint(row.path, row.fingerprint)
    return current if current and row.fingerprint and current.sha256 == row.fingerprint.sha256 else None


def _read_if_size_in(item: ImageItem, sizes: set[int]) -> FileFingerprint | None:
    """Hash only the files that can match, so that a run over new images starts at once."""
    with suppress(OSError):
        if sizes and item.path.stat().st_size in sizes:
            return FileFingerprint.from_path(item.path)
    return None
