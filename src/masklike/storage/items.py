"""Identify the images of a run and assign collision-free names to their output files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext

from masklike.io.images import Frame
from masklike.storage.layout import SUFFIXES

_MAX_STEM_BYTES = 240  # File systems allow 255, and a counter and an extension may follow.


@dataclass(frozen=True, slots=True)
class ImageItem:
    """One image or frame.

    Attributes:
        name: Its path relative to the input, with forward slashes. A frame is "clip.mp4/000012".
        stem: The name of its output files, without extension. Unique on case-insensitive file systems too.
        source: The file or frame to decode.
    """

    name: str
    stem: str
    source: Path | Frame

    @property
    def path(self) -> Path:
        """The file that contains the image."""
        return self.source.path if isinstance(self.source, Frame) else self.source

    @property
    def frame(self) -> int | None:
        """The frame index, or None if the file is read as one image."""
        return self.source.index if isinstance(self.source, Frame) else None


def create_items(named_sources: Iterable[tuple[str, Path | Frame]]) -> list[ImageItem]:
    """Create items with unique stems from (name, source) pairs, sorted by name."""
    pairs = sorted(named_sources, key=lambda pair: pair[0])
    stems = assign_unique_stems([name for name, _ in pairs])
    return [ImageItem(name, stem, source) for (name, source), stem in zip(pairs, stems, strict=True)]


def assign_unique_stems(names: Sequence[str]) -> list[str]:
    """Strip each name's extension unless stems would collide. If they still collide, append ~2, ~3, ..."""
    short_stems = [splitext(name)[0] for name in names]
    used_keys = _find_reserved_stems(names)
    key_counts = Counter(map(_normalize_name, short_stems)) + Counter(used_keys)
    unique_stems = []
    for name, short_stem in zip(names, short_stems, strict=True):
        stem = base = _truncate_stem(short_stem if key_counts[_normalize_name(short_stem)] == 1 else name)
        counter = 1
        while (key := _normalize_name(stem)) in used_keys:
            counter += 1
            stem = f"{base}~{counter}"
        used_keys.add(key)
        unique_stems.append(stem)
    return unique_stems


def _find_reserved_stems(names: Sequence[str]) -> set[str]:
    """Return the stems that directories occupy: a directory x.png collides with the mask of x.jpg."""
    stems = set()
    for directory in {name.rpartition("/")[0] for name in names}:
        while directory:
            stem, suffix = splitext(_normalize_name(directory))
            if suffix in SUFFIXES.values():
                stems.add(stem)
            directory = directory.rpartition("/")[0]
    return stems


def _normalize_name(name: str) -> str:
    """Return the form in which macOS and Windows compare file names."""
    return unicodedata.normalize("NFD", name).casefold()


def _truncate_stem(stem: str) -> str:
    directory, separator, base_name = stem.rpartition("/")
    while len(os.fsencode(base_name)) > _MAX_STEM_BYTES:
        base_name = base_name[:-1]
    return directory + separator + base_name
