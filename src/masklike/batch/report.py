"""Write `results.csv` and the contact sheet, and summarize an output directory."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from masklike.batch.folder import RunFolder
from masklike.core.errors import InputError
from masklike.core.overlay import Pixels, downscale_image, draw_overlay
from masklike.core.sampling import sample_evenly
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.encoders import encode_jpeg
from masklike.io.images import read_image
from masklike.storage import layout
from masklike.storage.entry import ResultEntry
from masklike.storage.items import ImageItem
from masklike.visualization.contact_sheet import draw_contact_sheet

CSV_COLUMNS = ("image", "class", "status", "score", "count", "area", "origin", "mask", "error")
_MISSING_MESSAGE = "The image is missing. Restore it, or delete its mask to remove this row."
_MAX_THUMBNAILS = 24
_THUMBNAIL_SIDE = 256
_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Image counts for an output directory, including the images of earlier runs.

    Attributes:
        path: The output directory.
        found: The number of images with at least one instance.
        absent: The number of images with no instance.
        failed: The number of images with an error instead of a result.
        missing: The number of images whose file is gone. Their rows and masks are kept.
        manual_count: The number of found or absent images that the user reviewed or edited.
        errors: The error messages of the first five failed images.
        min_score: The presence threshold of the results, or None if all were annotated manually.
        skipped: The name of each unsupported file in the inputs, and the reason.
        sidecar_count: The number of label, metadata and text files in the inputs, which are not listed.
    """

    path: Path
    found: int
    absent: int
    failed: int
    missing: int
    manual_count: int
    errors: tuple[str, ...]
    min_score: float | None
    skipped: tuple[tuple[str, str], ...] = ()
    sidecar_count: int = 0


def write_reports(run_folder: RunFolder, *, table_only: bool = False) -> Summary:
    """Write `results.csv` and, unless `table_only`, the contact sheet from the stored results."""
    csv_buffer = io.BytesIO()
    csv_buffer.write(encode_csv_row(CSV_COLUMNS))
    found: list[str] = []  # Names, which take less memory than items.
    absent: list[str] = []
    errors: list[str] = []
    manual_count = missing_count = 0
    for item in run_folder.store.iterate_items():
        if entry := run_folder.get_entry(item):
            csv_buffer.writelines(map(encode_csv_row, _create_rows(item, entry, run_folder.classes)))
            if entry.error:
                errors.append(entry.error)
            elif entry.is_missing:
                missing_count += 1
            else:
                (found if entry.instances else absent).append(item.name)
                manual_count += entry.origin != "model"
    run_folder.write_report(layout.RESULTS_CSV, csv_buffer.getvalue())
    if not table_only:
        run_folder.write_report(layout.CONTACT_SHEET, _encode_contact_sheet(run_folder, found, absent))
    return Summary(
        path=run_folder.path,
        found=len(found),
        absent=len(absent),
        failed=len(errors),
        missing=missing_count,
        manual_count=manual_count,
        errors=tuple(errors[:_MAX_REPORTED_ERRORS]),
        min_score=(run_folder.run_config or {}).get("min_score"),
    )


def _create_rows(item: ImageItem, entry: ResultEntry, classes: Sequence[str]) -> Iterator[tuple[object, ...]]:
    """Yield a row for each class. Beside an error, it shows the image's last result, if there is one."""
    error = entry.error or (_MISSING_MESSAGE if entry.is_missing else "")
    origin = "draft" if entry.is_draft else entry.origin
    for name, score in entry.with_classes(classes).scores.items():
        areas = [instance.area for instance in entry.instances if instance.class_name == name]
        status = "error" if entry.error else "missing" if error else "found" if areas else "absent"
        values = round(score, 4), len(areas), sum(areas), origin, layout.get_output_name(item.stem)
        yield item.name, name, status, *(values if entry.scores else [""] * len(values)), error


def _encode_contact_sheet(run_folder: RunFolder, found: list[str], absent: list[str]) -> bytes:
    """Sample images evenly. Three quarters of the thumbnails are reserved for `found`, however rare."""
    names = sample_evenly(found, _MAX_THUMBNAILS - min(len(absent), _MAX_THUMBNAILS // 4))
    names += sample_evenly(absent, _MAX_THUMBNAILS - len(names))
    thumbnails = []
    for item in map(run_folder.store.get_item, names):
        with suppress(InputError):  # The image may have been deleted since it was segmented.
            if entry := run_folder.get_entry(item):
                thumbnails.append(_draw_thumbnail(run_folder, item, entry))
    if not thumbnails:
        return b""
    return encode_jpeg(np.asarray(draw_contact_sheet(thumbnails, _THUMBNAIL_SIDE)), quality=85)


def _draw_thumbnail(run_folder: RunFolder, item: ImageItem, entry: ResultEntry) -> tuple[Pixels, str]:
    """Return an (H, W, 3) overlay and its caption."""
    result = entry.with_classes(run_folder.classes).to_result()
    image = read_image(item.source, run_folder.reading, min_side=_THUMBNAIL_SIDE)
    pixels = downscale_image(image.pixels, _THUMBNAIL_SIDE)
    scale = _THUMBNAIL_SIDE // max(pixels.shape[:2])
    caption = f"{result.score:.2f}{'' if entry.instances else ' absent'} {item.name}"
    pixels = pixels.repeat(scale, axis=0).repeat(scale, axis=1)
    return draw_overlay(pixels, result, run_folder.store.classes.colors), caption
