"""Sample videos and frames for the tests of sequences, tracking runs and video exports."""

from dataclasses import replace

import av
import numpy as np

from masklike.core.result import Instance, Result


def write_video(path, frames, frame_rate=25):
    """Encode (H, W, 3) uint8 frames as H.264."""
    with av.open(path, "w") as file:
        stream = file.add_stream("h264", frame_rate, width=frames[0].shape[1], height=frames[0].shape[0])
        stream.codec_context.gop_size = 12
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = index
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def make_labels(index, track_ids=(3, 7), size_hw=(48, 64)):
    """Return frame `index` of a moving ring, and of a two-part object that is absent from frames 2 and 3."""
    labels = np.zeros(size_hw, np.uint16)
    labels[4:20, 4 + index : 20 + index] = track_ids[0]
    labels[9:14, 9 + index : 14 + index] = 0
    if index not in (2, 3):
        labels[28:42, 30:44] = labels[30:36, 50:56] = track_ids[1]
    return labels


def draw_frame(labels):
    return np.array([(40, 40, 40), (230, 230, 230)], np.uint8)[(labels > 0).astype(int)]


def convert_labels(labels, class_names=None):
    """Return a result with one instance for each value of (H, W) labels."""
    class_names = class_names or {}
    instances = tuple(
        replace(Instance.from_mask(labels == value, class_names.get(value, "object"), 1.0), track_id=value)
        for value in np.unique(labels[labels > 0]).tolist()
    )
    return Result(labels.shape, dict.fromkeys(class_names.values() or ["object"], 1.0), instances)
