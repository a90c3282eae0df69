"""The per-image options of segmentation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from masklike.core.concept import check_min_score
from masklike.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SegmentOptions:
    """The keyword arguments of `Segmenter.segment`, with its defaults. Add a field for each new one."""

    min_score: float | None = None
    overlap: bool = False
    tile: bool = True
    min_area: int | None = None
    max_area: int | None = None
    max_instances: int | None = None
    exclude_border: bool = False
    pixel_size: float | None = None
    object_size: float | None = None

    def __post_init__(self) -> None:
        """Raise `InputError` for a value out of range."""
        check_min_score(self.min_score or 0)
        for name, minimum in (("min_area", 0), ("max_area", self.min_area or 1), ("max_instances", 1)):
            if (value := getattr(self, name)) is not None and not value >= minimum:
                raise InputError(f"{name} is {value}. Give an integer of {minimum} or more.")
        for name in ("pixel_size", "object_size"):
            if (value := getattr(self, name)) is not None:
                if not 0 < value < math.inf:
                    raise InputError(f"{name} is {value}. Give a positive number.")
                object.__setattr__(self, name, float(value))  # 2 and 2.0 must have the same hash.

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, Any]) -> SegmentOptions:
        return cls(
            **{field.name: run_config[field.name] for field in fields(cls) if field.name in run_config}
        )

    def get_overrides(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(type(self), name)}
