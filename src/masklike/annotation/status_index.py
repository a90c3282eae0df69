"""An in-memory index of each image's review status, with a change feed for polling clients."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from masklike.batch.folder import RunFolder
from masklike.storage.entry import ResultEntry
from masklike.storage.items import ImageItem
from masklike.storage.run_config import RunConfig, hash_run_config, hash_search_config

MAX_IMAGES = 100_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageStatus:
    """A summary of one image's result.

    Attributes:
        id: The image's index in name order. Valid until the server stops.
        state: "predicted" is the model's result; "draft" is a user annotation that is not yet accepted.
        scores: The predicted score of each class.
        area: The total area of the instances, in pixels.
        config_hash: Identifies the concept and settings that made the prediction, whatever the class names.
        threshold: `min_score` of that run.
        version: The number of user writes and edits of the mask file, for optimistic locking.
        revision: `ImageStatusIndex.revision` at the last change.
    """

    id: int
    name: str
    state: Literal["pending", "predicted", "draft", "reviewed", "error"] = "pending"
    scores: tuple[float, ...] = ()
    instance_count: int = 0
    area: int = 0
    config_hash: str = ""
    threshold: float | None = None
    error: str = ""
    version: int = 0
    revision: int = 0

    @property
    def is_user_annotated(self) -> bool:
        return self.state in ("draft", "reviewed")


class ImageStatusIndex:
    """Mirrors the output directory, so that listing all images reads no files. Thread-safe.

    `on_mask_edit` is called with the index of an image whose mask file another program has changed.
    """

    def __init__(
        self, run_folder: RunFolder, items: Sequence[ImageItem], on_mask_edit: Callable[[int], None]
    ) -> None:
        self.statuses = [ImageStatus(id=i, name=sanitize_text(item.name)) for i, item in enumerate(items)]
        self.revision = 0
        self._run_folder, self._items, self._on_mask_edit = run_folder, items, on_mask_edit
        self._config_by_job: dict[str, tuple[str, float]] = {}  # (config_hash, threshold) by job digest.
        self._change_order: OrderedDict[int, None] = OrderedDict()
        # They detect changes that a status does not show. None makes the first refresh publish every image.
        self._content_hashes: list[int | None] = [None] * len(items)
        self._lock = threading.RLock()
        if run_folder.run_config:
            self.register_run_config(run_folder.run_config, hash_search_config(run_folder.run_config))
        for index in range(len(items)):
            self.refresh_image(index)

    @property
    def content_digest(self) -> int:
        """A checksum of all images' instances, which is the same after a restart."""
        return zlib.crc32(ascii(self._content_hashes).encode())

    def register_run_config(self, config: RunConfig, config_hash: str) -> None:
        """Record the `config_hash` and `threshold` to report for predictions made with `config`."""
        self._config_by_job[hash_run_config(config)] = config_hash, config["min_score"]

    def refresh_image(
        self, index: int, *, is_user_write: bool = False
    ) -> tuple[ImageStatus, ResultEntry | None]:
        """Read an image's stored entry, update its status from it, and return both."""
        with self._lock:
            old, entry = self.statuses[index], self._run_folder.get_entry(self._items[index], stale=True)
            new = ImageStatus(
                id=index, name=old.name, version=old.version + is_user_write, revision=old.revision
            )
            if entry and entry.error:
                new = replace(new, state="error", error=sanitize_text(entry.error))
            elif entry and entry.origin == "model":
                config_hash, threshold = self._config_by_job.get(entry.job, ("", None))
                new = replace(new, state="predicted", config_hash=config_hash, threshold=threshold)
                new = replace(new, scores=tuple(entry.scores.values()))
            elif entry:
                new = replace(new, state="draft" if entry.is_draft else "reviewed")
            elif old.state == "error" and not is_user_write:
                new = old  # Set by `mark_unreadable`, which stores no entry.
            instances = entry.instances if entry and not entry.error else ()
            new = replace(new, instance_count=len(instances), area=sum(each.area for each in instances))
            content_hash = zlib.crc32(ascii(instances).encode())
            is_changed = content_hash != self._content_hashes[index]
            self._content_hashes[index] = content_hash
            if is_changed and old.revision and entry and entry.origin == "edited":
                new = replace(new, version=old.version + 1)
                self._on_mask_edit(index)
            if new != old or is_changed:
                self._publish_status(new)
            return self.statuses[index], entry

    def mark_unreadable(self, index: int, error: str) -> None:
        """Record a read error for an image that has no result yet."""
        with self._lock:
            if self.statuses[index].state == "pending":
                self._publish_status(replace(self.statuses[index], state="error", error=sanitize_text(error)))

    def get_changes(self, since: int) -> tuple[int, list[ImageStatus]]:
        """Return the current revision and the statuses that changed after revision `since`."""
        with self._lock:
            newest_first = (self.statuses[index] for index in reversed(self._change_order))
            return self.revision, list(takewhile(lambda status: status.revision > since, newest_first))

    def _publish_status(self, status: ImageStatus) -> None:
        self.revision += 1
        self.statuses[status.id] = replace(status, revision=self.revision)
        self._change_order[status.id] = None
        self._change_order.move_to_end(status.id)


def sanitize_text(text: object) -> str:
    """Replace the surrogates of undecodable file names, which UTF-8 JSON cannot encode."""
    return str(text).encode(errors="replace").decode()
