"""Run episodes through `Segmenter`, ordered so that images are encoded as seldom as possible."""

import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from masklike import __version__
from masklike.batch.runner import ThreadExecutor, run_tasks
from masklike.core.concept import Concept
from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import Example
from masklike.core.settings import Settings
from masklike.evaluation.episodes import Benchmark, Episode, Mask, Sample, group_by, hash_values
from masklike.evaluation.metrics import OUTCOME_VERSION, Outcome, compare_objects, count_pixels
from masklike.inference.segmenter import Segmenter
from masklike.io.images import ReadOptions
from masklike.storage.outcome_cache import OutcomeCache

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Run:
    """The outcomes of one `Settings` on a benchmark."""

    settings: Settings
    description: dict[str, Any]  # From `Segmenter.describe`.
    cache_keys: dict[Episode, str]
    outcomes: dict[Episode, Outcome] = field(default_factory=dict)


class Measurements(NamedTuple):
    runs: list[Run]
    cached_outcome_count: int
    failures: dict[Episode, str]  # Error messages. No run scores these episodes, so that runs stay paired.
    warnings: list[str]


class _Task(NamedTuple):
    run: Run
    episode: Episode
    is_timed: bool  # False for each thread's first episode, during which the networks load.


type _TaskOutput = tuple[_Task, tuple[Outcome, Mask] | str]  # The prediction, or an error message.


def measure_episodes(
    benchmark: Benchmark,
    all_settings: Sequence[Settings],
    outcome_cache: OutcomeCache,
    feature_cache_directory: Path | None,
    read_options: ReadOptions,
    fresh: bool,
) -> Measurements:
    """Get each episode's outcome under each `Settings`, from the cache (unless `fresh`) or by running it.

    With a feature cache, runs that share networks execute together, query by query. Without one they
    execute in sequence, so that none reuses another's work and their times are comparable.
    """
    create_segmenter = partial(Segmenter.from_settings, cache=feature_cache_directory, reading=read_options)
    runs = _plan_runs(benchmark, [create_segmenter(settings) for settings in all_settings])
    if fresh:  # Up front, so that resuming after an interruption cannot mix old outcomes with new.
        outcome_cache.delete_outcomes(key for run in runs for key in run.cache_keys.values())
    for run in runs:
        cached = {episode: outcome_cache.get_outcome(key) for episode, key in run.cache_keys.items()}
        run.outcomes = {episode: Outcome.from_dict(fields) for episode, fields in cached.items() if fields}
    cached_count, total = sum(len(run.outcomes) for run in runs), sum(len(run.cache_keys) for run in runs)
    logger.info("Found %d of %d episode outcomes in the cache", cached_count, total)
    shares_work = feature_cache_directory is not None
    groups = group_by(runs, lambda run: _get_network_key(run.settings) if shares_work else run)
    failures: dict[Episode, str] = {}
    with (
        warnings.catch_warnings(record=True, action="always", category=MasklikeWarning) as caught,
        tqdm(total=total, initial=cached_count, unit="episode", smoothing=0.02, disable=None) as progress,
    ):
        for group in groups.values():
            segmenters = {run: create_segmenter(run.settings) for run in group}
            with closing(_run_missing_episodes(segmenters, benchmark.score_side, shares_work)) as outputs:
                for (run, episode, _), output in outputs:
                    if isinstance(output, str):
                        failures.setdefault(episode, output)
                    else:
                        outcome, mask = output
                        outcome_cache.put_outcome(run.cache_keys[episode], outcome.to_dict(), mask)
                        run.outcomes[episode] = outcome
                    progress.update()
            del segmenters  # Frees the networks and their in-memory caches before the next group starts.
    messages = (str(each.message) for each in caught if issubclass(each.category, MasklikeWarning))
    return Measurements(runs, cached_count, failures, list(dict.fromkeys(messages)))


def _plan_runs(benchmark: Benchmark, segmenters: Sequence[Segmenter]) -> list[Run]:
    fingerprint = cache(Sample.compute_fingerprint)
    episode_hashes = {
        episode: hash_values(episode.class_name, *map(fingerprint, (episode.query, *episode.references)))
        for episode in (*benchmark.episodes, *benchmark.absent_episodes)
    }
    runs = []
    for segmenter in segmenters:
        description = segmenter.describe()
        run_hash = hash_values(
            description, __version__, OUTCOME_VERSION, benchmark.score_side, segmenter.reading
        )
        cache_keys = {episode: run_hash + episode_hash for episode, episode_hash in episode_hashes.items()}
        runs.append(Run(segmenter.settings, description, cache_keys))
    return runs


def _get_network_key(settings: Settings) -> object:
    return settings.preset, settings.encoder, settings.decoder


def _run_missing_episodes(
    segmenters: dict[Run, Segmenter], score_side: int | None, shares_work: bool
) -> Generator[_TaskOutput]:
    """Run each episode for each run that has no outcome for it. The runs share their networks."""
    first_run, first_segmenter = next(iter(segmenters.items()))
    missing = (e for e in first_run.cache_keys if any(e not in run.outcomes for run in segmenters))
    by_query = group_by(missing, lambda episode: (episode.query.dependencies[0], episode.query.name))
    thread_count = max(1, min(len(by_query), first_segmenter.workers))
    tasks_by_query = (
        deque(
            _Task(run, episode, is_timed=query_index >= thread_count or episode_index > 0)
            for episode_index, episode in enumerate(episodes)
            for run in segmenters
            if episode not in run.outcomes
        )
        for query_index, episodes in enumerate(by_query.values())
    )
    read_query = lru_cache(thread_count)(lambda sample: sample.read())
    read_examples = lru_cache(thread_count)(_read_examples)

    @lru_cache(thread_count * len(segmenters))
    def learn_concept(run: Run, class_name: str, references: tuple[Sample, ...]) -> tuple[Concept, float]:
        examples = read_examples(class_name, references)
        start_time = time.perf_counter()
        return segmenters[run].learn(examples, validate=False), time.perf_counter() - start_time

    def run_episode(task: _Task) -> _TaskOutput:
        try:
            query = read_query(task.episode.query)
            concept, learn_seconds = learn_concept(task.run, task.episode.class_name, task.episode.references)
            start_time = time.perf_counter()
            result = segmenters[task.run].segment(query.image, concept, min_score=0)
        except InputError as error:
            return task, str(error)
        # Threads share the machine, so each call accounts for a fraction of the wall time.
        seconds = (learn_seconds + time.perf_counter() - start_time) / thread_count if task.is_timed else None
        counts, score = count_pixels(result.mask, query, score_side), float(result.score)
        is_detected = bool(score >= concept.min_score)
        outcome = Outcome(counts, score, is_detected, seconds, shares_work, *compare_objects(result, query))
        return task, (outcome, result.mask)

    return run_tasks(ThreadExecutor(run_episode, thread_count), _schedule_by_thread(tasks_by_query))


def _schedule_by_thread[Task](task_groups: Iterable[deque[Task]]) -> Iterator[Task]:
    """Yield all tasks of a group to one thread; with no group left, a thread joins the longest one.

    This keeps threads from encoding the same query, and an interrupt waits for a task instead of a group.
    """
    unstarted = iter(task_groups)
    active: dict[int, deque[Task]] = {}
    while True:
        thread = threading.get_ident()
        group = active.get(thread) or next(unstarted, None) or max(active.values(), key=len, default=None)
        if not group:
            return
        active[thread] = group
        yield group.popleft()


def _read_examples(class_name: str, references: tuple[Sample, ...]) -> list[Example]:
    examples = [
        Example(image, mask if labels is None else None, class_name, instance_labels=labels)
        for image, mask, _, labels in (sample.read() for sample in references)
        if mask.any()
    ]
    if examples:
        return examples
    raise InputError(f"The mask of reference {references[0].name} is empty. Label it or choose another.")
