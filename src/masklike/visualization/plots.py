"""Plot values with confidence intervals as PNG data. Requires matplotlib, from the `plots` extra."""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from masklike.core.errors import import_extra

_MARKERS = "osD^vP*X"
_MIN_LOG_RATIO = 30  # Positions that differ by this factor get a logarithmic axis.


class Point(NamedTuple):
    position: float
    value: float
    low: float
    high: float


def plot_intervals(points: Mapping[str, Point], title: str, value_label: str) -> bytes:
    """Plot one labeled horizontal error bar for each point, at positions 0, 1, ... from the top."""
    axes = _create_axes(title, height=1.6 + 0.3 * len(points))
    positions, values, errors = _to_error_bars(points.values())
    axes.errorbar(values, positions, xerr=errors, fmt="o", capsize=3)
    axes.set_yticks(positions, list(map(_escape_math, points)))
    axes.set(xlabel=value_label, ylim=(len(points) - 0.5, -0.5))
    return _encode_png(axes)


def plot_series(
    series: Mapping[str, Sequence[Point]], title: str, x_label: str, y_label: str, *, lines: bool = True
) -> bytes:
    """Plot values against positions, with one legend entry for each series."""
    axes = _create_axes(title, height=4.2)
    for (label, points), marker in zip(series.items(), cycle(_MARKERS)):
        style = "o-" if lines else marker
        axes.errorbar(*_to_error_bars(points), fmt=style, capsize=3, label=_escape_math(label))
    positions = [point.position for points in series.values() for point in points]
    scale = "log" if 0 < _MIN_LOG_RATIO * min(positions) <= max(positions) else "linear"
    axes.set(xlabel=_escape_math(x_label), ylabel=y_label, xscale=scale)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return _encode_png(axes)


def _to_error_bars(points: Iterable[Point]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    positions, values, lows, highs = np.array(list(points)).T
    return positions, values, np.maximum([values - lows, highs - values], 0)


def _create_axes(title: str, height: float) -> Any:
    figure = import_extra("matplotlib.figure", "plots", "Plotting").Figure((6.4, height))
    axes = figure.add_subplot(title=_escape_math(title))
    axes.grid(alpha=0.3)
    return axes


def _encode_png(axes: Any) -> bytes:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=120, bbox_inches="tight")
    return buffer.getvalue()


def _escape_math(text: str) -> str:
    return text.replace("$", r"\$")
