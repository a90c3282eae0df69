"""The input of an export: one image and its result."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from masklike.core.result import Result
    from masklike.io.images import Frame
    from masklike.io.sequences import FrameSequence


@dataclass(frozen=True, eq=False)
class Record:
    """A segmented image.

    Attributes:
        name: The image's path relative to the input directory, with forward slashes.
        stem: The path of its output files, without extension. It may contain slashes.
        source: The image file or video frame.
        result: The instances and scores.
        spacing_xy_mm: The width and height of a pixel, if known.
        position: The open sequence that the image is a frame of, and its index there. A `Frame` source
            needs none.
    """

    name: str
    stem: str
    source: Path | Frame
    result: Result
    spacing_xy_mm: tuple[float, float] | None = None
    position: tuple[FrameSequence, int] | None = field(default=None, repr=False)

    @property
    def path(self) -> Path:
        """The file, or the directory of a DICOM series, that contains the image."""
        if self.position and self.position[0].volume:
            return self.position[0].volume.path
        return Path(self.source if isinstance(self.source, str | os.PathLike) else self.source.path)

    @property
    def frame_index(self) -> int | None:
        """The index of the frame in its sequence, or None for a separate image."""
        from masklike.io.images import Frame  # Imports NumPy.

        if self.position:
            return self.position[1]
        return self.source.index if isinstance(self.source, Frame) else None

    @property
    def sequence_name(self) -> str | None:
        """A frame's `name` without its last component, as "clip.mp4"; None for a separate image."""
        return None if self.frame_index is None else self.name.rpartition("/")[0]
