"""Run a complete evaluation: measure the episodes, then write the record and the figures."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

from masklike.core.atomic import write_atomic
from masklike.core.errors import InputError
from masklike.evaluation.episodes import Benchmark, Episode, hash_values
from masklike.evaluation.figures import draw_plots, draw_worst_episodes
from masklike.evaluation.measurement import measure_episodes
from masklike.evaluation.published_results import get_published_options
from masklike.evaluation.record import EvaluationRecord, build_record, encode_episode_lines
from masklike.evaluation.variants import Variant
from masklike.io.images import ReadOptions
from masklike.storage.outcome_cache import open_outcome_cache


def evaluate_variants(
    benchmark: Benchmark,
    variants: Sequence[Variant],
    output_directory: Path,
    feature_cache: Path | None,
    read_options: ReadOptions,
    *,
    fresh: bool,
) -> tuple[EvaluationRecord, Path]:
    """Score the variants; return the record and its directory, which is specific to this comparison."""
    if benchmark.is_published:
        variants = [variant.with_defaults(get_published_options(benchmark.name)) for variant in variants]
    settings = [each for variant in variants for each in variant.seed_settings]
    with open_outcome_cache(output_directory) as outcome_cache:
        measured = measure_episodes(benchmark, settings, outcome_cache, feature_cache, read_options, fresh)
        benchmark = _drop_failed_episodes(benchmark, measured.failures)
        runs = iter(measured.runs)
        variant_runs = [(variant, list(islice(runs, len(variant.seed_settings)))) for variant in variants]
        record = build_record(benchmark, variant_runs, measured)
        digest = hash_values(asdict(record.protocol), [(r.label, r.runs) for r in record.rows], read_options)
        directory = output_directory / f"{_slugify(benchmark.name)}-{digest[:8]}"
        write_atomic(directory / "episodes.jsonl", encode_episode_lines(benchmark, variant_runs))
        try:
            for file_name, png in draw_plots(record):
                write_atomic(directory / file_name, png)
        except InputError as error:  # matplotlib is optional.
            record.notes.append(str(error))
        write_atomic(directory / "record.json", json.dumps(asdict(record), indent=1).encode() + b"\n")
        for number, (variant, (run, *_)) in enumerate(variant_runs, 1):
            jpeg = draw_worst_episodes(benchmark.episodes, run, outcome_cache, read_options)
            write_atomic(directory / f"worst-{number}-{_slugify(variant.label)}.jpg", jpeg)
    return record, directory


def _drop_failed_episodes(benchmark: Benchmark, failures: dict[Episode, str]) -> Benchmark:
    if not failures:
        return benchmark
    episodes = [episode for episode in benchmark.episodes if episode not in failures]
    if not episodes:
        episode = benchmark.episodes[0]
        raise InputError(f"No episode could be scored. The first, {episode}: {failures[episode]}")
    set_names = {episode.set_name for episode in episodes}
    absent = [e for e in benchmark.absent_episodes if e not in failures and e.set_name in set_names]
    description = "; ".join(filter(None, (benchmark.subset_description, f"failed episodes: {len(failures)}")))
    return replace(benchmark, episodes=episodes, absent_episodes=absent, subset_description=description)


def _slugify(text: str) -> str:
    return re.sub(r"[^\w.=]+", "-", text)[:60].strip("-.") or "eval"
