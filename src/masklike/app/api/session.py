"""The services that route handlers receive by dependency injection."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request

from masklike.annotation.bulk_review import BulkReview
from masklike.annotation.class_service import ClassService
from masklike.annotation.engine import AnnotationEngine
from masklike.annotation.export_service import ExportService
from masklike.annotation.measurement_table import MeasurementTable
from masklike.annotation.propagation import PropagationService
from masklike.annotation.workspace import Workspace


@dataclass(frozen=True)
class Session:
    image_directory: Path
    workspace: Workspace
    engine: AnnotationEngine
    export_service: ExportService
    class_service: ClassService
    bulk_review: BulkReview
    measurement_table: MeasurementTable
    notices: list[str]  # Shown once per page load.
    propagation: PropagationService


async def _get_session(request: Request) -> Session:
    return request.app.state.session


CurrentSession = Annotated[Session, Depends(_get_session)]
