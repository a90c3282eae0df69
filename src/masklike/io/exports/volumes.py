"""Assemble the results of slices into label volumes and DICOM SEG files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.images import record_overlap_loss
from masklike.io.exports.job import ExportJob
from masklike.io.exports.names import sanitize_stem
from masklike.io.exports.rasters import rasterize_instances
from masklike.io.exports.record import Record
from masklike.io.images import Frame
from masklike.io.volumes import Volume, VolumeSlice, VolumeSlices, is_volume, read_volume
from masklike.io.volumes.dicom_headers import find_slice_series
from masklike.io.volumes.dicom_seg import encode_dicom_seg
from masklike.io.volumes.formats import encode_label_volume
from masklike.io.volumes.frames import index_stored_frames

_MAX_LABEL = 65535


@dataclass(eq=False)
class _LabelVolume:
    """The labels of a volume whose slices are arriving."""

    name: str  # The relative path of its label file.
    slices: VolumeSlices
    indices: dict[tuple[Path, int], int] | None  # By file and frame, unless the frame is the slice index.
    labels: np.ndarray
    values: dict[tuple[str, int | None], int] = field(default_factory=dict)  # By class and track id.
    filled: set[int] = field(default_factory=set)


def write_label_volumes(job: ExportJob) -> None:
    """Write each volume's class ids in its own format, and `classes.csv`."""
    class_ids = job.get_class_ids(1, range(1, _MAX_LABEL + 1))
    for each in _assemble_volumes(job, lambda _, instance: class_ids[instance.class_name]):
        job.output.write(each.name, encode_label_volume(each.name, each.labels, each.slices.volume))
    rows = [("value", "class"), *((value, name) for name, value in class_ids.items())]
    job.output.write("classes.csv", b"".join(map(encode_csv_row, rows)))


def write_dicom_seg(job: ExportJob) -> None:
    """Write a DICOM SEG for each series, with a segment for each class or tracked object."""

    def get_value(target: _LabelVolume, instance: Instance) -> int:
        return target.values.setdefault((instance.class_name, instance.track_id), len(target.values) + 1)

    for each in _assemble_volumes(job, get_value, only_dicom=True):
        keys = sorted(each.values, key=lambda key: (job.classes.index(key[0]), key[1] or 0))
        class_names = [name for name, _ in keys]
        numbers = np.zeros(len(keys) + 1, np.uint16)
        names = {1: job.classes[0]} if job.classes else {}  # A SEG has a segment even if nothing was found.
        for number, (name, track_id) in enumerate(keys, 1):
            numbers[each.values[name, track_id]] = number
            names[number] = f"{name} {track_id}" if track_id and class_names.count(name) > 1 else name
        for plane in each.labels[0]:
            plane[...] = numbers[plane]
        data = encode_dicom_seg(each.labels, each.slices.volume, names)
        job.output.write(each.name.removesuffix(".nii.gz") + ".dcm", data)


def _assemble_volumes(
    job: ExportJob, get_value: Callable[[_LabelVolume, Instance], int], *, only_dicom: bool = False
) -> Iterator[_LabelVolume]:
    """Yield each volume when its last slice has arrived, so that few are in memory, and partial ones last."""
    index = _VolumeIndex(job, only_dicom)
    for record, (target, slice_index) in job.iter_loaded(index.locate_slice):
        values = [get_value(target, instance) for instance in record.result.instances]
        target.slices.select(target.labels, slice_index)[...] = rasterize_instances(record.result, values)
        record_overlap_loss(job, record.result)
        target.filled.add(slice_index)
        if len(target.filled) == len(target.slices):
            yield index.remove_volume(target)
    for target in index.get_pending_volumes():
        missing_count = len(target.slices) - len(target.filled)
        job.record_note(f"In {target.name}, {missing_count:,} slices have no result and are written as 0.")
        yield target
    if not index.names:
        kind = "a DICOM series" if only_dicom else "a volume"
        raise InputError(f"No result is a slice of {kind}, which this format needs. Export as masks.")


class _VolumeIndex:
    """Finds the volume and the slice of each record, reading each volume's headers once."""

    def __init__(self, job: ExportJob, only_dicom: bool) -> None:
        self._job, self._only_dicom = job, only_dicom
        # By path and series. A string is an error, and None means that there is nothing to write.
        self._volumes: dict[tuple[Path, str | None], _LabelVolume | str | None] = {}
        self.names: set[str] = set()

    def locate_slice(self, record: Record) -> tuple[_LabelVolume, int] | None:
        """Return a record's volume and slice index, or None if it is a separate image."""
        source, slices = record.source, _get_tracked_slices(record)
        path = slices.volume.path if slices else Path(source.path if isinstance(source, Frame) else source)
        is_file = not slices and not isinstance(source, Frame)
        key = (find_slice_series(path) if is_file else None) or (path, self._job.reading.series)
        if key not in self._volumes:
            try:
                self._volumes[key] = self._open_volume(record, *key, slices)
            except InputError as error:
                self._volumes[key] = str(error)
        target = self._volumes[key]
        if isinstance(target, str):
            raise InputError(target)
        if target is None:
            self._job.record_loss(
                "nothing is written, because the image is not a slice that the format holds."
            )
            return None
        index = record.frame_index
        if index is None:
            index = (self._job.reading.page or 0) if len(target.slices) > 1 and key[0] == path else 0
        if target.indices is not None:
            index = target.indices.get((path, index), -1)
        if not 0 <= index < len(target.slices) or tuple(record.result.size_hw) != target.slices.size_hw:
            raise InputError(f"{record.name} is not a slice of the volume as it is now. Segment it again.")
        return target, index

    def remove_volume(self, target: _LabelVolume) -> _LabelVolume:
        """Stop holding a complete volume, and return it."""
        self._volumes = {key: each for key, each in self._volumes.items() if each is not target}
        return target

    def get_pending_volumes(self) -> list[_LabelVolume]:
        return [each for each in self._volumes.values() if isinstance(each, _LabelVolume) and each.filled]

    def _open_volume(
        self, record: Record, path: Path, series: str | None, slices: VolumeSlices | None
    ) -> _LabelVolume | None:
        indices = None
        if slices is None:
            if not (path.is_dir() or is_volume(path)):
                return None
            volume = read_volume(path, replace(self._job.reading, series=series))
            indices = index_stored_frames(volume)
            slices = volume.get_slices(None if indices is None else "z")
        if self._only_dicom and slices.volume.format != "dicom":
            return None
        return _LabelVolume(
            self._claim_name(record, slices.volume), slices, indices, slices.volume.create_labels()
        )

    def _claim_name(self, record: Record, volume: Volume) -> str:
        """Return the label file's relative path, with a counter if a directory has several series."""
        is_slice_name = record.frame_index is not None or volume.path.is_dir()
        volume_name = record.name.rpartition("/")[0] if is_slice_name else record.name
        directory, separator, _ = volume_name.rpartition("/")
        name = base = sanitize_stem(directory + separator + volume.label_name)
        suffix = base[-7:] if base.lower().endswith(".nii.gz") else Path(base).suffix
        counter = 1
        while name.casefold() in self.names:
            counter += 1
            name = f"{base.removesuffix(suffix)}~{counter}{suffix}"
        self.names.add(name.casefold())
        return name


def _get_tracked_slices(record: Record) -> VolumeSlices | None:
    source = record.position[0].get_source(record.position[1]) if record.position else record.source
    return source.slices if isinstance(source, VolumeSlice) else None
