"""Project-wide routes: status, settings, classes, import and export."""

import os

from fastapi import APIRouter

from masklike.annotation.export_service import (
    ExportSummary,
    build_segment_command,
    save_concept,
    select_formats,
)
from masklike.annotation.importing import ImportSummary, import_annotations, import_upload
from masklike.annotation.status_index import sanitize_text
from masklike.annotation.workspace import MAX_EXAMPLE_IMAGES
from masklike.app import schemas
from masklike.app.api.session import CurrentSession
from masklike.app.serialization import TILE_OUTLINE_SIDE, trace_outline

router = APIRouter()


@router.get("/project")
def get_project(session: CurrentSession) -> schemas.ProjectInfo:
    """Return the values that are constant while the server runs."""
    return schemas.ProjectInfo(
        name=sanitize_text(session.image_directory.name or session.image_directory),
        path=sanitize_text(session.image_directory),
        output_directory=sanitize_text(session.workspace.run_folder.path.resolve()),
        formats=select_formats(session.workspace.items),
        max_examples=MAX_EXAMPLE_IMAGES,
        supports_negatives=session.engine.supports_negatives,
        notices=list(map(sanitize_text, session.notices)),
        sequences=[(each.start, len(each)) for each in session.propagation.sequences],
    )


@router.get("/status")
def get_status(session: CurrentSession, since: int = 0) -> schemas.ProjectStatus:
    """Return the mutable state. Pass the previous response's `revision` as `since`."""
    engine, search, state = session.engine, session.engine.search, session.workspace.state
    # Read before the image statuses, so that a response with is_busy=False includes the final ones.
    is_busy, remaining_count = engine.is_busy, search.remaining_count
    revision, images = session.workspace.status_index.get_changes(since)
    workspace = session.workspace
    warnings = [*workspace.describe_unavailable_examples(), *engine.concepts.get_warnings()]
    path_prefix = f"{session.image_directory}{os.sep}"
    return schemas.ProjectStatus(
        revision=revision,
        images=images,
        classes=[
            schemas.ClassInfo(name=name, color=color)
            for name, color in workspace.run_folder.store.classes.colors.items()
        ],
        class_renames=session.class_service.renames,
        example_ids=list(workspace.example_records),
        learning_ids=list(workspace.example_records) if workspace.has_examples else [],
        example_warnings=[sanitize_text(text.replace(path_prefix, "")) for text in warnings],
        accuracy=[
            schemas.ClassAccuracy(class_name=name, history=history)
            for name, history in engine.concepts.get_accuracy().items()
        ],
        review_ids=engine.analysis.review_indices,
        suggested_ids=engine.suggested_indices,
        threshold=engine.threshold,
        learns_from_corrections=state.learns_from_corrections,
        uses_saved_concept=engine.concepts.uses_run_concept,
        is_defect_mode=state.is_defect_mode,
        config_hash=engine.config_hash,
        phase=engine.phase,
        downloads=engine.downloads,
        is_busy=is_busy,
        is_stopped=search.is_stopped,
        remaining_count=remaining_count,
        export_progress=session.export_service.progress,
        outdated_exports=session.export_service.outdated_formats,
        error=sanitize_text(engine.error or search.error or engine.reports.error),
    )


@router.patch("/settings", status_code=204)
def update_settings(session: CurrentSession, update: schemas.SettingsUpdate) -> None:
    """Change the given settings, or stop or resume the search. Omitted fields are unchanged."""
    session.workspace.update_state(**update.model_dump(exclude={"is_stopped"}, exclude_none=True))
    if update.is_stopped:
        session.engine.search.set_stopped(True)
    elif update.is_stopped is not None:
        session.engine.resume_search()
    session.engine.request_update()


@router.put("/visible-images", status_code=204)
def set_visible_images(session: CurrentSession, request: schemas.ImageIds) -> None:
    """Prioritize these images in the search."""
    session.engine.search.set_visible_images(request.ids)


@router.post("/overlays")
def get_overlays(session: CurrentSession, request: schemas.ImageIds) -> list[schemas.TileOverlay]:
    """Return low-resolution outlines to draw on thumbnails."""
    overlays = []
    for index in (index for index in request.ids if 0 <= index < len(session.workspace.items)):
        status, entry = session.workspace.status_index.refresh_image(index)
        overlay = schemas.TileOverlay(id=index, revision=status.revision, size_hw=(0, 0), outlines=[])
        if entry and not entry.error:
            result, overlay.size_hw = entry.to_result(), entry.size_hw
            for name, score in result.scores.items():
                if path := "".join(trace_outline(i, TILE_OUTLINE_SIDE) for i in result.instances_of(name)):
                    overlay.outlines.append(schemas.ClassOutline(class_name=name, score=score, path=path))
        overlays.append(overlay)
    return overlays


@router.post("/annotations")
def import_examples(session: CurrentSession, request: schemas.ImportRequest) -> ImportSummary:
    """Import annotations as examples: the uploaded files or, if none, those in the image directory."""
    engine, root = session.engine, session.image_directory
    if request.files:
        return engine.run_exclusive(lambda: import_upload(engine, root, request.files))
    return engine.run_exclusive(lambda: import_annotations(engine, root, root))


@router.post("/exports")
def write_exports(session: CurrentSession, request: schemas.ExportRequest) -> list[ExportSummary]:
    """Export to the output directory, and respond when every format is written."""
    formats = list(dict.fromkeys(request.formats))
    return session.engine.run_exclusive(
        lambda: session.export_service.export_formats(formats, reviewed_only=request.reviewed_only)
    )


@router.delete("/exports", status_code=204)
def cancel_export(session: CurrentSession) -> None:
    """Cancel the running export."""
    session.export_service.is_cancelled = True


@router.post("/concept")
def write_concept(session: CurrentSession, request: schemas.ConceptRequest) -> schemas.SavedConcept:
    """Save the concept, and return the command that applies it to `image_directory`."""
    job, path = session.engine.run_exclusive(lambda: save_concept(session.engine))
    command = build_segment_command(job, path, request.image_directory.strip())
    return schemas.SavedConcept(path=sanitize_text(path), command=command)
