"""Estimate the concept's accuracy and rank the images for review, while the CPU is not needed otherwise."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, override

from masklike.annotation.concepts import BoundConcept, ConceptManager
from masklike.annotation.search import BackgroundSearch, report_error
from masklike.annotation.status_index import ImageStatus
from masklike.annotation.workspace import Workspace
from masklike.core.cancellation import cancel_on, raise_if_cancelled
from masklike.core.sampling import sample_evenly

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

RANKING_SAMPLE_SIZE, _MAX_RANKED_COUNT = 96, 24
_DOUBT_MARGIN = 0.1
_POLL_INTERVAL_SECONDS = 0.1


class _SuspendingEvent(threading.Event):
    """A cancellation event whose check blocks while `is_suspended` returns True."""

    def __init__(self, is_suspended: Callable[[], bool]) -> None:
        super().__init__()
        self._is_suspended = is_suspended

    @override
    def is_set(self) -> bool:
        while self._is_suspended() and not self.wait(_POLL_INTERVAL_SECONDS):
            pass
        return super().is_set()


class BackgroundAnalysis:
    """Analyzes the latest concept in one thread. It yields to edits, fits and the search of visible images.

    Attributes:
        review_indices: The images whose correction would help most, best first.
    """

    def __init__(
        self, workspace: Workspace, segmenter: Segmenter, concepts: ConceptManager, search: BackgroundSearch
    ) -> None:
        self.review_indices: list[int] = []
        self._workspace, self._segmenter, self._concepts, self._search = (
            workspace,
            segmenter,
            concepts,
            search,
        )
        self._executor = ThreadPoolExecutor(1)
        self._cancelled = threading.Event()
        self._future: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._future and not self._future.done())

    def restart_analysis(self, concept: BoundConcept | None) -> None:
        """Cancel the running analysis, and start that of `concept`."""
        self._cancelled.set()
        if not concept:
            self.review_indices = []
            return
        search = self._search
        self._cancelled = _SuspendingEvent(lambda: search.is_paused or search.has_visible_tasks)
        self._future = self._executor.submit(self._analyze_concept, concept, self._cancelled)

    def close(self) -> None:
        self._cancelled.set()
        self._executor.shutdown(cancel_futures=True)

    def _analyze_concept(self, concept: BoundConcept, cancelled: threading.Event) -> None:
        try:
            with suppress(CancelledError), cancel_on(cancelled):
                raise_if_cancelled()
                self._concepts.validate_concept(concept)
                while self._search.is_busy and len(self._list_predicted()) < RANKING_SAMPLE_SIZE:
                    cancelled.wait(_POLL_INTERVAL_SECONDS)
                    raise_if_cancelled()
                raise_if_cancelled()
                self.review_indices = self._rank_images(concept)
        except Exception as error:  # The predictions do not depend on the analysis, so it stops nothing.
            report_error(error)

    def _list_predicted(self) -> list[ImageStatus]:
        return [status for status in self._workspace.status_index.statuses if status.state == "predicted"]

    def _rank_images(self, concept: BoundConcept) -> list[int]:
        threshold = (self._workspace.run_folder.run_config or {}).get("min_score", 0)
        indices = select_candidates(self._list_predicted(), threshold)
        if not indices:
            return []
        sources = [self._workspace.items[index].source for index in indices]
        positions = self._segmenter.suggest(
            sources, min(len(sources), _MAX_RANKED_COUNT), concept=concept.concept
        )
        return [indices[position] for position in positions]


def select_candidates(statuses: Sequence[ImageStatus], threshold: float) -> list[int]:
    """Sample the images to rank: half with scores nearest the threshold, the others evenly from the found.

    An image that scores far below the threshold is unlike the examples too, but seldom needs a correction.
    """
    distances = {status.id: abs(max(status.scores, default=0) - threshold) for status in statuses}
    nearest = sorted(distances, key=distances.__getitem__)[: RANKING_SAMPLE_SIZE // 2]
    doubtful = {index for index in nearest if distances[index] < _DOUBT_MARGIN}
    found = [status.id for status in statuses if status.instance_count and status.id not in doubtful]
    return sorted({*doubtful, *sample_evenly(found, RANKING_SAMPLE_SIZE - len(doubtful))})
