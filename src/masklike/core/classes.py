"""The identity of a class in imported and exported annotations."""

import re
from dataclasses import dataclass

from masklike.core.errors import InputError


@dataclass(frozen=True)
class ClassDefinition:
    """A class name, with the id and color that it had in imported annotations.

    Attributes:
        name: The class name.
        source_id: The id in the imported annotations, or None if they had none.
        color: The display color as `#rrggbb`, or None for the default color.
    """

    name: str
    source_id: int | None = None
    color: str | None = None

    def __post_init__(self) -> None:
        if self.color is not None and not re.fullmatch("#[0-9a-fA-F]{6}", self.color):
            raise InputError(f"The color of class {self.name!r} is {self.color!r}. Use the form #rrggbb.")
