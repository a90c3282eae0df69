"""Write COCO instance segmentation."""

import shutil
from itertools import count
from tempfile import TemporaryFile

from masklike import __version__
from masklike.core.classes import ClassDefinition
from masklike.io.exports.job import ExportJob, encode_json, round_score
from masklike.io.exports.polygons import trace_edge_polygons
from masklike.io.rle import encode_coco


def write_coco(job: ExportJob, *, polygons: bool = False) -> None:
    """Write `annotations.json` and `images/`, with run-length masks unless `polygons` is set."""
    category_ids = job.get_class_ids(1, range(-(2**62), 2**62))
    header = {
        "info": {"description": f"Model-labelled by masklike {__version__}"},
        "licenses": [],
        "categories": [_make_category(item, category_ids[item.name]) for item in job.definitions],
    }
    object_ids = count(1)
    with job.output.open("annotations.json") as file, TemporaryFile(dir=job.output.staging) as annotations:
        file.write(encode_json(header)[:-1] + b',\n"images":[')
        for image_id, (record, name) in enumerate(job.copy_images("images/"), 1):
            height, width = record.result.size_hw
            image = {"id": image_id, "file_name": name, "width": width, "height": height}
            file.write(_get_separator(image_id) + encode_json(image))
            for instance, object_id in zip(record.result.instances, object_ids, strict=False):
                left, top, right, bottom = instance.box
                annotation = {
                    "id": object_id,
                    "image_id": image_id,
                    "category_id": category_ids[instance.class_name],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": instance.area,
                    "iscrowd": 0,  # Trainers skip crowds, although COCO uses RLE only for them.
                    "score": round_score(instance.score),
                    "segmentation": [polygon.ravel() for polygon in trace_edge_polygons(instance)]
                    if polygons
                    else encode_coco(instance.crop, instance.box, instance.size_hw),
                }
                annotations.write(_get_separator(object_id) + encode_json(annotation))
        file.write(b'],\n"annotations":[')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write(b"]}\n")


def write_coco_polygons(job: ExportJob) -> None:
    """Write COCO with polygons, which torchvision's and Detectron2's default loaders expect."""
    write_coco(job, polygons=True)


def _make_category(definition: ClassDefinition, category_id: int) -> dict[str, object]:
    category = {"id": category_id, "name": definition.name, "supercategory": definition.name}
    # COCO's panoptic format defines `color` as [R, G, B].
    return {**category, "color": list(bytes.fromhex(definition.color[1:]))} if definition.color else category


def _get_separator(number: int) -> bytes:
    return b",\n" if number > 1 else b"\n"
