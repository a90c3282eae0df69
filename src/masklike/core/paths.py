"""The location of masklike's cache."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `MASKLIKE_CACHE`, or the platform's cache directory. It is safe to delete."""
    return Path(os.environ.get("MASKLIKE_CACHE") or platformdirs.user_cache_dir("masklike"))
