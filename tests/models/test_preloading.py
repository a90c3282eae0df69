"""Preloading networks and limiting thread spinning, both of which must precede the import of PyTorch."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from masklike.core.spinning import SPIN_LIMITS
from masklike.models.preloading import Preloader

compilation = pytest.importorskip("masklike.models.compilation")
REQUEST = compilation.CompileRequest("network", False, True, False)


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    x = compilation.ov.opset13.parameter([1])
    model = compilation.ov.Model(compilation.ov.opset13.add(x, np.float32([2])), [x])
    compilation.ov.save_model(model, compilation.get_model_path(REQUEST.directory_name))
    return tmp_path / "networks"


def start_preloader(description="segment"):
    """Return a preloader whose background thread has finished."""
    preloader, earlier_threads = Preloader(), set(threading.enumerate())
    preloader.start_loading(description)
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join()
    return preloader


def is_preloaded(preloader):
    return preloader.get_model(REQUEST, lambda _: None) is not None


def test_only_what_the_last_process_with_these_settings_loaded_is_preloaded():
    assert not is_preloaded(Preloader()) and not is_preloaded(start_preloader())
    assert not is_preloaded(start_preloader("other settings"))
    assert is_preloaded(preloader := start_preloader()) and not is_preloaded(preloader)
    start_preloader()  # Loads nothing.
    assert not is_preloaded(start_preloader())


@pytest.mark.parametrize("record", ["", "[[", "7", "[[1]]", "[[[], 1, 1]]", '[["deleted", false, true]]'])
def test_corrupt_or_stale_record_is_ignored(cache_directory, record):
    is_preloaded(start_preloader())
    (path,) = cache_directory.glob("*.json")
    path.write_text(record)
    assert not is_preloaded(start_preloader()) and is_preloaded(start_preloader())


def test_model_that_failed_to_preload_is_compiled_again():
    is_preloaded(start_preloader())
    compilation.get_model_path(REQUEST.directory_name).unlink()
    assert start_preloader().get_model(REQUEST, lambda _: "converted again") == "converted again"


def test_spin_limits_and_preloading_precede_pytorch_and_keep_the_users_values():
    script = (
        "import os, sys, masklike.models.compilation, masklike.models.preloading; masklike.MasklikeError;"
        "print('torch' in sys.modules, os.environ['GOMP_SPINCOUNT'], os.environ['KMP_BLOCKTIME'])"
    )
    environment = {k: v for k, v in os.environ.items() if k not in (*SPIN_LIMITS, "OMP_WAIT_POLICY")}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment | {"KMP_BLOCKTIME": "9"})
    assert output.decode().split() == ["False", SPIN_LIMITS["GOMP_SPINCOUNT"], "9"]
