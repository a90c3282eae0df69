"""Every method through the Segmenter."""

from dataclasses import replace

import numpy as np
import pytest
from scenes import EXAMPLE_COINS, compute_iou, make_scene

from masklike import Concept, Example, Segmenter
from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.settings import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:INSID3 was published")
EXAMPLE, EXAMPLE_LABELS = make_scene((240, 320), 1, 90, 1, coins=EXAMPLE_COINS)
QUERY, QUERY_LABELS = make_scene((300, 260), 1, 100, 2)
EXAMPLES = [Example(EXAMPLE, EXAMPLE_LABELS > 0)]


def segment_query(segmenter, examples=EXAMPLES, query=QUERY):
    return segmenter.segment(query, Concept.from_bytes(segmenter.learn(examples).to_bytes()), min_score=0)


@pytest.fixture
def create_tiny_segmenter(tiny_segmenter):
    return lambda method, **options: Segmenter.from_settings(
        replace(tiny_segmenter.settings, method=method, options=options)
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [*((name, {}) for name in METHODS if name != "insid3"), ("matcher", {"profile": "coco"})],
)
@pytest.mark.usefixtures("fast_segmenter")
def test_every_method_finds_another_coin_with_real_networks(method, options):
    assert (
        compute_iou(segment_query(Segmenter("fast", method=method, options=options)).mask, QUERY_LABELS > 0)
        > 0.7
    )


@pytest.mark.parametrize("crf", [False, True])
def test_insid3_finds_other_coins_with_real_networks(crf):
    """Rounding can move a whole cluster across the merge threshold, so the mean of several queries counts."""
    segmenter = Segmenter("fast", method="insid3", options={"crf": crf})
    scenes = [make_scene((300, 260), 1, 100, seed) for seed in range(2, 7)]
    ious = [compute_iou(segment_query(segmenter, query=pixels).mask, labels > 0) for pixels, labels in scenes]
    assert np.mean(ious) > 0.65


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_handles_degenerate_examples_and_targets(create_tiny_segmenter, method):
    one_pixel, flat = np.zeros(EXAMPLE.shape[:2], bool), np.full((40, 50, 3), 7, np.uint8)
    one_pixel[101, 7] = True
    segmenter = create_tiny_segmenter(method, **({"profile": "fss"} if "matcher" in method else {}))
    segmenter.segment(QUERY, segmenter.learn([Example(EXAMPLE, one_pixel), Example(flat, flat[..., 0] > 0)]))
    for example in (Example(EXAMPLE, one_pixel), Example(flat, flat[..., 0] > 0))[
        : 1 if method == "persam-f" else 2
    ]:
        concept = segmenter.learn([example])
        for query in (flat, flat[:1, :1], QUERY[:1]):
            result = segmenter.segment(query, concept, min_score=0)
            assert result.mask.shape == query.shape[:2] and 0 <= result.score <= 1


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize("size_hw", [(1, 1), (60, 1), (1, 60)])
def test_an_example_can_be_one_pixel_thin(tiny_segmenter, size_hw):
    pixels = EXAMPLE[: size_hw[0], : size_hw[1]]
    assert (
        segment_query(tiny_segmenter, [Example(pixels, np.ones(size_hw, bool))], pixels).mask.shape == size_hw
    )


def test_nubbledrop_with_zero_drop_is_exactly_matcher(create_tiny_segmenter):
    plain, nothing_dropped = (
        segment_query(create_tiny_segmenter("matcher")),
        segment_query(create_tiny_segmenter("matcher-nubbledrop", drop=0, seed=3)),
    )
    assert (
        plain.mask.any()
        and (plain.mask == nothing_dropped.mask).all()
        and plain.score == nothing_dropped.score
    )


@pytest.mark.parametrize("method", ["masklike", "rebase", "persam", "gf-sam", "insid3"])
def test_the_channel_drop_applies_to_any_method_deterministically(create_tiny_segmenter, method):
    def score(**options):
        return segment_query(create_tiny_segmenter(method, **options)).score

    assert score(drop=0.3) == score(drop="0.3")
    assert score(drop=0.3, drop_scope="patch") == score(drop=0.3, drop_scope="patch")
    variants = (
        {},
        {"drop": 0.3},
        {"drop": 0.3, "seed": 1},
        {"drop": 0.3, "drop_scope": "patch"},
        {"trim": 4},
    )
    assert len({score(**options) for options in variants}) == len(variants)


@pytest.mark.parametrize(
    ("method", "option", "value"),
    [
        *(("rebase", "sampling", value) for value in ("top", "argmax")),
        *(("rebase", "projection", value) for value in ("reference", "none")),
        ("rebase", "prior", "false"),
        ("rebase", "rank", 0.02),
        ("rebase", "background", "clear"),
        ("rebase", "tap", "raw"),
        ("rebase", "erosion_grid", "patches"),
        ("rebase", "point_grid", "patches"),
        ("rebase", "scaling", "grid"),
        ("rebase", "output", "triple"),
        ("rebase", "frame", "padded"),
        *(("insid3", "debias", value) for value in ("background", "stacked", "none")),
        *(("masklike", name, False) for name in ("views", "early_layers", "neighbours", "gate")),
        *(("masklike", name, False) for name in ("colour", "levels")),
        ("masklike", "sam", True),
    ],
)
@pytest.mark.usefixtures("fast_segmenter")
def test_each_variant_changes_the_result(method, option, value):
    plain, changed = (
        segment_query(Segmenter("fast", method=method, options=chosen)) for chosen in ({}, {option: value})
    )
    assert plain.score != changed.score or (plain.mask != changed.mask).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rnak": 1}, "Choose one of.*rank"), ({"rank": "x"}, "Give a number"), ({"rank": 2}, "from 0 to 1"),
     ({"prior": "maybe"}, "true"), ({"points": 1.5}, "an integer"), ({"rank": "nan"}, "from 0 to 1")],
)  # fmt: skip
def test_invalid_option_error_names_the_remedy(create_tiny_segmenter, options, message):
    with pytest.raises(InputError, match=message):
        create_tiny_segmenter("rebase", **options)


@pytest.mark.parametrize(
    ("encoder", "decoder"), [("dinov3", "sam3"), ("resnet", "sam2"), ("efficientnet", "sam")]
)
@pytest.mark.parametrize("method", ["masklike", "rebase", "persam", "insid3"])
@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
def test_any_method_runs_on_any_networks(tiny_model, method, encoder, decoder):
    networks = {"encoder": tiny_model(encoder), "decoder": tiny_model(decoder), "runtime": "torch"}
    segmenter = Segmenter(method=method, **networks)
    assert segment_query(segmenter).mask.shape == QUERY.shape[:2]
    assert ("note" in segmenter.describe()) == (method == "insid3" and encoder != "dinov3")


def test_a_method_loads_only_the_networks_that_it_uses(tiny_settings, tmp_path):
    for method, unused in (("insid3", 1), ("persam", 0)):
        segmenter = Segmenter.from_settings(replace(tiny_settings, method=method), cache=tmp_path / method)
        segment_query(segmenter)
        assert not segmenter.networks[unused]._graphs


def test_published_methods_have_no_threshold_and_refuse_negatives(create_tiny_segmenter):
    assert create_tiny_segmenter("rebase").learn(EXAMPLES).min_score == 0
    with pytest.raises(InputError, match="default method"):
        create_tiny_segmenter("rebase").learn([*EXAMPLES, Example(QUERY, negative=True)])


def test_rebase_pools_several_references_or_averages_their_maps(create_tiny_segmenter):
    both = [*EXAMPLES, Example(QUERY, QUERY_LABELS > 0)]
    assert (
        segment_query(create_tiny_segmenter("rebase")).score
        == segment_query(create_tiny_segmenter("rebase", shots="pooled")).score
    )
    assert (
        segment_query(create_tiny_segmenter("rebase"), both).score
        != segment_query(create_tiny_segmenter("rebase", shots="pooled"), both).score
    )


def test_the_paper_preset_takes_the_points_and_scaling_of_the_rebase_paper():
    options = Segmenter("paper", method="rebase")._method
    assert (options.points, options.scaling) == (5, "grid")


@pytest.mark.parametrize("method", ["masklike", "rebase"])
def test_the_diagnostics_are_reported_on_request(create_tiny_segmenter, method):
    with pytest.warns(MasklikeWarning, match="NubbleDrop's signs: "):
        create_tiny_segmenter(method, diagnose=True).learn(EXAMPLES)


def test_insid3_warns_that_it_runs_without_dinov3(create_tiny_segmenter):
    with pytest.warns(MasklikeWarning, match="published on DINOv3"):
        create_tiny_segmenter("insid3").learn(EXAMPLES)
