"""`masklike eval`: score methods and presets on labeled images."""

import argparse
from dataclasses import replace
from pathlib import Path

from masklike.cli.examples import add_annotation_arguments, get_annotation_options
from masklike.cli.options import add_settings_arguments, parse_positive_int, parse_settings, split_assignment
from masklike.cli.reading import add_reading_arguments, parse_read_options
from masklike.core.errors import InputError
from masklike.core.settings import Settings
from masklike.evaluation.variants import STUDIES, Variant, build_variants, get_study

MAX_SIDE = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "benchmark",
        metavar="BENCHMARK",
        help="an episode table (CSV), a labeled directory, an annotation export, "
        "or the name of a published benchmark, such as coco-20i",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("masklike-eval"),
        metavar="OUT",
        help="stores the outcome cache and a directory for each comparison (default: %(default)s)",
    )
    episodes = parser.add_argument_group("episodes")
    episodes.add_argument("--data", type=Path, metavar="DIR", help="published data sets (default: .)")
    episodes.add_argument(
        "--shots", type=parse_positive_int, default=1, metavar="K", help="references per episode"
    )
    episodes.add_argument(
        "--sets", nargs="+", action="extend", default=[], metavar="NAME", help="only these sets or folds"
    )
    episodes.add_argument(
        "--limit", type=parse_positive_int, metavar="N", help="only N query images of each set"
    )
    episodes.add_argument(
        "--absent", type=Path, metavar="TABLE", help="also score absence, on these queries without the class"
    )
    episodes.add_argument(
        "--score-at",
        type=parse_score_side,
        metavar="SIDE",
        help="compare masks on a square of this side, or at the 'original' size (default: the benchmark's)",
    )
    add_annotation_arguments(parser)
    add_settings_arguments(parser, several=True)
    variants = parser.add_argument_group("variants")
    variants.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=V1,V2",
        help="try each value of an option, encoder or decoder; several sweeps multiply; seeds are pooled",
    )
    variants.add_argument("--study", metavar="NAME", help=f"a paper's comparison: {', '.join(STUDIES)}")
    caching = parser.add_argument_group("caching")
    feature_cache = caching.add_mutually_exclusive_group()
    feature_cache.add_argument(
        "--cache", type=Path, metavar="DIR", help="feature cache (default: under $MASKLIKE_CACHE if set)"
    )
    feature_cache.add_argument(
        "--no-cache", action="store_true", help="cache no features; run variants separately to compare times"
    )
    caching.add_argument("--fresh", action="store_true", help="recompute the outcomes cached in OUT")
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the scores. The exit status is 1 if an episode failed."""
    variants = _parse_variants(arguments)
    read_options = parse_read_options(arguments)

    from masklike.evaluation.benchmarks import load_benchmark

    benchmark = load_benchmark(
        arguments.benchmark,
        shots=arguments.shots,
        data_directory=arguments.data,
        absent_table=arguments.absent,
        read_options=read_options,
        **get_annotation_options(arguments),
    ).select_subset(arguments.sets, arguments.limit)
    if arguments.score_at is not None:
        benchmark = replace(benchmark, score_side=arguments.score_at or None)

    # Imported late, so that invalid arguments are reported without waiting for torch.
    from masklike.core.paths import get_cache_directory
    from masklike.evaluation.evaluate import evaluate_variants
    from masklike.evaluation.report import format_report

    cache = None if arguments.no_cache else arguments.cache or get_cache_directory() / "features"
    record, record_directory = evaluate_variants(
        benchmark, variants, arguments.output, cache, read_options, fresh=arguments.fresh
    )
    print(f"{format_report(record)}\nThe record and the figures are in {record_directory}")
    return 1 if record.failures else 0


def parse_score_side(text: str) -> int:
    """Parse a side in pixels; 'original' is returned as 0."""
    if text != "original" and parse_positive_int(text) > MAX_SIDE:
        raise argparse.ArgumentTypeError(f"{text} is over the limit of {MAX_SIDE}")
    return 0 if text == "original" else int(text)


def _parse_variants(arguments: argparse.Namespace) -> list[Variant]:
    study = get_study(arguments.study)
    sweeps: dict[str, list[str]] = {}
    for name, value_list in map(split_assignment, arguments.sweep):
        values = [value.strip() for value in value_list.split(",")]
        if not all(values):
            raise InputError(f"The sweep of {name!r} has an empty value. Write it as {name}=V1,V2.")
        sweeps.setdefault(name, []).extend(values)
    base_settings = [
        parse_settings(arguments, preset=preset, method=method)
        for preset in arguments.preset or [Settings.preset]
        for method in arguments.method or [study.method]
    ]
    return build_variants(base_settings, study, sweeps)
