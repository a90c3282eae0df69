"""Read all classes and instances of a labeled dataset, one image at a time."""

import io
import os
import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from masklike.core.classes import ClassDefinition
from masklike.core.errors import MasklikeWarning
from masklike.core.example import Example
from masklike.core.result import Instance
from masklike.io.annotations.detect import parse_dataset
from masklike.io.annotations.documents import translate_parse_errors
from masklike.io.annotations.locate import ImageFinder
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset
from masklike.io.annotations.shapes import MaskCrop, Prompt, Size, UnsupportedShape, rasterize_polygons
from masklike.io.decoders import VIDEO_SUFFIXES, translate_read_errors
from masklike.io.decoders.still import open_still
from masklike.io.images import Frame, ImageLike, read_image
from masklike.io.masks import check_same_size
from masklike.io.read_options import ReadOptions

_MAX_IMPLIED_CLASS_ID = 100


@dataclass(frozen=True, eq=False)
class LabeledImage:
    """The labels of one image.

    Attributes:
        name: The image's path as the annotations state it. It may lack the extension.
        image: The image file, the video frame, or the PIL image embedded in the annotations.
        size_hw: The upright image's height and width.
        instances: One instance with score 1 for each object that has a mask. They may overlap.
        prompts: One example with a box or clicks for each object that has no mask.
        is_held_out: A YOLO dataset lists the image outside its `train` split.
    """

    name: str
    image: ImageLike
    size_hw: Size
    instances: tuple[Instance, ...]
    prompts: tuple[Example, ...]
    is_held_out: bool = False


class Dataset:
    """A labeled dataset. Iterating decodes one `LabeledImage` at a time, and then warns of skipped input."""

    def __init__(self, parsed: ParsedDataset, image_root: Path | None) -> None:
        self._parsed = parsed
        self._shape_class_ids: dict[str, int | None] = {}
        self._image_root = parsed.root if image_root is None else image_root
        self._finder = ImageFinder(self._image_root, parsed.annotations, is_explicit=image_root is not None)

    @property
    def annotations(self) -> Sequence[ImageAnnotation]:
        """The annotated images in file order, not yet decoded."""
        return self._parsed.annotations

    @cached_property
    def classes(self) -> tuple[ClassDefinition, ...]:
        """The declared classes in order, used or not, followed by those that only shapes name."""
        for annotation in (item for item in self.annotations if not item.has_declared_classes):
            self.parse_shapes(annotation)
        return self.get_known_classes()

    def get_known_classes(self) -> tuple[ClassDefinition, ...]:
        """Return `classes` as far as the shapes that have been parsed determine them."""
        declared = self._parsed.classes
        class_ids = {name: number for name, number in self._shape_class_ids.items() if name not in declared}
        numbers = {number for number in class_ids.values() if number is not None}
        if numbers and len(numbers) == len(class_ids):
            # Numbered classes without names imply the lower numbers, which keeps the ids contiguous.
            if not declared and max(numbers) <= _MAX_IMPLIED_CLASS_ID:
                is_yolo = self.annotations[0].source.suffix.lower() == ".txt"
                numbers.update(range(0 if is_yolo else 1, max(numbers)))
            class_ids = {str(number): number for number in sorted(numbers)}
        return (*declared.values(), *(ClassDefinition(name, number) for name, number in class_ids.items()))

    @property
    def skipped(self) -> list[tuple[str, str]]:
        """(name, reason) for each file, image and shape that has been skipped so far."""
        return [(name, reason) for reason, names in self._parsed.skipped.items() for name in names]

    def __len__(self) -> int:
        """Return the number of annotated images, including those whose file is missing."""
        return len(self.annotations)

    def __iter__(self) -> Iterator[LabeledImage]:
        for annotation in self.annotations:
            if labeled_image := self.decode_image(annotation, self.parse_shapes(annotation)):
                yield labeled_image
        for message in self.describe_skipped():
            warnings.warn(message, MasklikeWarning, stacklevel=2)

    def describe_skipped(self) -> list[str]:
        """Return one message for each reason that input has been skipped."""
        return [
            f"Skipped {format_names(list(names))}: {reason}."
            for reason, names in self._parsed.skipped.items()
        ]

    def parse_shapes(self, annotation: ImageAnnotation) -> list[EncodedShape]:
        """Return an image's shapes from bottom to top, without decoding them."""
        with translate_parse_errors(annotation.source, annotation.name):
            shapes = list(annotation.parse_shapes())
        for shape in (shape for shape in shapes if not shape.is_background):
            self._shape_class_ids.setdefault(shape.class_name, shape.class_id)
        return shapes

    def decode_image(
        self, annotation: ImageAnnotation, shapes: Sequence[EncodedShape], image: ImageLike | None = None
    ) -> LabeledImage | None:
        """Decode shapes on `image`, or else on the annotation's file. A missing file is recorded as None."""
        with translate_parse_errors(annotation.source, annotation.name):
            if image is None and (image := self._locate_image(annotation)) is None:
                remedy = "give its directory with --annotation-images (images=)"
                self._parsed.skip(annotation.name, f"no such image in {self._image_root}; {remedy}")
                return None
            size_hw = read_image(image, self._parsed.options, min_side=1).size_hw
            check_same_size(annotation.size_hw or size_hw, size_hw)
            instances, prompts = self._decode_shapes(annotation, shapes, size_hw)
        examples = tuple(Example(image, None, name, box=p.box, clicks=p.clicks) for name, p in prompts)
        return LabeledImage(annotation.name, image, size_hw, instances, examples, annotation.is_held_out)

    def _locate_image(self, annotation: ImageAnnotation) -> ImageLike | None:
        if annotation.frame is not None and self._image_root.suffix.lower() in VIDEO_SUFFIXES:
            return Frame(self._image_root, annotation.frame)
        image = self._finder.find_image(annotation)
        if image is not None or annotation.load_embedded_image is None:
            return image
        with translate_read_errors("the embedded image"):
            return open_still(io.BytesIO(annotation.load_embedded_image()))

    def _decode_shapes(
        self, annotation: ImageAnnotation, shapes: Sequence[EncodedShape], size_hw: Size
    ) -> tuple[tuple[Instance, ...], list[tuple[str, Prompt]]]:
        """Return the instances, and the class name and prompt of each object without a mask."""
        parts_by_object: dict[Hashable, list[Instance]] = {}
        prompts: list[tuple[Hashable, str, Prompt]] = []
        for shape in shapes:
            decoded = shape.decode(size_hw)
            for geometry in decoded if isinstance(decoded, list) else [decoded]:
                key = object() if shape.group is None else (shape.class_name, shape.group)
                description = f"{shape.class_name} in {annotation.name}"
                if shape.is_background and isinstance(geometry, Prompt):
                    geometry = rasterize_polygons(size_hw, geometry.outline)
                if isinstance(geometry, UnsupportedShape):
                    self._parsed.skip(
                        description, f"shapes of type {geometry.shape_type!r} are not supported"
                    )
                elif isinstance(geometry, Prompt) and (geometry.box or geometry.clicks):
                    prompts.append((key, shape.class_name, geometry))
                elif isinstance(geometry, Prompt) or not (
                    part := geometry.to_instance(shape.class_name, size_hw)
                ):
                    self._parsed.skip(description, "a shape covers no pixel of the image")
                elif shape.is_background:
                    for parts in parts_by_object.values():
                        _erase_from(parts, part)
                else:
                    parts_by_object.setdefault(key, []).append(part)
        instances = []
        for parts in parts_by_object.values():
            if instance := _merge_parts(parts):
                instances.append(instance)
            else:
                self._parsed.skip(
                    f"{parts[0].class_name} in {annotation.name}", "a background shape covers it"
                )
        # A box that is grouped with a mask describes the same object.
        return tuple(instances), [
            (name, prompt) for key, name, prompt in prompts if key not in parts_by_object
        ]


def read_dataset(
    path: str | os.PathLike[str],
    images: str | os.PathLike[str] | None = None,
    options: ReadOptions = ReadOptions(),
) -> Dataset:
    """Open a labelme, COCO, YOLO, VOC, CVAT or Label Studio dataset, with every class and object.

    Args:
        path: An annotation file or a dataset directory. The format is detected from the content.
        images: The image directory or the annotated video, if it is not inside the dataset.
        options: Image decoding options and size limits.

    Returns:
        A dataset with `classes` and `skipped`, which yields a `LabeledImage` for each image of each split.

    Raises:
        InputError: No annotations are found or a file is malformed. Iteration raises it for a malformed
            shape, and for an image that is unreadable or differs in size from its annotation.
    """
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 (following links would leave the dataset)
    return Dataset(parse_dataset(absolute_path, options), None if images is None else Path(images))


def format_names(names: Collection[str], max_count: int = 10) -> str:
    """Join the first `max_count` names for a message, and count the rest."""
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(repr, list(names)[:max_count])) + remainder


def _erase_from(parts: Sequence[Instance], background: Instance) -> None:
    """Clear the pixels of `background` in each part's crop, in place."""
    for part in parts:
        left, top = np.maximum(part.box[:2], background.box[:2])
        right, bottom = np.minimum(part.box[2:], background.box[2:])
        if left < right and top < bottom:
            own, erased = (
                item.crop[top - item.box[1] : bottom - item.box[1], left - item.box[0] : right - item.box[0]]
                for item in (part, background)
            )
            own &= ~erased


def _merge_parts(parts: Sequence[Instance]) -> Instance | None:
    """Return the union of an object's parts with a tight box, or None if it is empty."""
    boxes = np.array([part.box for part in parts])
    (left, top), (right, bottom) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()
    crop = np.zeros((bottom - top, right - left), bool)
    for part, (x_min, y_min, x_max, y_max) in zip(parts, boxes - (left, top, left, top), strict=True):
        crop[y_min:y_max, x_min:x_max] |= part.crop
    return MaskCrop(crop, left, top).to_instance(parts[0].class_name, parts[0].size_hw)
