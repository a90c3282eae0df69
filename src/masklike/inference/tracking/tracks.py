"""The state of one followed object, and the interface of the predictors that advance it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from masklike.core.result import Instance
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import Patch
from masklike.models.video_decoder import Memory

SIZE_DECAY = 0.95  # Per frame.
type Pixels = NDArray[np.uint8]  # (H, W, 3)


@dataclass(eq=False)
class Track:
    """One object during one pass over the frames. Checkpoints store it."""

    instance: Instance  # In the latest frame in which it was visible.
    keyframe_index: int
    keyframe_instance: Instance
    missing_count: int = 0  # Frames since then.
    size_wh: tuple[float, float] = (0, 0)  # Shrinks slowly, because a part may be hidden.
    keyframe_memories: list[Memory] = field(default_factory=list)
    recent_memories: list[Memory] = field(default_factory=list)  # The latest first.
    overview_memory: Memory | None = None  # Of the keyframe at the scale of a wide search.
    search_count: int = 0
    keyframe_contrast: float = 0.0  # In gray levels; 0 unless the object stands out in a volume.
    drift: float = 0.0  # In a volume, the accumulated uncertainty of its outlines.

    @property
    def reliability(self) -> float:
        """From 1 at the keyframe towards 0."""
        return math.exp(-(self.drift**2))

    def set_instance(self, instance: Instance) -> None:
        """Record that the object is visible."""
        height, width = np.maximum(self.instance.crop.shape, self.size_wh[::-1]) * SIZE_DECAY
        self.instance, self.missing_count, self.size_wh = instance, 0, (float(width), float(height))


@dataclass(frozen=True, eq=False)
class Estimate:
    """A predictor's output for one visible object, before objects compete for pixels."""

    logits: Patch
    score: float
    update_memory: Callable[[Patch], None] | None = None  # Takes the final logits.


@dataclass(frozen=True, eq=False)
class Observation:
    """The output of a pass for one object in one frame."""

    track_id: int | None
    instance: Instance | None  # None if it is not visible.
    reliability: float


class Predictor(Protocol):
    """Finds tracks in the next frame."""

    def add_keyframe(self, pixels: Pixels, tracks: Sequence[Track], instances: Sequence[Instance]) -> None:
        """Give each track its instance in one labeled frame."""

    def predict_tracks(
        self, pixels: Pixels, motion: Motion, tracks: Sequence[Track]
    ) -> list[Estimate | None]:
        """Return each track's estimate, or None if it is not visible."""
