"""Decode single images: Pillow formats, HEIC, and in-memory PIL images and arrays."""

import struct
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from masklike.core.errors import InputError, import_extra
from masklike.io.decoders.jpeg import decode_jpeg
from masklike.io.decoders.raw_image import RawImage, split_alpha
from masklike.io.read_options import ReadOptions, format_option_name

# An allowlist, because some of Pillow's other formats run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "JPEG2000", "TIFF", "AVIF")
_DIRECT_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_STRIP_PIXELS = 1 << 20
_PIXEL_LIMIT_LOCK = threading.Lock()


def read_still(file: BinaryIO, options: ReadOptions, min_side: int | None = None) -> RawImage:
    """Decode an open file. A JPEG may be reduced, with both sides at least `min_side` long."""
    image = open_still(file)
    width, height = image.size
    options.check_size(height, width)
    if image.format in ("JPEG", "MPO"):
        return _read_jpeg(file, image, min_side)
    if image.format == "PNG":
        image.verify()  # Decoding alone does not check the checksums of the image data.
        image = open_still(file)
        if image.mode in ("RGB", "RGBA") and _read_png_bit_depth(file) == 16:
            return _read_16bit_png(file, image)
    return convert_pil_image(image, options)


def read_heic(path: Path, options: ReadOptions) -> RawImage:
    """Decode the primary image of a HEIC file. libheif applies the orientation."""
    heif = import_extra("pillow_heif", "heic", "HEIC").open_heif(path)
    options.check_size(*heif.size[::-1])
    return replace(_extract_samples(heif.to_pillow()), is_lossy=True)


def convert_pil_image(image: Image.Image, options: ReadOptions) -> RawImage:
    """Return the upright samples of a PIL image without modifying it."""
    options.check_size(image.height, image.width)
    image.load()  # Pillow applies a TIFF's orientation on load, then removes the tag.
    return _extract_samples(image).apply_orientation(_get_orientation(image))


def convert_array(array: np.ndarray, options: ReadOptions) -> RawImage:
    """Validate and wrap an (H, W) or (H, W, C) array."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"it holds {array.dtype} values. Give numbers.")
    channels = array.shape[2] if array.ndim == 3 else 1
    multichannel = options.channel is not None and 4 < channels < min(array.shape[:2])
    if array.ndim not in (2, 3) or not (1 <= channels <= 4 or multichannel):
        raise InputError(
            f"its shape is {array.shape}. Give one (H, W) or (H, W, channels) array: move channels last "
            f"with numpy.moveaxis. With more than 4, choose one with {format_option_name('channel')}."
        )
    options.check_size(*array.shape[:2])
    return RawImage(array, is_multichannel=True) if multichannel else split_alpha(array)


def open_still(file: BinaryIO) -> Image.Image:
    """Parse a file's header without decoding its pixels."""
    # Pillow's own pixel limit is a global that it checks on open. `ReadOptions.max_pixels` replaces it.
    with _PIXEL_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file, formats=_FORMATS)
        except (UnidentifiedImageError, KeyError) as error:  # KeyError: this Pillow has no AVIF.
            raise InputError(
                "it is not an image in a known format. Save it as JPEG, PNG, TIFF or DICOM."
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _read_jpeg(file: BinaryIO, image: Image.Image, min_side: int | None) -> RawImage:
    width, height = image.size
    if min_side:
        image.draft(None, (min_side, min_side))
    file.seek(0)
    values = decode_jpeg(file.read(), image.mode, image.size, str(getattr(file, "name", "A JPEG image")))
    if values is None or image.mode == "CMYK" or values.shape[1::-1] != image.size:
        values = _extract_samples(image).values
    raw_image = RawImage(values, is_lossy=True, full_size_hw=(height, width))
    return raw_image.apply_orientation(_get_orientation(image))


def _extract_samples(image: Image.Image) -> RawImage:
    is_lossy = image.format in ("JPEG", "MPO", "AVIF")
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        entries = image.getpalette() or np.arange(256).repeat(3)
        palette.flat[: len(entries)] = entries
        alpha = _copy_to_array(image, "RGBA", np.s_[..., 3]) if image.has_transparency_data else None
        return RawImage(_copy_to_array(image, "P")[..., None], alpha, palette)
    mode = "L" if image.mode == "1" else image.mode
    if mode not in _DIRECT_MODES or (mode in ("L", "RGB") and image.has_transparency_data):
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return replace(split_alpha(_copy_to_array(image, mode)), is_lossy=is_lossy)


def _copy_to_array(image: Image.Image, mode: str, selection: Any = ...) -> np.ndarray:
    """Return `selection` of the pixels in `mode`. Works in strips: `np.asarray` makes two full copies."""
    row_count = max(1, _STRIP_PIXELS // image.width)
    array = np.empty(0)
    for top in range(0, image.height, row_count):
        bottom = min(image.height, top + row_count)
        strip = image if row_count >= image.height else image.crop((0, top, image.width, bottom))
        values = np.asarray(strip if strip.mode == mode else strip.convert(mode))[selection]
        if strip is image:
            return values
        if top == 0:
            array = np.empty((image.height, *values.shape[1:]), values.dtype)
        array[top:bottom] = values
    return array


def _get_orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except SyntaxError, struct.error:  # Viewers ignore malformed EXIF.
        return None


def _read_png_bit_depth(file: BinaryIO) -> int:
    file.seek(24)
    return file.read(1)[0]


def _read_16bit_png(file: BinaryIO, image: Image.Image) -> RawImage:
    """Decode a 16-bit color PNG with OpenCV, because Pillow keeps only the high byte."""
    import cv2

    image.load()  # Pillow reports damage as an error, where OpenCV prints it.
    file.seek(0)
    bgra = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    alpha = bgra[..., 3] if bgra.shape[2] == 4 else None
    return RawImage(bgra[..., 2::-1], alpha).apply_orientation(_get_orientation(image))
