"""Decode JPEG data strictly. Pillow discards libjpeg's warnings, which are the only sign of corrupt data."""

import re
import warnings

import numpy as np
import simplejpeg

from masklike.core.errors import InputError, MasklikeWarning

_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}
_DATA_LOSS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
_START_OF_SCAN, _HUFFMAN_TABLES, _SEQUENTIAL_FRAMES = 0xDA, 0xC4, (0xC0, 0xC1)
_LUMA_AC_TABLE = 0x10
_END_OF_IMAGE = b"\xff\xd9"
_ZERO_RUN = bytes(64)
_UNUSED_SCAN_DATA = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")


def decode_jpeg(data: bytes, mode: str, size_wh: tuple[int, int], name: str) -> np.ndarray | None:
    """Return (H, W, C) uint8 samples of about `size_wh`, or None if only a lenient decoder accepts `data`.

    Raises:
        InputError: Part of the compressed data is missing or invalid.
    """
    if _has_zeroed_scan_data(data):
        raise InputError("its data is damaged (overwritten with zeros). Copy it again from its source.")
    width, height = size_wh
    try:
        return simplejpeg.decode_jpeg(data, _COLOR_SPACES[mode], min_height=height, min_width=width)
    except ValueError as error:
        if _DATA_LOSS.search(str(error)):
            raise InputError(f"its data is damaged ({error}). Copy it again from its source.") from error
        # A desynchronized decoder can finish early, but some cameras also pad intact scans.
        if (match := _UNUSED_SCAN_DATA.search(str(error))) and not _is_zero_padded(data, int(match[1])):
            message = f"{name} may be damaged ({error}). Inspect it, or copy it again from its source."
            warnings.warn(message, MasklikeWarning, stacklevel=1)
        return None


def _is_zero_padded(data: bytes, byte_count: int) -> bool:
    """Return whether the `byte_count` unused bytes before the end marker are zeros that follow real data."""
    padding = bytes(byte_count) + _END_OF_IMAGE
    return padding in data and _ZERO_RUN + padding not in data


def _has_zeroed_scan_data(data: bytes) -> bool:
    """Detect zero-filled sectors, which often decode without any warning.

    A long run of zero bits is legitimate only if the all-zero Huffman code means "end of block".
    """
    position, is_sequential, zero_code_symbol = 2, False, 0
    while (marker := data[position : position + 2]).startswith(b"\xff") and len(marker) == 2:
        start, position = position + 4, position + 2 + int.from_bytes(data[position + 2 : position + 4])
        if marker[1] == _START_OF_SCAN:
            if not (is_sequential and zero_code_symbol) or (run := data.find(_ZERO_RUN, position)) < 0:
                return False
            end = data.find(_END_OF_IMAGE, position)
            return run < end and bool(data[run:end].strip(b"\0"))
        is_sequential |= marker[1] in _SEQUENTIAL_FRAMES
        # Each table is its id, 16 code counts and its symbols, starting with that of the all-zero code.
        while marker[1] == _HUFFMAN_TABLES and start + 17 < min(position, len(data)):
            if data[start] == _LUMA_AC_TABLE:
                zero_code_symbol = data[start + 17]
            start += 17 + sum(data[start + 1 : start + 17])
    return False
