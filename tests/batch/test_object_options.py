"""The options that filter instances and set the scale, and instance labels on the command line."""

from unittest.mock import patch

import numpy as np
import pytest
import roifile
from PIL import Image

from masklike import Example, Segmenter
from masklike.batch.folder import RunFolder
from masklike.cli import main
from masklike.core.errors import InputError, OutputError
from masklike.core.result import Result
from masklike.methods.default.method import MaskLike

OPTIONS = {"min_area": 0, "max_area": 900, "max_instances": 2, "pixel_size": 0.5, "object_size": 12.0}


@pytest.fixture
def segment():
    with patch.object(Segmenter, "segment", return_value=Result((48, 56), {"object": 1.0}, ())) as segment:
        yield segment


def test_flags_reach_the_segmenter(segment, tiny_flags, example_paths, image_directory, output_directory):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    paths = [image_directory, "-o", output_directory, "--example", *example_paths]
    assert main(["segment", *map(str, paths), *tiny_flags, *flags, "--exclude-border"]) == 0
    assert segment.call_args.kwargs == {**OPTIONS, "exclude_border": True}
    with RunFolder(output_directory) as run_folder:
        assert {tuple(record.spacing_xy_mm) for record in run_folder.records()} == {(0.5, 0.5)}


def test_options_filter_the_stored_instances(run_batch, output_directory):
    assert run_batch(min_area=1, max_area=1, max_instances=1, pixel_size=0.5, object_size=16).failed == 0
    with RunFolder(output_directory) as run_folder:
        areas = [[instance.area for instance in record.result.instances] for record in run_folder.records()]
    assert len(areas) == 3 and all(each in ([], [1]) for each in areas)


def test_other_instance_labels_are_other_examples(run_batch, example_paths):
    labels = (np.array(Image.open(example_paths[1])) > 0).astype(np.uint8)
    run_batch(concept=[Example(example_paths[0], instance_labels=labels)])
    labels[labels.cumsum(axis=1) > 8] *= 2
    with pytest.raises(OutputError, match="other examples"):
        run_batch(concept=[Example(example_paths[0], instance_labels=labels)])


def test_options_are_part_of_the_run_configuration(segment, run_batch):
    run_batch(min_area=5, object_size=12)
    run_batch(min_area=5, object_size=12.0)
    assert segment.call_count == 3
    with pytest.raises(OutputError, match=r"min-area 5 \(now 6\)"):
        run_batch(min_area=6, object_size=12)
    run_batch(min_area=6, update=True)
    assert segment.call_count == 6


@pytest.mark.parametrize(
    "options",
    [
        {"min_area": -1},
        {"min_area": 9, "max_area": 8},
        {"max_instances": 0},
        {"pixel_size": 0},
        {"object_size": np.nan},
    ],
)
def test_invalid_options_are_rejected_before_any_output(options, run_batch, output_directory):
    with pytest.raises(InputError, match=list(options)[-1]):
        run_batch(**options)
    assert not output_directory.exists()


def test_example_flag_takes_a_roi_set(tiny_flags, example_paths, tmp_path):
    squares = [[(x, 8), (x + 16, 8), (x + 16, 24), (x, 24)] for x in (4, 20)]
    roifile.roiwrite(tmp_path / "RoiSet.zip", map(roifile.ImagejRoi.frompoints, squares))
    paths = ["--example", example_paths[0], tmp_path / "RoiSet.zip", "-o", tmp_path / "a.masklike"]
    with patch.object(MaskLike, "fit", autospec=True, side_effect=MaskLike.fit) as fit:
        assert main(["learn", *map(str, paths), *tiny_flags]) == 0
    (reference,) = fit.call_args.args[1]
    assert reference.instance_labels.flatten().bincount()[1:].tolist() == [256, 256]
