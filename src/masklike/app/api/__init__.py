"""The FastAPI application: API routes, static files and error handlers."""

import mimetypes
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from masklike import __version__
from masklike.annotation.status_index import sanitize_text
from masklike.annotation.workspace import ConflictError
from masklike.app.api import classes, edits, images, project, review, sequences
from masklike.app.api.session import Session
from masklike.core.errors import InputError, MasklikeError

STATIC_DIRECTORY = Path(__file__).parent.parent / "static"


def create_app(session: Session) -> FastAPI:
    """Create the application. The caller must wrap it in `AuthMiddleware`."""
    # FastAPI's documentation pages are disabled because they load scripts from a CDN.
    app = FastAPI(title="masklike", version=__version__, docs_url=None, redoc_url=None)
    app.state.session = session
    for router in (project.router, classes.router, review.router):
        app.include_router(router, prefix="/api")
    for router in (images.router, edits.router, sequences.router):
        app.include_router(router, prefix="/api/images/{index}")
    mimetypes.add_type("text/javascript", ".js")  # Windows may map .js to text/plain, which browsers reject.
    app.mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True))

    @app.exception_handler(MasklikeError)
    def handle_masklike_error(_: Request, error: MasklikeError) -> JSONResponse:
        code = 409 if isinstance(error, ConflictError) else 400 if isinstance(error, InputError) else 503
        return JSONResponse({"detail": sanitize_text(error)}, code)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return JSONResponse({"detail": sanitize_text(f"{first['loc'][-1]}: {first['msg']}.")}, 422)

    return app
