"""Measure what `masklike eval` does not.

Usage: PYTHONPATH=tests python benchmarks/capabilities.py COMMAND PRESET [TABLE]

counts PRESET                     objects found in scenes with known counts
classes PRESET TABLE              each class's IoU alone, and in competition with all classes of its set
negatives PRESET TABLE            the effect of three negative examples on presence AUROC
suggestions PRESET TABLE          the suggested examples against the mean of random ones
"""

import sys
import warnings
from collections import defaultdict
from itertools import batched

import numpy as np
from scenes import EXAMPLE_COINS, count_matches, make_scene
from scipy.stats import bootstrap, mannwhitneyu

from masklike import Example, Segmenter
from masklike.core.paths import get_cache_directory
from masklike.evaluation.benchmarks import load_benchmark
from masklike.evaluation.episodes import group_by
from masklike.evaluation.metrics import PixelCounts, count_pixels
from masklike.io.images import read_image
from masklike.ops.maps import resize_bilinear

# Size, objects, their diameter, and the fraction that touch another.
SCENES = [
    ((480, 640), 1, 60, 0),
    ((600, 800), 20, 60, 0.6),
    ((1200, 1600), 100, 60, 0.6),
    ((1500, 2000), 300, 40, 0.6),
    ((4000, 6000), 1, 40, 0),
]
NEGATIVE_COUNT, POOL_SIZE, RANDOM_CHOICE_COUNT = 3, 24, 3
SUGGESTION_POOL_SIZE, MIN_SUGGESTION_POOL_SIZE = 12, 8
CACHE_DIRECTORY = get_cache_directory() / "features"


def measure_counts(segmenter):
    for size_hw, count, diameter, touching in SCENES:
        pixels, labels = make_scene((400, 400), 2, diameter, 11, coins=EXAMPLE_COINS)
        concept = segmenter.learn([Example(pixels, labels > 0)])
        pixels, labels = make_scene(size_hw, count, diameter, 12, touching=touching)
        instances = segmenter.segment(pixels, concept).instances
        match_count = count_matches(instances, labels)
        matches = f"{match_count} matched, {len(instances) - match_count} unmatched"
        print(f"{size_hw}, {count} of {diameter} px: {matches}", flush=True)


def group_by_class(episodes):
    return group_by(episodes, lambda episode: f"{episode.set_name}/{episode.class_name}")


def measure_classes(segmenter, table_path):
    """Score the queries that are labeled for several classes, where the class reaches the threshold."""
    segmenter = Segmenter(segmenter.settings.preset, cache=CACHE_DIRECTORY, options={"pixel_head": False})
    for set_name, episodes in group_by(load_benchmark(table_path).episodes, lambda x: x.set_name).items():
        queries = [x for x in group_by(episodes, lambda x: x.query.name).values() if len(x) > 1]
        if not queries:
            continue
        references = {episode.class_name: episode.references[0] for episode in episodes}
        examples = [Example(*sample.read()[:2], name) for name, sample in references.items()]
        concept, counts = segmenter.learn(examples, validate=False), defaultdict(list)
        reference_names = {sample.name for sample in references.values()}
        for query in (x for x in queries if x[0].query.name not in reference_names):
            image = query[0].query.read().image
            results = [segmenter.segment(image, concept, overlap=x, tile=False) for x in (True, False)]
            for episode in (x for x in query if results[0].scores[x.class_name] >= concept.min_score):
                masks = (result.mask_of(episode.class_name) for result in results)
                counts[episode.class_name].append([count_pixels(x, episode.query.read()) for x in masks])
        ious = {
            name: [100 * PixelCounts(*x).iou for x in np.sum(rows, axis=0)] for name, rows in counts.items()
        }
        ious = ious if len(ious) < 5 else {"mean": np.mean(list(ious.values()), axis=0)}
        for name, (alone, together) in ious.items():
            print(
                f"{set_name}, {name}: {alone:.1f} alone, {together:.1f} among {len(references)}", flush=True
            )


def crop_windows(sample):
    """Of 25 crops a third of the image's size, return the fullest, its mask, and an empty one or None."""
    image, mask, *_ = sample.read()
    pixels, (height, width) = read_image(image).pixels, np.array(mask.shape) // 3
    corners = [(height * row // 2, width * column // 2) for row in range(5) for column in range(5)]
    windows = [np.s_[top : top + height, left : left + width] for top, left in corners]
    emptiest, *_, fullest = sorted(windows, key=lambda window: mask[window].sum())
    return pixels[fullest], mask[fullest], None if mask[emptiest].any() else pixels[emptiest]


def measure_negatives(segmenter, table_path):
    """Use a class's first image as the reference and the next few as negatives, and score the others."""
    rows = []
    for episodes in group_by_class(load_benchmark(table_path).episodes).values():
        if len(episodes) < 3 * NEGATIVE_COUNT:
            continue
        (image, mask, _), *others = (crop_windows(episode.query) for episode in episodes[:POOL_SIZE])
        others = [each for each in others if each[2] is not None]
        negative_examples = [Example(empty, negative=True) for _, _, empty in others[:NEGATIVE_COUNT]]
        concepts = [
            segmenter.learn([Example(image, mask), *negative_set]) for negative_set in ([], negative_examples)
        ]
        for full, _, empty in others[NEGATIVE_COUNT:]:
            for is_present, window in enumerate((empty, full)):
                results = (segmenter.segment(window, each, min_score=1, tile=False) for each in concepts)
                rows.append([is_present, *(result.score for result in results)])
    is_present, *columns = np.array(rows).T
    for label, scores in zip(("without", "with"), columns, strict=True):
        present_scores, absent_scores = scores[is_present == 1], scores[is_present == 0]
        auroc = (
            mannwhitneyu(present_scores, absent_scores).statistic / len(present_scores) / len(absent_scores)
        )
        print(
            f"{label} negatives: AUROC {auroc:.3f}; passing: "
            f"{np.mean(absent_scores >= 0.5):.1%} of {len(absent_scores)} absent, "
            f"{np.mean(present_scores >= 0.5):.1%} of {len(present_scores)} present"
        )


def measure_suggestions(segmenter, table_path):
    """Compare the suggested first and second example of each pool with random ones.

    To save time, a class is fitted without views, and masks come from the score map without SAM.
    """
    options = {"views": False, "pixel_head": False}
    segmenter = Segmenter(segmenter.settings.preset, cache=CACHE_DIRECTORY, options=options)
    generator, gains = np.random.default_rng(0), {0: [], 1: []}
    for episodes in group_by_class(load_benchmark(table_path).episodes).values():
        for pool in batched(
            (episode.query.read() for episode in episodes), SUGGESTION_POOL_SIZE, strict=False
        ):
            for known_count in gains if len(pool) >= MIN_SUGGESTION_POOL_SIZE else ():
                known, candidates = pool[:known_count], pool[known_count:]
                concept = segmenter.learn([Example(x.image, x.mask) for x in known]) if known else None
                indices = segmenter.suggest([each.image for each in candidates], 1, concept=concept)
                indices += generator.choice(len(candidates), RANDOM_CHOICE_COUNT, replace=False).tolist()
                queries = [each for index, each in enumerate(candidates) if index not in indices]
                scores = [score_examples(segmenter, [*known, candidates[i]], queries) for i in indices]
                gains[known_count].append(scores[0] - np.mean(scores[1:]))
    for known_count, values in gains.items():
        low, high = bootstrap([values], np.mean, rng=0).confidence_interval
        print(f"#{known_count + 1}, {len(values)} pools: {np.mean(values):+.1f} [{low:+.1f}, {high:+.1f}]")


def score_examples(segmenter, samples, queries):
    """Return the mean IoU over the queries, in percent."""
    concept = segmenter.learn([Example(each.image, each.mask) for each in samples], validate=False)
    segmenter.check_concept(concept)
    (method, states), ious = segmenter._fitted[concept], []
    for query in queries:
        image = segmenter._encode_image(read_image(query.image))
        logits = method.predict_regions(
            image, method.score_image(image, *states.values()), use_sam=False
        ).logits
        ious.append(count_pixels(resize_bilinear(logits, query.mask.shape).numpy() > 0, query).iou)
    return 100 * np.mean(ious)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    command, preset, *table_paths = sys.argv[1:]
    measure = {
        "counts": measure_counts,
        "classes": measure_classes,
        "negatives": measure_negatives,
        "suggestions": measure_suggestions,
    }[command]
    measure(Segmenter(preset, cache=CACHE_DIRECTORY if table_paths else None), *table_paths)
