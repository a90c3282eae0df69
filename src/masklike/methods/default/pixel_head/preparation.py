"""Turn a reference into a training image and encoder windows, pseudo-labeling it if necessary."""

import logging
import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from masklike.methods.base import Reference
from masklike.methods.default.pixel_head.completion import complete_labels, measure_unlabeled_ratio
from masklike.methods.default.pixel_head.context import (
    PatchPath,
    compute_window_boxes,
    iterate_windows,
    join_windows,
)
from masklike.methods.default.pixel_head.geometry import Geometry, get_instance_labels
from masklike.methods.default.pixel_head.inputs import HeadInput
from masklike.methods.default.pixel_head.samples import TrainingImage
from masklike.methods.encoded_image import Box, EncodedImage, get_centered_box
from masklike.ops.features import l2_normalize
from masklike.ops.labels import Labels
from masklike.ops.maps import compute_coverage, find_peak_xy, resize_array, resize_nearest, scale_size

MAX_CROP_SIDE = 1280  # In working pixels.
# Of the labeled area, from which a reference is pseudo-labeled. Texture is easily mistaken for lines.
MIN_UNLABELED_RATIO, MIN_UNLABELED_LINE_RATIO = 0.7, 2.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PreparedReference:
    """The same reference for the network and for the patch classifier."""

    image: TrainingImage  # Its context is filled in once the patch classifier is fitted.
    windows: list[Reference]  # Row by row.
    row_count: int
    is_pseudo_labeled: bool


def prepare_reference(
    method: PatchPath, reference: Reference, geometry: Geometry, channel_mask: Tensor
) -> PreparedReference:
    """Crop the reference, scale it, and pseudo-label it if many of its instances are unlabeled."""
    reference = _crop_to_labels(reference, MAX_CROP_SIDE / geometry.working_scale)
    image = _create_training_image(reference, geometry.working_scale)
    boxes, row_count = compute_window_boxes(reference.mask.shape, geometry.window_side)
    window_images = list(iterate_windows(reference.image, boxes))
    is_pseudo_labeled = False
    if image.labels.any():
        grids = [
            method.extract_features(window, channel_mask)[-1].permute(2, 0, 1) for window in window_images
        ]
        similarity = _compute_relative_similarity(join_windows(grids, row_count), image.labels)
        is_negative, is_other_class = (
            _resize_mask(mask, image.labels.shape)
            for mask in (reference.negative_mask, reference.other_classes_mask)
        )
        similarity[is_negative | is_other_class] = 0  # These are labeled, so they are no unlabeled instances.
        pixels, width = image.inputs.pixels, geometry.width * geometry.working_scale
        patch_side = geometry.window_side * geometry.working_scale / grids[0].shape[1]
        ratio = measure_unlabeled_ratio(pixels, image.labels, similarity, width, patch_side)
        logger.debug("A reference has about %.1f times its labeled area in unlabeled instances", ratio)
        if ratio > (MIN_UNLABELED_LINE_RATIO if geometry.is_thin else MIN_UNLABELED_RATIO) and (
            completed := complete_labels(pixels, image.labels, similarity, width, geometry.is_thin)
        ):
            labels, is_known = completed
            labels = np.where(is_negative, image.labels, labels)
            image = TrainingImage(image.inputs, labels, is_known | is_negative | is_other_class)
            is_pseudo_labeled = True
            mask = resize_nearest(
                torch.from_numpy((image.labels > 0) | ~image.is_known), reference.mask.shape
            )
            reference = replace(reference, mask=mask, instance_labels=None, is_partial=False)
    windows = [_cut_reference(reference, *pair) for pair in zip(window_images, boxes, strict=True)]
    return PreparedReference(image, windows, row_count, is_pseudo_labeled)


def _crop_to_labels(reference: Reference, side: float) -> Reference:
    """Return the reference or, if it is larger than a square of `side`, its most densely labeled square."""
    height, width = reference.mask.shape
    if height * width <= side**2:
        return reference
    labeled = reference.mask if reference.box or reference.negative_mask is None else reference.negative_mask
    row_count, column_count = math.ceil(4 * height / side), math.ceil(4 * width / side)
    coverage = compute_coverage(labeled, (row_count, column_count)).numpy()
    density = cv2.GaussianBlur(coverage, (0, 0), 1, borderType=cv2.BORDER_CONSTANT) * (coverage > 0)
    box = get_centered_box(*find_peak_xy(density, (height, width)), side, (height, width))
    return _cut_reference(reference, next(reference.image.iterate_crops([box])), box)


def _cut_reference(reference: Reference, image: EncodedImage, box: Box) -> Reference:
    window = slice(box[1], box[3]), slice(box[0], box[2])
    mask = reference.mask[window]
    negative_mask, labels, other_classes_mask = (
        None if values is None else values[window]
        for values in (reference.negative_mask, reference.instance_labels, reference.other_classes_mask)
    )
    if reference.box and not reference.is_partial and not mask.any():
        negative_mask = ~mask  # An empty part of a fully labeled image is a negative image.
    return Reference(image, mask, negative_mask, reference.is_partial, labels, other_classes_mask)


def _resize_mask(mask: Tensor | None, size_hw: tuple[int, ...]) -> NDArray[np.bool_]:
    """Resize an (H, W) bool mask. None gives an empty one."""
    return np.zeros(size_hw, bool) if mask is None else resize_array(mask.byte().numpy(), size_hw) > 0


def _create_training_image(reference: Reference, scale: float) -> TrainingImage:
    size_hw = scale_size(reference.mask.shape, scale)
    is_known = np.ones(size_hw, bool)
    if not reference.box and reference.negative_mask is not None:
        is_known = _resize_mask(reference.negative_mask, size_hw)
    labels = cv2.resize(get_instance_labels(reference), size_hw[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return TrainingImage(
        HeadInput(reference.image.resize_full_pixels(size_hw), torch.empty(0)), labels, is_known
    )


def _compute_relative_similarity(features: Tensor, labels: Labels) -> NDArray[np.float32]:
    """Return the (H, W) cosine of (C, h, w) features to the labeled patches' mean, relative to their own."""
    coverage = compute_coverage(torch.from_numpy(labels > 0), features.shape[1:]).flatten()
    similarity = l2_normalize(features.flatten(1) @ coverage) @ features.flatten(1)
    similarity /= (coverage @ similarity / coverage.sum()).clamp(min=1e-6)
    return resize_array(similarity.view(features.shape[1:]).numpy(), labels.shape)
