"""Write the formats that keep each object's identity as a mask value or an id: DAVIS and MOTS."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, groupby

from masklike.core.errors import InputError, OutputError
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.encoders import encode_palette
from masklike.io.exports.images import record_overlap_loss
from masklike.io.exports.job import ExportJob
from masklike.io.exports.names import sanitize_stem
from masklike.io.exports.rasters import rasterize_instances
from masklike.io.exports.record import Record
from masklike.io.exports.voc import PALETTE
from masklike.io.rle import encode_coco

_DAVIS_RESOLUTION = "Full-Resolution"
_MAX_DAVIS_VALUE = 254  # 255 means "ignore".
_MOTS_IDS_PER_CLASS = 1000
_MOTS_IGNORE_CLASS = 10
_MOTS_OVERFLOW_ID = 1_000_000


def group_frames(job: ExportJob, records: Iterable[Record]) -> Iterator[tuple[str, Iterator[Record]]]:
    """Yield each sequence's safe name and its records. Raise `InputError` if no record is a frame."""

    def is_frame(record: Record) -> bool:
        if record.sequence_name is None:
            job.record_loss("nothing is written, because the image is not a frame of a sequence.")
        return record.sequence_name is not None

    has_frames = False
    for name, frames in groupby(filter(is_frame, records), lambda record: record.sequence_name):
        has_frames = True
        yield sanitize_stem(name or "frames"), frames
    if not has_frames:
        raise InputError("The results are of separate images, not frames. Run `masklike track` on them.")


def select_tracked(job: ExportJob, records: Iterable[Record]) -> Iterator[Record]:
    """Drop instances without a track id. Raise `InputError` if there are only such instances."""
    has_tracked = has_untracked = False
    for record in records:
        tracked = tuple(instance for instance in record.result.instances if instance.track_id is not None)
        has_tracked |= bool(tracked)
        if len(tracked) < len(record.result.instances):
            has_untracked = True
            job.record_loss("objects without a track id are left out. coco keeps them.")
        yield replace(record, result=replace(record.result, instances=tracked))
    if has_untracked and not has_tracked:
        raise InputError("The objects have no track ids, which this format needs. Run `masklike track`.")


def write_davis(job: ExportJob) -> None:
    """Write the DAVIS 2017 layout, and `tracks.csv` with the track id and class of each mask value."""
    copies = job.copy_images(f"JPEGImages/{_DAVIS_RESOLUTION}/", as_jpeg=True)
    with job.output.open("ImageSets/2017/val.txt") as names, job.output.open("tracks.csv") as table:
        table.write(encode_csv_row(["sequence", "value", "track_id", "class"]))
        for name, records in group_frames(job, select_tracked(job, (record for record, _ in copies))):
            names.write(f"{name}\n".encode())
            values: dict[int | None, int] = {}
            for record in records:
                for instance in sorted(record.result.instances, key=lambda each: each.track_id or 0):
                    if instance.track_id not in values:
                        value = values[instance.track_id] = _claim_davis_value(
                            instance.track_id, values, name
                        )
                        table.write(encode_csv_row([name, value, instance.track_id, instance.class_name]))
                labels = rasterize_instances(
                    record.result, [values[x.track_id] for x in record.result.instances]
                )
                path = f"Annotations/{_DAVIS_RESOLUTION}/{record.stem}.png"
                job.output.write(path, encode_palette(labels, PALETTE))
                record_overlap_loss(job, record.result)


def write_mots(job: ExportJob) -> None:
    """Write one MOTS text file per sequence, and `classes.csv`."""
    class_ids = dict(zip(job.classes, (n for n in count(1) if n != _MOTS_IGNORE_CLASS), strict=False))
    rows = [("class_id", "class"), *((class_id, name) for name, class_id in class_ids.items())]
    job.output.write("classes.csv", b"".join(map(encode_csv_row, rows)))
    for name, records in group_frames(job, select_tracked(job, job.iter_records())):
        with job.output.open(f"instances_txt/{name}.txt") as file:
            for record in records:
                instances, (height, width) = record.result.instances, record.result.size_hw
                # MOTS forbids overlapping masks.
                labels = rasterize_instances(record.result, range(1, len(instances) + 1))
                record_overlap_loss(job, record.result)
                for number, instance in enumerate(instances, 1):
                    class_id, track_id = class_ids[instance.class_name], instance.track_id or 0
                    base = (
                        class_id * _MOTS_IDS_PER_CLASS
                        if track_id < _MOTS_IDS_PER_CLASS
                        else _MOTS_OVERFLOW_ID
                    )
                    rle = encode_coco(labels[instance.window] == number, instance.box, instance.size_hw)
                    cells = record.frame_index, base + track_id, class_id, height, width, rle["counts"]
                    file.write(" ".join(map(str, cells)).encode() + b"\n")


def _claim_davis_value(track_id: int | None, values: dict[int | None, int], name: str) -> int:
    """Return `track_id` if it is a free mask value, and else the lowest free one."""
    valid_values = range(1, _MAX_DAVIS_VALUE + 1)
    for value in chain([track_id or 0], valid_values):
        if value in valid_values and value not in values.values():
            return value
    raise OutputError(
        f"{name} has more objects than the {_MAX_DAVIS_VALUE} that DAVIS holds. Export as mots."
    )
