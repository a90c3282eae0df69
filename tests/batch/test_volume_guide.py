"""Run the examples of the guide to scans and stacks with the tiny networks."""

import csv
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import tifffile
from doc_examples import get_code_blocks, parse_commands
from volume_samples import save_nifti, save_series

import masklike
from masklike.cli import main

PAGE = "docs/volumes.md"
AFFINE = np.diag([-0.5, 0.5, -3, 1])


def test_examples_run(tmp_path, monkeypatch, tiny_flags, tiny_segmenter):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(masklike, "Segmenter", lambda: tiny_segmenter, raising=False)
    drawn = np.zeros((3, 32, 40), np.uint8)
    drawn[1, 4:16, 6:20] = 1
    values = (drawn[1] * 300.0 + np.random.default_rng(0).integers(0, 50, drawn.shape)).astype(np.uint16)
    for name, array in (("scan.nii.gz", values), ("patients/a.nii.gz", values), ("drawn.nii.gz", drawn)):
        save_nifti(Path(name), array, AFFINE)
    save_series(Path("ct"), values, AFFINE)
    tifffile.imwrite("stack.tif", np.stack([values // 9, values], 1), imagej=True, metadata={"axes": "ZCYX"})
    tifffile.imwrite("drawn.tif", drawn, imagej=True, metadata={"axes": "ZYX"})

    for argv in parse_commands("".join(get_code_blocks(PAGE, "sh"))):
        assert main([*argv, *tiny_flags]) == 0
    exec(get_code_blocks(PAGE, "python")[0], {})

    tracked = nibabel.load("out/masks/scan.nii.gz")
    np.testing.assert_array_equal(tracked.get_fdata().T[1], drawn[1])
    np.testing.assert_array_equal(nibabel.load("labels.nii.gz").get_fdata(), tracked.get_fdata())
    for name in ("linked/masks/a.nii.gz", "slices/exports/label-volumes/a.nii.gz", "out/masks/scan.nii.gz"):
        np.testing.assert_array_equal(nibabel.load(name).affine, AFFINE)
    with Path("out/exports/measurements/objects_3d.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert float(row["volume_mm3"]) == 0.75 * np.count_nonzero(tracked.get_fdata())
    np.testing.assert_array_equal(tifffile.imread("cells/masks/stack.tif")[1], drawn[1])
    assert pydicom.dcmread("pacs/exports/dicom-seg/ct.dcm").SegmentSequence[0].SegmentLabel == "liver"
