"""The classes of an output directory. Stored results refer to them by ID, so a rename changes one row."""

import json
from collections.abc import Iterable, Sequence

from masklike.core.classes import ClassDefinition
from masklike.core.overlay import get_class_hex
from masklike.storage.database import Database, decode_text, encode_text


class ClassTable:
    """A cache of the `classes` table. Rows are never deleted, because outdated results may refer to them.

    Attributes:
        definitions: The declared classes in order, including unused ones.
        active_names: The classes of masks and of results.csv. Their order assigns the class numbers.
        colors: The #rrggbb of each declared class. A class without a color has that of its index.
        names_by_id: The name of every class that was ever stored.
        successors: For each retired class, the class that it was merged into, or None if it was removed.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        database.rollback_callbacks.append(self._reload_classes)
        self._reload_classes()

    def get_id(self, name: str) -> int:
        """Return a class's ID, inserting the class if it is new."""
        if name not in self._ids_by_name:
            self._database.execute("INSERT INTO classes (name) VALUES (?)", encode_text(name))
            self._reload_classes()
        return self._ids_by_name[name]

    def get_definition(self, name: str) -> ClassDefinition:
        """Return the last definition of a class, declared or not."""
        return self._definitions_by_name.get(name) or ClassDefinition(name)

    def set_definitions(self, definitions: Sequence[ClassDefinition]) -> None:
        """Replace the declared classes. Those that are omitted also become inactive."""
        if tuple(definitions) == self.definitions:
            return
        self._database.execute("UPDATE classes SET position = NULL")
        for position, definition in enumerate(definitions):
            self._database.execute(
                "UPDATE classes SET source_id = ?, color = ?, position = ? WHERE id = ?",
                json.dumps(definition.source_id),  # Imported IDs can exceed SQLite's 64 bits.
                definition.color,
                position,
                self.get_id(definition.name),
            )
        names = {definition.name for definition in definitions}
        self._store_active(name for name in self.active_names if name in names)

    def merge_definitions(self, definitions: Iterable[ClassDefinition]) -> None:
        """Append new classes. Existing ones take the ID and color of their new definition, where set."""
        merged = {definition.name: definition for definition in self.definitions}
        for new in definitions:
            old = merged.get(new.name, new)
            source_id = old.source_id if new.source_id is None else new.source_id
            merged[new.name] = ClassDefinition(new.name, source_id, new.color or old.color)
        self.set_definitions(list(merged.values()))

    def set_active(self, names: Iterable[str]) -> None:
        """Set `active_names`, declaring any new class."""
        if (names := tuple(dict.fromkeys(names))) != self.active_names:
            self.merge_definitions(map(self.get_definition, names))
            self._store_active(names)

    def activate_classes(self, names: Iterable[str]) -> None:
        """If any of `names` is inactive, append all inactive classes. No class number changes."""
        if new_names := [name for name in names if name not in self.active_names]:
            self.set_active([*self.active_names, *(each.name for each in self.definitions), *new_names])

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class. An undeclared class that has `new_name` gets `old_name`."""
        for class_id, name in (
            (self._ids_by_name.get(new_name), old_name),
            (self.get_id(old_name), new_name),
        ):
            self._database.execute("UPDATE classes SET name = ? WHERE id = ?", encode_text(name), class_id)
        self._reload_classes()

    def retire_class(self, name: str, successor: str | None) -> None:
        """Merge a class into `successor`, or remove it. Stored results are converted when they are read."""
        class_id, successor_id = self.get_id(name), None if successor is None else self.get_id(successor)
        retired = self._database.get_setting("retired_classes", [])
        retired = [(old_id, successor_id if new_id == class_id else new_id) for old_id, new_id in retired]
        self._database.set_setting("retired_classes", [*retired, (class_id, successor_id)])
        self.set_definitions([each for each in self.definitions if each.name != name])
        self.rename_class(name, f"\0{class_id}")  # A new class with this name must not inherit the results.

    def resolve_name(self, name: str) -> str | None:
        """Return the class that a stored name stands for, or None if it was removed."""
        return self.successors.get(name, name)

    def _store_active(self, names: Iterable[str]) -> None:
        self._database.set_setting("active_classes", [self.get_id(name) for name in names])
        self._reload_classes()

    def _reload_classes(self) -> None:
        rows = self._database.execute(
            "SELECT id, name, source_id, color, position FROM classes ORDER BY position"
        )
        self.names_by_id: dict[int, str] = {row[0]: decode_text(row[1]) for row in rows}
        self._ids_by_name = {name: class_id for class_id, name in self.names_by_id.items()}
        self._definitions_by_name: dict[str, ClassDefinition] = {
            decode_text(name): ClassDefinition(decode_text(name), json.loads(source_id or "null"), color)
            for _, name, source_id, color, _ in rows
        }
        self.definitions: tuple[ClassDefinition, ...] = tuple(
            self._definitions_by_name[decode_text(name)]
            for _, name, *_, position in rows
            if position is not None
        )
        self.colors: dict[str, str] = {
            each.name: (each.color or get_class_hex(index)).lower()
            for index, each in enumerate(self.definitions)
        }
        self.successors: dict[str, str | None] = {
            self.names_by_id[old_id]: self.names_by_id.get(new_id)
            for old_id, new_id in self._database.get_setting("retired_classes", [])
        }
        active_ids = self._database.get_setting("active_classes", [])
        self.active_names: tuple[str, ...] = tuple(self.names_by_id[class_id] for class_id in active_ids)
