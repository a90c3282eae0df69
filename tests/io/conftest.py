import pytest
from export_samples import make_sample_records


@pytest.fixture
def records(tmp_path):
    return make_sample_records(tmp_path / "in")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"
