"""Find objects with SAM 2's memory, in magnified crops around their expected positions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.special import expit

from masklike.core.result import Instance
from masklike.inference.tracking.motion import Motion
from masklike.inference.tracking.patches import Patch, crop_mask, get_window, pad_box
from masklike.inference.tracking.refinement import refine_outline
from masklike.inference.tracking.tracks import Estimate, Pixels, Track
from masklike.inference.tracking.views import (
    View,
    assign_views,
    compute_overview,
    compute_region,
    get_region_cells,
    select_overview_tile,
)
from masklike.methods.encoded_image import Box
from masklike.models.decoder import SamEmbedding
from masklike.models.video_decoder import CELL_SIDE, Memory, VideoDecoder, Window
from masklike.ops.maps import resize_array

RECENT_MEMORY_COUNT = 4
MIN_RETURN_LOGIT = 2.0  # For a missing object. Nearer to 0, SAM 2 often takes something else for it.
MAX_SEARCH_COUNT = 2  # Wide searches per frame, on average.
MAX_BORDER_FRACTION = 0.02  # A mask that covers more of a side of its region is truncated.
GROWTH_PER_MISSING_FRAME, MAX_GROWTH = 0.5, 2.5  # Of the region in which a missing object is searched for.


@dataclass(frozen=True, eq=False)
class _Crop:
    """One object's window in an encoded view."""

    pixels: Pixels  # The whole frame.
    view: View
    embedding: SamEmbedding
    window: Window


class MemoryPredictor:
    """Implements `tracks.Predictor`.

    Args:
        decoder: SAM 2 with its memory modules.
        read_pixels: Returns a frame by its index.
        object_count: The number of objects in the pass, which determines their resolution.
    """

    def __init__(
        self, decoder: VideoDecoder, read_pixels: Callable[[int], Pixels], object_count: int
    ) -> None:
        self._decoder, self._read_pixels = decoder, read_pixels
        self._grid_side = decoder.side // CELL_SIDE
        self._region_cells = get_region_cells(object_count, self._grid_side)

    def add_keyframe(self, pixels: Pixels, tracks: Sequence[Track], instances: Sequence[Instance]) -> None:
        regions = [compute_region(each.box, self._region_cells, each.size_hw) for each in instances]
        for index, crop in self._encode_regions(pixels, regions):
            tracks[index].keyframe_memories.append(self._encode_instance(crop, instances[index]))

    def predict_tracks(
        self, pixels: Pixels, motion: Motion, tracks: Sequence[Track]
    ) -> list[Estimate | None]:
        estimates = self._predict_regions(
            pixels, tracks, [self._get_region(track, motion) for track in tracks]
        )
        # Look again where an object extends beyond its region, or where a wide search finds a missing one.
        boxes = {
            index: _find_truncated_box(each.logits, pixels) for index, each in enumerate(estimates) if each
        }
        missing = [index for index, each in enumerate(estimates) if not each and tracks[index].missing_count]
        for index in self._select_searched(missing, tracks):
            boxes[index] = self._search_frame(pixels, tracks[index])
        regions = {
            index: compute_region(box, self._region_cells, pixels.shape[:2], 1, tracks[index].size_wh)
            for index, box in boxes.items()
            if box
        }
        repeated = self._predict_regions(pixels, [tracks[index] for index in regions], list(regions.values()))
        for index, estimate in zip(regions, repeated, strict=True):
            estimates[index] = estimate or estimates[index]
        return estimates

    def _get_region(self, track: Track, motion: Motion) -> Box:
        instance = track.instance
        box = instance.box if track.missing_count else motion.move_box(instance)
        growth = min(1 + GROWTH_PER_MISSING_FRAME * track.missing_count, MAX_GROWTH)
        return compute_region(box, self._region_cells, instance.size_hw, growth, track.size_wh)

    def _predict_regions(
        self, pixels: Pixels, tracks: Sequence[Track], regions: Sequence[Box]
    ) -> list[Estimate | None]:
        estimates: list[Estimate | None] = [None] * len(tracks)
        for index, crop in self._encode_regions(pixels, regions):
            track = tracks[index]
            estimates[index] = self._predict_object(
                crop, track, track.keyframe_memories, track.recent_memories
            )
        return estimates

    def _select_searched(self, missing: list[int], tracks: Sequence[Track]) -> list[int]:
        """Return the missing tracks whose turn it is for a wide search, which costs a view for each."""
        period = math.ceil(len(missing) / MAX_SEARCH_COUNT)
        return [x for rank, x in enumerate(missing) if (rank + tracks[x].missing_count) % period == 0]

    def _search_frame(self, pixels: Pixels, track: Track) -> Box | None:
        """Return the box of a missing object in the next tile of the frame, which is often all of it."""
        keyframe = track.keyframe_instance
        overview = compute_overview(keyframe.box, keyframe.size_hw)
        if track.overview_memory is None:
            ((_, crop),) = self._encode_regions(self._read_pixels(track.keyframe_index), [overview])
            track.overview_memory = self._encode_instance(crop, keyframe)
        track.search_count += 1
        tile = select_overview_tile(overview, keyframe.size_hw, track.search_count)
        ((_, crop),) = self._encode_regions(pixels, [tile])
        estimate = self._predict_object(crop, track, [track.overview_memory], [], is_search=True)
        found = estimate.logits.to_instance(keyframe, estimate.score) if estimate else None
        return found.box if found else None

    def _encode_regions(self, pixels: Pixels, regions: Sequence[Box]) -> Iterator[tuple[int, _Crop]]:
        """Run the image encoder once for each view, and yield each region's index and crop."""
        for view, indices in assign_views(regions, self._region_cells, self._grid_side):
            square = resize_array(pixels[get_window(view.box)], (self._decoder.side,) * 2)
            embedding = self._decoder.embed(torch.tensor(square))
            for index in indices:
                yield index, _Crop(pixels, view, embedding, view.get_window(regions[index]))

    def _predict_object(
        self,
        crop: _Crop,
        track: Track,
        keyframes: Sequence[Memory],
        recent: Sequence[Memory],
        is_search: bool = False,
    ) -> Estimate | None:
        mask = self._decoder.predict_object(crop.embedding, crop.window, keyframes, recent)
        if mask.presence_logit <= (MIN_RETURN_LOGIT if track.missing_count and not is_search else 0):
            return None
        logits = crop.view.resize_to_frame(mask.logits, crop.window)
        radius = max(2, round(math.sqrt(logits.values.size / mask.logits.size)))  # One logit's width.
        return Estimate(
            refine_outline(logits, crop.pixels, radius),
            float(expit(mask.presence_logit) * mask.predicted_iou),
            partial(self._update_memory, crop, track, mask.pointer),
        )

    def _update_memory(self, crop: _Crop, track: Track, pointer: np.ndarray, logits: Patch) -> None:
        mask = expit(crop.view.resize_to_window(logits, crop.window))
        memory = self._decoder.encode_memory(crop.embedding, crop.window, mask, pointer)
        track.recent_memories = [memory, *track.recent_memories][:RECENT_MEMORY_COUNT]

    def _encode_instance(self, crop: _Crop, instance: Instance) -> Memory:
        box = pad_box(instance.box, 1, instance.size_hw)
        mask = crop.view.resize_to_window(
            Patch(box, crop_mask(instance, box).astype(np.float32)), crop.window
        )
        return self._decoder.encode_memory(crop.embedding, crop.window, (mask > 0.5).astype(np.float32))


def _find_truncated_box(logits: Patch, pixels: Pixels) -> Box | None:
    """If a mask reaches the border of its patch inside the frame, return its box extended on that side."""
    mask, (height, width) = logits.values > 0, pixels.shape[:2]
    borders = mask[:, 0], mask[0], mask[:, -1], mask[-1]
    is_truncated = np.array([border.mean() > MAX_BORDER_FRACTION for border in borders])
    is_truncated &= np.not_equal(logits.box, (0, 0, width, height))
    if not is_truncated.any():
        return None
    extension = is_truncated * np.array([-1, -1, 1, 1]) * (max(mask.shape) // 4)
    left, top, right, bottom = map(
        int, np.add(Instance.from_mask(mask, "", 0).box, logits.box[:2] * 2) + extension
    )
    return left, top, right, bottom
