"""Parse Pascal VOC: label maps in SegmentationClass and SegmentationObject, and boxes in XML files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError
from masklike.io.annotations import shapes
from masklike.io.annotations.documents import (
    load_lines,
    parse_class_name,
    parse_color,
    translate_parse_errors,
)
from masklike.io.annotations.label_maps import BACKGROUND_NAMES, is_foreground_class, parse_label_map
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset, rename_duplicates
from masklike.io.annotations.shapes import Geometry, Size, UnsupportedShape
from masklike.io.decoders import translate_read_errors
from masklike.io.images import read_raw_image

MAP_DIRECTORIES = ("SegmentationClass", "SegmentationClassPNG")  # Older labelme versions write the second.
# The original dataset ships no list of its names.
_PASCAL_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)


def parse_label_maps(files: Sequence[Path], dataset: ParsedDataset) -> None:
    """Add each PNG file below a SegmentationClass directory."""
    classes_by_directory: dict[Path, list[ClassDefinition]] = {}
    for file in (file for file in files if file.suffix.lower() == ".png"):
        parts = file.relative_to(dataset.root).parts
        depth = next((index for index, part in enumerate(parts) if part in MAP_DIRECTORIES), None)
        if depth is None:
            continue
        base, relative_path = dataset.root.joinpath(*parts[:depth]), Path(*parts[depth + 1 :])
        if base not in classes_by_directory:
            classes_by_directory[base] = _read_classes(base)
            colored_classes = _add_palette_colors(classes_by_directory[base], file, dataset)
            dataset.declare_classes(filter(is_foreground_class, colored_classes))
        instance_file = base / parts[depth].replace("Class", "Object") / relative_path
        dataset.annotations.append(
            ImageAnnotation(
                file,
                Path(*parts[:depth], "JPEGImages", relative_path.with_suffix("")).as_posix(),
                partial(parse_label_map, file, instance_file, classes_by_directory[base], dataset.options),
                omits_extension=True,
                image_directories=[base / "JPEGImages" / relative_path.parent],
            )
        )


def parse_boxes(root: Element, source: Path, dataset: ParsedDataset) -> None:
    """Add an XML file's image and, for the first file, the dataset's class list."""
    if not dataset.annotations:
        dataset.declare_classes(filter(is_foreground_class, _read_classes(dataset.root)))
    name = (root.findtext("filename") or "").strip() or source.stem
    dataset.annotations.append(
        ImageAnnotation(
            source,
            name,
            partial(_parse_objects, root),
            shapes.parse_size(root.findtext("size/height"), root.findtext("size/width")),
            image_directories=[source.parent.parent / "JPEGImages" / Path(name).parent],
            shares_image_stem=True,
        )
    )


def _parse_objects(root: Element) -> Iterator[EncodedShape]:
    for element in root.iterfind("object"):
        yield EncodedShape(element.findtext("name"), partial(_decode_box, element.find("bndbox")))


def _decode_box(box: Element | None, size_hw: Size) -> Geometry:
    if box is None:
        return UnsupportedShape("object without bndbox")
    corners = shapes.parse_points([box.findtext(tag) for tag in ("xmin", "ymin", "xmax", "ymax")])
    corners[0] -= 1  # VOC counts pixels from 1 and includes the last.
    return shapes.make_box_prompt(corners, size_hw)


def _read_classes(directory: Path) -> list[ClassDefinition]:
    """Return the classes, with the background, from CVAT's labelmap.txt or labelme's class_names.txt."""
    rows: list[tuple[str, str | None]] = []
    if (labelmap := directory / "labelmap.txt").is_file():
        with translate_parse_errors(labelmap):
            for line in (line for line in load_lines(labelmap) if not line.startswith("#")):
                name, *fields = line.rsplit(":", 3)
                color = parse_color(fields[0].split(",")) if fields else None
                if color is None and (not fields or fields[0].strip()):
                    raise InputError(f"the row {line[:40]!r} is not of the form name:R,G,B::. Correct it.")
                rows.append((parse_class_name(name), color))
        # CVAT gives the background id 0 wherever it is listed, and adds it if it is missing.
        backgrounds = [row for row in rows if row[0] in BACKGROUND_NAMES]
        backgrounds = (
            backgrounds or [row for row in rows if row[1] == "#000000"] or [("background", "#000000")]
        )
        rows = [backgrounds[0], *(row for row in rows if row != backgrounds[0])]
    elif (names_file := directory / "class_names.txt").is_file():
        rows = [(parse_class_name(line), None) for line in load_lines(names_file) if line != "__ignore__"]
    elif directory.name.upper().startswith("VOC20"):
        rows = [(name, None) for name in _PASCAL_NAMES.split()]
    return rename_duplicates(
        [ClassDefinition(name, index, color) for index, (name, color) in enumerate(rows)]
    )


def _add_palette_colors(
    classes: list[ClassDefinition], file: Path, dataset: ParsedDataset
) -> list[ClassDefinition]:
    """Give the classes that have no color their entry in the palette of the label map `file`."""
    if all(definition.color for definition in classes):
        return classes
    with translate_read_errors(str(file)):
        palette = read_raw_image(file, dataset.options).palette
    colors = {} if palette is None else {i: parse_color(rgb) for i, rgb in enumerate(palette) if rgb.any()}
    return [replace(item, color=item.color or colors.get(index)) for index, item in enumerate(classes)]
