"""`masklike label-studio`: serve an ML backend that learns from a project's annotations."""

import argparse
import os
import signal
from contextlib import closing, suppress

from masklike.cli.options import add_settings_arguments, parse_positive_int, parse_settings
from masklike.core.errors import import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", help="Label Studio's address; its token is read from LABEL_STUDIO_API_KEY"
    )
    parser.add_argument("--host", default="127.0.0.1", help="IPv4 address to bind (default: %(default)s)")
    parser.add_argument(
        "--port", type=int, default=9090, metavar="N", help="port to bind (default: %(default)s)"
    )
    parser.add_argument(
        "--max-per-class",
        type=parse_positive_int,
        default=20,
        metavar="N",
        help="learn each class from its N most recently annotated images (default: %(default)s)",
    )
    add_settings_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Serve until interrupted."""
    for module in ("fastapi", "httpx2", "uvicorn"):
        import_extra(module, "label-studio", "The Label Studio backend")
    import uvicorn

    from masklike.adapters.label_studio.client import TOKEN_VARIABLE, LabelStudioClient
    from masklike.core.paths import get_cache_directory
    from masklike.core.sockets import bind_socket

    settings, token = parse_settings(arguments), os.environ.get(TOKEN_VARIABLE, "")
    with (
        closing(LabelStudioClient(arguments.url, token)) as client,
        bind_socket(arguments.host, arguments.port) as listener,
    ):
        client.check_token()
        # These import torch, which takes seconds, so they follow the validation.
        from masklike.adapters.label_studio.backend import Backend
        from masklike.adapters.label_studio.server import create_app, derive_access_key
        from masklike.inference.segmenter import Segmenter

        segmenter = Segmenter.from_settings(settings, cache=get_cache_directory() / "features")
        with closing(Backend(client, segmenter, arguments.max_per_class)) as backend:
            access_key = derive_access_key(token)
            config = uvicorn.Config(
                create_app(backend, access_key), log_level="warning", ws="none", timeout_graceful_shutdown=3
            )
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                print(f"http://{arguments.host}:{listener.getsockname()[1]}/{access_key}")
                print("Enter this URL under a project's Settings > Model. Ctrl+C stops.", flush=True)
                uvicorn.Server(config).run([listener])
    return 0
