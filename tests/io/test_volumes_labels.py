"""Label volumes: alignment with the image, and the slices that are drawn."""

import nrrd
import numpy as np
import pytest
from volume_samples import create_affine, reorient_volume, save_nifti, save_with_itk

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.volumes import find_drawn_slices, read_label_volume, read_volume, write_label_volume

LABELS = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
BALL = (np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0) < 9).astype(np.uint8)[None]


@pytest.fixture
def cube(tmp_path):
    return read_volume(save_nifti(tmp_path / "cube.nii", BALL[0]))


def keep_slices(axis, indices):
    selection = (slice(None),) * "tzyx".index(axis) + (indices,)
    labels = np.zeros_like(BALL)
    labels[selection] = BALL[selection]
    return labels


@pytest.mark.parametrize("seed", range(12))
def test_labels_in_another_orientation_are_reoriented(tmp_path, seed):
    rng = np.random.default_rng(seed)
    affine, expected = create_affine(rng), LABELS if seed % 3 else LABELS[:, :4, :4].copy()
    volume = read_volume(save_nifti(tmp_path / "scan.nii", expected, affine))
    path = save_with_itk(
        tmp_path / f"labels.{('nrrd', 'nii.gz')[seed % 2]}", *reorient_volume(expected, affine, rng)
    )
    np.testing.assert_array_equal(read_label_volume(path, volume)[0], expected)


@pytest.mark.parametrize(
    ("labels", "change", "message"),
    [
        (LABELS[1:], {}, "6x5x3 voxels, but .* has 6x5x4"),
        (LABELS, {(0, 3): 1}, "affine"),
        (LABELS, {(1, 3): 0.4}, "affine"),
        (LABELS, {(2, 2): 2}, "affine"),
        (LABELS, {(0, 0): -1}, "affine"),
        (LABELS, {(0, 1): 0.1}, "affine"),
        (LABELS / 2, {}, "value 0.5"),
        (LABELS * np.nan, {}, "value nan"),
        (LABELS - 1.0, {}, "value -1"),
    ],
)
def test_unusable_labels_are_rejected(tmp_path, labels, change, message):
    volume, affine = read_volume(save_nifti(tmp_path / "scan.nii", LABELS)), np.eye(4)
    for index, value in change.items():
        affine[index] = value
    with pytest.raises(InputError, match=rf"^Cannot read \S*labels.nii: [^\n]*{message}[^\n]*$"):
        read_label_volume(save_nifti(tmp_path / "labels.nii", labels, affine), volume)


def test_cropped_slicer_segmentation_is_padded(tmp_path):
    volume = read_volume(save_nifti(tmp_path / "scan.nii", LABELS))
    header = {
        "space": "left-posterior-superior",
        "space directions": np.diag([-1.0, -1, 1]),
        "space origin": np.array([-3.0, -2, 1]),
        "Segment0_LabelValue": "1",
        "Segment0_Name": "liver",
    }
    nrrd.write(str(tmp_path / "a.seg.nrrd"), LABELS[1:3, 2:4, 3:].copy(), header, index_order="C")
    expected = np.zeros_like(LABELS)
    expected[1:3, 2:4, 3:] = LABELS[1:3, 2:4, 3:]
    np.testing.assert_array_equal(read_label_volume(tmp_path / "a.seg.nrrd", volume)[0], expected)


@pytest.mark.parametrize("name", ["labels.nii.gz", "labels.nrrd", "labels.tif", "labels.ome.tif"])
@pytest.mark.parametrize("scale", [1, 300, 70000])
def test_label_values_are_kept_and_files_are_reproducible(tmp_path, cube, name, scale):
    contents = set()
    for _ in range(2):
        write_label_volume(tmp_path / name, BALL.astype(np.int64) * scale, cube)
        contents.add((tmp_path / name).read_bytes())
    assert len(contents) == 1
    np.testing.assert_array_equal(read_volume(tmp_path / name).values[..., 0], BALL.astype(int) * scale)


@pytest.mark.parametrize("axis", "zyx")
@pytest.mark.parametrize("indices", [[3], [12], [5, 11, 17], [10, 11, 12], list(range(4, 20, 2)), [6, 7, 15]])
def test_drawn_axis_is_detected(cube, axis, indices):
    labels = keep_slices(axis, indices)
    drawn = find_drawn_slices(labels, cube)
    assert (drawn.slices.axis, list(drawn)) == (axis, indices)
    assert sum(plane.sum() for plane in drawn.values()) == labels.sum()
    assert 0 not in drawn


def test_full_labels_use_the_default_axis(cube):
    labels = BALL.copy()
    labels[0, 8:12, 8:12, 0] = 1  # A stray fragment that is one voxel thick along x.
    drawn = find_drawn_slices(labels, cube)
    assert (drawn.slices.axis, list(drawn)) == ("z", list(range(3, 21)))


def test_slices_along_several_axes_need_a_choice(cube):
    labels = keep_slices("z", [10]) | keep_slices("x", [12])
    with pytest.raises(InputError, match=r"along z and x.*--axis"):
        find_drawn_slices(labels, cube)
    with pytest.warns(MasklikeWarning, match="Only those along x"):
        assert list(find_drawn_slices(labels, cube, "sagittal")) == [12]
    with pytest.raises(InputError, match="--axis selects y"):
        find_drawn_slices(labels, cube, "y")
    with pytest.raises(InputError, match="is empty"):
        find_drawn_slices(0 * labels, cube)
