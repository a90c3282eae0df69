"""Sample records for the export tests: edge-case masks on real image files."""

import numpy as np
from PIL import Image

from masklike.core.result import Instance, Result
from masklike.io.exports import Record

SIZE = (40, 56)
CLASSES = ("ring", "speck")


def make_masks():
    masks = {name: np.zeros(SIZE, bool) for name in ("ring", "block", "split", "pair", "dot")}
    masks["ring"][2:20, 3:25] = True
    masks["ring"][6:15, 8:18] = False
    masks["block"][28:, 40:] = np.tri(12, 16, 5, dtype=bool)
    masks["split"][24:30, 2:8] = masks["split"][33:38, 12:20] = True
    masks["pair"][0, 54:] = True
    masks["dot"][10, 12] = True
    return masks


def make_result(*objects, classes=CLASSES, size_hw=SIZE):
    instances = [
        Instance.from_mask(mask, name, 0.9 - index / 1000) for index, (mask, name) in enumerate(objects)
    ]
    return Result(size_hw, dict.fromkeys(classes, 0.9 if objects else 0.1), tuple(instances))


def make_complex_result(classes=CLASSES):
    names = [classes[0]] * 3 + [classes[-1]] * 2
    return make_result(*zip(make_masks().values(), names, strict=True), classes=classes)


def make_photo(size_hw=SIZE):
    rows, columns = np.indices(size_hw)
    return np.dstack([rows * 255 // size_hw[0], columns * 255 // size_hw[1], rows * 0 + 90]).astype(np.uint8)


def make_record(directory, name, result, **overrides):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_photo(result.size_hw)).save(path)
    return Record(name, name.rpartition(".")[0], path, result, **overrides)


def make_sample_records(directory, classes=CLASSES):
    """Return an image with edge-case masks, an empty image and an image with one simple mask."""
    return [
        make_record(directory, "busy.png", make_complex_result(classes)),
        make_record(directory, "empty.jpg", make_result(classes=classes)),
        make_record(
            directory, "plain.jpg", make_result((make_masks()["block"], classes[-1]), classes=classes)
        ),
    ]


def read_files(directory):
    """Return the content of every non-hidden file, by relative path."""
    paths = (
        path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".masklike")
    )
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
