"""The results of an output directory, and the rules that keep its files in agreement with them."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.overlay import get_class_hex
from masklike.io.images import Frame
from masklike.storage import files
from masklike.storage.artifacts import ArtifactTable, FileState
from masklike.storage.catalog import CatalogRow, match_items, place_rows
from masklike.storage.class_table import ClassTable
from masklike.storage.database import Database, decode_text, encode_text
from masklike.storage.entry import PARSE_ERRORS, ResultEntry
from masklike.storage.fingerprint import FileFingerprint, read_fingerprint
from masklike.storage.items import ImageItem, assign_unique_stems
from masklike.storage.layout import MASKS, OVERLAYS, SUFFIXES, get_output_name
from masklike.storage.predictions import PredictionTable

_PAGE_SIZE = 1000
# Matches no file, so that an edited mask that is restored or was only moved is imported again.
_REVERTED_DIGEST = "reverted"
_ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?(?:[/\\]+[^\s/\\'"]+)+[/\\]""")


@dataclass(frozen=True)
class Source:
    """A snapshot of one image file or frame.

    Attributes:
        id: Stable when the file is moved or renamed.
        path: `item.path`, which is faster to stat as a string.
        fingerprint: The file that `rendered` and `annotation` belong to.
        error: The last read error.
        rendered: The result that the mask file was rendered from. Edits are decoded against it.
        annotation: The user's result. An edit of the mask file takes precedence over a review.
    """

    id: int
    item: ImageItem
    path: str
    fingerprint: FileFingerprint | None
    is_missing: bool
    error: str
    rendered: ResultEntry | None
    annotation: ResultEntry | None
    mask: FileState

    @property
    def entry(self) -> ResultEntry | None:
        """The annotation, or else the last prediction."""
        is_predicted = self.rendered and self.rendered.origin == "model"
        return self.annotation or (self.rendered if is_predicted else None)

    def is_image_modified(self) -> bool:
        """Return whether the file's contents have changed. An unreadable file leaves its result valid."""
        if self.is_missing or not self.fingerprint:
            return False
        current = read_fingerprint(self.path, self.fingerprint) or self.fingerprint
        return current.sha256 != self.fingerprint.sha256


class Store:
    """The tables of an output directory. Call the methods that write within `database.transaction()`."""

    def __init__(self, database: Database, directory: Path) -> None:
        self.database = database
        self.classes = ClassTable(database)
        self.predictions = PredictionTable(database, self.classes)
        self.artifacts = ArtifactTable(database, directory)

    def iterate_items(self) -> Iterator[ImageItem]:
        """Yield every source in order of name, in constant memory."""
        last_name = ""
        while items := self._select_items(f"name > ? ORDER BY name LIMIT {_PAGE_SIZE}", last_name):
            last_name = items[-1].name
            yield from items

    def get_item(self, name: str) -> ImageItem:
        return self._select_items("name = ?", name)[0]

    def get_source_id(self, item: ImageItem) -> int:
        return int(
            self.database.execute("SELECT id FROM sources WHERE name = ?", encode_text(item.name))[0][0]
        )

    def get_source_name(self, source_id: int) -> str:
        rows = self.database.execute("SELECT name FROM sources WHERE id = ?", source_id)
        return decode_text(rows[0][0]) if rows else f"with ID {source_id}"

    def load_source(self, item: ImageItem) -> Source:
        """Read a source, first storing any change that the user has made to its mask file."""
        with self.database.lock:
            source = self._read_source(item)
            mask, annotation = source.mask, source.annotation
            if mask.is_modified and source.rendered:
                with self.database.transaction():
                    self._import_edit(source, source.rendered)
            elif annotation and annotation.origin == "edited" and (mask.is_deleted or mask.is_modified):
                # Deleting the file reverts the edit. A modified file is imported once there is a prediction.
                with self.database.transaction():
                    self.database.execute(
                        "DELETE FROM annotations WHERE source_id = ?1 "
                        "AND is_edit = (SELECT max(is_edit) FROM annotations WHERE source_id = ?1)",
                        source.id,
                    )
                    if mask.is_deleted:
                        self.artifacts.register_file(get_output_name(item.stem), _REVERTED_DIGEST, "")
            else:
                return source
            return self._read_source(item)

    def forget_edited_files(self) -> None:
        """Stop tracking the edited mask files, so that their absence restores them instead of reverting."""
        statement = "SELECT stem FROM annotations JOIN sources ON id = source_id WHERE is_edit"
        for (stem,) in self.database.execute(statement):
            self.artifacts.register_file(get_output_name(decode_text(stem)), "", "")

    def set_annotation(self, source_id: int, entry: ResultEntry, mask_file: bytes | None = None) -> None:
        """Store a review or, with the file that the user saved, an edit."""
        names = (instance.class_name for instance in entry.resolve_classes(self.classes).instances)
        self.classes.set_active([*self.classes.active_names, *names])
        values = source_id, entry.origin == "edited", entry.to_json(self.classes), mask_file
        self.database.execute("REPLACE INTO annotations VALUES (?, ?, ?, ?)", *values)

    def delete_annotations(self, source: Source) -> None:
        """Delete a source's review and edit. A mask file that the user saved is backed up."""
        if source.mask.data and source.annotation and source.annotation.origin == "edited":
            self.artifacts.back_up_file(get_output_name(source.item.stem))
        self.database.execute("DELETE FROM annotations WHERE source_id = ?", source.id)

    def get_edited_mask(self, source: Source) -> bytes | None:
        """Return the mask file that the user saved, if any."""
        statement = "SELECT mask_file FROM annotations WHERE source_id = ? AND is_edit"
        return next((data for (data,) in self.database.execute(statement, source.id)), None)

    def find_annotated_classes(self) -> dict[str, list[str]]:
        """Return the names of the annotated images that contain each class."""
        names_by_class: dict[str, dict[str, None]] = {}
        for name, text in self.database.execute(
            "SELECT name, annotations.entry FROM annotations JOIN sources ON id = source_id"
        ):
            for instance in (
                (self._parse_entry(text) or ResultEntry()).resolve_classes(self.classes).instances
            ):
                names_by_class.setdefault(instance.class_name, {})[decode_text(name)] = None
        return {class_name: sorted(names) for class_name, names in names_by_class.items()}

    def has_results(self) -> bool:
        return bool(self.database.execute("SELECT 1 FROM sources WHERE entry IS NOT NULL LIMIT 1"))

    def get_errors(self) -> dict[str, str]:
        """Return the read errors by image name."""
        rows = self.database.execute("SELECT name, error FROM sources WHERE error != ''")
        return {decode_text(name): error for name, error in rows}

    def set_error(self, item: ImageItem, error: str) -> None:
        """Record a read error beside the last result, without absolute paths: results.csv gets shared."""
        file_name = item.name if item.frame is None else item.name.rpartition("/")[0]
        error = _ABSOLUTE_DIRECTORY.sub("", error.replace(str(item.path), file_name))
        error = error.encode(errors="backslashreplace").decode()
        self.database.execute("UPDATE sources SET error = ? WHERE name = ?", error, encode_text(item.name))

    def set_rendered(
        self, source_id: int, fingerprint: FileFingerprint | None, entry: ResultEntry | None
    ) -> None:
        self.database.execute(
            "UPDATE sources SET (sha256, size, modified_ns, changed_ns, entry) = (?,?,?,?,?) WHERE id = ?",
            *(fingerprint or [None] * 4),
            entry and entry.to_json(self.classes),
            source_id,
        )

    def stage_outputs(
        self,
        source: Source,
        fingerprint: FileFingerprint | None,
        entry: ResultEntry,
        contents: Mapping[str, bytes],
    ) -> None:
        """Make `entry` the rendered result, stage its files, and remove an outdated overlay."""
        inputs, is_edit = hash_render_inputs(fingerprint, entry), entry.origin == "edited"
        mask_name, overlay_name = (get_output_name(source.item.stem, kind) for kind in (MASKS, OVERLAYS))
        is_unchanged = (fingerprint, entry) == (source.fingerprint, source.rendered)
        # Equality ignores the order of the scores, which assigns the class numbers in the mask file.
        is_reordered = source.rendered and list(entry.scores) != list(source.rendered.scores)
        if not entry.error and (is_reordered or not is_unchanged):
            if source.rendered and not source.mask.is_pending:  # A crash may leave the file at this result.
                statement = "UPDATE sources SET previous_entry = iif(?, entry, NULL) WHERE id = ?"
                self.database.execute(statement, bool(is_reordered), source.id)
            self.set_rendered(source.id, fingerprint, entry)
        if MASKS in contents and source.mask.is_modified and entry.origin == "model":
            # The user saved a mask before there was a prediction. Unless they are equal, it is an edit.
            self.artifacts.register_file(mask_name, files.hash_bytes(contents[MASKS]), inputs)
        elif MASKS in contents:
            self.artifacts.stage_file(mask_name, contents[MASKS], inputs, durable=is_edit)
        overlay_inputs = self.hash_overlay_inputs(inputs)
        if OVERLAYS in contents:
            self.artifacts.stage_file(overlay_name, contents[OVERLAYS], overlay_inputs)
        elif source.rendered and self.artifacts.get_inputs(overlay_name) not in (None, overlay_inputs):
            self.artifacts.stage_file(overlay_name, b"")

    def hash_overlay_inputs(self, render_inputs: str) -> str:
        """Extend the output of `hash_render_inputs` by the class colors, unless they are the defaults."""
        colors = [self.classes.colors.get(name) for name in self.classes.active_names]
        is_default = all(color == get_class_hex(index) for index, color in enumerate(colors))
        return render_inputs if is_default else files.hash_bytes(ascii((render_inputs, colors)).encode())

    def clear_result(self, source: Source) -> None:
        """Remove a source's rendered result and its files. An overlay returns with the next result."""
        overlay_name = get_output_name(source.item.stem, OVERLAYS)
        has_overlay = self.artifacts.get_inputs(overlay_name) is not None
        self.set_rendered(source.id, None, None)
        self.remove_outputs(source.item.stem)
        if has_overlay:
            self.artifacts.stage_file(overlay_name, b"")

    def remove_outputs(self, stem: str) -> None:
        for kind in SUFFIXES:
            name = get_output_name(stem, kind)
            state = self.artifacts.inspect_file(name)
            if state.inputs is not None or state.is_deleted:
                self.artifacts.stage_file(name, b"", None)

    def add_items(self, items: Sequence[ImageItem]) -> tuple[list[ImageItem], list[ImageItem]]:
        """Merge a listing into `sources`. Return its items, and all items whose stem has changed."""
        rows = self._read_catalog()
        old_values = {row: _get_values(row) for row in rows}
        matches = match_items(rows, items)
        unlisted = self._update_unlisted_rows(set(rows).difference(matches), items)
        listed = place_rows(items, matches, unlisted)
        rows = sorted([*listed, *unlisted], key=lambda row: row.name)
        renames = []
        for row, stem in zip(rows, assign_unique_stems([row.name for row in rows]), strict=True):
            old_stem, row.stem = row.stem, stem
            if row.has_result and stem != old_stem:
                old_row = replace(row, name=old_values[row][0], stem=old_stem)
                renames.append(self._release_outputs(old_row, row))
        for rename in renames:
            self._claim_outputs(*rename)
        changed = [row for row in rows if _get_values(row) != old_values.get(row)]
        for row in changed:
            if row.id is not None:  # Frees the name first, because two rows may swap names.
                self.database.execute("UPDATE sources SET name = NULL WHERE id = ?", row.id)
        for row in changed:
            self.write_catalog_row(row)
        listed_items = [
            item if (item.name, item.stem) == (row.name, row.stem) else _create_item(row)
            for item, row in zip(items, listed, strict=True)
        ]
        return sorted(listed_items, key=lambda item: item.name), [_create_item(row) for row, *_ in renames]

    def write_catalog_row(self, row: CatalogRow) -> None:
        self.database.execute(
            "INSERT INTO sources (id, name, stem, path, frame, is_missing, sha256, size, modified_ns, "
            "changed_ns) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10) ON CONFLICT (id) DO UPDATE "
            "SET (name, stem, path, is_missing, sha256, size, modified_ns, changed_ns) "
            "= (?2, ?3, ?4, ?6, ?7, ?8, ?9, ?10)",
            row.id,
            *map(encode_text, (row.name, row.stem, row.path)),
            row.frame,
            row.is_missing,
            *(row.fingerprint or [None] * 4),
        )

    def _select_items(self, condition: str, name: str) -> list[ImageItem]:
        statement = f"SELECT name, stem, path, frame FROM sources WHERE {condition}"
        return [
            _create_item(CatalogRow(None, decode_text(name), decode_text(stem), decode_text(path), frame))
            for name, stem, path, frame in self.database.execute(statement, encode_text(name))
        ]

    def _read_catalog(self) -> list[CatalogRow]:
        catalog: list[CatalogRow] = []
        while rows := self.database.execute(
            "SELECT id, name, stem, path, frame, is_missing, entry IS NOT NULL OR EXISTS "
            "(SELECT 1 FROM annotations WHERE source_id = id), sha256, size, modified_ns, changed_ns "
            "FROM sources WHERE id > ? ORDER BY id LIMIT ?",
            catalog[-1].id if catalog else -1,
            _PAGE_SIZE,
        ):
            for source_id, name, stem, path, frame, is_missing, has_result, *fingerprint in rows:
                location = decode_text(name), decode_text(stem), decode_text(path), frame
                catalog.append(
                    CatalogRow(source_id, *location, _parse_fingerprint(fingerprint), is_missing, has_result)
                )
        return catalog

    def _update_unlisted_rows(self, rows: set[CatalogRow], items: Sequence[ImageItem]) -> list[CatalogRow]:
        """Mark the rows whose image is gone, delete those with nothing to keep, and return the others."""
        locations = {(str(item.path), item.frame) for item in items} if rows else set()
        listed_paths = {path for path, _ in locations}
        kept = []
        for row in sorted(rows, key=lambda row: row.name):
            is_replaced = (row.path, row.frame) in locations
            row.is_missing = row.path in listed_paths or not os.path.exists(row.path)  # noqa: PTH110
            source = self.load_source(_create_item(row)) if row.has_result else None
            is_obsolete = not source or is_replaced or (row.is_missing and source.mask.is_deleted)
            if is_obsolete and not (source and source.annotation):
                self.remove_outputs(row.stem)
                self.database.execute("DELETE FROM sources WHERE id = ?", row.id)
            else:
                kept.append(row)
        return kept

    def _release_outputs(self, old_row: CatalogRow, row: CatalogRow) -> tuple[CatalogRow, str, bool, bool]:
        """Import any edit and remove the files at the old stem. Return the arguments of `_claim_outputs`."""
        source = self.load_source(_create_item(old_row))
        has_overlay = self.artifacts.get_inputs(get_output_name(old_row.stem, OVERLAYS)) is not None
        old_name, new_name = get_output_name(old_row.stem), get_output_name(row.stem)
        if source.annotation and old_name in source.annotation.error:
            entry = replace(source.annotation, error=source.annotation.error.replace(old_name, new_name))
            self.set_annotation(source.id, entry, self.get_edited_mask(source))
        mask_digest = self.artifacts.get_digest(old_name)
        self.remove_outputs(old_row.stem)
        return row, mask_digest, bool(source.annotation), has_overlay

    def _claim_outputs(
        self, row: CatalogRow, mask_digest: str, is_annotated: bool, has_overlay: bool
    ) -> None:
        """Prepare the files at a new stem. A mask that the user has put there may be a copy or an edit."""
        name = get_output_name(row.stem)
        state = self.artifacts.inspect_file(name)
        if state.is_modified and state.digest == mask_digest:
            self.artifacts.register_file(name, mask_digest, "")
        elif state.is_modified and is_annotated:
            self.artifacts.back_up_file(name)  # It would replace the annotation.
        if has_overlay:
            self.artifacts.stage_file(get_output_name(row.stem, OVERLAYS), b"")

    def _read_source(self, item: ImageItem) -> Source:
        [(source_id, path, is_missing, error, rendered_text, annotation_text, *fingerprint)] = (
            self.database.execute(
                "SELECT id, path, is_missing, error, entry, "
                "(SELECT entry FROM annotations WHERE source_id = id ORDER BY is_edit DESC), "
                "sha256, size, modified_ns, changed_ns FROM sources WHERE name = ?",
                encode_text(item.name),
            )
        )
        rendered, annotation = self._parse_entry(rendered_text), self._parse_entry(annotation_text)
        if annotation_text is not None and not annotation:
            annotation = create_corrupt_entry(f"The annotation of {item.name} in {self.database.path.name}")
        elif rendered_text is not None and not rendered:
            message = f"The result of {item.name} in {self.database.path} is corrupt. A run recomputes it."
            warnings.warn(message, MasklikeWarning, stacklevel=1)
        mask = self.artifacts.inspect_file(get_output_name(item.stem))
        return Source(
            source_id,
            item,
            decode_text(path),
            _parse_fingerprint(fingerprint),
            is_missing,
            error,
            rendered,
            annotation,
            mask,
        )

    def _parse_entry(self, text: str | None) -> ResultEntry | None:
        try:
            return None if text is None else ResultEntry.from_json(text, self.classes)
        except PARSE_ERRORS:
            return None

    def _import_edit(self, source: Source, rendered: ResultEntry) -> None:
        """Store the mask file as an annotation. One that cannot be decoded is stored with an error."""
        from masklike.storage.mask_edits import apply_edits, select_original  # SciPy is slow to import.

        name = get_output_name(source.item.stem)
        [(text,)] = self.database.execute("SELECT previous_entry FROM sources WHERE id = ?", source.id)
        if source.mask.is_pending and (previous := self._parse_entry(text)):
            # A crash has interrupted a change of the class numbers, so the user may have edited either file.
            rendered = select_original([previous, rendered], source.mask.data)
        try:
            result = apply_edits(rendered.to_result(), source.mask.data, name)
        except InputError as error:
            entry = replace(rendered, origin="edited", error=str(error))
        else:
            entry = replace(
                ResultEntry.from_result(result, rendered.spacing_xy_mm, rendered), origin="edited"
            )
            self.set_rendered(source.id, source.fingerprint, entry)
        self.set_annotation(source.id, entry, source.mask.data)
        self.artifacts.register_file(name, source.mask.digest, hash_render_inputs(source.fingerprint, entry))


def create_corrupt_entry(description: str) -> ResultEntry:
    """Return the annotation that stands for a corrupt record until the user resolves it."""
    remedy = "Save its mask again in an image editor to keep it, or delete the mask to recompute it."
    return ResultEntry(origin="edited", error=f"{description} is corrupt. {remedy}")


def hash_render_inputs(fingerprint: FileFingerprint | None, entry: ResultEntry | None) -> str:
    """Hash everything that a mask and an overlay depend on."""
    inputs = (
        fingerprint and fingerprint.sha256,
        entry and (entry.size_hw, tuple(entry.scores), entry.instances),
    )
    return files.hash_bytes(ascii(inputs).encode())


def _create_item(row: CatalogRow) -> ImageItem:
    path = Path(row.path)
    return ImageItem(row.name, row.stem, path if row.frame is None else Frame(path, row.frame))


def _get_values(row: CatalogRow) -> tuple[Any, ...]:
    return row.name, row.stem, row.path, row.fingerprint, row.is_missing


def _parse_fingerprint(values: Sequence[Any]) -> FileFingerprint | None:
    return None if values[0] is None else FileFingerprint(*values)
