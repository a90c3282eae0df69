"""Open the store of an output directory, creating it or migrating the JSON files of format 1."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from masklike.core.atomic import write_atomic
from masklike.core.classes import ClassDefinition
from masklike.core.errors import MasklikeWarning, OutputError
from masklike.storage import files, layout
from masklike.storage.app_state import AppState, ExampleRecord
from masklike.storage.catalog import CatalogRow
from masklike.storage.database import FORMAT_VERSION, Database
from masklike.storage.entry import PARSE_ERRORS, EncodedInstance, ResultEntry, assign_instance_ids
from masklike.storage.fingerprint import FileFingerprint
from masklike.storage.items import ImageItem
from masklike.storage.store import Store, create_corrupt_entry, hash_render_inputs

BACKUP_DIRECTORY = "format1"


def open_store(database: Database, directory: Path) -> Store:
    """Return the store. A migration is one transaction, and changes no old file before it has committed."""
    state_directory = database.path.parent
    marker_path = state_directory / layout.FORMAT_MARKER
    version, marker = database.read_version(), files.read_bytes_or_none(marker_path)
    with _report_corruption(marker_path):
        metadata = {"format": 0} if marker is None else json.loads(marker)
        if (newest := max(version, metadata["format"])) > FORMAT_VERSION:
            raise OutputError(
                f"{directory} has format {newest}; this masklike reads up to format {FORMAT_VERSION}. "
                "Upgrade masklike, or choose another output directory."
            )
    if not version and metadata["format"] == FORMAT_VERSION:
        raise OutputError(f"{database.path} is missing or empty. Restore it, or choose another directory.")
    if not version:
        with database.transaction():
            database.create_schema()
            if metadata["format"] == 1:
                store = Store(database, directory)
                database.rollback_callbacks.clear()  # A rollback removes the tables that they read.
                _import_format1(store, state_directory, metadata)
        database.commit()
    if not database.is_read_only:
        if metadata["format"] == 1:
            write_atomic(state_directory / BACKUP_DIRECTORY / marker_path.name, marker or b"", durable=True)
        if metadata["format"] != FORMAT_VERSION:
            write_atomic(marker_path, json.dumps({"format": FORMAT_VERSION}).encode(), durable=True)
        for path in (state_directory / name for name in ("entries", "images.json", "app.json")):
            with files.convert_os_errors(path):
                if path.exists():
                    path.rename(state_directory / BACKUP_DIRECTORY / path.name)
    return Store(database, directory)


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except PARSE_ERRORS as error:
        remedy = "delete it and select the examples again" if path.stem == "app" else "use another directory"
        raise OutputError(f"{path} is corrupt ({error!r}). Restore it, or {remedy}.") from error


def _import_format1(store: Store, state_directory: Path, metadata: dict[str, Any]) -> None:
    app_path, catalog_path = state_directory / "app.json", state_directory / "images.json"
    with _report_corruption(state_directory / layout.FORMAT_MARKER):
        store.classes.set_active(metadata["classes"])
        store.database.set_setting("reading", metadata["reading"])
        if metadata["recipe"]:
            store.predictions.set_run_config(metadata["recipe"])
        for name, digest in metadata["published"].items():
            store.artifacts.register_file(name, digest, "")
    with _report_corruption(app_path):
        app = json.loads(app_path.read_bytes()) if app_path.exists() else None
        if app and app["format"] != 1:
            raise ValueError(f"format {app['format']}")
        draft_ids = set(app["unfinished"]) if app else set()
        renames = dict([app["renaming"]]) if app and app["renaming"] else {}  # An interrupted class rename.
    with _report_corruption(catalog_path):
        has_catalog = catalog_path.exists() or (state_directory / "entries").exists()
        for image_id, name, stem, path, frame, is_missing in (
            json.loads(files.read_bytes_or_none(catalog_path) or b"") if has_catalog else ()
        ):
            if stem.startswith("/") or Path(stem).drive or ".." in Path(stem).parts:
                raise ValueError(f"the stem {stem!r} points outside the output directory")
            row = CatalogRow(int(image_id), name, stem, path, frame, is_missing=bool(is_missing))
            entry_path = state_directory / f"entries/{row.id}.json"
            _import_source(store, row, entry_path, renames, is_draft=row.id in draft_ids)
    if app:
        with _report_corruption(app_path):
            _import_app_state(store, app)


def _import_source(
    store: Store, row: CatalogRow, entry_path: Path, renames: dict[str, str], *, is_draft: bool
) -> None:
    assert row.id is not None
    data, mask_name = files.read_bytes_or_none(entry_path), layout.get_output_name(row.stem)
    if data is None:
        if not row.is_missing:
            store.write_catalog_row(row)
        return
    try:
        entry, fingerprint, digests = _parse_entry(data, renames)
    except PARSE_ERRORS:
        store.write_catalog_row(row)
        corrupt_entry = create_corrupt_entry(f"The record entries/{entry_path.name} of {row.name}")
        warnings.warn(f"{entry_path.parents[2]}: {corrupt_entry.error}", MasklikeWarning, stacklevel=1)
        if (mask := store.artifacts.inspect_file(mask_name)).data:  # It may be the only copy of a review.
            store.set_annotation(row.id, corrupt_entry, mask.data)
            store.artifacts.register_file(mask_name, mask.digest, "")
        return
    if entry.error:
        if not row.is_missing:
            store.write_catalog_row(row)
            item = ImageItem(row.name, row.stem, Path(row.path))
            store.set_error(item, entry.error)
        return
    store.write_catalog_row(row)
    if entry.origin == "reviewed":
        entry = replace(entry, is_draft=is_draft)
        store.set_annotation(row.id, entry)
    elif fingerprint and entry.job == store.predictions.job_digest:
        store.predictions.add_prediction(fingerprint.sha256, row.frame, entry)
    store.set_rendered(row.id, fingerprint, entry)
    inputs = "" if renames else hash_render_inputs(fingerprint, entry)
    for kind, digest in digests.items():
        store.artifacts.register_file(layout.get_output_name(row.stem, kind), digest, inputs)


def _parse_entry(
    data: bytes, renames: dict[str, str]
) -> tuple[ResultEntry, FileFingerprint | None, dict[str, str]]:
    """Parse and validate an entry. Return it with its image's fingerprint and its files' digests."""
    values = json.loads(data)
    instances = _parse_instances(values["shapes"])
    scores = {str(name): float(score) for name, score in values["scores"].items()}
    if values["origin"] == "reviewed":
        instances = [
            each._replace(class_name=renames.get(each.class_name, each.class_name)) for each in instances
        ]
        scores |= {new: scores[old] for old, new in renames.items() if scores.get(old)}
    height, width = map(int, values["size_hw"])
    entry = ResultEntry(
        origin=values["origin"],
        job=str(values["job"]),
        error=str(values["error"]),
        size_hw=(height, width),
        spacing_xy_mm=values["spacing_xy_mm"] and tuple(values["spacing_xy_mm"]),
        scores=scores,
        instances=assign_instance_ids(instances),
    )
    for instance in entry.to_result().instances:
        left, top, right, bottom = instance.box
        if instance.class_name not in scores or min(left, top, width - right, height - bottom) < 0:
            raise ValueError("an instance has an unknown class or lies outside the image")
    if entry.origin not in ("model", "reviewed"):
        raise ValueError(f"unknown origin {entry.origin!r}")
    fingerprint = None
    if not entry.error:
        sha256, *stat = values["image"]
        fingerprint = FileFingerprint(str(sha256), *map(int, stat))
    return (
        entry,
        fingerprint,
        {kind: str(values["files"][kind]) for kind in layout.SUFFIXES & values["files"].keys()},
    )


def _parse_instances(rows: Sequence[Any]) -> list[EncodedInstance]:
    return [
        EncodedInstance(name, float(score), tuple(map(int, box)), int(area), counts)
        for name, score, box, area, counts in rows
    ]


def _import_app_state(store: Store, app: dict[str, Any]) -> None:
    active_names = store.classes.active_names
    # The app discards its classes when it finds a run that `masklike segment` has made since.
    if app["has_taught"] or app["borrows_concept"] or not store.predictions.run_config:
        definitions = [ClassDefinition(name, color=color) for name, color in app["classes"].items()]
        store.classes.set_definitions(definitions)
        store.classes.set_active(active_names)
    if app["has_taught"]:  # The stored concept was learned in the app.
        store.database.set_setting("command_digest", "")
    AppState(
        examples={
            int(image_id): ExampleRecord(tuple(record["absent"]), tuple(_parse_instances(record["rejected"])))
            for image_id, record in app["examples"].items()
        },
        threshold=app["threshold"],
        learns_from_corrections=app["learns"],
    ).save(store)
