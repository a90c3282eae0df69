"""Rewrite results.csv and the contact sheet in the background, whenever the results have settled."""

import threading
import time

from masklike.annotation.search import BackgroundSearch, report_error
from masklike.annotation.workspace import Workspace
from masklike.batch.report import write_reports
from masklike.storage import layout
from masklike.storage.files import hash_bytes

_POLL_INTERVAL_SECONDS, _SHEET_DELAY_SECONDS, _IMMINENT_SECONDS = 0.1, 3, 2
_IDLE_RATIO = 10  # The time until the next write, relative to the CPU time of the last.


class ReportWriter:
    """Every change removes results.csv, so the file is either current or absent. This writes it again.

    Attributes:
        digest: A hash of the results and classes at the last write, or "" before the first.
        error: Why the last write failed, or "".
    """

    def __init__(self, workspace: Workspace, search: BackgroundSearch) -> None:
        self.digest = self.error = ""
        self._workspace, self._search = workspace, search
        self._table_revision: object = None
        self._sheet_revision: object = None
        self._due_time = 0.0
        listed_names = {item.name for item in workspace.items}
        items = workspace.run_folder.store.iterate_items()
        self._unlisted_items = [item for item in items if item.name not in listed_names]
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._write_when_idle, daemon=True)
        self._thread.start()

    @property
    def is_pending(self) -> bool:
        """Whether the table is outdated and about to be written."""
        is_imminent = self._due_time < time.monotonic() + _IMMINENT_SECONDS
        return self._table_revision != self._get_revision() and is_imminent and not self.error

    def write_reports(self, *, table_only: bool = False) -> None:
        """Write the reports now, unless they are current."""
        run_folder = self._workspace.run_folder
        with self._lock:
            revision = self._get_revision()
            if revision == (self._table_revision if table_only else self._sheet_revision):
                return
            for item in self._unlisted_items:  # Missing images, and the inputs of other runs.
                run_folder.update_result(item)
                run_folder.restore_overlay(item)
            run_folder.flush()
            if run_folder.classes:
                write_reports(run_folder, table_only=table_only)
            with self._workspace.lock:
                if revision[1] != self._workspace.revision:  # The user has made a change meanwhile.
                    run_folder.write_report(layout.RESULTS_CSV, b"")
                    return
            table_digest = run_folder.store.artifacts.get_digest(layout.RESULTS_CSV)
            contents = table_digest, self._workspace.status_index.content_digest, run_folder.class_definitions
            self.digest = hash_bytes(ascii(contents).encode())
            self._table_revision, self._sheet_revision = revision, None if table_only else revision

    def close(self) -> None:
        """Stop the thread, and write the final reports."""
        self._closed.set()
        self._thread.join()
        self.write_reports()

    def _get_revision(self) -> tuple[int, int, int]:
        return self._workspace.status_index.revision, self._workspace.revision, self._search.finished_count

    def _write_when_idle(self) -> None:
        while not self._closed.wait(_POLL_INTERVAL_SECONDS):
            start_time, revision = time.monotonic(), self._get_revision()
            table_only = revision != self._table_revision
            due_time = self._due_time + (0 if table_only else _SHEET_DELAY_SECONDS)
            if revision == self._sheet_revision or start_time < due_time:
                continue
            if self._search.is_busy or self._search.is_paused:
                continue
            start_cpu_time = time.thread_time()
            try:
                self.write_reports(table_only=table_only)
                self.error = ""
            except Exception as error:
                self.error, self._due_time = report_error(error), start_time + 10 * _SHEET_DELAY_SECONDS
            else:
                duration = time.thread_time() - start_cpu_time
                self._due_time = time.monotonic() + _IDLE_RATIO * duration * table_only
