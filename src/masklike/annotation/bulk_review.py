"""Accept many results at once, undo that, and mark defect-free images as examples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import batched

from masklike.annotation.engine import AnnotationEngine
from masklike.annotation.workspace import MAX_EXAMPLE_IMAGES
from masklike.core.errors import InputError
from masklike.storage.entry import ResultEntry

_BATCH_SIZE = 200  # Images per transaction, so that other requests need not wait for all.


class BulkReview:
    """Bulk acceptance adds no examples, so it never changes another image's prediction."""

    def __init__(self, engine: AnnotationEngine) -> None:
        self._engine, self._workspace = engine, engine.workspace
        self._accepted: dict[int, tuple[int, bool]] = {}  # The version, and whether it was a draft.

    def accept_results(self, revisions: Mapping[int, int]) -> int:
        """Accept the predictions and drafts that still have these status revisions. Return their count."""
        workspace, accepted = self._workspace, {}
        self._engine.search.wait_for_refreshes()  # A threshold change may be under way.
        for batch in batched(revisions.items(), _BATCH_SIZE, strict=False):
            with workspace.lock:
                was_draft = {}
                for index, _ in batch:  # A mask file may have been edited since the page showed it.
                    workspace.status_index.refresh_image(index)
                with workspace.write_results():
                    for index, revision in batch:
                        status = workspace.status_index.statuses[index]
                        entry = workspace.run_folder.get_entry(workspace.items[index])
                        is_unchanged = status.revision == revision and status.state in ("predicted", "draft")
                        if entry and not entry.error and is_unchanged:
                            was_draft[index] = entry.is_draft
                            self._store_review(index, entry, is_draft=False)
                for index, is_draft in was_draft.items():
                    accepted[index] = workspace.publish_write(index).version, is_draft
        self._accepted = accepted
        return len(accepted)

    def undo_acceptance(self) -> int:
        """Revert the last `accept_results` for the images that are unchanged since. Return their count."""
        workspace, accepted, self._accepted = self._workspace, self._accepted, {}
        reverted_count = 0
        for batch in batched(accepted, _BATCH_SIZE, strict=False):
            with workspace.lock:
                statuses = (workspace.status_index.refresh_image(index)[0] for index in batch)
                indices = [status.id for status in statuses if status.version == accepted[status.id][0]]
                with workspace.write_results():
                    for index in indices:
                        item = workspace.items[index]
                        if not accepted[index][1]:
                            workspace.run_folder.delete_result(item)
                        elif entry := workspace.run_folder.get_entry(item):
                            self._store_review(index, entry, is_draft=True)
                for index in indices:
                    workspace.publish_write(index)
            reverted_count += len(indices)
        return reverted_count

    def add_good_images(self, indices: Sequence[int]) -> None:
        """Accept images as empty, make them negative examples, and learn what deviates from them."""
        workspace = self._workspace
        if not self._engine.supports_negatives:
            raise InputError("This method takes no negative examples. Start the app with the default method.")
        with self._engine.search.pause(), workspace.lock:
            if (count := len({*indices, *workspace.example_records})) > MAX_EXAMPLE_IMAGES:
                raise InputError(f"That would make {count:,} examples; the limit is {MAX_EXAMPLE_IMAGES}.")
            for index in indices:
                status, _ = workspace.status_index.refresh_image(index)
                if status.is_user_annotated and status.instance_count:
                    raise InputError(f"{status.name} has marked objects. Deselect it, or delete them first.")
                workspace.image_cache.get_thumbnail_jpeg(workspace.items[index])  # Raises if unreadable.
            workspace.update_state(is_defect_mode=True)
            for index in indices:
                version = workspace.status_index.statuses[index].version
                workspace.save_annotation(index, version, (), accept=True, as_example=True)
        self._engine.request_update()

    def _store_review(self, index: int, entry: ResultEntry, *, is_draft: bool) -> None:
        """Store an entry as a review. Its mask file is rewritten only if it is outdated."""
        run_folder, item = self._workspace.run_folder, self._workspace.items[index]
        present_classes = {instance.class_name for instance in entry.instances}
        scores = {name: float(name in present_classes) for name in run_folder.classes}
        entry = replace(entry, origin="reviewed", is_draft=is_draft, job="", scores=scores)
        run_folder.store.set_annotation(run_folder.store.get_source_id(item), entry)
        run_folder.update_result(item)
