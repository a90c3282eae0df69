"""Keep a concept for each project up to date with its annotations, and predict its other tasks."""

import hashlib
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from masklike import __version__
from masklike.adapters.label_studio.client import LabelStudioClient
from masklike.adapters.label_studio.examples import ProjectReader, Task, load_training_set
from masklike.adapters.label_studio.interface import Control, parse_interface
from masklike.core.cancellation import cancel_on
from masklike.core.concept import Concept
from masklike.core.errors import InputError, MasklikeError
from masklike.inference.segmenter import Segmenter
from masklike.io.exports.job import round_score
from masklike.methods import create_method

MAX_CACHED_PROJECTS = 8
# Label Studio discards a response after 100 seconds. No further task of a batch starts after this many.
BATCH_TIMEOUT_SECONDS = 60.0
# An annotator's next task waits this long for a new concept, and then gets the previous one.
REFIT_TIMEOUT_SECONDS = 10.0

type Prediction = dict[str, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProjectModel:
    """A project's concept, or None without positive examples, and the control that draws each class."""

    version: str
    reader: ProjectReader
    concept: Concept | None = None
    controls: Mapping[str, Control] = field(default_factory=dict)


class Backend:
    """The ML backend without HTTP. Thread-safe; one thread fits concepts. Nothing is stored between runs.

    Args:
        client: The connection to the server.
        segmenter: The segmenter to run.
        max_per_class: Each class is learned from this many of its most recently annotated images.
    """

    def __init__(self, client: LabelStudioClient, segmenter: Segmenter, max_per_class: int) -> None:
        self._client, self._segmenter, self._max_per_class = client, segmenter, max_per_class
        self._models: LRUCache[tuple[int, str], ProjectModel] = LRUCache(MAX_CACHED_PROJECTS)
        self._updates: dict[tuple[int, str], Future[ProjectModel]] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._fit_executor = ThreadPoolExecutor(1)

    def close(self) -> None:
        """Cancel fitting and prediction."""
        self._closed.set()
        self._fit_executor.shutdown(cancel_futures=True)

    def get_version(self, project_id: int, config: str) -> str:
        """Return the model version for the current annotations. Label Studio keeps predictions with it."""
        parse_interface(config)
        settings = self._segmenter.settings, self._segmenter.reading, self._max_per_class
        identity = repr((self._client.get_revision(project_id), config, settings))
        return f"masklike {__version__} {hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    def start_update(self, project_id: int, config: str) -> Future[ProjectModel]:
        """Schedule a fit if the annotations have changed. Calls share an update that has not started."""
        key = project_id, config
        with self._lock:
            self._updates = {other: update for other, update in self._updates.items() if not update.done()}
            if key not in self._updates or self._updates[key].running():
                self._updates[key] = self._fit_executor.submit(self._update_model, project_id, config)
            return self._updates[key]

    def predict_tasks(self, project_id: int, config: str, tasks: Sequence[Task]) -> list[list[Prediction]]:
        """Return one prediction or none for each task.

        A batch that outlasts `BATCH_TIMEOUT_SECONDS` returns one empty entry, after which Label Studio
        requests each task separately.
        """
        deadline = time.monotonic() + BATCH_TIMEOUT_SECONDS
        previous, update = self._get_model(project_id, config), self.start_update(project_id, config)
        if len(tasks) == 1 and previous and previous.concept:
            model = update.result() if wait([update], REFIT_TIMEOUT_SECONDS).done else previous
        else:
            model = update.result()
        predictions: list[list[Prediction]] = []
        with cancel_on(self._closed):
            for task in tasks:
                if len(tasks) > 1 and time.monotonic() > deadline:
                    return [[]]
                try:
                    predictions.append(self._predict_task(model, task))
                except InputError as error:
                    logger.warning("Skipped a prediction. %s", error)
                    predictions.append([])
        return predictions

    def _get_model(self, project_id: int, config: str) -> ProjectModel | None:
        with self._lock:
            return self._models.get((project_id, config))

    def _update_model(self, project_id: int, config: str) -> ProjectModel:
        version = self.get_version(project_id, config)
        if (model := self._get_model(project_id, config)) is None or model.version != version:
            reader = ProjectReader(self._client, project_id, parse_interface(config), self._segmenter.reading)
            try:
                model = self._fit_model(reader, version)
            except MasklikeError as error:
                logger.error("Cannot learn project %d. %s", project_id, error)
                if not isinstance(error, InputError):
                    raise
                model = ProjectModel(version, reader)  # The same annotations would fail again.
            with self._lock:
                self._models[project_id, config] = model
        return model

    def _fit_model(self, reader: ProjectReader, version: str) -> ProjectModel:
        training_set = load_training_set(reader, self._max_per_class)
        if not training_set.positives:
            logger.warning("Project %d has no region to learn from. Submit one.", reader.project_id)
            return ProjectModel(version, reader)
        settings = self._segmenter.settings
        takes_negatives = create_method(settings.method, settings.method_options).takes_negatives
        with cancel_on(self._closed):
            concept = self._segmenter.learn(
                training_set.examples if takes_negatives else training_set.positives
            )
        logger.info("Learned project %d from images: %s", reader.project_id, dict(training_set.image_counts))
        shapes = training_set.shapes
        controls = {name: reader.interface.select_control(name, shapes[name]) for name in concept.classes}
        return ProjectModel(version, reader, concept, controls)

    def _predict_task(self, model: ProjectModel, task: Task) -> list[Prediction]:
        # A prediction on an annotated task would update it, and so change the version.
        if model.concept is None or any(not item.get("was_cancelled") for item in task["annotations"]):
            return []
        result = self._segmenter.segment(model.reader.load_image(task), model.concept)
        entries = []
        for number, instance in enumerate(result.instances, 1):
            control = model.controls[instance.class_name]
            entries += model.reader.interface.encode_instance(instance, control, f"object{number}")
        return [{"model_version": model.version, "score": round_score(result.score), "result": entries}]
