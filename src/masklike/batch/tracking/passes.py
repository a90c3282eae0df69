"""Track the frames that have no stored result. A 4D volume takes one pass per time point or slice."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from masklike.batch.tracking.job import TrackJob
from masklike.core.result import Result
from masklike.io.exports.rasters import rasterize_tracks
from masklike.io.keyframe_files import Keyframes, LazyKeyframes
from masklike.storage.track_store import TrackStore

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter


class _Pass(NamedTuple):
    """Some frames of a sequence, and the keyframes by their position in `indices`."""

    indices: range
    keyframes: Keyframes | None
    is_volume: bool


def track_pending_frames(
    job: TrackJob,
    segmenter: Segmenter,
    store: TrackStore,
    state_directory: Path,
    on_progress: Callable[[int], None],
) -> Generator[tuple[int, Result]]:
    """Yield the index and result of each frame that `store` lacks. The caller saves each before the next."""
    name, frames, id_offset = job.entry.name, job.frames, 0
    for number, (indices, keyframes, is_volume) in enumerate(_plan_passes(job, store)):
        pending = [n for n, index in enumerate(indices) if store.load_instances(name, index) is None]
        if pending and keyframes is not None and not any(labels.any() for labels in keyframes.values()):
            scores = {definition["name"]: 0.0 for definition in job.entry.classes}
            yield from ((indices[n], Result(frames.size_hw, scores, ())) for n in pending)
        elif pending:
            results = segmenter.track_objects(
                frames if len(indices) == len(frames) else [frames.get_source(index) for index in indices],
                keyframes,
                concept=job.concept,
                class_names=None if job.concept else job.options.class_names,
                is_volume=is_volume,
                spacing_zyx=frames.spacing_zyx if is_volume else None,
                min_score=job.options.min_score,
                start=pending[0],
                state_directory=state_directory / str(number),
                on_progress=lambda position, indices=indices: on_progress(indices[position]),  # type: ignore[misc]
            )
            with closing(results):
                for index, result in zip(indices[pending[0] :], results, strict=True):
                    if store.load_instances(name, index) is None:
                        yield index, _offset_track_ids(result, id_offset)
        if job.concept:  # Each pass counts its objects from 1.
            ids = (
                each.track_id or 0 for index in indices for each in store.load_instances(name, index) or ()
            )
            id_offset = max(ids, default=id_offset)


def _plan_passes(job: TrackJob, store: TrackStore) -> Iterator[_Pass]:
    """Yield each run of frames that has a keyframe, and then passes across the runs that fill the others."""
    frames, keyframes, runs = job.frames, job.keyframes, job.frames.runs
    if keyframes is None:
        yield from (_Pass(run, None, frames.is_volume) for run in runs)
        return
    run_length = len(runs[0])
    drawn_numbers = sorted({index // run_length for index in keyframes})
    for run in (runs[number] for number in drawn_numbers):
        sources = {index - run.start: index for index in keyframes if index in run}
        yield _Pass(run, LazyKeyframes(sources, keyframes.__getitem__), frames.is_volume)
    for offset in range(run_length if len(drawn_numbers) < len(runs) else 0):
        sources = {number: runs[number][offset] for number in drawn_numbers}
        tracked = LazyKeyframes(
            sources, lambda index: rasterize_tracks(store.load_result(job.entry.name, index))
        )
        yield _Pass(range(offset, len(frames), run_length), tracked, not frames.is_volume)


def _offset_track_ids(result: Result, offset: int) -> Result:
    instances = (replace(each, track_id=(each.track_id or 0) + offset) for each in result.instances)
    return replace(result, instances=tuple(instances))
