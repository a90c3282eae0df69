"""Write small labeled data sets."""

import numpy as np
from PIL import Image

HEADER = "set,class,query,references"


def save_image(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(values, np.uint8)).save(path, **options)
    return path


def make_square_scene(seed, size_hw=(40, 48)):
    """Return noise with a red square, and the square's mask."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(0, 90, (*size_hw, 3), dtype=np.uint8)
    mask = np.zeros(size_hw, np.uint8)
    top, left = generator.integers(2, 18, 2)
    mask[top : top + 18, left : left + 18] = 255
    pixels[mask > 0] = 230, 40, 40
    return pixels, mask


def write_labeled_set(directory, image_names, classes=("square",), seed=0):
    for index, name in enumerate(image_names):
        pixels, mask = make_square_scene(seed + index)
        save_image(directory / "images" / f"{name}.jpg", pixels)
        for class_name in classes:
            save_image(directory / "masks" / class_name / f"{name}.png", mask)
    return directory


def write_episode_tables(directory):
    """Write episodes.csv with five episodes in two sets, and absent.csv with two in the first."""
    write_labeled_set(directory / "shapes", ["001", "002", "003"], ["square", "block"])
    write_labeled_set(directory / "cells", ["a", "b"], ["cell"], seed=10)
    for name in ("101", "102"):
        save_image(directory / "shapes/images" / f"{name}.jpg", np.full((40, 48, 3), int(name)))
    rows = ["shapes,square,001,002 003", "shapes,block,001,003 002", "shapes,square,002,003 001"]
    (directory / "episodes.csv").write_text(
        "\n".join([HEADER, *rows, "cells,cell,a,b", "cells,cell,b,a"]) + "\n"
    )
    (directory / "absent.csv").write_text(f"{HEADER}\nshapes,square,101,002\nshapes,square,102,003\n")
    return directory / "episodes.csv"


def get_sample_names(episode):
    return [sample.name for sample in (episode.query, *episode.references)]
