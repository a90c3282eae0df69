"""Compute the intensity windows that all slices of a volume share."""

import math

import numpy as np

from masklike.io.intensity import CT_WINDOW, compute_auto_window, compute_window

_MAX_SAMPLE_COUNT = 1 << 23
_MIN_AIR_FRACTION = 0.02


def compute_volume_window(values: np.ndarray, *, is_scan: bool) -> tuple[float, float]:
    """Return the (low, high) window of (T, Z, Y, X, C) `values`."""
    sample = _sample_rows(values)
    if values.dtype.kind == "f" and not np.isfinite(sample).any():
        return 0, 1
    if not is_scan:
        return compute_window(sample)
    return CT_WINDOW if _has_hounsfield_units(sample) else compute_auto_window(sample, is_scan=True)


def _sample_rows(values: np.ndarray) -> np.ndarray:
    """Return (N, X, C) whole rows from all parts of the volume. Noise is estimated along rows."""
    row_count = math.prod(values.shape[:3])
    sample_count = max(1, _MAX_SAMPLE_COUNT // math.prod(values.shape[3:]))
    if sample_count >= row_count:
        return values.reshape(row_count, *values.shape[3:])
    rows = np.sort(np.random.default_rng(0).choice(row_count, sample_count, replace=False))
    return np.asarray(values[np.unravel_index(rows, values.shape[:3])])


def _has_hounsfield_units(sample: np.ndarray) -> bool:
    """Return whether the histogram has CT's peak of air at -1000, and tissue near 0."""
    air, between, tissue = (
        np.count_nonzero((sample >= center - 100) & (sample < center + 100)) for center in (-1000, -400, 0)
    )
    return bool(min(air, tissue) >= _MIN_AIR_FRACTION * sample.size and air > 2 * between)
