"""The HTTP routes that Label Studio calls."""

import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, Field

from masklike.adapters.label_studio.backend import Backend
from masklike.core.errors import InputError, MasklikeError

MAX_REQUEST_BYTES = 256 << 20
_TRAINING_ACTIONS = ("START_TRAINING", "ANNOTATION_CREATED", "ANNOTATION_UPDATED", "ANNOTATIONS_DELETED")

# Label Studio appends the project's creation time, as in "3.1700000000".
type _ProjectId = Annotated[int, BeforeValidator(lambda value: str(value).partition(".")[0])]

logger = logging.getLogger(__name__)


class _SetupRequest(BaseModel):
    project: _ProjectId
    label_config: str = Field(alias="schema")


class _Task(BaseModel):
    id: int
    data: dict[str, Any]
    annotations: list[dict[str, Any]] = []


class _PredictRequest(BaseModel):
    project: _ProjectId
    label_config: str
    tasks: list[_Task]


class _Project(BaseModel):
    id: int
    label_config: str = ""


class _WebhookRequest(BaseModel):
    action: str
    project: _Project | None = None


def derive_access_key(token: str) -> str:
    """Return the first segment of the backend's URL path. It is secret, and the same after a restart."""
    return hmac.new(token.strip().encode(), b"masklike ML backend", "sha256").hexdigest()[:32]


def create_app(backend: Backend, access_key: str) -> FastAPI:
    """Create the application. The `hostname` and `access_token` that Label Studio sends are ignored."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    router = APIRouter(prefix=f"/{access_key}")

    @app.middleware("http")
    async def check_request(request: Request, call_next: Callable[..., Awaitable[Response]]) -> Response:
        key = request.scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(key.encode(errors="replace"), access_key.encode()):
            return JSONResponse({"detail": "Use the whole backend URL that masklike printed."}, 403)
        if "transfer-encoding" in request.headers:
            return JSONResponse({"detail": "Send a Content-Length header."}, 411)
        if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            message = f"The request exceeds {MAX_REQUEST_BYTES >> 20} MiB. Select fewer tasks."
            logger.error("%s", message)
            return JSONResponse({"detail": message}, 413)
        return await call_next(request)

    @app.exception_handler(MasklikeError)
    async def report_error(_: Request, error: MasklikeError) -> Response:
        logger.error("%s", error)  # Label Studio shows only the status code.
        return JSONResponse({"detail": str(error)}, 400 if isinstance(error, InputError) else 502)

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "UP"}

    @router.post("/setup")
    def set_up_project(request: _SetupRequest) -> dict[str, str]:
        return {"model_version": backend.get_version(request.project, request.label_config)}

    @router.post("/predict")
    def predict_tasks(request: _PredictRequest) -> Response:
        tasks = [dict(task) for task in request.tasks]
        return JSONResponse({"results": backend.predict_tasks(request.project, request.label_config, tasks)})

    @router.post("/webhook")
    async def handle_event(request: _WebhookRequest) -> dict[str, str]:
        if request.project and request.action in _TRAINING_ACTIONS:
            backend.start_update(request.project.id, request.project.label_config)
        return {"status": "ok"}

    app.include_router(router)
    return app
