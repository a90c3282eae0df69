"""Freely licensed images that ship with scikit-image, split into disjoint reference and query crops."""

from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from masklike.core.atomic import write_atomic
from masklike.core.example import Example
from masklike.io.exports.encoders import encode_jpeg


def load_demo_examples() -> list[Example]:
    """Return a gland, a coin and an eye, each labeled with a box."""
    return [
        Example(data.immunohistochemistry()[305:, 190:], class_name="gland", box=(60, 6, 186, 206)),
        Example(data.coins()[:, :134], class_name="coin", box=(82, 104, 123, 145)),
        Example(data.chelsea()[:, :245], class_name="eye", box=(134, 84, 209, 150)),
    ]


def load_demo_queries() -> dict[str, np.ndarray]:
    """Return the remainder of the examples' images, and one image with none of the three classes."""
    return {
        "tissue": data.immunohistochemistry()[:305],
        "coins": data.coins()[:, 134:],
        "cat": data.chelsea()[:, 245:],
        "rocket": data.rocket(),
    }


def write_timing_images(directory: Path, count: int) -> Example:
    """Write `count` distinct 640 x 480 crops of a cup, and return an example of it."""
    image, generator = Image.fromarray(data.coffee()), np.random.default_rng(0)
    for index in range(count):
        left, top, right, bottom = generator.uniform(0, (90, 15, 90, 15))
        crop = image.resize((640, 480), box=(left, top, image.width - right, image.height - bottom))
        write_atomic(directory / f"{index:05}.jpg", encode_jpeg(np.asarray(crop), quality=90))
    return Example(data.coffee(), box=(168, 15, 412, 310))
