"""Fit the weights of the presence score, and report its accuracy with each dataset left out of the fit.

Usage: PYTHONPATH=tests python benchmarks/presence.py ROWS TABLE ABSENT [DIRECTORY...] [--plot PNG]

ROWS is a directory of measured statistics, one file for each concept, so an interrupted run resumes. There
are four kinds of query: those of TABLE and ABSENT in the sets that ABSENT covers ("scenes"), those of TABLE's
other sets ("domains"), crops of TABLE's images with and without the object ("windows"), and the images of
each DIRECTORY ("parts"). A DIRECTORY has `images/`, and `masks/` or `labels/` for those that show the class.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from capabilities import POOL_SIZE, crop_windows, group_by_class
from PIL import Image
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import binomtest, mannwhitneyu

from masklike import Example, Segmenter
from masklike.core.paths import get_cache_directory
from masklike.evaluation.benchmarks import load_benchmark
from masklike.evaluation.episodes import group_by, hash_values
from masklike.io.images import read_image
from masklike.methods.default.presence import Statistics
from masklike.ops.maps import compute_coverage
from masklike.visualization.plots import Point, plot_series

WINDOW_REFERENCE_COUNT, PART_REFERENCE_COUNT, RESERVED_NEGATIVE_COUNT = 3, 4, 8
# The total weight of each kind's negatives and positives in the fit.
CLASS_WEIGHTS = {"scenes": (450, 450), "domains": (0, 300), "windows": (300, 300), "parts": (300, 300)}
PENALTY = 0.25  # On the squared weights of standardized statistics.


def list_table_trials(table_path, absent_path):
    """Yield a kind, a dataset, a reference image and mask, and an image and mask or None for each query."""
    benchmark = load_benchmark(table_path, absent_table=absent_path)
    absent, scene_sets = set(benchmark.absent_episodes), {e.set_name for e in benchmark.absent_episodes}
    by_reference = group_by(
        [*benchmark.episodes, *benchmark.absent_episodes], lambda e: (e.set_name, e.class_name, e.references)
    )
    for (set_name, class_name, (reference,)), episodes in by_reference.items():
        queries = [
            episode.query.read()[:2] if episode not in absent else (episode.query.read().image, None)
            for episode in episodes
        ]
        is_scene = (
            set_name in scene_sets
        )  # These are few sets, so each is left out in two halves of its classes.
        dataset = f"{set_name} {int(hash_values(class_name), 16) % 2}" if is_scene else set_name
        yield "scenes" if is_scene else "domains", dataset, reference.read()[:2], queries
    for episodes in group_by_class(benchmark.episodes).values():
        if len(episodes) < 3 * WINDOW_REFERENCE_COUNT:
            continue
        crops = [crop_windows(episode.query) for episode in episodes[:POOL_SIZE]]
        pairs = [crop for crop in crops[1:] if crop[2] is not None]
        for reference in [crops[0], *pairs][:WINDOW_REFERENCE_COUNT] if len(pairs) > 4 else []:
            others = [crop for crop in pairs if crop is not reference]
            queries = [crop[:2] for crop in others] + [(crop[2], None) for crop in others]
            yield "windows", episodes[0].set_name, reference[:2], queries


def list_directory_trials(directory):
    """Use each of the first images with a mask as the reference, and the images after them as queries."""
    masks = {path.stem: path for name in ("masks", "labels") for path in directory.glob(f"{name}/*.png")}

    def read_sample(path):
        return path, np.array(Image.open(masks[path.stem])) > 0

    paths = sorted((directory / "images").iterdir())
    positives, negatives = ([path for path in paths if (path.stem in masks) == x] for x in (True, False))
    queries = [read_sample(path) for path in positives[PART_REFERENCE_COUNT:]]
    queries += [(path, None) for path in negatives[RESERVED_NEGATIVE_COUNT:]]
    for path in positives[:PART_REFERENCE_COUNT] if negatives else positives[PART_REFERENCE_COUNT - 1 :][:1]:
        yield "parts" if negatives else "domains", directory.name, read_sample(path), queries


def measure_trial(segmenter, reference, queries):
    """Return whether each query shows the class, whether its best patches miss it, and its `Statistics`."""
    concept = segmenter.learn([Example(*reference)], validate=False)
    segmenter.check_concept(concept)
    method, states = segmenter._fitted[concept]
    rows = []
    for image, mask in queries:
        scores = method.score_image(segmenter._encode_image(read_image(image)), *states.values())
        is_missed = False
        if mask is not None:
            coverage = compute_coverage(
                torch.from_numpy(mask.copy()), scores.foreground_score.shape
            ).flatten()
            is_missed = not coverage[scores.foreground_score.flatten().topk(3).indices].any()
        rows.append([mask is not None, is_missed, *scores.statistics])
    return rows


def predict_presence(parameters, statistics):
    """Mirror `compute_presence`: the parameters are two offsets, then one weight for each statistic."""
    terms = statistics * parameters[2:]
    return expit(-np.logaddexp(-parameters[0] - terms[:, 0], -parameters[1] - terms[:, 1:].sum(axis=1)))


def fit_parameters(statistics, labels, weights):
    mean, deviation = statistics.mean(axis=0), statistics.std(axis=0)

    def compute_loss(parameters):
        presence = predict_presence(parameters, (statistics - mean) / deviation).clip(1e-9, 1 - 1e-9)
        return (
            -weights @ np.log(np.where(labels, presence, 1 - presence))
            + PENALTY * (parameters[2:] ** 2).sum()
        )

    parameters = minimize(compute_loss, np.r_[3, 2, 2, np.zeros(statistics.shape[1] - 1)]).x
    slopes = parameters[2:] / deviation
    return np.r_[parameters[0] - slopes[0] * mean[0], parameters[1] - slopes[1:] @ mean[1:], slopes]


def plot_reliability(presence, labels, kinds):
    series = {"ideal": [Point(x, x, x, x) for x in (0, 1)]}
    for kind in ("scenes", "windows", "parts"):
        scores, is_present = presence[kinds == kind], labels[kinds == kind]
        bins = [(scores * 5).astype(int) == index for index in range(5)]
        tests = [
            (scores[x].mean(), binomtest(int(is_present[x].sum()), int(x.sum()))) for x in bins if x.any()
        ]
        series[kind] = [Point(score, test.statistic, *test.proportion_ci()) for score, test in tests]
    return plot_series(series, "Reliability, each dataset left out", "Presence score", "Fraction present")


def report_fit(trials, plot_path):
    kinds, datasets = (
        np.array([trial[key] for trial in trials for _ in trial["rows"]]) for key in ("kind", "set")
    )
    rows = np.array([row for trial in trials for row in trial["rows"]])
    labels, statistics, weights = rows[:, 0] > 0, rows[:, 2:], np.zeros(len(rows))
    for kind, totals in CLASS_WEIGHTS.items():
        for label, total in enumerate(totals):
            selected = (kinds == kind) & (labels == label)
            weights[selected] = total / max(selected.sum(), 1)
    weights[rows[:, 1] > 0] = 0  # Rejecting a query whose mask would be wrong loses nothing.
    presence = np.zeros(len(rows))
    for dataset in np.unique(datasets):
        kept = datasets != dataset
        parameters = fit_parameters(statistics[kept], labels[kept], weights[kept])
        presence[~kept] = predict_presence(parameters, statistics[~kept])
    for kind in CLASS_WEIGHTS:
        present, absent = (presence[(kinds == kind) & (labels == label)] for label in (True, False))
        line = f"{kind}: {np.mean(present >= 0.5):.1%} of {len(present)} positives pass"
        if len(absent):
            auroc = mannwhitneyu(present, absent).statistic / len(present) / len(absent)
            line += f", {np.mean(absent >= 0.5):.1%} of {len(absent)} negatives; AUROC {auroc:.3f}"
        print(line)
    names = ("similarity offset", "contrast offset", *Statistics._fields)
    print(dict(zip(names, fit_parameters(statistics, labels, weights).round(2).tolist(), strict=True)))
    if plot_path:
        plot_path.write_bytes(plot_reliability(presence, labels, kinds))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", type=Path)
    parser.add_argument("table")
    parser.add_argument("absent", type=Path)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--cache", type=Path, default=get_cache_directory() / "features")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    measure = partial(
        measure_trial, Segmenter(arguments.preset, cache=arguments.cache, options={"pixel_head": False})
    )
    trials = list(list_table_trials(arguments.table, arguments.absent))
    trials += [trial for directory in arguments.directories for trial in list_directory_trials(directory)]
    arguments.rows.mkdir(parents=True, exist_ok=True)
    paths = [
        arguments.rows / f"{hash_values(arguments.preset, *trial[:2], i)}.json"
        for i, trial in enumerate(trials)
    ]
    for index in np.random.default_rng().permutation(len(trials)):  # Several processes can share the work.
        if not paths[index].exists():
            kind, dataset, reference, queries = trials[index]
            paths[index].write_text(
                json.dumps({"kind": kind, "set": dataset, "rows": measure(reference, queries)})
            )
    report_fit([json.loads(path.read_text()) for path in paths], arguments.plot)


if __name__ == "__main__":
    main()
