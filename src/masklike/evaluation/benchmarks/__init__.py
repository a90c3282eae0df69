"""Load episodes from a table, a labeled directory, an annotation export or a published benchmark."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks.labeled import is_labeled_directory, load_labeled_images
from masklike.evaluation.benchmarks.published import PUBLISHED, load_published
from masklike.evaluation.benchmarks.table import read_table
from masklike.evaluation.episodes import Benchmark
from masklike.io.images import ReadOptions

_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def load_benchmark(
    source: str,
    *,
    shots: int = 1,
    data_directory: Path | None = None,
    absent_table: Path | None = None,
    read_options: ReadOptions = ReadOptions(),
    **annotation_options: Any,
) -> Benchmark:
    """Load a published benchmark by name from `data_directory`, or else the path `source`."""
    path, published_names = Path(source), ", ".join(PUBLISHED)
    if data_directory is not None and source not in PUBLISHED:
        raise InputError(f"--data applies only to the published benchmarks: {published_names}. Omit it.")
    if source not in PUBLISHED and not path.exists():
        raise InputError(f"{source} does not exist. Check the path, or name one of: {published_names}.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise InputError(f"{source} is a workbook. Save its episode table as 'CSV UTF-8'.")
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    if annotation_options and (source in PUBLISHED or is_table or is_labeled_directory(path)):
        raise InputError(f"{source} is not an annotation export. Filter it with --sets or --limit instead.")
    if source in PUBLISHED:
        benchmark = load_published(source, data_directory or Path(), shots)
    elif is_table:
        episodes = read_table(path, shots, read_options)
        benchmark = Benchmark(name=path.stem, source=path, episodes=episodes, shots=shots)
    else:
        benchmark = load_labeled_images(path, shots, read_options, annotation_options)
    if absent_table is None:
        return benchmark
    return replace(benchmark, absent_episodes=read_table(absent_table, shots, read_options, is_absent=True))
