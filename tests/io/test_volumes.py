"""NIfTI, NRRD and TIFF volumes: geometry, slices, windows and limits."""

import gzip
import sys

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from volume_samples import (
    create_affine,
    locate_values,
    locate_with_itk,
    reorient_volume,
    save_nifti,
    save_with_itk,
)

from masklike.core.errors import InputError
from masklike.io.images import Frame, ReadOptions, count_frames, read_channel_values, read_image
from masklike.io.volumes import buffers, is_volume, read_label_volume, read_volume, write_label_volume

VALUES = np.arange(1, 4 * 5 * 6 + 1, dtype=np.int16).reshape(4, 5, 6)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("input_name", ["scan.nii.gz", "scan.nii", "scan.nrrd"])
def test_itk_finds_each_label_at_the_position_of_its_voxel(tmp_path, input_name, seed):
    affine = create_affine(np.random.default_rng(seed))
    volume = read_volume(save_with_itk(tmp_path / input_name, VALUES, affine))
    expected = locate_values(VALUES, affine)
    np.testing.assert_allclose(locate_values(volume.values[0, ..., 0], volume.affine), expected, atol=1e-3)
    np.testing.assert_allclose(volume.spacing_xyz_mm, np.linalg.norm(affine[:3, :3], axis=0), rtol=1e-5)
    for name in ("labels.nii.gz", "labels.nii", "labels.nrrd"):
        write_label_volume(tmp_path / name, volume.values[..., 0], volume)
        np.testing.assert_allclose(locate_with_itk(sitk.ReadImage(tmp_path / name)), expected, atol=1e-3)
    np.testing.assert_allclose(nibabel.load(tmp_path / "labels.nii.gz").affine, affine, atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_slices_do_not_depend_on_the_stored_orientation(tmp_path, seed):
    rng = np.random.default_rng(seed)
    affine, values = create_affine(rng), rng.integers(0, 3000, (4, 5, 6), dtype=np.int16)
    first = read_volume(save_nifti(tmp_path / "a.nii.gz", values, affine))
    second = read_volume(save_with_itk(tmp_path / "b.nrrd", *reorient_volume(values, affine, rng)))
    for axis in (None, "axial", "coronal", "sagittal"):
        expected, actual = ([read_image(each) for each in v.get_slices(axis)] for v in (first, second))
        assert {each.pixels.tobytes() for each in actual} == {each.pixels.tobytes() for each in expected}
        assert actual[0].spacing_xy_mm == pytest.approx(expected[0].spacing_xy_mm, rel=1e-5)


@pytest.mark.parametrize("axis", "xyzt")
def test_pixels_map_to_their_voxels(tmp_path, axis):
    rng = np.random.default_rng(1)
    values = rng.permutation(2 * VALUES.size).astype(np.int16).reshape(2, *VALUES.shape)
    volume = read_volume(save_nifti(tmp_path / "scan.nii", values, create_affine(rng)))
    slices, labels = volume.get_slices(axis), volume.create_labels()
    assert [index for run in slices.runs for index in run] == list(range(len(slices)))
    for index in range(len(slices)):
        plane = read_channel_values(slices[index])[..., 0]
        slices.select(labels, index)[...] = plane
        x, y, z = map(int, slices.get_voxel(index, 2, 1))
        assert (plane.shape, plane[1, 2]) == (slices.size_hw, values[slices.get_position(index)[0], z, y, x])
    write_label_volume(tmp_path / "labels.nrrd", labels, volume)
    np.testing.assert_array_equal(read_label_volume(tmp_path / "labels.nrrd", volume), values)


def test_slices_follow_the_radiological_convention(tmp_path):
    values = np.zeros((4, 5, 6), np.uint8)
    values[-1, -1, -1] = 1  # Right, anterior and superior.
    volume = read_volume(save_nifti(tmp_path / "scan.nii", values))
    for axis in ("axial", "coronal", "sagittal"):
        assert volume.get_slices(axis).read_values(-1)[0, 0] == 1


@pytest.mark.parametrize(("spacing", "expected"), [((1, 1, 1), "z"), ((4, 1, 1), "x"), ((1, 3, 1), "y")])
def test_default_axis_has_the_thickest_slices(tmp_path, spacing, expected):
    path = save_nifti(tmp_path / "scan.nii", VALUES, np.diag([*spacing, 1]))
    assert read_volume(path).get_slices().axis == expected
    assert count_frames(path) == VALUES.shape["zyx".index(expected)]
    assert count_frames(path, ReadOptions(axis="coronal")) == 5


def test_one_window_serves_all_slices(tmp_path):
    ramp = np.linspace(0, 1000, 32 * 32).reshape(32, 32)
    path = save_nifti(tmp_path / "scan.nii.gz", np.stack([ramp / 10, ramp]).astype(np.float32))
    dim, bright = (read_image(Frame(path, index)).pixels.max() for index in range(2))
    assert (dim, bright) == (pytest.approx(26, abs=1), 255)
    fixed = ReadOptions(intensity_range=(0, 200))
    assert read_image(Frame(path, 0), fixed).pixels.max() in (127, 128)
    assert read_image(read_volume(path, fixed).get_slices()[0]).pixels.max() in (127, 128)
    with pytest.raises(InputError, match="--page"):
        read_image(path)


def test_ct_has_a_fixed_window(tmp_path):
    values = np.random.default_rng(0).normal(0, 20, (3, 16, 16)).astype(np.int16)
    values[:, :4], values[:, 4:8] = -3024, values[:, 4:8] - 1000
    volume = read_volume(save_nifti(tmp_path / "ct.nii", values))
    assert volume.get_display_image().channel_windows == ((-1000, 1000),)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_scaling_byte_order_and_units(tmp_path, image_class):
    header = image_class.header_class(endianness=">")
    image = image_class(VALUES.T * 0.37 - 9, np.diag([2, 3, 4, 1]), header, dtype=np.int16)
    image.header.set_xyzt_units("micron")
    image.header["descrip"] = b"patient"
    nibabel.save(image, tmp_path / "scan.nii.gz")
    volume = read_volume(tmp_path / "scan.nii.gz")
    np.testing.assert_allclose(volume.values[0, ..., 0], VALUES * 0.37 - 9, atol=1e-3)
    assert volume.spacing_xyz_mm == pytest.approx((0.002, 0.003, 0.004))
    write_label_volume(tmp_path / "labels.nii.gz", VALUES, volume)
    written = nibabel.load(tmp_path / "labels.nii.gz")
    np.testing.assert_array_equal(written.get_fdata().T, VALUES)
    np.testing.assert_array_equal(written.affine, image.affine)
    assert (written.header.get_xyzt_units()[0], written.header["descrip"]) == ("micron", b"")


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
def test_nrrd_encodings_channels_and_spaces(tmp_path, encoding):
    values = np.stack([VALUES, 2 * VALUES], axis=-1).astype(">i2")
    header = {
        "encoding": encoding,
        "kinds": ["vector", "domain", "domain", "domain"],
        "space": "right-anterior-superior",
        "space directions": np.vstack([[np.nan] * 3, np.diag([2.0, 3, 4])]),
        "space units": ["microns"] * 3,
    }
    nrrd.write(str(tmp_path / "scan.nrrd"), values, header, index_order="C")
    volume = read_volume(tmp_path / "scan.nrrd")
    np.testing.assert_array_equal(volume.values[0], values)
    np.testing.assert_allclose(volume.affine, np.diag([0.002, 0.003, 0.004, 1]))
    write_label_volume(tmp_path / "labels.nrrd", VALUES, volume)
    written, written_header = nrrd.read(str(tmp_path / "labels.nrrd"), index_order="C")
    np.testing.assert_array_equal(written, VALUES)
    np.testing.assert_array_equal(written_header["space directions"], header["space directions"][1:])
    assert (written_header["space"], written_header["space units"]) == (header["space"], ["microns"] * 3)
    unitless = save_nifti(tmp_path / "unitless.nii", VALUES, np.diag([2, 3, 4, 1]))
    np.testing.assert_array_equal(read_label_volume(unitless, volume)[0], VALUES)


@pytest.mark.parametrize(
    ("shape", "header"),
    [
        ((5, 24), {"spacings": [0.5, 2]}),
        ((4, 5, 6), {"spacings": [1, 2, 3], "units": ["um"] * 3}),
        ((4, 5, 3, 2), {"kinds": ["list", "domain", "domain", "domain"]}),
    ],
)
def test_nrrd_labels_have_the_axes_of_their_image(tmp_path, shape, header):
    nrrd.write(str(tmp_path / "scan.nrrd"), VALUES.reshape(shape), dict(header), index_order="C")
    volume = read_volume(tmp_path / "scan.nrrd")
    write_label_volume(tmp_path / "labels.nrrd", volume.values[..., 0], volume)
    written, written_header = nrrd.read(str(tmp_path / "labels.nrrd"), index_order="C")
    np.testing.assert_array_equal(written, VALUES.reshape(shape))
    assert {key: list(written_header[key]) for key in header} == header


@pytest.mark.parametrize("axes", ["TZCYX", "ZTCYX", "CZTYX", "TCZYX"])
def test_ome_axes_and_calibration(tmp_path, axes):
    values = np.random.default_rng(0).integers(0, 4000, (2, 3, 8, 9, 2), dtype=np.uint16)
    metadata = {"axes": axes, "TimeIncrement": 2, "TimeIncrementUnit": "min"}
    metadata |= {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 300, "PhysicalSizeZUnit": "nm"}
    stored = values.transpose(["TZYXC".index(axis) for axis in axes])
    tifffile.imwrite(tmp_path / "stack.ome.tif", stored, metadata=metadata, photometric="minisblack")
    volume = read_volume(tmp_path / "stack.ome.tif")
    np.testing.assert_array_equal(volume.values, values)
    write_label_volume(tmp_path / "labels.tif", values[..., 0], volume)
    for each in (volume, read_volume(tmp_path / "labels.tif")):
        assert (*each.spacing_xyz_mm, each.time_step_s) == pytest.approx((5e-4, 2.5e-4, 3e-4, 120))
    with tifffile.TiffFile(tmp_path / "labels.tif") as file:
        assert (file.is_ome, file.series[0].axes) == (True, "TZYX")
        np.testing.assert_array_equal(file.asarray(), values[..., 0])


@pytest.mark.parametrize(("axes", "shape"), [("ZYX", (1, 4, 5, 6)), ("TYX", (4, 1, 5, 6))])
def test_imagej_stack_and_time_lapse(tmp_path, axes, shape):
    metadata = {"axes": axes, "unit": "um", "spacing": 3}
    path = tmp_path / "stack.tif"
    tifffile.imwrite(path, VALUES.astype(np.uint16), imagej=True, resolution=(2, 4), metadata=metadata)
    volume = read_volume(path)
    assert is_volume(path)
    assert (volume.shape, volume.get_slices().axis) == (shape, axes[0].lower())
    write_label_volume(tmp_path / "out" / volume.label_name, volume.values[..., 0], volume)
    with tifffile.TiffFile(tmp_path / "out/stack.tif") as file:
        assert (file.series[0].axes, file.pages.first.resolution) == (axes, (2, 4))
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (3, "um")
    tifffile.imwrite(tmp_path / "plain.tif", VALUES, photometric="minisblack")
    np.testing.assert_array_equal(read_label_volume(tmp_path / "plain.tif", volume), VALUES.reshape(shape))


def test_each_channel_has_its_own_window(tmp_path):
    ramp = np.linspace(0, 1, 2 * 32 * 32).reshape(2, 1, 32, 32)
    values = np.concatenate([ramp * 1000, ramp * 50000], axis=1).astype(np.uint16)
    tifffile.imwrite(tmp_path / "stack.tif", values, imagej=True, metadata={"axes": "ZCYX"})
    pixels = read_image(read_volume(tmp_path / "stack.tif").get_slices()[0]).pixels
    assert pixels.max(axis=(0, 1)).tolist() == pytest.approx([127, 127, 0], abs=2)
    gray = read_image(read_volume(tmp_path / "stack.tif", ReadOptions(channel=1)).get_slices()[0]).pixels
    np.testing.assert_array_equal(gray[..., 0], pixels[..., 1])


def test_ome_series_must_be_selected(tmp_path):
    with tifffile.TiffWriter(tmp_path / "wells.ome.tif") as writer:
        for scale in (1, 2):
            writer.write(VALUES * scale, photometric="minisblack", metadata={"axes": "ZYX"})
    with pytest.raises(InputError, match=r"2 series.*--series"):
        read_volume(tmp_path / "wells.ome.tif")
    volume = read_volume(tmp_path / "wells.ome.tif", ReadOptions(series="1"))
    np.testing.assert_array_equal(volume.values[0, ..., 0], 2 * VALUES)


def test_large_volume_is_a_memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_RESIDENT_BYTES", 16)
    volume = read_volume(save_nifti(tmp_path / "scan.nii.gz", VALUES))
    np.testing.assert_array_equal(volume.values[0, ..., 0], VALUES)
    assert isinstance(volume.create_labels().base, np.memmap)


def test_size_limit_is_checked_in_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    with pytest.raises(InputError, match=r"27,000,000,000 voxel values.*--max-voxels"):
        read_volume(tmp_path / "huge.nii.gz")


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz", "scan.nrrd"])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.02, 0.5, 0.999])
def test_truncated_file_is_a_one_line_error(tmp_path, name, fraction):
    values = np.random.default_rng(0).integers(0, 30000, (4, 20, 20), dtype=np.int16)
    data = save_with_itk(tmp_path / name, values, np.eye(4)).read_bytes()
    (tmp_path / name).write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(InputError, match=rf"^Cannot read [^:]*{name}: (?!Cannot)[^\n]*\.$"):
        read_image(Frame(tmp_path / name, 0))


@pytest.mark.parametrize(("module", "name"), [("nibabel", "scan.nii"), ("nrrd", "scan.nrrd")])
def test_missing_extra_is_named(tmp_path, monkeypatch, module, name):
    save_with_itk(tmp_path / name, VALUES, np.eye(4))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r'pip install "\.\[volumes\]"'):
        read_volume(tmp_path / name)
