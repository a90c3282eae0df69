"""Read labelme, COCO, YOLO, VOC, CVAT and Label Studio annotations."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import AnnotatedExample, Example
from masklike.io.annotations.dataset import Dataset, LabeledImage, format_names, read_dataset
from masklike.io.annotations.documents import parse_class_name
from masklike.io.annotations.locate import ImageName
from masklike.io.annotations.parsed import RESERVED_NAMES, ImageAnnotation
from masklike.io.instance_labels import paint_instances
from masklike.io.read_options import ReadOptions

__all__ = ["Dataset", "LabeledImage", "read_annotations", "read_dataset"]

MAX_PER_CLASS = 20
MAX_EXAMPLES = 1000  # The most that `Segmenter.learn` accepts.
MAX_MASK_BYTES = 2 << 30
_FILTERS = "--classes (classes=), --only-images (image_names=) or --max-per-class (max_per_class=)"


def read_annotations(
    path: str | os.PathLike[str],
    images: str | os.PathLike[str] | None = None,
    options: ReadOptions = ReadOptions(),
    *,
    classes: Collection[str] | None = None,
    image_names: Collection[str] | None = None,
    max_per_class: int | None = MAX_PER_CLASS,
    all_splits: bool = False,
) -> list[Example]:
    """Read annotations as examples: one mask per image and class, and one prompt per box or point.

    Examples come from the `train` split if a YOLO dataset has one. A warning names all skipped input.

    Args:
        path: An annotation file or a dataset directory. The format is detected from the content.
        images: The image directory or the annotated video, if it is not inside the dataset.
        options: Image decoding options and size limits.
        classes: Read only these classes.
        image_names: Read only these images. A name may omit its directories and extension.
        max_per_class: Read each class from at most this many images, in file order, and return at most
            1,000 examples. None removes both limits.
        all_splits: Also read a YOLO dataset's validation and test splits.

    Returns:
        Examples with (H, W) bool masks, boxes or clicks, in pixels of the upright image. One with a `mask`
        also has `instance_labels`, which separate the mask's objects. Each has the dataset's
        `class_definitions`, which `Segmenter.learn` stores in the concept.

    Raises:
        InputError: A file is malformed, a requested class or image is missing, or nothing is annotated.
    """
    if max_per_class is not None and max_per_class < 1:
        raise InputError(f"--max-per-class (max_per_class=) is {max_per_class}. Give 1 or more.")
    dataset = read_dataset(path, images, options)
    classes = [classes] if isinstance(classes, str) else classes
    selected = None if classes is None else set(map(parse_class_name, classes))
    annotations, held_out_names = _select_images(dataset, image_names, path, all_splits)

    examples: list[Example] = []
    examples_by_class: dict[str, list[list[Example]]] = defaultdict(list)  # One list for each image.
    seen_classes: set[str] = set()
    truncated: set[str] = set()
    mask_bytes = 0
    for annotation in annotations:
        shapes = dataset.parse_shapes(annotation)
        names = [s.class_name for s in shapes if not s.is_background and s.class_name not in RESERVED_NAMES]
        seen_classes.update(names)
        names = [name for name in dict.fromkeys(names) if selected is None or name in selected]
        truncated.update(name for name in names if len(examples_by_class[name]) == max_per_class)
        if selected and truncated == selected:
            break
        if not (names := [name for name in names if name not in truncated]):
            continue
        shapes = [shape for shape in shapes if shape.is_background or shape.class_name in names]
        if (labeled_image := dataset.decode_image(annotation, shapes)) is None:
            if image_names is not None:
                raise InputError(f"Cannot read {path}. {' '.join(dataset.describe_skipped())}")
            continue
        for name in names:
            if new_examples := create_examples(labeled_image, name):
                examples += new_examples
                examples_by_class[name].append(new_examples)
                height, width = labeled_image.size_hw
                mask_bytes += height * width * (not new_examples[0].is_prompted)
            if mask_bytes > MAX_MASK_BYTES:
                raise InputError(f"The masks exceed {MAX_MASK_BYTES >> 30} GiB. Read fewer with {_FILTERS}.")

    messages = dataset.describe_skipped()
    if held_out_names:
        messages.append(f"Skipped {format_names(held_out_names)}: not in the dataset's train split.")
    if selected and selected - seen_classes:
        raise InputError(
            f"{path} has no class {format_names(sorted(selected - seen_classes))}. "
            f"Choose --classes from: {format_names(sorted(seen_classes), 100)}."
        )
    if not examples:
        remedy = " ".join(messages) or "Add a polygon, mask, box or point."
        raise InputError(f"{path} has no annotated region that can be read. {remedy}")
    if max_per_class is not None and len(examples) > MAX_EXAMPLES:
        retained = _limit_examples(examples_by_class)
        truncated.update(example.class_name for example in examples if example not in retained)
        examples = [example for example in examples if example in retained]
    if truncated:
        messages.append(
            f"Only the first examples of {format_names(sorted(truncated))} are used. See {_FILTERS}."
        )
    for message in messages:
        warnings.warn(message, MasklikeWarning, stacklevel=2)
    definitions = tuple(
        item for item in dataset.get_known_classes() if selected is None or item.name in selected
    )
    return [replace(example, class_definitions=definitions) for example in examples]


def _select_images(
    dataset: Dataset, names: Collection[str] | None, path: str | os.PathLike[str], all_splits: bool
) -> tuple[Sequence[ImageAnnotation], list[str]]:
    """Return the named images or else the training images, and the names of the held-out ones."""
    if names is None:
        training = [annotation for annotation in dataset.annotations if not annotation.is_held_out]
        if all_splits or not training:  # Without training images, `path` is another split's directory.
            return dataset.annotations, []
        return training, [annotation.name for annotation in dataset.annotations if annotation.is_held_out]
    candidates = [(ImageName.from_annotation(item), item) for item in dataset.annotations]
    selected: dict[ImageAnnotation, None] = {}
    for name in [names] if isinstance(names, str) else names:
        query = ImageName.parse(os.fspath(name))
        ranks = {item: rank for stated, item in candidates if (rank := _rank_match(query, stated, item))}
        if not ranks:
            listing = format_names([annotation.name for annotation in dataset.annotations])
            raise InputError(f"{path} has no image {name!r}. Choose --only-images from: {listing}.")
        best_rank = max(ranks.values())
        selected |= {item: None for item, rank in ranks.items() if rank == best_rank}
    return list(selected), []


def _rank_match(query: ImageName, stated: ImageName, annotation: ImageAnnotation) -> tuple[bool, ...]:
    """Rank how well a name from `image_names` matches an image. An empty tuple is no match."""
    is_exact = query.stem + query.suffix in (stated.stem, stated.stem + stated.suffix)
    shared_count = query.count_shared_directories(stated)
    if shared_count < min(len(query.directories), len(stated.directories)):
        return ()
    if not is_exact and query.stem != stated.stem and not query.upload_stem == stated.upload_stem != "":
        return ()
    return is_exact, query.stem == stated.stem, (annotation.split or "").casefold() in query.directories


def create_examples(labeled_image: LabeledImage, class_name: str) -> list[Example]:
    """Return an example with the union of a class's masks, if it has any, and then its prompts."""
    prompts = [prompt for prompt in labeled_image.prompts if prompt.class_name == class_name]
    instances = tuple(item for item in labeled_image.instances if item.class_name == class_name)
    if not instances:
        return prompts
    labels = paint_instances(instances, labeled_image.size_hw)
    mask = labels > 0
    labels = mask.view(np.uint8) if len(instances) == 1 else labels  # Shares the mask's memory.
    return [AnnotatedExample(labeled_image.image, mask, class_name, instance_labels=labels), *prompts]


def _limit_examples(examples_by_class: Mapping[str, list[list[Example]]]) -> set[Example]:
    """Select at most `MAX_EXAMPLES`, taking one image of each class in turn.

    An image keeps all examples of a class, because an unlabeled object would be learned as background.
    Only a class's first image is cut, if it alone exceeds the class's share.
    """
    first_round, *rounds = zip_longest(*examples_by_class.values(), fillvalue=list[Example]())
    retained: set[Example] = set()
    for index, examples in enumerate(sorted(first_round, key=len)):
        retained.update(examples[: (MAX_EXAMPLES - len(retained)) // (len(first_round) - index)])
    for examples in (examples for images in rounds for examples in images):
        if len(retained) + len(examples) <= MAX_EXAMPLES:
            retained.update(examples)
    return retained
