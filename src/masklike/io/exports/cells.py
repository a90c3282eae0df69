"""Encode CSV rows so that spreadsheets never evaluate a string as a formula."""

import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def encode_csv_row(cells: Iterable[object]) -> bytes:
    """Return one UTF-8 row. Strings that could start a formula get a leading apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(_escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().encode(errors="backslashreplace")


def _escape_formula(cell: str) -> str:
    is_formula = cell.lstrip().startswith(_FORMULA_PREFIXES) or cell.startswith(("\t", "\r", "\n"))
    return f"'{cell}" if is_formula else cell
