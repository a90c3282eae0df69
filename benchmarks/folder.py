"""Measure a run over COUNT small images: `PYTHONPATH=tests python benchmarks/folder.py COUNT [OPTION]`.

`--list` measures only the listing. `--store` replaces inference with a constant result.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from masklike.batch.discover import find_images


def measure_call(label, function, image_count):
    start_seconds = time.process_time()
    function()
    seconds, peak_megabytes = (
        time.process_time() - start_seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )
    milliseconds = 1000 * seconds / image_count
    print(f"{label}: {seconds:.1f} s of CPU, {milliseconds:.2f} ms per image, peak {peak_megabytes:.0f} MB")


def measure_listing(root, image_count):
    for index in range(image_count):
        (root / f"{index}.jpg").touch()
    measure_call("listing", lambda: find_images([root]), image_count)


def measure_run(root, image_count):
    import tiny_models
    import torch
    from transformers import Dinov2Config, Dinov2Model

    from masklike import Example, Segmenter
    from masklike.batch.run import segment_folder

    rng = np.random.default_rng(0)
    (root / "in").mkdir()
    for index in range(image_count):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(root / f"in/{index}.png")
    # A grid of 6 x 6 patches and a method without SAM, so that the overhead of the run dominates.
    config = Dinov2Config(**tiny_models.VIT, image_size=112, patch_size=56, mlp_ratio=1)
    torch.manual_seed(0)
    Dinov2Model(config).save_pretrained(root / "encoder")
    networks = {"encoder": str(root / "encoder"), "decoder": tiny_models.save("sam", root / "sam")}
    segmenter = Segmenter("fast", method="insid3", runtime="torch", **networks)
    concept = segmenter.learn([Example(root / "in/0.png", np.tri(32, dtype=bool))])
    result = segmenter.segment(root / "in/0.png", concept)
    if "--store" in sys.argv:
        segmenter.segment = lambda *_, **__: result
    for label in ("run", "resume"):
        measure_call(
            label, lambda: segment_folder(root / "in", root / "out", segmenter, concept), image_count
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        (measure_listing if "--list" in sys.argv else measure_run)(
            Path(temporary_directory), int(sys.argv[1])
        )
