"""The data model of few-shot evaluation: samples, episodes and benchmarks."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from masklike.core.errors import InputError, check_choice
from masklike.io.images import ImageLike

type Mask = NDArray[np.bool_]


class LabeledImage(NamedTuple):
    """An image, its (H, W) ground-truth mask, and the (H, W) pixels that are excluded from scoring."""

    image: ImageLike
    mask: Mask
    ignore_mask: Mask | None = None
    instance_labels: np.ndarray | None = None  # Compact (H, W) labels, if the ground truth separates objects.


@dataclass(frozen=True)
class Sample:
    """A lazily read `LabeledImage` of one class. `name` is unique within its set."""

    name: str
    dependencies: tuple[Path | str, ...]  # The files and parameters that determine what `read` returns.
    read: Callable[[], LabeledImage] = field(compare=False, repr=False)

    def compute_fingerprint(self) -> list[object]:
        """Return a value that changes when a dependency does."""
        return [_fingerprint_file(each) if isinstance(each, Path) else each for each in self.dependencies]


@dataclass(frozen=True)
class Episode:
    """One query image, one class, and the references from which to learn that class."""

    set_name: str
    class_name: str
    query: Sample
    references: tuple[Sample, ...]

    def __str__(self) -> str:
        return f"{self.set_name}/{self.class_name}/{self.query.name}"


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """Episodes and the protocol for scoring them."""

    name: str
    source: Path
    episodes: Sequence[Episode]
    shots: int
    is_published: bool = False
    seed: int | None = None  # Of the episode sampler; None for a fixed list of episodes.
    score_side: int | None = None  # Masks are resized to a square of this side; None keeps the query's size.
    absent_episodes: Sequence[Episode] = ()  # Their query does not contain the class.
    subset_description: str = ""  # Empty for the complete benchmark.
    notes: tuple[str, ...] = ()  # Caveats, printed with the scores.

    def select_subset(self, set_names: Sequence[str] = (), max_queries: int | None = None) -> Benchmark:
        """Keep the named sets (default: all), and in each the episodes of at most `max_queries` images."""
        all_names = list(group_by_set(self.episodes))
        selected = [f"fold{name}" if f"fold{name}" in all_names else name for name in set_names] or all_names
        for name in selected:
            check_choice("set", name, all_names)
        in_sets = [episode for episode in self.episodes if episode.set_name in selected]
        episodes = _limit_queries(in_sets, max_queries)
        absent = _limit_queries([e for e in self.absent_episodes if e.set_name in selected], max_queries)
        if self.absent_episodes and not absent:
            raise InputError(f"--absent has no row in {', '.join(selected)}. Add rows for those sets.")
        restrictions = []
        if len(in_sets) < len(self.episodes):
            restrictions.append(f"only {', '.join(name for name in all_names if name in selected)}")
        if len(episodes) < len(in_sets):
            restrictions.append(f"at most {max_queries} query images a set")
        description = "; ".join(restrictions)
        return replace(self, episodes=episodes, absent_episodes=absent, subset_description=description)


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group items by key, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_by_set(episodes: Iterable[Episode]) -> dict[str, list[Episode]]:
    return group_by(episodes, lambda episode: episode.set_name)


def hash_values(*values: object) -> str:
    """Return a hexadecimal hash that, unlike `hash`, is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def resize_nearest(mask: np.ndarray, size_hw: Sequence[int]) -> np.ndarray:
    """Resize as the papers' code does: output index i reads input index floor(i * in / out)."""
    if mask.shape == tuple(size_hw):
        return mask
    rows, columns = (np.arange(new) * old // new for new, old in zip(size_hw, mask.shape, strict=True))
    return mask.take(rows, axis=0).take(columns, axis=1)


def _limit_queries(episodes: list[Episode], max_queries: int | None) -> list[Episode]:
    # Sorting names by their hash spreads the subset over the classes, and nests it in any larger one.
    kept_names = {
        set_name: set(sorted({episode.query.name for episode in members}, key=hash_values)[:max_queries])
        for set_name, members in group_by_set(episodes).items()
    }
    return [episode for episode in episodes if episode.query.name in kept_names[episode.set_name]]


def _fingerprint_file(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore the file and run again.") from error
    return str(path.absolute()), status.st_size, status.st_mtime_ns
