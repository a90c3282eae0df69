"""Finding, fetching, converting, caching and batching networks."""

import gc
import json
import os
import selectors
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from masklike import Segmenter
from masklike.core.errors import InputError, ModelError
from masklike.core.settings import PRESETS
from masklike.models.cache import DiskCache, create_memory_cache
from masklike.models.checkpoints import CHECKPOINTS, FAMILIES, fetch_checkpoint, find_checkpoint
from masklike.models.encoder import FeatureEncoder
from masklike.models.runtime.base import Runtime


def make_noise(seed):
    return torch.randint(256, (56, 56, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def create_encoder(tiny_model):
    def make(runtime=None, cache=None, directory=None):
        checkpoint = find_checkpoint(str(directory or tiny_model("dinov2")), "encoder")
        return FeatureEncoder(checkpoint, 56, runtime or Runtime(torch.device("cpu")), cache)

    return make


def test_presets_use_pinned_open_checkpoints():
    for preset in PRESETS.values():
        for name, role in ((preset.encoder, "encoder"), (preset.decoder, "decoder")):
            row = CHECKPOINTS[name]
            assert (FAMILIES[row.family].role, row.license, len(row.revision)) == (role, "Apache-2.0", 40)
            assert find_checkpoint(row.source, role) is row


@pytest.mark.parametrize(
    ("name", "remedy"), [("dinov3-large", "Ask for access"), ("dinov2-giant", "connection")]
)
def test_a_failed_download_names_the_remedy(monkeypatch, tmp_path, name, remedy):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ModelError, match=f"{CHECKPOINTS[name].source}.*{remedy}.*directory"):
        fetch_checkpoint(CHECKPOINTS[name])


def test_a_downloaded_model_is_found_offline(monkeypatch):
    directory = fetch_checkpoint(CHECKPOINTS["dinov2-small"])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("It went online."))
    assert fetch_checkpoint(CHECKPOINTS["dinov2-small"]) == directory


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_huge_hub_timeout_does_not_overflow(monkeypatch, tiny_model, name):
    def download_snapshot(*_, **__):
        with socket.socket() as unconnected, selectors.DefaultSelector() as selector:
            selector.register(unconnected, selectors.EVENT_WRITE)
            selector.select(getattr(constants, name))
        return tiny_model("dinov2")

    monkeypatch.setattr(constants, name, 1_500_000_000)
    monkeypatch.setattr("masklike.models.checkpoints.find_local_directory", lambda _: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert fetch_checkpoint(CHECKPOINTS["dinov2-small"]) == Path(tiny_model("dinov2"))


def test_invalid_names_directories_and_devices(tiny_model, tmp_path):
    with pytest.raises(InputError, match="dinov2-small"):
        Segmenter(encoder="dinov9")
    with pytest.raises(InputError, match="'sam' model"):
        Segmenter(encoder=tiny_model("sam"))
    with pytest.raises(ModelError, match=r"config\.json"):
        Segmenter(decoder=str(tmp_path))
    with pytest.raises(InputError, match="no device"):
        Segmenter(device="cuda:99")


@pytest.mark.parametrize("damage", ["cut short", "a layer missing"])
def test_damaged_weights_are_refused_and_never_left_random(tiny_model, create_encoder, tmp_path, damage):
    directory = Path(shutil.copytree(tiny_model("dinov2"), tmp_path / "model"))
    if damage == "cut short":
        os.truncate(directory / "model.safetensors", 5000)
    else:
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(
            json.dumps({**config, "num_hidden_layers": 3, "stage_names": None})
        )
    with pytest.raises(ModelError, match="Download it again"):
        create_encoder(directory=directory).encode(make_noise(0))


def test_directory_identity_depends_on_content_not_path(tiny_model, tmp_path):
    first = find_checkpoint(tiny_model("dinov2"), "encoder").identity
    assert (
        find_checkpoint(str(shutil.copytree(tiny_model("dinov2"), tmp_path / "b")), "encoder").identity
        == first
    )
    assert find_checkpoint(tiny_model("dinov2_registers"), "encoder").identity != first


def test_a_failing_image_fails_alone_and_blocks_nothing(create_encoder):
    encoder = create_encoder()
    encoder.encode(make_noise(0))
    ((key, network),) = encoder._graphs.items()
    for fault, error in (
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: (torch.full((1, 2), torch.nan),), ModelError),
    ):
        encoder._graphs[key] = fault
        with pytest.raises(error):
            encoder.encode(make_noise(1))
        assert not encoder._batcher._queue
    encoder._graphs[key] = network
    assert encoder.encode(make_noise(1)).normed.isfinite().all()


def test_the_disk_cache_skips_the_network_and_survives_corruption(create_encoder, tmp_path):
    first = create_encoder(cache=tmp_path).encode(make_noise(0)).layers
    again = create_encoder(cache=tmp_path)
    assert torch.equal(again.encode(make_noise(0)).layers, first) and not again._graphs
    for path in tmp_path.iterdir():
        os.truncate(path, 100)
    assert torch.equal(create_encoder(cache=tmp_path).encode(make_noise(0)).layers, first)


def test_caches_keep_to_their_size_and_evict_the_oldest(tmp_path):
    memory_cache, disk_cache = create_memory_cache(2**20), DiskCache(tmp_path, 2**20)
    for cache, put in ((memory_cache, memory_cache.__setitem__), (disk_cache, disk_cache.put)):
        for index in range(20):
            put(str(index), (torch.full((2**15,), float(index)),))
        kept = [index for index in range(20) if cache.get(str(index))]
        assert 3 <= len(kept) <= 8 and kept[-1] == 19 and kept[0] >= 10


CONVERT = """
import sys, torch
from masklike.models.loader import open_networks
from masklike.core.settings import Settings
online = "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: event in online and sys.exit("went online"))
encoder, _ = open_networks(Settings(preset="fast", encoder=sys.argv[1], runtime="openvino"), None)
features = encoder.encode(torch.zeros(336, 336, 3, dtype=torch.uint8))
print(float(features.normed.abs().sum()), "transformers" in sys.modules)
assert not any(name.startswith("openvino_telemetry") and module for name, module in sys.modules.items())
"""


def test_two_processes_convert_once_and_send_no_telemetry(tiny_model, tmp_path):
    pytest.importorskip("masklike.models.runtime.openvino")
    environment = {**os.environ, "MASKLIKE_CACHE": str(tmp_path), "CI": ""}
    command = [sys.executable, "-c", CONVERT, tiny_model("dinov2")]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    sums, converted = zip(*(run.communicate()[0].split() for run in runs), strict=True)
    assert [run.returncode for run in runs] == [0, 0]
    assert sums[0] == sums[1] and sorted(converted) == ["False", "True"]


def test_a_conversion_that_was_killed_is_repeated(create_encoder, monkeypatch, tmp_path):
    runtime = pytest.importorskip("masklike.models.runtime.openvino").OpenVinoRuntime()
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    first = create_encoder(runtime).encode(make_noise(0)).layers
    gc.collect()
    (directory,) = (path for path in (tmp_path / "networks").iterdir() if path.is_dir())
    (directory.rename(directory.with_suffix(".partial")) / "model.xml").write_text("<net")
    assert torch.equal(create_encoder(runtime).encode(make_noise(0)).layers, first)
