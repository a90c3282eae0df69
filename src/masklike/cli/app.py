"""`masklike app`: annotate, review and export a directory of images in the browser."""

import argparse
import signal
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from masklike.cli.options import add_settings_arguments, parse_settings
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.core.errors import import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="image directory, searched recursively"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="output directory to create or resume"
    )
    parser.add_argument("--port", type=int, default=0, metavar="N", help="port to bind (default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="print the URL without opening a browser")
    parser.add_argument(
        "--annotations", type=Path, metavar="PATH", help="annotations of these images to import as examples"
    )
    add_settings_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Serve until interrupted."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "app", "The app")
    from masklike.app.server import open_server

    with open_server(
        arguments.directory,
        arguments.output,
        parse_settings(arguments),
        parse_read_options(arguments),
        port=arguments.port,
        annotations=arguments.annotations,
    ) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print(server.auth.url)
            print("Open this address in a browser. Your work is saved as you go. Ctrl+C stops.", flush=True)
            if not arguments.no_browser:  # In a thread: webbrowser.open blocks with some browsers.
                threading.Thread(target=webbrowser.open, args=[server.auth.launch_url], daemon=True).start()
            server.run()
    return 0
