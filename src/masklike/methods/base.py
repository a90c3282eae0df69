"""The interface that every method implements, and the values that it exchanges."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from masklike.core.errors import InputError
from masklike.core.validation import ClassValidation
from masklike.methods.encoded_image import Box, EncodedImage
from masklike.ops.channels import diagnose_channels, draw_channel_mask, shuffle_per_patch, trim_channels
from masklike.ops.maps import compute_bounding_boxes, compute_coverage

State = Mapping[str, Tensor]  # What a method keeps of one class's references. Concept files store its keys.


@dataclass(frozen=True, eq=False)
class Reference:
    """An example image with its labels for one class."""

    image: EncodedImage
    mask: Tensor  # (H, W) bool foreground. All False in a negative image.
    negative_mask: Tensor | None = None  # (H, W) bool: regions labeled as not belonging to the class.
    is_partial: bool = False  # Labeled by a box or clicks, so other instances may be unlabeled.
    instance_labels: Tensor | None = None  # (H, W) int32, 0 outside `mask`. Default: its connected regions.
    other_classes_mask: Tensor | None = None  # (H, W) bool: outside `mask`, and labeled as another class.

    @cached_property
    def box(self) -> Box | None:
        """The bounding box of `mask`; None in a negative image."""
        if not self.mask.any():
            return None
        left, top, right, bottom = map(int, compute_bounding_boxes(self.mask).tolist())
        return left, top, right + 1, bottom + 1

    @cached_property
    def coarse(self) -> Reference:
        """The same labels on `image.coarse`."""
        return replace(self, image=self.image.coarse)

    @cached_property
    def is_negative_image(self) -> bool:
        """Whether every pixel is labeled as not belonging to the class."""
        return not self.box and self.negative_mask is not None and bool(self.negative_mask.all())


@dataclass(frozen=True, eq=False)
class ScoreMaps:
    """The output of `Method.score_image`. Methods subclass it to pass more values to `predict_masks`."""

    presence: float  # In [0, 1]: whether the class occurs in the image.
    similarity: Tensor  # (h, w) cosine similarity to the references.
    foreground_score: Tensor  # (h, w): the map from which the masks are derived.


@dataclass(frozen=True, eq=False)
class Prediction:
    """The output of `Method.predict_masks`. Each map spans the whole image, at any resolution."""

    logits: Tensor  # (h, w); positive inside.
    presence: float
    stages: Mapping[str, Tensor] = field(default_factory=dict)  # To draw, by title: maps, or (K, 2) "points".
    priority: Tensor | None = None  # (h, w): decides overlaps between classes. Default: `logits`.
    confidence: Tensor | None = None  # (h, w): its maximum is an instance's score. Default: `presence`.
    markers: Tensor | None = None  # (h, w) int: watershed-style seeds of touching instances; 0 elsewhere.
    labels: np.ndarray | None = None  # (h, w) int32: the final instances, instead of `markers`.
    instance_scores: np.ndarray | None = None  # By value of `labels`, instead of `confidence`.

    @classmethod
    def create_empty(cls, presence: float = 0.0) -> Prediction:
        """Create a prediction with no foreground."""
        return cls(-torch.ones(1, 1), presence)


@dataclass(frozen=True, kw_only=True)
class Method[Scores: ScoreMaps](ABC):
    """A segmentation algorithm. Its fields are the `--set` options; those here are NubbleDrop's."""

    drop: float = 0.0  # The fraction of channels zeroed at random, the same in references and queries.
    drop_scope: Literal["image", "patch"] = "image"  # One set of channels, or another at each patch.
    seed: int = 0
    trim: int = 0  # How many of each patch's largest channels are zeroed.
    diagnose: bool = False  # Report which of the paper's three warning signs each reference shows.

    # Increment when the options or the state's keys, shapes or meaning change. Keep reading earlier versions.
    state_version: ClassVar[int] = 2
    min_score: ClassVar[float] = 0.0  # The default presence threshold. Published methods have none.
    takes_negatives: ClassVar[bool] = False
    removes_slivers: ClassVar[bool] = False  # Published methods keep their masks as they are.

    def __post_init__(self) -> None:
        self.check_range("drop", 0, 0.99)
        self.check_range("seed", 0, 2**63)
        self.check_range("trim", 0, 2**16)

    @abstractmethod
    def fit(self, references: Sequence[Reference]) -> State:
        """Reduce one class's references to tensors."""

    @abstractmethod
    def score_image(self, image: EncodedImage, state: State) -> Scores:
        """Compute the class's presence score and coarse maps, without decoding masks."""

    @abstractmethod
    def predict_masks(self, image: EncodedImage, scores: Scores, state: State) -> Prediction:
        """Segment the class. Called only if `scores.presence` reaches the threshold."""

    def score_coarse_pass(self, image: EncodedImage, states: Mapping[str, State]) -> dict[str, Scores] | None:
        """Return each class's scores from a cheaper pass, or None if `score_image` has to decide."""
        return None

    def get_tile_side(self, image: EncodedImage, state: State) -> int:
        """Return the side in pixels of the tiles in which large images are searched, or 0 for no tiling."""
        return 0

    def is_scale_known(self, image: EncodedImage, state: State) -> bool:
        """Return whether the tile side follows from a known pixel or object size, and needs no probe."""
        return False

    def find_salient_regions(self, image: EncodedImage, state: State) -> Tensor | None:
        """Return an (h, w) map, computed without a network, that reaches 1 on instances like the references'.

        Tiles in which it stays under 1 are searched last, until a round of them has no match.
        """
        return None

    def refine_stitched_tiles(self, prediction: Prediction) -> Prediction:
        """Post-process the prediction that was stitched from an image's tiles."""
        return prediction

    def encode_references(self, references: Sequence[Reference]) -> None:
        """Run the encoder on what `fit` needs, so that its outputs are cached."""
        for reference in references:
            _ = reference.image.features

    def cross_validate(self, references: Sequence[Reference], state: State) -> ClassValidation | None:
        """Return how well the references predict each other, or None if that cannot be measured."""
        return None

    def validate_references(self, references: Sequence[Reference], state: State) -> Iterator[tuple[int, str]]:
        """Yield the index of each suspect reference and a warning that completes "The example ..."."""
        for index, reference in enumerate(references):
            if self.diagnose and reference.box is not None:
                features = reference.image.features.raw
                is_foreground = compute_coverage(reference.mask, features.shape[:2]).flatten() > 0
                signs = diagnose_channels(features.flatten(0, 1), is_foreground)
                yield index, f"shows these of NubbleDrop's signs: {', '.join(signs) or 'none'}."

    def draw_channel_mask(self, references: Sequence[Reference], channel_count: int) -> Tensor:
        """Draw the (C,) 0/1 mask of kept channels, seeded by `seed` and the references' masks."""
        digest = sum(zlib.crc32(reference.mask.contiguous().numpy().data) for reference in references)
        return draw_channel_mask(channel_count, self.drop, [self.seed, digest])

    def drop_channels(self, features: Tensor, channel_mask: Tensor) -> Tensor:
        """Apply `trim` and `drop` to (..., h, w, C) grids, or to vectors that have no position."""
        trimmed = trim_channels(features, self.trim)
        if self.drop and self.drop_scope == "patch" and features.ndim >= 3:
            channel_mask = shuffle_per_patch(channel_mask, features.shape[-3:-1])
        return trimmed * channel_mask if self.drop else trimmed

    def check_range(self, option: str, low: float, high: float) -> None:
        """Raise `InputError` unless the option is in [low, high]."""
        if not low <= getattr(self, option) <= high:
            raise InputError(f"{option} is {getattr(self, option)}. Choose a value from {low} to {high}.")


def get_max_similarity(similarity: Tensor) -> float:
    """Return the highest cosine, clipped to [0, 1]: the presence score of methods that define none."""
    return float(similarity.max().clamp(0, 1))
