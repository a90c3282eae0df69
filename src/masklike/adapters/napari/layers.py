"""Convert between napari's layers and the plugin's arrays. Call these in the viewer's thread."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from masklike.adapters.napari.jobs import LabelsOutput
from masklike.adapters.napari.planes import LayerData, PlaneStack

_GRID_ATTRIBUTES = ("scale", "translate", "rotate", "shear", "units", "axis_labels")


def read_layer(viewer: Any, layer: Any) -> LayerData:
    """Return a layer's array and its transform to the viewer's world coordinates."""
    origin, *ends = (
        np.array(layer.data_to_world(index)) for index in (np.zeros(layer.ndim), *np.eye(layer.ndim))
    )
    to_world = np.eye(layer.ndim + 1)
    to_world[:-1] = np.column_stack([*(end - origin for end in ends), origin])
    quantities = [1 * unit for unit in layer.units]
    steps = np.linalg.norm(to_world[:-1, :-1], axis=0).tolist()
    spacing_mm = [
        step * quantity.m_as("mm") if quantity.check("[length]") else None
        for step, quantity in zip(steps, quantities, strict=True)
    ]
    if world_units := viewer.layers.units:  # napari converts units only if those of all layers agree.
        for row, quantity, unit in zip(to_world, quantities, world_units[-layer.ndim :], strict=False):
            row *= quantity.m_as(unit)
    data = layer.data[0] if layer.multiscale else layer.data
    return LayerData(layer.name, data, to_world, getattr(layer, "rgb", False), spacing_mm)


def read_stack(
    viewer: Any, layers: Sequence[Any], channel_axis: int | None, channels: Sequence[int]
) -> PlaneStack:
    """Return the planes of image layers along the two axes that the viewer shows."""
    axis_offset = viewer.dims.ndim - layers[0].ndim
    plane_axes = tuple(sorted(axis - axis_offset for axis in viewer.dims.order[-2:]))
    data = [read_layer(viewer, layer) for layer in layers]
    return PlaneStack(data, plane_axes, tuple(viewer.dims.point), channel_axis, channels)


def get_grid_options(layer: Any) -> dict[str, Any]:
    """Return the arguments that put a new layer on the pixel grid of `layer`."""
    options = {name: deepcopy(getattr(layer, name)) for name in _GRID_ATTRIBUTES}
    return options | {"affine": layer.affine.affine_matrix.copy()}


def add_labels_layer(viewer: Any, output: LabelsOutput, name: str, grid_options: dict[str, Any]) -> None:
    """Add `output` as a new Labels layer, with each detected object's score as a feature."""
    features = {"index": np.arange(1, len(output.scores) + 1), "score": output.scores}
    viewer.add_labels(output.data, name=name, features=features if output.scores else None, **grid_options)
