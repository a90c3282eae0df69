import pytest
from batch_support import write_scene
from PIL import Image

from masklike import Example, segment_folder


@pytest.fixture(scope="session")
def example_paths(tmp_path_factory):
    """The paths of an image and its mask."""
    directory = tmp_path_factory.mktemp("example")
    Image.fromarray(write_scene(directory / "image.png", 99)).save(directory / "mask.png")
    return directory / "image.png", directory / "mask.png"


@pytest.fixture(scope="session")
def concept(tiny_segmenter, example_paths):
    return tiny_segmenter.learn([Example(*example_paths)])


@pytest.fixture
def image_directory(tmp_path):
    for seed, name in enumerate(["a.png", "b.bmp", "sub/c.jpg"]):
        write_scene(tmp_path / "in" / name, seed)
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_batch(tiny_segmenter, concept, image_directory, output_directory):
    """`segment_folder` with default arguments. `min_score` is 0 because random weights give low scores."""
    defaults = {"segmenter": tiny_segmenter, "concept": concept, "min_score": 0}

    def run_batch(inputs=image_directory, output=output_directory, **options):
        return segment_folder(inputs, output, **defaults | options)

    return run_batch


@pytest.fixture
def disable_networks(tiny_segmenter, monkeypatch):
    """A function that makes every later network call fail."""
    import torch

    return lambda: monkeypatch.setattr(torch.nn.Module, "__call__", None)
