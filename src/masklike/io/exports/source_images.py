"""Copy source images into a dataset: upright, scaled like the model's input, and without metadata."""

import io
import re
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from masklike.core.errors import InputError
from masklike.core.overlay import Pixels
from masklike.io.decoders import VIDEO_SUFFIXES
from masklike.io.decoders.still import open_still
from masklike.io.exports.encoders import encode_jpeg, encode_png
from masklike.io.exports.record import Record
from masklike.io.exports.strips import STRIP_HEIGHT, encode_png_strips
from masklike.io.geo import Raster
from masklike.io.geo.lazy_array import LazyArray
from masklike.io.geo.world_files import check_no_world_file
from masklike.io.images import Frame, ReadOptions, describe_source, open_raster, read_image

# Photos and video have been through lossy coding already; as PNG they would grow tenfold.
_LOSSY_SUFFIXES = VIDEO_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".hif", ".avif"}
_MAX_JPEG_SIDE = 65_500
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PIXEL_SEGMENTS = frozenset(b"\xc0\xc1\xc2\xc4\xda\xdb\xdd")  # Frame, tables, scan and restart interval.
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"


def read_pixels(record: Record, reading: ReadOptions, min_side: int | None = None) -> Pixels:
    """Decode a record's image. Raise `InputError` if its size differs from the result's."""
    source = record.position[0][record.position[1]] if record.position else record.source
    image = read_image(source, reading, min_side=min_side)
    _check_size(record, image.size_hw)
    return image.pixels


def locate_record(record: Record, reading: ReadOptions) -> Raster | None:
    """Open a record's source if it is a raster. Raise `InputError` if its size differs from the result's."""
    raster = open_raster(record.source, reading)
    if raster:
        _check_size(record, raster.size_hw)
    return raster


def locate_record_in_world(record: Record, reading: ReadOptions) -> Raster | None:
    """Return `locate_record`. Also raise `InputError` if the source's georeference is in a world file."""
    raster = locate_record(record, reading)
    check_no_world_file(record.source, raster)
    return raster


def read_pixel_windows(record: Record, reading: ReadOptions) -> Pixels | LazyArray:
    """Return a record's (H, W, 3) pixels. Those of a large raster are read when they are indexed."""
    if (raster := locate_record(record, reading)) and raster.is_large:
        return LazyArray(
            lambda box: raster.read_pixels(box)[0], raster.size_hw, describe_source(record.source)
        )
    return read_pixels(record, reading)


def _check_size(record: Record, size_hw: tuple[int, int]) -> None:
    if tuple(size_hw) != tuple(record.result.size_hw):
        raise InputError(
            f"{describe_source(record.source)} has changed size since it was segmented. Segment it again."
        )


def encode_source_image(record: Record, reading: ReadOptions, *, as_jpeg: bool = False) -> tuple[str, bytes]:
    """Return the extension and content of an image file with the record's pixels and no metadata."""
    source = record.source
    is_lossy = record.path.suffix.lower() in _LOSSY_SUFFIXES
    is_unaltered = reading.channel is None and reading.intensity_range is None and not reading.page
    if is_lossy and is_unaltered and not isinstance(source, Frame):
        with suppress(OSError, SyntaxError, ValueError):  # Decoding reports the error below.
            return ".jpg", _strip_jpeg_metadata(Path(source), record.result.size_hw)
    pixels = read_pixels(record, reading) if as_jpeg else read_pixel_windows(record, reading)
    if isinstance(pixels, LazyArray):
        height, width = record.result.size_hw
        rows = (slice(top, min(height, top + STRIP_HEIGHT)) for top in range(0, height, STRIP_HEIGHT))
        return ".png", encode_png_strips((pixels[x, slice(0, width)] for x in rows), (height, width))
    fits_jpeg = max(pixels.shape) <= _MAX_JPEG_SIDE
    if as_jpeg and not fits_jpeg:
        raise InputError(
            f"{describe_source(source)} has a side over JPEG's {_MAX_JPEG_SIDE:,} pixels. Export as coco."
        )
    if fits_jpeg and (is_lossy or as_jpeg):
        return ".jpg", encode_jpeg(pixels, quality=95, subsampling=0)
    return ".png", encode_png(pixels)


def _strip_jpeg_metadata(path: Path, size_hw: tuple[int, int]) -> bytes:
    """Drop metadata segments losslessly. Raise `ValueError` if the image must be decoded instead."""
    data = path.read_bytes()
    image = open_still(io.BytesIO(data))  # Unlike Pillow's own constructors, it has no pixel limit.
    if not isinstance(image, JpegImageFile):
        raise ValueError("The file is not a JPEG.")
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    # Without its Adobe segment, a file that stores plain RGB would be taken for YCbCr.
    is_ycbcr = image.mode == "RGB" and image.info.get("adobe_transform", 1) == 1
    if not is_upright or not (is_ycbcr or image.mode == "L") or image.size != (size_hw[1], size_hw[0]):
        raise ValueError("The pixels must be converted.")
    segments, position, is_scan = [data[:2], _JFIF if "jfif" in image.info else b""], 2, False
    while marker := _MARKER.search(data, position):
        start, marker_type = marker.start(), marker[0][1]
        if is_scan:
            segments.append(data[position:start])
        if marker_type == _END_OF_IMAGE:  # Phones append previews and videos, with tags of their own.
            return b"".join([*segments, marker[0]])
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        is_scan = marker_type == _START_OF_SCAN
        if marker_type in _PIXEL_SEGMENTS:
            segments.append(data[start:position])
        elif marker_type < 0xE0:
            break
    raise ValueError("The file is truncated or uses an unsupported encoding.")
