"""`track_sequences`: track each input, resume unfinished ones, and write masks, a table and exports."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from masklike.batch.discover import PathLike
from masklike.batch.tracking.directory import TrackDirectory
from masklike.batch.tracking.inputs import SequenceInput, find_sequences
from masklike.batch.tracking.job import KeyframeSources, TrackJob, TrackOptions, create_job
from masklike.batch.tracking.passes import track_pending_frames
from masklike.core.concept import Concept
from masklike.core.errors import InputError, MasklikeWarning, check_choice
from masklike.core.example import Example
from masklike.io.exports import ALL_FORMATS
from masklike.io.exports.overlay_video import import_video_library
from masklike.io.keyframe_files import split_keyframe_argument
from masklike.storage import layout

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedSequence:
    """The outcome of one input.

    Attributes:
        name: Its name in the output directory.
        frame_count: The number of frames or slices.
        keyframes: The indices of its keyframes; empty with a concept.
        axis: The axis along which a volume was sliced, or None.
        edited_count: The number of its mask files that the user has edited, which were kept.
        object_count: The number of tracks.
    """

    name: str
    frame_count: int
    keyframes: tuple[int, ...]
    axis: str | None
    edited_count: int
    object_count: int = 0


@dataclass(frozen=True)
class TrackSummary:
    """The outcome of `track_sequences`.

    Attributes:
        path: The output directory.
        sequences: The inputs that are finished.
        errors: One message for each input that could not be read.
    """

    path: Path
    sequences: tuple[TrackedSequence, ...]
    errors: tuple[str, ...]


def track_sequences(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    segmenter: Segmenter,
    keyframes: PathLike | KeyframeSources | None = None,
    *,
    concept: Concept | Sequence[Example] | None = None,
    false_alarm_rate: float | None = None,
    class_names: Mapping[int, str] | None = None,
    min_score: float | None = None,
    pixel_size: float | None = None,
    slice_spacing: float | None = None,
    update: bool = False,
    exports: Sequence[str] = (),
    progress: bool = False,
) -> TrackSummary:
    """Track objects through videos and volumes, as `masklike track` does. Resumes an earlier run.

    Args:
        inputs: Videos, volumes, directories of frames, directories of those, and glob patterns.
        output: The output directory, created if it does not exist.
        segmenter: The networks and read options.
        keyframes: A partly drawn label volume; label images or labelme files named by frame, or their
            directory; or (H, W) labels by frame index. For several inputs, a directory that has each one's
            under its name.
        concept: In place of `keyframes`, the concept to detect and link, or examples to learn it from.
        false_alarm_rate: Passed to `Segmenter.learn` if `concept` is a sequence of examples.
        class_names: The class of each label value.
        min_score: The concept's presence threshold in [0, 1]. None uses its own.
        pixel_size: The side of a pixel in millimeters, instead of the size in the metadata.
        slice_spacing: The distance between slices in millimeters. Makes a directory of images a volume.
        update: Replace the results that `output` holds for other keyframes, examples or settings.
        exports: Names of additional formats, from `masklike.io.exports.ALL_FORMATS`.
        progress: Show a progress bar on stderr.

    Returns:
        The frame and object counts. Of several inputs, an unreadable one is listed and raises nothing.

    Raises:
        InputError: An argument is invalid, or the only input or its keyframes cannot be read.
        ModelError: A network cannot be loaded or run.
        OutputError: `output` is not writable, is locked, or, without `update`, holds other results.
    """
    if (keyframes is None) == (concept is None):
        raise InputError("Give either keyframes, or a concept or examples.")
    if keyframes is not None and (min_score is not None or false_alarm_rate is not None):
        raise InputError("min_score and false_alarm_rate apply to examples, not to keyframes. Omit them.")
    options = TrackOptions(
        class_names=class_names or {}, min_score=min_score, pixel_size=pixel_size, slice_spacing=slice_spacing
    )
    for format_name in exports:
        check_choice("export format", format_name, ALL_FORMATS)
    if "overlay-video" in exports:
        import_video_library()  # Reports a missing extra before any work is done.
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    keyframes = [keyframes] if isinstance(keyframes, str | os.PathLike) else keyframes
    label_paths = list(_list_label_paths(keyframes, concept))
    sources = find_sequences(inputs, label_paths)
    _check_outside_results([*label_paths, *(source.path for source in sources)], Path(output))
    if keyframes is not None and len(sources) > 1:
        _check_keyframe_directory(keyframes, len(sources))
    sequences, errors = [], []
    with TrackDirectory(output, create=True) as directory:
        if concept is not None and not isinstance(concept, Concept):
            concept = segmenter.learn(concept, false_alarm_rate=false_alarm_rate)
        if concept is not None:
            segmenter.check_concept(concept)
        for source in sources:
            try:
                target = concept or _select_keyframes(keyframes or (), source, is_only=len(sources) == 1)
                job = create_job(source, directory.path, segmenter, target, options)
                directory.start_sequence(job.entry, job.frames, update=update)
                sequences.append(_run_job(job, segmenter, directory, progress))
            except InputError as error:
                if len(sources) == 1:
                    raise
                errors.append(f"{source.name}: {error}")
        object_counts = directory.write_table()
        if sequences:
            _write_exports(directory, dict.fromkeys(exports, True))
    finished = (replace(each, object_count=object_counts[each.name]) for each in sequences)
    return TrackSummary(Path(output), tuple(finished), tuple(errors))


def _run_job(
    job: TrackJob, segmenter: Segmenter, directory: TrackDirectory, progress: bool
) -> TrackedSequence:
    name, frames = job.entry.name, job.frames
    stored_count = directory.store.count_results(name)
    logger.info("Tracking %d of %d frames of %s.", len(frames) - stored_count, len(frames), name)
    is_counted = bytearray(
        directory.store.load_instances(name, index) is not None for index in range(len(frames))
    )
    with tqdm(
        desc=name,
        total=len(frames),
        initial=stored_count,
        unit="frame",
        mininterval=0.2 if progress and sys.stderr.isatty() else 10,  # A log file keeps every update.
        disable=not progress,
    ) as progress_bar:

        def count_frame(index: int) -> None:
            progress_bar.update(1 - is_counted[index])
            is_counted[index] = 1

        state_directory = directory.get_state_directory(name)
        with closing(
            track_pending_frames(job, segmenter, directory.store, state_directory, count_frame)
        ) as results:
            for index, result in results:
                directory.save_result(job.entry, frames, index, result)
                count_frame(index)
    edited_count = directory.write_masks(job.entry, frames)
    if job.concept:  # With keyframes, the state lets `update` reuse the spans between unchanged ones.
        directory.remove_state(name)
    return TrackedSequence(name, len(frames), tuple(job.keyframes or ()), frames.axis, edited_count)


def _write_exports(directory: TrackDirectory, requested: dict[str, bool]) -> None:
    """Write the requested formats, and those of earlier runs, which would otherwise hold other results."""
    for format_name, images in (directory.get_exports() | requested).items():
        logger.info("Exporting %s.", format_name)
        report = directory.export(format_name, images=images)
        messages = [f"Skipped {report.skipped:,} unreadable frames."] if report.skipped else []
        for message in (*messages, *report.losses):
            warnings.warn(f"{format_name}: {message}", MasklikeWarning, stacklevel=1)


def _list_label_paths(
    keyframes: KeyframeSources | None, concept: Concept | Sequence[Example] | None
) -> Iterator[Path]:
    """Yield the files and directories that hold labels, and so are no frames."""
    examples = concept if isinstance(concept, Sequence) else ()
    sources = keyframes.values() if isinstance(keyframes, Mapping) else keyframes or ()
    for source in (*sources, *(getattr(example, "mask", None) for example in examples)):
        if isinstance(source, str | os.PathLike):
            yield split_keyframe_argument(source)[1]


def _check_outside_results(paths: Sequence[Path], output: Path) -> None:
    directories = [output.resolve() / name for name in layout.TRACK_DIRECTORIES]
    for path in paths:
        if any(map(path.resolve().is_relative_to, directories)):
            raise InputError(
                f"{path} is among the results in {output}, which this run may replace. "
                "Copy it elsewhere, or choose another output directory."
            )


def _check_keyframe_directory(keyframes: KeyframeSources, sequence_count: int) -> None:
    if isinstance(keyframes, Mapping) or len(keyframes) != 1 or not Path(keyframes[0]).is_dir():
        raise InputError(
            f"The inputs are {sequence_count} sequences, and keyframes label one. Give one input, "
            "a directory that has each input's keyframes under its name, or examples."
        )


def _select_keyframes(keyframes: KeyframeSources, source: SequenceInput, *, is_only: bool) -> KeyframeSources:
    """Return the entry of a keyframe directory that has the sequence's name, or else all the keyframes."""
    if not keyframes:
        raise InputError("keyframes is empty. Give the labels of at least one frame.")
    if isinstance(keyframes, Mapping) or len(keyframes) > 1 or not Path(keyframes[0]).is_dir():
        return keyframes
    named = Path(keyframes[0], source.name)
    for path in (named, named.with_suffix(""), named.with_name(f"{named.name}.nii.gz")):
        if path.exists() and path.resolve() != source.path.resolve():
            return [path]
    if not is_only:
        raise InputError(f"It has no keyframes: {named} does not exist.")
    return keyframes
