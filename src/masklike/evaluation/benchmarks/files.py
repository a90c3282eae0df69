"""Samples whose image and mask are files under `images/`, and `masks/` or `labels/`."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image

from masklike.core.errors import InputError
from masklike.evaluation.episodes import LabeledImage, Mask, Sample
from masklike.io.images import IMAGE_SUFFIXES, ReadOptions, read_image
from masklike.io.masks import read_instance_labels, read_mask_objects

IGNORE_VALUE, FOREGROUND_VALUE = 128, 255


def index_images(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Map the relative path of each image under `directory`, without its extension, to its path."""
    index: dict[str, Path] = {}
    for path in sorted(directory.rglob("*")):
        relative = path.relative_to(directory)
        if path.suffix.lower() not in suffixes or any(part[0] == "." for part in relative.parts):
            continue
        first_path = index.setdefault(relative.with_suffix("").as_posix(), path)
        if first_path != path:
            raise InputError(f"{first_path} and {path.name} differ only in their extension. Rename one.")
    return index


def create_file_sample(
    name: str, image_path: Path, mask_path: Path | None, read_options: ReadOptions, *, in_table: bool
) -> Sample:
    """Create a sample from files. With no `mask_path`, the image does not contain the class.

    A trimap has only the values 0, 128 (ignored) and 255 (foreground). Outside an episode table, a mask is
    a trimap only if both 128 and 255 occur, because some tools write the foreground as 128 or 0.
    """

    def read_labeled_image() -> LabeledImage:
        size_hw = read_image(image_path, read_options, min_side=1).size_hw
        if mask_path is None:
            return LabeledImage(image_path, np.zeros(size_hw, dtype=bool))
        may_be_trimap = read_options.mask_value in (None, FOREGROUND_VALUE)
        masks = _read_trimap(mask_path, size_hw) if may_be_trimap else None
        if masks and (in_table or all(mask.any() for mask in masks)):
            return LabeledImage(image_path, *masks)
        mask, labels = read_mask_objects(mask_path, size_hw, read_options)
        return LabeledImage(image_path, mask, instance_labels=labels)

    dependencies = (image_path, mask_path or "absent", "listed" if in_table else "found")
    return Sample(name, dependencies, read_labeled_image)


def create_instance_sample(
    name: str, image_path: Path, label_path: Path, read_options: ReadOptions
) -> Sample:
    """Create a sample from an image and its instance label image or ImageJ ROI set."""

    def read_labeled_image() -> LabeledImage:
        size_hw = read_image(image_path, read_options, min_side=1).size_hw
        labels = read_instance_labels(label_path, size_hw, read_options)
        return LabeledImage(image_path, labels > 0, instance_labels=labels)

    return Sample(name, (image_path, label_path, "instances"), read_labeled_image)


def _read_trimap(path: Path, size_hw: tuple[int, int]) -> tuple[Mask, Mask] | None:
    """Return the foreground and ignore masks, or None if the file is not a trimap."""
    try:
        with Image.open(path) as file:
            if file.mode not in ("1", "L", "P", "RGB", "LA", "RGBA") or (file.height, file.width) != size_hw:
                return None
            if file.has_transparency_data and file.convert("RGBA").getchannel("A").getextrema() != (255, 255):
                return None
            values = np.atleast_3d(np.asarray(file if file.mode == "L" else file.convert("RGB")))
    except OSError, Image.DecompressionBombError:
        return None  # `read_mask_objects` supports more formats, and reports the error.
    foreground, ignored = (values == FOREGROUND_VALUE).all(axis=2), (values == IGNORE_VALUE).all(axis=2)
    return None if (values.any(axis=2) & ~foreground & ~ignored).any() else (foreground, ignored)
