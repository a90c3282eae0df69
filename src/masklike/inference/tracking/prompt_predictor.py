"""Find objects with a SAM that has no memory modules: move each mask by optical flow, and prompt with it."""

from collections.abc import Sequence

import numpy as np
import torch

from masklike.core.result import Instance
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import compute_iou, pad_box
from masklike.inference.tracking.tracks import Estimate, Pixels, Track
from masklike.inference.tracking.views import View
from masklike.models.protocols import Decoder, Embedding, Prompts
from masklike.ops.maps import compute_distance_transform, find_peak_xy, normalize_xy, resize_array

MIN_AGREEMENT = 0.6  # SAM's mask replaces the moved one from this IoU between them.
MIN_PREDICTED_IOU = 0.7
FLOW_SCORE = 0.5  # Of a moved mask that SAM does not confirm.


class PromptPredictor:
    """Implements `tracks.Predictor`. An object that is lost is not found again."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def add_keyframe(self, pixels: Pixels, tracks: Sequence[Track], instances: Sequence[Instance]) -> None:
        """Do nothing: the previous frame's mask is the only state."""

    def predict_tracks(
        self, pixels: Pixels, motion: Motion, tracks: Sequence[Track]
    ) -> list[Estimate | None]:
        if all(track.missing_count for track in tracks):
            return [None] * len(tracks)
        embedding = self._decoder.embed(torch.tensor(resize_array(pixels, (self._decoder.side,) * 2)))
        return [
            None if track.missing_count else _predict_object(embedding, motion, track) for track in tracks
        ]


def _predict_object(embedding: Embedding, motion: Motion, track: Track) -> Estimate | None:
    moved = motion.warp_instance(track.instance)
    if (expected := moved.to_instance(track.instance, FLOW_SCORE)) is None:
        return None
    height, width = size_hw = expected.size_hw
    point = np.add(
        find_peak_xy(compute_distance_transform(expected.crop), expected.crop.shape), expected.box[:2]
    )
    prompts = Prompts(
        points=normalize_xy(torch.tensor(point).float()[None, None], size_hw),
        boxes=normalize_xy(torch.tensor([expected.box]).float(), size_hw),
    )
    masks = embedding.decode(prompts)
    if (predicted_iou := float(masks.predicted_iou[0, 0])) >= MIN_PREDICTED_IOU:
        logits = masks.logits[0, 0].numpy()
        view = View((0, 0, width, height), len(logits))
        window = view.get_window(pad_box(moved.box, 1, size_hw))
        patch = view.resize_to_frame(logits[window], window)
        instance = patch.to_instance(expected, predicted_iou)
        if instance and compute_iou(instance, expected) >= MIN_AGREEMENT:
            return Estimate(patch, min(predicted_iou, 1))
    return Estimate(moved, FLOW_SCORE)
