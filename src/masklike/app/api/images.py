"""Routes for one image's pixels and stored result. A request names an image by index, never by path."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from masklike.annotation.levels import ImageLevels, read_levels
from masklike.annotation.regions import check_region
from masklike.annotation.status_index import ImageStatus
from masklike.app import editor_schemas as schemas
from masklike.app.api.dependencies import EDIT_COOLDOWN_SECONDS, Item, SizeHw, ViewCache
from masklike.app.api.session import CurrentSession
from masklike.app.serialization import deserialize_instances, serialize_instances
from masklike.core.errors import InputError
from masklike.io.exports.encoders import encode_jpeg

_JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}

router = APIRouter()


@router.get("/thumbnail", **_JPEG)
def get_thumbnail(session: CurrentSession, index: int, item: Item) -> Response:
    """Return a thumbnail."""
    try:
        return Response(session.workspace.image_cache.get_thumbnail_jpeg(item), media_type="image/jpeg")
    except InputError as error:
        session.workspace.status_index.mark_unreadable(index, str(error))
        raise


@router.get("/display", **_JPEG)
def get_display_image(item: Item, image_cache: ViewCache) -> Response:
    """Return the image as the models receive it: upright, 8-bit and without metadata."""
    pixels = image_cache.get_display_image(item).pixels
    return Response(encode_jpeg(pixels, quality=92, subsampling=0), media_type="image/jpeg")


@router.get("/levels")
def get_levels(
    session: CurrentSession, item: Item, _: SizeHw, channel: Annotated[int | None, Query(ge=0)] = None
) -> ImageLevels:
    """Return the channel count, and the value range of `channel` or of the default view."""
    return read_levels(item.source, session.workspace.image_cache.read_options, channel)


@router.get("/result")
def get_result(session: CurrentSession, index: int, size_hw: SizeHw) -> schemas.ImageAnnotation:
    """Return the image's instances."""
    status, entry = session.workspace.status_index.refresh_image(index)
    is_valid = entry and entry.size_hw == size_hw and (entry.origin != "model" or session.engine.config_hash)
    instances = entry.to_result().instances if entry and is_valid else ()
    example = None
    if record := session.workspace.example_records.get(index):
        rejected = (each.to_instance(size_hw) for each in record.rejected_instances)
        example = schemas.ExampleDetails(region=record.region, rejected=serialize_instances(rejected))
    payloads = serialize_instances(instances)
    return schemas.ImageAnnotation(status=status, size_hw=size_hw, instances=payloads, example=example)


@router.put("/result")
def save_result(
    session: CurrentSession, index: int, size_hw: SizeHw, body: schemas.AnnotationUpdate
) -> ImageStatus:
    """Write the user's instances to disk. Responds with 409 if `version` is outdated."""
    workspace = session.workspace
    check_region(body.example_region, size_hw)
    previous_state = workspace.status_index.statuses[index].state
    with session.engine.search.pause(EDIT_COOLDOWN_SECONDS), session.propagation.write_as_user(index):
        decoded = deserialize_instances([*body.instances, *body.rejected], size_hw)
        instances, rejected = decoded[: len(body.instances)], decoded[len(body.instances) :]
        status = workspace.save_annotation(
            index,
            body.version,
            instances,
            accept=body.accept,
            as_example=body.as_example,
            rejected=rejected,
            example_region=body.example_region,
        )
    if body.accept or body.as_example:
        session.engine.request_update()
    elif instances and status.state != previous_state and workspace.state.learns_from_corrections:
        session.engine.precompute_features(index, instances)
    return status


@router.delete("/result")
def discard_result(session: CurrentSession, index: int, _: Item, version: int) -> ImageStatus:
    """Delete the user's annotation and queue the image for prediction."""
    with session.propagation.write_as_user(index):
        status = session.workspace.discard_annotation(index, version)
    session.engine.search.requeue_image(index)
    session.engine.request_update()
    return status


@router.delete("/example", status_code=204)
def remove_example(session: CurrentSession, index: int, _: Item) -> None:
    """Stop learning from the image."""
    session.workspace.remove_example(index)
    session.engine.request_update()
