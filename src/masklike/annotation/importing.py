"""Import existing annotations as drafts, so that the user reviews each one. Some also become examples."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from masklike.annotation.engine import AnnotationEngine
from masklike.annotation.prompt_service import PromptService
from masklike.annotation.status_index import sanitize_text
from masklike.annotation.workspace import MAX_EXAMPLE_IMAGES
from masklike.core.errors import InputError
from masklike.core.example import Example
from masklike.core.result import Instance
from masklike.io.annotations import read_dataset
from masklike.io.annotations.dataset import format_names
from masklike.io.exports.names import sanitize_stem
from masklike.io.images import Frame, read_image

MAX_IMPORTED_EXAMPLES_PER_CLASS = 20


@dataclass(frozen=True)
class ImportSummary:
    imported_count: int
    message: str


def import_upload(engine: AnnotationEngine, root: Path, files: Mapping[str, bytes]) -> ImportSummary:
    """Import uploaded annotation files, given as contents by relative path."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "upload")
        try:
            for name, content in files.items():
                path = directory / sanitize_stem(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            children = list(directory.iterdir())
            return import_annotations(engine, root, children[0] if len(children) == 1 else directory)
        except OSError as error:
            raise InputError(f"Cannot store the upload: {error.strerror}. Use --annotations PATH.") from error
        except InputError as error:
            message = str(error).replace(f"{directory}{os.sep}", "").replace(str(directory), "The upload")
            raise InputError(message) from error


def import_annotations(engine: AnnotationEngine, root: Path, path: Path) -> ImportSummary:
    """Import the annotations at `path` for the images under `root`, skipping user-annotated images."""
    workspace, read_options = engine.workspace, engine.segmenter.reading
    dataset = read_dataset(path, root, read_options)
    index_by_key = {_get_image_key(item.source): index for index, item in enumerate(workspace.items)}
    workspace.import_classes(dataset.classes)
    example_counts: Counter[str] = Counter()
    skipped: dict[str, list[str]] = {"marked here already": [], "not in this directory": []}
    imported_count = example_count = 0
    for labeled in dataset:
        if (index := index_by_key.get(_get_image_key(labeled.image))) is None:
            skipped["not in this directory"].append(labeled.name)
            continue
        entry = workspace.run_folder.get_entry(workspace.items[index])
        if entry and entry.origin != "model":
            skipped["marked here already"].append(labeled.name)
            continue
        instances = [*labeled.instances, *_segment_prompts(engine, index, labeled.prompts)]
        class_names = {instance.class_name for instance in instances}
        # A quota for each class leaves room for the classes that appear late in the dataset.
        quota = min(MAX_IMPORTED_EXAMPLES_PER_CLASS, max(1, MAX_EXAMPLE_IMAGES // len(workspace.class_names)))
        as_example = (
            not labeled.is_held_out
            and len(workspace.example_records) < MAX_EXAMPLE_IMAGES
            and any(example_counts[name] < quota for name in class_names)
        )
        image = read_image(workspace.items[index].source, read_options, min_side=1)
        workspace.import_annotation(index, image, instances, as_example=as_example)
        example_counts.update(class_names if as_example else ())
        imported_count, example_count = imported_count + 1, example_count + as_example
    messages = [
        f"Imported {imported_count:,} image{'s' * (imported_count != 1)} ({example_count:,} as examples)."
    ]
    messages += [f"Skipped {format_names(names)}: {reason}." for reason, names in skipped.items() if names]
    return ImportSummary(imported_count, sanitize_text(" ".join([*messages, *dataset.describe_skipped()])))


def _segment_prompts(engine: AnnotationEngine, index: int, prompts: Sequence[Example]) -> Iterator[Instance]:
    """Segment the objects that are labeled by a box or clicks with SAM."""
    for prompt in prompts:
        service = PromptService(engine.segmenter, engine.workspace.image_cache, engine.workspace.items[index])
        if instance := service.predict_instance(
            prompt.class_name, prompt.box, [(x, y) for x, y in prompt.clicks]
        ):
            yield instance


def _get_image_key(image: object) -> object:
    """Return a key that is equal for every spelling of the path of one file or frame."""
    if isinstance(image, Frame):
        return os.path.realpath(image.path), image.index
    return os.path.realpath(image) if isinstance(image, Path) else id(image)
