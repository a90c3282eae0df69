"""Decide who keeps the pixels that an edited instance shares with existing instances of its class."""

from collections.abc import Sequence
from typing import Literal

from masklike.annotation import geometry
from masklike.core.result import Instance

OverlapWinner = Literal["edited", "existing", "smaller"]

_MIN_DUPLICATE_IOU = 0.5


def assign_shared_pixels(
    edited: Sequence[Instance], existing: Sequence[Instance], winner: OverlapWinner
) -> list[Instance | None]:
    """Return what remains of each of `edited` and then of `existing`, or None if nothing does.

    With "smaller", an edited instance also replaces an existing one that it duplicates.
    """
    instances, edited_count = [*edited, *existing], len(edited)
    order = list(range(len(instances)))
    if winner == "existing":
        order = order[edited_count:] + order[:edited_count]
    elif winner == "smaller":
        order = [i for i in order if i < edited_count or not _is_duplicate(instances[i], edited)]
        order.sort(key=lambda index: instances[index].area)
    remainders: list[Instance | None] = [None] * len(instances)
    for index, remainder in zip(order, geometry.resolve_overlaps([instances[i] for i in order]), strict=True):
        if remainder and remainder is not instances[index] and index < edited_count:
            remainder = geometry.remove_slivers(remainder)
        remainders[index] = remainder
    return remainders


def _is_duplicate(instance: Instance, others: Sequence[Instance]) -> bool:
    return any(
        other.class_name == instance.class_name and geometry.compute_iou(instance, other) > _MIN_DUPLICATE_IOU
        for other in others
    )
