"""Allocate and fill voxel arrays. A large one is a memory map of a temporary file."""

import math
import shutil
import tempfile
from io import BufferedIOBase

import numpy as np
from numpy.typing import DTypeLike

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE

MAX_RESIDENT_BYTES = 512 << 20
_CHUNK_BYTES = 16 << 20


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a writable array of zeros, backed by a temporary file if it exceeds `MAX_RESIDENT_BYTES`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MAX_RESIDENT_BYTES:
        return np.zeros(shape, dtype)
    directory = tempfile.gettempdir()
    if shutil.disk_usage(directory).free < byte_count:  # A write to a map of a full disk kills the process.
        raise InputError(
            f"the volume needs {byte_count / 1e9:.1f} GB of free space in {directory}. "
            "Set TMPDIR to a directory on a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def read_array(file: BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read a C-ordered array from the current position of `file`, and return it in native byte order."""
    values = allocate_zeros(shape, dtype)
    buffer = values.reshape(-1).view(np.uint8)
    try:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk = buffer[start : start + _CHUNK_BYTES]
            if file.readinto(chunk.data) < len(chunk):
                raise InputError(TRUNCATED_MESSAGE)
        file.read(1)  # A decompressor verifies its checksum when it reaches the end.
    except EOFError:
        raise InputError(TRUNCATED_MESSAGE) from None
    return values if dtype.isnative else values.byteswap(inplace=True).view(dtype.newbyteorder())
