"""Fit and validate one class on the labeled images that concern it."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from masklike.core.errors import MasklikeWarning
from masklike.core.validation import ClassValidation
from masklike.inference.references import LabeledImage
from masklike.io.images import describe_source
from masklike.methods.base import Method, Reference, State

logger = logging.getLogger(__name__)


class ClassReport(NamedTuple):
    """A class's leave-one-out result, and the image and description of each suspect example."""

    validation: ClassValidation | None
    problems: list[tuple[str, str]]


def fit_class(
    method: Method[Any], images: Sequence[LabeledImage], name: str, class_names: Sequence[str], validate: bool
) -> tuple[dict[str, np.ndarray], ClassValidation | None]:
    """Return the class's state. With `validate`, also cross-validate it and warn about suspect examples."""
    used = select_references(images, name, class_names)
    logger.info("Fitting %r on %d image(s)", name, len(used))
    state = method.fit([reference for _, reference in used])
    validation, problems = validate_class(method, used, state) if validate else (None, [])
    for source, problem in problems:
        warnings.warn(f"The example of {name!r} in {source} {problem}", MasklikeWarning, stacklevel=4)
    return {key: value.numpy() for key, value in state.items()}, validation


def select_references(
    images: Sequence[LabeledImage], name: str, class_names: Sequence[str]
) -> list[tuple[LabeledImage, Reference]]:
    """Return the images that concern class `name`, each with its reference."""
    return [(image, reference) for image in images if (reference := image.to_reference(name, class_names))]


def validate_class(
    method: Method[Any], used: Sequence[tuple[LabeledImage, Reference]], state: State
) -> ClassReport:
    """Cross-validate the `state` that was fitted on `used`, and find the suspect examples."""
    references = [reference for _, reference in used]
    validation = method.cross_validate(references, state)
    problems = list(method.validate_references(references, state))
    if validation and validation.outlier_index is not None:
        index = [i for i, reference in enumerate(references) if reference.box][validation.outlier_index]
        iou = validation.example_ious[validation.outlier_index]
        if index not in dict(problems):
            problem = f"disagrees with the other examples, which predict it with an IoU of {iou:.2f}."
            problems.append((index, f"{problem} Check that its mask marks the same class."))
    return ClassReport(validation, [(describe_source(used[i][0].source), problem) for i, problem in problems])
