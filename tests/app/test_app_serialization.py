import re

import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays

from masklike.app.serialization import deserialize_instances, serialize_instances, trace_outline
from masklike.core.result import Instance


def rasterize_path(path, size_hw):
    """Return the even-odd fill of an SVG path that has only axis-aligned segments."""
    mask = np.zeros(size_hw, bool)
    for contour in path.split("z")[:-1]:
        vertices = np.cumsum(np.reshape(list(map(int, re.findall(r"-?\d+", contour))), (-1, 2)), axis=0)
        for (x, y), (_, next_y) in zip(vertices, np.roll(vertices, -1, axis=0), strict=True):
            mask[min(y, next_y) : max(y, next_y), x:] ^= True
    return mask


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(arrays(bool, (9, 12)).filter(np.any))
def test_outline_and_run_length_code_are_lossless(mask):
    [payload] = serialize_instances([Instance.from_mask(mask, "object", 1)])
    assert (rasterize_path(payload.outline, mask.shape) == mask).all()
    assert (deserialize_instances([payload], mask.shape)[0].mask == mask).all()


def test_downscaled_outline_preserves_a_thin_instance():
    mask = np.zeros((2000, 3000), bool)
    mask[500, 100:2900] = True
    outline = trace_outline(Instance.from_mask(mask, "object", 1), 300)
    assert rasterize_path(outline, mask.shape)[500, 100:2900].all()
