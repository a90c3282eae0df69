"""Write Pascal VOC: class and instance masks, boxes and a label map."""

from collections.abc import Mapping

from masklike.core.errors import OutputError
from masklike.core.result import Result
from masklike.io.exports.encoders import encode_palette
from masklike.io.exports.images import record_overlap_loss
from masklike.io.exports.job import ExportJob
from masklike.io.exports.names import UNPRINTABLE_PATTERN
from masklike.io.exports.rasters import rasterize_instances
from masklike.io.exports.splits import open_split_lists
from masklike.io.exports.xml_elements import XML_DECLARATION, encode_xml, make_element, make_fields

_MAX_LABEL = 254  # 0 is background and 255 means "ignore".
_RESERVED_NAMES = ("background", "_background_", "__background__", "__ignore__")
# The VOC palette distributes an index's bits over red, green and blue, most significant bit first.
PALETTE = bytes(
    sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3))
    for index in range(256)
    for channel in range(3)
)


def write_voc(job: ExportJob) -> None:
    """Write the VOC directory layout. Images are JPEG, as VOC readers assume."""
    if len(job.classes) > _MAX_LABEL:
        raise OutputError(f"VOC holds {_MAX_LABEL} classes, not {len(job.classes)}. Export as coco instead.")
    labels = job.get_class_labels(rf"{UNPRINTABLE_PATTERN}|:|^[#\s]|\s$", reserved=_RESERVED_NAMES)
    class_ids = job.get_class_ids(1, range(1, len(labels) + 1))  # The id is the row of the label map.
    palette = _make_palette(job, class_ids)
    rows = (
        f"{label}:{','.join(map(str, palette[3 * index : 3 * index + 3]))}::\n"
        for index, label in sorted([(0, "background"), *((class_ids[name], labels[name]) for name in labels)])
    )
    job.output.write("labelmap.txt", "".join(["# label:color_rgb:parts:actions\n", *rows]).encode())
    with open_split_lists(job, "ImageSets/Segmentation/") as lists:
        for record, name in job.copy_images("JPEGImages/", as_jpeg=True):
            stem, result = record.stem, record.result
            lists.add_line(record, stem)
            job.output.write(f"Annotations/{stem}.xml", _encode_boxes(name, result, labels))
            classes = rasterize_instances(result, [class_ids[item.class_name] for item in result.instances])
            job.output.write(f"SegmentationClass/{stem}.png", encode_palette(classes, palette))
            record_overlap_loss(job, result)
            if len(result.instances) <= _MAX_LABEL:
                objects = rasterize_instances(result, range(1, len(result.instances) + 1))
                job.output.write(f"SegmentationObject/{stem}.png", encode_palette(objects, PALETTE))
            else:
                job.record_loss(
                    f"SegmentationObject is left out, as it holds only {_MAX_LABEL} objects. "
                    "instances and coco keep them all."
                )


def _make_palette(job: ExportJob, class_ids: Mapping[str, int]) -> bytes:
    """Return VOC's palette with the classes' colors. Readers identify a class by color, so all differ."""
    defaults = [PALETTE[start : start + 3] for start in range(0, len(PALETTE), 3)]
    colors = {0: defaults[0], 255: defaults[255]}
    for definition in (definition for definition in job.definitions if definition.color):
        color = bytes.fromhex(job.colors[definition.name][1:])
        if color in colors.values():
            job.record_note(
                f"The color of {definition.name!r} is replaced, because VOC needs distinct colors."
            )
        else:
            colors[class_ids[definition.name]] = color
    used_colors = set(colors.values())
    for index in (index for index in range(256) if index not in colors):
        colors[index] = next(
            color for color in (defaults[index], *defaults[::-1]) if color not in used_colors
        )
        used_colors.add(colors[index])
    return b"".join(colors[index] for index in range(256))


def _encode_boxes(name: str, result: Result, labels: Mapping[str, str]) -> bytes:
    height, width = result.size_hw
    size = make_element("size", make_fields(width=width, height=height, depth=3))
    root = make_element("annotation", [*make_fields(folder="JPEGImages", filename=name, segmented=1), size])
    for instance in result.instances:
        left, top, right, bottom = instance.box
        corners = make_fields(xmin=left + 1, ymin=top + 1, xmax=right, ymax=bottom)  # One-based, inclusive.
        fields = make_fields(name=labels[instance.class_name], pose="Unspecified", truncated=0, difficult=0)
        root.append(make_element("object", [*fields, make_element("bndbox", corners)]))
    return XML_DECLARATION + encode_xml(root)
