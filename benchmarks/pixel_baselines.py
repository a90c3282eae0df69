"""Compare masklike with a random forest on filter features, as ilastik would fit it.

Each directory has `images/`, and either `labels/` (instance label images) or `masks/` (0 and 255). With N
examples, images [4 - N, 4) are the examples, and those from index 4 are scored: by F1 at IoU 0.5 and count
error for instances, and by Dice for masks. The forest requires scikit-learn.
"""

import argparse
import itertools
import time
import warnings
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.feature import multiscale_basic_features
from skimage.segmentation import find_boundaries, watershed

from masklike import Example, Segmenter
from masklike.evaluation.object_metrics import count_instances
from masklike.io.images import read_image
from masklike.io.instance_labels import compact_labels, paint_instances, split_instances

RESERVED_EXAMPLE_COUNT = 4
BACKGROUND, INTERIOR, BOUNDARY = range(3)


def load_samples(directory):
    """Return (image path, ground truth) pairs. The ground truth is integer labels or a bool mask."""
    samples = []
    for path in sorted((directory / "images").iterdir()):
        if (label_path := directory / "labels" / f"{path.stem}.png").exists():
            samples.append((path, compact_labels(np.array(Image.open(label_path)))))
        else:
            samples.append((path, np.array(Image.open(directory / "masks" / f"{path.stem}.png")) > 127))
    return samples


def compute_scores(predictions, truths):
    """Return the metrics by name, pooled over the images. The first is the main one."""
    pairs = list(zip(predictions, truths, strict=True))
    if truths[0].dtype == bool:
        overlap = sum(np.count_nonzero(prediction[truth]) for prediction, truth in pairs)
        return {"dice": 2 * overlap / sum(map(np.count_nonzero, [*predictions, *truths]))}
    counts = [count_instances(split_instances(prediction, ""), truth) for prediction, truth in pairs]
    predicted, true, matched = np.array([(each.predicted, each.true, each.matches[0]) for each in counts]).T
    return {
        "f1": 2 * matched.sum() / (predicted.sum() + true.sum()),
        "count_error": np.abs(predicted - true).sum() / true.sum(),
    }


def fit_masklike(samples, arguments):
    segmenter = Segmenter(arguments.preset)
    concept = segmenter.learn(
        [
            Example(path, truth) if truth.dtype == bool else Example(path, instance_labels=truth)
            for path, truth in samples
        ]
    )

    def predict_labels(path):
        result = segmenter.segment(path, concept)
        return paint_instances(result.instances, result.size_hw)

    return predict_labels


@lru_cache(RESERVED_EXAMPLE_COUNT)
def compute_features(path, channel_count):
    """Return (H, W, F) intensity, gradient and Hessian features of each channel, at five scales."""
    channels = read_image(path).pixels[..., :channel_count]
    return multiscale_basic_features(channels, sigma_min=0.7, sigma_max=10, num_sigma=5, channel_axis=-1)


def get_pixel_classes(truth):
    """Return (H, W) classes. Instances get a boundary class two pixels wide, which separates them."""
    classes = (truth > 0).astype(np.uint8)
    if truth.dtype != bool:
        classes[ndimage.binary_dilation(find_boundaries(truth, mode="inner")) & (truth > 0)] = BOUNDARY
    return classes


def separate_instances(probabilities, threshold, seed_distance, min_area):
    """Run a distance watershed in the foreground, from the cores of the confident interior."""
    distances = ndimage.distance_transform_edt(probabilities[..., INTERIOR] > threshold)
    seeds = ndimage.label(distances > seed_distance)[0]
    elevation = probabilities[..., BOUNDARY] - distances
    labels = watershed(elevation, seeds, mask=probabilities[..., BACKGROUND] < 0.5)
    return labels * (np.bincount(labels.ravel()) >= min_area)[labels]


def fit_forest(samples, arguments):
    """Fit a forest to random pixels, and choose the post-processing that scores best on the examples."""
    from sklearn.ensemble import RandomForestClassifier

    channel_count = 3 if any(np.ptp(read_image(path).pixels, axis=2).any() for path, _ in samples) else 1
    generator, features, classes = np.random.default_rng(0), [], []
    for path, truth in samples:
        rows, columns = generator.integers(truth.shape, size=(arguments.pixels // len(samples), 2)).T
        features.append(compute_features(path, channel_count)[rows, columns])
        classes.append(get_pixel_classes(truth)[rows, columns])
    forest = RandomForestClassifier(arguments.trees, min_samples_leaf=2, random_state=0)
    forest.fit(np.concatenate(features), np.concatenate(classes))

    def predict_probabilities(path):
        values = compute_features(path, channel_count)
        probabilities = np.zeros((values[..., 0].size, 3))
        probabilities[:, forest.classes_] = forest.predict_proba(values.reshape(-1, values.shape[2]))
        return ndimage.gaussian_filter(probabilities.reshape(*values.shape[:2], 3), 1, axes=(0, 1))

    truths = [truth for _, truth in samples]
    if truths[0].dtype == bool:
        candidates = [(threshold,) for threshold in (0.2, 0.3, 0.4, 0.5, 0.6)]

        def postprocess(probabilities, threshold):
            return probabilities[..., INTERIOR] > threshold

    else:
        areas = np.concatenate([np.bincount(truth.ravel())[1:] for truth in truths])
        radius = np.sqrt(np.median(areas) / np.pi)
        candidates = itertools.product((0.5, 0.65, 0.8), (0, radius / 5), [np.quantile(areas, 0.1) / 2])
        postprocess = separate_instances
    example_probabilities = [predict_probabilities(path) for path, _ in samples]

    def score_candidate(parameters):
        predictions = [postprocess(each, *parameters) for each in example_probabilities]
        return next(iter(compute_scores(predictions, truths).values()))

    best_parameters = max(candidates, key=score_candidate)
    return lambda path: postprocess(predict_probabilities(path), *best_parameters)


METHODS = {"masklike": fit_masklike, "forest": fit_forest}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    example_counts = range(1, RESERVED_EXAMPLE_COUNT + 1)
    parser.add_argument("--examples", nargs="+", type=int, choices=example_counts, default=[1, 4])
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--pixels", type=int, default=200_000, help="the forest's training pixels")
    parser.add_argument("--trees", type=int, default=100)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for directory, method in itertools.product(arguments.directories, arguments.methods):
        start_time, samples = time.process_time(), load_samples(directory)
        examples, queries = samples[:RESERVED_EXAMPLE_COUNT], samples[RESERVED_EXAMPLE_COUNT:]
        predictors = [METHODS[method](examples[-count:], arguments) for count in arguments.examples]
        # Query by query, so that all example counts share its features.
        predictions = zip(*([predict(path) for predict in predictors] for path, _ in queries), strict=True)
        for count, each in zip(arguments.examples, predictions, strict=True):
            scores = compute_scores(each, [truth for _, truth in queries])
            cells = " ".join(f"{name}={value:.3f}" for name, value in scores.items())
            print(f"{directory.name:24}{method:10}examples={count} {cells}")
        print(f"{directory.name:24}{method:10}cpu_seconds={time.process_time() - start_time:.0f}", flush=True)


if __name__ == "__main__":
    main()
