"""Measure end-to-end seconds per image against an unoptimized baseline, each in a fresh process."""

import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from masklike.batch.discover import find_images
from masklike.core.errors import InputError, ModelError
from masklike.core.example import Example
from masklike.core.settings import PRESETS, Settings
from masklike.io.images import ReadOptions, read_image

SAMPLE_IMAGE_COUNTS = {"cpu": 300, "mps": 300, "cuda": 5000}
WARM_UP_COUNT = 2
BASELINE_NAME = "plain"


@dataclass(frozen=True)
class Timing:
    """One row of `masklike bench`. Field names are the keys of its JSON output."""

    name: str
    seconds: float  # Per image after warm-up, from reading the file to writing its mask.
    first_seconds: float  # From before importing torch to the first result, with the networks on disk.
    peak_bytes: int
    hardware: str


def measure_timings(
    all_settings: Sequence[Settings], dataset: tuple[Path, Example] | None, seconds: float, *, baseline: bool
) -> Iterator[Timing]:
    """Time the baseline, then each `Settings` for about `seconds`, on `dataset` or on sample images."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if dataset is None:
            from masklike.evaluation.sample_images import write_timing_images

            image_count = SAMPLE_IMAGE_COUNTS[_call_in_subprocess(_get_device_type, all_settings[0])]
            dataset = Path(temporary_directory), write_timing_images(Path(temporary_directory), image_count)
        directory, example = dataset
        paths = list(dict.fromkeys(item.path for item in find_images([directory], None, ReadOptions())))
        if len(paths) < 2 * WARM_UP_COUNT:
            raise InputError(f"{directory} has {len(paths)} images. Provide {2 * WARM_UP_COUNT} or more.")
        examples = [_call_in_subprocess(_prepare_example, each, example, paths[0]) for each in all_settings]
        if baseline:
            yield _call_in_subprocess(_time_baseline, paths[0])
        for settings, prepared_example in zip(all_settings, examples, strict=True):
            yield _call_in_subprocess(_time_segmenter, settings, prepared_example, paths, seconds)


def _call_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=warnings.simplefilter, initargs=("ignore",)) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenExecutor as error:
            message = "A timing process died, probably out of memory. Use --no-plain and a smaller --preset."
            raise ModelError(message) from error


def _get_device_type(settings: Settings) -> str:
    from masklike.models.runtime import select_runtime

    return select_runtime(settings.device, settings.runtime).device.type


def _prepare_example(settings: Settings, example: Example, path: Path) -> Example:
    """Download and convert the networks, and return the example with its box converted to a mask."""
    from masklike.inference.segmenter import Segmenter

    segmenter = Segmenter.from_settings(settings)
    if example.is_prompted:
        example = Example(example.image, segmenter.prompt(example.image, box=example.box))
    segmenter.segment(path, segmenter.learn([example]), min_score=0)
    return example


def _time_segmenter(settings: Settings, example: Example, paths: Sequence[Path], seconds: float) -> Timing:
    """Time distinct images with `min_score=0`, so that no cache hits and no stage is skipped."""
    start_time = time.perf_counter()
    from masklike.batch.run import segment_folder
    from masklike.inference.segmenter import Segmenter

    segmenter = Segmenter.from_settings(settings)
    concept = segmenter.learn([example])
    end_times = []
    for path in paths[:WARM_UP_COUNT]:
        segmenter.segment(path, concept, min_score=0)
        end_times.append(time.perf_counter())
    images_per_second = segmenter.networks[0].batch_size / (end_times[-1] - end_times[-2])
    timed_paths = paths[WARM_UP_COUNT:][: max(2, round(seconds * images_per_second))]
    with tempfile.TemporaryDirectory() as output_directory:
        batch_start_time = time.perf_counter()
        summary = segment_folder(timed_paths, output_directory, segmenter, concept, min_score=0)
        batch_seconds = time.perf_counter() - batch_start_time
    if summary.failed:
        raise InputError(summary.errors[0])
    description = segmenter.describe()
    hardware = _describe_hardware(description["runtime"], description["precision"], description["device"])
    name, per_image = f"{settings.method} {settings.preset}", batch_seconds / (summary.found + summary.absent)
    return Timing(name, per_image, end_times[0] - start_time, _get_peak_memory(), hardware)


def _time_baseline(path: Path) -> Timing:
    """Time DINOv2-L at 518² plus SAM ViT-H's encoder, as transformers runs them on the CPU in float32."""
    start_time = time.perf_counter()
    import torch
    from PIL import Image
    from transformers import AutoModel

    from masklike.models.checkpoints import CHECKPOINTS, FAMILIES, fetch_checkpoint
    from masklike.models.graphs.loading import Normalize, load_pretrained

    preset, seconds = PRESETS["paper"], 0.0
    for name, side in ((preset.encoder, preset.encoder_side), (preset.decoder, preset.decoder_side)):
        model = load_pretrained(AutoModel, fetch_checkpoint(CHECKPOINTS[name]))
        with torch.inference_mode():
            sum(weights.sum() for weights in model.parameters())  # Pages the weights in, untimed.
            model_start_time = time.perf_counter()
            image = Image.fromarray(read_image(path).pixels).resize((side, side), Image.Resampling.BILINEAR)
            pixels = Normalize(FAMILIES[CHECKPOINTS[name].family])(torch.tensor(np.asarray(image))[None])
            getattr(model, "vision_encoder", model)(pixels)
            seconds += time.perf_counter() - model_start_time
    first_seconds, hardware = time.perf_counter() - start_time, _describe_hardware("torch", "float32", "cpu")
    return Timing(BASELINE_NAME, seconds, first_seconds, _get_peak_memory(), hardware)


def _describe_hardware(runtime: str, precision: str, device: str) -> str:
    from masklike.evaluation.record import describe_environment

    environment = describe_environment()
    if device.startswith("cuda"):
        return f"{runtime} {precision}, {environment['gpus'][int(device.partition(':')[2] or 0)]}"
    return f"{runtime} {precision}, " + "{cpu} ({cpu_instructions}), {cores} cores".format_map(environment)


def _get_peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
