"""Sort and page the objects of many images, measuring only those that a page needs."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from cachetools import LRUCache

from masklike.annotation.workspace import Workspace
from masklike.core.errors import InputError
from masklike.core.result import Result
from masklike.io.measurements import measure_objects, read_channel_values

PAGE_SIZE = 100
MAX_LISTED_OBJECTS, MAX_MEASURED_OBJECTS = 1_000_000, 20_000

type Row = dict[str, Any]


class _Object(NamedTuple):
    """The stored values of one instance. `position` is its index in the image's result at `revision`."""

    image_index: int
    revision: int
    position: int
    class_name: str
    score: float
    area: int


_STORED_COLUMNS = {"image": "image_index", "class": "class_name", "score": "score", "area_px": "area"}


@dataclass(frozen=True)
class MeasurementPage:
    """`rows` have the columns of the `measurements` export, with `id` instead of the image's name."""

    object_count: int
    offset: int
    page_size: int
    rows: list[Row]


class MeasurementTable:
    """Thread-safe. Objects and rows are cached until their image's status changes."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._objects: dict[int, list[_Object]] = {}
        self._rows: LRUCache[_Object, Row] = LRUCache(2 * MAX_MEASURED_OBJECTS)
        self._lock = threading.Lock()

    def get_page(
        self,
        indices: Sequence[int],
        column: str,
        *,
        descending: bool,
        offset: int,
        area_range: tuple[float, float],
    ) -> MeasurementPage:
        """Return the rows from `offset`, of the objects in these images whose area is in `area_range`."""
        statuses, (min_area, max_area) = self._workspace.status_index.statuses, area_range
        _check_count(sum(statuses[index].instance_count for index in indices), MAX_LISTED_OBJECTS, "list")
        with self._lock:
            objects = [
                x
                for index in sorted(set(indices))
                for x in self._list_objects(index)
                if min_area <= x.area <= max_area
            ]
            if field := _STORED_COLUMNS.get(column):
                objects.sort(key=lambda each: getattr(each, field), reverse=descending)
            else:
                _check_count(len(objects), MAX_MEASURED_OBJECTS, f"sort by {column}")
                values = {each: row.get(column) for each, row in self._measure_objects(objects).items()}
                objects.sort(key=lambda each: _get_sort_key(values.get(each), descending))
            offset = min(offset, max(0, len(objects) - 1) // PAGE_SIZE * PAGE_SIZE)
            page = objects[offset : offset + PAGE_SIZE]
            rows = self._measure_objects(page)
        return MeasurementPage(len(objects), offset, PAGE_SIZE, [rows[each] for each in page if each in rows])

    def _list_objects(self, index: int) -> list[_Object]:
        status, objects = self._workspace.status_index.statuses[index], self._objects.get(index)
        if not status.instance_count:
            return []
        if not objects or objects[0].revision != status.revision:
            status, entry = self._workspace.status_index.refresh_image(index)
            instances = enumerate(entry.instances if entry and not entry.error else ())
            objects = [
                _Object(index, status.revision, i, x.class_name, x.score, x.area) for i, x in instances
            ]
            self._objects[index] = objects
        return objects

    def _measure_objects(self, objects: Sequence[_Object]) -> dict[_Object, Row]:
        """Return each object's row, unless its image has changed meanwhile. Reads each image once."""
        workspace, rows = self._workspace, {each: self._rows[each] for each in objects if each in self._rows}
        for index, group in groupby(sorted(set(objects) - rows.keys()), lambda each: each.image_index):
            status, entry = workspace.status_index.refresh_image(index)
            current = [each for each in group if each.revision == status.revision]
            if not (entry and current):
                continue
            instances = tuple(entry.instances[each.position].to_instance(entry.size_hw) for each in current)
            values = None
            with suppress(InputError):  # An unreadable image has no intensity columns.
                values = read_channel_values(
                    workspace.items[index].source, workspace.image_cache.read_options
                )
            measured = measure_objects(Result(entry.size_hw, {}, instances), values, entry.spacing_xy_mm)
            for each, row in zip(current, measured, strict=True):
                rows[each] = self._rows[each] = {"id": index, **row, "object": each.position + 1}
        return rows


def _get_sort_key(value: object, descending: bool) -> float:
    """Sort empty cells last."""
    return (-value if descending else value) if isinstance(value, int | float) else math.inf


def _check_count(object_count: int, limit: int, action: str) -> None:
    if object_count > limit:
        raise InputError(
            f"Cannot {action} {object_count:,} objects; the limit is {limit:,}. "
            "Narrow the filters, or export the measurements."
        )
