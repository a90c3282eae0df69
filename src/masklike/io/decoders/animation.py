"""Decode the frames of animated GIF, PNG, WebP and AVIF files."""

import os
from collections import deque
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE, RawImage, get_frame_cache_size
from masklike.io.decoders.still import convert_pil_image, open_still
from masklike.io.read_options import ReadOptions

_GIF_TRAILER = b";"
_WEBP_ANIMATION_FLAG = 0x02


def may_be_animated(header: bytes) -> bool:
    """Return False if a file's first bytes rule out an animation."""
    if header.startswith(b"\x89PNG"):  # The animation control chunk precedes the image data.
        preamble, image_data_tag, _ = header.partition(b"IDAT")
        return b"acTL" in preamble or not image_data_tag
    if header[8:16] == b"WEBPVP8X":
        return len(header) > 20 and bool(header[20] & _WEBP_ANIMATION_FLAG)
    return header.startswith(b"GIF8") or (header[4:8] == b"ftyp" and b"avis" in header[8:64])


class AnimationReader:
    """Reads composited frames. Each depends on the previous one, so sequential access is fastest."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._file = path.open("rb")
        try:
            self._image = image = open_still(self._file)
            options.check_size(image.height, image.width)
            # An APNG's default image is a fallback for other viewers, not a frame.
            self._first_frame = int(image.info.get("default_image", False))
            self.frame_count = getattr(image, "n_frames", 1) - self._first_frame
            options.check_frame_count(self.frame_count)
            if image.format == "GIF" and self.frame_count > 1:
                self._check_gif_trailer()
        except BaseException:
            self.close()
            raise
        cache_size = get_frame_cache_size(image.height * image.width)
        self._frame_cache: deque[tuple[int, RawImage]] = deque(maxlen=cache_size)
        self._next_index: int | None = None

    def close(self) -> None:
        self._file.close()

    def read_frame(self, index: int, options: ReadOptions) -> RawImage:
        if cached := dict(self._frame_cache).get(index):
            return cached
        start, self._next_index = self._next_index, None  # After an error, the next call restarts decoding.
        if start is None or index < start:
            self._image, start = open_still(self._file), 0
        for frame_index in range(max(start, index + 1 - (self._frame_cache.maxlen or 1)), index + 1):
            self._image.seek(self._first_frame + frame_index)
            self._frame_cache.append((frame_index, convert_pil_image(self._image, options)))
        self._next_index = index + 1
        return self._frame_cache[-1][1]

    def _check_gif_trailer(self) -> None:
        """Detect truncation, because a GIF does not store its frame count."""
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(0, size - 4096))
        # A block terminator and the trailer, which only padding or appended text may follow.
        _, trailer, rest = self._file.read().rpartition(b"\0" + _GIF_TRAILER)
        if not trailer or not rest.isascii():
            raise InputError(TRUNCATED_MESSAGE)
