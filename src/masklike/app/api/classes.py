"""Routes that change the classes."""

from fastapi import APIRouter

from masklike.app import schemas
from masklike.app.api.session import CurrentSession

router = APIRouter(prefix="/classes")


@router.post("", status_code=204)
def add_class(session: CurrentSession, request: schemas.NewClass) -> None:
    """Add a class."""
    session.class_service.add_class(request.name)


@router.patch("", status_code=204)
def update_class(session: CurrentSession, update: schemas.ClassUpdate) -> None:
    """Change a class's color or name."""
    if update.color:
        session.class_service.set_color(update.name, update.color)
    if update.new_name and update.new_name != update.name:
        session.class_service.rename_class(update.name, update.new_name)


@router.delete("", status_code=204)
def remove_class(session: CurrentSession, name: str) -> None:
    """Remove a class that no user annotation contains."""
    session.class_service.remove_class(name)


@router.put("/order", status_code=204)
def reorder_classes(session: CurrentSession, request: schemas.ClassOrder) -> None:
    """Set the order of the classes, which assigns their numbers."""
    session.class_service.reorder_classes(request.names)


@router.post("/merge", status_code=204)
def merge_classes(session: CurrentSession, request: schemas.ClassMerge) -> None:
    """Assign a class's objects and examples to `target`, and remove it."""
    session.class_service.merge_classes(request.name, request.target)
