"""Index a raster like an array, for code that visits its objects one by one."""

from collections.abc import Callable

import numpy as np

from masklike.io.decoders import translate_read_errors
from masklike.io.geo.tiff_windows import Box

_CACHED_SAMPLES = 32_000_000


class LazyArray:
    """An (H, W, C) array that keeps one strip of rows in memory. Index it from top to bottom."""

    def __init__(self, read_window: Callable[[Box], np.ndarray], size_hw: tuple[int, int], name: str) -> None:
        self._read_window, self._name = read_window, name
        self.shape = (*size_hw, self._read_box((0, 0, 1, 1)).shape[2])
        self._top, self._strip = 0, np.empty(0)

    def __getitem__(self, window: tuple[slice, slice], /) -> np.ndarray:
        (rows, columns), (height, width, channel_count) = window, self.shape
        row_count = _CACHED_SAMPLES // (width * channel_count)
        if not self._top <= rows.start < rows.stop <= self._top + len(self._strip):
            if 2 * (rows.stop - rows.start) > row_count:
                return self._read_box((columns.start, rows.start, columns.stop, rows.stop))
            self._top = rows.start
            self._strip = self._read_box((0, rows.start, width, min(height, rows.start + row_count)))
        return self._strip[rows.start - self._top : rows.stop - self._top, columns]

    def _read_box(self, box: Box) -> np.ndarray:
        with translate_read_errors(self._name):
            return self._read_window(box)
