import json

import pytest
from evaluation import published_datasets, synthetic_datasets

from masklike.cli import main


@pytest.fixture
def table_path(tmp_path):
    return synthetic_datasets.write_episode_tables(tmp_path / "tables")


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """A directory with every published benchmark."""
    directory = tmp_path_factory.mktemp("data")
    for write_dataset in published_datasets.WRITERS:
        write_dataset(directory)
    return directory


@pytest.fixture
def run_eval(tmp_path, tiny_flags, tiny_segmenter, monkeypatch, capsys):
    """Run `masklike eval` with tiny networks; return its output, its record and the record's directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path / "cache"))

    def run_command(*arguments, expected_status=0):
        actual_status = main(["eval", *map(str, (*arguments, *tiny_flags))])
        captured = capsys.readouterr()
        assert actual_status == expected_status, captured.err
        if expected_status == 2:
            assert captured.err.count("\n") == 1
            return captured.err
        directory = tmp_path / captured.out.rpartition(" are in ")[2].strip()
        return captured.out, json.loads((directory / "record.json").read_text()), directory

    return run_command
