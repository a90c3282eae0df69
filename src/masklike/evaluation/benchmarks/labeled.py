"""Build episodes from a user's labeled images: each image is the query once for each of its classes."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError
from masklike.core.example import DEFAULT_CLASS, Example
from masklike.evaluation.benchmarks.files import create_file_sample, create_instance_sample, index_images
from masklike.evaluation.episodes import Benchmark, Episode, LabeledImage, Sample, group_by, hash_values
from masklike.io.annotations import read_annotations
from masklike.io.imagej_rois import ROI_SUFFIXES
from masklike.io.images import IMAGE_SUFFIXES, Frame, ImageLike, ReadOptions, describe_source, read_image
from masklike.io.instance_labels import compact_labels, merge_labels

SEED = 0
_MASK_SUFFIX = re.compile(r"[_.-](masks?|segmentation|seg|labels?|gt|roiset)$", re.IGNORECASE)
_LABEL_SUFFIXES = {*IMAGE_SUFFIXES, *ROI_SUFFIXES}


def is_labeled_directory(path: Path) -> bool:
    return (path / "images").is_dir() and ((path / "masks").is_dir() or _has_instance_labels(path))


def _has_instance_labels(path: Path) -> bool:
    """Return whether `labels/` holds label images or ROI sets, and not YOLO's text files."""
    suffixes = {file.suffix.lower() for file in (path / "labels").rglob("*")}
    return ".txt" not in suffixes and not suffixes.isdisjoint(_LABEL_SUFFIXES)


def load_labeled_images(
    path: Path, shots: int, read_options: ReadOptions, annotation_options: Mapping[str, Any]
) -> Benchmark:
    """Load a directory with `images/` and `masks/` or `labels/`, or an annotation export."""
    notes: list[str] = []
    if is_labeled_directory(path):
        class_samples = _find_directory_samples(path, read_options, notes)
    else:
        options = {"max_per_class": None, "all_splits": True, **annotation_options}
        class_samples = _convert_examples(read_annotations(path, options=read_options, **options), notes)
    name = path.resolve().name if path.is_dir() else path.stem
    by_class = group_by(class_samples, lambda pair: pair[0])
    episodes = []
    for class_name, pairs in sorted(by_class.items()):
        samples = sorted((sample for _, sample in pairs), key=lambda sample: sample.name)
        if len(samples) > 1:
            episodes += [Episode(name, class_name, q, _choose_references(samples, q, shots)) for q in samples]
    if not episodes:
        message = f"No class in {path} has a mask in two images. Label each class at least twice."
        raise InputError(" ".join([message, *notes]))
    notes += _describe_skipped("classes with one image", [key for key in by_class if len(by_class[key]) < 2])
    return Benchmark(name=name, source=path, episodes=episodes, shots=shots, seed=SEED, notes=tuple(notes))


def _choose_references(samples: Sequence[Sample], query: Sample, shots: int) -> tuple[Sample, ...]:
    """Choose other samples by a hash of the query's name, so that more shots extend the same sequence."""
    candidates = (samples[int(hash_values(SEED, query.name, step), 16) % len(samples)] for step in count())
    chosen = {query: None}  # An ordered set.
    while len(chosen) < min(1 + shots, len(samples)):
        chosen[next(candidates)] = None
    return tuple(islice(chosen, 1, None))


def _find_directory_samples(
    directory: Path, read_options: ReadOptions, notes: list[str]
) -> Iterator[tuple[str, Sample]]:
    """Yield (class name, sample) for each usable mask, and add the skipped masks to `notes`."""
    image_paths = index_images(directory / "images")
    unmatched, empty, seen = [], [], set()
    if (directory / "masks").is_dir():
        mask_paths = index_images(directory / "masks")
        create_sample = partial(create_file_sample, in_table=False)
    else:
        mask_paths = index_images(directory / "labels", _LABEL_SUFFIXES)
        create_sample = partial(create_instance_sample)
    for mask_name, mask_path in mask_paths.items():
        subdirectory, _, remainder = mask_name.partition("/")
        candidates = (
            (class_name, image_name)
            for class_name, stem in ((DEFAULT_CLASS, mask_name), (subdirectory, remainder))
            for image_name in (stem, _MASK_SUFFIX.sub("", stem))
        )
        if not (match := next((pair for pair in candidates if pair[1] in image_paths), None)):
            unmatched.append(mask_name)
            continue
        (class_name, image_name), image_path = match, image_paths[match[1]]
        if match in seen:
            raise InputError(f"{mask_path} is a second mask for {image_path}. Remove one.")
        seen.add(match)
        sample = create_sample(image_name, image_path, mask_path, read_options)
        if _has_empty_mask(sample):
            empty.append(mask_name)
        else:
            yield class_name, sample
    notes += _describe_skipped("masks with no matching image", unmatched)
    notes += _describe_skipped("empty masks", empty)


def _has_empty_mask(sample: Sample) -> bool:
    try:
        return not sample.read().mask.any()
    except InputError:
        return False  # Its episodes fail later with this error, and the others continue.


def _convert_examples(examples: Sequence[Example], notes: list[str]) -> Iterator[tuple[str, Sample]]:
    """Yield (class name, sample) for each class of each image, and add the skipped ones to `notes`."""
    directories = {each.image.absolute().parent for each in examples if isinstance(each.image, Path)}
    common_directory = os.path.commonpath(list(directories) or [Path()])
    prompted = []
    for image_examples in group_by(examples, lambda example: _get_image_key(example.image)).values():
        image = image_examples[0].image
        name, dependencies = _identify_image(image, common_directory)
        for class_name, members in group_by(image_examples, lambda example: example.class_name).items():
            if any(example.is_prompted for example in members):
                prompted.append(f"{class_name} in {name}")  # Its mask would lack those objects.
                continue
            labels = reduce(merge_labels, (compact_labels(np.asarray(m.instance_labels)) for m in members))
            digest = hashlib.sha256(labels.data).hexdigest()
            yield class_name, Sample(name, (*dependencies, digest), partial(_label_image, image, labels))
    notes += _describe_skipped("images in which a class has boxes or points", prompted)


def _label_image(image: ImageLike, labels: np.ndarray) -> LabeledImage:
    return LabeledImage(image, labels > 0, instance_labels=labels)


def _get_image_key(image: ImageLike) -> object:
    return describe_source(image) if isinstance(image, Path | Frame) else id(image)


def _identify_image(image: ImageLike, common_directory: str) -> tuple[str, tuple[Path | str, ...]]:
    """Return the sample name and the dependencies of an export's image."""
    if isinstance(image, Frame):
        return f"{image.path.name}/{image.index:06d}", (image.path, str(image.index))
    if isinstance(image, Path):
        return image.absolute().relative_to(common_directory).as_posix(), (image,)
    digest = hashlib.sha256(read_image(image).pixels.tobytes()).hexdigest()
    return f"embedded-{digest[:8]}", (digest,)  # The annotation file contains the image.


def _describe_skipped(category: str, names: Sequence[str]) -> list[str]:
    return [f"Skipped {category}: {len(names)}, such as {names[0]}."] if names else []
