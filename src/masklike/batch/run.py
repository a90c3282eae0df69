"""`segment_folder`: list the images, process those without a current result, write reports and exports."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from masklike.batch.crashes import skip_crashing_images
from masklike.batch.discover import PathLike, scan_inputs
from masklike.batch.folder import RunFolder
from masklike.batch.job import Job, Outcome, Task
from masklike.batch.report import Summary, write_reports
from masklike.batch.runner import Executor, ThreadExecutor, run_tasks
from masklike.core.concept import Concept
from masklike.core.errors import InputError, MasklikeWarning, check_choice
from masklike.core.example import Example
from masklike.core.segment_options import SegmentOptions
from masklike.io.exports import ALL_FORMATS, FORMATS, VOLUME_FORMATS, export
from masklike.io.exports.encoders import encode_jpeg, encode_png
from masklike.io.images import ImageLike
from masklike.io.volumes.formats import has_scan_suffix
from masklike.storage import layout
from masklike.storage.run_config import hash_search_config

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

type OpenExecutor = Callable[..., AbstractContextManager[Executor[Task, Outcome]]]

MAX_PROCESSES = 256

logger = logging.getLogger(__name__)


class _ProgressBar(tqdm):
    _lock = threading.RLock()  # tqdm's own lock starts multiprocessing's resource tracker, a whole process.


def segment_folder(
    inputs: PathLike | Sequence[PathLike],
    output: PathLike,
    segmenter: Segmenter,
    concept: Concept | Sequence[Example],
    *,
    false_alarm_rate: float | None = None,
    min_score: float | None = None,
    overlap: bool = False,
    tile: bool = True,
    min_area: int | None = None,
    max_area: int | None = None,
    max_instances: int | None = None,
    exclude_border: bool = False,
    pixel_size: float | None = None,
    object_size: float | None = None,
    update: bool = False,
    overlays: bool = False,
    stages: ImageLike | None = None,
    exports: Sequence[str] = (),
    processes: int | None = None,
    ray: bool = False,
    ray_workers: int | None = None,
    progress: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Segment images and write masks and `results.csv`, as `masklike segment` does. Resumes an earlier run.

    Args:
        inputs: Files, directories and glob patterns.
        output: The output directory, created if it does not exist.
        segmenter: The networks, method and read options.
        concept: The concept to segment, or examples to learn it from after the other arguments are validated.
        false_alarm_rate: Passed to `Segmenter.learn` if `concept` is a sequence of examples.
        min_score: The presence threshold in [0, 1]. None uses the concept's threshold. A new value
            updates an earlier run in place.
        overlap: Allow a pixel to belong to several classes.
        tile: Allow large images to be processed in tiles.
        min_area: Remove instances of fewer pixels. None removes only slivers.
        max_area: Remove instances of more pixels.
        max_instances: Keep at most this many of each class's best instances in an image.
        exclude_border: Remove instances that touch the image border.
        pixel_size: The side of an input pixel in millimeters, instead of the size in its metadata.
        object_size: The typical object diameter in the inputs, in pixels.
        update: Recompute the predictions that `output` holds for other examples or settings. Reviewed and
            edited results are kept.
        overlays: Also write each result drawn over its image.
        stages: An image on which to visualize the method's intermediate stages, in `stages.png`.
        exports: Names of additional output formats, from `masklike.io.exports.FORMATS` or `VOLUME_FORMATS`.
            NIfTI and NRRD inputs imply "label-volumes".
        processes: The number of worker processes, each with its own networks, up to 256. 0 or None uses
            threads of this process.
        ray: Distribute the images over a Ray cluster.
        ray_workers: The number of Ray workers; implies `ray`. None selects one per GPU, or else per node.
        progress: Show a progress bar on stderr.
        on_progress: Called with the finished and total image counts after each image. An exception that it
            raises stops the run, which can be resumed.

    Returns:
        Counts for the whole output directory. An unreadable image counts as failed and raises nothing.

    Raises:
        InputError: An argument is invalid, or `inputs` contains no images.
        ModelError: A network cannot be loaded or run, or a worker cannot be started.
        OutputError: `output` is not writable, is locked, or, without `update`, holds results of another
            concept or settings.
    """
    # Deferred, because importing torch takes seconds.
    from masklike.batch.executors import process_pool, ray_cluster

    options = SegmentOptions(
        min_score=min_score,
        overlap=overlap,
        tile=tile,
        min_area=min_area,
        max_area=max_area,
        max_instances=max_instances,
        exclude_border=exclude_border,
        pixel_size=pixel_size,
        object_size=object_size,
    )
    for format_name in exports:
        check_choice("export format", format_name, [*FORMATS, *VOLUME_FORMATS, "overlay-video"])
    if processes is not None and not 0 <= processes <= MAX_PROCESSES:
        raise InputError(f"processes must be from 0 to {MAX_PROCESSES}, got {processes}.")
    if ray_workers is not None and ray_workers < 1:
        raise InputError(f"ray_workers must be at least 1, got {ray_workers}.")
    open_executor: OpenExecutor = process_pool.open_local_executor
    if ray or ray_workers:
        ray_cluster.import_ray()  # Reports a missing extra before any work is done.
        open_executor = partial(ray_cluster.open_ray_executor, worker_count=ray_workers)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    items, skipped, sidecar_count = scan_inputs(inputs, output, segmenter.reading)
    has_scans = any(has_scan_suffix(item.path) for item in items)
    with RunFolder(output, create=True) as run_folder:
        examples = None
        if not isinstance(concept, Concept):
            examples, concept = concept, segmenter.learn(concept, false_alarm_rate=false_alarm_rate)
        job = Job(segmenter, concept, options)
        if not update:
            job = _adopt_app_concept(run_folder, job) or _adopt_stored_concept(run_folder, job)
            run_folder.check_job(job)
        table_digest = run_folder.store.artifacts.get_digest(layout.RESULTS_CSV)
        run_folder.add_images(items, segmenter.reading)
        del items  # The store has them, so their memory can be reused.
        run_folder.start_job(job)
        if examples:
            pixels = np.asarray(segmenter.show(examples))
            run_folder.write_report(layout.EXAMPLES, encode_jpeg(pixels, quality=85))
        if stages is not None:
            pixels = np.asarray(segmenter.explain(stages, job.concept, tile=tile))
            run_folder.write_report(layout.STAGES, encode_png(pixels))
        open_executor = partial(open_executor, process_count=processes)
        _process_images(run_folder, job, open_executor, overlays, progress, on_progress)
        summary = write_reports(run_folder)
        if has_scans and any(has_scan_suffix(path) for path in _iter_result_paths(run_folder)):
            exports = [*exports, "label-volumes"]
        for format_name in dict.fromkeys(exports):
            _export_results(run_folder, format_name)
        if run_folder.store.artifacts.get_digest(layout.RESULTS_CSV) != table_digest:
            _warn_of_outdated_exports(run_folder, exports)
    return replace(summary, skipped=tuple(skipped), sidecar_count=sidecar_count)


def _adopt_app_concept(run_folder: RunFolder, job: Job) -> Job | None:
    """Return a job with the stored concept, if the app has changed the concept of this very run."""
    if run_folder.store.predictions.command_digest != hash_search_config(job.run_config):
        return None
    if (run_folder.run_config or {}).get("concept") == job.concept.fingerprint:
        return None
    with suppress(InputError):  # The app used other networks, which `check_job` reports.
        options = replace(job.options, min_score=job.run_config["min_score"])
        job = Job(job.segmenter, Concept.load(run_folder.concept_path), options)
        message = (
            f"Continuing with the examples and classes that were set for {run_folder.path} in the app. "
            "Pass --update (update=True) to use this command's instead."
        )
        warnings.warn(message, MasklikeWarning, stacklevel=3)
        return job
    return None


def _adopt_stored_concept(run_folder: RunFolder, job: Job) -> Job:
    """Use the stored concept if the job's differs only in its threshold or by a newer `state_version`."""
    new, fingerprint = job.concept, (run_folder.run_config or {}).get("concept")
    if fingerprint in (None, new.fingerprint):
        return job
    with suppress(InputError):  # The stored concept is unreadable, or is of another method or network.
        stored = Concept.load(run_folder.concept_path)
        if (
            stored.fingerprint == fingerprint
            and stored.state_version <= new.state_version
            and all(
                getattr(stored, n) == getattr(new, n) for n in ("examples_digest", "classes", "read_with")
            )
        ):
            options = job.options
            if stored.state_version == new.state_version:
                if replace(stored, min_score=new.min_score).fingerprint != new.fingerprint:
                    return job  # `examples_digest` does not cover how the masks are split into instances.
                options = replace(options, min_score=job.run_config["min_score"])
            logger.info("Continuing with the stored concept, which was learned from the same examples.")
            return Job(job.segmenter, replace(stored, class_definitions=new.class_definitions), options)
    return job


def _process_images(
    run_folder: RunFolder,
    job: Job,
    open_executor: OpenExecutor,
    overlays: bool,
    progress: bool,
    on_progress: Callable[[int, int], None] | None,
) -> None:
    """Update every image of the output directory, including those from the inputs of earlier runs."""
    image_count, pending_names = 0, []
    for item in run_folder.store.iterate_items():
        image_count += 1
        if not run_folder.is_complete(item, overlay=overlays):
            pending_names.append(item.name)
    logger.info("Processing %d of %d images.", len(pending_names), image_count)
    with (
        skip_crashing_images(run_folder, job, pending_names) as pending_names,
        _ProgressBar(
            total=image_count,
            initial=image_count - len(pending_names),
            unit="image",
            mininterval=0.2 if progress and sys.stderr.isatty() else 10,  # A log file keeps every update.
            disable=not progress,
        ) as progress_bar,
    ):
        if not pending_names:
            return
        with open_executor(job) as executor:

            def update_image(name: str) -> None:
                item = run_folder.store.get_item(name)
                run_folder.update_result(item, executor.process, overlay=overlays)
                logger.debug("%s is done.", item.name)

            with closing(
                run_tasks(ThreadExecutor(update_image, executor.concurrency), pending_names)
            ) as steps:
                for finished_count, _ in enumerate(steps, image_count - len(pending_names) + 1):
                    progress_bar.update()
                    if on_progress:
                        on_progress(finished_count, image_count)


def _iter_result_paths(run_folder: RunFolder) -> Iterator[Path]:
    """Yield the file of each image that has a result and is readable."""
    for item in run_folder.store.iterate_items():
        if (entry := run_folder.get_entry(item)) and not entry.error and not entry.is_missing:
            yield item.path


def _warn_of_outdated_exports(run_folder: RunFolder, exports: Sequence[str]) -> None:
    directory = run_folder.path / layout.EXPORTS
    if names := [name for name in ALL_FORMATS if name not in exports and (directory / name).is_dir()]:
        message = f"The results have changed since {directory} was written. Pass --export {' '.join(names)}."
        warnings.warn(message, MasklikeWarning, stacklevel=3)


def _export_results(run_folder: RunFolder, format_name: str) -> None:
    directory = run_folder.path / layout.EXPORTS / format_name
    logger.info("Exporting to %s.", directory)
    report = export(
        format_name, run_folder.records(), run_folder.class_definitions, directory, run_folder.reading
    )
    messages = [f"Skipped {report.skipped:,} unreadable images."] if report.skipped else []
    for message in (*messages, *report.losses):
        warnings.warn(f"{format_name}: {message}", MasklikeWarning, stacklevel=1)
