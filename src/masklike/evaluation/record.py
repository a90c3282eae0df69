"""The contents of record.json and episodes.jsonl: an evaluation's results and how to reproduce them."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from masklike import __version__
from masklike.evaluation.episodes import Benchmark, group_by_set
from masklike.evaluation.measurement import Measurements
from masklike.evaluation.metrics import CONFIDENCE_LEVEL, RESAMPLE_COUNT
from masklike.evaluation.published_results import PublishedScore, get_published_options, get_published_score
from masklike.evaluation.summary import VariantRuns, VariantSummary, summarize_variants

FORMAT_VERSION = 1
TOLERANCE_NOTE = (
    "Expect the same scores from the same machine and versions. Another CPU, device or precision changes "
    "the rounding inside the networks: allow 0.5 in the overall score of a few hundred episodes."
)
_PACKAGES = ("torch", "transformers", "openvino", "numpy", "scipy", "pillow", "opencv-python-headless", "pot")


@dataclass(frozen=True, kw_only=True)
class EvaluationProtocol:
    """Which episodes were scored and how; see `Benchmark`. Field names are JSON keys."""

    benchmark: str
    source: str
    published: bool
    shots: int
    episode_seed: int | None
    side: int | None
    subset: str
    episodes: int
    absent_episodes: int
    queries: int
    sets: dict[str, dict[str, int]]  # Each set's numbers of episodes, queries and classes.
    published_options: dict[str, dict[str, str]]  # By method; they apply unless the user sets them.
    resamples: int = RESAMPLE_COUNT
    confidence: float = CONFIDENCE_LEVEL


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord:
    """The contents of record.json. Field names are JSON keys."""

    format_version: int = FORMAT_VERSION
    protocol: EvaluationProtocol
    rows: list[VariantSummary]
    published: dict[str, PublishedScore]  # By variant label.
    notes: list[str]
    warnings: list[str]
    failures: dict[str, str]  # Error messages by episode.
    reused_outcomes: int
    environment: dict[str, Any]
    tolerance: str = TOLERANCE_NOTE


def build_record(benchmark: Benchmark, variant_runs: VariantRuns, measured: Measurements) -> EvaluationRecord:
    """Score a benchmark, every episode of which has an outcome in every run."""
    published_scores = {
        variant.label: get_published_score(benchmark.name, runs[0].settings.method, benchmark.shots)
        for variant, runs in variant_runs
        if benchmark.is_published
    }
    run_notes = (f"{run.description['note']}." for run in measured.runs if "note" in run.description)
    notes = [*benchmark.notes, *dict.fromkeys(run_notes)]
    if short_count := sum(len(episode.references) < benchmark.shots for episode in benchmark.episodes):
        notes.append(f"{short_count} episodes have fewer than {benchmark.shots} references.")
    return EvaluationRecord(
        protocol=_build_protocol(benchmark),
        rows=summarize_variants(benchmark, variant_runs),
        published={label: score for label, score in published_scores.items() if score},
        notes=notes,
        warnings=[warning for warning in measured.warnings if f"{warning}." not in notes],
        failures={str(episode): message for episode, message in measured.failures.items()},
        reused_outcomes=measured.cached_outcome_count,
        environment=describe_environment(),
    )


def encode_episode_lines(benchmark: Benchmark, variant_runs: VariantRuns) -> bytes:
    """Encode episodes.jsonl, which has one line for each run and episode."""
    absent = set(benchmark.absent_episodes)
    lines = (
        {
            "variant": variant.label,
            "seed": run.settings.options.get("seed"),
            "set": episode.set_name,
            "class": episode.class_name,
            "query": episode.query.name,
            "references": [reference.name for reference in episode.references],
            "absent": episode in absent,
            **run.outcomes[episode].to_dict(),
        }
        for variant, runs in variant_runs
        for run in runs
        for episode in (*benchmark.episodes, *benchmark.absent_episodes)
    )
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def _build_protocol(benchmark: Benchmark) -> EvaluationProtocol:
    set_sizes = {
        name: {
            "episodes": len(episodes),
            "queries": len({episode.query.name for episode in episodes}),
            "classes": len({episode.class_name for episode in episodes}),
        }
        for name, episodes in group_by_set(benchmark.episodes).items()
    }
    return EvaluationProtocol(
        benchmark=benchmark.name,
        source=str(benchmark.source),
        published=benchmark.is_published,
        shots=benchmark.shots,
        episode_seed=benchmark.seed,
        side=benchmark.score_side,
        subset=benchmark.subset_description,
        episodes=len(benchmark.episodes),
        absent_episodes=len(benchmark.absent_episodes),
        queries=sum(sizes["queries"] for sizes in set_sizes.values()),
        sets=set_sizes,
        published_options=get_published_options(benchmark.name) if benchmark.is_published else {},
    )


def describe_environment() -> dict[str, Any]:
    versions = {"masklike": __version__, "python": platform.python_version()}
    versions |= {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    get_capabilities: Callable[[], dict[str, Any]] = getattr(torch.cpu, "get_capabilities", dict)
    return {
        "versions": versions,
        "system": platform.platform(),
        "cpu": get_capabilities().get("cpu_name") or platform.processor(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }
