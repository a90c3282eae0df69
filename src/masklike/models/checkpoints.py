"""The table of pretrained networks, and the lookup and download of their files."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from masklike.core.errors import InputError, ModelError

Role = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class Family:
    """The properties of one architecture."""

    role: Role
    side: int  # The input side that it was trained on, or that its paper uses.
    is_resizable: bool = True  # Whether it also runs at a preset's side.
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)


FAMILIES = {
    "dinov2": Family("encoder", 518),
    "dinov3": Family("encoder", 1024),
    "resnet": Family("encoder", 518),
    "timm": Family("encoder", 518),
    "sam": Family("decoder", 1024, is_resizable=False),
    "sam2": Family("decoder", 1024),
    "sam3": Family("decoder", 1008, is_resizable=False, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)),
}


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights: a repository on huggingface.co, or a directory."""

    family: str
    source: str
    revision: str = "main"
    license: str = "Apache-2.0"
    is_local: bool = False
    baseline_similarity: float = 0.25  # See `protocols.Encoder`. Measured for the presets' encoders.
    is_int8_validated: bool = False  # Whether its masks were measured to be as accurate in int8.

    @property
    def identity(self) -> str:
        """Identifies the weights without revealing a local path."""
        return f"{self.family if self.is_local else self.source}@{self.revision[:12]}"


# fmt: off
CHECKPOINTS = {
    "dinov2-small": Checkpoint("dinov2", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056",
                               baseline_similarity=0.31, is_int8_validated=True),
    "dinov2-base": Checkpoint("dinov2", "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "dinov2-large": Checkpoint("dinov2", "facebook/dinov2-large", "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c"),
    "dinov2-giant": Checkpoint("dinov2", "facebook/dinov2-giant"),
    "dinov2-registers-small": Checkpoint(
        "dinov2", "facebook/dinov2-with-registers-small", "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"),
    "dinov2-registers-base": Checkpoint(
        "dinov2", "facebook/dinov2-with-registers-base", "a1d738ccfa7ae170945f210395d99dde8adb1805",
        is_int8_validated=True),
    "dinov2-registers-large": Checkpoint(
        "dinov2", "facebook/dinov2-with-registers-large", "e4c89a4e05589de9b3e188688a303d0f3c04d0f3"),
    "dinov2-registers-giant": Checkpoint("dinov2", "facebook/dinov2-with-registers-giant"),
    "dinov3-small": Checkpoint("dinov3", "facebook/dinov3-vits16-pretrain-lvd1689m", license="DINOv3, gated"),
    "dinov3-base": Checkpoint("dinov3", "facebook/dinov3-vitb16-pretrain-lvd1689m", license="DINOv3, gated"),
    "dinov3-large": Checkpoint("dinov3", "facebook/dinov3-vitl16-pretrain-lvd1689m", license="DINOv3, gated"),
    "resnet-50": Checkpoint("resnet", "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    "efficientnet-b0": Checkpoint(
        "timm", "timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"),
    "sam-base": Checkpoint("sam", "facebook/sam-vit-base", "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f"),
    "sam-large": Checkpoint("sam", "facebook/sam-vit-large", "6851e0441005b0fb96f2cc4dfac472f3d1b14af1"),
    "sam-huge": Checkpoint("sam", "facebook/sam-vit-huge", "87aecf0df4ce6b30cd7de76e87673c49644bdf67"),
    "sam2.1-tiny": Checkpoint(
        "sam2", "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5",
        is_int8_validated=True),
    "sam2.1-small": Checkpoint(
        "sam2", "facebook/sam2.1-hiera-small", "ee5bba1d82bb8749febdf90f45e84b687142ba03",
        is_int8_validated=True),
    "sam2.1-base-plus": Checkpoint(
        "sam2", "facebook/sam2.1-hiera-base-plus", "b7320756a13354e7530a63935656d35b2f91a290"),
    "sam2.1-large": Checkpoint(
        "sam2", "facebook/sam2.1-hiera-large", "665f8e2ad61cf5f53d65644ff27c8ee525124610"),
    "sam3": Checkpoint("sam3", "facebook/sam3", license="SAM, gated"),
}
# fmt: on
_MAX_TIMEOUT_SECONDS = 86_400  # The hub's client overflows `poll` with a timeout of 2**31 milliseconds.
_CHECKPOINT_FILES = ["config.json", "model.safetensors"]


def find_checkpoint(name: str, role: Role) -> Checkpoint:
    """Look up a short name, a repository of the table, or a directory. Nothing is downloaded."""
    known = {key: row for key, row in CHECKPOINTS.items() if FAMILIES[row.family].role == role}
    for key, checkpoint in known.items():
        if name in (key, checkpoint.source):
            return checkpoint
    directory = Path(name).expanduser()
    if not directory.is_dir():
        raise InputError(f"Unknown {role} {name!r}. Give a model directory, or one of: {', '.join(known)}.")
    config = read_config(directory)
    # timm's configurations name an architecture and no model type.
    model_type = "timm" if "architecture" in config else str(config.get("model_type"))
    family = re.sub(r"_(with_registers|vit|video|tracker|tracker_video)$", "", model_type)
    if family not in FAMILIES or FAMILIES[family].role != role:
        families = ", ".join(key for key, row in FAMILIES.items() if row.role == role)
        raise InputError(f"{directory} holds a {model_type!r} model. The {role} must be one of: {families}.")
    is_small = (model_type, config.get("hidden_size")) == ("dinov2", 384)
    baseline_similarity = (
        CHECKPOINTS["dinov2-small"].baseline_similarity if is_small else Checkpoint.baseline_similarity
    )
    return Checkpoint(
        family,
        str(directory.resolve()),
        _compute_sampled_digest(directory),
        "unknown",
        True,
        baseline_similarity,
    )


def read_config(directory: Path) -> dict[str, Any]:
    """Parse a model directory's `config.json`, and check that it also holds weights."""
    try:
        config = dict(json.loads((directory / "config.json").read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(
            f"{directory} has no readable config.json. Give a complete model directory."
        ) from error
    if not any(directory.glob("*.safetensors")):
        raise ModelError(f"{directory} has no .safetensors weights. Give a complete model directory.")
    return config


def find_local_directory(checkpoint: Checkpoint) -> Path | None:
    """Return the checkpoint's directory, or None if it is not downloaded."""
    if checkpoint.is_local:
        return Path(checkpoint.source)
    from huggingface_hub import try_to_load_from_cache

    cached = [
        try_to_load_from_cache(checkpoint.source, name, revision=checkpoint.revision)
        for name in _CHECKPOINT_FILES
    ]
    return Path(str(cached[0])).parent if all(isinstance(path, str) for path in cached) else None


def fetch_checkpoint(checkpoint: Checkpoint) -> Path:
    """Return the checkpoint's directory. The network is accessed only if it is not downloaded."""
    if directory := find_local_directory(checkpoint):
        return directory
    from huggingface_hub import constants, snapshot_download

    # The environment variable is read once, at import, which the calling program may already have done.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    source, revision = checkpoint.source, checkpoint.revision
    try:
        # The default user agent reports the versions of installed packages.
        headers = {"user-agent": "masklike"}
        directory = Path(
            snapshot_download(source, revision=revision, allow_patterns=_CHECKPOINT_FILES, headers=headers)
        )
        read_config(directory)
    except Exception as error:  # The hub's client propagates the errors of several HTTP libraries.
        remedy = (
            f"Ask for access at https://huggingface.co/{source}, then run 'hf auth login'"
            if "gated" in checkpoint.license
            else "Check the connection and free disk space, and that HF_HUB_OFFLINE is not set"
        )
        raise ModelError(
            f"Cannot download {source} ({type(error).__name__}). {remedy}; "
            f"or give a directory that holds it as the {FAMILIES[checkpoint.family].role}."
        ) from error
    return directory


def _compute_sampled_digest(directory: Path) -> str:
    """Hash the configuration and evenly spaced blocks of the weights, to avoid reading gigabytes."""
    digest = hashlib.sha256((directory / "config.json").read_bytes())
    for path in sorted(directory.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 2048, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()
