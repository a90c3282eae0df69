"""Read an n-dimensional image as 2-D planes, and resample labels onto their pixel grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from masklike.core.errors import InputError
from masklike.io.images import DecodedImage, ReadOptions, read_image

type PlaneIndex = tuple[int, ...]  # One index for each of `PlaneStack.stack_axes`.
type Window = tuple[slice, slice]


@dataclass(frozen=True, eq=False)
class LayerData:
    """What a worker thread reads of a layer.

    Attributes:
        name: The layer's name.
        data: Its full-resolution array, which may be lazy. With `is_rgb`, the last axis holds colors.
        to_world: (N + 1, N + 1) homogeneous transform from N array indices to the last N world coordinates.
        spacing_mm: The length of a pixel along each axis, or None where the unit is not a length.
    """

    name: str
    data: Any
    to_world: np.ndarray
    is_rgb: bool = False
    spacing_mm: Sequence[float | None] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape without the color axis."""
        return tuple(self.data.shape[: len(self.to_world) - 1])

    def convert_world_point(self, point: Sequence[float]) -> np.ndarray:
        """Return the (N,) fractional array indices of a world point with N or more coordinates."""
        return np.linalg.solve(self.to_world, [*point[-len(self.shape) :], 1])[:-1]


@dataclass(frozen=True, eq=False)
class PlaneStack:
    """The planes of an image layer.

    Attributes:
        layers: The image, and up to two layers on the same grid that are its further channels.
        plane_axes: The array axes of a plane's rows and columns, ascending.
        point: The viewer's position in world coordinates.
        channel_axis: The array axis that holds channels, if any.
        channels: The zero-based channels to read from that axis or from an RGB layer. Empty selects all.
    """

    layers: Sequence[LayerData]
    plane_axes: tuple[int, ...]
    point: Sequence[float]
    channel_axis: int | None = None
    channels: Sequence[int] = ()

    def __post_init__(self) -> None:
        image = self.image
        if min(self.plane_axes) < 0 or self.channel_axis in self.plane_axes:
            raise InputError(f"The viewer does not show a plane of {image.name!r}. Change the axis order.")
        if self.channel_axis is not None and image.is_rgb:
            raise InputError(f"{image.name!r} is an RGB layer. Set the channel axis to none.")
        for layer in self.layers[1:]:
            if layer.shape != image.shape or not np.allclose(layer.to_world, image.to_world, atol=0):
                raise InputError(
                    f"{layer.name!r} is not on the grid of {image.name!r}. Select another layer."
                )
            if layer.is_rgb or image.is_rgb or self.channel_axis is not None:
                raise InputError(f"Cannot add {layer.name!r} as a channel. Combine only grayscale layers.")
        if (count := self._channel_count) > 1:
            is_valid = all(0 <= channel < count for channel in self.channels) and len(self.channels) <= 3
            if not is_valid or (count > 3 and not self.channels and not image.is_rgb):
                raise InputError(
                    f"{image.name!r} has {count} channels. Set Channels to one to three of 0-{count - 1}."
                )

    @property
    def image(self) -> LayerData:
        return self.layers[0]

    @property
    def stack_axes(self) -> list[int]:
        """The axes that index planes, such as time and depth."""
        other_axes = (*self.plane_axes, self.channel_axis)
        return [axis for axis in range(len(self.image.shape)) if axis not in other_axes]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.image.shape[axis] for axis in self.stack_axes)

    @property
    def options(self) -> ReadOptions:
        """The options for `read_values`' arrays. They scale each independent channel separately."""
        if self.image.is_rgb and not self.channels:
            return ReadOptions()
        count = len(self.layers) if self._channel_count == 1 else len(self.channels) or self._channel_count
        return ReadOptions(bands=tuple(range(1, count + 1)))

    @property
    def _channel_count(self) -> int:
        axis = -1 if self.image.is_rgb else self.channel_axis
        return 1 if axis is None else int(self.image.data.shape[axis])

    def get_current_index(self) -> PlaneIndex:
        """Return the plane at the viewer's position."""
        index = _round_half_up(self.image.convert_world_point(self.point)[self.stack_axes])
        if (index < 0).any() or (index >= self.stack_shape).any():
            raise InputError(f"The sliders are outside {self.image.name!r}. Move them to one of its planes.")
        return tuple(index.tolist())

    def read_values(self, index: PlaneIndex) -> np.ndarray:
        """Return a plane's (H, W, C) samples in the selected channels."""
        key = self._get_array_key(index)
        values = np.dstack([np.asarray(layer.data[key]) for layer in self.layers])
        values = np.moveaxis(values, self._get_plane_channel_axis(), 2)
        if self.channels and self._channel_count > 1:
            values = values[..., list(self.channels)]
        # The second of two channels would be read as alpha.
        return np.pad(values, [(0, 0), (0, 0), (0, 1)]) if values.shape[2] == 2 else values

    def read_plane(self, index: PlaneIndex, window: Window = np.s_[:, :]) -> DecodedImage:
        """Return a plane as 8-bit RGB, scaled as a whole and then cropped to `window`."""
        pixels = np.ascontiguousarray(read_image(self.read_values(index), self.options).pixels[window])
        lengths = dict(enumerate(self.image.spacing_mm))
        height, width = (lengths.get(axis) for axis in self.plane_axes)
        return DecodedImage(pixels, pixels.shape[:2], (width, height) if width and height else None)

    def write_plane(self, output: np.ndarray, index: PlaneIndex, labels: np.ndarray) -> None:
        """Write (H, W) `labels` to every channel of a plane in `output`, which has the image's shape."""
        plane = np.atleast_3d(output[self._get_array_key(index)])
        np.moveaxis(plane, self._get_plane_channel_axis(), 0)[:] = labels

    def _get_array_key(self, index: PlaneIndex) -> tuple[int | slice, ...]:
        indices = dict(zip(self.stack_axes, index, strict=True))
        return tuple(indices.get(axis, slice(None)) for axis in range(len(self.image.shape)))

    def _get_plane_channel_axis(self) -> int:
        """Return the position of the channel axis among the three axes of a plane."""
        return 2 if self.channel_axis is None else sum(axis < self.channel_axis for axis in self.plane_axes)


@dataclass(frozen=True, eq=False)
class FrameView(Sequence[np.ndarray]):
    """The (H, W, C) samples of some planes of a stack, read on access."""

    stack: PlaneStack
    indices: Sequence[PlaneIndex]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, indices=self.indices[index])
        return self.stack.read_values(self.indices[index])


class LabelSampler:
    """Reads a Labels layer where the viewer draws it over the planes of a stack, by nearest neighbor."""

    def __init__(self, labels: LayerData, stack: PlaneStack) -> None:
        self.name, self._labels, self._stack = labels.name, labels, stack
        image = stack.image
        dimension_count = len(image.shape)
        world_points = [
            [*stack.point[:-dimension_count], *(image.to_world @ [*index, 1])[:-1]]
            for index in (np.zeros(dimension_count), *np.eye(dimension_count))
        ]
        self._origin, *ends = (labels.convert_world_point(point) for point in world_points)
        self._steps = np.round(np.array(ends) - self._origin, 9)  # (image axes, label axes)

    def get_plane_indices(self) -> list[PlaneIndex]:
        """Return the candidate planes: only the current one along an axis that the labels lack."""
        stack = self._stack
        ranges = [
            range(size) if self._steps[axis].any() else [stack.get_current_index()[position]]
            for position, (axis, size) in enumerate(zip(stack.stack_axes, stack.stack_shape, strict=True))
        ]
        return list(product(*ranges))

    def read_plane(self, index: PlaneIndex) -> tuple[np.ndarray, Window] | None:
        """Return a plane's (H, W) labels and the window that the layer covers, or None if it has no label.

        Labels that are painted on any channel count.
        """
        merged = None
        for origin in self._iterate_origins(index):
            if sample := self._sample_plane(origin):
                merged = (np.where(merged[0] != 0, merged[0], sample[0]), sample[1]) if merged else sample
        return merged

    def _iterate_origins(self, index: PlaneIndex) -> Iterator[np.ndarray]:
        """Yield the label coordinates of a plane's first pixel in each channel that has labels of its own."""
        stack = self._stack
        origin = self._origin + np.array(index) @ self._steps[stack.stack_axes]
        yield origin
        if stack.channel_axis is not None and (step := self._steps[stack.channel_axis]).any():
            yield from (
                origin + channel * step for channel in range(1, stack.image.shape[stack.channel_axis])
            )

    def _sample_plane(self, origin: np.ndarray) -> tuple[np.ndarray, Window] | None:
        size_hw = [self._stack.image.shape[axis] for axis in self._stack.plane_axes]
        grids = np.ogrid[: size_hw[0], : size_hw[1]]
        indices, block_key = [], []
        is_inside = np.ones((1, 1), bool)
        for axis, size in enumerate(self._labels.shape):
            # Zero steps are left out, so that an unrotated layer needs no (H, W) index array.
            steps = self._steps[list(self._stack.plane_axes), axis]
            offsets = (step * grid for step, grid in zip(steps, grids, strict=True) if step)
            index = _round_half_up(sum(offsets, np.full((1, 1), origin[axis])))
            is_inside = is_inside & (index >= 0) & (index < size)
            index = index.clip(0, size - 1)
            indices.append(index - index.min())
            block_key.append(slice(index.min(), index.max() + 1))
        if not is_inside.any() or not (block := np.asarray(self._labels.data[tuple(block_key)])).any():
            return None
        is_inside = np.broadcast_to(is_inside, size_hw)
        if not (labels := block[tuple(indices)] * is_inside).any():
            return None
        rows, columns = (np.flatnonzero(is_inside.any(axis=axis)) for axis in (1, 0))
        return labels, (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))


def get_axis_steps(stack: PlaneStack, axes: Sequence[int]) -> tuple[float, ...]:
    """Return the distance between pixels along `axes`: in millimeters if known, and else in world units."""
    lengths = [dict(enumerate(stack.image.spacing_mm)).get(axis) or 0 for axis in axes]
    return tuple(lengths if all(lengths) else (math.hypot(*stack.image.to_world[:, axis]) for axis in axes))


def _round_half_up(values: np.ndarray) -> np.ndarray:
    return np.floor(values + 0.5 + 1e-6).astype(np.intp)  # The margin absorbs the transforms' rounding.
