"""Write Label Studio tasks with brush predictions."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from masklike import __version__
from masklike.core.result import Instance, Result
from masklike.io.exports.job import ExportJob, encode_json, round_score
from masklike.io.exports.names import UNPRINTABLE_PATTERN
from masklike.io.exports.xml_elements import encode_xml, make_element
from masklike.io.rle import encode_brush

_CONTROL_NAME, _IMAGE_NAME = "label", "image"  # The names that tie a region to the labeling configuration.


def write_label_studio(job: ExportJob) -> None:
    """Write `tasks.json`, the labeling configuration `config.xml`, and `images/` for local storage."""
    labels = job.get_class_labels(rf"{UNPRINTABLE_PATTERN}|\$")  # "$" would name a field of the task.
    choices = [
        make_element("Label", value=label, background=job.colors[name]) for name, label in labels.items()
    ]
    if any(definition.source_id is not None for definition in job.definitions):
        # Label Studio's COCO and YOLO exports use `category` as the class id.
        for choice, class_id in zip(choices, job.get_class_ids(0, range(2**62)).values(), strict=True):
            choice.set("category", str(class_id))
    image = make_element("Image", name=_IMAGE_NAME, value=f"${_IMAGE_NAME}", zoom="true")
    brush = make_element("BrushLabels", choices, name=_CONTROL_NAME, toName=_IMAGE_NAME)
    job.output.write("config.xml", encode_xml(make_element("View", [image, brush])))
    with job.output.open("tasks.json") as file:
        file.write(b"[")
        for index, (record, name) in enumerate(job.copy_images("images/")):
            data = {_IMAGE_NAME: f"/data/local-files/?d=images/{quote(name)}"}
            task = {"data": data, "predictions": [_make_prediction(record.result, labels)]}
            file.write((b",\n" if index else b"\n") + encode_json(task))
        file.write(b"]\n")


def _make_prediction(result: Result, labels: Mapping[str, str]) -> dict[str, Any]:
    regions = []
    for number, instance in enumerate(result.instances, 1):
        value = {**encode_brush_value(instance), "brushlabels": [labels[instance.class_name]]}
        regions.append(make_region(instance, f"object{number}", "brushlabels", value))
    return {"model_version": f"masklike {__version__}", "score": round_score(result.score), "result": regions}


def make_region(
    instance: Instance,
    region_id: str,
    region_type: str,
    value: dict[str, Any],
    from_name: str = _CONTROL_NAME,
    to_name: str = _IMAGE_NAME,
) -> dict[str, Any]:
    """Return one entry of a prediction's `result`, for the control `from_name` on the image `to_name`."""
    height, width = instance.size_hw
    return {
        "id": region_id,
        "type": region_type,
        "from_name": from_name,
        "to_name": to_name,
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "score": round_score(instance.score),
        "value": value,
    }


def encode_brush_value(instance: Instance) -> dict[str, Any]:
    """Return the geometry of a brush region."""
    return {"format": "rle", "rle": encode_brush(instance.crop, instance.box, instance.size_hw)}
