"""Decode and cache thumbnails, display images and SAM inputs. Reads only under the root directory."""

import threading
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache, cached

from masklike.annotation.geometry import Box
from masklike.core.errors import InputError
from masklike.core.overlay import Pixels, downscale_image
from masklike.io.exports.encoders import encode_jpeg
from masklike.io.images import DecodedImage, ReadOptions, read_image
from masklike.storage.items import ImageItem

_MAX_THUMBNAIL_SIDE, _MAX_PROMPT_SIDE, _MAX_DISPLAY_SIDE = 384, 1024, 4096
_MAX_CONCURRENT_DECODES = 2  # Decoding a large scan takes hundreds of megabytes.


class ImageCache:
    """Size-limited LRU caches. Their keys include the file's size and timestamps, to detect changes."""

    def __init__(self, root: Path, read_options: ReadOptions) -> None:
        self._root, self.read_options = root.resolve(), read_options
        self._decode_semaphore = threading.Semaphore(_MAX_CONCURRENT_DECODES)
        self._thumbnails = _memoize(self._encode_thumbnail, 48, len)
        self._images = _memoize(self._decode_image, 160, lambda image: image.pixels.nbytes)
        self._regions = _memoize(self._crop_region, 32, lambda pixels: pixels.nbytes)

    def with_read_options(self, read_options: ReadOptions) -> ImageCache:
        """Return a cache that decodes with other options, and shares this one's entries and limits."""
        other = copy(self)
        other.read_options = read_options
        return other

    def is_under_root(self, item: ImageItem) -> bool:
        """Return False for a symbolic link whose target is outside the root directory."""
        try:
            return item.path.resolve().is_relative_to(self._root)
        except OSError, RuntimeError:  # A symbolic link loop.
            return False

    def get_thumbnail_jpeg(self, item: ImageItem) -> bytes:
        return self._thumbnails(item, self._stat_file(item), self.read_options)

    def get_display_image(self, item: ImageItem) -> DecodedImage:
        """Return the image with its pixels downscaled for a browser. `size_hw` is the original size."""
        return self._images(item, self._stat_file(item), self.read_options, _MAX_DISPLAY_SIDE)

    def get_region_pixels(self, item: ImageItem, box: Box) -> Pixels:
        """Return SAM's (h, w, 3) input for `box`, which is in full-resolution pixels."""
        return self._regions(item, self._stat_file(item), self.read_options, box)

    def _stat_file(self, item: ImageItem) -> tuple[int, int, int]:
        if not self.is_under_root(item):
            raise InputError(f"{item.name} links to a file outside the image directory. Copy the file in.")
        try:
            stat = item.path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {item.path}: {error.strerror}. Restore the file.") from error
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _decode_image(
        self, item: ImageItem, _file_stat: object, options: ReadOptions, max_side: int
    ) -> DecodedImage:
        with self._decode_semaphore:
            image = read_image(item.source, options, min_side=max_side // 2)
            return replace(image, pixels=downscale_image(image.pixels, max_side))

    def _encode_thumbnail(self, item: ImageItem, file_stat: object, options: ReadOptions) -> bytes:
        return encode_jpeg(
            self._decode_image(item, file_stat, options, _MAX_THUMBNAIL_SIDE).pixels, quality=82
        )

    def _crop_region(self, item: ImageItem, file_stat: object, options: ReadOptions, box: Box) -> Pixels:
        image = self._images(item, file_stat, options, _MAX_DISPLAY_SIDE)
        (height, width), (full_height, full_width) = image.pixels.shape[:2], image.size_hw
        left, top, right, bottom = box
        rows = slice(top * height // full_height, -(-bottom * height // full_height))
        columns = slice(left * width // full_width, -(-right * width // full_width))
        return downscale_image(image.pixels[rows, columns], _MAX_PROMPT_SIDE).copy()


def _memoize[T](function: Callable[..., T], max_mib: int, get_size: Callable[[T], int]) -> Callable[..., T]:
    """Wrap `function` in an LRU cache. Concurrent calls with equal arguments compute only once."""
    return cached(LRUCache(max_mib * 2**20, get_size), condition=threading.Condition())(function)
