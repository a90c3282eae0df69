"""Read images and ground truth as the papers' code does."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from masklike.core.errors import InputError
from masklike.evaluation.episodes import LabeledImage, Mask, Sample, resize_nearest
from masklike.io.rle import decode_coco

type Box = tuple[int, int, int, int]  # (left, top, right, bottom); right and bottom are exclusive.
type _MaskReader = Callable[[tuple[int, int]], tuple[Mask, Mask | None]]  # (H, W) -> mask, ignore mask.


def create_gray_sample(image_path: Path, mask_path: Path, *, threshold: int = 128, name: str = "") -> Sample:
    """Create a sample whose foreground is where the mask's gray level reaches `threshold`."""
    read = partial(_read_labeled_image, image_path, lambda _: (read_gray_mask(mask_path, threshold), None))
    return Sample(name or image_path.stem, (image_path, mask_path, f"grey {threshold}"), read)


def read_gray_mask(path: Path, threshold: int = 128) -> Mask:
    return _read_raw_pixels(path, "L") >= threshold


def create_label_sample(image_path: Path, map_path: Path, label: int, ignored: int | None = None) -> Sample:
    """Create a sample whose foreground is where the label map at `map_path` equals `label`."""

    def read_masks(_: object) -> tuple[Mask, Mask | None]:
        labels = np.atleast_3d(_read_raw_pixels(map_path))[..., 0]
        return labels == label, None if ignored is None else labels == ignored

    read = partial(_read_labeled_image, image_path, read_masks)
    return Sample(image_path.stem, (image_path, map_path, f"label {label}"), read)


def create_coco_sample(
    image_path: Path, dependencies: tuple[Path, str], segmentations: Iterable[Any], crop: Box | None = None
) -> Sample:
    """Create a sample whose foreground is a union of COCO polygons, run-length codes or arrays."""
    segmentations = list(segmentations)

    def read_masks(size_hw: tuple[int, int]) -> tuple[Mask, None]:
        union = np.zeros(size_hw, dtype=bool)
        for segmentation in segmentations:
            union |= resize_nearest(_rasterize_segmentation(segmentation, size_hw), size_hw)
        return union, None

    read = partial(_read_labeled_image, image_path, read_masks, crop)
    return Sample(image_path.stem, (image_path, *dependencies), read)


def _rasterize_segmentation(segmentation: Any, size_hw: tuple[int, int]) -> Mask:
    if isinstance(segmentation, Mapping):
        return decode_coco(segmentation)
    if isinstance(segmentation, np.ndarray):
        return segmentation > 0
    polygons = [np.ravel(polygon).tolist() for polygon in segmentation if np.size(polygon) >= 6]
    if not polygons:
        return np.zeros(size_hw, dtype=bool)
    return decode_coco(coco_mask.merge(coco_mask.frPyObjects(polygons, *size_hw)))


def _read_labeled_image(image_path: Path, read_masks: _MaskReader, crop: Box | None = None) -> LabeledImage:
    pixels = _read_raw_pixels(image_path, "RGB")
    size_hw = pixels.shape[0], pixels.shape[1]
    left, top, right, bottom = crop or (0, 0, size_hw[1], size_hw[0])
    window = slice(max(top, 0), bottom), slice(max(left, 0), right)
    mask, ignore_mask = read_masks(size_hw)
    # A few published masks differ in size from their images; the papers' code resizes both to one square.
    ignore_mask = None if ignore_mask is None else resize_nearest(ignore_mask, size_hw)[window]
    return LabeledImage(pixels[window].copy(), resize_nearest(mask, size_hw)[window], ignore_mask)


def _read_raw_pixels(path: Path, mode: str | None = None) -> np.ndarray:
    """Read pixels without applying EXIF orientation, because the ground truth does not apply it."""
    try:
        with Image.open(path) as file:
            return np.asarray(file.convert(mode) if mode else file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Download it again.") from error
