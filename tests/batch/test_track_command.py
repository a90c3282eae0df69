import csv
import json
import shutil
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pytest
import tifffile
from doc_examples import get_code_blocks, parse_commands
from export_samples import read_files
from PIL import Image
from sequence_samples import convert_labels, draw_frame, make_labels, write_video
from skimage.measure import regionprops
from volume_samples import create_affine, save_nifti, save_series

from masklike import Example, Segmenter, track_sequences
from masklike.batch.tracking import directory as track_directory
from masklike.batch.tracking.inputs import find_sequences
from masklike.cli import main
from masklike.core.errors import InputError, MasklikeWarning, OutputError
from masklike.io.exports import FORMATS, SEQUENCE_FORMATS
from masklike.io.sequences import open_sequence
from masklike.io.volumes import read_label_volume, read_volume, write_dicom_seg, write_label_volume

LABELS = [make_labels(index) for index in range(5)]


@pytest.fixture(autouse=True)
def clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(Path("clip.mp4"), list(map(draw_frame, LABELS)))
    for index in (1, 4):
        save_image(f"keyframes/{index:05d}.png", LABELS[index])


@pytest.fixture
def threshold_tracker(monkeypatch):
    """Replace the networks: bright pixels get the nearest keyframe's ids. Return the frames per call."""
    frame_counts = []

    def track_objects(self, frames, keyframes, *, class_names, start, **_):
        frames = open_sequence(frames, self.reading)
        frame_counts.append(len(frames) - start)
        for index in range(start, len(frames)):
            labels = keyframes[min(keyframes, key=lambda key: abs(key - index))] if keyframes else 1
            yield convert_labels(labels * (frames[index].pixels[..., 0] > 128), class_names)

    monkeypatch.setattr(Segmenter, "track_objects", track_objects)
    return frame_counts


def save_image(name, values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(name)


def read_rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def read_results(name):
    return {
        path: data for path, data in read_files(Path(name)).items() if not path.startswith("masklike-state")
    }


def make_box_labels(shape_zyx=(10, 24, 30)):
    labels = np.zeros(shape_zyx, np.uint8)
    labels[2:8, 4:12, 5:14], labels[2:8, 4:12, 17:25] = 2, 9
    return labels


def test_video_keeps_keyframe_values_and_exports_every_format(tiny_flags, capsys):
    arguments = ["clip.mp4", "--keyframes", "keyframes", "--labels", "3=ring", "--pixel-size", "0.5"]
    assert main(["track", *arguments, "-o", "out", *tiny_flags]) == 0
    assert "clip.mp4: 2 objects in 5 frames, from keyframes 1, 4." in capsys.readouterr().out
    masks = [Image.open(f"out/masks/clip.mp4/{index:06d}.png") for index in range(5)]
    assert (
        masks[0].mode == "P" and np.array_equal(masks[1], LABELS[1]) and np.array_equal(masks[4], LABELS[4])
    )
    assert [(row["track_id"], row["class"]) for row in read_rows("out/results.csv")] == [
        ("3", "ring"),
        ("7", "object"),
    ]
    assert main(["export", "out", "-f", *FORMATS, *SEQUENCE_FORMATS]) == 0
    rows = [row for row in read_rows("out/exports/measurements/objects.csv") if row["t"] == "4"]
    assert (rows[0]["image"], float(rows[0]["area_mm2"])) == ("clip.mp4/000004", (LABELS[4] == 3).sum() / 4)
    assert not any(Path.cwd().name.encode() in data for data in read_results("out").values())


def test_a_run_resumes_from_any_frame_with_identical_output(tiny_segmenter, monkeypatch):
    save_result = track_directory.TrackDirectory.save_result

    def copy_and_save(self, entry, frames, index, result):
        shutil.copytree("out", f"killed{index}")
        save_result(self, entry, frames, index, result)

    with monkeypatch.context() as patch:
        patch.setattr(track_directory, "_MAX_BATCH_SECONDS", -1)
        patch.setattr(track_directory.TrackDirectory, "save_result", copy_and_save)
        track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes", exports=["mots"])
    Path("killed3/masks/clip.mp4/000002.png").unlink()  # Killed between the commit and the write.
    for name in ("killed0", "killed3"):
        track_sequences("clip.mp4", name, tiny_segmenter, "keyframes", exports=["mots"])
        assert read_results(name) == read_results("out")


def test_a_new_keyframe_tracks_only_nearby_spans_again(tiny_segmenter, monkeypatch):
    write_video(Path("clip.mp4"), [draw_frame(LABELS[1])] * 7)
    keyframes = dict.fromkeys((0, 2, 4), LABELS[1])
    track_sequences("clip.mp4", "out", tiny_segmenter, keyframes)
    track_objects, indices = Segmenter.track_objects, set()
    monkeypatch.setattr(
        Segmenter, "track_objects", lambda *a, **k: track_objects(*a, **k | {"on_progress": indices.add})
    )
    track_sequences("clip.mp4", "out", tiny_segmenter, keyframes | {6: LABELS[1]}, update=True)
    assert 5 in indices and 1 not in indices


def test_other_keyframes_replace_everything_only_on_update(tiny_segmenter, threshold_tracker):
    track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes", exports=["mots"])
    save_image("out/masks/clip.mp4/000002.png", LABELS[0])
    before = read_results("out")
    assert track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes").sequences[0].edited_count == 1
    other = {0: (LABELS[0] == 3) * 300}
    with pytest.raises(OutputError, match=r"other keyframes.*--update"):
        track_sequences("clip.mp4", "out", tiny_segmenter, other)
    with pytest.raises(InputError, match="Copy it elsewhere"):
        track_sequences("clip.mp4", "out", tiny_segmenter, "out/masks/clip.mp4/000002.png", update=True)
    assert read_results("out") == before and threshold_tracker == [5]
    with pytest.warns(MasklikeWarning, match="edited"):
        track_sequences("clip.mp4", "out", tiny_segmenter, other, update=True)
    track_sequences("clip.mp4", "expected", tiny_segmenter, other, exports=["mots"])
    backup = {"masks/clip.mp4/000002.edited-1.png": before["masks/clip.mp4/000002.png"]}
    assert read_results("out") == read_results("expected") | backup
    assert np.array(Image.open("out/masks/clip.mp4/000000.png")).max() == 300


def test_a_failed_export_is_not_repeated_by_later_runs(tiny_segmenter, threshold_tracker):
    with pytest.raises(InputError, match="volume"):
        track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes", exports=["label-volumes"])
    assert track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes").sequences[0].object_count == 2


def test_a_changed_input_is_neither_resumed_nor_exported(tiny_segmenter, threshold_tracker, capsys):
    track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes")
    write_video(Path("clip.mp4"), list(map(draw_frame, LABELS[::-1])))
    with pytest.raises(OutputError, match="another input"):
        track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes")
    assert main(["export", "out", "-f", "overlay-video"]) == 2
    assert "has changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["masks/clip.mp4/000000.png", "results.csv", "masklike-state/store.sqlite3"])
def test_a_directory_with_other_results_is_left_alone(name, tiny_segmenter):
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("mine")
    with pytest.raises(OutputError, match="another output directory"):
        track_sequences("clip.mp4", "out", tiny_segmenter, "keyframes")
    assert read_files(Path("out")) == {name: b"mine"}


@pytest.mark.parametrize("axis", range(3))
def test_volume_is_labeled_and_measured_on_its_own_grid(axis, tiny_segmenter, threshold_tracker):
    expected, affine = make_box_labels(), create_affine(np.random.default_rng(axis))
    expected[2:8, 4:12, 17:25] *= axis != 2  # No slice along x crosses both boxes.
    drawn = np.zeros_like(expected)
    np.moveaxis(drawn, axis, 0)[6] = np.moveaxis(expected, axis, 0)[6]
    save_nifti(Path("scan.nii.gz"), (expected > 0) * np.int16(900) - 100, affine)
    save_nifti(Path("drawn.nii.gz"), drawn, affine)
    exports = ["measurements", "overlay-video", "yolo"]
    with pytest.warns(MasklikeWarning, match="validation"):
        summary = track_sequences("scan.nii.gz", "out", tiny_segmenter, "drawn.nii.gz", exports=exports)
    output = nibabel.load("out/masks/scan.nii.gz")
    assert np.array_equal(np.asarray(output.dataobj).T, expected) and summary.sequences[0].axis == "zyx"[axis]
    assert np.allclose(output.affine, affine, atol=1e-3)
    regions = regionprops(expected.T, spacing=nibabel.affines.voxel_sizes(affine))
    for row, region in zip(read_rows("out/exports/measurements/objects_3d.csv"), regions, strict=True):
        world = nibabel.affines.apply_affine(affine, np.argwhere(region.label == expected.T).mean(axis=0))
        assert [float(row[f"world_{name}_mm"]) for name in "xyz"] == pytest.approx(world, abs=1e-3)
        actual = [float(row[name]) for name in ("track_id", "volume_mm3", "major_axis_mm", "mean_c0")]
        assert actual == pytest.approx([region.label, region.area, region.axis_major_length, 800], rel=1e-4)


def test_undrawn_time_points_of_a_4d_stack_are_tracked_along_time(tiny_segmenter, threshold_tracker):
    expected = np.stack([make_box_labels()] * 3)
    drawn = np.zeros_like(expected)
    drawn[1, 4] = expected[1, 4]
    metadata = {"axes": "TZYX", "spacing": 2, "unit": "um", "finterval": 30}
    for name, values in (("stack.tif", (expected > 0) * np.uint8(200)), ("drawn.tif", drawn)):
        tifffile.imwrite(name, values, imagej=True, metadata=metadata, resolution=(2, 2))
    track_sequences("stack.tif", "out", tiny_segmenter, "drawn.tif", exports=["measurements"])
    assert np.array_equal(tifffile.imread("out/masks/stack.tif"), expected)
    rows = read_rows("out/exports/measurements/objects_3d.csv")
    assert [(row["t"], float(row["volume_um3"])) for row in rows if row["track_id"] == "2"] == [
        (t, 216) for t in "012"
    ]
    last = read_rows("out/exports/measurements/objects.csv")[-1]
    assert (last["z"], last["t"], last["time_s"]) == ("7", "2", "60.0")


def test_examples_segment_several_scans_with_their_label_values(tiny_flags, threshold_tracker, capsys):
    expected = make_box_labels() == 9
    for name in ("patients/a/scan.nii.gz", "patients/b/scan.nii.gz"):
        save_nifti(Path(name), expected * np.int16(900))
    Path("patients/broken.nii.gz").write_text("not a scan")
    save_image("example.png", draw_frame(LABELS[0]))
    examples = ["--example", "example.png", "keyframes/00001.png", "--labels", "7=object"]
    assert main(["track", "patients", "-o", "out", *examples, *tiny_flags]) == 1
    assert "broken.nii.gz" in capsys.readouterr().err
    for directory, value in (("masks/a", 7), ("masks/b", 7), ("instance-masks/b", 1)):
        assert np.array_equal(
            np.asarray(nibabel.load(f"out/{directory}/scan.nii.gz").dataobj).T, value * expected
        )


def test_frame_directories_find_their_keyframes_by_name(tiny_segmenter, threshold_tracker):
    for name in ("dog", "cat"):
        save_image(f"labels/{name}/f10.png", LABELS[0])
        for number in (9, 10, 11):
            save_image(f"frames/{name}/f{number}.jpg", draw_frame(LABELS[0]))
    options = {"pixel_size": 0.5, "slice_spacing": 2, "exports": ["measurements"]}
    summary = track_sequences("frames", "out", tiny_segmenter, "labels", **options)
    assert [(each.name, each.keyframes) for each in summary.sequences] == [("cat", (1,)), ("dog", (1,))]
    assert np.array_equal(Image.open("out/masks/dog/f11.png"), LABELS[0])
    row = read_rows("out/exports/measurements/objects_3d.csv")[0]
    assert float(row["volume_mm3"]) == 3 * (LABELS[0] == 3).sum() / 2


def test_labelme_files_identify_objects_by_label_and_group(tiny_segmenter, threshold_tracker, monkeypatch):
    def save_shapes(name, *shapes):
        Path("frames", name).write_text(json.dumps({"imagePath": "x.png", "shapes": shapes}))

    for number in range(3):
        save_image(f"frames/{number}.png", draw_frame(np.ones((48, 64))))
    monkeypatch.setattr(Segmenter, "prompt", lambda *_, **__: LABELS[0] == 7)
    square = {"label": "cell", "points": [[2, 2], [9, 2], [9, 9], [2, 9]]}
    box = {"label": "cell", "shape_type": "rectangle", "points": [[30, 28], [56, 42]], "group_id": 5}
    save_shapes("0.json", square | {"group_id": 2}, box)
    save_shapes("2.json", square | {"group_id": 5})
    track_sequences("frames", "out", tiny_segmenter, "frames")
    first, last = (np.array(Image.open(f"out/masks/frames/{number}.png")) for number in (0, 2))
    assert (first[5, 5], last[5, 5]) == (2, 5) and np.array_equal(first == 5, LABELS[0] == 7)
    assert [row["class"] for row in read_rows("out/results.csv")] == ["cell", "cell"]
    save_shapes("2.json", square, square)
    with pytest.raises(InputError, match="group id"):
        track_sequences("frames", "out", tiny_segmenter, "frames")


def test_dicom_series_round_trips_through_dicom_seg(tiny_segmenter, threshold_tracker):
    expected = make_box_labels()
    save_series(Path("data/ct"), (expected > 0) * np.int16(900))
    volume = read_volume("data/ct")
    write_label_volume("drawn.nii.gz", expected * (np.arange(10) == 4)[:, None, None], volume)
    options = {"class_names": {2: "liver", 9: "spleen"}, "exports": ["dicom-seg"]}
    track_sequences("data", "out", tiny_segmenter, "drawn.nii.gz", **options)
    assert np.array_equal(read_label_volume("out/masks/ct.nii.gz", volume)[0], expected)
    track_sequences("data", "again", tiny_segmenter, "out/exports/dicom-seg/ct.dcm")
    assert [row["class"] for row in read_rows("again/results.csv")] == ["liver", "spleen"]
    shutil.copy("out/masks/ct.nii.gz", "data")
    with pytest.raises(InputError, match="labels another input"):
        track_sequences("data/ct.nii.gz", "out", tiny_segmenter, "drawn.nii.gz")


def test_the_video_guide_runs(tiny_flags, tiny_segmenter, threshold_tracker, monkeypatch):
    for name in ("00000.png", "corrected.png", "labels/walk/0.png"):
        save_image(name, np.uint8((LABELS[0] == 3) + 2 * (LABELS[0] == 7)))
    for name in ("dog.jpg", "frames/walk/0.jpg", "frames/walk/1.jpg"):
        save_image(name, draw_frame(LABELS[0]))
    save_image("dog.png", LABELS[0] == 7)
    monkeypatch.setattr(Segmenter, "prompt", lambda *_, **__: LABELS[0] == 7)
    for arguments in parse_commands("".join(get_code_blocks("docs/video.md", "sh"))):
        assert main([*arguments, *(tiny_flags if arguments[0] == "track" else ())]) == 0
    assert Path("dataset/masks/walk/1.png").is_file() and Path("out/exports/overlay-video/clip.mp4").is_file()


def test_the_video_guides_python_runs(tiny_segmenter, monkeypatch):
    save_image("00000.png", LABELS[0])
    monkeypatch.setattr("masklike.Segmenter", lambda: tiny_segmenter)
    exec(get_code_blocks("docs/video.md", "python")[0], names := {})
    assert names["index"] == 4 and names["summary"].sequences[0].object_count == 2


def test_discovery_skips_labels_and_outputs(tiny_segmenter, threshold_tracker):
    for name in (
        "frames/1.jpg",
        "frames/2.jpg",
        "frames/1.png",
        "frames/labels/1.png",
        "frames/labels/2.png",
    ):
        save_image(name, LABELS[0].astype(np.uint8))
    with pytest.raises(InputError, match="same frame name"):
        find_sequences(["frames"])
    track_sequences("clip.mp4", ".", tiny_segmenter, "keyframes")
    sources = find_sequences(["."], [Path("frames/1.png"), Path("keyframes")])
    assert [source.name for source in sources] == ["clip.mp4", "frames"]
    assert find_sequences(["frames/*.jpg"]) == sources[1:]


def test_boxes_and_clicks_number_the_objects(tiny_flags, threshold_tracker, monkeypatch):
    monkeypatch.setattr(
        Segmenter, "prompt", lambda _, image, box=None, clicks=(): LABELS[1] == (7 if box else 3)
    )
    prompts = ["--keyframe-box", "1", "30,28,56,42", "--keyframe-click", "1", "6,6"]
    assert main(["track", "clip.mp4", "-o", "out", *prompts, *tiny_flags]) == 0
    assert np.array_equal(
        Image.open("out/masks/clip.mp4/000001.png"), (LABELS[1] == 7) + 2 * (LABELS[1] == 3)
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("clip.mp4", "--keyframes"),
        ("clip.mp4 --keyframes missing.png", "missing.png"),
        ("clip.mp4 --keyframes 5=keyframes/00001.png", "frames 0 to 4"),
        ("clip.mp4 --keyframes empty.png", "are empty"),
        ("clip.mp4 --keyframes small.png", "8x8 pixels"),
        ("clip.mp4 --keyframes keyframes --export avi", "overlay-video"),
        ("clip.mp4 --keyframes keyframes --pixel-size 0", "pixel_size"),
        ("clip.mp4 --keyframe-box x 1,2,3,4", "frame index"),
        ("clip.mp4 keyframes --keyframes empty.png", "2 sequences"),
        ("small.png --keyframes empty.png", "one frame"),
    ],
)
def test_bad_input_gives_one_line(arguments, expected, tiny_flags, capsys):
    save_image("empty.png", 0 * LABELS[0])
    save_image("small.png", LABELS[0][:8, :8])
    assert main(["track", *arguments.split(), "-o", "out", *tiny_flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def test_dicom_files_as_arguments_are_a_volume_in_position_order():
    paths = save_series(Path("ct"), make_box_labels().astype(np.int16))
    assert find_sequences(["ct/*"]) == find_sequences(paths) == find_sequences(["ct"])
    with pytest.raises(InputError, match=f"lack {paths[0].name}. Give the directory"):
        find_sequences(paths[1:])


def test_linked_dicom_directories_keep_their_own_names(tiny_segmenter, threshold_tracker):
    for name in "ab":
        save_series(Path(name, "DICOM"), (make_box_labels() > 0) * np.int16(900))
        Path(f"patient-{name}").symlink_to(f"{name}/DICOM")
    concept = tiny_segmenter.learn([Example(draw_frame(LABELS[0]), LABELS[0] == 7)])
    assert not track_sequences("patient-*", "out", tiny_segmenter, concept=concept).errors
    assert sorted(read_files(Path("out/masks"))) == ["patient-a.nii.gz", "patient-b.nii.gz"]


@pytest.mark.parametrize(("axes", "axis"), [(None, "t"), ("ZYX", "t"), ("TYX", "z")])
def test_axis_states_whether_the_pages_of_a_stack_are_times_or_slices(
    axes, axis, tiny_flags, threshold_tracker
):
    expected = make_box_labels()
    layout = {"imagej": bool(axes), "metadata": axes and {"axes": axes}}
    tifffile.imwrite("stack.tif", (expected > 0) * np.uint8(200), **layout)
    tifffile.imwrite("drawn.tif", expected * (np.arange(10) == 4)[:, None, None], **layout)
    arguments = f"track stack.tif --keyframes drawn.tif --axis {axis} --export measurements -o out"
    assert main([*arguments.split(), *tiny_flags]) == 0
    assert np.array_equal(tifffile.imread("out/masks/stack.tif"), expected) and threshold_tracker == [10]
    assert read_rows("out/exports/measurements/objects.csv")[-1][axis] == "7"
    assert Path("out/exports/measurements/objects_3d.csv").exists() == (axis == "z")


def test_a_label_map_seg_with_a_background_segment_is_a_keyframe(tiny_segmenter, threshold_tracker):
    expected = np.uint8(make_box_labels() == 2)
    save_series(Path("ct"), expected * np.int16(900))
    drawn = expected * (np.arange(10) == 4)[:, None, None]
    with pytest.MonkeyPatch.context() as patch:
        create_segmentation = highdicom.seg.Segmentation
        patch.setattr(
            highdicom.seg,
            "Segmentation",
            lambda sources, pixels, _, *a, **k: create_segmentation(sources, pixels, "LABELMAP", *a, **k),
        )
        write_dicom_seg("drawn.dcm", drawn, volume := read_volume("ct"), {1: "liver"})
    assert highdicom.seg.segread("drawn.dcm").SegmentSequence[0].SegmentNumber == 0
    track_sequences("ct", "out", tiny_segmenter, "drawn.dcm")
    assert np.array_equal(read_label_volume("out/masks/ct.nii.gz", volume)[0], expected)
    assert [row["class"] for row in read_rows("out/results.csv")] == ["liver"]


def test_negative_images_alone_are_tracked(tiny_flags):
    save_image("empty.png", draw_frame(0 * LABELS[0]))
    assert (
        main(["track", "clip.mp4", "--negative", "empty.png", "--min-score", "0", "-o", "out", *tiny_flags])
        == 0
    )
    assert {row["class"] for row in read_rows("out/results.csv")} == {"anomaly"}


def test_a_video_and_its_frame_directory_get_separate_overlay_videos(tiny_segmenter, threshold_tracker):
    for index in range(2):
        save_image(f"clip/{index}.png", draw_frame(LABELS[index]))
    for name in ("clip", "clip.mp4"):
        track_sequences(name, "out", tiny_segmenter, {0: LABELS[0]}, exports=["overlay-video"])
    assert len(list(Path("out/exports/overlay-video").glob("*.mp4"))) == 2
