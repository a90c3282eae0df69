"""Encode a large image from strips of rows, without holding all of its pixels."""

import io
import struct
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

STREAMED_PIXELS = 32_000_000  # Up to this size, encoding the whole image is faster.
STRIP_HEIGHT = 256
_GRAY, _RGB, _PALETTE = 0, 2, 3
_SUB_FILTER = 1


def encode_png_strips(
    strips: Iterable[np.ndarray], size_hw: tuple[int, int], palette_rgb: bytes = b""
) -> bytes:
    """Encode (h, W) uint8 or uint16 strips, or (h, W, 3) uint8 strips, as one PNG."""
    buffer, compressor = io.BytesIO(), zlib.compressobj(1, strategy=zlib.Z_RLE)

    def write_chunk(kind: bytes, data: bytes) -> None:
        buffer.writelines([len(data).to_bytes(4), kind, data, zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)])

    buffer.write(b"\x89PNG\r\n\x1a\n")
    for index, strip in enumerate(strips):
        if index == 0:
            color_type = _RGB if strip.ndim == 3 else _PALETTE if palette_rgb else _GRAY
            write_chunk(b"IHDR", struct.pack(">IIBB3x", *size_hw[::-1], 8 * strip.itemsize, color_type))
            if palette_rgb:
                write_chunk(b"PLTE", palette_rgb)
        data = (
            np.ascontiguousarray(strip, strip.dtype.newbyteorder(">")).view(np.uint8).reshape(len(strip), -1)
        )
        step = data.shape[1] // size_hw[1]  # Each byte is stored as its difference from the previous pixel's.
        rows = np.concatenate([np.full((len(data), 1), _SUB_FILTER, np.uint8), data], axis=1)
        rows[:, 1 + step :] -= data[:, :-step]
        write_chunk(b"IDAT", compressor.compress(rows.data))
    write_chunk(b"IDAT", compressor.flush())
    write_chunk(b"IEND", b"")
    return buffer.getvalue()


def encode_tiff_strips(strips: Iterable[np.ndarray], size_hw: tuple[int, int]) -> bytes:
    """Encode uint32 strips of `STRIP_HEIGHT` rows as one TIFF."""
    import tifffile

    buffer, segments = io.BytesIO(), (zlib.compress(strip.data, 1) for strip in strips)
    layout: dict[str, Any] = {"shape": size_hw, "dtype": np.uint32, "rowsperstrip": STRIP_HEIGHT}
    tifffile.imwrite(buffer, segments, compression="zlib", metadata=None, **layout)
    return buffer.getvalue()
