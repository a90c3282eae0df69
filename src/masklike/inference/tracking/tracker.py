"""Turn passes over a sequence into one result per frame, in frame order."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path

from masklike.core.errors import InputError
from masklike.core.result import Instance, Result
from masklike.inference.tracking.diffusion import diffuse_keyframes
from masklike.inference.tracking.journal import Journal, open_journal
from masklike.inference.tracking.keyframes import Keyframes
from masklike.inference.tracking.linking import LinkedTracks
from masklike.inference.tracking.memory_predictor import MemoryPredictor
from masklike.inference.tracking.merging import merge_frame, merge_slice
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.prompt_predictor import PromptPredictor
from masklike.inference.tracking.propagation import Propagation
from masklike.inference.tracking.spans import Span, split_into_spans
from masklike.inference.tracking.tracks import Observation, Pixels, Predictor
from masklike.io.images import DecodedImage
from masklike.io.sequences import FrameSequence
from masklike.models.decoder import MaskDecoder
from masklike.models.video_decoder import VideoDecoder

TRACKER_VERSION = 3  # Increment when results or checkpoints change: journals are keyed by it.


@dataclass(frozen=True, kw_only=True)
class Tracker:
    """One call of `Segmenter.track_objects`, which documents the fields."""

    frames: FrameSequence
    is_volume: bool
    spacing_zyx: Sequence[float] | None
    start: int
    stop: int
    state_directory: Path | None
    on_progress: Callable[[int], None] | None

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.stop <= len(self.frames):
            raise InputError(
                f"start is {self.start}, stop is {self.stop}. Give 0 <= start <= stop <= {len(self.frames)}."
            )
        spacing = self.spacing_zyx
        if spacing is not None and (
            len(spacing) != 3 or not all(0 < each < float("inf") for each in spacing)
        ):
            raise InputError(f"spacing_zyx is {spacing}. Give three positive numbers.")

    def track_keyframes(self, keyframes: Keyframes, decoder: MaskDecoder) -> Generator[Result]:
        """Propagate the keyframes' objects through the spans that contain requested frames."""
        class_names = list(dict.fromkeys(keyframes.class_names.values()))
        with open_journal(self.state_directory, self.on_progress) as journal:
            for span in split_into_spans(keyframes.indices, len(self.frames)):
                requested = range(max(span.frames.start, self.start), min(span.frames.stop, self.stop))
                for instances in self._track_span(span, requested, keyframes, decoder, journal):
                    yield self._create_result(instances, class_names)
                if span.next_keyframe is not None and self.start <= span.next_keyframe < self.stop:
                    yield self._create_result(keyframes.read_instances(span.next_keyframe), class_names)

    def track_detections(
        self, detect_objects: Callable[[DecodedImage], Result], identity: object
    ) -> Generator[Result]:
        """Detect objects in every frame and link them. `identity` describes `detect_objects`."""

        def advance_tracks(tracks: LinkedTracks, index: int) -> Result:
            motion = Motion(self._read_pixels(max(0, index - 1)), self._read_pixels(index))
            result = detect_objects(self._read_frame(index))
            instances = tracks.link_detections(result.instances, motion, self.is_volume)
            return Result(result.size_hw, dict(result.scores), tuple(instances))

        with open_journal(self.state_directory, self.on_progress) as journal:
            key, indices = self._compute_key(0, identity), range(len(self.frames))
            yield from islice(
                journal.run_pass(key, indices, LinkedTracks, advance_tracks), self.start, self.stop
            )

    def _track_span(
        self, span: Span, requested: range, keyframes: Keyframes, decoder: MaskDecoder, journal: Journal
    ) -> Iterable[list[Instance]]:
        """Yield the objects of a span's requested frames. The backward pass finishes first."""
        if not requested:
            return
        first, last = span.previous_keyframe, span.next_keyframe
        passes: list[Iterable[list[Observation]]] = []
        if last is not None:
            key, backward = self._start_pass(last, span.frames[::-1], keyframes, decoder, journal)
            deque(islice(backward, last - requested.start), maxlen=0)
            passes.append(journal.read_row(key, index) for index in requested)
        if first is not None:
            _, forward = self._start_pass(first, span.frames, keyframes, decoder, journal)
            passes.append(islice(forward, requested.start - first - 1, requested.stop - first - 1))
        if self.is_volume:
            instances = {
                index: keyframes.read_instances(index) for index in (first, last) if index is not None
            }
            diffusions = diffuse_keyframes(span, instances, self._read_pixels, self._depth_ratio)
        for index, *observations in zip(requested, *passes, strict=True):
            weights = [1.0] if first is None or last is None else [index - first, last - index]
            weighted = [
                (each, weight / sum(weights)) for each, weight in zip(observations, weights, strict=True)
            ]
            yield merge_slice(weighted, diffusions, index) if self.is_volume else merge_frame(weighted)

    def _start_pass(
        self, origin: int, indices: range, keyframes: Keyframes, decoder: MaskDecoder, journal: Journal
    ) -> tuple[str, Iterator[list[Observation]]]:
        """Return the journal key and the lazy outputs of the pass from one keyframe."""
        create_predictor = partial(self._create_predictor, decoder)
        propagation = Propagation(
            self._read_pixels,
            create_predictor,
            keyframes,
            origin,
            indices.step,
            self.is_volume,
            self._depth_ratio,
        )
        inputs = [
            (
                index,
                keyframes.digests[index],
                [keyframes.class_names[x] for x in sorted(keyframes.track_ids[index])],
            )
            for index in (origin, *propagation.neighbors)
            if index is not None
        ]
        key = self._compute_key(origin, (indices, inputs, decoder.identity, decoder.runtime.name))
        return key, journal.run_pass(key, indices, propagation.create_tracks, propagation.advance_tracks)

    def _create_predictor(self, decoder: MaskDecoder, object_count: int) -> Predictor:
        if isinstance(decoder, VideoDecoder):
            return MemoryPredictor(decoder, self._read_pixels, object_count)
        return PromptPredictor(decoder)

    def _create_result(self, instances: list[Instance], class_names: list[str]) -> Result:
        instances = sorted(instances, key=lambda instance: -instance.score)
        scores = dict.fromkeys(class_names, 0.0) | {each.class_name: each.score for each in instances[::-1]}
        return Result(self.frames.size_hw, scores, tuple(instances))

    def _compute_key(self, first_index: int, inputs: object) -> str:
        """Identify a pass by its inputs and by the pixels of its first frame."""
        sequence = len(self.frames), self.frames.size_hw, self.is_volume, self.spacing_zyx
        digest = hashlib.sha256(ascii((TRACKER_VERSION, sequence, inputs)).encode())
        digest.update(self._read_pixels(first_index).tobytes())
        return digest.hexdigest()[:32]

    @property
    def _depth_ratio(self) -> float:
        """The distance between slices in pixels, which is 1 if it is unknown."""
        depth, height, width = (1, 1, 1) if self.spacing_zyx is None else self.spacing_zyx
        return depth / math.sqrt(height * width)

    @cached_property
    def _read_frame(self) -> Callable[[int], DecodedImage]:
        return lru_cache(maxsize=3)(self.frames.__getitem__)

    def _read_pixels(self, index: int) -> Pixels:
        return self._read_frame(index).pixels
