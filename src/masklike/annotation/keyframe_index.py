"""Tell a sequence's keyframes from its propagated frames, and find the frames that are outdated."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from cachetools import LRUCache

from masklike.annotation.workspace import Workspace
from masklike.storage.entry import ResultEntry

FrameState = Literal["unlabeled", "keyframe", "propagated", "outdated"]

_MAX_CACHED_SUMMARIES = 100_000


class _KeyframeSummary(NamedTuple):
    digest: str
    track_ids: frozenset[int | None]


class KeyframeIndex:
    """A frame is propagated if it is a draft with a stored digest of its inputs. Not thread-safe.

    Any other frame that the user has annotated or accepted is a keyframe, which propagation never changes.
    An `index` is a position in `Workspace.items`, and `frames` is the range of one sequence.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store = workspace, workspace.run_folder.store
        self._digests: dict[int, str] = {}
        self._summaries: LRUCache[tuple[int, int], _KeyframeSummary] = LRUCache(_MAX_CACHED_SUMMARIES)

    def get_input_digest(self, index: int) -> str:
        """Return the digest of the keyframes that a frame was propagated from, or ""."""
        if index not in self._digests:
            self._digests[index] = self._store.database.get_setting(self._get_setting_key(index), "")
        return self._digests[index]

    def set_input_digest(self, index: int, digest: str) -> None:
        """Store a digest. It is committed with the next result, or by `RunFolder.flush`."""
        if digest != self.get_input_digest(index):
            with self._store.database.transaction():
                self._store.database.set_setting(self._get_setting_key(index), digest)
            self._digests[index] = digest

    def is_keyframe(self, index: int) -> bool:
        state = self._workspace.status_index.statuses[index].state
        return state == "reviewed" or (state == "draft" and not self.get_input_digest(index))

    def read_entry(self, index: int) -> ResultEntry:
        return self._workspace.run_folder.get_entry(self._workspace.items[index]) or ResultEntry()

    def iterate_spans(self, frames: range) -> Iterator[tuple[range, str]]:
        """Yield each run of frames between keyframes, with the digest of the keyframes that determine it."""
        keyframes = [None, None, *filter(self.is_keyframe, frames), None, None]
        for position, (first, last) in enumerate(pairwise(keyframes[1:-1]), 1):
            span = range(frames.start if first is None else first + 1, frames.stop if last is None else last)
            if not span or (first is None and last is None):
                continue
            inputs = [first, last]
            for inner, outer in ((first, keyframes[position - 1]), (last, keyframes[position + 2])):
                # An object that is hidden in the inner keyframe may return within the span.
                if inner is not None and outer is not None and self._has_other_tracks(outer, inner):
                    inputs.append(outer)
            values = [
                x if x is None else (x - frames.start, self._summarize_keyframe(x).digest) for x in inputs
            ]
            yield span, _hash_value(values)

    def list_states(self, frames: range) -> list[FrameState]:
        digests = {index: digest for span, digest in self.iterate_spans(frames) for index in span}
        return [self._get_state(index, digests.get(index)) for index in frames]

    def _get_state(self, index: int, expected_digest: str | None) -> FrameState:
        if self.is_keyframe(index):
            return "keyframe"
        if self._workspace.status_index.statuses[index].state != "draft":
            return "unlabeled"
        return "propagated" if self.get_input_digest(index) == expected_digest else "outdated"

    def _has_other_tracks(self, index: int, other: int) -> bool:
        return bool(self._summarize_keyframe(index).track_ids - self._summarize_keyframe(other).track_ids)

    def _summarize_keyframe(self, index: int) -> _KeyframeSummary:
        key = index, self._workspace.status_index.statuses[index].revision
        if key not in self._summaries:
            instances, get_class_id = self.read_entry(index).instances, self._store.classes.get_id
            rows = sorted((x.track_id or 0, get_class_id(x.class_name), x.box, x.counts) for x in instances)
            self._summaries[key] = _KeyframeSummary(
                _hash_value(rows), frozenset(x.track_id for x in instances)
            )
        return self._summaries[key]

    def _get_setting_key(self, index: int) -> str:
        return f"propagation/{self._store.get_source_id(self._workspace.items[index])}"


@dataclass(frozen=True)
class KeyframeLabels(Mapping[int, np.ndarray]):
    """The (H, W) track ids of each entry, painted on access. The smaller instance gets shared pixels."""

    entries: Mapping[int, ResultEntry]

    def __getitem__(self, key: int) -> np.ndarray:
        result = self.entries[key].to_result()
        labels = np.zeros(result.size_hw, np.int32)
        for instance in sorted(result.instances, key=lambda each: -each.area):
            labels[instance.window][instance.crop] = instance.track_id or 0
        return labels

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
