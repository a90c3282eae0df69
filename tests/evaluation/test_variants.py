import pytest

from masklike.core.errors import InputError
from masklike.core.settings import Settings
from masklike.evaluation.variants import STUDIES, build_variants, get_study
from masklike.methods import create_method

REBASE = Settings(method="rebase", preset="fast")


def test_sweeps_multiply_and_are_grouped_by_family():
    sweeps = {"rank": ["0.1", "0.2", "0.1"], "encoder": ["resnet-50", "dinov2-small"]}
    variants = build_variants([REBASE], get_study(None), sweeps)
    assert [variant.label for variant in variants] == [
        f"rebase fast {encoder} rank={rank}" for encoder in sweeps["encoder"] for rank in ("0.1", "0.2")
    ]
    assert variants[1].seed_settings == (
        Settings(method="rebase", preset="fast", encoder="resnet-50", options={"rank": "0.2"}),
    )


def test_nubbledrop_pools_seeds_and_runs_baseline_once():
    variants = build_variants([REBASE], STUDIES["nubbledrop"], {"drop": ["0", "0.3"]})
    assert [len(variant.seed_settings) for variant in variants] == [1, 5]
    assert [settings.options for settings in variants[1].seed_settings] == [
        {"drop": "0.3", "seed": str(n)} for n in range(5)
    ]


def test_fixed_option_replaces_study_values():
    base = Settings(method="rebase", options={"projection": "none"})
    variants = build_variants([base], STUDIES["ablation"], {})
    assert len(variants) == 4
    assert {variant.seed_settings[0].options["projection"] for variant in variants} == {"none"}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_study_builds_distinct_valid_settings(study):
    all_settings = [
        settings
        for each in build_variants([Settings(method=study.method)], study, {})
        for settings in each.seed_settings
    ]
    assert (
        len({create_method(settings.method, settings.options) for settings in all_settings})
        == len(all_settings)
        > 3
    )


def test_conflicting_options_and_oversized_sweeps_are_rejected():
    with pytest.raises(InputError, match="both set and swept"):
        build_variants([Settings(options={"drop": "0"})], get_study(None), {"drop": ["0.1"]})
    with pytest.raises(InputError, match="over the limit"):
        build_variants([REBASE], get_study(None), dict.fromkeys("abcdefghi", "0123456789"))
