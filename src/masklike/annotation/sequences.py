"""Group the frames of videos and the slices of volumes into sequences."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.read_options import ReadOptions
from masklike.io.sequences import FrameSequence, open_sequence
from masklike.io.volumes import is_volume
from masklike.io.volumes.formats import has_scan_suffix
from masklike.storage.items import ImageItem


def open_frames(path: Path, options: ReadOptions) -> FrameSequence:
    """Open the frames of a file in the order of its items, in which only a scan's depend on the axis."""
    return open_sequence(path, options if has_scan_suffix(path) else replace(options, axis=None))


def find_sequences(items: Sequence[ImageItem], options: ReadOptions) -> list[range]:
    """Return a range of indices into `items` for each video, and for each time point of a volume."""
    sequences = []
    frame_indices = (index for index, item in enumerate(items) if item.frame is not None)
    for path, group in groupby(frame_indices, lambda index: items[index].path):
        indices = list(group)
        runs = [range(len(indices))]
        with suppress(InputError):  # An unreadable file is reported for each of its frames.
            if is_volume(path) and len(frames := open_frames(path, options)) == len(indices):
                runs = frames.runs
        sequences += [range(indices[0] + run.start, indices[0] + run.stop) for run in runs if len(run) > 1]
    return sequences
