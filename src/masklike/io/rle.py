"""Encode and decode the run-length masks (RLE) of COCO, Label Studio and CVAT.

Encoders take an instance's crop and box, so their cost is proportional to the box, not the image.
Decoders raise `InputError` unless the runs fill the stated size exactly.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from masklike.core.errors import InputError

Mask = NDArray[np.bool_]
Runs = NDArray[np.int64]
Box = tuple[int, int, int, int]

MAX_PIXELS = 1_000_000_000  # A brush code counts four bytes a pixel in 32 bits, so none can be larger.
_STRIP_PIXELS = 4_000_000  # A crop that spans a large raster is never copied whole.
_BRUSH_RUN_BITS = (3, 4, 8, 16)
_BRUSH_MAX_RUN = 1 << _BRUSH_RUN_BITS[-1]


def encode_coco(crop: Mask, box: Box | None = None, size_hw: tuple[int, int] | None = None) -> dict[str, Any]:
    """Return the JSON-ready compressed COCO RLE of a full mask, or of a crop at `box` in an image."""
    left, top = box[:2] if box else (0, 0)
    height, width = size_hw or crop.shape
    runs = _compute_runs(crop.T, (left, top), (width, height))  # COCO is column-major.
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": runs.tolist()}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode("ascii")}


def decode_coco(rle: Mapping[str, Any], max_pixels: int = MAX_PIXELS) -> Mask:
    """Return the (H, W) bool mask for `size` and `counts`, which is a list or a compressed string."""
    height, width = _parse_size(rle.get("size"), max_pixels)
    counts = rle.get("counts")
    runs = _expand_coco_string(counts) if isinstance(counts, str | bytes) else _parse_integers(counts)
    return np.ascontiguousarray(_expand_runs(runs, (width, height)).T)


def encode_cvat(crop: Mask) -> list[int]:
    """Return CVAT's row-major run lengths, background first."""
    return list(_compute_runs(crop, (0, 0), crop.shape).tolist())


def decode_cvat(runs: Sequence[int], size_hw: tuple[int, int], max_pixels: int = MAX_PIXELS) -> Mask:
    return _expand_runs(_parse_integers(runs), _parse_size(size_hw, max_pixels))


def encode_brush(crop: Mask, box: Box | None = None, size_hw: tuple[int, int] | None = None) -> list[int]:
    """Return Label Studio's bit-packed RLE of a full mask, or of a crop at `box` in an image."""
    left, top = box[:2] if box else (0, 0)
    height, width = size_hw or crop.shape
    runs = 4 * _compute_runs(crop, (top, left), (height, width))  # The code describes RGBA bytes.
    chunk_counts = -(-runs // _BRUSH_MAX_RUN)
    lengths = np.full(chunk_counts.sum(), _BRUSH_MAX_RUN)
    lengths[chunk_counts.cumsum()[chunk_counts > 0] - 1] = (runs[chunk_counts > 0] - 1) % _BRUSH_MAX_RUN + 1
    values = np.repeat(np.arange(len(runs)) % 2 * 255, chunk_counts)
    # Each word: 1 for "repeat", 11 for the widest length field, the length less one, the value.
    words = 0b111 << 24 | (lengths - 1) << 8 | values
    header = [
        _to_bits([4 * height * width], 32),
        _to_bits([8 - 1], 5),
        _to_bits([bits - 1 for bits in _BRUSH_RUN_BITS], 4),
    ]
    return list(np.packbits(np.concatenate([*header, _to_bits(words, 27)])).tolist())


def decode_brush(rle: Sequence[int], size_hw: tuple[int, int], max_pixels: int = MAX_PIXELS) -> Mask:
    """Return the (H, W) bool mask for Label Studio's RLE, thresholded at half the maximum alpha."""
    height, width = _parse_size(size_hw, max_pixels)
    numbers = _parse_integers(rle)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() <= 255:
        raise _make_decode_error("holds values that are not bytes")
    bits = _BitReader(numbers.astype(np.uint8).tobytes())
    total, word_bits = bits.read_integer(32), bits.read_integer(5) + 1
    run_bits = [bits.read_integer(4) + 1 for _ in range(4)]
    if total != 4 * height * width or word_bits > 8:
        raise _make_decode_error(f"does not describe an image of {width} x {height} pixels")
    alpha = np.zeros(height * width, dtype=np.uint8)
    start = 0
    while start < total:
        repeats, field = divmod(bits.read_integer(3), 4)
        end = start + bits.read_integer(run_bits[field]) + 1
        if end > total:
            raise _make_decode_error(f"runs past the end of its {width} x {height} pixels")
        if repeats:
            alpha[start // 4 : end // 4] = bits.read_integer(word_bits)
        else:
            alpha[start // 4 : end // 4] = bits.read_integers(end - start, word_bits)[3 - start % 4 :: 4]
        start = end
    return (alpha > alpha.max() // 2).reshape(height, width)


def _compute_runs(crop: Mask, offset: tuple[int, int], shape: Sequence[int]) -> Runs:
    """Return row-major run lengths, background first, of a zero array with `crop` at `offset`."""
    strip_height, strip_edges = max(1, _STRIP_PIXELS // max(1, crop.shape[1])), []
    for top in range(0, max(1, len(crop)), strip_height):
        strip = crop[top : top + strip_height]
        padded = np.zeros((len(strip), crop.shape[1] + 2), dtype=bool)
        padded[:, 1:-1] = strip
        rows, columns = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), crop.shape[1] + 1)
        strip_edges.append((rows + top + offset[0]) * shape[1] + columns + offset[1])
    edges = np.concatenate(strip_edges)
    # A run that ends one row and starts the next is one run.
    row_joins = np.flatnonzero(edges[1:] == edges[:-1])
    if row_joins.size:
        edges = np.delete(edges, np.concatenate([row_joins, row_joins + 1]))
    runs = np.diff(np.concatenate([[0], edges, [shape[0] * shape[1]]]))
    return runs if runs[-1] else runs[:-1]


def _expand_runs(runs: Runs, shape: tuple[int, int]) -> Mask:
    pixels = shape[0] * shape[1]
    if not runs.size or runs.min() < 0 or runs.max() > pixels or runs.sum() != pixels:
        raise _make_decode_error(f"does not add up to its {pixels:,} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape)


def _expand_coco_string(text: str | bytes) -> Runs:
    """Decompress the counts. pycocotools would return uninitialized memory if they fall short."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    digits = np.frombuffer(data, np.uint8).astype(np.int64) - 48
    if not digits.size or digits.min() < 0 or digits.max() > 63 or digits[-1] & 32:
        raise _make_decode_error("is not a compressed COCO string")
    # A number is five bits a character, lowest first; 32 means "more", and 16 in the last is the sign.
    ends = np.flatnonzero(digits < 32) + 1
    lengths = np.diff(ends, prepend=0)
    if lengths.max() > 7:
        raise _make_decode_error("holds a run that is too long")
    digit_indices = np.arange(len(digits)) - np.repeat(ends - lengths, lengths)
    runs = np.add.reduceat((digits & 31) << 5 * digit_indices, ends - lengths)
    runs -= (digits[ends - 1] >> 4) << 5 * lengths
    # From the fourth on, each is stored as the change from the run before last.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _to_bits(numbers: Sequence[int] | Runs, width: int) -> NDArray[np.uint8]:
    bits = np.unpackbits(np.asarray(numbers, dtype=">u4").view(np.uint8))
    return bits.reshape(-1, 32)[:, 32 - width :].ravel()


class _BitReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def _consume_bits(self, count: int) -> tuple[bytes, int]:
        """Return the bytes that contain the next `count` bits, and the number of trailing bits."""
        start, self._position = self._position, self._position + count
        if self._position > 8 * len(self._data):
            raise _make_decode_error("is truncated")
        return self._data[start // 8 : (self._position + 7) // 8], -self._position % 8

    def read_integer(self, width: int) -> int:
        data, trailing_bits = self._consume_bits(width)
        return int.from_bytes(data) >> trailing_bits & (1 << width) - 1

    def read_integers(self, count: int, width: int) -> NDArray[np.integer]:
        data, trailing_bits = self._consume_bits(count * width)
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=8 * len(data) - trailing_bits)[
            -count * width :
        ]
        return np.packbits(bits.reshape(count, width), axis=1)[:, 0] >> 8 - width


def _parse_integers(values: Any) -> Runs:
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError, OverflowError:
        numbers = None
    if numbers is None or numbers.ndim != 1 or not np.all(np.abs(numbers) < 2**53) or np.any(numbers % 1):
        raise _make_decode_error("is not a list of integers")
    return numbers.astype(np.int64)


def _parse_size(size_hw: Any, max_pixels: int) -> tuple[int, int]:
    size = _parse_integers(size_hw).tolist()
    if len(size) != 2 or min(size) < 1:
        raise _make_decode_error("has no usable height and width")
    if size[0] * size[1] > max_pixels:
        raise InputError(
            f"A run-length mask claims {size[1]:,} x {size[0]:,} pixels, over the limit of {max_pixels:,}. "
            "Check that the annotations belong to these images."
        )
    return size[0], size[1]


def _make_decode_error(reason: str) -> InputError:
    return InputError(f"A run-length mask {reason}. Export the annotations again.")
