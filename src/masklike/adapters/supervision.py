"""Convert a result to `supervision.Detections`."""

from typing import Any

import numpy as np

from masklike.core.errors import import_extra
from masklike.core.result import Result
from masklike.io.rle import encode_coco

_MAX_DENSE_BYTES = 1 << 28


def to_supervision(result: Result) -> Any:
    """Convert `result` to `supervision.Detections`, with class names in `data["class_name"]`.

    Returns:
        (N, 4) boxes, (N,) scores and class ids, and (N, H, W) bool masks (`CompactMask` above 256 MiB).
    """
    sv = import_extra("supervision", "supervision", "Converting to supervision")
    instances, (height, width) = result.instances, result.size_hw
    boxes = np.array([instance.box for instance in instances], dtype=np.float32).reshape(-1, 4)
    if len(instances) * height * width <= _MAX_DENSE_BYTES:
        masks = np.zeros((len(instances), height, width), dtype=bool)
        for mask, instance in zip(masks, instances, strict=True):
            mask[instance.window] = instance.crop
    else:
        rles = [encode_coco(instance.crop, instance.box, instance.size_hw) for instance in instances]
        masks = sv.CompactMask.from_coco_rle(rles, boxes - (0, 0, 1, 1), result.size_hw)
    names, classes = [instance.class_name for instance in instances], list(result.scores)
    return sv.Detections(
        xyxy=boxes,
        mask=masks,
        confidence=np.array([instance.score for instance in instances], dtype=np.float32),
        class_id=np.array([classes.index(name) for name in names], dtype=int),
        data={"class_name": np.array(names, dtype=str)},
    )
