"""Episode tables: a CSV file that lists episodes, beside one directory for each set."""

import csv
import io
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks.files import create_file_sample, index_images
from masklike.evaluation.episodes import Episode, Sample
from masklike.io.images import ReadOptions

COLUMNS = ("set", "class", "query", "references")
MAX_TABLE_BYTES = 64 << 20
_DELIMITERS = ",;\t|"


def read_table(path: Path, shots: int, read_options: ReadOptions, is_absent: bool = False) -> list[Episode]:
    """Read the episodes, each with its first `shots` references. With `is_absent`, queries have no mask."""
    get_index = cache(_ImageIndex)

    def create_sample(set_name: str, class_name: str | None, cell: str) -> Sample:
        root = path.parent / set_name
        name, image_path = get_index(root / "images").find_image(cell)
        mask_path = get_index(root / "masks" / class_name).find_image(name)[1] if class_name else None
        return create_file_sample(name, image_path, mask_path, read_options, in_table=True)

    episodes = []
    for location, (set_name, class_name, query, reference_ids) in _parse_rows(path):
        try:
            references = tuple(
                create_sample(set_name, class_name, name) for name in reference_ids.split()[:shots]
            )
            query_sample = create_sample(set_name, None if is_absent else class_name, query)
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        episodes.append(Episode(set_name, class_name, query_sample, references))
    if not episodes:
        raise InputError(f"{path} lists no episodes. Add a row for each under its header.")
    return episodes


class _ImageIndex:
    """Resolves a table cell to a file, even after a spreadsheet dropped the name's leading zeros."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths = index_images(directory)
        self._aliases: dict[str, list[str]] = {}
        for name, path in self._paths.items():
            self._aliases.setdefault(name + path.suffix, []).append(name)
            if name.isdecimal():
                self._aliases.setdefault(name.lstrip("0") or "0", []).append(name)

    def find_image(self, cell: str) -> tuple[str, Path]:
        names = [cell] if cell in self._paths else self._aliases.get(cell, [])
        if len(names) > 1:
            raise InputError(f"{cell!r} could be {' or '.join(names)}. Write it with its leading zeros.")
        if not names:
            raise InputError(
                f"{self._directory} has no image named {cell!r}. Beside the table, each set needs "
                "<set>/images/<id>.jpg and <set>/masks/<class>/<id>.png."
            )
        return names[0], self._paths[names[0]]


def _parse_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's location, for error messages, and its cells, in the order of `COLUMNS`."""
    lines = io.StringIO(_read_text(path))
    header_line, delimiter, header = _parse_header(path, lines)
    column_indices = [header.index(column) for column in COLUMNS]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            location = f"{path}, line {header_line + reader.line_num}"
            if any(cells[len(header) :]):
                raise InputError(f"{location}: more cells than columns. Separate references with spaces.")
            values = [cells[index] if index < len(cells) else "" for index in column_indices]
            if not all(values):
                raise InputError(f"{location}: {COLUMNS[values.index('')]!r} is empty. Complete the row.")
            yield location, values
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: {error}. Save it as CSV.") from error


def _parse_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Skip any title; return the header's line number, its delimiter and its cells."""
    for line_number, text in enumerate(lines, 1):
        for delimiter in set(re.findall(f"[{_DELIMITERS}]", text)):
            cells = [cell.strip().strip('"').strip().lower() for cell in text.split(delimiter)]
            if all(cells.count(column) == 1 for column in COLUMNS):
                return line_number, delimiter, cells
    raise InputError(f"{path} is not an episode table. It needs the header {','.join(COLUMNS)}.")


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 20} MB. Split the table.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
