"""Create the pair of networks that a `Settings` value selects."""

import threading
from pathlib import Path
from typing import cast
from weakref import WeakValueDictionary

from masklike.core.settings import PRESETS, Settings
from masklike.models.checkpoints import FAMILIES, Checkpoint, find_checkpoint
from masklike.models.decoder import MaskDecoder
from masklike.models.encoder import FeatureEncoder
from masklike.models.network import PretrainedNetwork
from masklike.models.runtime import select_int8_if_faster, select_runtime
from masklike.models.runtime.base import Runtime
from masklike.models.video_decoder import VideoDecoder, has_memory_modules

_SHARED_NETWORKS: WeakValueDictionary[tuple[object, ...], PretrainedNetwork] = WeakValueDictionary()
_LOCK = threading.Lock()


def open_networks(settings: Settings, cache_directory: Path | None) -> tuple[FeatureEncoder, MaskDecoder]:
    """Return the feature encoder and SAM. Weights load on first use and are shared between segmenters."""
    preset = PRESETS[settings.preset]
    encoder = find_checkpoint(settings.encoder or preset.encoder, "encoder")
    decoder = find_checkpoint(settings.decoder or preset.decoder, "decoder")
    encoder_runtime, decoder_runtime = (_select_checkpoint_runtime(settings, x) for x in (encoder, decoder))
    encoder_side = preset.encoder_side
    if settings.preset == "paper":
        encoder_side = FAMILIES[encoder.family].side
    elif encoder.family == "dinov3":
        encoder_side = encoder_side // 14 * 16  # The same grid with 16-pixel patches.
    return (
        _get_or_create(FeatureEncoder, encoder, encoder_side, encoder_runtime, cache_directory),
        _get_or_create(MaskDecoder, decoder, preset.decoder_side, decoder_runtime, cache_directory),
    )


def open_tracking_decoder(settings: Settings, decoder: MaskDecoder) -> MaskDecoder:
    """Return `decoder`'s checkpoint as a `VideoDecoder`, or `decoder` itself if it has no memory modules."""
    if not has_memory_modules(decoder.checkpoint):
        return decoder
    side = PRESETS[settings.preset].tracking_side
    return _get_or_create(VideoDecoder, decoder.checkpoint, side, decoder.runtime, None)


def _select_checkpoint_runtime(settings: Settings, checkpoint: Checkpoint) -> Runtime:
    runtime = select_runtime(settings.device, settings.runtime)
    return select_int8_if_faster(runtime, checkpoint) if settings.runtime == "auto" else runtime


def _get_or_create[N: PretrainedNetwork](
    network_class: type[N], *arguments: *tuple[Checkpoint, int, Runtime, Path | None]
) -> N:
    with _LOCK:
        return cast(N, _SHARED_NETWORKS.setdefault(arguments, network_class(*arguments)))
