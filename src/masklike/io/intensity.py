"""Scale samples of any bit depth to uint8, so that the result does not depend on the storage type."""

from collections.abc import Iterator

import numpy as np

from masklike.core.errors import InputError

CT_WINDOW = (-1000.0, 1000.0)  # Air to bone, so that slices without a window are scaled consistently.
# Conversions of 8-bit data: to [0, 1], unchanged, and to 12, 16 or 32 bits by shifting or rescaling.
_8BIT_SCALES = (1 / 255, 1, *(s for bits in (12, 16, 32) for s in (2 ** (bits - 8), (2**bits - 1) / 255)))
_SCALE_TOLERANCE = 0.07  # In 8-bit levels: enough for 12-bit rounding and for float16.
_FULL_SCALES = (1, 255, 4095, 65535)
_TAIL_PERCENT, _SCAN_TAIL_PERCENT = 0.1, 0.5
_MAX_TAIL_FRACTION = 0.25  # Outliers, such as hot pixels, widen the window by at most this fraction.
_MIN_SIGNAL_SIGMAS = 16  # A range of fewer noise deviations than this is mostly noise.
_BLOCK_SIZE = 1 << 18  # Values per block, so that a large image is never copied as floats.


def scale_to_uint8(
    values: np.ndarray, window: tuple[float, float] | None = None, nodata: np.ndarray | None = None
) -> np.ndarray:
    """Map (H, W, C) values in `window` to uint8. The default window covers all channels, except `nodata`."""
    if window is None:
        if values.dtype == np.uint8:
            return values
        window = compute_window(select_valid_pixels(values, nodata))
    low, high = window
    scaled = np.empty(values.shape, np.uint8)
    for rows in iter_row_blocks(values):
        with np.errstate(over="ignore", invalid="ignore"):
            levels = np.subtract(values[rows], low, dtype=np.float64)
            levels *= 255 / (high - low)
        scaled[rows] = np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels).round()  # NaN becomes 0.
    return scaled


def compute_window(values: np.ndarray) -> tuple[float, float]:
    """Return the default (low, high) window of (H, W, C) values without `nodata` samples."""
    scale = find_8bit_scale(values)
    return (0, 255 * scale) if scale else compute_auto_window(values)


def select_valid_pixels(values: np.ndarray, nodata: np.ndarray | None) -> np.ndarray:
    """Return the pixels without `nodata` samples in rows of the same width, or `values` if there are none."""
    if nodata is None or not nodata.any() or not len(valid := values[~nodata.any(axis=2)]):
        return values
    width = min(len(valid), values.shape[1])
    return np.resize(valid, (-(-len(valid) // width), width, values.shape[2]))


def get_full_scale(magnitude: float) -> float:
    """Return the maximum of the smallest usual value range that contains `magnitude`."""
    return next((scale for scale in _FULL_SCALES if magnitude <= scale), magnitude)


def find_8bit_scale(values: np.ndarray) -> float | None:
    """Return the scale factor if `values` are an 8-bit image times one of `_8BIT_SCALES`, else None."""
    levels = np.empty(0)
    for rows in iter_row_blocks(values):
        ordered = np.sort(values[rows], axis=None)
        distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        levels = np.union1d(levels, distinct[np.isfinite(distinct)])
        if len(levels) > 256:
            return None
    if not len(levels):
        raise InputError("it holds no finite value. Check how it was computed.")
    # Small 16-bit counts are an underexposure far more often than an unscaled copy.
    is_underexposed = values.dtype.kind in "iu" and values.itemsize == 2 and 1 < levels[-1] <= 255
    for scale in () if is_underexposed else _8BIT_SCALES:
        unscaled = levels / scale
        rounded = unscaled.round()
        in_range = rounded[0] >= 0 and rounded[-1] <= 255
        if in_range and np.abs(unscaled - rounded).max() < _SCALE_TOLERANCE and np.diff(rounded).all():
            return scale
    return None


def compute_auto_window(values: np.ndarray, *, is_scan: bool = False) -> tuple[float, float]:
    """Return the (low, high) window that stretches contrast without amplifying noise.

    A scan has arbitrary units, so it is always stretched, and its brightest tissue (fat, vessels) is clipped.
    """
    stride = max(1, round((values.size / _BLOCK_SIZE) ** 0.5))
    sample = values[::stride, ::stride].astype(np.float64)
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    minimum, maximum = float(finite.min()), float(finite.max())
    full_scale = get_full_scale(max(maximum, -minimum))
    spans_scale = full_scale <= 255 and minimum >= 0 and maximum - minimum >= full_scale / 2
    if minimum == maximum or (spans_scale and not is_scan):
        return 0, full_scale

    sample = sample[np.isfinite(sample)]
    tail_percent, tail_fraction = (_SCAN_TAIL_PERCENT, 0) if is_scan else (_TAIL_PERCENT, _MAX_TAIL_FRACTION)
    low, high = np.percentile(sample, (tail_percent, 100 - tail_percent)) if sample.size else (0, 0)
    if low == high:
        return minimum, maximum
    span = high - low
    low, high = max(minimum, low - tail_fraction * span), min(maximum, high + tail_fraction * span)
    # A lower signal-to-noise ratio gives a wider window, so pure noise stays dark gray.
    min_span = min(full_scale, (_MIN_SIGNAL_SIGMAS * _estimate_noise(values, stride)) ** 2 / span)
    if min_span > high - low:
        low = max(minimum, high - min_span)  # Extend downward first, to preserve small dark objects.
        high = low + min_span
    return float(low), float(high)


def _estimate_noise(values: np.ndarray, stride: int) -> float:
    """Estimate the noise standard deviation from clipped differences between adjacent pixels."""
    with np.errstate(invalid="ignore"):
        differences = np.subtract(values[::stride, 1::stride], values[::stride, :-1:stride], dtype=np.float64)
    differences = np.abs(differences[np.isfinite(differences)])
    return (
        float(0.92 * differences.clip(max=np.percentile(differences, 90)).mean()) if differences.size else 0
    )


def iter_row_blocks(values: np.ndarray) -> Iterator[slice]:
    """Yield slices of rows that are small enough to convert to a wider type."""
    rows = max(1, _BLOCK_SIZE // values[0].size)
    return (slice(top, top + rows) for top in range(0, len(values), rows))
