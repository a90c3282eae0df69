import functools
import os
from pathlib import Path

import pytest

from masklike.core.settings import Settings


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # Parallel workers would otherwise each use every core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return the directory of a tiny model by its name in tiny_models.py."""

    @functools.cache
    def get_directory(name):
        import tiny_models

        return tiny_models.save(name, tmp_path_factory.mktemp(name))

    return get_directory


@pytest.fixture(scope="session")
def tiny_settings(tiny_model):
    return Settings(preset="fast", encoder=tiny_model("dinov2"), decoder=tiny_model("sam"), runtime="torch")


@pytest.fixture(scope="session")
def tiny_flags(tiny_settings):
    names = ("preset", "encoder", "decoder", "runtime")
    return [word for name in names for word in (f"--{name}", getattr(tiny_settings, name))]


@pytest.fixture(scope="session")
def tiny_segmenter(tiny_settings):
    from masklike import Segmenter

    return Segmenter.from_settings(tiny_settings)


@pytest.fixture(scope="session")
def fast_segmenter():
    """The real `fast` preset, downloaded on first use."""
    from masklike import Segmenter

    return Segmenter("fast")


@pytest.fixture(scope="session")
def sample_directory():
    if not (directory := os.environ.get("MASKLIKE_TEST_DATA")):
        pytest.skip("MASKLIKE_TEST_DATA does not name the directory of undistributed sample files")
    return Path(directory)
