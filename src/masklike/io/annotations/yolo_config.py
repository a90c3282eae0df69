"""Read the settings of a YOLO dataset: its classes, its base directory and its splits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from masklike.core.classes import ClassDefinition
from masklike.io.annotations.documents import load_lines, load_yaml, parse_class_name, translate_parse_errors
from masklike.io.annotations.files import is_network_path
from masklike.io.annotations.parsed import ParsedDataset, rename_duplicates

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


@dataclass(frozen=True)
class YoloConfig:
    """The settings of a dataset.

    Attributes:
        base: The directory to which the splits are relative.
        classes: The classes by id. Empty if the dataset does not name them.
        keypoint_value_count: The number of values that follow the box in a pose row.
        splits: The split of each label directory or listed label file. `train` wins over other splits.
    """

    base: Path
    classes: dict[int, ClassDefinition] = field(default_factory=dict)
    keypoint_value_count: int = 0
    splits: dict[Path, str] = field(default_factory=dict)

    @property
    def has_training_split(self) -> bool:
        return next(iter(self.splits.values()), None) == "train"  # The training split is inserted first.


def list_yaml_files(directory: Path) -> list[Path]:
    files = (file for file in directory.glob("[!.]*.y*ml") if file.suffix in YAML_SUFFIXES and file.is_file())
    return sorted(files, key=lambda file: (file.stem != "data", file.name))


def read_config(file: Path, dataset: ParsedDataset) -> YoloConfig | None:
    """Return the settings in a YAML file, or None if it does not describe a dataset."""
    with translate_parse_errors(file):
        settings = load_yaml(file)
        if not isinstance(settings, dict) or not {"names", "nc", "train"} & settings.keys():
            return None
        names = settings.get("names") or []
        if isinstance(names, str):
            names = load_lines(file.parent / PurePosixPath(names.replace("\\", "/")).name)
        classes = number_classes(names.items() if isinstance(names, dict) else enumerate(names))
        keypoint_count, dimensions = map(int, settings.get("kpt_shape") or (0, 0))
        entries = [
            (key, entry)
            for key in SPLIT_KEYS
            for entry in (settings[key] if isinstance(settings.get(key), list) else [settings.get(key)])
            if entry and entry not in ("null", "~")
        ]
        base = _find_base(file, settings.get("path") or ".", [entry for _, entry in entries])
        splits: dict[Path, str] = {}
        for key, entry in entries:
            if not (paths := _find_split_labels(base, entry)) and key == "train":
                dataset.skip(f"train: {entry} in {file.name}", "no labels were found for it")
            for path in paths:
                splits.setdefault(path, key)
        return YoloConfig(base, classes, keypoint_count * dimensions, splits)


def number_classes(names: Any) -> dict[int, ClassDefinition]:
    """Convert (id, name) pairs to classes by id."""
    classes = {int(key): ClassDefinition(parse_class_name(name), int(key)) for key, name in names}
    return dict(zip(classes, rename_duplicates(list(classes.values())), strict=True))


def _find_base(file: Path, stated_path: str, entries: Sequence[str]) -> Path:
    """Resolve the `path` setting: the first candidate directory that contains a split.

    Ultralytics resolves a relative `path` against its `datasets` directory. A dataset that was copied
    from another machine has an invalid `path`, and is beside its YAML file.
    """
    directory = file.parent
    candidates = [
        *_list_candidates(directory, stated_path),
        *_list_candidates(directory / "datasets", stated_path),
        directory,
        *_list_candidates(directory.parent / "datasets", stated_path)[:1],
    ]
    candidates = [candidate for candidate in dict.fromkeys(candidates) if candidate.is_dir()]
    if not entries:
        return candidates[0]
    return next((c for c in candidates if any(_find_split_labels(c, entry) for entry in entries)), directory)


def _list_candidates(base: Path, stated_path: str) -> list[Path]:
    """Return `stated_path` relative to `base`, then each shorter suffix of it relative to `base`."""
    parts = PurePosixPath(stated_path.replace("\\", "/")).parts or (".",)
    starts = range(2 if is_network_path(stated_path) else 0, len(parts))
    return [Path(os.path.normpath(base.joinpath(*parts[start:]))) for start in starts]


def _find_split_labels(base: Path, entry: str) -> list[Path]:
    """Return the label directory of a split's image directory, or the label files of its image list."""
    if not entry.lower().endswith(".txt"):
        directories = (_find_label_directory(path) for path in _list_candidates(base, entry))
        return [directory for directory in directories if directory.is_dir()][:1]
    label_files = []
    for list_file in [path for path in _list_candidates(base, entry) if path.is_file()][:1]:
        for line in load_lines(list_file):
            images = _list_candidates(list_file.parent, line) + _list_candidates(base, line)
            paths = (_find_label_directory(image.parent) / f"{image.stem}.txt" for image in images)
            if label_file := next(filter(os.path.isfile, paths), None):
                label_files.append(label_file)
    return label_files


def _find_label_directory(image_directory: Path) -> Path:
    """Return the parallel `labels` directory if it exists, or else `image_directory` itself."""
    label_directory = replace_last_part(image_directory, "images", "labels")
    return label_directory if label_directory.is_dir() else image_directory


def replace_last_part(path: Path, old: str, new: str) -> Path:
    parts = list(path.parts)
    if old in parts:
        parts[-1 - parts[::-1].index(old)] = new
    return Path(*parts)
