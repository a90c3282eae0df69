"""Score held-out references, to report accuracy and to detect mislabeled ones."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.validation import MAX_FOLD_COUNT, ClassValidation
from masklike.methods.base import Reference, ScoreMaps, State
from masklike.methods.default.calibration import split_folds
from masklike.methods.default.patch_classifier import fit_patch_classifier
from masklike.methods.default.samples import ReferenceSample
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.labels import label_regions
from masklike.ops.maps import compute_coverage, compute_peak

MIN_SELF_IOU = 0.3  # Of a reference's mask with the prediction on its own image, on the patch grid.
MIN_PATCHES_FOR_SELF_IOU = 2
MIN_PIXELS = 16
OUTLIER_RATIO = 0.6  # Of the median similarity between prototypes.
OUTLIER_IOU_RATIO, MIN_AGREEMENT_IOU = 0.25, 0.5  # An outlier's IoU over the others' median, and that median.


def cross_validate_references(
    references: Sequence[Reference],
    samples: Sequence[ReferenceSample],
    predict_logits: Callable[[EncodedImage, State], Tensor],
) -> ClassValidation:
    """Predict each positive reference with a classifier that was fitted without it."""
    positives = [index for index, reference in enumerate(references) if reference.box]
    ious = torch.zeros(len(positives))
    for _, held_out in split_folds(len(positives), MAX_FOLD_COUNT):
        excluded = {positives[position] for position in held_out}
        classifier = fit_patch_classifier([x for index, x in enumerate(samples) if index not in excluded])
        for position in held_out:
            raise_if_cancelled()
            reference = references[positives[position]]
            ious[position] = _compute_iou(reference, predict_logits(reference.image, classifier) > 0)
    worst = int(ious.argmin())
    median = ious[torch.arange(len(ious)) != worst].median()
    is_outlier = len(ious) > 2 and median >= MIN_AGREEMENT_IOU and ious[worst] < OUTLIER_IOU_RATIO * median
    return ClassValidation(float(ious.mean()), tuple(ious.tolist()), worst if is_outlier else None)


def _compute_iou(reference: Reference, predicted: Tensor) -> float:
    """Compare an (h, w) bool prediction with the mask. A partial reference ignores unlabeled regions."""
    expected = compute_coverage(reference.mask, predicted.shape)
    if reference.is_partial:
        regions = torch.from_numpy(label_regions(predicted.numpy()))
        predicted = predicted & torch.isin(regions, regions[expected > 0])
    return float(expected[predicted].sum() / torch.maximum(expected, predicted).sum().clamp(min=1e-6))


def find_suspect_references(
    references: Sequence[Reference], state: State, score_image: Callable[[EncodedImage, State], ScoreMaps]
) -> Iterator[tuple[int, str]]:
    """Implement `Method.validate_references`."""
    positives = [(index, reference) for index, reference in enumerate(references) if reference.box]
    baseline, prototypes = references[0].image.encoder.baseline_similarity, state["prototypes"]
    nearest_similarities = (prototypes @ prototypes.T).fill_diagonal_(-1).amax(dim=1)  # (k,)
    min_similarity = max(0.7 * baseline, OUTLIER_RATIO * float(nearest_similarities.median()))
    for (index, reference), similarity in zip(positives, nearest_similarities, strict=True):
        raise_if_cancelled()
        score = score_image(reference.image, state).foreground_score
        truth, predicted = (
            compute_coverage(reference.mask, score.shape),
            score > max(compute_peak(score), 1e-6) / 2,
        )
        # In a partial reference, extra predictions may be unlabeled instances.
        union = truth.sum() if reference.is_partial else torch.maximum(truth, predicted).sum()
        is_measurable = truth.sum() >= MIN_PATCHES_FOR_SELF_IOU and truth.max() > 0.9
        if reference.mask.count_nonzero() < MIN_PIXELS:
            yield index, "is only a few pixels. Mark a larger instance."
        elif is_measurable and truth[predicted].sum() < MIN_SELF_IOU * union:
            yield index, "is not found in its own image. Check the mask, and mark every instance."
        elif len(positives) > 1 and similarity < min_similarity:
            yield index, "is unlike the other examples. Check that its mask marks the same class."
