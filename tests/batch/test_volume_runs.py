"""Label volumes as examples, and label volumes from runs over slices."""

import csv
import shutil
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pytest
import tifffile
from batch_support import read_result_rows
from volume_samples import create_affine, reorient_volume, save_nifti, save_series, save_with_itk

from masklike import Concept, Example
from masklike.batch.discover import find_images, scan_inputs
from masklike.cli import main
from masklike.core.errors import InputError
from masklike.core.result import Instance, Result
from masklike.io.exports import Record, export
from masklike.io.images import Frame, ReadOptions, read_channel_values, read_image
from masklike.io.volumes import read_label_volume, read_volume, read_volume_examples

LABELS = np.zeros((4, 24, 32), np.uint8)
LABELS[1:, 4:12, 5:15], LABELS[1:3, 14:22, 18:28] = 3, 7
VALUES = (LABELS.astype(np.int16) * 100 + np.random.default_rng(0).integers(0, 50, LABELS.shape)).astype("i2")
DRAWN = LABELS * np.array([0, 0, 1, 1], np.uint8)[:, None, None]
AFFINE = np.diag([0.5, 0.5, 3, 1])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def threshold_images(directory, options=ReadOptions()):
    """Return the records of an exact segmentation of every image that a run finds."""
    records = []
    for item in find_images([directory], None, options):
        labels = read_channel_values(item.source, options)[..., 0] // 100
        masks = {name: labels == value for name, value in (("a", 3), ("b", 7))}
        instances = tuple(Instance.from_mask(mask, name, 1.0) for name, mask in masks.items() if mask.any())
        records.append(Record(item.name, item.stem, item.source, Result(labels.shape, {}, instances)))
    return records


def summarize_examples(examples):
    return [(example.class_name, example.image.index) for example in examples]


@pytest.mark.parametrize("axis", [None, "x", "y"])
def test_slices_of_every_format_return_to_their_voxels(axis):
    affine, options = create_affine(np.random.default_rng(3)), ReadOptions(axis=axis)
    save_nifti(Path("in/sub/a.nii.gz"), VALUES, affine)
    save_with_itk(Path("in/b.nrrd"), VALUES, affine)
    tifffile.imwrite("in/c.ome.tif", np.stack([VALUES, VALUES[::-1]], 1), metadata={"axes": "ZTYX"})
    save_series(Path("in/d"), VALUES, affine)
    save_series(Path("in/d"), VALUES[:3], affine, prefix="X", SeriesInstanceUID="2.25.9")
    report = export("label-volumes", threshold_images("in", options), ["a", "b"], "out", options)
    assert (report.skipped, report.losses) == (0, ())
    names = {"sub/a.nii.gz": "sub/a.nii.gz", "b.nrrd": "b.nrrd", "c.ome.tif": "c.ome.tif"}
    sources = [(name, read_volume(f"in/{source}")) for name, source in names.items()]
    assert Path("out/d.nii.gz").exists() == (axis is None)  # DICOM files are not resliced.
    for name, series in () if axis else (("d.nii.gz", "2.25.2"), ("d~2.nii.gz", "2.25.9")):
        sources.append((name, read_volume("in/d", ReadOptions(series=series))))
    for name, volume in sources:
        labels = read_label_volume(f"out/{name}", volume)
        np.testing.assert_array_equal(np.array([0, 3, 7])[labels], volume.values[..., 0] // 100)


def test_dicom_seg_export_and_missing_slices():
    save_series(Path("ct"), VALUES)
    records = threshold_images("ct")
    export("dicom-seg", records, ["a", "b"], "out")
    segmentation = highdicom.seg.segread("out/ct.dcm")
    assert [segment.SegmentLabel for segment in segmentation.SegmentSequence] == ["a", "b"]
    np.testing.assert_array_equal(
        np.array([0, 3, 7])[read_label_volume("out/ct.dcm", read_volume("ct"))[0]], LABELS
    )
    assert "1 slices have no result" in export("label-volumes", records[1:], ["a", "b"], "partial").losses[0]
    save_nifti(Path("scans/a.nii"), VALUES)
    with pytest.raises(InputError, match="No result is a slice of a DICOM series"):
        export("dicom-seg", threshold_images("scans"), ["a", "b"], "other")


def test_only_drawn_slices_become_examples():
    image = save_nifti(Path("scan.nii.gz"), VALUES, AFFINE)
    labels = save_with_itk(Path("drawn.nrrd"), *reorient_volume(DRAWN, AFFINE, np.random.default_rng(1)))
    examples = read_volume_examples(image, labels)
    assert summarize_examples(examples) == [("3", 2), ("3", 3), ("7", 2)]
    assert [(each.name, each.source_id) for each in examples[0].class_definitions] == [("3", 3), ("7", 7)]
    for example in examples:
        values = read_channel_values(example.image)[..., 0]
        np.testing.assert_array_equal(example.mask, values // 100 == int(example.class_name))
    assert summarize_examples(read_volume_examples(image, labels, {7: "liver"})) == [("liver", 2)]
    options = ReadOptions(mask_value=3, page=3)
    assert summarize_examples(read_volume_examples(image, DRAWN, None, options)) == [("object", 3)]
    assert len(np.unique(read_volume_examples(image, labels, "cell")[0].instance_labels)) == 3
    with pytest.raises(InputError, match=r"values \[3, 7\] in slices \[2, 3\]"):
        read_volume_examples(image, labels, {1: "liver"})


def test_example_of_a_volume_equals_examples_of_its_slices(tiny_segmenter):
    paths = save_nifti(Path("scan.nii"), VALUES, AFFINE), save_nifti(Path("drawn.nii"), DRAWN // 7, AFFINE)
    slices = read_volume(paths[0]).get_slices()
    expected = tiny_segmenter.learn([Example(Frame(paths[0], 2), slices.select(DRAWN[None] == 7, 2))])
    assert tiny_segmenter.learn([Example(*paths)]).examples_digest == expected.examples_digest


def test_z_stack_pages_share_a_window_and_unrelated_pages_do_not():
    values = (np.linspace(0, 1, 32 * 32).reshape(32, 32) * [[[1000]], [[10000]]]).astype(np.uint16)
    tifffile.imwrite("stack.tif", values, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite("pages.tif", values, metadata=None)
    pixels = read_image(Frame(Path("stack.tif"), 0)).pixels
    np.testing.assert_array_equal(pixels, read_image(read_volume("stack.tif").get_slices()[0]).pixels)
    assert pixels.max() < 30 < read_image(Frame(Path("pages.tif"), 0)).pixels.max()


def test_segment_writes_a_label_volume_and_reports_a_damaged_scan(tiny_flags, capsys):
    save_nifti(Path("scans/a.nii.gz"), VALUES, AFFINE)
    save_nifti(Path("drawn.nii.gz"), DRAWN, AFFINE)
    Path("scans/bad.nrrd").write_bytes(b"data")
    argv = ["segment", "scans", "--example", "scans/a.nii.gz", "drawn.nii.gz", "--labels", "7=liver"]
    argv += ["--min-score", "0", "-o", "out", *tiny_flags]
    assert main(argv) == 1
    assert {row["image"] for row in read_result_rows(Path("out"))} == {
        "bad.nrrd",
        *(f"a.nii.gz/00000{n}" for n in range(4)),
    }
    written = nibabel.load("out/exports/label-volumes/a.nii.gz")
    np.testing.assert_array_equal(written.affine, AFFINE)
    assert (written.shape, np.unique(written.dataobj).tolist()) == ((32, 24, 4), [0, 7])
    shutil.rmtree("out/exports")
    main(["export", "out", "-f", "label-volumes"])
    assert Path("out/exports/label-volumes/classes.csv").read_text().split() == ["value,class", "7,liver"]
    assert main([*argv, "--update", "--axis", "x"]) == 2
    assert "Omit --axis" in capsys.readouterr().err


def test_concept_keeps_the_plane_on_which_it_was_drawn(tiny_flags):
    drawn = np.zeros_like(LABELS)
    drawn[:, 8] = LABELS[:, 8]
    save_nifti(Path("scan.nii"), VALUES.repeat(6, 0)), save_nifti(Path("drawn.nii"), drawn.repeat(6, 0))
    assert main(["learn", "--example", "scan.nii", "drawn.nii", "-o", "c.masklike", *tiny_flags]) == 0
    assert Concept.load("c.masklike").read_with == {"axis": "coronal"}


def test_series_and_axis_select_dicom_files():
    save_series(Path("ct"), VALUES, prefix="A")
    coronal = np.eye(4)[[0, 2, 1, 3]]
    save_series(Path("ct"), VALUES[:3], coronal, prefix="C", SeriesInstanceUID="2.25.9", SeriesNumber=2)
    for options, expected in (
        ({}, "AAAACCC"),
        ({"axis": "z"}, "AAAACCC"),
        ({"axis": "axial"}, "AAAA"),
        ({"axis": "coronal"}, "CCC"),
        ({"series": "2"}, "CCC"),
        ({"series": "2.25.2"}, "AAAA"),
    ):
        items, skipped, sidecar_count = scan_inputs(["ct"], None, ReadOptions(**options))
        assert "".join(item.name[0] for item in items) == expected
        assert (len(skipped), sidecar_count) == (7 - len(expected), 0)
    for options, message in (({"series": "3"}, "series '3'"), ({"axis": "x"}, "`masklike track` reslices")):
        with pytest.raises(InputError, match=message):
            find_images(["ct"], None, ReadOptions(**options))


def test_measurements_of_dicom_files_have_their_slice_indices():
    series = (
        save_series(Path("ct"), VALUES),
        save_series(Path("ct"), VALUES[:3], prefix="X", SeriesInstanceUID="2.25.9"),
    )
    export("measurements", threshold_images("ct"), ["a", "b"], "out")
    rows = list(csv.DictReader(Path("out/objects.csv").read_text().splitlines()))
    expected = {path.name: (str(z), "0") for paths in series for z, path in enumerate(paths) if z}
    assert {row["image"]: (row["z"], row["t"]) for row in rows} == expected
