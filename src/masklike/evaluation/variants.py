"""The configurations that an evaluation compares: the product of methods, presets, studies and sweeps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from masklike.core.errors import InputError, check_choice
from masklike.core.settings import Settings

MAX_VARIANTS = 1000


@dataclass(frozen=True)
class Study:
    """A comparison that a paper reports. Its first variant is the baseline."""

    method: str
    option_sets: Sequence[Mapping[str, str]] = ({},)
    sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict)


_ABLATION_STEPS = (
    {"sampling": "argmax", "prior": "false", "projection": "none"},
    {"sampling": "top", "prior": "false", "projection": "none"},
    {"sampling": "spread", "prior": "false", "projection": "none"},
    {"sampling": "spread", "prior": "true", "projection": "none"},
    {"sampling": "spread", "prior": "true", "projection": "reference"},
    {"sampling": "spread", "prior": "true", "projection": "both"},
)
_RANKS = ("0.001", "0.002", "0.005", "0.01", "0.02", "0.05", "0.1", "0.2", "0.5", "0.9")
_DROP_RATES, _SEEDS = ("0", "0.05", "0.1", "0.2", "0.3"), ("0", "1", "2", "3", "4")
STUDIES = {
    "ablation": Study("rebase", option_sets=_ABLATION_STEPS),
    "rank": Study("rebase", sweeps={"rank": _RANKS}),
    "debias": Study("insid3", sweeps={"debias": ("positional", "background", "stacked", "none")}),
    "nubbledrop": Study("matcher", sweeps={"drop": _DROP_RATES, "seed": _SEEDS}),
}


@dataclass(frozen=True)
class Variant:
    """One configuration to score: one row of the report."""

    family: str  # The method and networks. A family's first variant is the baseline of the others.
    swept_options: Mapping[str, str]  # The options that distinguish it within its family.
    seed_settings: tuple[Settings, ...]  # One for each seed. Their scores are pooled.

    @property
    def label(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.swept_options.items())])

    def with_defaults(self, options_by_method: Mapping[str, Mapping[str, str]]) -> Variant:
        """Add the options that are not set yet."""
        defaults = options_by_method.get(self.seed_settings[0].method, {})
        settings = tuple(replace(each, options={**defaults, **each.options}) for each in self.seed_settings)
        return replace(self, seed_settings=settings)


def get_study(name: str | None) -> Study:
    """Return the named study, or for None one that varies nothing."""
    if name is None:
        return Study(Settings.method)
    check_choice("study", name, STUDIES)
    return STUDIES[name]


def build_variants(
    base_settings: Sequence[Settings], study: Study, sweeps: Mapping[str, Sequence[str]]
) -> list[Variant]:
    """Build each distinct combination. An option that is set or swept replaces the study's values for it."""
    fixed_names = {name for base in base_settings for name in base.options}
    if conflicts := fixed_names & set(sweeps):
        raise InputError(f"Option {min(conflicts)!r} is both set and swept. Remove its --set or its --sweep.")
    axes = {name: values for name, values in study.sweeps.items() if name not in fixed_names} | dict(sweeps)
    count = len(base_settings) * len(study.option_sets) * math.prod(map(len, axes.values()))
    if count > MAX_VARIANTS:
        raise InputError(f"{count:,} variants are over the limit of {MAX_VARIANTS:,}. Sweep fewer values.")
    seeds = list(dict.fromkeys(axes.pop("seed", ())))
    variants: dict[str, Variant] = {}
    grid = itertools.product(*axes.values())
    for base, option_set, values in itertools.product(base_settings, study.option_sets, grid):
        study_options = {name: value for name, value in option_set.items() if name not in fixed_names}
        variant = _create_variant(base, study_options | dict(zip(axes, values, strict=True)), seeds)
        variants.setdefault(variant.label, variant)
    families = list(dict.fromkeys(variant.family for variant in variants.values()))
    return sorted(variants.values(), key=lambda variant: families.index(variant.family))


def _create_variant(base: Settings, swept_options: dict[str, str], seeds: Sequence[str]) -> Variant:
    # These two are fields of `Settings`, but can be swept like a method's options.
    encoder, decoder = swept_options.pop("encoder", None), swept_options.pop("decoder", None)
    family = " ".join(filter(None, (base.method, base.preset, encoder, decoder)))
    options = {**base.options, **swept_options}
    base = replace(base, encoder=encoder or base.encoder, decoder=decoder or base.decoder, options=options)
    if parse_number(options.get("drop")) == 0:
        seeds = seeds[:1]  # With no channel dropped, the seed has no effect.
    seed_settings = tuple(replace(base, options={**options, "seed": seed}) for seed in seeds)
    return Variant(family, swept_options, seed_settings or (base,))


def parse_number(value: object) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None
