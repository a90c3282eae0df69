"""Write each sequence as an H.264 video with its objects drawn on it."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import cv2
import numpy as np

from masklike.core.errors import import_extra
from masklike.core.overlay import Pixels, downscale_image, draw_overlay, get_class_hex
from masklike.core.result import Result
from masklike.io.exports.job import ExportJob
from masklike.io.exports.record import Record
from masklike.io.exports.source_images import read_pixels
from masklike.io.exports.stems import StemRegistry
from masklike.io.exports.tracks import group_frames

_MAX_SIDE = 1920
_MIN_SIDE = 384  # Smaller frames are enlarged, so that outlines and ids do not hide them.
_DEFAULT_FRAME_RATE = 10  # For frames without times.
_TIME_BASE = Fraction(1, 90_000)
_ENCODER_OPTIONS = {"crf": "20", "preset": "veryfast"}


def import_video_library() -> Any:
    """Return PyAV, or raise `InputError` with its install command."""
    return import_extra("av", "video", "overlay-video")


def write_overlay_video(job: ExportJob) -> None:
    """Write one MP4 file per sequence. A tracked object has one color and shows its id."""
    import_video_library()
    with closing(StemRegistry()) as stems:  # The frame directory "clip" may lie beside "clip.mp4".
        for name, records in group_frames(job, job.iter_records()):
            stem = stems.claim(name.removesuffix(".mp4"), fallback=name)
            with job.output.open(f"{stem}.mp4") as file:
                _encode_video(job, records, file)


def _encode_video(job: ExportJob, records: Iterable[Record], file: BinaryIO) -> None:
    av = import_video_library()
    with av.open(file, "w", format="mp4") as container:
        stream, size_hw, previous_pts = None, None, -1
        for record in records:
            pixels = _draw_frame(job, record, size_hw)
            frames, index = (job.locate_frame(record) or [None])[0], record.frame_index or 0
            if stream is None:
                duration = frames.get_time(len(frames) - 1) if frames and frames.is_video else None
                rate = (len(frames or ()) - 1) / duration if duration else _DEFAULT_FRAME_RATE
                stream = container.add_stream(
                    "h264", Fraction(rate).limit_denominator(1001), _ENCODER_OPTIONS
                )
                codec = stream.codec_context
                codec.height, codec.width = size_hw = pixels.shape[:2]
                codec.pix_fmt, codec.time_base = "yuv420p", _TIME_BASE
            time = frames.get_time(index) if frames and frames.is_video else None
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            pts = round((index / _DEFAULT_FRAME_RATE if time is None else time) / _TIME_BASE)
            frame.pts = previous_pts = max(pts, previous_pts + 1)
            frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))
        if stream is not None:
            container.mux(stream.encode())


def _draw_frame(job: ExportJob, record: Record, size_hw: tuple[int, int] | None) -> Pixels:
    """Return the overlay at `size_hw`, or else at a size with even sides, which H.264 requires."""
    pixels = downscale_image(read_pixels(record, job.reading), _MAX_SIDE)
    height, width = size_hw or (side * -(-_MIN_SIDE // max(pixels.shape[:2])) for side in pixels.shape[:2])
    pixels = np.asarray(cv2.resize(pixels, (width + width % 2, height + height % 2)))
    # `draw_overlay` colors by class, so each track becomes a class.
    colors, instances = dict(job.colors), list(record.result.instances)
    for index, instance in enumerate(instances):
        if instance.track_id is not None:
            instances[index] = replace(instance, class_name=f"\0{instance.track_id}")
            colors[instances[index].class_name] = get_class_hex(instance.track_id - 1)
    pixels = draw_overlay(
        pixels, Result(record.result.size_hw, dict.fromkeys(colors, 1), tuple(instances)), colors
    )
    scale = np.divide(pixels.shape[:2], record.result.size_hw)[::-1]
    for instance in instances:
        if instance.track_id is not None:
            left, top = (scale * instance.box[:2]).astype(int).tolist()
            for color, offset in (((0, 0, 0), 1), ((255, 255, 255), 0)):
                origin = left + offset, max(12, top - 3) + offset
                cv2.putText(pixels, str(instance.track_id), origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, color)
    return pixels
