"""Measure the size, shape and original intensity of objects. Rows are dictionaries keyed by CSV column."""

from masklike.io.images import read_channel_values
from masklike.io.measurements.objects import measure_objects, summarize_objects

__all__ = ["measure_objects", "read_channel_values", "summarize_objects"]
