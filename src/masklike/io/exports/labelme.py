"""Write labelme JSON files, each beside its image."""

import base64
from typing import Any

import numpy as np

from masklike.core.result import Instance
from masklike.io.exports.encoders import encode_png
from masklike.io.exports.job import ExportJob, encode_json, round_score
from masklike.io.exports.names import UNPRINTABLE_PATTERN
from masklike.io.exports.polygons import join_rings, trace_pixel_rings

_VERSION = "5.4.1"  # A format version that supports mask shapes.
_RESERVED_NAMES = ("__ignore__", "_background_", "__background__")


def write_labelme(job: ExportJob) -> None:
    """Write each instance as an editable polygon, or as a mask shape if no simple polygon is exact."""
    labels = job.get_class_labels(rf"{UNPRINTABLE_PATTERN}|^\s|\s$", _RESERVED_NAMES)
    # The class list for labelme's `--labels` option. Its converters number the lines from -1.
    class_ids = job.get_class_ids(1, range(1, len(labels) + 1))
    lines = [*_RESERVED_NAMES[:2], *(labels[name] for name in sorted(labels, key=class_ids.__getitem__))]
    job.output.write("labels.txt", "".join(f"{line}\n" for line in lines).encode())
    for record, name in job.copy_images(""):
        height, width = record.result.size_hw
        content: dict[str, Any] = {
            "version": _VERSION,
            "flags": {},
            "shapes": [_make_shape(item, labels[item.class_name]) for item in record.result.instances],
            "imagePath": name.rpartition("/")[2],
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        job.output.write(f"{record.stem}.json", encode_json(content))


def _make_shape(instance: Instance, label: str) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "label": label,
        "group_id": None,
        "description": f"score {round_score(instance.score)}",
        "flags": {},
    }
    rings = trace_pixel_rings(instance)
    if len(rings) == 1 and len(corners := join_rings(rings)) >= 3:
        return {**shape, "shape_type": "polygon", "points": corners, "mask": None}
    left, top, right, bottom = instance.box
    mask = base64.b64encode(encode_png(instance.crop * np.uint8(255))).decode()
    return {**shape, "shape_type": "mask", "points": [[left, top], [right - 1, bottom - 1]], "mask": mask}
