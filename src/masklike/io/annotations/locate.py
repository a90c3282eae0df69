"""Resolve the image path in an annotation, which may have been written on another machine."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.annotations.files import is_network_path, list_files
from masklike.io.annotations.parsed import ImageAnnotation
from masklike.io.images import IMAGE_SUFFIXES, Frame, is_image_file

_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}|[0-9a-f]{32})-")
# Directories of masks and rendered labels, whose files are named after the images.
_DERIVED_DIRECTORY = re.compile(r"segmentation(class|object).*|masks.*|.*(visuali[sz]ations?|viz)")
_IMAGE_DIRECTORIES = {"images", "jpegimages"}


@dataclass(frozen=True)
class ImageName:
    """A POSIX or Windows image path as case-folded components. `suffix` may be empty."""

    directories: tuple[str, ...]
    stem: str
    suffix: str

    @classmethod
    def parse(cls, path: str, *, omits_extension: bool = False) -> ImageName:
        *parts, file_name = re.split(r"[/\\]+", _fold_case(path))
        directories = tuple(part for part in parts if part not in ("", ".", ".."))
        stem, dot, suffix = file_name.rpartition(".")
        if omits_extension or dot + suffix not in IMAGE_SUFFIXES:
            return cls(directories, file_name, "")
        return cls(directories, stem, dot + suffix)

    @classmethod
    def from_annotation(cls, annotation: ImageAnnotation) -> ImageName:
        return cls.parse(annotation.name, omits_extension=annotation.omits_extension)

    @property
    def upload_stem(self) -> str:
        """The stem as Label Studio sanitizes it on upload, without the random prefix that it adds."""
        return re.sub(r"[^-\w.]", "", _UPLOAD_PREFIX.sub("", self.stem).strip().replace(" ", "_"))

    def count_shared_directories(self, other: ImageName) -> int:
        """Count the equal directories of two paths, starting from the file name."""
        pairs = list(zip(reversed(self.directories), reversed(other.directories), strict=False))
        return next((count for count, (own, others) in enumerate(pairs) if own != others), len(pairs))


class ImageFinder:
    """Tries the format's layout and the stated path, then the file below `root` that matches best."""

    def __init__(self, root: Path, annotations: Sequence[ImageAnnotation], *, is_explicit: bool) -> None:
        self._root = root
        self._is_explicit = is_explicit  # A root that the user gave overrides the stated location.
        self._annotations = annotations
        self._directory_indexes: dict[Path, dict[str, list[Path]]] = {}

    def find_image(self, annotation: ImageAnnotation) -> Path | Frame | None:
        """Return the annotation's image, or None. Raise `InputError` if several files match equally."""
        name = ImageName.from_annotation(annotation)
        image = self._find_at_stated_path(annotation, name) or self._search_root(annotation, name)
        if image is None and annotation.shares_image_stem:
            name = ImageName((), _fold_case(annotation.source.stem), "")
            directories = [] if self._is_explicit else [annotation.source.parent]
            image = self._find_in_directories(directories, name) or self._search_root(annotation, name)
        return image

    def _find_at_stated_path(self, annotation: ImageAnnotation, name: ImageName) -> Path | Frame | None:
        stated_path = Path(annotation.name.replace("\\", "/"))
        if is_network_path(annotation.name) or (self._is_explicit and stated_path.is_absolute()):
            return None
        if not self._is_explicit and (file := self._find_in_directories(annotation.image_directories, name)):
            return file
        directories = [self._root] if self._is_explicit else [annotation.source.parent, self._root]
        for directory in directories:
            file = directory / stated_path
            if not annotation.omits_extension and file.is_file() and is_image_file(file):
                return file
        # masklike exports frame 12 of clip.mp4 as clip.mp4/000012.
        parts = stated_path.parent.parts if name.stem.isdecimal() else ()
        containers = (self._root.joinpath(*parts[start:]) for start in range(len(parts)))
        return next((Frame(file, int(name.stem)) for file in containers if file.is_file()), None)

    def _find_in_directories(self, directories: Iterable[Path], name: ImageName) -> Path | None:
        for directory in directories:
            if directory not in self._directory_indexes:
                files = sorted(directory.iterdir()) if directory.is_dir() else []
                self._directory_indexes[directory] = _index_by_stem(files)
            files = self._directory_indexes[directory].get(name.stem, [])
            if files := [file for file in files if name.suffix in ("", file.suffix.lower())]:
                return _get_only_match(files)
        return None

    def _search_root(self, annotation: ImageAnnotation, name: ImageName) -> Path | None:
        # If annotated images share a stem, enough of the path must match to distinguish them.
        entries = self._names_by_stem.get(name.stem, set())
        others = [other for other, _ in entries if other != name]
        counts = [
            name.count_shared_directories(other) for other in others if other.directories != name.directories
        ]
        min_shared_count = min(len(name.directories), max(counts, default=-1) + 1)
        needs_suffix = bool(name.suffix) and any(other.directories == name.directories for other in others)
        own_split = _fold_case(annotation.split or "")
        named_splits = {own_split, *(split for other, split in entries if other == name)}
        ranks = {}
        for file in self._list_candidates(name):
            candidate = ImageName.parse(str(file.absolute()))
            shared_count = name.count_shared_directories(candidate)
            has_suffix = candidate.suffix == name.suffix
            splits = named_splits.intersection(candidate.directories)
            has_split = own_split in splits
            is_in_other_split = bool(splits) and not has_split
            if (
                shared_count >= min_shared_count
                and (has_suffix or not needs_suffix)
                and not is_in_other_split
            ):
                is_conventional = not _IMAGE_DIRECTORIES.isdisjoint(candidate.directories)
                ranks[file] = shared_count, has_split, has_suffix, is_conventional
        best_rank = max(ranks.values(), default=None)
        return _get_only_match([file for file, rank in ranks.items() if rank == best_rank])

    def _list_candidates(self, name: ImageName) -> list[Path]:
        """Return the files with the stem of `name`, or else those that an export or upload renamed to it."""
        if files := self._files_by_stem.get(name.stem):
            return files
        # masklike exports 1.jpg as 1.jpg.jpg if another image has its stem.
        original = ImageName.parse(name.stem)
        if original.suffix:
            files = self._files_by_stem.get(original.stem, [])
            return [file for file in files if file.suffix.lower() == original.suffix]
        if not _UPLOAD_PREFIX.match(name.stem):
            return []
        unprefixed_files = self._files_by_stem.get(_UPLOAD_PREFIX.sub("", name.stem))
        return unprefixed_files or self._files_by_upload_stem.get(name.upload_stem, [])

    @cached_property
    def _files_by_stem(self) -> dict[str, list[Path]]:
        files = list_files(self._root, enter_output_directories=True)
        return _index_by_stem(file for file in files if not self._is_derived(file))

    def _is_derived(self, file: Path) -> bool:
        directories = file.relative_to(self._root).parts[:-1]
        return any(_DERIVED_DIRECTORY.fullmatch(directory.lower()) for directory in directories)

    @cached_property
    def _files_by_upload_stem(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = defaultdict(list)
        for stem, files in self._files_by_stem.items():
            index[ImageName((), stem, "").upload_stem] += files
        return index

    @cached_property
    def _names_by_stem(self) -> dict[str, set[tuple[ImageName, str]]]:
        """The name and split of each annotated image."""
        index = defaultdict(set)
        for annotation in self._annotations:
            name = ImageName.from_annotation(annotation)
            index[name.stem].add((name, _fold_case(annotation.split or "")))
        return index


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _index_by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in files:
        if file.suffix.lower() in IMAGE_SUFFIXES:
            index[_fold_case(file.stem)].append(file)
    return index


def _get_only_match(files: Sequence[Path]) -> Path | None:
    if len(files) > 1:
        raise InputError(
            f"both {files[0]} and {files[1]} could be its image. "
            "Give the right directory with --annotation-images (images=)."
        )
    return files[0] if files else None
