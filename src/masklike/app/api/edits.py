"""Routes that compute instances for the editor. None of them changes the stored result.

A list of replacements has one element per given instance, null if that is gone, and then any new instances.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from fastapi import APIRouter

from masklike.annotation import geometry
from masklike.annotation.overlaps import assign_shared_pixels
from masklike.annotation.prompt_service import PromptService
from masklike.annotation.proposals import complete_annotation, find_candidates
from masklike.annotation.regions import check_region
from masklike.app import editor_schemas as schemas
from masklike.app.api.dependencies import EDIT_COOLDOWN_SECONDS, Item, SizeHw, ViewCache
from masklike.app.api.session import CurrentSession
from masklike.app.serialization import InstancePayload, deserialize_instances, serialize_instances
from masklike.core.errors import InputError
from masklike.core.result import Instance

Replacements = list[InstancePayload | None]

_SPLIT_LINE_RADIUS = 1.5  # The thinnest line that separates 8-connected pixels.

router = APIRouter()


@router.post("/warm-up", status_code=204)
def warm_up(session: CurrentSession, item: Item, image_cache: ViewCache, body: schemas.ClickRequest) -> None:
    """Precompute SAM's embedding of the image, the region or the tile around a click."""
    with session.engine.search.pause():
        PromptService(session.engine.segmenter, image_cache, item, body.region).warm_up(
            body.click, body.object_side
        )


@router.post("/prompt")
def predict_instance(
    session: CurrentSession, item: Item, image_cache: ViewCache, body: schemas.PromptRequest
) -> list[InstancePayload]:
    """Segment a box or a click with SAM. Returns zero or one instance."""
    with session.engine.search.pause(EDIT_COOLDOWN_SECONDS):
        service = PromptService(session.engine.segmenter, image_cache, item, body.region)
        clicks = [body.click] if body.click else []
        return serialize_instances(
            [service.predict_instance(body.class_name, body.box, clicks, body.object_side)]
        )


@router.post("/refinement")
def refine_mask(
    session: CurrentSession,
    item: Item,
    size_hw: SizeHw,
    image_cache: ViewCache,
    body: schemas.RefinementRequest,
) -> list[InstancePayload]:
    """Add the part at a click to an instance, or remove it. Its other pixels never change."""
    with session.engine.search.pause(EDIT_COOLDOWN_SECONDS):
        [instance] = deserialize_instances([body.instance], size_hw)
        service = PromptService(session.engine.segmenter, image_cache, item, body.region)
        refine = service.add_part if body.include else service.remove_part
        return serialize_instances([refine(instance, body.click)])


@router.post("/stroke")
def apply_stroke(session: CurrentSession, size_hw: SizeHw, body: schemas.StrokeRequest) -> Replacements:
    """Paint on the first instance (or a new one), or erase from all."""
    with session.engine.search.pause(EDIT_COOLDOWN_SECONDS):
        instances = deserialize_instances(body.instances, size_hw)
        template = geometry.create_template(body.class_name, size_hw)
        stroke = geometry.rasterize_stroke(body.points, body.radius, template)
        if stroke and body.erase:
            return _serialize_replacements(geometry.subtract_mask(each, stroke) for each in instances)
        if stroke:
            instances[:1] = [geometry.union_masks(instances[0], stroke) if instances else stroke]
        return _serialize_replacements(instances)


@router.post("/split")
def split_instances(size_hw: SizeHw, body: schemas.SplitRequest) -> Replacements:
    """Split instances without losing a pixel. The largest part of each takes its position in the list."""
    line = geometry.rasterize_stroke(body.points, _SPLIT_LINE_RADIUS, geometry.create_template("", size_hw))
    largest_parts, other_parts, click = [], [], body.points[0]
    for instance in deserialize_instances(body.instances, size_hw):
        parts = [instance]
        if len(body.points) > 1 and line:
            parts = geometry.split_along_line(instance, line)
        elif geometry.contains_point(instance, click):
            parts = geometry.split_at_points(instance, [geometry.find_interior_point(instance, click), click])
        largest, *others = sorted(parts, key=lambda part: -part.area)
        largest_parts.append(largest)
        other_parts += [replace(part, track_id=None) for part in others]
    return _serialize_replacements(largest_parts + other_parts)


@router.post("/merge")
def merge_instances(size_hw: SizeHw, body: schemas.MergeRequest) -> Replacements:
    """Replace the first instance by the union of all, and remove the others."""
    first, *others = deserialize_instances(body.instances, size_hw)
    return _serialize_replacements([reduce(geometry.union_masks, others, first), *[None] * len(others)])


@router.post("/overlaps")
def resolve_overlaps(size_hw: SizeHw, body: schemas.OverlapRequest) -> Replacements:
    """Make the instances of each class disjoint. Returns the replacements of `edited`, then of `existing`."""
    instances, count = deserialize_instances([*body.edited, *body.existing], size_hw), len(body.edited)
    return _serialize_replacements(assign_shared_pixels(instances[:count], instances[count:], body.winner))


@router.post("/candidates")
def get_candidates(
    session: CurrentSession, item: Item, size_hw: SizeHw, body: schemas.CandidateRequest
) -> list[InstancePayload]:
    """Return the predictions other than the given instances. The top class ignores the threshold."""
    existing = deserialize_instances(body.instances, size_hw)
    if not (job := session.engine.run_exclusive(lambda: session.engine.job)):
        raise InputError("There is no concept yet. Mark an example first.")
    with session.engine.search.pause():
        return serialize_instances(find_candidates(job, item.source, existing, body.excluded_region))


@router.post("/completion")
def complete_instances(
    session: CurrentSession,
    item: Item,
    size_hw: SizeHw,
    image_cache: ViewCache,
    body: schemas.CompletionRequest,
) -> list[InstancePayload]:
    """Learn a class from the given instances, and return the image's other instances of it."""
    check_region(body.region, size_hw)
    existing, engine = deserialize_instances(body.instances, size_hw), session.engine
    arguments = item.source, image_cache.read_options, existing, body.class_name, body.region
    with engine.search.pause(EDIT_COOLDOWN_SECONDS):
        # On the engine's thread, because capturing the warnings of `learn` is not thread-safe.
        return serialize_instances(
            engine.run_exclusive(lambda: complete_annotation(engine.segmenter, *arguments))
        )


def _serialize_replacements(instances: Iterable[Instance | None]) -> Replacements:
    return [serialize_instances([instance])[0] if instance else None for instance in instances]
