"""Load a user's examples, and convert them to each class's references."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
import torch
from numpy.typing import NDArray

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, skip_input_errors
from masklike.core.example import (
    ANOMALY_CLASS,
    DEFAULT_CLASS,
    MAX_CLASSES,
    MAX_EXAMPLES,
    Example,
    is_negative_for_class,
)
from masklike.core.overlay import downscale_image, draw_overlay
from masklike.core.result import Instance, Result
from masklike.inference.prompts import predict_prompted_mask
from masklike.io.images import DecodedImage, ImageLike, ReadOptions, describe_source, read_image
from masklike.io.instance_labels import compact_labels, label_components, merge_labels, split_instances
from masklike.io.masks import read_instance_labels, read_mask_objects
from masklike.io.raster_examples import resolve_raster_examples
from masklike.io.volumes.examples import expand_volume_examples
from masklike.methods.base import Reference
from masklike.methods.encoded_image import EncodedImage

Mask = NDArray[np.bool_]


@dataclass
class LabeledImage:
    """One image with the union of its examples' masks per class."""

    source: ImageLike
    image: EncodedImage
    positive_masks: dict[str, Mask] = field(default_factory=dict)
    negative_masks: dict[str, Mask] = field(default_factory=dict)
    prompted_classes: set[str] = field(default_factory=set)  # The classes labeled by a box or clicks.
    # Compact (H, W) labels, for the classes whose examples separate objects.
    instance_labels: dict[str, np.ndarray] = field(default_factory=dict)
    # A hash of what label images and annotations add to `Concept.examples_digest`, or "" if nothing.
    instances_digest: str = ""

    def add_example(self, example: Example, mask: Mask, labels: np.ndarray | None) -> None:
        """Add an example's (H, W) mask and the compact labels of its objects, if it has them."""
        name, masks = example.class_name, self.negative_masks if example.negative else self.positive_masks
        previous_mask = masks.get(name)
        masks[name] = mask if previous_mask is None else previous_mask | mask
        if example.negative:
            return
        if example.is_prompted:
            self.prompted_classes.add(name)
            labels = mask.view(np.uint8)
        elif labels is not None and not np.array_equal(labels, label_components(mask)):
            digest = hashlib.sha256(repr((self.instances_digest, name)).encode())
            digest.update(labels.astype("<u4").data)
            self.instances_digest = digest.hexdigest()
        if previous_mask is not None:
            previous_labels = self.instance_labels.get(name)
            labels = merge_labels(
                label_components(previous_mask) if previous_labels is None else previous_labels,
                label_components(mask) if labels is None else labels,
            )
        if labels is not None:
            self.instance_labels[name] = labels

    def get_instance_labels(self, class_name: str) -> np.ndarray | None:
        """Return a class's compact (H, W) labels, or None if they are its mask's connected components."""
        labels = self.instance_labels.get(class_name)
        return None if labels is None or np.array_equal(labels, label_components(labels > 0)) else labels

    def to_reference(self, class_name: str, classes: Sequence[str]) -> Reference | None:
        """Return the image's reference for one class, or None if it is labeled for other classes only."""
        negatives = [
            mask
            for name, mask in self.negative_masks.items()
            if is_negative_for_class(name, class_name, classes)
        ]
        if class_name not in self.positive_masks and not negatives:
            return None
        mask = self.positive_masks.get(class_name, np.zeros(self.image.size_hw, dtype=bool))
        negative_mask = None
        if negatives:
            union = reduce(np.logical_or, negatives)
            negative_mask = torch.from_numpy(union & ~mask if class_name in self.positive_masks else union)
        labels = self.get_instance_labels(class_name)
        return Reference(
            self.image,
            torch.from_numpy(mask),
            negative_mask,
            is_partial=class_name in self.prompted_classes,
            instance_labels=None if labels is None else torch.from_numpy(labels.astype(np.int32)),
            other_classes_mask=self._get_other_classes_mask(class_name),
        )

    def draw_masks(self, classes: Sequence[str]) -> Iterator[tuple[NDArray[np.uint8], str]]:
        """Yield an overlay and a caption for each mask, with an outline around each object."""
        pixels = downscale_image(self.image.pixels, 512)
        for prefix, masks in (("", self.positive_masks), ("not ", self.negative_masks)):
            for name, mask in masks.items():
                if masks is self.positive_masks and (labels := self.get_instance_labels(name)) is not None:
                    instances = tuple(split_instances(labels, name))
                else:
                    instances = (Instance.from_mask(mask, name, 1.0),)
                result = Result(self.image.size_hw, dict.fromkeys([*classes, name], 1.0), instances)
                yield draw_overlay(pixels, result), prefix + name

    @cached_property
    def _class_counts(self) -> NDArray[np.uint8]:
        """(H, W): the number of classes at each pixel."""
        return reduce(np.add, (mask.astype(np.uint8) for mask in self.positive_masks.values()))

    def _get_other_classes_mask(self, class_name: str) -> torch.Tensor | None:
        """Return the other classes' (H, W) union, or None if there is none or this class is a part of one."""
        mask = self.positive_masks.get(class_name)
        if mask is None or len(self.positive_masks) == 1 or np.mean(self._class_counts[mask] > 1) > 0.5:
            return None
        return torch.from_numpy((self._class_counts > 0) & ~mask)


def check_examples(examples: Sequence[Example], reading: ReadOptions = ReadOptions()) -> list[Example]:
    """List the examples, with volumes as their drawn slices. Raise if there are none or too many."""
    examples = list(examples) if isinstance(examples, Iterable) else [examples]
    if not all(isinstance(example, Example) for example in examples):
        raise InputError("learn takes a list of examples, such as [Example('cat.jpg', 'cat.png')].")
    examples = expand_volume_examples(examples, reading)
    if not any(not example.negative or example.is_negative_image for example in examples):
        raise InputError(
            "No example is positive. Give at least one with a mask, box or clicks, "
            "or give whole negative images to learn what deviates from them."
        )
    if (
        sum(not example.is_negative_image for example in examples) > MAX_EXAMPLES
        or len(get_class_names(examples)) > MAX_CLASSES
    ):
        raise InputError(
            f"A concept takes {MAX_EXAMPLES} examples and {MAX_CLASSES} classes at most. Use fewer."
        )
    return examples


def get_class_names(examples: Sequence[Example]) -> list[str]:
    """Return the class names that have a positive example, in order, or else one anomaly class."""
    if names := list(dict.fromkeys(example.class_name for example in examples if not example.negative)):
        return names
    names = list(dict.fromkeys(example.class_name for example in examples))
    return names if len(names) == 1 and names != [DEFAULT_CLASS] else [ANOMALY_CLASS]


def merge_class_definitions(examples: Sequence[Example]) -> tuple[ClassDefinition, ...]:
    """Return the imported class definitions in order. If data sets disagree, the first name and id win."""
    merged: dict[str, ClassDefinition] = {}
    for definition in dict.fromkeys(entry for example in examples for entry in example.class_definitions):
        is_id_taken = any(definition.source_id == other.source_id for other in merged.values())
        merged.setdefault(definition.name, replace(definition, source_id=None) if is_id_taken else definition)
    return tuple(merged.values())


def load_labeled_images(
    examples: Sequence[Example], reading: ReadOptions, encode_image: Callable[[DecodedImage], EncodedImage]
) -> tuple[list[LabeledImage], str]:
    """Read the examples and group them by image content. Also return `Concept.examples_digest`."""
    images: dict[bytes, LabeledImage] = {}
    digest = hashlib.sha256()
    for example in resolve_raster_examples(examples, reading):
        read = skip_input_errors(read_image) if example.is_negative_image else read_image
        if (decoded := read(example.image, reading)) is None:
            continue
        pixels = decoded.pixels
        key = hashlib.sha256(np.ascontiguousarray(pixels).data).digest() + repr(pixels.shape).encode()
        if key not in images:
            images[key] = LabeledImage(example.image, encode_image(decoded))
        mask, labels = _load_labels(example, images[key].image, reading)
        images[key].add_example(example, mask, labels)
        # SAM's mask varies slightly with the hardware, so the prompt is hashed instead.
        prompt = [
            np.asarray(x, dtype=float).tolist()
            for x in (example.box, example.clicks, example.background_clicks)
        ]
        digest.update(key + repr((example.class_name, example.negative, prompt)).encode())
        digest.update(b"" if example.is_prompted else np.packbits(mask).tobytes())
    if not images:
        raise InputError("None of the negative images can be read. See the warnings for the causes.")
    return list(images.values()), digest.hexdigest()


def _load_labels(
    example: Example, image: EncodedImage, reading: ReadOptions
) -> tuple[Mask, np.ndarray | None]:
    """Return the example's (H, W) mask and, if it separates objects, their compact labels."""
    size_hw = image.size_hw
    if example.is_prompted:
        mask = predict_prompted_mask(image, example.box, example.clicks, example.background_clicks)
        if not mask.any():
            raise InputError(
                f"SAM found no object at the box or clicks in {describe_source(example.image)}. "
                "Add a click, or give a painted mask."
            )
        return mask, None
    if not example.is_negative_image:
        mask, labels = _read_labels(example, size_hw, reading)
        if mask.any():
            return np.array(mask, order="C"), labels  # PyTorch accepts neither flipped nor read-only views.
    if not example.negative:
        raise InputError(
            f"The mask for {describe_source(example.image)} is empty. "
            "Paint the object with a non-zero value, or give the image as a negative example."
        )
    return np.lib.stride_tricks.as_strided(np.ones(1, bool), size_hw, (0, 0)), None  # All True, in one byte.


def _read_labels(
    example: Example, size_hw: tuple[int, int], reading: ReadOptions
) -> tuple[Mask, np.ndarray | None]:
    mask, labels = (None, None) if example.mask is None else read_mask_objects(example.mask, size_hw, reading)
    if example.instance_labels is not None:
        labels = read_instance_labels(example.instance_labels, size_hw, reading)
        if mask is None:
            return labels > 0, labels
        if not np.array_equal(mask, labels > 0):  # The mask of an `AnnotatedExample` was edited, and wins.
            labels = compact_labels(np.where(labels > 0, labels, -label_components(mask).astype(int)) * mask)
    assert mask is not None
    return mask, labels
