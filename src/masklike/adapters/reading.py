"""Read images for an adapter as the concept's examples were read."""

from copy import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from masklike.core.concept import Concept
    from masklike.inference.segmenter import Segmenter


def apply_concept_reading(segmenter: Segmenter, concept: Concept) -> Segmenter:
    """Return a shallow copy of `segmenter` with the concept's channel and intensity range as defaults."""
    adapted = copy(segmenter)
    adapted.reading = segmenter.reading.with_defaults(concept.read_with)
    return adapted
