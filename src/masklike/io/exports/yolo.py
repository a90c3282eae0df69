"""Write YOLO segmentation in the Ultralytics layout."""

import re

import cv2
import numpy as np
import yaml

from masklike.io.exports.job import ExportJob
from masklike.io.exports.polygons import Ring, join_rings, trace_pixel_rings
from masklike.io.exports.splits import open_split_lists

# Readers turn a coordinate into a pixel by truncating or by rounding. These offsets survive both.
_OFFSET = 0.25
_PIXEL_SQUARE = _OFFSET + 0.2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def write_yolo(job: ExportJob) -> None:
    """Write `data.yaml`, the training and validation lists, and parallel trees `images/` and `labels/`."""
    class_ids = job.get_class_ids(0, range(len(job.classes)))  # Trainers require contiguous ids.
    with open_split_lists(job) as lists:
        for record, name in job.copy_images("images/", rename=_escape_images_directory, pairs_by_stem=True):
            instances = record.result.instances
            rows, has_bridges = [], False
            for instance in instances:
                rings = trace_pixel_rings(instance)
                coordinates = _format_coordinates(join_rings(rings), instance.size_hw)
                rows.append(f"{class_ids[instance.class_name]} {coordinates}\n")
                has_bridges |= len(rings) > 1
            job.output.write(f"labels/{_escape_images_directory(record.stem)}.txt", "".join(rows).encode())
            if has_bridges:
                job.record_loss(
                    "holes or separate parts are joined to the outline by a thin line, "
                    "as YOLO has one polygon an object. coco keeps them apart."
                )
            lists.add_line(record, f"./images/{name}")
    # With no `path`, the lists are found beside this file, so the directory can be moved.
    data = {"train": "train.txt", "val": "val.txt" if lists.can_validate else "train.txt"}
    content = {**data, "names": {class_id: name for name, class_id in class_ids.items()}}
    job.output.write("data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False).encode())


def _escape_images_directory(path: str) -> str:
    """Rename nested `images` directories: trainers find labels by replacing the last one in a path."""
    return re.sub(r"(?<![^/])(images_*)/", r"\1_/", path)


def _format_coordinates(corners: Ring, size_hw: tuple[int, int]) -> str:
    points = corners + _OFFSET
    if len(corners) < 3:  # A pixel or a straight line: widen it a little, as a row needs three points.
        squares = (corners[:, None] + _PIXEL_SQUARE).reshape(-1, 2)
        points = cv2.convexHull(squares.astype(np.float32)).reshape(-1, 2)
    digits = max(6, len(str(max(size_hw))) + 2)
    return " ".join(map(f"%.{digits}f".__mod__, (points / size_hw[::-1]).ravel().tolist()))
