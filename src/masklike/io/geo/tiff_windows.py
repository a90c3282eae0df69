"""Read windows of one TIFF image by decoding only the tiles or strips that they intersect."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE

type Box = tuple[int, int, int, int]  # Left, top, right, bottom; the last two are exclusive.


class WindowReader(Protocol):
    """An image in a file. Thread-safe, and holds no file handle."""

    def read_samples(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        """Return the (h, w, len(bands)) samples of zero-based `bands`."""


class TiffWindowReader:
    """A `WindowReader` for tifffile pages of one shape: a single page, or one page per channel."""

    def __init__(self, path: Path, pages: Sequence[Any], fill_value: float = 0) -> None:
        self._path, self._keyframe, self._fill_value = path, pages[0].keyframe, fill_value
        self._decode = self._keyframe.decode  # Creating it needs the open file.
        self._segments = [(page.dataoffsets, page.databytecounts, page.jpegtables) for page in pages]
        self._is_raw = all(page.is_contiguous for page in pages) and self._keyframe.is_final
        file_size = self._keyframe.parent.filehandle.size
        if any(max(map(sum, zip(*segments[:2], strict=True))) > file_size for segments in self._segments):
            raise InputError(TRUNCATED_MESSAGE)

    @property
    def segment_hw(self) -> tuple[int, int]:
        """The size of the smallest part that can be decoded."""
        page = self._keyframe
        if page.is_tiled:
            return page.tilelength, page.tilewidth
        return 1 if self._is_raw else page.rowsperstrip, page.imagewidth

    def read_samples(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        left, top, right, bottom = box
        plane_count, *_, sample_count = self._keyframe.shaped
        # The fill value remains where a sparse file omits a tile.
        output = np.full((bottom - top, right - left, len(bands)), self._fill_value, self._keyframe.dtype)
        planes, samples = np.divmod(bands, sample_count)
        with self._path.open("rb") as file:
            for plane in set(planes.tolist()):
                (indices,) = np.nonzero(planes == plane)
                for x, y, values in self._iterate_segments(file, box, *divmod(plane, plane_count)):
                    values = values[max(0, top - y) : bottom - y, max(0, left - x) : right - x]
                    target = output[max(0, y - top) :, max(0, x - left) :][: len(values), : values.shape[1]]
                    for index in indices:
                        target[..., index] = values[..., samples[index]]
        return output

    def _iterate_segments(
        self, file: BinaryIO, box: Box, page_index: int, plane: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield the left, top and (h, w, samples) values of each segment that intersects `box`."""
        (left, top, right, bottom), page = box, self._keyframe
        offsets, byte_counts, jpeg_tables = self._segments[page_index]
        if self._is_raw and not page.is_tiled:
            dtype = page.dtype.newbyteorder(page.parent.byteorder)
            yield 0, 0, np.memmap(file, dtype, "r", offsets[0], page.shaped)[plane, 0]
            return
        height, width = self.segment_hw
        row_count, column_count = -(-page.imagelength // height), -(-page.imagewidth // width)
        rows, columns = range(top // height, -(-bottom // height)), range(left // width, -(-right // width))
        for row, column in product(rows, columns):
            index = (plane * row_count + row) * column_count + column
            if offsets[index] and byte_counts[index]:
                file.seek(offsets[index])
                data = file.read(byte_counts[index])
                values = self._decode(data, index, jpegtables=jpeg_tables, jpegheader=page.jpegheader)[0]
                yield column * width, row * height, values[0]
