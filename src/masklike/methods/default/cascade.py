"""Use smaller network inputs for wide instances, unless the result is unclear."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from masklike.methods.base import Reference, State
from masklike.methods.default.patch_classifier import PatchScores
from masklike.methods.default.scale import get_magnification
from masklike.methods.default.views import measure_instances
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.labels import measure_width
from masklike.ops.maps import compute_peak
from masklike.ops.upsampling import upsample_bilinear

MAX_CLASS_COUNT = 4  # With more, some class is nearly always undecided.
MIN_RELATIVE_WIDTH = 0.15  # Of an instance over the image's mean side, in the references and in the query.
MIN_EXPECTED_WIDTH = 1 / 8  # The references' width in pixels, over the query's longest side.
PRESENCE_LOGIT_SHIFT = 0.5  # The peaks of a coarse map are lower.
UNDECIDED_PRESENCE = (0.2, 0.8)
UNCERTAIN_SCORES = (0.3, 0.7)  # Relative to the peak.
# Of the area with such scores to the foreground's. Without SAM, the outline comes from the scores alone.
MAX_UNCERTAIN_RATIO, MAX_UNCERTAIN_RATIO_WITHOUT_SAM = 1.0, 0.75
MAX_DECODER_SIDE = 672  # After a decisive coarse pass.
SPLITTING_SIDE = 224  # SAM's input if it only splits instances.
MIN_SPLITTING_DIAMETER = 40  # Of an instance, in pixels of that input.
MIN_REFERENCE_COUNT, FINE_REFERENCE_COUNT = 17, 8


def allows_coarse_pass(image: EncodedImage, state: State) -> bool:
    """Return whether a coarse pass can resolve the class of a patch classifier in this image."""
    # A version 1 threshold refers to the full pass, and so does the distribution of an anomaly model.
    if "whitening" not in state or state.get("anomaly_weight") or not _has_wide_instances(state):
        return False
    expected_width = (get_magnification(image, state) or 1) * float(state["object_width"])
    return expected_width >= MIN_EXPECTED_WIDTH * max(image.size_hw)


def is_decisive(scores: PatchScores, use_sam: bool) -> bool:
    """Return whether the full pass is unlikely to change the presence and masks that follow from `scores`."""
    presence = _correct_presence(scores.presence)
    if presence < UNDECIDED_PRESENCE[1]:
        return presence < UNDECIDED_PRESENCE[0]
    score = upsample_bilinear(scores.foreground_score).numpy() / max(
        compute_peak(scores.foreground_score), 1e-6
    )
    foreground, is_uncertain = score > 0.5, (score > UNCERTAIN_SCORES[0]) & (score < UNCERTAIN_SCORES[1])
    is_wide = measure_width(foreground) > MIN_RELATIVE_WIDTH * len(score)
    max_ratio = MAX_UNCERTAIN_RATIO if use_sam else MAX_UNCERTAIN_RATIO_WITHOUT_SAM
    return is_wide and bool(is_uncertain.sum() < max_ratio * foreground.sum())


def upsample_coarse_scores(scores: PatchScores, scale: float) -> PatchScores:
    """Estimate the scores of the full pass, whose grid is `scale` times as fine."""

    def upsample_map(values: Tensor) -> Tensor:
        return F.interpolate(values[None, None], round(scale * len(values)), mode="bicubic")[0, 0]

    return replace(
        scores,
        is_coarse=True,
        presence=_correct_presence(scores.presence),
        similarity=upsample_map(scores.similarity),
        foreground_score=upsample_map(scores.foreground_score).clamp(min=0),
        confidence=upsample_map(scores.confidence).clamp(0, 1),
    )


def limit_decoder_side(image: EncodedImage, max_side: int) -> EncodedImage:
    """Return `image` with SAM's input reduced to `max_side`."""
    if image.decoder.side <= max_side:
        return image
    return replace(image, decoder=image.decoder.with_side(max_side))


def reduce_for_splitting(image: EncodedImage, instance_fraction: float) -> EncodedImage:
    """Reduce SAM's input if it still resolves instances that each cover this fraction of the image."""
    aspect_ratio = max(image.size_hw) / min(image.size_hw)  # The square input compresses the longer side.
    diameter = 2 * SPLITTING_SIDE * math.sqrt(instance_fraction / aspect_ratio / math.pi)
    return limit_decoder_side(image, SPLITTING_SIDE) if diameter >= MIN_SPLITTING_DIAMETER else image


def reduce_references(references: Sequence[Reference]) -> list[Reference] | None:
    """Make the references after the first `FINE_REFERENCE_COUNT` coarse.

    Returns None unless there are `MIN_REFERENCE_COUNT` or more, all positive, with wide instances.
    """
    if len(references) < MIN_REFERENCE_COUNT or not all(reference.box for reference in references):
        return None
    if not _has_wide_instances(measure_instances(references)):
        return None
    return [x if index < FINE_REFERENCE_COUNT else x.coarse for index, x in enumerate(references)]


def _correct_presence(presence: float) -> float:
    return float((torch.tensor(presence).logit() + PRESENCE_LOGIT_SHIFT).sigmoid())


def _has_wide_instances(sizes: State) -> bool:
    """Return whether the instances that `measure_instances` measured span several coarse patches."""
    if "object_area" not in sizes:
        return False
    return float(sizes["object_width"]) >= MIN_RELATIVE_WIDTH * math.sqrt(
        sizes["object_area"] / sizes["object_share"]
    )
