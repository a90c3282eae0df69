"""Write tables with one row per instance, per image and class, and per 3D object."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import numpy as np

from masklike.core.errors import InputError
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.job import ExportJob
from masklike.io.exports.record import Record
from masklike.io.exports.source_images import locate_record
from masklike.io.geo import Georeference
from masklike.io.measurements import measure_objects, read_channel_values, summarize_objects
from masklike.io.measurements.objects import ChannelValues
from masklike.io.measurements.units import Row
from masklike.io.sequences import FrameSequence
from masklike.io.volumes.dicom_headers import find_slice_series
from masklike.io.volumes.dicom_series import index_slice_files

if TYPE_CHECKING:
    from masklike.io.measurements.volumes import VolumeObject

_POSITION_COLUMNS = ("z", "t", "time_s")
_OBJECT_COLUMNS = (
    *("image", "object", "class", "score", "area_px", "left", "top", "right", "bottom"),
    *("centre_x", "centre_y", "area_mm2", "width_mm", "height_mm", "centre_x_mm", "centre_y_mm"),
    *_POSITION_COLUMNS,
    *("track_id", "perimeter_px", "major_axis_px", "minor_axis_px", "solidity"),
    *("perimeter_mm", "major_axis_mm", "minor_axis_mm"),
    *(
        column
        for unit in ("um", "m")
        for column in (
            f"area_{unit}2",
            *(f"{name}_{unit}" for name in ("centre_x", "centre_y", "perimeter", "major_axis", "minor_axis")),
        )
    ),
)
_IMAGE_COLUMNS = ("image", "class", "objects", "area_px", "area_mm2", *_POSITION_COLUMNS)


class _Table:
    """A CSV file that gains a column for each new key. Rows wait in a temporary file for the header."""

    def __init__(self, job: ExportJob, name: str, columns: Sequence[str]) -> None:
        self._job, self._name = job, name
        self._columns = dict.fromkeys(columns)
        self._rows = TemporaryFile("w+", encoding="ascii", dir=job.output.staging)  # noqa: SIM115

    def add_row(self, row: Row) -> None:
        self._columns |= dict.fromkeys(row)
        self._rows.write(json.dumps(list(map(row.get, self._columns))) + "\n")

    def write_file(self) -> None:
        self._rows.seek(0)
        with self._job.output.open(self._name) as file:
            file.write(encode_csv_row(self._columns))
            for cells in map(json.loads, self._rows):
                file.write(encode_csv_row(cells + [None] * (len(self._columns) - len(cells))))

    def close(self) -> None:
        self._rows.close()


class _VolumeTable(_Table):
    """Joins the instances of a volume that share a time point and a track id into 3D objects."""

    def __init__(self, job: ExportJob) -> None:
        super().__init__(job, "objects_3d.csv", ("volume", "t"))
        self._volume_name: str | None = None
        self._objects: dict[tuple[int, int], VolumeObject] = {}

    def add_slice(
        self, record: Record, frames: FrameSequence, index: int, values: ChannelValues | None
    ) -> None:
        from masklike.io.measurements.volumes import VolumeObject  # Imports SciPy.

        z, t = frames.get_position(index)
        if z is None or all(instance.track_id is None for instance in record.result.instances):
            return
        if record.sequence_name != self._volume_name:
            self._flush_objects()
            self._volume_name = record.sequence_name
        for instance in record.result.instances:
            if instance.track_id is not None:
                if (key := (t, instance.track_id)) not in self._objects:
                    self._objects[key] = VolumeObject(frames.geometry)
                self._objects[key].add_section(z, instance, values)

    def write_file(self) -> None:
        if self._volume_name is not None:
            self._flush_objects()
            super().write_file()

    def _flush_objects(self) -> None:
        for key in sorted(self._objects):
            self.add_row({"volume": self._volume_name, "t": key[0], **self._objects.pop(key).to_row()})


def write_measurements(job: ExportJob) -> None:
    """Write `objects.csv`; `images.csv`, which also lists empty images; and for volumes `objects_3d.csv`."""
    with ExitStack() as stack:
        objects = stack.enter_context(closing(_Table(job, "objects.csv", _OBJECT_COLUMNS)))
        images = stack.enter_context(closing(_Table(job, "images.csv", _IMAGE_COLUMNS)))
        volumes = stack.enter_context(closing(_VolumeTable(job)))
        index_directory = lru_cache(maxsize=4)(index_slice_files)
        for record in job.iter_records():
            values = _read_values(job, record) if record.result.instances else None
            cells: Row = {"image": record.name}
            if located := job.locate_frame(record):
                frames, index = located
                time = frames.get_time(index)
                position = *frames.get_position(index), time and round(time, 6)
                cells |= zip(_POSITION_COLUMNS, position, strict=True)
                volumes.add_slice(record, frames, index, values)
            elif _is_dicom_slice(record):  # Its name does not tell its position.
                cells |= zip("zt", index_directory(record.path.parent).get(record.path, ()), strict=False)
            georeference = _read_georeference(job, record)
            for row in measure_objects(record.result, values, record.spacing_xy_mm):
                objects.add_row(cells | row | _locate_centroid(row, georeference))
            for row in summarize_objects(record.result, record.spacing_xy_mm):
                images.add_row(cells | row)
        for table in (objects, images, volumes):
            table.write_file()


def _is_dicom_slice(record: Record) -> bool:
    with suppress(InputError):  # `_read_values` records the loss.
        return isinstance(record.source, Path) and find_slice_series(record.source) is not None
    return False


def _read_georeference(job: ExportJob, record: Record) -> Georeference | None:
    try:
        raster = locate_record(record, job.reading)
    except InputError:  # `_read_values` records the loss.
        return None
    return raster.georeference if raster else None


def _locate_centroid(row: Row, georeference: Georeference | None) -> Row:
    """Return the centroid's cells in the raster's coordinate system, if it has one."""
    if not georeference:
        return {}
    x, y = georeference.to_world(np.array([[row["centre_x"], row["centre_y"]]]))[0].round(9).tolist()
    return {"world_x": x, "world_y": y, "crs": georeference.crs_name}


def _read_values(job: ExportJob, record: Record) -> ChannelValues | None:
    """Return a record's original values, or record a loss if its image is unreadable or has changed."""
    try:
        values = read_channel_values(record.source, job.reading)
        if tuple(values.shape[:2]) == tuple(record.result.size_hw):
            return values
    except InputError:
        pass
    job.record_loss("the intensity cells are empty, because the image is unreadable or has changed size.")
    return None
