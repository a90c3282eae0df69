"""Routes for the video or volume that an image is a frame of."""

from itertools import groupby

from fastapi import APIRouter

from masklike.annotation.status_index import sanitize_text
from masklike.app import editor_schemas as schemas
from masklike.app.api.dependencies import Item, ViewCache
from masklike.app.api.session import CurrentSession

router = APIRouter(prefix="/sequence")


@router.get("")
def get_sequence_status(session: CurrentSession, index: int, _: Item) -> schemas.SequenceStatus:
    """Return the state of each frame, and whether a propagation is running."""
    propagation = session.propagation
    frames = propagation.get_frames(index)
    is_running = propagation.active_frames == frames  # Read first, so that False implies the final states.
    spans: list[schemas.FrameSpan] = []
    for state, group in groupby(propagation.list_states(frames)):
        start = spans[-1].stop if spans else 0
        spans.append(schemas.FrameSpan(start=start, stop=start + len(list(group)), state=state))
    error = sanitize_text(propagation.errors.get(frames, ""))
    return schemas.SequenceStatus(spans=spans, is_running=is_running, error=error)


@router.post("/propagation", status_code=204)
def start_propagation(session: CurrentSession, index: int, _: Item, image_cache: ViewCache) -> None:
    """Start tracking the keyframes' objects through the unlabeled and outdated frames."""
    session.propagation.start_propagation(session.propagation.get_frames(index), image_cache.read_options)


@router.delete("/propagation", status_code=204)
def stop_propagation(session: CurrentSession, _: Item) -> None:
    """Stop the running propagation, and keep the frames that it has finished."""
    session.propagation.close()
