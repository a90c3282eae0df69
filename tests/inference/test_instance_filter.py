"""The instance filters of `Segmenter.segment`."""

import numpy as np
import pytest

from masklike import Instance, MasklikeError
from masklike.core.segment_options import SegmentOptions
from masklike.inference.instance_filter import select_instances


def make_square(name, left, side):
    return Instance(name, 1.0, (left, 5, left + side, 5 + side), np.ones((side, side), bool), (50, 100))


INSTANCES = [
    make_square("a", 0, 20),
    make_square("a", 30, 10),
    make_square("a", 50, 3),
    make_square("b", 97, 3),
]


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({}, [0, 1, 3]),  # 9 pixels are a sliver beside large instances, but not in a class of that size.
        ({"min_area": 0}, [0, 1, 2, 3]),
        ({"min_area": 100}, [0, 1]),
        ({"max_area": 100}, [1, 3]),
        ({"max_instances": 1}, [0, 3]),
        ({"exclude_border": True}, [1]),
        ({"exclude_border": True, "max_instances": 1, "min_area": 0}, [1]),
    ],
)
def test_filters_keep_the_expected_instances(options, expected_indices):
    selected = select_instances(INSTANCES, SegmentOptions(**options), remove_slivers=True)
    assert list(map(INSTANCES.index, selected)) == expected_indices


@pytest.mark.parametrize("options", [{"min_area": -1}, {"max_instances": 0}, {"min_area": 9, "max_area": 8}])
def test_invalid_limit_names_the_parameter(options):
    with pytest.raises(MasklikeError, match=list(options)[-1]):
        SegmentOptions(**options)
