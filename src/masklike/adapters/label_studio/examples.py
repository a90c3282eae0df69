"""Convert a project's submitted annotations to examples."""

import io
import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from masklike.adapters.label_studio.client import LabelStudioClient
from masklike.adapters.label_studio.interface import LabelingInterface, get_region_shape
from masklike.core.errors import InputError
from masklike.core.example import MAX_EXAMPLES, Example
from masklike.io.annotations import create_examples
from masklike.io.annotations.dataset import Dataset, LabeledImage
from masklike.io.annotations.documents import translate_parse_errors
from masklike.io.annotations.label_studio import get_regions, parse_region_shapes
from masklike.io.annotations.parsed import EncodedShape, ImageAnnotation, ParsedDataset
from masklike.io.annotations.shapes import parse_size
from masklike.io.decoders import translate_read_errors
from masklike.io.decoders.still import open_still
from masklike.io.read_options import ReadOptions

MAX_SCANNED_TASKS = 500
MAX_EXAMPLE_PIXELS = 500_000_000

type Task = Mapping[str, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProjectReader:
    """Downloads and decodes the tasks of one project."""

    client: LabelStudioClient
    project_id: int
    interface: LabelingInterface
    options: ReadOptions

    def load_image(self, task: Task) -> Image:
        """Download a task's image. It is held in memory only, and messages name it after the task."""
        name = f"the image of task {task['id']}"
        try:
            content = self.client.download_image(self.interface.get_image_url(task), task["id"])
        except InputError as error:
            raise InputError(f"Cannot read {name}: {error}") from error
        with translate_read_errors(name):
            image = open_still(io.BytesIO(content))
        image.filename = name  # type: ignore[attr-defined]
        return image

    def parse_regions(self, task: Task) -> list[dict[str, Any]] | None:
        """Return the image's regions in the latest submitted annotation, or None if there is none."""
        annotations = sorted(task.get("annotations") or [], key=lambda item: item.get("updated_at") or "")
        if (regions := get_regions({"data": {}, "annotations": annotations})) is None:
            return None
        return [region for region in regions if region.get("to_name") == self.interface.image_name]

    def decode_task(self, task: Task, region: Mapping[str, Any], shapes: list[EncodedShape]) -> LabeledImage:
        """Decode `shapes` on the task's image, whose size must be the one that `region` states."""
        size_hw = parse_size(region.get("original_height"), region.get("original_width"))
        annotation = ImageAnnotation(Path(f"task {task['id']}"), "", lambda: shapes, size_hw)
        dataset = Dataset(ParsedDataset(Path(), self.options), None)
        labeled_image = dataset.decode_image(annotation, shapes, self.load_image(task))
        assert labeled_image is not None
        return labeled_image


@dataclass
class TrainingSet:
    """The examples of the most recently annotated images of each class.

    Attributes:
        max_per_class: The most images of each class, and the most negative images.
        shapes: The shape that each class was most recently drawn with.
    """

    max_per_class: int
    positives: list[Example] = field(default_factory=list)
    negative_images: list[Image] = field(default_factory=list)
    shapes: dict[str, str | None] = field(default_factory=dict)
    image_counts: Counter[str] = field(default_factory=Counter)
    pixel_count: int = 0

    @property
    def examples(self) -> list[Example]:
        """The positive examples, and each negative image for each of their classes."""
        return self.positives + [
            Example(image, class_name=name, negative=True)
            for image in self.negative_images
            for name in self.image_counts
        ]

    def get_open_classes(self, interface: LabelingInterface) -> set[str]:
        """Return the classes that take further images."""
        if len(self.positives) >= MAX_EXAMPLES or self.pixel_count >= MAX_EXAMPLE_PIXELS:
            return set()
        return {name for name in interface.class_names if self.image_counts[name] < self.max_per_class}

    def add_task(self, task: Task, reader: ProjectReader) -> None:
        """Add a task's regions of open classes. A submitted annotation without regions is a negative."""
        open_classes, drawn, shapes = self.get_open_classes(reader.interface), [], []
        with translate_parse_errors(Path(f"task {task['id']}")):
            if (regions := reader.parse_regions(task)) is None:
                return
            for region in regions:
                for shape in parse_region_shapes([region], reader.options):
                    drawn.append(region)
                    if shape.class_name in open_classes:
                        shapes.append(shape)
                        self.shapes.setdefault(shape.class_name, get_region_shape(region))
        if not drawn and len(self.negative_images) < self.max_per_class:
            image = reader.load_image(task)
            self.negative_images.append(image)
            self.pixel_count += math.prod(image.size)
        if not shapes:
            return
        labeled_image = reader.decode_task(task, drawn[0], shapes)
        for name in dict.fromkeys(shape.class_name for shape in shapes):
            # Only prompts are cut, and prompted images may have unlabeled instances.
            if examples := create_examples(labeled_image, name)[: MAX_EXAMPLES - len(self.positives)]:
                self.positives += examples
                self.image_counts[name] += 1
                self.pixel_count += math.prod(labeled_image.size_hw)


def load_training_set(reader: ProjectReader, max_per_class: int) -> TrainingSet:
    """Read annotated tasks, newest first, until every class is full. An unreadable one is skipped."""
    training_set = TrainingSet(max_per_class)
    for task in islice(reader.client.iterate_annotated_tasks(reader.project_id), MAX_SCANNED_TASKS):
        try:
            training_set.add_task(task, reader)
        except InputError as error:
            logger.warning("Skipped an annotation. %s", error)
        if not training_set.get_open_classes(reader.interface):
            break
    return training_set
