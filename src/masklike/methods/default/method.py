"""The default method: classify patches and let candidate masks vote, or hand over to the pixel head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar
from weakref import WeakKeyDictionary

from torch import Tensor

from masklike.core.validation import ClassValidation
from masklike.methods.base import Method, Prediction, Reference, State
from masklike.methods.default import cascade
from masklike.methods.default.anomaly import (
    compute_anomaly_logits,
    fit_anomaly_model,
    is_anomaly_model,
    score_anomalies,
)
from masklike.methods.default.instances import estimate_instance_area, split_instances
from masklike.methods.default.negatives import calibrate_on_negatives
from masklike.methods.default.patch_classifier import (
    PatchScores,
    compute_patch_scores,
    fit_patch_classifier,
)
from masklike.methods.default.pixel_head.fitting import fit_pixel_path
from masklike.methods.default.pixel_head.prediction import (
    PixelScores,
    predict_instances,
    score_windows,
)
from masklike.methods.default.presence import compute_contrast_logit, compute_presence, compute_statistics
from masklike.methods.default.region_filters import filter_low_confidence_regions, remove_small_regions
from masklike.methods.default.saliency import compute_saliency, measure_saliency
from masklike.methods.default.samples import ReferenceSample, sample_references
from masklike.methods.default.scale import get_magnification, measure_image_sizes, measure_physical_sizes
from masklike.methods.default.validation import (
    cross_validate_references,
    find_suspect_references,
)
from masklike.methods.default.views import compute_tile_side, measure_instances
from masklike.methods.default.voting import propose_sam_masks, propose_threshold_masks, vote_on_masks
from masklike.methods.encoded_image import EncodedImage
from masklike.ops.features import l2_normalize
from masklike.ops.maps import compute_peak
from masklike.ops.upsampling import (
    UPSAMPLING_FACTOR,
    convert_to_lab,
    upsample_bilinear,
    upsample_joint_bilateral,
)

PRIORITY_SCORE_WEIGHT = 0.2
_LAB_CACHE: WeakKeyDictionary[EncodedImage, Tensor] = WeakKeyDictionary()  # Shared by the classes.


@dataclass(frozen=True, kw_only=True)
class MaskLike(Method[PatchScores]):
    """Maps are g x g patches or G x G = 6g x 6g pixels. Setting an option to False disables its stage."""

    views: bool = True  # Also fit on mirrored and magnified references.
    early_layers: bool = True  # Fit discriminants on two earlier layers as well as the last.
    neighbours: bool = True  # Blend in a nearest-neighbor classifier.
    gate: bool = True  # Lower the score of patches unlike both foreground and background.
    colour: bool = True  # Upsample along color edges.
    levels: bool = True  # Propose masks at many thresholds instead of one.
    sam: bool = True  # Propose SAM's masks.
    tiles: bool = True  # Search in tiles if the instances are small.
    saliency: bool = True  # Skip tiles in which nothing stands out, once several of them were empty.
    cascade: bool = True  # Use smaller network inputs where wide instances allow it.
    pixel_head: bool = True  # Use the pixel path if it validates better than the patch path.

    min_score: ClassVar[float] = 0.5
    takes_negatives: ClassVar[bool] = True
    removes_slivers: ClassVar[bool] = True

    def fit(self, references: Sequence[Reference]) -> State:
        channel_mask = self._draw_mask(references)
        if not any(reference.box for reference in references):
            anomaly_model = fit_anomaly_model(
                self.sample_references(references, channel_mask, self.views),
                partial(self._extract_reference_features, references, channel_mask),
            )
            return {"kept": channel_mask, **anomaly_model, **measure_image_sizes(references)}
        state = self.pixel_head and fit_pixel_path(self, references, channel_mask)
        if not state:
            selected, augment = self._select_references(references)
            state = self.fit_classifier(selected, channel_mask, augment)
            state = {**state, **measure_saliency(references, state)}
        return {**state, **measure_physical_sizes(references)}

    def score_image(self, image: EncodedImage, state: State) -> PatchScores:
        if uses_pixel_head(state):
            return score_windows(self, image, state, get_magnification(image, state))
        features = self.extract_features(image, state["kept"])
        if is_anomaly_model(state):
            return score_anomalies(features, state)
        return self.score_patches(features, state, image.encoder.baseline_similarity)

    def score_coarse_pass(
        self, image: EncodedImage, states: Mapping[str, State]
    ) -> dict[str, PatchScores] | None:
        if not self.cascade or len(states) > cascade.MAX_CLASS_COUNT:
            return None
        if any(
            uses_pixel_head(state) or not cascade.allows_coarse_pass(image, state)
            for state in states.values()
        ):
            return None
        scores = {name: self.score_image(image.coarse, state) for name, state in states.items()}
        if not all(cascade.is_decisive(class_scores, self.sam) for class_scores in scores.values()):
            return None
        scale = image.encoder.side / image.coarse.encoder.side
        return {
            name: cascade.upsample_coarse_scores(class_scores, scale) for name, class_scores in scores.items()
        }

    def predict_masks(self, image: EncodedImage, scores: PatchScores, state: State) -> Prediction:
        if isinstance(scores, PixelScores):
            return predict_instances(image, scores, state)
        if scores.is_coarse and scores.presence < cascade.UNDECIDED_PRESENCE[0]:  # A low `min_score`.
            scores = replace(self.score_image(image, state), presence=scores.presence)
        if scores.is_coarse:
            image = cascade.limit_decoder_side(image, cascade.MAX_DECODER_SIDE)
        prediction = self.predict_regions(image, scores, self.sam)
        if is_anomaly_model(state):  # It has no instance size, and its normal regions can score high.
            logits = filter_low_confidence_regions(prediction.logits, upsample_bilinear(scores.confidence))
            return replace(prediction, logits=remove_small_regions(logits, math.inf))
        instance_area = estimate_instance_area(prediction.logits, image.size_hw, state)
        logits = remove_small_regions(prediction.logits, instance_area)
        if self.cascade and not self.sam:  # Otherwise SAM has already encoded the image.
            image = cascade.reduce_for_splitting(image, instance_area / logits.numel())
        markers = split_instances(logits > 0, image, state, instance_area)
        return replace(prediction, logits=logits, markers=markers)

    def predict_regions(self, image: EncodedImage, scores: PatchScores, use_sam: bool) -> Prediction:
        """Turn patch scores into the (G, G) logits of the foreground, not yet split into instances."""
        foreground_score = self.upsample_scores(image, scores.foreground_score)  # (G, G)
        normalized_score = foreground_score / max(compute_peak(scores.foreground_score), 1e-6)
        confidence = upsample_bilinear(scores.confidence)
        # Each class's score is relative to its own background, whereas similarities are comparable.
        priority = upsample_bilinear(scores.similarity) + PRIORITY_SCORE_WEIGHT * foreground_score

        proposals = [propose_threshold_masks(normalized_score, self.levels)]
        proposals += propose_sam_masks(image, normalized_score) if use_sam else []
        votes = vote_on_masks(proposals, normalized_score)  # (G, G)

        stages = {
            "similarity": scores.similarity,
            "foreground score": scores.foreground_score,
            "upsampled score": normalized_score,
            "votes": votes,
        }
        return Prediction(votes, scores.presence, stages, priority, confidence)

    def get_tile_side(self, image: EncodedImage, state: State) -> int:
        if not self.tiles or uses_pixel_head(state) or is_anomaly_model(state):
            return 0
        if magnification := get_magnification(image, state):
            return compute_tile_side(magnification * float(state["object_width"]), image)
        return int(state["tile_side"])

    def is_scale_known(self, image: EncodedImage, state: State) -> bool:
        return not is_anomaly_model(state) and get_magnification(image, state) is not None

    def find_salient_regions(self, image: EncodedImage, state: State) -> Tensor | None:
        if not (self.saliency and state.get("object_saliency")):
            return None
        saliency = compute_saliency(
            image, (get_magnification(image, state) or 1) * float(state["object_width"])
        )
        return None if saliency is None else saliency / state["object_saliency"]

    def refine_stitched_tiles(self, prediction: Prediction) -> Prediction:
        if prediction.confidence is None:
            return prediction
        logits = filter_low_confidence_regions(prediction.logits, prediction.confidence)
        return replace(prediction, logits=logits)

    def encode_references(self, references: Sequence[Reference]) -> None:
        references, augment = self._select_references(references)
        self.sample_references(references, self._draw_mask(references), augment)

    def cross_validate(self, references: Sequence[Reference], state: State) -> ClassValidation | None:
        if sum(reference.box is not None for reference in references) < 2:
            return None
        if uses_pixel_head(state):
            return ClassValidation(float(state["held_out_iou"]))

        def predict_logits(image: EncodedImage, classifier: State) -> Tensor:
            scores = self.score_image(image, {"kept": state["kept"], **classifier})
            return self.predict_regions(image, scores, use_sam=False).logits

        references, augment = self._select_references(references)
        samples = self.sample_references(references, state["kept"], augment)
        return cross_validate_references(references, samples, predict_logits)

    def validate_references(self, references: Sequence[Reference], state: State) -> Iterator[tuple[int, str]]:
        yield from super().validate_references(references, state)
        if not (uses_pixel_head(state) or is_anomaly_model(state)):  # The pixel path has passed its own.
            yield from find_suspect_references(
                self._select_references(references)[0], state, self.score_image
            )

    def extract_features(self, image: EncodedImage, channel_mask: Tensor) -> Tensor:
        """Return (3, g, g, C) unit features after the channel drop, from three depths or one repeated."""
        layers = image.features.layers.expand(3, -1, -1, -1)
        return l2_normalize(self.drop_channels(layers.float(), channel_mask))

    def sample_references(
        self, references: Sequence[Reference], channel_mask: Tensor, augment: bool
    ) -> list[ReferenceSample]:
        """Sample the patches of each reference and, with `augment`, of further views."""
        return sample_references(
            references, lambda image: self.extract_features(image, channel_mask), augment
        )

    def fit_classifier(
        self, references: Sequence[Reference], channel_mask: Tensor, augment: bool = False
    ) -> State:
        """Fit the patch classifier, adapt its presence threshold to the negatives, and measure instances."""
        samples = self.sample_references(references, channel_mask, augment)
        state = fit_patch_classifier(samples)

        def compute_contrast(features: Tensor, classifier: State) -> float:
            scores = self.score_patches(features, classifier, references[0].image.encoder.baseline_similarity)
            assert scores.statistics
            return compute_contrast_logit(scores.statistics)

        get_features = partial(self._extract_reference_features, references, channel_mask)
        threshold = calibrate_on_negatives(references, samples, state, get_features, compute_contrast)
        return {"kept": channel_mask, **state, **threshold, **measure_instances(references)}

    def score_patches(self, features: Tensor, state: State, baseline_similarity: float) -> PatchScores:
        """Run the patch classifier on (3, g, g, C) unit features."""
        foreground_score, similarity, confidence = compute_patch_scores(
            features, state, baseline_similarity, self.early_layers, self.neighbours, self.gate
        )
        if "whitening" not in state:  # The threshold stored with a state of version 1 refers to this score.
            return PatchScores(compute_peak(confidence), similarity, foreground_score, confidence)
        statistics = compute_statistics(
            features.flatten(1, 2), foreground_score.flatten(), similarity, state, baseline_similarity
        )
        contrast_shift = float(state.get("contrast_offset", 0))
        if "anomaly_weight" in state:
            contrast_shift += float(state["anomaly_weight"]) * compute_peak(
                compute_anomaly_logits(features, state)
            )
        presence = compute_presence(statistics, contrast_shift)
        if state.get("has_negative_regions") and compute_peak(confidence) < 0.5:  # Every patch is rejected.
            presence = min(presence, compute_peak(confidence))
        return PatchScores(presence, similarity, foreground_score, confidence, statistics=statistics)

    def upsample_scores(self, image: EncodedImage, scores: Tensor) -> Tensor:
        """Upsample (g, g) scores to (G, G)."""
        if not self.colour:
            return upsample_bilinear(scores)
        if image not in _LAB_CACHE:
            _LAB_CACHE[image] = convert_to_lab(image.resize_pixels((UPSAMPLING_FACTOR * len(scores),) * 2))
        return upsample_joint_bilateral(scores, _LAB_CACHE[image])

    def _select_references(self, references: Sequence[Reference]) -> tuple[Sequence[Reference], bool]:
        """Return the references to fit on, and whether to augment them."""
        reduced = cascade.reduce_references(references) if self.cascade else None
        return (reduced, False) if reduced else (references, self.views)

    def _extract_reference_features(
        self, references: Sequence[Reference], channel_mask: Tensor, index: int
    ) -> Tensor:
        return self.extract_features(references[index].image, channel_mask)

    def _draw_mask(self, references: Sequence[Reference]) -> Tensor:
        return self.draw_channel_mask(references, references[0].image.features.layers.shape[-1])


def uses_pixel_head(state: State) -> bool:
    """Return whether `fit` chose the pixel path. A state of version 1 never did."""
    return "context_projection" in state
