"""Relate voxel axes to patient axes, and one voxel grid to another. Affines map (x, y, z, 1) to RAS mm."""

from itertools import permutations, product

import numpy as np

from masklike.core.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Its own inverse.
PATIENT_PLANES = ("axial", "coronal", "sagittal")
_GRID_TOLERANCE = 0.1  # In voxels. Headers store rounded coordinates.


def validate_affine(affine: np.ndarray) -> np.ndarray:
    """Return a (4, 4) `affine`, or raise an error if it is not finite and invertible."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError("its affine is singular or not finite. Correct the spacing and orientation.")
    return affine


def get_spacing(affine: np.ndarray) -> tuple[float, float, float]:
    """Return the (x, y, z) voxel size. In a sheared grid, z is the distance between slices."""
    x_size, y_size, _ = np.linalg.norm(affine[:3, :3], axis=0).tolist()
    z_size = abs(np.linalg.det(affine[:3, :3])) / (x_size * y_size)
    return float(f"{x_size:.9g}"), float(f"{y_size:.9g}"), float(f"{z_size:.9g}")


def find_patient_axes(affine: np.ndarray | None) -> tuple[list[int], list[int]]:
    """Return the array axes (1 to 3 of T, Z, Y, X) nearest to the inferior, posterior and left directions.

    Returns:
        The three axes, and for each the step, 1 or -1, that goes in its direction.
    """
    if affine is None:
        return [1, 2, 3], [1, 1, 1]
    directions = (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))[::-1, ::-1]  # SAR by ZYX.
    columns = max(permutations(range(3)), key=lambda order: np.abs(directions[range(3), order]).sum())
    steps = [-1 if directions[row, column] > 0 else 1 for row, column in enumerate(columns)]
    return [column + 1 for column in columns], steps


def get_plane_name(affine: np.ndarray, array_axis: int) -> str:
    """Return the patient plane nearest to the slices along an array axis (1 to 3 of T, Z, Y, X)."""
    return PATIENT_PLANES[find_patient_axes(affine)[0].index(array_axis)]


def align_to_grid(
    values: np.ndarray, affine: np.ndarray, target_affine: np.ndarray, target_shape: tuple[int, ...]
) -> tuple[np.ndarray, tuple[slice, ...]] | None:
    """Transpose and flip (T, Z, Y, X) `values` to the axes of a target grid.

    Returns:
        A view of `values` and the window of the target that it covers, or None if its voxels are outside the
        target or between the target's voxels.
    """
    last_voxel = np.array(values.shape[:0:-1]) - 1
    transform = np.linalg.solve(target_affine, affine)
    rounded = transform.round().astype(np.int64)
    linear, first = rounded[:3, :3], rounded[:3, 3]
    if np.count_nonzero(last_voxel) == 2:  # The thickness of a single slice does not affect its position.
        linear[:, last_voxel.argmin()] = np.cross(*linear[:, last_voxel > 0].T)
    corners = np.array(list(product(*((0, index) for index in last_voxel), [1]))).T
    is_permutation = np.array_equal(linear @ linear.T, np.eye(3))
    if not is_permutation or np.abs((transform - rounded) @ corners).max() > _GRID_TOLERANCE:
        return None
    last = first + linear @ last_voxel
    start, stop = np.minimum(first, last)[::-1], np.maximum(first, last)[::-1] + 1
    if (start < 0).any() or (stop > target_shape[1:]).any():
        return None
    axes, steps = 3 - np.abs(linear).argmax(axis=1)[::-1], linear.sum(axis=1)[::-1]
    view = values.transpose(0, *axes)[:, :: steps[0], :: steps[1], :: steps[2]]
    return view, (slice(None), *map(slice, start, stop, strict=True))
