"""Least-recently-used caches of network outputs, in memory and on disk."""

import contextlib
import os
import threading
from pathlib import Path

import safetensors.torch
from cachetools import LRUCache
from safetensors import SafetensorError
from torch import Tensor

from masklike.core.atomic import write_atomic
from masklike.core.errors import OutputError

MAX_MEMORY_BYTES = 96 * 2**20
MAX_DISK_BYTES = 20 * 2**30
Tensors = tuple[Tensor, ...]


def create_memory_cache(max_bytes: int = MAX_MEMORY_BYTES) -> LRUCache[str, Tensors]:
    """Create an in-memory cache. A fixed overhead per tensor bounds the number of tiny entries."""
    return LRUCache(max_bytes, getsizeof=lambda outputs: sum(tensor.nbytes + 2**16 for tensor in outputs))


class DiskCache:
    """A size-limited directory of safetensors files. An I/O error counts as a cache miss."""

    def __init__(self, directory: Path, max_bytes: int = MAX_DISK_BYTES) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._total_bytes: int | None = None
        self._lock = threading.Lock()

    def get(self, key: str) -> Tensors | None:
        path = self._directory / f"{key}.features"
        try:
            tensors = safetensors.torch.load(path.read_bytes())
            os.utime(path)
        except OSError, SafetensorError:
            return None
        return tuple(tensors[str(index)] for index in range(len(tensors)))

    def put(self, key: str, outputs: Tensors) -> None:
        data = safetensors.torch.save({str(i): tensor.contiguous() for i, tensor in enumerate(outputs)})
        with contextlib.suppress(OutputError, OSError), self._lock:
            write_atomic(self._directory / f"{key}.features", data)
            if self._total_bytes is None or self._total_bytes + len(data) > self._max_bytes:
                self._total_bytes = self._evict_files()
            else:
                self._total_bytes += len(data)

    def _evict_files(self) -> int:
        """Delete the least recently used files down to 90% of the limit, and return the bytes left."""
        files = [(path.stat(), path) for path in self._directory.glob("*.features")]
        total_bytes = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if total_bytes <= 0.9 * self._max_bytes:
                break
            path.unlink(missing_ok=True)
            total_bytes -= status.st_size
        return total_bytes
