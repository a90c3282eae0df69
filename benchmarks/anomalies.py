"""Compare a concept from negative images alone with AnomalyDINO's nearest-patch rule on the same encoder.

Usage: python benchmarks/anomalies.py PRESET DIRECTORY...

Each directory has `images/`, and `masks/` for those with a defect. The first eight good images are the
examples. The other good ones are scored, with the defective ones from index 4 as in `presence.py`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.stats import mannwhitneyu

from masklike import Example, Segmenter
from masklike.core.paths import get_cache_directory
from masklike.io.images import read_image
from masklike.ops.features import l2_normalize

GOOD_EXAMPLE_COUNT, RESERVED_DEFECT_COUNT = 8, 4
TOP_FRACTION = 0.01  # AnomalyDINO averages this fraction of the largest patch distances.


def compute_auroc(defective_scores, good_scores):
    return mannwhitneyu(defective_scores, good_scores).statistic / len(defective_scores) / len(good_scores)


def score_nearest_patches(segmenter, examples, paths):
    def extract_patches(path):
        return l2_normalize(segmenter._encode_image(read_image(path)).features.normed).flatten(0, 1)

    bank = torch.cat([extract_patches(path) for path in examples])
    all_distances = (1 - (extract_patches(path) @ bank.T).amax(dim=1) for path in paths)
    return [float(x.topk(round(TOP_FRACTION * len(x))).values.mean()) for x in all_distances]


def measure_directory(segmenter, directory):
    masks = {path.stem: np.array(Image.open(path)) > 127 for path in (directory / "masks").iterdir()}
    paths = sorted((directory / "images").iterdir())
    defective = [path for path in paths if path.stem in masks][RESERVED_DEFECT_COUNT:]
    good = [path for path in paths if path.stem not in masks]
    examples, good = good[:GOOD_EXAMPLE_COUNT], good[GOOD_EXAMPLE_COUNT:]
    concept = segmenter.learn([Example(path, negative=True) for path in examples])
    found, passed = ([segmenter.segment(path, concept) for path in group] for group in (defective, good))
    pairs = [(result.mask, masks[path.stem]) for result, path in zip(found, defective, strict=True)]
    return {
        "AUROC": compute_auroc([result.score for result in found], [result.score for result in passed]),
        "recall": np.mean([(actual & expected).any() for actual, expected in pairs]),
        "false alarms": np.mean([result.mask.any() for result in passed]),
        "IoU": np.mean([(actual & expected).sum() / (actual | expected).sum() for actual, expected in pairs]),
        "nearest-patch AUROC": compute_auroc(
            *(score_nearest_patches(segmenter, examples, group) for group in (defective, good))
        ),
    }


if __name__ == "__main__":
    preset, *directories = sys.argv[1:]
    segmenter = Segmenter(preset, cache=get_cache_directory() / "features")
    for directory in map(Path, directories):
        metrics = measure_directory(segmenter, directory)
        print(directory.name, ", ".join(f"{name} {value:.3f}" for name, value in metrics.items()), flush=True)
