"""The requests that a model download makes, as a local server receives them."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from transformers import AutoModel

from masklike.models.checkpoints import CHECKPOINTS
from masklike.models.graphs.loading import load_pretrained

CHECKPOINT = CHECKPOINTS["dinov2-small"]
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
# The hub's client is imported first, as in a program that also uses transformers.
DOWNLOAD = """
import huggingface_hub.constants
from masklike.models.checkpoints import CHECKPOINTS, fetch_checkpoint
print((fetch_checkpoint(CHECKPOINTS["dinov2-small"]) / "model.safetensors").read_text())
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, {key.lower(): x for key, x in self.headers.items()}))
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in FILES.items()
        ]
        body = FILES.get(self.path.rpartition("/")[2], json.dumps(listing).encode())
        self.send_response(200)
        self.send_header("X-Repo-Commit", CHECKPOINT.revision)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_POST = do_HEAD


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_download_sends_no_telemetry(hub, tmp_path):
    environment = {
        **{key: x for key, x in os.environ.items() if not key.startswith("HF_") and "TRACK" not in key},
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "NO_PROXY": "127.0.0.1",
    }
    child = subprocess.run([sys.executable, "-c", DOWNLOAD], env=environment, capture_output=True, text=True)
    assert child.stdout == "weights\n", child.stderr
    allowed_headers = {"host", "accept", "accept-encoding", "connection", "user-agent"}
    allowed_headers |= {"x-amzn-trace-id", "x-hf-download-counter"}  # A random request id, and a constant.
    for path, headers in hub.requests:
        assert CHECKPOINT.source in path
        assert headers["user-agent"] == "masklike"
        assert headers.keys() <= allowed_headers


def test_loading_enables_no_kernels_from_the_hub(tiny_model):
    assert load_pretrained(AutoModel, Path(tiny_model("dinov2"))).use_kernels is False
