"""One lazy, random-access view of the frames of a list, a directory, a video or a volume."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np

from masklike.core.errors import InputError
from masklike.io import decoders
from masklike.io.images import (
    DecodedImage,
    Frame,
    ImageLike,
    ReadOptions,
    describe_source,
    is_image_file,
    read_image,
    read_raw_image,
)
from masklike.io.intensity import compute_window, select_valid_pixels
from masklike.io.slice_geometry import SliceGeometry
from masklike.io.volumes import Volume, VolumeSlice, VolumeSlices, is_volume, read_volume

type SequenceLike = str | os.PathLike[str] | Sequence[ImageLike] | np.ndarray | Volume

_WINDOW_FRAME_COUNT = 5  # The frames from which a sequence's intensity window is computed.
_WINDOW_PIXEL_COUNT = 1 << 18  # The approximate number of pixels sampled from each.


class FrameSequence(Sequence[DecodedImage]):
    """Frames of one size, decoded on access with one intensity window. Create it with `open_sequence`.

    Attributes:
        name: The name of the sequence in messages.
        options: The options with which the frames are read.
        volume: The volume of which the frames are slices, or None.
        axis: The axis of `volume` that the frame index runs along, or None.
        is_volume: Whether the frame index is a position in space instead of a time.
        step_mm: The distance between slices, or None.
    """

    volume: Volume | None = None
    axis: str | None = None
    is_volume = False
    step_mm: float | None = None

    def __init__(self, sources: Sequence[ImageLike], options: ReadOptions, name: str) -> None:
        self.name = name
        self.options = options
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> DecodedImage: ...
    @overload
    def __getitem__(self, index: slice) -> list[DecodedImage]: ...
    def __getitem__(self, index: int | slice) -> DecodedImage | list[DecodedImage]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        image = read_image(self._sources[index], self.display_options)
        if tuple(image.size_hw) != self.size_hw:
            raise InputError(
                f"Frame {index} of {self.name} ({describe_source(image)}) is {image.size_hw[1]}x"
                f"{image.size_hw[0]} pixels, but frame 0 is {self.size_hw[1]}x{self.size_hw[0]}. "
                "Give only the frames of one sequence."
            )
        return image

    @cached_property
    def size_hw(self) -> tuple[int, int]:
        """The height and width of every frame."""
        height, width = read_image(self._sources[0], self.options, min_side=1).size_hw
        return height, width

    @cached_property
    def display_options(self) -> ReadOptions:
        """`options` with one intensity range for all frames, so that brightness does not flicker."""
        has_window = self.options.intensity_range or isinstance(self._sources[0], DecodedImage | VolumeSlice)
        if has_window or self.options.bands:
            return self.options
        samples: list[np.ndarray] = []
        for index in np.unique(np.linspace(0, len(self) - 1, _WINDOW_FRAME_COUNT).astype(int)).tolist():
            sample = _sample_values(self._sources[index], self.options)
            if sample is None or (samples and sample.shape[2] != samples[0].shape[2]):
                return self.options
            samples.append(sample)
        width = min(sample.shape[1] for sample in samples)
        with decoders.translate_read_errors(self.name):
            window = compute_window(np.concatenate([sample[:, :width] for sample in samples]))
        return replace(self.options, intensity_range=window)

    @cached_property
    def spacing_xy_mm(self) -> tuple[float, float] | None:
        """The width and height of a pixel, if known."""
        return read_image(self._sources[0], self.options, min_side=1).spacing_xy_mm

    @property
    def spacing_zyx(self) -> tuple[float, float, float] | None:
        """The millimeters between slices, rows and columns, if all are known."""
        if self.step_mm and self.spacing_xy_mm:
            return self.step_mm, self.spacing_xy_mm[1], self.spacing_xy_mm[0]
        return None

    @property
    def runs(self) -> list[range]:
        """The ranges of frames that follow one another. Only a 4D volume has several."""
        return [range(len(self))]

    def set_spacing(self, pixel_size_mm: float | None, step_mm: float | None) -> None:
        """Override the spacings that are not None. With `step_mm`, separate images become slices."""
        if pixel_size_mm:
            self.spacing_xy_mm = pixel_size_mm, pixel_size_mm
        if step_mm:
            self.step_mm, self.is_volume = step_mm, self.axis != "t"

    def get_source(self, index: int) -> ImageLike:
        """Return the path, `Frame` or in-memory image of a frame."""
        return self._sources[index]

    def get_name(self, index: int) -> str:
        """Return a frame's file name without extension, or else its six-digit index."""
        source = self._sources[index]
        return Path(source).stem if isinstance(source, str | os.PathLike) else f"{index:06d}"

    @property
    def is_video(self) -> bool:
        """Whether the frames are those of a video file."""
        source = self._sources[0]
        return isinstance(source, Frame) and Path(source.path).suffix.lower() in decoders.VIDEO_SUFFIXES

    @property
    def geometry(self) -> SliceGeometry:
        """The position of the pixels in space, if the frames are slices."""
        return SliceGeometry(self.spacing_zyx and np.diag(self.spacing_zyx[::-1]))

    def get_position(self, index: int) -> tuple[int | None, int]:
        """Return a frame's slice index, which is None outside a volume, and its time index."""
        return (index, 0) if self.is_volume else (None, index)

    def get_time(self, index: int) -> float | None:
        """Return the seconds from the first frame of a video to this one, or None for other sources."""
        source = self._sources[index]
        return (
            decoders.read_frame_time(source.path, source.index, self.options)
            if isinstance(source, Frame)
            else None
        )


class VolumeSequence(FrameSequence):
    """The slices of a volume along one axis, for each time point in turn."""

    volume: Volume

    def __init__(self, slices: VolumeSlices, name: str) -> None:
        super().__init__(slices, slices.volume.options, name)
        self._slices = slices
        self.volume, self.axis, self.is_volume = slices.volume, slices.axis, slices.axis != "t"
        self.size_hw, self.spacing_xy_mm, self.step_mm = slices.size_hw, slices.spacing_xy_mm, slices.step_mm

    @property
    def runs(self) -> list[range]:
        return self._slices.runs

    @property
    def geometry(self) -> SliceGeometry:
        slices, affine = self._slices, self.volume.affine
        origin = np.array(slices.get_voxel(0, 0, 0))
        to_voxel = np.eye(4)
        to_voxel[:3, :2] = np.transpose([slices.get_voxel(0, 1, 0), slices.get_voxel(0, 0, 1)] - origin)
        to_voxel[:3, 2:] = np.transpose(
            [np.eye(3)["xyz".find(slices.axis)], origin]
        )  # Time slices are along z.
        is_overridden = (self.spacing_xy_mm, self.step_mm) != (slices.spacing_xy_mm, slices.step_mm)
        if affine is not None and self.volume.spacing_xyz_mm and not is_overridden:  # It may be sheared.
            return SliceGeometry((affine @ to_voxel)[:3, :3], to_voxel, affine)
        step_mm = self.step_mm or (None if self.is_volume else self.volume.axis_spacings_mm[2])
        to_mm = np.diag([*self.spacing_xy_mm, step_mm]) if self.spacing_xy_mm and step_mm else None
        return SliceGeometry(to_mm, to_voxel)

    def get_position(self, index: int) -> tuple[int | None, int]:
        time_index, slice_index = self._slices.get_position(index)
        is_time_lapse = self.axis in ("z", "t") and self.volume.shape[1] == 1
        return None if is_time_lapse else slice_index, time_index

    def get_time(self, index: int) -> float | None:
        return self.volume.time_step_s and self.volume.time_step_s * self.get_position(index)[1]


def open_sequence(source: SequenceLike, options: ReadOptions = ReadOptions()) -> FrameSequence:
    """Open a sequence of frames without decoding them.

    Args:
        source: A list of images, an (N, H, W) or (N, H, W, C) array, a directory of images in natural
            order (`2.png` before `10.png`), a video, an animation or a volume. A `FrameSequence` is
            returned unchanged.
        options: The channel, intensity range, slice axis and size limits.

    Raises:
        InputError: The source is unreadable, has no frames or has more than `options.max_frames`.
    """
    if isinstance(source, FrameSequence):
        return source
    if isinstance(source, str | os.PathLike):
        options = replace(options, page=None)
        source = read_volume(source, options) if is_volume(source) else source
    if isinstance(source, Volume | VolumeSlices):
        slices = source.get_slices(options.axis) if isinstance(source, Volume) else source
        return VolumeSequence(slices, str(slices.volume.path))
    sources: Sequence[ImageLike]
    if isinstance(source, str | os.PathLike):
        path, name = Path(source), os.fspath(source)
        if path.is_dir():
            sources = list_frame_files(path)
        else:
            with decoders.translate_read_errors(name):
                sources = [Frame(path, index) for index in range(decoders.count_file_frames(path, options))]
    elif isinstance(source, Sequence) or (isinstance(source, np.ndarray) and source.ndim in (3, 4)):
        sources, name = source, "the frames"  # type: ignore[assignment]
    else:
        raise InputError(
            f"frames is a {type(source).__name__}. Give a list of images, a directory, a video or a volume."
        )
    if not len(sources):
        raise InputError(f"There are no images in {name}. Give at least one frame.")
    with decoders.translate_read_errors(name):
        options.check_frame_count(len(sources))
    return FrameSequence(sources, options, name)


def list_frame_files(directory: Path) -> list[Path]:
    """Return the visible image files directly in `directory`, in natural order."""
    with decoders.translate_read_errors(str(directory)):
        paths = [path for path in directory.iterdir() if path.name[0] != "." and path.is_file()]
        return sorted(filter(is_image_file, paths), key=lambda path: get_natural_key(path.name))


def get_natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that ignores case and compares runs of digits as numbers."""
    parts = re.split(r"([0-9]+)", os.path.splitext(name)[0].casefold())  # noqa: PTH122
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _sample_values(source: ImageLike, options: ReadOptions) -> np.ndarray | None:
    """Return some rows of a frame's valid (H, W, C) samples, or None if no shared window applies to it."""
    with decoders.translate_read_errors(describe_source(source)):
        raw_image = read_raw_image(source, options, min_side=1)
    values = raw_image.values
    if values.dtype in (np.uint8, bool) or raw_image.window or raw_image.palette is not None:
        return None
    values = select_valid_pixels(values, raw_image.nodata)
    if options.channel is not None and 1 < values.shape[2] > options.channel:
        values = values[..., options.channel, None]
    elif raw_image.is_multichannel and values.shape[2] > 1:  # Each channel needs a window of its own.
        return None
    return values[:: max(1, values.size // _WINDOW_PIXEL_COUNT)]
