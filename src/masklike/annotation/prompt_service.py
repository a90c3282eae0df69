"""Turn clicks and boxes into instance masks with SAM. Nothing here is persisted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from masklike.annotation import geometry
from masklike.annotation.geometry import Box, Point
from masklike.annotation.image_cache import ImageCache
from masklike.annotation.regions import check_region
from masklike.core.errors import InputError
from masklike.core.result import Instance
from masklike.storage.items import ImageItem

if TYPE_CHECKING:
    from masklike.inference.segmenter import Segmenter

# SAM's logits are too coarse for an object that is small in its input, so it runs on a tile around that.
_TILE_SIDE_IN_OBJECTS, _MIN_TILE_SIDE = 6, 64
_MAX_TILE_FRACTION = 0.6  # Of the longer side of the region that the tile replaces.
_MAX_ZOOM_STEPS = 2


@dataclass(frozen=True)
class PromptService:
    """Prompts SAM on one image. All coordinates are in pixels of the full-resolution image.

    Attributes:
        zoom_region: The region that the user has zoomed in on. SAM runs on that crop for finer detail.
    """

    segmenter: Segmenter
    image_cache: ImageCache
    item: ImageItem
    zoom_region: Box | None = None

    def warm_up(self, click: Point | None = None, object_side: float | None = None) -> None:
        """Cache the embedding that a click would need, or else that of the zoom region or image."""
        regions = self._list_regions(click, object_side)
        self.segmenter.prompt(self.image_cache.get_region_pixels(self.item, regions[0]), clicks=[(0, 0)])

    def predict_instance(
        self,
        class_name: str,
        box: Sequence[float] | None,
        clicks: Sequence[Point],
        object_side: float | None = None,
    ) -> Instance | None:
        """Segment a box or clicks. Without a box or an expected `object_side`, zoom in on a small result."""
        if box:
            center, object_side = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), _get_longer_side(box)
        elif clicks:
            center = clicks[0]
        else:
            raise InputError("The prompt is empty. Give a box or a click.")
        regions = self._list_regions(center, object_side)
        instance = self._run_sam(regions, class_name, box, clicks)
        for _ in range(0 if object_side else _MAX_ZOOM_STEPS):
            tile = self._select_tile(center, _get_longer_side(instance.box), regions[0]) if instance else None
            if not tile:
                break
            regions = [tile, *regions]
            instance = self._run_sam(regions, class_name, box, clicks)
        return instance

    def remove_part(self, instance: Instance, click: Point) -> Instance:
        """Subtract one connected part at `click` from `instance`, but never the instance's opposite end."""
        if not geometry.contains_point(instance, click):
            return instance
        anchor = geometry.find_interior_point(instance, click)
        regions = self._list_regions(click, _get_longer_side(instance.box))
        predicted = self._run_sam(regions, instance.class_name, None, [click], [anchor])
        shared = predicted and geometry.intersect_masks(instance, predicted)
        part = shared and geometry.find_component_at(shared, click)
        part = part and geometry.dilate_into_slivers(part, instance)
        if not part or geometry.contains_point(part, anchor):  # SAM sees no boundary between the two points.
            part = geometry.split_at_points(instance, [anchor, click])[-1]
        return geometry.subtract_mask(instance, part) or instance

    def add_part(self, instance: Instance, click: Point) -> Instance:
        """Extend `instance` to `click`. A box prompt keeps a click near the edge from adding background."""
        distance = geometry.compute_boundary_distance(instance, click)
        regions = self._list_regions(click, _get_longer_side(instance.box) + distance)
        # Clipped, so that the margin alone does not leave the region.
        margin = np.add(click, [[-2 * distance], [2 * distance]]).clip(regions[0][:2], regions[0][2:])
        corners = np.array([instance.box[:2], instance.box[2:], click, *margin])
        box = [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]
        clicks = [geometry.find_interior_point(instance, click), click]
        extended = self._run_sam(regions, instance.class_name, box, clicks)
        extended = extended and geometry.intersect_masks(extended, geometry.rasterize_box(box, instance))
        added = extended and geometry.subtract_mask(extended, instance)
        part = added and geometry.find_component_at(added, click)
        if not part and (clicked := self._run_sam(regions, instance.class_name, None, [click])):
            disk = geometry.rasterize_stroke([click], distance, instance)
            part = disk and geometry.intersect_masks(clicked, disk)
        return geometry.union_masks(instance, part) if part else instance

    @cached_property
    def _size_hw(self) -> tuple[int, int]:
        return self.image_cache.get_display_image(self.item).size_hw

    def _list_regions(self, center: Point | None, object_side: float | None) -> list[Box]:
        """Return the tile around a small object, the zoom region and the full image, as far as they exist."""
        check_region(self.zoom_region, self._size_hw)
        full_image = (0, 0, self._size_hw[1], self._size_hw[0])
        visible = self.zoom_region or full_image
        tile = self._select_tile(center, object_side, visible) if center and object_side else None
        return [region for region in (tile, self.zoom_region, full_image) if region]

    def _select_tile(self, center: Point, object_side: float, region: Box) -> Box | None:
        """Return a tile that magnifies `region`, or None. Tiles lie on a grid, so that clicks share them."""
        side = 2 ** round(math.log2(max(_MIN_TILE_SIDE, _TILE_SIDE_IN_OBJECTS * object_side)))
        if side > _MAX_TILE_FRACTION * _get_longer_side(region):
            return None
        height, width = self._size_hw
        left, top = (
            max(0, min(limit - side, (round(2 * value / side) - 1) * side // 2))
            for value, limit in zip(center, (width, height), strict=True)
        )
        return left, top, min(width, left + side), min(height, top + side)

    def _run_sam(
        self,
        regions: Sequence[Box],
        class_name: str,
        box: Sequence[float] | None,
        clicks: Sequence[Point],
        background_clicks: Sequence[Point] = (),
    ) -> Instance | None:
        """Run SAM on the first of `regions` that truncates neither the prompt nor the mask."""
        template = geometry.create_template(class_name, self._size_hw)

        def predict_in_region(region: Box) -> Instance | None:
            pixels = self.image_cache.get_region_pixels(self.item, region)

            def to_crop(points: ArrayLike) -> list[list[float]]:
                normalized = (np.reshape(points, (-1, 2)) - region[:2]) / np.subtract(region[2:], region[:2])
                return list((normalized * pixels.shape[1::-1]).tolist())

            mask = self.segmenter.prompt(
                pixels,
                box=box and [edge for corner in to_crop(box) for edge in corner],
                clicks=to_crop(clicks),
                background_clicks=to_crop(background_clicks),
            )
            mask = geometry.despeckle_mask(mask, to_crop([*clicks, *background_clicks]))
            return geometry.resample_to_image(mask, region, template)

        points = np.reshape([*clicks, *background_clicks, *np.reshape(box or [], (-1, 2))], (-1, 2))
        *crops, full_image = regions
        for region in crops:
            is_prompt_inside = ((points >= region[:2]) & (points <= region[2:])).all()
            if is_prompt_inside and (instance := predict_in_region(region)):
                edges = zip(instance.box, region, full_image, strict=True)
                if not any(
                    mask_edge == crop_edge != image_edge for mask_edge, crop_edge, image_edge in edges
                ):
                    return instance
        return predict_in_region(full_image)


def _get_longer_side(box: Sequence[float]) -> float:
    return max(box[2] - box[0], box[3] - box[1])
