"""Keep the concept in step with the examples, and its class names in step with the class table."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from masklike.annotation.examples import ExampleBuilder, ExampleSet, select_preview_examples
from masklike.annotation.workspace import Workspace
from masklike.batch.job import Job
from masklike.core.atomic import write_atomic
from masklike.core.concept import Concept
from masklike.core.errors import MasklikeError
from masklike.core.example import Example
from masklike.core.segment_options import SegmentOptions
from masklike.methods import create_method
from masklike.methods.default.method import uses_pixel_head
from masklike.storage import layout
from masklike.storage.app_state import FitRecord
from masklike.storage.class_table import ClassTable

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

MAX_EXAMPLES_WITHOUT_PREVIEW = 20
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class BoundConcept:
    """A concept with the ID of each of its classes, by which it follows renames, merges and removals."""

    concept: Concept
    class_ids: tuple[int, ...]

    def resolve_classes(self, classes: ClassTable) -> BoundConcept | None:
        """Return it with the current class names, or None if no class remains."""
        old_names: dict[str, str] = {}
        for old_name, class_id in zip(self.concept.classes, self.class_ids, strict=True):
            if (name := classes.resolve_name(classes.names_by_id[class_id])) is not None:
                old_names.setdefault(name, old_name)
        if tuple(old_names) == self.concept.classes:
            return self
        class_ids = tuple(map(classes.get_id, old_names))
        return BoundConcept(select_classes(self.concept, old_names), class_ids) if old_names else None

    def is_renamed_from(self, other: BoundConcept, fingerprint: str) -> bool:
        """Return whether `other` has `fingerprint`, and differs from this at most in its class names."""
        first, second = ((x.class_ids, _identify_fit(x.concept), x.concept.min_score) for x in (self, other))
        return first == second and other.concept.fingerprint == fingerprint


def select_classes(concept: Concept, old_names: dict[str, str]) -> Concept:
    """Return a concept whose classes are the keys of `old_names`, each with the state of its value."""
    states = {name: concept.states[old_name] for name, old_name in old_names.items()}
    validation = {new: concept.validation[old] for new, old in old_names.items() if old in concept.validation}
    return replace(concept, states=states, class_definitions=(), validation=validation)


class ConceptManager:
    """Holds the concept of the app's examples and, as a fallback, that of a `masklike segment` run.

    Attributes:
        options: The options of the output directory's run.
        supports_negatives: Whether the method learns from negative examples.

    Raises:
        MasklikeError: The run's concept applies, and `segmenter` has other settings than that run.
    """

    def __init__(self, workspace: Workspace, segmenter: Segmenter) -> None:
        self._workspace, self._segmenter = workspace, segmenter
        self._classes = workspace.run_folder.store.classes
        self._method = create_method(segmenter.settings.method, segmenter.settings.options)
        self.supports_negatives = self._method.takes_negatives
        self.options = SegmentOptions.from_run_config(workspace.run_folder.run_config or {})
        self._has_positives = False
        self._fitted: tuple[ExampleSet | None, list[Example]] = None, []
        self._builder = ExampleBuilder(workspace, include_negatives=self.supports_negatives)
        self._run_concept = self._load_run_concept()
        self._learned = self._load_stored_concept()

    @property
    def uses_run_concept(self) -> bool:
        """Whether the concept of a `masklike segment` run applies, because there are no examples."""
        return self._run_concept is not None and not self._workspace.has_examples

    def is_run_concept(self, concept: BoundConcept) -> bool:
        return concept is self._run_concept

    def get_concept(self) -> BoundConcept | None:
        """Return the latest concept under the current class names. Hold `workspace.lock`."""
        if not self._workspace.has_examples:
            self._learned = None
        self._learned = self._learned and self._learned.resolve_classes(self._classes)
        self._run_concept = self._run_concept and self._run_concept.resolve_classes(self._classes)
        return self._learned or self._run_concept

    def get_warnings(self) -> list[str]:
        """Describe the examples that the last validation found suspect."""
        last_fit, classes = self._workspace.state.last_fit, self._classes
        return [
            f"The example of {name!r} in {source} {problem}"
            for class_id, source, problem in (self._learned and last_fit and last_fit.problems) or ()
            if (name := classes.resolve_name(classes.names_by_id[class_id]))
        ]

    def get_accuracy(self) -> dict[str, list[tuple[int, float]]]:
        """Return each learned class's (example count, leave-one-out IoU) pairs, in order."""
        learned, history = self._learned, self._workspace.state.accuracy_history
        names = {self._classes.names_by_id[each]: each for each in (learned.class_ids if learned else ())}
        return {
            name: sorted((count, iou) for class_id, count, iou in history if class_id == names[name])
            for name in self._classes.colors
            if name in names and self._has_positives
        }

    def read_changed_examples(self) -> ExampleSet | None:
        """Return the examples, or None if there are none or the concept was learned from exactly these."""
        example_set = self._builder.read_examples()
        last_fit, learned = self._workspace.state.last_fit, self._learned
        self._has_positives = any(image.instances for image in example_set.images)
        if not (example_set.images and example_set.class_ids):
            return None
        if learned and last_fit and last_fit[:2] == (example_set.digest, _identify_fit(learned.concept)):
            if self._fitted[0] != example_set:
                self._fitted = example_set, self._builder.build_examples(example_set)
            return None
        return example_set

    def fit_concept(self, example_set: ExampleSet) -> None:
        """Learn the concept from all examples. This takes seconds, and holds no lock meanwhile."""
        examples = self._builder.build_examples(example_set)
        logger.info("Learning from %d examples.", len(examples))
        concept = self._segmenter.learn(examples, validate=False) if examples else None
        with self._workspace.lock:
            self._learned = _bind_concept(concept, example_set) if concept else None
            self._fitted = example_set, examples
            last_fit = concept and FitRecord(example_set.digest, _identify_fit(concept))
            self._workspace.update_state(last_fit=last_fit)

    def fit_preview(self, example_set: ExampleSet) -> bool:
        """Refit only the changed classes, each on a bounded subset. Return False if that gains no time."""
        examples, learned = self._builder.build_examples(example_set), self._learned
        if not learned or len(examples) <= MAX_EXAMPLES_WITHOUT_PREVIEW:
            return False
        states: dict[int, Any] = dict(zip(learned.class_ids, learned.concept.states.values(), strict=True))
        changed_names = {example.class_name for example in set(examples) ^ set(self._fitted[1])}
        changed_names |= {name for name, class_id in example_set.class_ids.items() if class_id not in states}
        subset = select_preview_examples([x for x in examples if x.class_name in changed_names])
        if not 0 < len(subset) <= MAX_EXAMPLES_WITHOUT_PREVIEW:
            return False
        if any(uses_pixel_head(states.get(example_set.class_ids[x.class_name], {})) for x in subset):
            return False  # Its training takes as long on a subset.
        fitted = _bind_concept(self._segmenter.learn(subset, validate=False), example_set)
        states |= zip(fitted.class_ids, fitted.concept.states.values(), strict=True)
        concept = replace(
            fitted.concept,
            states={name: states[each] for name, each in example_set.class_ids.items() if each in states},
            examples_digest=f"preview of {example_set.digest}",
        )
        with self._workspace.lock:
            self._learned = _bind_concept(concept, example_set)
        return True

    def validate_concept(self, bound: BoundConcept) -> None:
        """Store the accuracy and the suspect examples of the last fit, if `bound` is its concept."""
        workspace, (example_set, examples) = self._workspace, self._fitted
        last_fit = workspace.state.last_fit
        if not (example_set and last_fit == FitRecord(example_set.digest, _identify_fit(bound.concept))):
            return
        ids = {name: each for name, each in example_set.class_ids.items() if each in bound.class_ids}
        names = dict(zip(bound.class_ids, bound.concept.classes, strict=True))
        concept = select_classes(bound.concept, {name: names[class_id] for name, class_id in ids.items()})
        counts = Counter(ids[example.class_name] for example in examples if not example.negative)
        reports = self._segmenter.validate_concept(concept, examples) if counts else {}
        problems = [(ids[name], *problem) for name, report in reports.items() for problem in report.problems]
        with workspace.lock:
            if last_fit and workspace.state.last_fit == last_fit:
                history = [each for each in workspace.state.accuracy_history if each[1] < counts[each[0]]]
                history += [
                    (ids[name], counts[ids[name]], report.validation.iou)
                    for name, report in reports.items()
                    if report.validation
                ]
                workspace.update_state(
                    last_fit=last_fit._replace(problems=problems), accuracy_history=history
                )

    def archive_concept(self, concept: Concept) -> Path:
        """Save `concept` in concepts/ under its fingerprint, so that it overwrites no other."""
        path = self._workspace.run_folder.path.resolve() / "concepts" / f"{concept.fingerprint[:8]}.masklike"
        concept.save(path)
        return path

    def _load_run_concept(self) -> BoundConcept | None:
        """Load the concept of the last `masklike segment` run, copying it if that run is new."""
        workspace, run_folder = self._workspace, self._workspace.run_folder
        path = run_folder.state_directory / layout.RUN_CONCEPT
        try:
            if run_folder.run_config and not run_folder.store.predictions.is_interactive:
                concept = Concept.load(run_folder.concept_path)
                write_atomic(path, concept.to_bytes(), durable=True)
                self.archive_concept(concept)
                learns = workspace.state.learns_from_corrections and workspace.has_examples
                class_ids = [self._classes.get_id(name) for name in concept.classes]
                workspace.update_state(run_class_ids=class_ids, learns_from_corrections=learns)
            if not workspace.state.run_class_ids:
                return None
            concept = self._load_compatible_concept(path)
        except MasklikeError:
            if workspace.has_examples:
                return None
            raise
        if not workspace.has_examples:
            workspace.update_state(threshold=None)  # The run's threshold applies, whoever set it last.
        return BoundConcept(concept, tuple(workspace.state.run_class_ids))

    def _load_stored_concept(self) -> BoundConcept | None:
        """Load the concept of the stored predictions, unless other settings or a crash make it unusable."""
        run_folder = self._workspace.run_folder
        if not (self._workspace.has_examples and (run_config := run_folder.run_config)):
            return None
        try:
            concept = self._load_compatible_concept(run_folder.concept_path)
        except MasklikeError:
            return None
        if (
            concept.fingerprint != run_config["concept"]
            or concept.state_version != self._method.state_version
        ):
            return None
        return BoundConcept(concept, tuple(map(self._classes.get_id, concept.classes)))

    def _load_compatible_concept(self, path: Path) -> Concept:
        concept = Concept.load(path)
        self._workspace.run_folder.check_job(Job(self._segmenter, concept, self.options), ignore_concept=True)
        return concept


def _bind_concept(concept: Concept, example_set: ExampleSet) -> BoundConcept:
    ids = example_set.class_ids  # A concept of negative examples alone may have another class name.
    return BoundConcept(concept, tuple(ids.get(name, min(ids.values())) for name in concept.classes))


def _identify_fit(concept: Concept) -> str:
    """Return an identifier that renaming the concept's classes does not change."""
    return concept.examples_digest + concept.instances_digest
