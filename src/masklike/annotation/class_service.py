"""Add, rename, recolor, reorder, merge and remove classes, without losing any result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from masklike.annotation.engine import AnnotationEngine
from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError, check_choice
from masklike.core.example import MAX_CLASSES
from masklike.core.overlay import get_class_hex


class ClassService:
    """Each change is one transaction. The background search then rewrites the files that it affects.

    Attributes:
        renames: (old name, new name) of each rename and merge since the start. A removal has no new name.
    """

    def __init__(self, engine: AnnotationEngine) -> None:
        self.renames: list[tuple[str, str | None]] = []
        self._engine, self._workspace = engine, engine.workspace
        self._table = engine.workspace.run_folder.store.classes

    def add_class(self, name: str) -> None:
        """Add a class with the first unused palette color and the next class number."""
        with self._change_classes():
            self._check_name_available(name)
            colors = self._table.colors.values()
            if len(colors) >= MAX_CLASSES:
                raise InputError(f"Cannot add {name}: the limit is {MAX_CLASSES} classes. Remove one first.")
            color = next(color for color in map(get_class_hex, range(MAX_CLASSES)) if color not in colors)
            self._table.merge_definitions([ClassDefinition(name, color=color)])
            self._table.activate_classes([name])

    def set_color(self, name: str, color: str) -> None:
        with self._change_classes(name):
            self._table.merge_definitions([ClassDefinition(name, color=color)])

    def rename_class(self, name: str, new_name: str) -> None:
        """Rename a class. Results and examples refer to its ID, so they follow."""
        with self._change_classes(name, rename=(name, new_name)):
            self._check_name_available(new_name)
            self._table.rename_class(name, new_name)

    def reorder_classes(self, names: Sequence[str]) -> None:
        """Set the order of all classes, and with it their numbers in the mask files."""
        with self._change_classes():
            if sorted(names) != sorted(self._workspace.class_names):
                raise InputError("names must list each class once. The classes may have changed; try again.")
            self._store_colors()
            self._table.set_definitions(list(map(self._table.get_definition, names)))
            self._table.set_active(names)

    def merge_classes(self, name: str, target: str) -> None:
        """Assign every object and example of class `name` to `target`, and remove the former."""
        with self._change_classes(name, target, rename=(name, target)):
            if name == target:
                raise InputError(f"Cannot merge {name} into itself. Choose another class.")
            job = self._engine.job
            if job and self._engine.concepts.uses_run_concept and {name, target} <= set(job.concept.classes):
                raise InputError(
                    f"{name} and {target} are both classes of the saved concept, which has no examples to "
                    "learn them from as one. Add an example of your own first."
                )
            self._store_colors()
            if name in self._table.active_names:
                self._table.activate_classes([target])
            self._table.retire_class(name, target)

    def remove_class(self, name: str) -> None:
        """Remove a class that no user annotation contains, with its predictions."""
        with self._change_classes(name, rename=(name, None)):
            if len(self._table.definitions) == 1:
                raise InputError(f"{name} is the only class. Rename it instead.")
            if image_names := self._workspace.run_folder.store.find_annotated_classes().get(name):
                raise InputError(
                    f"{name} is marked in {len(image_names):,} image(s), such as {image_names[0]}. "
                    "Delete it there first, or merge it into another class."
                )
            job = self._engine.job
            if job and self._engine.concepts.uses_run_concept and job.concept.classes == (name,):
                raise InputError(
                    f"{name} is the saved concept's only class. Add an example of your own first."
                )
            self._store_colors()
            self._table.retire_class(name, None)

    @contextmanager
    def _change_classes(self, *names: str, rename: tuple[str, str | None] | None = None) -> Iterator[None]:
        """Check that `names` exist, and commit the block's changes together with the updated job."""
        workspace = self._workspace
        with workspace.lock:
            with workspace.write_results():
                for name in names:
                    check_choice("class", name, workspace.class_names)
                yield
                workspace.reload_state()
                self._engine.update_job()
            self.renames += [rename] if rename else []
        self._engine.request_update()

    def _store_colors(self) -> None:
        """Make the default colors explicit, because they depend on the order."""
        colors = self._table.colors
        self._table.set_definitions([replace(x, color=colors[x.name]) for x in self._table.definitions])

    def _check_name_available(self, name: str) -> None:
        if name in self._workspace.class_names:
            raise InputError(f"A class named {name} already exists. Choose another name, or merge the two.")
