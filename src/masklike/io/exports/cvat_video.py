"""Write CVAT for video 1.1. The tracks are polygons, because CVAT cannot open a track of masks."""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import groupby
from typing import BinaryIO
from xml.sax.saxutils import quoteattr

from masklike.core.result import Instance
from masklike.io.exports.cvat import write_labels
from masklike.io.exports.job import ExportJob
from masklike.io.exports.polygons import join_rings, trace_edge_rings
from masklike.io.exports.record import Record
from masklike.io.exports.tracks import group_frames, select_tracked
from masklike.io.exports.xml_elements import encode_xml, make_element


def write_cvat_video(job: ExportJob) -> None:
    """Write one XML file per sequence, and `labels.json` for a new task's raw label editor."""
    labels, header = write_labels(job, mode="interpolation")
    for name, records in group_frames(job, select_tracked(job, job.iter_records())):
        with job.output.open(f"{name}.xml") as file:
            file.write(header)
            _write_tracks(file, records, labels)
            file.write(b"</annotations>\n")


def _write_tracks(file: BinaryIO, records: Iterable[Record], labels: Mapping[str, str]) -> None:
    with closing(sqlite3.connect("")) as shapes:  # A temporary database, which sorts by track on disk.
        shapes.execute("CREATE TABLE shapes (track_id, label, frame, points)")
        last_frame = 0
        for record in records:
            last_frame = record.frame_index or 0
            for instance in record.result.instances:
                row = instance.track_id, labels[instance.class_name], last_frame, _format_points(instance)
                shapes.execute("INSERT INTO shapes VALUES (?, ?, ?, ?)", row)
        rows = shapes.execute(
            "SELECT *, LEAD(frame) OVER (PARTITION BY track_id ORDER BY frame) "
            "FROM shapes ORDER BY track_id, frame"
        )
        for track_id, track_rows in groupby(rows, lambda row: row[0]):
            for index, (_, label, frame, points, next_frame) in enumerate(track_rows):
                if not index:
                    file.write(f'<track id="{track_id}" label={quoteattr(label)} source="auto">\n'.encode())
                file.write(_encode_polygon(frame, points, is_outside=False))
                if next_frame != frame + 1 and frame < last_frame:  # CVAT would extend the last shape.
                    file.write(_encode_polygon(frame + 1, points, is_outside=True))
            file.write(b"</track>\n")


def _format_points(instance: Instance) -> str:
    return ";".join(f"{x},{y}" for x, y in join_rings(trace_edge_rings(instance)).tolist())


def _encode_polygon(frame: int, points: str, *, is_outside: bool) -> bytes:
    flags = {"keyframe": 1, "outside": int(is_outside), "occluded": 0}
    return encode_xml(make_element("polygon", frame=frame, **flags, points=points, z_order=0))
