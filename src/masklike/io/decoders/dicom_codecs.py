"""A pydicom plugin that decodes the JPEG family through imagecodecs.

pydicom's own plugins for lossless and 12-bit JPEG are under the GPL, or abort the process on a corrupt file.
"""

from typing import Any

from masklike.core.errors import InputError

_CODECS = {
    f"1.2.840.10008.1.2.4.{number}": codec
    for codec, numbers in (("jpeg", (51, 57, 70)), ("jpegls", (80, 81)), ("jpeg2k", (90, 91, 201, 202, 203)))
    for number in numbers
}


def get_decoder(syntax: Any) -> Any:
    """Return a decoder for a transfer syntax, without modifying pydicom's global decoders."""
    from pydicom import pixels
    from pydicom.pixels.decoders.base import Decoder

    if syntax in _CODECS:
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
        return decoder
    try:
        return pixels.get_decoder(syntax)
    except NotImplementedError as error:
        raise InputError(f"its compression ({syntax.name}) is unsupported. Decompress it.") from error


def is_available(syntax: str) -> bool:
    """Return whether this plugin supports `syntax`. Part of pydicom's plugin interface."""
    return syntax in _CODECS


def decode_frame(data: bytes, runner: Any) -> bytes:
    """Decode one frame to interleaved samples. pydicom corrects their sign and color space."""
    import imagecodecs

    codec = _CODECS[runner.transfer_syntax]
    # Equal color spaces in and out keep the samples as they are stored.
    unconverted = {"colorspace": "RGB", "outcolorspace": "RGB"}
    settings = unconverted if codec == "jpeg" and runner.samples_per_pixel == 3 else {}
    values = getattr(imagecodecs, f"{codec}_decode")(data, **settings)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # JPEG 2000 undoes these itself.
        runner.set_option("photometric_interpretation", "RGB")
    return bytes(values.tobytes())
