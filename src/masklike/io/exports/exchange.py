"""Swap two directories atomically. The standard library has no wrapper for these system calls."""

import ctypes
import os
import sys
from pathlib import Path

_AT_FDCWD = -100
_EXCHANGE_FLAG = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.


def exchange_directories(first: Path, second: Path) -> bool:
    """Swap two paths in one step. Return False, with nothing changed, if the system cannot."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, source, target = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_AT_FDCWD, source, _AT_FDCWD, target, _EXCHANGE_FLAG) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(source, target, _EXCHANGE_FLAG) == 0
