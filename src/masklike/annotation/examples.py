"""Convert the user's example images to the input of `Segmenter.learn`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from masklike.annotation.regions import crop_examples
from masklike.annotation.workspace import Workspace
from masklike.core.example import Example
from masklike.io.instance_labels import paint_instances
from masklike.storage.app_state import ExampleRecord
from masklike.storage.entry import EncodedInstance
from masklike.storage.files import hash_bytes
from masklike.storage.items import ImageItem

_PREVIEW_OLDEST_COUNT, _PREVIEW_NEWEST_COUNT = 8, 4  # The augmented views of the oldest are cached.


@dataclass(frozen=True)
class ExampleImage:
    """A snapshot of one example. Equal snapshots give equal `Example` objects."""

    item: ImageItem
    size_hw: tuple[int, int]
    instances: tuple[EncodedInstance, ...]
    record: ExampleRecord


@dataclass(frozen=True)
class ExampleSet:
    """A snapshot of all examples.

    Attributes:
        images: The usable examples, in order of addition.
        class_ids: The ID of each class to learn, by name, in order of ID.
        digest: A hash of both, which class names and the order of the classes do not affect.
    """

    images: tuple[ExampleImage, ...]
    class_ids: dict[str, int]
    digest: str


class ExampleBuilder:
    """Returns the same `Example` objects for an unchanged image, so identity shows what has changed."""

    def __init__(self, workspace: Workspace, *, include_negatives: bool) -> None:
        self._workspace, self._include_negatives = workspace, include_negatives
        self._cache: dict[ExampleImage, dict[str, list[Example]]] = {}

    def read_examples(self) -> ExampleSet:
        """Read the examples from the store. Only classes with a positive example are learned."""
        workspace, images = self._workspace, []
        store = workspace.run_folder.store
        with workspace.lock:
            identity: list[object] = [workspace.state.encode_examples(store)]
            for index, record in workspace.example_records.items():
                item = workspace.items[index]
                entry = workspace.run_folder.get_entry(item)
                if entry and entry.origin != "model" and not entry.error:
                    images.append(ExampleImage(item, entry.size_hw, entry.instances, record))
                    fingerprint = store.load_source(item).fingerprint
                    instances = [
                        (store.classes.get_id(x.class_name), x.box, x.counts) for x in entry.instances
                    ]
                    identity += fingerprint and fingerprint.sha256, instances
            names = {instance.class_name for image in images for instance in image.instances}
            if not names and workspace.state.is_defect_mode:
                names = {min(workspace.class_names, key=store.classes.get_id)}
            class_ids = {name: store.classes.get_id(name) for name in sorted(names, key=store.classes.get_id)}
        identity.append(list(class_ids.values()))
        return ExampleSet(tuple(images), class_ids, hash_bytes(ascii(identity).encode()))

    def build_examples(self, example_set: ExampleSet) -> list[Example]:
        """Return the examples by class, each class's positive ones first."""
        self._cache = {image: self._cache.get(image, {}) for image in example_set.images}
        examples: list[Example] = []
        for name in example_set.class_ids:
            for image, by_class in self._cache.items():
                if name not in by_class:
                    by_class[name] = self._convert_image(image, name)
            of_class = (example for by_class in self._cache.values() for example in by_class[name])
            examples += sorted(of_class, key=lambda example: example.negative)
        if self._workspace.state.is_defect_mode or not all(example.negative for example in examples):
            return examples
        return []  # Every labeled object lies outside its example's region.

    def _convert_image(self, image: ExampleImage, name: str) -> list[Example]:
        source, record, examples = image.item.source, image.record, []
        if (labels := _decode_class_labels(image.instances, name, image.size_hw)) is not None:
            examples.append(Example(source, None, name, instance_labels=labels))
        if self._include_negatives:
            if name in record.absent_classes and not image.instances:
                examples.append(Example(source, None, name, negative=True))
            elif (labels := _decode_class_labels(record.rejected_instances, name, image.size_hw)) is not None:
                examples.append(Example(source, labels > 0, name, negative=True))
        read_options = self._workspace.image_cache.read_options
        return crop_examples(examples, record.region, read_options) if record.region else examples


def select_preview_examples(examples: Sequence[Example]) -> list[Example]:
    """Keep the oldest and the newest positive examples of each class, and its newest negative ones."""
    selected = []
    for (_, is_negative), group in groupby(examples, lambda example: (example.class_name, example.negative)):
        members, oldest_count = list(group), 0 if is_negative else _PREVIEW_OLDEST_COUNT
        selected += members[:oldest_count] + members[oldest_count:][-_PREVIEW_NEWEST_COUNT:]
    return selected


def _decode_class_labels(
    instances: Sequence[EncodedInstance], name: str, size_hw: tuple[int, int]
) -> np.ndarray | None:
    """Return the (H, W) labels of the `instances` of class `name`, or None if there are none."""
    selected = [instance.to_instance(size_hw) for instance in instances if instance.class_name == name]
    return paint_instances(selected, size_hw) if selected else None
