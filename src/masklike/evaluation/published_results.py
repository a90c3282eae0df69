"""The scores that the papers report on the published benchmarks, and the options that they used."""

from dataclasses import dataclass

_REBASE_SOURCE = "REBASE, arXiv 2607.09082v1, Table 1, second-hand"
_NUBBLEDROP_SOURCE = "NubbleDrop, arXiv 2405.11476, Tables 1-3"
_LOGS_SOURCE = "its authors' released logs, and the tables of later papers, second-hand"

# Method, source, then each benchmark's mIoU: 1-shot and, where reported, 5-shot.
_SCORES: tuple[tuple[str, str, dict[str, tuple[float, ...]]], ...] = (
    ("rebase", _REBASE_SOURCE, {"fss-1000": (88.2,), "pascal-part": (46.6,), "paco-part": (39.3,)}),
    ("rebase", _REBASE_SOURCE, {"chest-xray": (86.3,)}),
    (
        "rebase",
        f"{_REBASE_SOURCE}; its ISIC protocol is not known",
        {"isic": (63.8,), "isic-gf-sam": (63.8,), "isic-one-class": (63.8,)},
    ),
    ("rebase", "REBASE's supplement, second-hand", {"coco-20i": (49.9,)}),
    ("persam", _REBASE_SOURCE, {"fss-1000": (71.2,), "pascal-part": (32.5,), "paco-part": (22.5,)}),
    ("persam", _REBASE_SOURCE, {"isic": (23.9,), "chest-xray": (31.7,)}),
    ("persam-f", _NUBBLEDROP_SOURCE, {"coco-20i": (23.5,), "lvis-92i": (12.3,), "fss-1000": (75.6,)}),
    (
        "matcher",
        f"{_LOGS_SOURCE}; Matcher scores at 518 x 518",
        {
            "coco-20i": (52.7, 60.7),
            "lvis-92i": (33.0, 40.0),
            "fss-1000": (87.0, 89.6),
            "pascal-part": (42.9, 45.8),
            "paco-part": (34.7, 33.6),
        },
    ),
    (
        "matcher",
        "other groups' runs with unknown settings, second-hand from INSID3, arXiv 2603.28480",
        {"isic": (38.6, 35.0), "chest-xray": (70.8, 71.2), "suim": (44.1, 50.6), "isaid-5i": (33.3, 34.3)},
    ),
    (
        "matcher-nubbledrop",
        f"{_NUBBLEDROP_SOURCE}; possibly single folds",
        {"coco-20i": (53.5,), "lvis-92i": (34.0,), "fss-1000": (87.2,), "pascal-part": (42.8,)},
    ),
    (
        "gf-sam",
        _LOGS_SOURCE,
        {
            "coco-20i": (58.7, 66.8),
            "lvis-92i": (35.2, 44.2),
            "fss-1000": (88.0, 88.9),
            "pascal-part": (44.5, 51.2),
            "paco-part": (36.3, 41.9),
            "isic-gf-sam": (48.7, 55.2),
            "chest-xray": (51.0, 52.9),
            "suim": (53.1, 58.1),
            "isaid-5i": (47.1, 52.4),
        },
    ),
    ("gf-sam", f"{_LOGS_SOURCE}; on the episodes of isic-gf-sam", {"isic": (48.7, 55.2)}),
    (
        "insid3",
        "INSID3, arXiv 2603.28480, second-hand; DINOv3-L with a CRF",
        {
            "coco-20i": (57.6, 65.1),
            "lvis-92i": (41.8, 47.2),
            "pascal-part": (50.5,),
            "paco-part": (38.7,),
            "isic": (54.4,),
            "chest-xray": (78.8,),
            "suim": (54.9,),
            "isaid-5i": (52.1,),
        },
    ),
    ("insid3", f"{_REBASE_SOURCE}; DINOv3-L", {"fss-1000": (83.7,)}),
)

_MATCHER_PROFILES = {
    "coco-20i": "coco",
    "lvis-92i": "coco",
    "fss-1000": "fss",
    "pascal-part": "parts",
    "paco-part": "parts",
}


@dataclass(frozen=True)
class PublishedScore:
    """A published mIoU over all folds, from the paper's own networks."""

    miou: float
    source: str


def get_published_score(benchmark: str, method: str, shots: int) -> PublishedScore | None:
    for name, source, scores in _SCORES:
        by_shots = dict(zip((1, 5), scores.get(benchmark, ()), strict=False))
        if name == method and shots in by_shots:
            return PublishedScore(by_shots[shots], source)
    return None


def get_published_options(benchmark: str) -> dict[str, dict[str, str]]:
    """Return, by method, the options that its authors changed for this benchmark."""
    options = {"insid3": {"crf": "true"}}
    if benchmark == "perseg":
        options |= {method: {"cell_cut": "0.966"} for method in ("persam", "persam-f")}
    if profile := _MATCHER_PROFILES.get(benchmark):
        options |= {method: {"profile": profile} for method in ("matcher", "matcher-nubbledrop")}
    return options
