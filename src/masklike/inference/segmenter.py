"""The entry point of inference. The library, the command, the app and evaluation all use it."""

import hashlib
import logging
import math
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from masklike.core.cancellation import raise_if_cancelled
from masklike.core.concept import Concept
from masklike.core.errors import InputError, MasklikeWarning, skip_input_errors
from masklike.core.example import Example
from masklike.core.overlay import downscale_image
from masklike.core.result import Result
from masklike.core.segment_options import SegmentOptions
from masklike.core.settings import Settings
from masklike.inference.blocks import remove_nodata, segment_blocks
from masklike.inference.calibration import check_negative_count, compute_shared_threshold, split_negatives
from masklike.inference.instance_filter import select_instances
from masklike.inference.learning import ClassReport, fit_class, select_references, validate_class
from masklike.inference.postprocessing import extract_instances
from masklike.inference.prompts import Points, predict_prompted_mask
from masklike.inference.references import (
    check_examples,
    get_class_names,
    load_labeled_images,
    merge_class_definitions,
)
from masklike.inference.search import predict_classes
from masklike.inference.suggestion import describe_matches, describe_scene
from masklike.inference.tracking.keyframes import Keyframes
from masklike.inference.tracking.tracker import Tracker
from masklike.io.decoders import translate_read_errors
from masklike.io.geo import Raster
from masklike.io.images import DecodedImage, ImageLike, ReadOptions, describe_source, open_raster, read_image
from masklike.io.masks import MaskLike
from masklike.io.read_options import format_option_name
from masklike.io.sequences import SequenceLike, open_sequence
from masklike.io.volumes.examples import adopt_example_axis
from masklike.methods import create_method, restore_method
from masklike.methods.base import Method, Prediction, State
from masklike.methods.encoded_image import MAX_MAP_SIDE, EncodedImage
from masklike.models.decoder import MaskDecoder
from masklike.models.loader import open_networks, open_tracking_decoder
from masklike.models.runtime.base import inference_context
from masklike.ops.sampling import select_representatives
from masklike.visualization.contact_sheet import draw_contact_sheet
from masklike.visualization.stages import draw_stages

PREVIEW_SIDE = 384
MAX_SHOWN_EXAMPLES = 48
MAX_SUGGESTION_CANDIDATES = 5000
logger = logging.getLogger(__name__)


class Segmenter:
    """Learns concepts from examples and segments them in other images. Thread-safe.

    Args:
        preset: Selects the networks: "fast", "balanced", "best" or "paper".
        cache: A directory for encoder outputs, for images that will be processed again.
        reading: How files are read: channel, page, intensity range and limits.
        **settings: `method`, `options`, `encoder`, `decoder`, `device` and `runtime`.

    Raises:
        MasklikeError: A setting is unknown or unavailable on this computer.
    """

    def __init__(
        self,
        preset: str = Settings.preset,
        *,
        cache: str | os.PathLike[str] | None = None,
        reading: ReadOptions | None = None,
        **settings: Any,
    ) -> None:
        self.settings = Settings(preset=preset, **{k: v for k, v in settings.items() if v is not None})
        self.reading = reading or ReadOptions()
        self.cache_directory = Path(cache) if cache else None
        self.networks = open_networks(self.settings, self.cache_directory)
        self._method = create_method(self.settings.method, self.settings.method_options)
        self._fitted: WeakKeyDictionary[Concept, tuple[Method[Any], Mapping[str, State]]] = (
            WeakKeyDictionary()
        )

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        *,
        cache: str | os.PathLike[str] | None = None,
        reading: ReadOptions | None = None,
    ) -> Segmenter:
        """Create a segmenter from a `Settings` value."""
        return cls(cache=cache, reading=reading, **vars(settings))

    @property
    def workers(self) -> int:
        """How many threads should call `segment` at once to keep the networks busy."""
        return 2 * self.networks[0].batch_size

    @inference_context()
    def learn(
        self, examples: Sequence[Example], *, false_alarm_rate: float | None = None, validate: bool = True
    ) -> Concept:
        """Fit a concept with one class for each class name among the examples.

        Args:
            examples: At most 1,000 labeled ones and 255 classes. Negative images alone give a concept of
                whatever deviates from them, named after their class or "anomaly".
            false_alarm_rate: If given, most negative images are held out to `calibrate` the threshold.
            validate: Fill in `Concept.validation`, and warn about suspect examples. It changes no result.

        Raises:
            MasklikeError: An example is unreadable or empty, or there are too few negatives for the rate.
        """
        examples, held_out = split_negatives(check_examples(examples, self.reading), false_alarm_rate)
        class_names = get_class_names([*examples, *held_out])
        if false_alarm_rate is not None:
            check_negative_count([example.class_name for example in held_out], class_names, false_alarm_rate)
            return self.calibrate(self.learn(examples, validate=validate), held_out, false_alarm_rate)
        if note := self.describe().get("note"):
            warnings.warn(note, MasklikeWarning, stacklevel=3)
        if not self._method.takes_negatives and any(example.negative for example in examples):
            raise InputError(f"{self.settings.method} takes no negative examples. Use the default method.")
        images, examples_digest = load_labeled_images(examples, self.reading, self._encode_image)
        states, validation = {}, {}
        for name in class_names:
            states[name], validation[name] = fit_class(self._method, images, name, class_names, validate)
        return Concept(
            states=states,
            made_by=self._describe_model(),
            min_score=self._method.min_score,
            examples_digest=examples_digest,
            instances_digest=hashlib.sha256("".join(x.instances_digest for x in images).encode()).hexdigest(),
            read_with=adopt_example_axis(examples, self.reading).display_options,
            state_version=self._method.state_version,
            class_definitions=merge_class_definitions(examples),
            validation={name: result for name, result in validation.items() if result},
        )

    @inference_context()
    def validate_concept(self, concept: Concept, examples: Sequence[Example]) -> dict[str, ClassReport]:
        """Run the validation that `learn(examples, validate=False)` skipped, and return it by class."""
        self.check_concept(concept)
        method, states = self._fitted[concept]
        examples, _ = split_negatives(check_examples(examples, self.reading), None)
        images, _ = load_labeled_images(examples, self.reading, self._encode_image)
        return {
            name: validate_class(method, select_references(images, name, concept.classes), state)
            for name, state in states.items()
        }

    @inference_context()
    def cache_features(self, examples: Sequence[Example]) -> None:
        """Run the encoder on the examples ahead of `learn`, which then finds its outputs in the cache."""
        class_names = get_class_names(examples := check_examples(examples, self.reading))
        images, _ = load_labeled_images(examples, self.reading, self._encode_image)
        for name in class_names:
            used = select_references(images, name, class_names)
            self._method.encode_references([reference for _, reference in used])

    @inference_context()
    def segment(
        self,
        image: ImageLike,
        concept: Concept,
        *,
        min_score: float | None = None,
        overlap: bool = False,
        tile: bool = True,
        min_area: int | None = None,
        max_area: int | None = None,
        max_instances: int | None = None,
        exclude_border: bool = False,
        pixel_size: float | None = None,
        object_size: float | None = None,
    ) -> Result:
        """Segment the concept's classes in one image.

        Args:
            image: A path, a PIL image, or an (H, W) or (H, W, C) array.
            concept: From `learn` or `Concept.load`.
            min_score: A class with a lower score has no instances. 0 forces a mask; None uses the concept's.
            overlap: Let classes share pixels, as a part and its whole do.
            tile: Search a large image in tiles if the examples' instances are small.
            min_area: Drop instances with fewer pixels. None drops only slivers, and 0 nothing.
            max_area: Drop instances with more pixels.
            max_instances: Keep only this many of each class, those with the highest scores.
            exclude_border: Drop instances that touch the image's border.
            pixel_size: The image's pixel size in millimeters, instead of that in its metadata.
            object_size: An instance's diameter in this image's pixels. Overrides any pixel size.

        Returns:
            The score of each class and its instances, on the upright image's (H, W) pixel grid.

        Raises:
            MasklikeError: The image is unreadable, or the concept was learned with other settings.
        """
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
        if (raster := open_raster(image, self.reading)) and raster.is_large:
            return self._segment_raster(image, raster, concept, options)
        return self._segment_image(image, concept, options)[0]

    def track_objects(
        self,
        frames: SequenceLike,
        keyframes: Mapping[int, MaskLike] | None = None,
        *,
        concept: Concept | None = None,
        class_names: Mapping[int, str] | None = None,
        min_score: float | None = None,
        is_volume: bool | None = None,
        spacing_zyx: Sequence[float] | None = None,
        start: int = 0,
        stop: int | None = None,
        state_directory: str | os.PathLike[str] | None = None,
        on_progress: Callable[[int], None] | None = None,
    ) -> Generator[Result]:
        """Follow objects through a video or a volume, from keyframes or from a concept.

        Args:
            frames: A list or directory of images, an (N, H, W) or (N, H, W, C) array, a video or a volume.
            keyframes: (H, W) integer labels, or their path, by frame index. 0 is background, and each other
                value is one object's `track_id`. An object that a keyframe lacks is absent in that frame.
            concept: Instead of keyframes: detect its classes in every frame, and number the objects from 1.
            class_names: With keyframes, the class of each `track_id`. The default is "object".
            min_score: With a concept, as in `segment`.
            is_volume: Whether the frames are slices, in which structures end instead of being occluded.
                None selects True for a volume file only.
            spacing_zyx: A volume's distances between slices, rows and columns, instead of the file's.
            start: The first frame to yield. The results equal those of a whole run.
            stop: The frame after the last one to yield.
            state_directory: Stores checkpoints, from which the same call resumes with identical results.
                Delete it when the frames change.
            on_progress: Called with a frame's index after each step, including those of backward passes.

        Returns:
            A lazy iterator of one result per frame, in frame order. Each instance has a `track_id`.

        Raises:
            MasklikeError: A frame or keyframe is unreadable or has another size, or an index is out of range.
        """
        if (keyframes is None) == (concept is None):
            raise InputError("track_objects takes either keyframes={index: labels} or concept=. Give one.")
        sequence = open_sequence(frames, self.reading)
        tracker = Tracker(
            frames=sequence,
            is_volume=sequence.is_volume if is_volume is None else is_volume,
            spacing_zyx=sequence.spacing_zyx if spacing_zyx is None else spacing_zyx,
            start=start,
            stop=len(sequence) if stop is None else stop,
            state_directory=Path(state_directory) if state_directory else None,
            on_progress=on_progress,
        )
        if keyframes is not None:
            checked = Keyframes(keyframes, sequence, class_names or {})
            return tracker.track_keyframes(checked, self._tracking_decoder)
        concept, options = cast(Concept, concept), SegmentOptions(min_score=min_score)
        self.check_concept(concept)
        detect_objects = partial(self.segment, concept=concept, min_score=min_score)
        return tracker.track_detections(detect_objects, (concept.fingerprint, concept.min_score, options))

    @inference_context()
    def explain(self, image: ImageLike, concept: Concept, *, tile: bool = True) -> Image.Image:
        """Draw each of the method's stages on one image with `min_score=0`. See `segment`."""
        options = SegmentOptions(min_score=0, overlap=True, tile=tile)
        result, predictions, encoded = self._segment_image(image, concept, options)
        stages = {
            name: {title: values.float().numpy() for title, values in prediction.stages.items()}
            for name, prediction in predictions.items()
        }
        return draw_stages(encoded.pixels, stages, result)

    @inference_context()
    def prompt(
        self,
        image: ImageLike,
        *,
        box: Sequence[float] | None = None,
        clicks: Points = (),
        background_clicks: Points = (),
    ) -> NDArray[np.bool_]:
        """Return SAM's (H, W) mask for a box or clicks, which is the mask of an `Example` with them."""
        encoded = self._encode_image(read_image(image, self.reading))
        return predict_prompted_mask(encoded, box, clicks, background_clicks)

    @inference_context()
    def show(self, examples: Sequence[Example]) -> Image.Image:
        """Draw a contact sheet of up to 48 examples, with their masks as read or predicted by SAM."""
        examples = check_examples(examples, self.reading)
        shown = sorted(examples, key=lambda example: example.negative)[:MAX_SHOWN_EXAMPLES]
        images, _ = load_labeled_images(shown, self.reading, self._encode_image)
        return draw_contact_sheet(
            [tile for image in images for tile in image.draw_masks(get_class_names(examples))]
        )

    def calibrate(
        self, concept: Concept, negatives: Sequence[ImageLike | Example], false_alarm_rate: float
    ) -> Concept:
        """Set a concept's threshold from images that do not contain its classes.

        Args:
            concept: The concept to calibrate.
            negatives: Typical images that it was not learned from. An `Example` counts only for its class.
            false_alarm_rate: The fraction of such images that may pass. 1 in n needs n - 1 images or more.

        Returns:
            A copy of the concept with the new `min_score`.

        Raises:
            MasklikeError: Too few of the negatives are readable for this rate.
        """
        self.check_concept(concept)
        named = [
            (negative.class_name, negative.image) if isinstance(negative, Example) else ("", negative)
            for negative in _check_sequence(negatives)
        ]
        check_negative_count([name for name, _ in named], concept.classes, false_alarm_rate)
        scores = self._map_images(lambda pair: self.segment(pair[1], concept, min_score=1).scores, named)
        named_scores = [(named[index][0], class_scores) for index, class_scores in scores.items()]
        return replace(
            concept, min_score=compute_shared_threshold(named_scores, concept.classes, false_alarm_rate)
        )

    def suggest(
        self, images: Sequence[ImageLike], count: int, *, concept: Concept | None = None
    ) -> list[int]:
        """Select the images to label next.

        Args:
            images: Up to 5,000. Unreadable ones are skipped with a warning.
            count: How many to select.
            concept: If given, select the images whose labels would add most to its examples.

        Returns:
            Indices into `images`: each one best represents those that nothing before it does.
        """
        if count < 1 or len(_check_sequence(images)) > MAX_SUGGESTION_CANDIDATES:
            raise InputError(f"Give a count of 1 or more, and {MAX_SUGGESTION_CANDIDATES:,} images at most.")

        describe_image = describe_scene
        if concept is not None:
            self.check_concept(concept)
            describe_image = partial(describe_matches, *self._fitted[concept])

        @inference_context()
        def describe_source_image(image: ImageLike) -> tuple[torch.Tensor, float]:
            return describe_image(self._encode_image(read_image(image, self.reading, min_side=MAX_MAP_SIDE)))

        if not (outputs := self._map_images(describe_source_image, images)):
            return []
        indices, (descriptors, similarities) = list(outputs), zip(*outputs.values(), strict=True)
        rows = select_representatives(torch.stack(descriptors), count, torch.tensor(similarities))
        return [indices[row] for row in rows]

    def check_concept(self, concept: Concept) -> None:
        """Raise `InputError` unless the concept was learned with this method and these networks."""
        if not isinstance(concept, Concept):
            raise InputError("segment takes an image and then a concept. Get one from learn or Concept.load.")
        if concept in self._fitted:
            return
        is_newer = concept.state_version > self._method.state_version
        if is_newer and concept.made_by.get("method") == self.settings.method:
            raise InputError(
                f"This concept has state version {concept.state_version} of {self.settings.method}, and this "
                f"masklike reads up to version {self._method.state_version}. Upgrade masklike to use it."
            )
        model = self._describe_model()
        options = concept.made_by.get("options", {})  # These apply, unless the user set others.
        model["options"] = {
            key: model["options"][key] if key in self.settings.options else value
            for key, value in options.items()
        }
        for name, expected in model.items():
            if (actual := concept.made_by.get(name)) != expected:
                raise InputError(
                    f"This concept was learned with the {name} {actual!r}, and this run uses {expected!r}. "
                    f"Choose the concept's {name}, or learn it again from its examples."
                )
        for name in concept.read_with.keys() - self.reading.display_options.keys():
            option = f"{format_option_name(name)} {concept.read_with[name]}"
            warnings.warn(
                f"This concept was learned with {option}, not set here.", MasklikeWarning, stacklevel=5
            )
        states = {
            name: {key: torch.tensor(array) for key, array in state.items()}
            for name, state in concept.states.items()
        }
        self._fitted[concept] = restore_method(self.settings.method, options), states

    def describe(self) -> dict[str, Any]:
        """Return the method, networks and hardware in use, as JSON-serializable values."""
        encoder, runtime = self.networks[0], self.networks[0].runtime
        description = {**self._describe_model(), "runtime": runtime.name, "precision": runtime.precision}
        description["device"] = str(runtime.device)
        if self.settings.method == "insid3" and (family := encoder.checkpoint.family) != "dinov3":
            description["note"] = f"INSID3 was published on DINOv3; this run uses {family}"
        return description

    @cached_property
    def _tracking_decoder(self) -> MaskDecoder:
        return open_tracking_decoder(self.settings, self.networks[1])

    def _segment_image(
        self, source: ImageLike, concept: Concept, options: SegmentOptions
    ) -> tuple[Result, dict[str, Prediction], EncodedImage]:
        self.check_concept(concept)
        min_score = concept.min_score if options.min_score is None else options.min_score
        image = self._encode_image(read_image(source, self.reading, min_side=MAX_MAP_SIDE))
        image = replace(
            image,
            allows_tiles=options.tile,
            pixel_size=options.pixel_size or image.pixel_size,
            is_pixel_size_explicit=options.pixel_size is not None,
            object_size=options.object_size,
        )
        method, states = self._fitted[concept]
        predictions = predict_classes(method, image, states, min_score)
        scores = {name: prediction.presence for name, prediction in predictions.items()}
        present = {name: predictions[name] for name, score in scores.items() if score >= min_score}
        instances = extract_instances(present, image.size_hw, options.overlap)
        if raster := open_raster(source, self.reading):
            with translate_read_errors(describe_source(source)):
                instances = remove_nodata(instances, raster.read_nodata_mask(raster.box))
        instances = select_instances(instances, options, self._method.removes_slivers)
        preview = image.resize_pixels(image.get_scaled_size(min(PREVIEW_SIDE, max(image.size_hw))))
        return Result(image.size_hw, scores, instances, preview.numpy()), predictions, image

    def _segment_raster(
        self, source: ImageLike, raster: Raster, concept: Concept, options: SegmentOptions
    ) -> Result:
        self.check_concept(concept)
        method, states = self._fitted[concept]
        scores, instances = segment_blocks(
            method,
            raster,
            describe_source(source),
            states,
            options,
            concept.min_score if options.min_score is None else options.min_score,
            lambda pixels: EncodedImage.from_pixels(pixels, *self.networks),
        )
        instances = select_instances(instances, options, self._method.removes_slivers)
        overview = read_image(source, self.reading, min_side=PREVIEW_SIDE).pixels
        return Result(raster.size_hw, scores, instances, downscale_image(overview, PREVIEW_SIDE))

    def _map_images[T](self, function: Callable[[Any], T], images: Sequence[Any]) -> dict[int, T]:
        """Apply `function` in threads, and return its output for each readable image by index."""
        context = copy_context()  # Holds the caller's cancellation event.

        def process_image(image: Any) -> T | None:
            context.copy().run(raise_if_cancelled)
            return skip_input_errors(function)(image)

        with ThreadPoolExecutor(self.workers) as pool:
            outputs = enumerate(pool.map(process_image, images))
            return {index: output for index, output in outputs if output is not None}

    def _encode_image(self, decoded: DecodedImage) -> EncodedImage:
        """Attach the networks. A large image's pixels are dropped, and read again on demand."""
        image, source = EncodedImage.from_pixels(decoded.pixels, *self.networks), decoded.source
        if decoded.spacing_xy_mm:
            image = replace(image, pixel_size=math.sqrt(math.prod(decoded.spacing_xy_mm)))
        if image.pixels.shape[:2] == decoded.size_hw or source is None:
            return image
        return replace(
            image, size_hw=decoded.size_hw, load_full_pixels=lambda: read_image(source, self.reading).pixels
        )

    def _describe_model(self) -> dict[str, Any]:
        """Return the value of `Concept.made_by`."""
        return {
            "preset": self.settings.preset,
            "method": self.settings.method,
            "options": {name: value for name, value in asdict(self._method).items() if name != "diagnose"},
            "encoder": self.networks[0].identity,
            "decoder": self.networks[1].identity,
        }


def _check_sequence[T](images: Sequence[T]) -> Sequence[T]:
    if isinstance(images, str) or not isinstance(images, Sequence | np.ndarray):
        raise InputError("Give a list of images, such as sorted(Path('photos').glob('*.jpg')).")
    return images
