"""Presets and settings. This module has no heavy imports, so that `--help` is fast."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from masklike.core.errors import check_choice


@dataclass(frozen=True)
class Preset:
    """A pair of networks and the side of their square inputs, in pixels."""

    encoder: str
    encoder_side: int
    decoder: str
    decoder_side: int
    tracking_side: int  # Of the crops around tracked objects.
    options: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # Overrides, by method.


PRESETS = {
    "fast": Preset("dinov2-small", 336, "sam2.1-tiny", 448, 224, {"masklike": {"sam": False}}),
    "balanced": Preset("dinov2-registers-base", 336, "sam2.1-tiny", 448, 352),
    "best": Preset("dinov2-registers-base", 448, "sam2.1-small", 896, 448),
    "paper": Preset(
        "dinov2-large",
        518,
        "sam-huge",
        1024,
        1024,
        {"rebase": {"points": 5, "scaling": "grid"}, "masklike": {"cascade": False}},
    ),
}
# Each method's "module:class" in `masklike.methods`. The first is the default.
METHODS = {
    "masklike": "default.method:MaskLike",
    "rebase": "baselines.rebase:Rebase",
    "persam": "baselines.persam:PerSam",
    "persam-f": "baselines.persam:PerSamF",
    "matcher": "baselines.matcher:Matcher",
    "matcher-nubbledrop": "baselines.matcher:MatcherNubbleDrop",
    "gf-sam": "baselines.gfsam:GfSam",
    "insid3": "baselines.insid3:Insid3",
}
DEVICES = ("auto", "cpu", "cuda", "mps")
RUNTIMES = ("auto", "torch", "openvino", "int8")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The configuration of a `Segmenter`. The library, the command and the app share these defaults.

    Attributes:
        preset: Selects the networks and their resolution.
        method: Selects the algorithm.
        options: The method's options by name. Strings are parsed to the option's type.
        encoder: Replaces the preset's feature encoder: a name, a hub repository or a directory.
        decoder: Replaces the preset's SAM, likewise.
        device: Where the networks run; "cuda:1" selects one of several GPUs.
        runtime: The library that runs them. "torch" is eager PyTorch in float32. "int8" is OpenVINO with
            quantized image encoders, which "auto" selects where that is faster and validated.
    """

    preset: str = "balanced"
    method: str = next(iter(METHODS))
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    encoder: str | None = None
    decoder: str | None = None
    device: str = "auto"
    runtime: str = "auto"

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, PRESETS)
        check_choice("method", self.method, METHODS)
        check_choice("device", self.device.partition(":")[0], DEVICES)
        check_choice("runtime", self.runtime, RUNTIMES)

    @property
    def method_options(self) -> dict[str, object]:
        """`options`, merged over the preset's overrides for the method."""
        return {**PRESETS[self.preset].options.get(self.method, {}), **self.options}
