"""Encode images without metadata, using the fastest encoder for each format."""

import io
import zlib
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image


def encode_palette(indices: NDArray[np.unsignedinteger], palette_rgb: bytes) -> bytes:
    """Encode (H, W) indices as an 8-bit palette PNG."""
    image = Image.fromarray(indices)
    image.putpalette(palette_rgb)
    return _encode_with_pillow(image, "PNG", bits=8, compress_level=1, compress_type=zlib.Z_RLE)


def encode_png(pixels: NDArray[np.unsignedinteger]) -> bytes:
    """Encode 8-bit or 16-bit grayscale, RGB or RGBA pixels."""
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    return bytes(cv2.imencode(".png", pixels)[1])


def encode_jpeg(pixels: NDArray[np.uint8], **options: Any) -> bytes:
    return _encode_with_pillow(Image.fromarray(pixels), "JPEG", **options)


def _encode_with_pillow(image: Image.Image, format_name: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()
