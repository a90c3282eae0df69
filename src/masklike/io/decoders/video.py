"""Decode video frames by index. Sequential or nearly sequential access decodes each frame once."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io.decoders.raw_image import TRUNCATED_MESSAGE, RawImage, get_frame_cache_size
from masklike.io.decoders.video_containers import is_truncated
from masklike.io.read_options import ReadOptions

# A playlist with a video suffix must not make FFmpeg open other files or addresses.
_CONTAINER_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf"}
_DAMAGED_FRAME_MESSAGE = "this frame is damaged or missing. Copy the video again from its source."
_MAX_SKIPPED_FRAMES = 32  # A keyframe further ahead than this is reached faster by seeking.
# The EXIF orientation of each display matrix, by the signs of its entries (a, b, c, d).
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class VideoReader:
    """Reads the frames of a file's main video stream in presentation order."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._av = import_extra("av", "video", "Video")
        self._path = str(path.absolute())
        self._open_container()
        try:
            options.check_size(self._codec.height, self._codec.width)
            if is_truncated(path, self._container.format.name):
                raise InputError(TRUNCATED_MESSAGE)
            self._index_frames(options)
        except BaseException:
            self.close()
            raise
        cache_size = get_frame_cache_size(self._codec.height * self._codec.width)
        self._frame_cache: deque[tuple[int, Any]] = deque(maxlen=cache_size)
        self._decoder: Iterator[tuple[int, Any]] | None = None
        self._next_index = 0

    def close(self) -> None:
        self._container.close()

    def read_frame(self, index: int, options: ReadOptions) -> RawImage:
        frame = dict(self._frame_cache).get(index) or self._decode_to(index)
        if frame.is_corrupt or frame.decode_error_flags:
            raise InputError(_DAMAGED_FRAME_MESSAGE)
        # Anamorphic video has non-square pixels, which players stretch horizontally.
        width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
        options.check_size(frame.height, width)
        is_16bit_gray = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
        values = frame.to_ndarray(width=width, format="gray16le" if is_16bit_gray else "rgb24")
        return RawImage(np.atleast_3d(values), is_lossy=True).apply_orientation(_get_orientation(frame))

    def get_frame_time(self, index: int) -> float | None:
        """Return the seconds since the first frame: from timestamps if stored, else from the frame rate."""
        if index < len(self._timestamps):
            return float((self._timestamps[index] - self._timestamps[0]) * self._time_base)
        return float(index / self._frame_rate) if self._frame_rate else None

    def _open_container(self) -> None:
        self._container = self._av.open(self._path, container_options=_CONTAINER_OPTIONS)
        self._stream = self._container.streams.best("video")
        if self._stream is None:
            self.close()
            raise InputError("it has no video track. Give a video or an image.")
        self._codec = self._stream.codec_context
        self._time_base, self._frame_rate = self._stream.time_base, self._stream.guessed_rate

    def _index_frames(self, options: ReadOptions) -> None:
        """Index timestamps and keyframes by demuxing, without decoding."""
        displayed = (p for p in self._container.demux(self._stream) if p.size and not p.is_discard)
        packets = [(p.pts, p.is_keyframe, p.is_corrupt) for p in islice(displayed, options.max_frames + 1)]
        self.frame_count = len(packets)
        options.check_frame_count(self.frame_count)
        if packets[-1][2]:
            raise InputError(TRUNCATED_MESSAGE)
        timestamps = {time for time, _, _ in packets} - {None}
        # AVI and raw streams store no display times, so FFmpeg's guesses fail on reordered frames.
        stores_timestamps = self._container.format.name.startswith(("mov", "matroska"))
        seekable = len(timestamps) == self.frame_count and (stores_timestamps or not self._codec.has_b_frames)
        self._timestamps = sorted(timestamps) if seekable else []
        self._keyframes = sorted(
            bisect_left(self._timestamps, t) for t, key, _ in packets if key and seekable
        )

    def _decode_to(self, index: int) -> Any:
        keyframe_count = bisect_right(self._keyframes, index)
        start = self._keyframes[keyframe_count - 1] if keyframe_count else 0
        decoder, self._decoder = self._decoder, None  # After an error, the next call restarts decoding.
        if decoder is None or index < self._next_index or start > self._next_index + _MAX_SKIPPED_FRAMES:
            decoder = self._decode_from(start)
        for frame_index, frame in decoder:
            self._frame_cache.append((frame_index, frame))
            self._next_index = frame_index + 1
            if frame_index >= index:
                self._decoder = decoder
                if frame_index == index:
                    return frame
                break
        raise InputError(_DAMAGED_FRAME_MESSAGE)

    def _decode_from(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield (index, frame) from the keyframe at index `start` or earlier."""
        if start:
            self._container.seek(self._timestamps[start], stream=self._stream)
            frames = dropwhile(lambda frame: not frame.key_frame, self._container.decode(self._stream))
            first = next(frames, None)
            if first is not None and first.pts <= self._timestamps[start]:
                yield bisect_left(self._timestamps, first.pts), first
                yield from ((bisect_left(self._timestamps, frame.pts), frame) for frame in frames)
                return
        self.close()
        self._open_container()
        for position, frame in enumerate(self._container.decode(self._stream)):
            yield (bisect_left(self._timestamps, frame.pts) if self._timestamps else position), frame


def _get_orientation(frame: Any) -> int:
    """Return the EXIF orientation that is nearest to a frame's display matrix."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    entries = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _ORIENTATIONS.get(tuple(np.sign(entries).tolist()), 1)
