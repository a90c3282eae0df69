"""Segment one image and encode its output files. This module does not access the output directory."""

from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from masklike.core.concept import Concept
from masklike.core.errors import InputError, ModelError, OutputError
from masklike.core.result import Result
from masklike.core.segment_options import SegmentOptions
from masklike.core.settings import Settings
from masklike.io.decoders import TIFF_SUFFIXES
from masklike.io.exports.rasters import OVERLAY_SIDE, encode_mask_png, encode_overlay_jpeg
from masklike.io.images import DecodedImage, ImageLike, ReadOptions, describe_source, read_image
from masklike.storage.entry import ResultEntry
from masklike.storage.items import ImageItem
from masklike.storage.layout import MASKS, OVERLAYS
from masklike.storage.run_config import RunConfig, create_run_config, hash_run_config

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter


class Task(NamedTuple):
    """An image that needs inference or an overlay, with the classes of the output directory."""

    item: ImageItem
    known_entry: ResultEntry | None  # Set if the result is known, so that inference is not needed.
    classes: tuple[str, ...]
    needs_overlay: bool = False
    image: DecodedImage | None = None  # Set if the caller has already decoded it.
    colors: Mapping[str, str] | None = None  # The overlay's #rrggbb by class name.


class Outcome(NamedTuple):
    """An image's result or error, and the contents of its output files by subdirectory."""

    entry: ResultEntry
    contents: dict[str, bytes]


@dataclass(frozen=True, eq=False)
class Job:
    """A segmenter, a concept and the options of `Segmenter.segment`."""

    segmenter: Segmenter
    concept: Concept
    options: SegmentOptions = field(default_factory=SegmentOptions)

    def __post_init__(self) -> None:
        self.segmenter.check_concept(self.concept)  # Rejects an incompatible one once, not for each image.

    @cached_property
    def run_config(self) -> RunConfig:
        """All parameters of the job that affect a result."""
        return create_run_config(self.concept, self.segmenter.reading, self.options)

    @cached_property
    def digest(self) -> str:
        """The hash of `run_config`, stored as `ResultEntry.job`."""
        return hash_run_config(self.run_config)

    def create_factory(self, cache: Path | None = None, **setting_overrides: Any) -> Callable[[], Job]:
        """Return a picklable function that recreates this job in another process."""
        settings = replace(self.segmenter.settings, **setting_overrides)
        return partial(_create_job, settings, cache, self.segmenter.reading, self.concept, self.options)

    def segment_image(self, image: ImageLike, **option_overrides: Any) -> Result:
        return self.segmenter.segment(image, self.concept, **self.options.get_overrides() | option_overrides)

    def process(self, task: Task) -> Outcome:
        """Compute one image's result, unless `task.known_entry` has it, and encode its output files.

        Returns:
            The outcome. `InputError` and any exception not listed below become its `entry.error`.

        Raises:
            ModelError: A network failed, which would affect every image.
            OutputError: A file cannot be written.
            CancelledError: The run was stopped.
        """
        try:
            return self._compute_outcome(task)
        except ModelError, OutputError, CancelledError:
            raise
        except InputError as error:
            message = str(error)
        except Exception as error:  # Decoders raise arbitrary types, and one image must not abort a run.
            message = f"Cannot process {describe_source(task.item.source)}: {type(error).__name__}: {error}"
        return Outcome(ResultEntry(job=self.digest, error=" ".join(message.split())), {})

    def _compute_outcome(self, task: Task) -> Outcome:
        item, entry, image, contents = task.item, task.known_entry, task.image, {}
        if entry:
            result = entry.with_classes(task.classes).to_result()
        else:
            # The segmenter decodes a JPEG itself, at the lowest resolution that it needs.
            image = image or (None if _is_jpeg(item) else self._read_image(item))
            result = self.segment_image(image or item.source)
            spacing_xy_mm, pixel_size = image.spacing_xy_mm if image else None, self.options.pixel_size
            entry = ResultEntry.from_result(result, (pixel_size, pixel_size) if pixel_size else spacing_xy_mm)
            entry = replace(entry, job=self.digest)
            result = replace(result, scores=entry.with_classes(task.classes).scores)
            contents[MASKS] = encode_mask_png(result)
        if task.needs_overlay:
            pixels = (image or self._read_image(item)).pixels
            contents[OVERLAYS] = encode_overlay_jpeg(pixels, result, colors=task.colors)
        return Outcome(entry, contents)

    def _read_image(self, item: ImageItem) -> DecodedImage:
        """Decode an image. A JPEG or a large raster is reduced toward `OVERLAY_SIDE`."""
        min_side = OVERLAY_SIDE if _is_jpeg(item) or item.path.suffix.lower() in TIFF_SUFFIXES else None
        return read_image(item.source, self.segmenter.reading, min_side=min_side)


def _create_job(
    settings: Settings,
    cache: Path | None,
    read_options: ReadOptions,
    concept: Concept,
    options: SegmentOptions,
) -> Job:
    from masklike.inference.segmenter import Segmenter

    return Job(Segmenter.from_settings(settings, cache=cache, reading=read_options), concept, options)


def _is_jpeg(item: ImageItem) -> bool:
    return item.path.suffix.lower() in (".jpg", ".jpeg")
