"""Synthetic scans, written with the formats' own libraries."""

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def create_affine(rng):
    """Return an oblique, anisotropic and randomly mirrored RAS affine."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.4, 4, 3) * rng.choice([-1, 1], 3)
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    return affine


def save_nifti(path, values_zyx, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values_zyx.T, np.eye(4) if affine is None else affine), path)
    return path


def save_with_itk(path, values_zyx, affine):
    image, lps = sitk.GetImageFromArray(values_zyx), LPS_TO_RAS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    sitk.WriteImage(image, path, useCompression=True)
    return path


def reorient_volume(values_zyx, affine, rng):
    """Return the same scan with its axes stored in a random order and direction."""
    orientation = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    image = nibabel.Nifti1Image(values_zyx.T, affine).as_reoriented(orientation)
    return np.ascontiguousarray(np.asarray(image.dataobj).T), image.affine


def locate_values(values_zyx, affine):
    """Return the RAS position of each nonzero voxel, ordered by value. The values are distinct."""
    indices = np.argwhere(values_zyx)[np.argsort(values_zyx[values_zyx != 0])]
    return nibabel.affines.apply_affine(affine, indices[:, ::-1])


def locate_with_itk(image):
    """Return what `locate_values` does, computed by ITK."""
    values = sitk.GetArrayFromImage(image)
    indices = np.argwhere(values)[np.argsort(values[values != 0])]
    points = [image.TransformIndexToPhysicalPoint(index[::-1].tolist()) for index in indices]
    return np.array(points) * [-1, -1, 1]


def create_dicom(pixels, affine, z_index, **attributes):
    """Return slice `z_index` of a CT series with this RAS affine."""
    lps = LPS_TO_RAS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    defaults = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "Modality": "CT",
        "PatientID": "1",
        "StudyInstanceUID": "2.25.1",
        "SeriesInstanceUID": "2.25.2",
        "FrameOfReferenceUID": "2.25.3",
        "SeriesNumber": 1,
        "SliceThickness": 1,
        "PixelSpacing": spacing[1::-1].round(8).tolist(),
        "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
        "ImagePositionPatient": (lps @ [0, 0, z_index, 1])[:3].round(6).tolist(),
    }
    dataset.update(defaults | attributes)
    return dataset


def save_series(directory, values_zyx, affine=LPS_TO_RAS, *, prefix="IM", **attributes):
    """Save a series whose file names and instance numbers are shuffled. Return the files in z order."""
    directory.mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(0).permutation(len(values_zyx)).tolist()
    paths = [directory / f"{prefix}{number}" for number in numbers]
    for z_index, (path, number) in enumerate(zip(paths, numbers, strict=True)):
        dataset = create_dicom(values_zyx[z_index], affine, z_index, InstanceNumber=number, **attributes)
        dataset.save_as(path, enforce_file_format=True)
    return paths
