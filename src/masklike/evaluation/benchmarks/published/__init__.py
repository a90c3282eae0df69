"""The registry of published benchmarks: each one's directory layout and episode sampler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks.published import domains, objects, parts
from masklike.evaluation.benchmarks.published.sampling import SEED
from masklike.evaluation.episodes import Benchmark, Episode

_MATCHER_DOCS = "datasets/README.md in github.com/aim-uofa/Matcher"
_INSID3_DOCS = "docs/data.md in github.com/visinf/INSID3"


@dataclass(frozen=True)
class DatasetSpec:
    directory: str  # Relative to the data directory.
    layout: Sequence[str]  # Path patterns. The prefix before each one's first <placeholder> must exist.
    instructions: str  # Where to find download instructions.
    sampler: Callable[[Path, int], Iterable[Episode]]
    expected_size: tuple[int | None, int | None] = (None, None)  # Classes and 1-shot episodes.
    score_side: int | None = 1024
    seed: int | None = SEED


_ISIC = DatasetSpec(
    "ISIC",
    (f"{domains.ISIC_IMAGE_DIRECTORY}/<id>.jpg", f"{domains.ISIC_MASK_DIRECTORY}/<id>_segmentation.png"),
    _INSID3_DOCS,
    domains.sample_isic,
)
_COCO_2017 = ("coco/train2017/<id>.jpg", "coco/val2017/<id>.jpg")

PUBLISHED = {
    "coco-20i": DatasetSpec(
        "COCO2014",
        ("val2014/<id>.jpg", "annotations/val2014/<id>.png", "splits/val/<fold0 to fold3>.pkl"),
        _MATCHER_DOCS,
        objects.sample_coco,
    ),
    "lvis-92i": DatasetSpec(
        "LVIS", (*_COCO_2017, "lvis_val.pkl"), _MATCHER_DOCS, objects.sample_lvis, (920, None)
    ),
    "fss-1000": DatasetSpec(
        "FSS-1000",
        ("data/<class>/<1 to 10>.jpg and .png", "splits/test.txt"),
        _MATCHER_DOCS,
        objects.sample_fss,
        (240, 2400),
    ),
    "pascal-part": DatasetSpec(
        "Pascal-Part/VOCdevkit/VOC2010",
        (
            "JPEGImages/<id>.jpg",
            "Annotations_Part_json_merged_part_classes/<id>.json",
            "all_obj_part_to_image.json",
        ),
        _MATCHER_DOCS,
        parts.sample_pascal_part,
        (56, 8459),
    ),
    "paco-part": DatasetSpec(
        "PACO-Part",
        (*_COCO_2017, "paco/paco_part_train.pkl", "paco/paco_part_val.pkl"),
        _MATCHER_DOCS,
        parts.sample_paco_part,
        (303, None),
    ),
    "isic": _ISIC,
    "isic-gf-sam": replace(_ISIC, sampler=partial(domains.sample_isic, classes=domains.ISIC_CLASSES_GF_SAM)),
    "isic-one-class": replace(_ISIC, sampler=partial(domains.sample_isic, classes=())),
    "chest-xray": DatasetSpec(
        "LungSegmentation",
        ("CXR_png/<id>.png", "masks/<id>.png or <id>_mask.png"),
        _INSID3_DOCS,
        domains.sample_chest_xray,
    ),
    "suim": DatasetSpec(
        "SUIM",
        ("images/<id>.jpg", "masks/<FV, HD, PF, RI, RO, SR, WR>/<id>.*"),
        _INSID3_DOCS,
        domains.sample_suim,
    ),
    "isaid-5i": DatasetSpec(
        "iSAID",
        (
            "val/images/<id>.png",
            "val/semantic_png/<id>_instance_color_RGB.png",
            "splits/val/<fold0 to fold2>.txt",
        ),
        _INSID3_DOCS,
        domains.sample_isaid,
        (15, 10063),
    ),
    "perseg": DatasetSpec(
        "PerSeg",
        ("Images/<object>/00.jpg onwards", "Annotations/<object>/00.png onwards"),
        "the README of github.com/ZrrSkywalker/Personalize-SAM",
        objects.sample_perseg,
        score_side=None,
        seed=None,
    ),
}


def load_published(name: str, data_directory: Path, shots: int) -> Benchmark:
    """Sample a benchmark's episodes. `data_directory` contains all data sets, or is this one's own."""
    spec = PUBLISHED[name]
    directory = Path(spec.directory)
    required = [path.partition("<")[0] for path in spec.layout]
    roots = data_directory / directory, data_directory.joinpath(*directory.parts[1:]), data_directory
    root = next((root for root in roots if (root / required[0]).exists()), roots[0])
    remedy = (
        f"{name} needs, in {root}: {'; '.join(spec.layout)}. "
        f"To download it, see {spec.instructions}; pass its directory as --data."
    )
    if missing := [path for path in required if not (root / path).exists()]:
        raise InputError(f"{root / missing[0]} does not exist. {remedy}")
    try:
        episodes = list(spec.sampler(root, shots))
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{root} is not as published ({type(error).__name__}: {error}). {remedy}") from error
    if not episodes:
        raise InputError(f"{root} contains no episodes. {remedy}")
    return Benchmark(
        name=name,
        source=root,
        episodes=episodes,
        shots=shots,
        is_published=True,
        seed=spec.seed,
        score_side=spec.score_side,
        notes=_describe_size_mismatches(episodes, spec.expected_size) if shots == 1 else (),
    )


def _describe_size_mismatches(episodes: Sequence[Episode], expected: Sequence[int | None]) -> tuple[str, ...]:
    actual = len({(episode.set_name, episode.class_name) for episode in episodes}), len(episodes)
    return tuple(
        f"This copy has {count} {unit} instead of {expected_count}, so the scores are not comparable."
        for unit, count, expected_count in zip(("classes", "episodes"), actual, expected, strict=True)
        if expected_count not in (None, count)
    )
