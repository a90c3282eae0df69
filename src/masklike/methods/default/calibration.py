"""Cross-validation folds, and the scores of held-out negative images."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

MAX_NEGATIVE_FOLDS = 4


def split_folds(count: int, max_fold_count: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the training and the held-out indices of each fold. One item gives no fold."""
    fold_count = min(count, max_fold_count) if count > 1 else 0
    for fold in range(fold_count):
        yield [i for i in range(count) if i % fold_count != fold], list(range(fold, count, fold_count))


def estimate_unseen_scores[Model](
    count: int, model: Model, fit: Callable[[list[int]], Model], score: Callable[[Model, int], float]
) -> Tensor:
    """Return the (count,) scores that `model` would give its negatives if it had not been fitted on them.

    A single negative cannot be held out, and gets its score under `model`.
    """
    fitted = torch.tensor([score(model, index) for index in range(count)])
    scores = fitted.clone()
    for training, held_out in split_folds(count, MAX_NEGATIVE_FOLDS):
        fold_model = fit(training)
        scores[held_out] = torch.tensor([score(fold_model, index) for index in held_out])
    return scores - (scores - fitted).mean() / count  # A fold has fewer negatives, so it scores higher.
