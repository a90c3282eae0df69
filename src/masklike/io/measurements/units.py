"""Express lengths, areas and volumes in each physical unit."""

from collections.abc import Iterable

type Row = dict[str, str | int | float | None]

_UNITS_PER_MM = {"mm": 1.0, "um": 1e3, "m": 1e-3}


def convert_units(
    name: str, value_mm: float | None, power: int = 1, units: Iterable[str] = _UNITS_PER_MM
) -> Row:
    """Return the cells `name`_mm, `name`_um and `name`_m of a value in mm ** `power`, or of None."""
    return {
        f"{name}_{unit}{power if power > 1 else ''}": (
            None if value_mm is None else round_significant(value_mm * _UNITS_PER_MM[unit] ** power)
        )
        for unit in units
    }


def round_significant(value: float, digit_count: int = 6) -> float:
    return float(f"{value:.{digit_count}g}")
