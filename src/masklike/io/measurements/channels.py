"""Accumulate the mean, minimum and maximum of each channel over an object's pixels."""

import numpy as np

from masklike.io.measurements.units import Row, round_significant

_STATISTICS = ("mean", "min", "max")


def get_channel_columns(channel_count: int) -> list[str]:
    """Return mean_c0, min_c0, max_c0, mean_c1 and so on."""
    return [f"{name}_c{channel}" for channel in range(channel_count) for name in _STATISTICS]


class ChannelStatistics:
    """Statistics of the finite samples that `add_samples` has received."""

    def __init__(self) -> None:
        self._channels: dict[int, tuple[int, float, float, float]] = {}  # Count, sum, minimum and maximum.

    def add_samples(self, samples: np.ndarray) -> None:
        """Add (N, C) samples."""
        for channel, column in enumerate(samples.T):
            count, total, minimum, maximum = self._channels.setdefault(channel, (0, 0.0, np.inf, -np.inf))
            finite = column[np.isfinite(column)] if column.dtype.kind == "f" else column
            if len(finite):
                self._channels[channel] = (
                    count + len(finite),
                    total + float(finite.sum(dtype=np.float64)),
                    min(minimum, finite.min().item()),
                    max(maximum, finite.max().item()),
                )

    def to_row(self) -> Row:
        """Return the cells of `get_channel_columns`. Those of a channel without finite samples are None."""
        cells = [
            _round_sample(value) if count else None
            for count, total, minimum, maximum in self._channels.values()
            for value in (total / max(1, count), minimum, maximum)
        ]
        return dict(zip(get_channel_columns(len(self._channels)), cells, strict=True))


def _round_sample(value: float) -> float:
    return int(value) if isinstance(value, int) else round_significant(value, 8)
