import shutil
from pathlib import Path

import pytest
from format1_networks import save_network
from format1_support import FIXTURES

from masklike.core.settings import Settings
from masklike.models import checkpoints

NETWORK_DIGESTS = {"dinov2": "13f0a2b88b53", "sam": "264a30f8670c"}


@pytest.fixture(scope="module")
def network_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("networks")
    return {name: save_network(name, root / name) for name in NETWORK_DIGESTS}


@pytest.fixture
def settings(network_directories, monkeypatch):
    # A directory's digest covers config.json, which names the transformers version that saved it.
    monkeypatch.setattr(
        checkpoints, "_compute_sampled_digest", lambda directory: NETWORK_DIGESTS[directory.name]
    )
    encoder, decoder = network_directories.values()
    return Settings(preset="fast", encoder=encoder, decoder=decoder, device="cpu", runtime="torch")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path / "cache"))
    return Path(shutil.copytree(FIXTURES, tmp_path / "project"))
