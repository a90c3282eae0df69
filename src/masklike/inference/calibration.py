"""Choose the presence threshold for a false-alarm rate, from the scores of negative images."""

import math
from collections.abc import Mapping, Sequence

from masklike.core.errors import InputError
from masklike.core.example import Example, is_negative_for_class
from masklike.core.sampling import sample_evenly

# Negative images per class that a concept is fitted on, without and with a false-alarm rate.
MAX_FITTED_NEGATIVES, MAX_FITTED_NEGATIVES_WITH_RATE = 64, 8


def get_min_negative_count(rate: float) -> int:
    """Return how many negative images are needed to calibrate this false-alarm rate."""
    if not 0 < rate < 1:
        raise InputError(f"The false-alarm rate is {rate}. Choose a value between 0 and 1, such as 0.05.")
    return max(1, math.ceil(1 / rate - 1 - 1e-9))


def check_negative_count(negative_names: Sequence[str], classes: Sequence[str], rate: float) -> None:
    """Raise `InputError` if any class has too few negative images, given each negative's class name."""
    for class_name in classes:
        count = sum(is_negative_for_class(name, class_name, classes) for name in negative_names)
        if count < (required := get_min_negative_count(rate)):
            remedy = " To count for every class, they come before any --class." * (len(classes) > 1)
            raise InputError(
                f"A false-alarm rate of {rate} needs {required} images without {class_name!r}, and there "
                f"are {count} to score. Give more, or accept a higher rate.{remedy}"
            )


def compute_shared_threshold(
    negatives: Sequence[tuple[str, Mapping[str, float]]], classes: Sequence[str], rate: float
) -> float:
    """Return a threshold that meets the rate for every class, from each negative's class name and scores."""
    check_negative_count([name for name, _ in negatives], classes, rate)
    scores_by_class = (
        [
            scores.get(name, max(scores.values()))
            for name, scores in negatives
            if is_negative_for_class(name, class_name, classes)
        ]
        for class_name in classes
    )
    return max(compute_threshold(scores, rate) for scores in scores_by_class)


def compute_threshold(scores: Sequence[float], rate: float) -> float:
    """Return the conformal threshold that a further negative reaches with a probability of at most `rate`.

    Its rank among n scores is uniform, so at most floor(rate * (n + 1)) - 1 of them may pass. The threshold
    is rounded up to three decimals, so that it can be typed and holds on other hardware.
    """
    passing_count = math.floor(rate * (len(scores) + 1) + 1e-9) - 1
    return min(1.0, math.floor(1000 * sorted(scores, reverse=True)[passing_count] + 1) / 1000)


def split_negatives(examples: Sequence[Example], rate: float | None) -> tuple[list[Example], list[Example]]:
    """Return the examples to fit on, and negative images held out because fitted ones would score too low."""
    held_out: dict[Example, None] = {}
    for name in dict.fromkeys(example.class_name for example in examples):
        negatives = [
            example for example in examples if example.is_negative_image and example.class_name == name
        ]
        fitted_count = MAX_FITTED_NEGATIVES
        if rate is not None:  # Half of the surplus is held out too, in case some images are unreadable.
            fitted_count = min(
                MAX_FITTED_NEGATIVES_WITH_RATE, (len(negatives) - get_min_negative_count(rate)) // 2
            )
            fitted_count = max(
                fitted_count, all(example.negative for example in examples)
            )  # Fit on something.
        fitted = set(sample_evenly(negatives, fitted_count))
        held_out |= dict.fromkeys(example for example in negatives if example not in fitted)
    return [example for example in examples if example not in held_out], list(held_out)
