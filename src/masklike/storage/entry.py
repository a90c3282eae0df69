"""The stored result of one image, and its JSON serialization."""

import json
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from masklike.core.result import Instance, Result
from masklike.io.rle import decode_coco, encode_coco
from masklike.storage.class_table import ClassTable

PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_MIN_MATCHING_BOX_IOU = 0.1


class EncodedInstance(NamedTuple):
    """An `Instance` whose cropped mask is a COCO run-length string.

    `id` is unique within an image, equal at every threshold, and kept when the instance is edited.
    """

    class_name: str
    score: float
    box: tuple[int, ...]
    area: int
    counts: str
    id: int = 0
    track_id: int | None = None

    @classmethod
    def from_instance(cls, instance: Instance) -> EncodedInstance:
        box, counts = tuple(map(int, instance.box)), encode_coco(instance.crop)["counts"]
        return cls(
            instance.class_name, float(instance.score), box, instance.area, counts, 0, instance.track_id
        )

    def to_instance(self, size_hw: tuple[int, int]) -> Instance:
        left, top, right, bottom = self.box
        crop = decode_coco({"size": [bottom - top, right - left], "counts": self.counts})
        return Instance(self.class_name, self.score, (left, top, right, bottom), crop, size_hw, self.track_id)

    def to_json(self, classes: ClassTable) -> list[Any]:
        return [classes.get_id(self.class_name), *self[1:]]

    @classmethod
    def from_json(cls, row: Sequence[Any], classes: ClassTable) -> EncodedInstance:
        class_id, score, box, area, counts, instance_id, track_id = row
        return cls(classes.names_by_id[class_id], score, tuple(box), area, counts, instance_id, track_id)


@dataclass(frozen=True, kw_only=True)
class ResultEntry:
    """One image's result or error. Scores, counts and areas are available without decoding masks.

    Attributes:
        origin: "model" if predicted, "reviewed" if accepted or drawn in the app, "edited" if the user
            modified the mask file.
        is_draft: Drawn in the app, but not yet accepted.
        job: The hash of the run configuration that produced the prediction.
        error: Why the image has no usable result. The other fields then hold its last result, if any.
        is_missing: The image file was absent in the last run.
    """

    origin: Literal["model", "reviewed", "edited"] = "model"
    is_draft: bool = False
    job: str = ""
    error: str = ""
    is_missing: bool = False
    size_hw: tuple[int, int] = (0, 0)
    spacing_xy_mm: tuple[float, float] | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    instances: tuple[EncodedInstance, ...] = ()

    @classmethod
    def from_result(
        cls, result: Result, spacing_xy_mm: tuple[float, float] | None, previous: ResultEntry | None = None
    ) -> ResultEntry:
        """Encode a result. Instances inherit the IDs of the matching ones in `previous`."""
        instances = [EncodedInstance.from_instance(instance) for instance in result.instances]
        return cls(
            size_hw=(int(result.size_hw[0]), int(result.size_hw[1])),
            spacing_xy_mm=spacing_xy_mm and (float(spacing_xy_mm[0]), float(spacing_xy_mm[1])),
            scores={name: float(score) for name, score in result.scores.items()},
            instances=assign_instance_ids(instances, previous.instances if previous else ()),
        )

    def to_result(self) -> Result:
        instances = tuple(instance.to_instance(self.size_hw) for instance in self.instances)
        return Result(self.size_hw, dict(self.scores), instances)

    def with_classes(self, classes: Iterable[str]) -> ResultEntry:
        """Return a copy with the scores of `classes` in that order, and 0 for a class that has none."""
        scores = {name: self.scores.get(name, 0.0) for name in classes}
        return self if list(scores) == list(self.scores) else replace(self, scores=scores)

    def resolve_classes(self, classes: ClassTable) -> ResultEntry:
        """Return a copy with merged classes combined, and removed classes omitted."""
        if classes.successors.keys().isdisjoint(self.scores):
            return self
        scores: dict[str, float] = {}
        for stored_name, score in self.scores.items():
            if (name := classes.resolve_name(stored_name)) is not None:
                scores[name] = max(score, scores.get(name, 0.0))
        return replace(self, scores=scores, instances=resolve_instances(self.instances, classes))

    def select_instances(self, class_names: Container[str]) -> ResultEntry:
        """Return a copy with only the instances of these classes."""
        instances = tuple(each for each in self.instances if each.class_name in class_names)
        return self if len(instances) == len(self.instances) else replace(self, instances=instances)

    def to_json(self, classes: ClassTable) -> str:
        """Serialize as a CRC-32 and a JSON array. The order of the values is the file format."""
        scores = [(classes.get_id(name), score) for name, score in self.scores.items()]
        instances = [instance.to_json(classes) for instance in self.instances]
        header = self.origin, self.is_draft, self.job, self.error, self.size_hw, self.spacing_xy_mm
        text = json.dumps([*header, scores, instances], separators=(",", ":"))
        return f"{zlib.crc32(text.encode()):08x}{text}"

    @classmethod
    def from_json(cls, text: str, classes: ClassTable) -> ResultEntry:
        """Parse the output of `to_json`. Corrupt data raises one of `PARSE_ERRORS`."""
        if int(text[:8], 16) != zlib.crc32(text[8:].encode()):
            raise ValueError("checksum mismatch")
        origin, is_draft, job, error, size_hw, spacing_xy_mm, scores, instances = json.loads(text[8:])
        return cls(
            origin=origin,
            is_draft=is_draft,
            job=job,
            error=error,
            size_hw=tuple(size_hw),
            spacing_xy_mm=spacing_xy_mm and tuple(spacing_xy_mm),
            scores={classes.names_by_id[class_id]: score for class_id, score in scores},
            instances=tuple(EncodedInstance.from_json(row, classes) for row in instances),
        )


def resolve_instances(
    instances: Iterable[EncodedInstance], classes: ClassTable
) -> tuple[EncodedInstance, ...]:
    """Assign the instances of merged classes to their successors, and omit those of removed classes."""
    return tuple(
        instance._replace(class_name=name)
        for instance in instances
        if (name := classes.resolve_name(instance.class_name)) is not None
    )


def assign_instance_ids(
    instances: Sequence[EncodedInstance], previous: Sequence[EncodedInstance] = ()
) -> tuple[EncodedInstance, ...]:
    """Give each instance the ID of the previous one with its mask or a similar box, or else a new ID."""
    unchanged = {(instance.box, instance.counts): instance.id for instance in previous}
    ids = [unchanged.pop((instance.box, instance.counts), None) for instance in instances]
    boxes, free_ids = np.array([box for box, _ in unchanged]), list(unchanged.values())
    used_ids = {instance.id for instance in previous}
    for index in sorted(range(len(ids)), key=lambda index: -instances[index].area):
        if ids[index] is not None:
            continue
        instance = instances[index]
        if free_ids and (ious := _compute_box_ious(instance.box, boxes)).max() >= _MIN_MATCHING_BOX_IOU:
            ids[index], boxes = free_ids.pop(ious.argmax()), np.delete(boxes, ious.argmax(), axis=0)
            continue
        new_id = zlib.crc32(ascii((instance.class_name, instance.box, instance.counts)).encode())
        while new_id in used_ids:
            new_id += 1
        used_ids.add(new_id)
        ids[index] = new_id
    return tuple(instance._replace(id=new_id or 0) for instance, new_id in zip(instances, ids, strict=True))


def _compute_box_ious(box: Sequence[int], boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) IoU of one box with (N, 4) boxes."""
    overlaps = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + (box[2] - box[0]) * (box[3] - box[1])
    return np.asarray(overlaps / (areas - overlaps))
