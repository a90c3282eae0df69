"""The format-independent result of parsing annotation files. Masks are decoded later, on demand."""

import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from masklike.core.classes import ClassDefinition
from masklike.io.annotations.documents import parse_class_name
from masklike.io.annotations.shapes import Geometry, MaskCrop, Size
from masklike.io.read_options import ReadOptions

logger = logging.getLogger(__name__)

LABELME_BACKGROUND_NAMES = ("_background_", "__background__")
RESERVED_NAMES = ("__ignore__", *LABELME_BACKGROUND_NAMES)


@dataclass
class EncodedShape:
    """One shape of an annotation file.

    Attributes:
        class_name: Normalized on construction.
        decode: Takes the image's (height, width). Returns a list for a shape that covers several instances.
        group: Masks of one class with the same group are parts of one instance.
        is_background: The shape has no class, and erases the masks that precede it.
        class_id: The class's number, in formats that have one without a class list.
    """

    class_name: Any
    decode: Callable[[Size], Geometry | list[MaskCrop]]
    group: Hashable | None = None
    is_background: bool = False
    class_id: int | None = None

    def __post_init__(self) -> None:
        self.class_name = parse_class_name(self.class_name)


@dataclass(frozen=True, eq=False)
class ImageAnnotation:
    """One annotated image.

    Attributes:
        source: The annotation file.
        name: The image's path or URL as stated in `source`.
        parse_shapes: Returns the shapes from bottom to top.
        size_hw: The image size stated in `source`.
        omits_extension: `name` has no extension, even if it ends like one.
        image_directories: The directories in which the format's layout puts the image file.
        split: The dataset split, which distinguishes images with the same name.
        is_held_out: The dataset excludes the image from training.
        has_declared_classes: The dataset's class list covers all shapes.
        load_embedded_image: Returns the encoded image, if `source` contains it.
        frame: The frame index, if a video was annotated.
        shares_image_stem: `source` is named after its image, which identifies a renamed pair.
    """

    source: Path
    name: str
    parse_shapes: Callable[[], Iterable[EncodedShape]]
    size_hw: Size | None = None
    omits_extension: bool = False
    image_directories: Sequence[Path] = ()
    split: str | None = None
    is_held_out: bool = False
    has_declared_classes: bool = False
    load_embedded_image: Callable[[], bytes] | None = None
    frame: int | None = None
    shares_image_stem: bool = False


@dataclass
class ParsedDataset:
    """What the format parsers fill in.

    Attributes:
        root: The dataset directory.
        options: Limits for decoding masks.
        classes: The declared classes, by name, in order.
        annotations: The annotated images, in file order.
        skipped: The names of the files, images and shapes that were not read, by reason.
    """

    root: Path
    options: ReadOptions
    classes: dict[str, ClassDefinition] = field(default_factory=dict)
    annotations: list[ImageAnnotation] = field(default_factory=list)
    skipped: dict[str, dict[str, None]] = field(default_factory=dict)

    def declare_classes(self, definitions: Iterable[ClassDefinition]) -> None:
        """Append classes. The first definition of a name is kept."""
        for definition in definitions:
            self.classes.setdefault(definition.name, definition)

    def skip(self, item: str | Path, reason: str) -> None:
        """Record that a file, image or shape is not read."""
        if isinstance(item, Path) and item.is_relative_to(self.root):
            item = item.relative_to(self.root).as_posix()
        logger.info("Skipped %s: %s", item, reason)
        self.skipped.setdefault(reason, {})[str(item)] = None


def rename_duplicates(
    definitions: Sequence[ClassDefinition], used_ids: Collection[int | None] = ()
) -> list[ClassDefinition]:
    """Append the id to each repeated class name. The first class in `used_ids` keeps the plain name."""
    owners: dict[str, ClassDefinition] = {}
    for definition in sorted(definitions, key=lambda definition: definition.source_id not in used_ids):
        owners.setdefault(definition.name, definition)
    return [
        item if owners[item.name] == item else replace(item, name=f"{item.name} ({item.source_id})")
        for item in definitions
    ]
