"""Deterministic subsampling."""

from collections.abc import Sequence


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` items, at even steps from the first."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
