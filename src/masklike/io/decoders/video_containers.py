"""Detect a truncated video from the sizes that its container declares. FFmpeg stops silently at the cut."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

_MP4_MEDIA_BOXES = (b"mdat", b"moov", b"moof")
_MATROSKA_SEGMENT_ID = 0x18538067
_RIFF_UNKNOWN_SIZE = 0xFFFFFFFF
_TS_SYNC_BYTE = 0x47


def is_truncated(path: Path, format_name: str) -> bool:
    """Return whether a file ends inside an element of its container. `format_name` is FFmpeg's."""
    check = {
        "mov": _is_mp4_truncated,
        "matroska": _is_matroska_truncated,
        "avi": _is_avi_truncated,
        "asf": _is_asf_truncated,
        "mpegts": _is_transport_stream_truncated,
    }.get(format_name.partition(",")[0])
    with path.open("rb") as file:
        return check is not None and check(file, os.fstat(file.fileno()).st_size)


def _is_mp4_truncated(file: BinaryIO, file_size: int) -> bool:
    while len(header := file.read(16)) == 16:
        size, box_type, large_size = struct.unpack(">I4sQ", header)
        size = large_size if size == 1 else size
        if size < 8:  # 0 means that the box extends to the end of the file.
            return False
        if file.seek(min(size, file_size + 1) - 16, os.SEEK_CUR) > file_size:
            return box_type in _MP4_MEDIA_BOXES  # Anything else may be a vendor's trailer.
    return False


def _is_avi_truncated(file: BinaryIO, file_size: int) -> bool:
    while len(header := file.read(8)) == 8:  # A file over 1 GB has several RIFF chunks.
        tag, size = struct.unpack("<4sI", header)
        if tag != b"RIFF" or size == _RIFF_UNKNOWN_SIZE:
            return False
        if file.seek(size, os.SEEK_CUR) > file_size:
            return True
    return False


def _is_asf_truncated(file: BinaryIO, file_size: int) -> bool:
    """Compare the file's size with those of its header object and its data object."""
    (header_size,) = struct.unpack("<16xQ", file.read(24))
    file.seek(header_size + 16)
    return header_size + int.from_bytes(file.read(8), "little") > file_size


def _is_matroska_truncated(file: BinaryIO, file_size: int) -> bool:
    while file.tell() < file_size:
        element_id, id_length = _read_ebml_integer(file)
        size, size_length = _read_ebml_integer(file)
        if not id_length or not size_length:
            return False
        marker = 1 << 7 * size_length
        if size == 2 * marker - 1:  # Live recordings have elements of unknown size: check their children.
            continue
        end = file.tell() + size - marker
        if end > file_size or element_id == _MATROSKA_SEGMENT_ID:
            return end > file_size
        file.seek(end)
    return False


def _read_ebml_integer(file: BinaryIO) -> tuple[int, int]:
    """Return a variable-length integer, with its length marker, and its byte count (0 if invalid)."""
    first = file.read(1)
    length = 9 - first[0].bit_length() if first.strip(b"\0") else 0
    return int.from_bytes(first + file.read(max(0, length - 1))), length


def _is_transport_stream_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the last packet is partial. M2TS prefixes each 188-byte packet with 4 bytes."""
    data = file.read(1024)
    for packet_size, offset in ((188, 0), (192, 4), (204, 0)):
        if set(data[offset::packet_size]) == {_TS_SYNC_BYTE}:
            return file_size % packet_size != 0
    return False
