"""Write CVAT for images 1.1, with mask shapes."""

from xml.etree.ElementTree import Element

from masklike.core.result import Instance
from masklike.io.exports.job import ExportJob, encode_json
from masklike.io.exports.xml_elements import XML_DECLARATION, encode_xml, make_element, make_fields
from masklike.io.rle import encode_cvat

_BACKGROUND_NAMES = ("background", "_background_", "__background__")


def write_cvat(job: ExportJob) -> None:
    """Write `annotations.xml`, `images/`, and `labels.json` for a new task's raw label editor."""
    labels, header = write_labels(job, mode="annotation")
    with job.output.open("annotations.xml") as file:
        file.write(header)
        for index, (record, name) in enumerate(job.copy_images("images/")):
            height, width = record.result.size_hw
            masks = [_make_mask_element(item, labels[item.class_name]) for item in record.result.instances]
            image = make_element("image", masks, id=index, name=name, width=width, height=height)
            file.write(encode_xml(image))
        file.write(b"</annotations>\n")


def write_labels(job: ExportJob, mode: str) -> tuple[dict[str, str], bytes]:
    """Write `labels.json`. Return each class's label, and the start of an XML file for a task in `mode`."""
    # A shape with one of these labels erases the shapes below it.
    reserved = [name for name in job.classes if name.strip().lower() in _BACKGROUND_NAMES]
    labels = job.get_class_labels(reserved=reserved)
    specs = [{"name": label, "color": job.colors[name], "type": "any"} for name, label in labels.items()]
    job.output.write("labels.json", encode_json([{**spec, "attributes": []} for spec in specs]))
    nodes = [make_element("label", [*make_fields(**spec), make_element("attributes")]) for spec in specs]
    task = [*make_fields(name="masklike", mode=mode), make_element("labels", nodes)]
    meta = make_element("meta", [make_element("task", task)])
    return labels, XML_DECLARATION + b"<annotations>\n<version>1.1</version>\n" + encode_xml(meta)


def _make_mask_element(instance: Instance, label: str) -> Element:
    left, top, right, bottom = instance.box
    runs = ", ".join(map(str, encode_cvat(instance.crop)))
    box = {"left": left, "top": top, "width": right - left, "height": bottom - top}
    return make_element("mask", label=label, source="auto", occluded=0, rle=runs, **box, z_order=0)
