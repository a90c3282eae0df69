"""Reproduce the papers' episode sampling. Any other use of the random generator changes the episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from masklike.core.errors import InputError
from masklike.evaluation.episodes import Episode, Sample

SEED = 0
_MAX_ATTEMPTS = 10_000


class RandomChooser:
    """One fold's random generator."""

    def __init__(self) -> None:
        self._generator = np.random.RandomState(SEED)

    def choose_item[Item](self, items: Sequence[Item]) -> Item:
        """Return the first item of a full permutation, as `choice(replace=False)` does."""
        return items[self._generator.permutation(len(items))[0]]

    def choose_other[Item](self, items: Sequence[Item], excluded: Sequence[Item], class_name: object) -> Item:
        choices = (self.choose_item(items) for _ in limit_attempts(class_name))
        return next(item for item in choices if item not in excluded)


def limit_attempts(class_name: object) -> Iterator[int]:
    """Bound a rejection sampling loop, which in the papers' code may never end."""
    yield from range(_MAX_ATTEMPTS)
    raise InputError(f"Class {class_name} has too few usable images. Complete the data set or lower --shots.")


class FoldSampler[Class, Item]:
    """Samples the episodes of a fold in which each class has a list of images."""

    def __init__(
        self,
        name: str,
        items_by_class: Mapping[Class, Sequence[Item]],
        create_sample: Callable[[Class, Item], Sample],
        shots: int,
    ) -> None:
        if not items_by_class or not all(items_by_class.values()):
            empty = next((f"class {key}" for key, items in items_by_class.items() if not items), "any class")
            raise ValueError(f"{name} has no images of {empty}")
        self._name, self._items_by_class, self._shots = name, items_by_class, shots
        self._classes, self._create_sample = list(items_by_class), cache(create_sample)
        self._chooser = RandomChooser()

    def sample_random_classes(self, count: int) -> list[Episode]:
        return [self.sample_episode(self._chooser.choose_item(self._classes)) for _ in range(count)]

    def sample_round_robin(self, count: int) -> list[Episode]:
        return [self.sample_episode(self._classes[index % len(self._classes)]) for index in range(count)]

    def sample_episode(self, class_key: Class, query: Item | None = None) -> Episode:
        """Choose the query, unless it is given, then the references, with replacement."""
        items = self._items_by_class[class_key]
        query = self._chooser.choose_item(items) if query is None else query
        references = [self._chooser.choose_other(items, [query], class_key) for _ in range(self._shots)]
        samples = [self._create_sample(class_key, item) for item in (query, *references)]
        return Episode(self._name, str(class_key), samples[0], tuple(samples[1:]))
