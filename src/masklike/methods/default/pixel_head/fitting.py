"""Fit the pixel path, and keep it only if it beats the patch path on held-out parts of the references."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from masklike.core.sampling import sample_evenly
from masklike.methods.base import Reference, State
from masklike.methods.default.pixel_head.context import (
    PatchPath,
    compute_context,
    fit_projection,
    join_windows,
)
from masklike.methods.default.pixel_head.decoding import decode_instances, predict_maps
from masklike.methods.default.pixel_head.geometry import (
    Geometry,
    get_instance_labels,
    has_thick_parts,
    measure_geometry,
)
from masklike.methods.default.pixel_head.preparation import (
    MAX_CROP_SIDE,
    PreparedReference,
    prepare_reference,
)
from masklike.methods.default.pixel_head.samples import TrainingImage
from masklike.methods.default.pixel_head.training import Trainer
from masklike.methods.default.pixel_head.validation import (
    MAX_NARROW_PATCHES,
    calibrate_line_width,
    compute_required_score,
    hide_patch_score,
    predict_patch_labels,
    score_labels,
    select_foreground_threshold,
    select_held_out_stripes,
    select_seed_thresholds,
)
from masklike.ops.labels import Labels, label_regions, measure_areas

MAX_POSITIVE_IMAGES, MAX_NEGATIVE_IMAGES, MAX_VALIDATION_IMAGES = 256, 16, 4
MAX_PROBED_IMAGES = 8
MAX_TRAINING_PIXELS = 256 * 512**2
MIN_INSTANCE_COUNT = 5  # In some reference. With fewer, too little can be held out.
STEP_COUNT = 150  # For one reference.
VALIDATION_POINT = 0.5  # The fraction of the steps for which stripes are held out.
logger = logging.getLogger(__name__)


def fit_pixel_path(method: PatchPath, references: Sequence[Reference], channel_mask: Tensor) -> State | None:
    """Return the state of the pixel path, or None if the patch path should be used alone."""
    positives = sample_evenly([x for x in references if x.box], MAX_POSITIVE_IMAGES)
    negatives = sample_evenly([x for x in references if not x.box], MAX_NEGATIVE_IMAGES)
    geometry = measure_geometry(positives)
    grid_side = len(positives[0].image.features.last_block)
    if not geometry.is_finer_than_patches(grid_side):
        return None
    if geometry.is_thin and has_thick_parts(sample_evenly(positives, MAX_VALIDATION_IMAGES), grid_side):
        return None
    crop_side = min(geometry.image_side * geometry.working_scale, MAX_CROP_SIDE)
    positives = sample_evenly(positives, int(MAX_TRAINING_PIXELS / crop_side**2))
    prepare = partial(prepare_reference, method, geometry=geometry, channel_mask=channel_mask)
    # Preparing runs the encoder, so only the first references may qualify through their pseudo-labels.
    is_labeled = any(_can_hold_out(get_instance_labels(x), geometry, 1) for x in positives)
    prepared = list(map(prepare, positives if is_labeled else positives[:MAX_PROBED_IMAGES]))
    if not any(_can_hold_out(x.image.labels, geometry, geometry.working_scale) for x in prepared):
        return None
    prepared += map(prepare, [*positives[len(prepared) :], *negatives])

    state = _fit_context(method, prepared, channel_mask)
    prepared = [_attach_context(method, reference, state) for reference in prepared]
    images = [reference.image for reference in prepared]
    validated = sample_evenly(
        [x for x in prepared if _can_hold_out(x.image.labels, geometry, geometry.working_scale)],
        MAX_VALIDATION_IMAGES,
    )
    min_area = _compute_min_area(images, geometry)

    step_count = round(STEP_COUNT * min(len(positives), 4) ** 0.45 * len(positives) ** 0.3)
    trainer = Trainer(len(images[0].inputs.context), step_count, geometry.is_thin, method.seed)
    line_width_patches = geometry.measure_width_in_patches(grid_side) if geometry.is_thin else math.inf
    held_out_iou = _train_and_validate(method, trainer, images, validated, line_width_patches, min_area)
    if held_out_iou is None:
        return None
    trainer.train(images)

    weights, validated_images = trainer.weights, [x.image for x in validated]
    if geometry.is_thin:
        weights = calibrate_line_width(weights, validated_images)
    else:
        thresholds = select_seed_thresholds(weights, validated_images, min_area)
        state["seed_thresholds"] = torch.tensor(thresholds)
    state |= {
        **geometry.to_state(),
        "min_area": torch.tensor(min_area),
        "held_out_iou": torch.tensor(held_out_iou),
    }
    return state | {f"head.{key}": tensor.detach().clone() for key, tensor in weights.items()}


def _train_and_validate(
    method: PatchPath,
    trainer: Trainer,
    images: Sequence[TrainingImage],
    validated: Sequence[PreparedReference],
    line_width_patches: float,
    min_area: float,
) -> float | None:
    """Train with stripes of each validated reference held out. Return the IoU there, or None if it loses."""
    is_thin = math.isfinite(line_width_patches)
    stripes = {reference.image: select_held_out_stripes(reference.image.labels) for reference in validated}
    training_images = [replace(x, is_known=x.is_known & ~stripes[x]) if x in stripes else x for x in images]
    held_out = [replace(image, is_known=image.is_known & stripe) for image, stripe in stripes.items()]
    trainer.train(training_images, VALIDATION_POINT)
    all_maps = [
        predict_maps(trainer.weights, hide_patch_score(image.inputs), use_flip=False) for image in held_out
    ]
    if line_width_patches < MAX_NARROW_PATCHES:
        # Hiding the patch score lowers the foreground's probability by a random amount.
        threshold = select_foreground_threshold(all_maps, held_out)
        predictions = [label_regions(maps[0] > threshold) for maps in all_maps]
    else:
        predictions = [decode_instances(maps, is_thin, min_area)[0] for maps in all_maps]
    pixel_score = score_labels(predictions, held_out, is_thin)
    patch_score = score_labels([predict_patch_labels(method, x) for x in validated], held_out, is_thin)
    logger.info("Held-out score: %.2f for the pixel path, %.2f for the patch path", pixel_score, patch_score)
    is_pseudo_labeled = any(reference.is_pseudo_labeled for reference in validated)
    if pixel_score < compute_required_score(patch_score, line_width_patches, is_pseudo_labeled):
        return None
    dice = score_labels(predictions, held_out, is_thin=True)
    return dice / (2 - dice)


def _can_hold_out(labels: Labels, geometry: Geometry, scale: float) -> bool:
    """Return whether `labels`, resized by `scale`, have a line, or enough instances that are not specks."""
    count = np.sum(measure_areas(labels) > 0.1 * (geometry.width * scale) ** 2)
    return bool(count >= (1 if geometry.is_thin else MIN_INSTANCE_COUNT))


def _fit_context(
    method: PatchPath, prepared: Sequence[PreparedReference], channel_mask: Tensor
) -> dict[str, Tensor]:
    """Fit the patch classifier and the principal components on the references' windows."""
    windows = [window for reference in prepared for window in reference.windows]
    features = [method.extract_features(window.image, channel_mask) for window in sample_evenly(windows, 16)]
    return {**method.fit_classifier(windows, channel_mask), **fit_projection(features)}


def _attach_context(method: PatchPath, reference: PreparedReference, state: State) -> PreparedReference:
    maps = [compute_context(method, window.image, state)[0] for window in reference.windows]
    inputs = replace(reference.image.inputs, context=join_windows(maps, reference.row_count))
    return replace(reference, image=replace(reference.image, inputs=inputs))


def _compute_min_area(images: Sequence[TrainingImage], geometry: Geometry) -> float:
    """Return the area in working pixels under which a region is a sliver."""
    if geometry.is_thin:
        return max(20.0, (geometry.width * geometry.working_scale) ** 2)
    return 0.4 * float(np.percentile(np.concatenate([measure_areas(image.labels) for image in images]), 10))
