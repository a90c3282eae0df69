"""Open an image directory and serve the app on the loopback interface."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn

from masklike.annotation.image_cache import ImageCache
from masklike.annotation.status_index import MAX_IMAGES
from masklike.app.auth import HOST, AuthMiddleware
from masklike.batch.discover import find_images
from masklike.batch.folder import RunFolder
from masklike.core.errors import InputError
from masklike.core.paths import get_cache_directory
from masklike.core.settings import Settings
from masklike.core.sockets import bind_socket
from masklike.io.read_options import ReadOptions


class Server(uvicorn.Server):
    """Serves requests from `run` until it is interrupted or `should_exit` is set."""

    def __init__(self, auth: AuthMiddleware, listener: socket.socket) -> None:
        config = uvicorn.Config(
            auth,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)
        self.auth, self._listener = auth, listener

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run(sockets or [self._listener])


@contextmanager
def open_server(
    image_directory: Path,
    output_directory: Path,
    settings: Settings,
    read_options: ReadOptions,
    *,
    port: int = 0,
    annotations: Path | None = None,
) -> Iterator[Server]:
    """Bind the port, lock the output directory and start the annotation engine."""
    root = image_directory.expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"{image_directory} is not a directory. Pass the directory that holds the images.")
    with bind_socket(HOST, port) as listener:
        image_cache = ImageCache(root, read_options)
        all_items = find_images([root], output_directory, read_options)
        items = [item for item in all_items if image_cache.is_under_root(item)]
        if not items:
            raise InputError(f"All images in {image_directory} link outside it. Pass the targets' directory.")
        if len(items) > MAX_IMAGES:
            raise InputError(
                f"{image_directory} contains {len(items):,} images; the app's limit is {MAX_IMAGES:,}. "
                "Open a subset, then apply the concept to all with `masklike segment`."
            )
        notices = []
        if link_count := len(all_items) - len(items):
            notices.append(f"Skipped {link_count:,} image(s) that link to files outside the directory.")
        with RunFolder(output_directory, create=True) as run_folder:
            # These import torch, which takes seconds, so they follow the validation.
            from masklike.annotation.bulk_review import BulkReview
            from masklike.annotation.class_service import ClassService
            from masklike.annotation.engine import AnnotationEngine
            from masklike.annotation.export_service import ExportService
            from masklike.annotation.importing import import_annotations
            from masklike.annotation.measurement_table import MeasurementTable
            from masklike.annotation.propagation import PropagationService
            from masklike.annotation.workspace import Workspace
            from masklike.app.api import create_app
            from masklike.app.api.session import Session
            from masklike.inference.segmenter import Segmenter

            cache_directory = get_cache_directory() / "features"
            segmenter = Segmenter.from_settings(settings, cache=cache_directory, reading=read_options)
            workspace = Workspace(run_folder, run_folder.add_images(items, read_options), image_cache)
            with (
                closing(AnnotationEngine(workspace, segmenter)) as engine,
                closing(PropagationService(engine)) as propagation,
            ):
                if annotations:
                    summary = engine.run_exclusive(lambda: import_annotations(engine, root, annotations))
                    notices.append(summary.message)
                export_service = ExportService(engine)
                session = Session(
                    root,
                    workspace,
                    engine,
                    export_service,
                    ClassService(engine),
                    BulkReview(engine),
                    MeasurementTable(workspace),
                    notices,
                    propagation,
                )
                app = create_app(session)
                yield Server(AuthMiddleware(app, listener.getsockname()[1]), listener)
                export_service.is_cancelled = True
