"""Routes that act on many images at once."""

import math
from collections.abc import Iterable

from fastapi import APIRouter, HTTPException

from masklike.annotation.measurement_table import MeasurementPage
from masklike.app import schemas
from masklike.app.api.session import CurrentSession, Session

router = APIRouter()


@router.post("/acceptance")
def accept_results(session: CurrentSession, request: schemas.BulkAcceptance) -> int:
    """Accept the results that still have the given revisions, and return their count."""
    _check_ids(session, request.revisions)
    return session.bulk_review.accept_results(request.revisions)


@router.delete("/acceptance")
def undo_acceptance(session: CurrentSession) -> int:
    """Revert the last bulk acceptance for the images that are unchanged since, and return their count."""
    return session.bulk_review.undo_acceptance()


@router.post("/good-images", status_code=204)
def add_good_images(session: CurrentSession, request: schemas.ImageIds) -> None:
    """Make defect-free images examples, and find whatever deviates from them in the others."""
    _check_ids(session, request.ids)
    session.bulk_review.add_good_images(request.ids)


@router.post("/measurements")
def get_measurements(session: CurrentSession, request: schemas.MeasurementRequest) -> MeasurementPage:
    """Return one page of the objects in the given images, with their measurements."""
    _check_ids(session, request.ids)
    area_range = request.min_area, math.inf if request.max_area is None else request.max_area
    return session.measurement_table.get_page(
        request.ids,
        request.column,
        descending=request.descending,
        offset=request.offset,
        area_range=area_range,
    )


def _check_ids(session: Session, ids: Iterable[int]) -> None:
    for index in ids:
        if not 0 <= index < len(session.workspace.items):
            raise HTTPException(404, f"There is no image with index {index}.")
