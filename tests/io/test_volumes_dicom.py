"""DICOM series, multi-frame files and DICOM SEG."""

import shutil

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from volume_samples import (
    LPS_TO_RAS,
    create_affine,
    create_dicom,
    locate_values,
    locate_with_itk,
    save_nifti,
    save_series,
)

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.images import ReadOptions, read_image
from masklike.io.volumes import is_volume, read_label_volume, read_volume, write_dicom_seg, write_label_volume
from masklike.io.volumes.labels import read_label_names

VALUES = np.arange(1, 5 * 6 * 8 + 1, dtype=np.int16).reshape(5, 6, 8)


def save_multiframe(path, affine, order):
    """Save `VALUES` as an enhanced CT file whose frames are the slices `order`."""
    dataset = create_dicom(VALUES[order], affine, 0, SOPClassUID=pydicom.uid.EnhancedCTImageStorage)

    def create_group(source, **sequences):
        group = pydicom.Dataset()
        for sequence, keyword in sequences.items():
            item = pydicom.Dataset()
            setattr(item, keyword, source.get(keyword))
            setattr(group, sequence, [item])
        return group

    shared = {"PlaneOrientationSequence": "ImageOrientationPatient", "PixelMeasuresSequence": "PixelSpacing"}
    dataset.SharedFunctionalGroupsSequence = [create_group(dataset, **shared)]
    dataset.PerFrameFunctionalGroupsSequence = [
        create_group(create_dicom(VALUES[0], affine, z), PlanePositionSequence="ImagePositionPatient")
        for z in order
    ]
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    dataset.save_as(path, enforce_file_format=True)
    return path


def edit_file(path, **attributes):
    dataset = pydicom.dcmread(path)
    dataset.update(attributes)
    dataset.save_as(path)


@pytest.mark.parametrize("seed", range(6))
def test_series_is_ordered_by_position_as_itk_orders_it(tmp_path, seed):
    affine = create_affine(np.random.default_rng(seed))
    save_series(tmp_path / "ct", VALUES, affine)
    volume = read_volume(tmp_path / "ct")
    assert (is_volume(tmp_path / "ct"), volume.label_name) == (True, "ct.nii.gz")
    reference = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "ct")))
    np.testing.assert_array_equal(volume.values[0, ..., 0], sitk.GetArrayFromImage(reference))
    write_label_volume(tmp_path / "labels.nii.gz", volume.values[..., 0], volume)
    for image in (reference, sitk.ReadImage(tmp_path / "labels.nii.gz")):
        np.testing.assert_allclose(locate_with_itk(image), locate_values(VALUES, affine), atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_multiframe", [False, True])
def test_dicom_seg_has_the_world_coordinates_of_the_labels(tmp_path, seed, is_multiframe):
    rng = np.random.default_rng(seed)
    affine, path = create_affine(rng), tmp_path / "ct"
    if is_multiframe:
        save_multiframe(path, affine, rng.permutation(5))
    else:
        save_series(path, VALUES, affine)
    volume, expected = read_volume(path), np.zeros(VALUES.shape, np.uint8)
    expected[[0, 1, 4], [1, 5, 2], [7, 0, 3]] = 3, 7, 200
    labels = read_label_volume(save_nifti(tmp_path / "drawn.nii", expected, affine), volume)
    assert sorted(volume.values[labels > 0, 0]) == sorted(VALUES[expected > 0])
    write_dicom_seg(tmp_path / "seg.dcm", labels, volume, {3: "Läsion\\1", 7: "肝" * 40})
    segmentation = highdicom.seg.segread(tmp_path / "seg.dcm")
    actual = segmentation.get_volume(combine_segments=True)
    positions = locate_values(actual.array.T, LPS_TO_RAS @ actual.affine)
    np.testing.assert_allclose(positions, locate_values(expected, affine), atol=1e-3)
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == "2.25.2"
    assert read_label_names(tmp_path / "seg.dcm") == {1: "Läsion 1", 2: "肝" * 21, 3: "200"}
    numbers = read_label_volume(tmp_path / "seg.dcm", volume)
    np.testing.assert_array_equal(np.array([0, 3, 7, 200])[numbers], labels)


def test_dicom_seg_of_an_anonymized_series_without_objects(tmp_path):
    attributes = {"SeriesInstanceUID": "", "SpecificCharacterSet": "ISO_IR 100", "PatientName": "Ünbekannt"}
    save_series(tmp_path / "ct", VALUES, **attributes)
    volume = read_volume(tmp_path / "ct")
    with pytest.warns(MasklikeWarning, match="lacks SeriesInstanceUID"):
        write_dicom_seg(tmp_path / "ct/seg.dcm", volume.create_labels(), volume)
    segmentation = pydicom.dcmread(tmp_path / "ct/seg.dcm")
    assert (segmentation.PatientName, segmentation.pixel_array.any()) == ("Ünbekannt", False)
    assert read_volume(tmp_path / "ct").shape == volume.shape
    with pytest.raises(InputError, match="not a DICOM series"):
        write_dicom_seg(tmp_path / "x.dcm", VALUES, read_volume(save_nifti(tmp_path / "a.nii", VALUES)))


def test_tilted_gantry_gives_a_sheared_affine(tmp_path):
    affine = LPS_TO_RAS @ [[0.5, 0, 0, 0], [0, 0.6, 0, 0], [0, 0.2, 3, 0], [0, 0, 0, 1]]
    save_series(tmp_path / "ct", VALUES, affine)
    volume = read_volume(tmp_path / "ct")
    write_label_volume(tmp_path / "labels.nii", volume.values[..., 0], volume)
    np.testing.assert_allclose(read_volume(tmp_path / "labels.nii").affine, affine, atol=1e-5)
    assert np.prod(volume.spacing_xyz_mm) == pytest.approx(0.5 * 0.6 * 3)
    labels = (volume.values[..., 0] % 3).astype(np.uint8)
    write_dicom_seg(tmp_path / "seg.dcm", labels, volume)
    np.testing.assert_array_equal(read_label_volume(tmp_path / "seg.dcm", volume), labels)


def test_each_file_is_rescaled_and_all_share_one_window(tmp_path):
    paths = save_series(tmp_path, np.full_like(VALUES, 100), WindowCenter=100, WindowWidth=201)
    edit_file(paths[1], WindowCenter=900)
    edit_file(paths[2], RescaleSlope=0.5, RescaleIntercept=-0.25)
    volume = read_volume(tmp_path)
    assert volume.values[0, :, 0, 0, 0].tolist() == [100, 100, 49.75, 100, 100]
    assert [read_image(each).pixels.max() for each in volume.get_slices()] == [128, 128, 64, 128, 128]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda paths: paths[1].unlink(),
            r"gap or uneven spacing: IM\d and IM\d are 2 mm apart, and others 1",
        ),
        (lambda paths: shutil.copy(paths[1], f"{paths[1]}0"), "duplicate slices"),
        (lambda paths: edit_file(paths[1], ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "mixed orientations"),
        (lambda paths: edit_file(paths[1], PixelSpacing=[2, 2]), "mixed pixel spacings"),
        (lambda paths: edit_file(paths[1], Rows=3), "mixed sizes"),
        (lambda paths: paths[0].rename(f"{paths[0]}.dcm").write_bytes(b""), "not a DICOM file"),
        (lambda paths: paths[0].write_bytes(paths[0].read_bytes()[:-9]), r"IM\d"),
        (lambda paths: paths[0].write_bytes(paths[0].read_bytes()[:400]), r"IM\d"),
        (lambda paths: paths[4].write_bytes(paths[4].read_bytes()[:-200]), r"IM\d"),
    ],
)
def test_inconsistent_series_is_a_one_line_error(tmp_path, damage, message):
    damage(save_series(tmp_path, VALUES))
    assert is_volume(tmp_path)
    with pytest.raises(InputError, match=rf"^Cannot read [^\n]*{message}[^\n]*$"):
        read_volume(tmp_path).values.max()


def test_one_of_several_series_is_selected(tmp_path):
    save_series(tmp_path / "a", VALUES, SeriesDescription="T1")
    save_series(tmp_path / "a", VALUES[:1], prefix="L", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert read_volume(tmp_path).shape[1] == 5
    save_series(tmp_path / "a", VALUES[:3], prefix="X", SeriesInstanceUID="2.25.9", SeriesNumber=2)
    with pytest.raises(InputError, match=r"2 series.*--series.*'1' \(T1, 5 slices\), '2' \(unnamed, 3"):
        read_volume(tmp_path)
    counts = [read_volume(tmp_path, ReadOptions(series=each)).shape[1] for each in ("T1", "2", "2.25.9")]
    assert counts == [5, 3, 3]
    with pytest.raises(InputError, match="no series '7'"):
        read_volume(tmp_path, ReadOptions(series="7"))


def test_repeated_positions_with_trigger_times_are_time_points(tmp_path):
    for prefix, time in (("A", 100), ("B", 20)):
        save_series(tmp_path, VALUES + time, prefix=prefix, TriggerTime=time)
    np.testing.assert_array_equal(read_volume(tmp_path).values[..., 0], [VALUES + 20, VALUES + 100])
