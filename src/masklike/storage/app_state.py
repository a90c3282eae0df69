"""The annotation app's examples, threshold and preferences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from masklike.storage.entry import EncodedInstance, resolve_instances
from masklike.storage.store import Store


@dataclass(frozen=True)
class ExampleRecord:
    """An example's negative labels. Its positive masks are the image's annotation."""

    absent_classes: tuple[str, ...] = ()
    rejected_instances: tuple[EncodedInstance, ...] = ()  # Predictions that the user deleted.
    region: tuple[int, int, int, int] | None = None  # If set, the example is this crop of the image.


class FitRecord(NamedTuple):
    """Describes the stored concept, so that a restart with the same examples need not learn it again."""

    examples_digest: str
    concept_digest: str
    problems: Sequence[tuple[int, str, str]] | None = None  # Class ID, image and text. None until validated.


@dataclass(frozen=True, kw_only=True)
class AppState:
    """The `app` setting of the store. The attribute names are the stored keys.

    Attributes:
        examples: The images that the concept is learned from, by source ID, in order of addition.
        threshold: The user's override of the concept's `min_score`.
        learns_from_corrections: Whether a corrected image becomes an example.
        is_defect_mode: Whether empty examples alone define a concept: whatever deviates from them.
        run_class_ids: The class IDs of a `masklike segment` run's concept, which applies without examples.
        last_fit: The concept that was learned from `examples`.
        accuracy_history: (class ID, example count, leave-one-out IoU) after each fit.
        export_digests: For each export format, a hash of the results that it was written from.
    """

    examples: dict[int, ExampleRecord] = field(default_factory=dict)
    threshold: float | None = None
    learns_from_corrections: bool = True
    is_defect_mode: bool = False
    run_class_ids: Sequence[int] = ()
    last_fit: FitRecord | None = None
    accuracy_history: Sequence[tuple[int, int, float]] = ()
    export_digests: Mapping[str, str] = field(default_factory=dict)

    def encode_examples(self, store: Store) -> list[object]:
        """Return `examples` as JSON values, with class IDs instead of names."""
        return [
            (
                source_id,
                list(map(store.classes.get_id, record.absent_classes)),
                [instance.to_json(store.classes) for instance in record.rejected_instances],
                record.region,
            )
            for source_id, record in self.examples.items()
        ]

    def save(self, store: Store) -> None:
        store.database.set_setting("app", {**vars(self), "examples": self.encode_examples(store)})

    @classmethod
    def load(cls, store: Store) -> AppState:
        values, classes = store.database.get_setting("app", {}), store.classes
        examples = {
            source_id: ExampleRecord(
                tuple(filter(None, (classes.resolve_name(classes.names_by_id[i]) for i in absent_ids))),
                resolve_instances(
                    (EncodedInstance.from_json(row, classes) for row in rejected_rows), classes
                ),
                region and tuple(region),
            )
            for source_id, absent_ids, rejected_rows, region in values.pop("examples", ())
        }
        if values.get("last_fit"):
            values["last_fit"] = FitRecord(*values["last_fit"])
        return cls(examples=examples, **values)
