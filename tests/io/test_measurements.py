import csv
import math

import numpy as np
import pytest
import tifffile
from export_samples import make_result
from scipy import ndimage
from sequence_samples import convert_labels
from skimage.measure import marching_cubes, mesh_surface_area, regionprops

from masklike.io.exports import Record, export
from masklike.io.images import Frame, ReadOptions
from masklike.io.measurements import measure_objects, read_channel_values, summarize_objects
from masklike.io.measurements.volumes import VolumeObject
from masklike.io.slice_geometry import SliceGeometry


def make_blobs(seed, shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1 + seed % 3)
    return noise > np.quantile(noise, 0.8)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("spacing_xy", [(0.5, 0.5), (0.0002, 0.0009), (3000, 700)])
def test_rows_equal_region_properties(seed, spacing_xy):
    labels = ndimage.label(make_blobs(seed, (40, 56)))[0]
    labels[0, 0], labels[-1, 3:9] = 100, 101  # A pixel and a line.
    values = np.random.default_rng(seed).integers(0, 4096, (40, 56, 2), np.uint16)
    rows = measure_objects(convert_labels(labels), values, spacing_xy)
    regions = regionprops(labels, values), regionprops(labels, spacing=spacing_xy[::-1])
    for row, pixels, physical in zip(rows, *regions, strict=True):
        expected = {
            "track_id": pixels.label,
            "perimeter_px": pixels.perimeter,
            "major_axis_px": pixels.axis_major_length,
            "solidity": pixels.solidity,
            "area_mm2": physical.area,
            "area_um2": physical.area * 1e6,
            "area_m2": physical.area / 1e6,
            "major_axis_um": physical.axis_major_length * 1e3,
            "centre_y_mm": physical.centroid[0] + spacing_xy[1] / 2,
            "mean_c1": pixels.intensity_mean[1],
            "min_c0": pixels.intensity_min[0],
            "max_c1": pixels.intensity_max[1],
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert row["minor_axis_mm"] == pytest.approx(physical.axis_minor_length, 1e-5, 1e-5 * spacing_xy[0])


@pytest.mark.parametrize("spacing_xy", [(1, 1), (1, 4), (3, 1)])
def test_a_disc_has_the_same_shape_with_any_pixel_aspect(spacing_xy):
    y, x = np.indices((300, 300)) * np.reshape(spacing_xy[::-1], (2, 1, 1))
    (row,) = measure_objects(convert_labels(1 * (np.hypot(x - 150, y - 150) < 140)), None, spacing_xy)
    assert [row["major_axis_mm"], row["minor_axis_mm"]] == pytest.approx([280, 280], rel=0.01)
    assert row["perimeter_mm"] == pytest.approx(280 * math.pi, rel=0.07)  # scikit-image overestimates by 5%.
    (row,) = measure_objects(convert_labels(np.ones((11, 21), int)), None, spacing_xy)
    assert row["perimeter_mm"] == pytest.approx(40 * spacing_xy[0] + 20 * spacing_xy[1])


def test_missing_samples_and_unknown_spacing_give_empty_cells():
    values = np.array([[[1.5, np.nan], [np.nan, np.nan], [2.5, np.inf]]])
    result = convert_labels(np.ones((1, 3), int))
    (row,) = measure_objects(result, values)
    assert [row[name] for name in ("mean_c0", "max_c0", "mean_c1", "area_um2")] == [2, 2.5, None, None]
    assert summarize_objects(result, (2, 3))[0].items() >= {"area_mm2": 18, "area_fraction": 1}.items()


def test_export_has_every_original_channel_of_each_image(tmp_path):
    values = np.random.default_rng(0).integers(300, 4000, (5, 40, 56), np.uint16)
    tifffile.imwrite(tmp_path / "gray.tif", values[0])
    tifffile.imwrite(tmp_path / "five.tif", values, imagej=True, metadata={"axes": "CYX"})
    mask = make_blobs(0, (40, 56))
    result, names = make_result((mask, "ring")), ["gray.tif", "five.tif", "missing.tif"]
    records = [Record(name, name, tmp_path / name, result) for name in names]
    reading = ReadOptions(channel=0, intensity_range=(0, 100))
    report = export("measurements", records, result.scores, tmp_path / "out", reading)
    gray, five, missing = csv.DictReader((tmp_path / "out/objects.csv").read_text().splitlines())
    assert (gray["max_c0"], gray["max_c4"]) == (str(values[0][mask].max()), "")
    assert float(five["mean_c4"]) == pytest.approx(values[4][mask].mean())
    assert missing["mean_c0"] == "" and missing["solidity"] and "intensity" in report.losses[0]
    assert not (tmp_path / "out/objects_3d.csv").exists()


@pytest.mark.parametrize("axes", ["TZYX", "ZTYX", "TYX", "ZYX"])
def test_pages_of_a_stack_have_their_z_and_t(axes, tmp_path):
    shape = (2, 3)[: len(axes) - 2]
    tifffile.imwrite(
        path := tmp_path / "a.ome.tif", np.ones((*shape, 16, 16), np.uint8), metadata={"axes": axes}
    )
    result, positions = convert_labels(np.ones((16, 16), int)), list(np.ndindex(shape))
    records = [Record(f"a/{i}", f"a/{i}", Frame(path, i), result) for i in range(len(positions))]
    export("measurements", records, ["object"], tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/objects.csv").read_text().splitlines())
    assert [tuple(int(row[axis.lower()]) for axis in axes[:-2]) for row in rows] == positions


def test_dicom_values_are_rescaled_and_not_windowed(tmp_path):
    scan = pytest.importorskip("pydicom.examples").ct.copy()
    scan.WindowCenter, scan.WindowWidth, scan.VOILUTFunction = 40, 80, "SIGMOID"
    scan.save_as(tmp_path / "scan.dcm")
    assert np.array_equal(read_channel_values(tmp_path / "scan.dcm")[..., 0], scan.pixel_array - 1024)


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_slice_by_slice_measurement_equals_that_of_the_whole_volume(seed):
    mask, spacing_zyx = make_blobs(seed, (12, 16, 20)), (2.5, 0.5, 0.8)
    mask[5] = False
    values = np.random.default_rng(seed).normal(size=(*mask.shape, 1))
    volume_object = VolumeObject(SliceGeometry(np.diag(spacing_zyx[::-1])))
    for z in np.flatnonzero(mask.any(axis=(1, 2))):
        volume_object.add_section(z, convert_labels(1 * mask[z]).instances[0], values[z])
    (region,) = regionprops(1 * mask, values[..., 0], spacing=spacing_zyx)
    expected = {
        "volume_mm3": region.area,
        "volume_um3": region.area * 1e9,
        "major_axis_mm": region.axis_major_length,
        "minor_axis_mm": region.axis_minor_length,
        "solidity": region.solidity,
        "voxel_x": region.centroid[2] / spacing_zyx[2],
        "mean_c0": region.intensity_mean,
    }
    row = volume_object.to_row()
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    surface = mesh_surface_area(*marching_cubes(np.pad(mask, 1), 0.5, spacing=spacing_zyx)[:2])
    assert row["surface_mm2"] == pytest.approx(surface, rel=0.01)
