import csv
from dataclasses import replace
from xml.etree import ElementTree

import av
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from sequence_samples import convert_labels, draw_frame, make_labels, write_video

from masklike.core.errors import InputError
from masklike.core.overlay import get_class_color
from masklike.io.exports import SEQUENCE_FORMATS, Record, export
from masklike.io.images import Frame
from masklike.io.sequences import open_sequence

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
CLASS_NAMES = {3: "ring", 7: 'a <"pair">'}
CLASSES = list(CLASS_NAMES.values())
LABELS = [make_labels(index) for index in range(6)]


def make_records(directory, labels=LABELS, class_names=CLASS_NAMES):
    path = write_video(directory / "clip.mp4", list(map(draw_frame, labels)))
    return [
        Record(f"clip.mp4/{i:06d}", f"clip.mp4/{i:06d}", Frame(path, i), convert_labels(each, class_names))
        for i, each in enumerate(labels)
    ]


def test_davis_masks_hold_the_track_ids(tmp_path, output_directory):
    export("davis", make_records(tmp_path), CLASSES, output_directory)
    assert (output_directory / "ImageSets/2017/val.txt").read_text() == "clip.mp4\n"
    for index, expected in enumerate(LABELS):
        mask = Image.open(output_directory / f"Annotations/Full-Resolution/clip.mp4/{index:06d}.png")
        assert mask.mode == "P" and np.array_equal(mask, expected)
        assert (
            Image.open(output_directory / f"JPEGImages/Full-Resolution/clip.mp4/{index:06d}.jpg").size
            == mask.size
        )


def test_large_track_ids_stay_distinct(tmp_path, output_directory):
    class_names = {1: "b", 1001: "a"}
    records = make_records(tmp_path, [make_labels(0, (1001, 1))], class_names)
    export("davis", records, ["a", "b"], output_directory / "davis")
    rows = csv.DictReader((output_directory / "davis/tracks.csv").read_text().splitlines())
    assert [(row["value"], row["track_id"]) for row in rows] == [("1", "1"), ("2", "1001")]
    export("mots", records, ["a", "b"], output_directory / "mots")
    lines = (output_directory / "mots/instances_txt/clip.mp4.txt").read_text().splitlines()
    assert len({line.split()[1] for line in lines}) == 2


def test_pycocotools_decodes_mots(tmp_path, output_directory):
    export("mots", make_records(tmp_path), CLASSES, output_directory)
    actual = np.zeros_like(LABELS)
    for line in (output_directory / "instances_txt/clip.mp4.txt").read_text().splitlines():
        frame, object_id, class_id, height, width = map(int, line.split()[:5])
        assert CLASSES[class_id - 1] == CLASS_NAMES[object_id % 1000] and object_id // 1000 == class_id
        mask = coco_mask.decode({"size": [height, width], "counts": line.split()[5]})
        actual[frame][mask > 0] = object_id % 1000
    assert np.array_equal(actual, LABELS)


def test_cvat_tracks_paint_the_masks_and_mark_absence(tmp_path, output_directory):
    export("cvat-video", make_records(tmp_path), CLASSES, output_directory)
    tracks = ElementTree.parse(output_directory / "clip.mp4.xml").findall("track")
    assert {int(track.get("id")): track.get("label") for track in tracks} == CLASS_NAMES
    assert [shape.get("frame") + shape.get("outside") for shape in tracks[1]] == [
        "00",
        "10",
        "21",
        "40",
        "50",
    ]
    for track in tracks:
        for shape in track.findall("polygon[@outside='0']"):
            points = list(map(float, shape.get("points").replace(";", ",").split(",")))
            mask = coco_mask.decode(coco_mask.frPyObjects([points], 48, 64))[..., 0]
            assert np.array_equal(mask, LABELS[int(shape.get("frame"))] == int(track.get("id")))


def test_overlay_video_has_the_frames_times_and_track_colors(tmp_path, output_directory):
    export("overlay-video", make_records(tmp_path), CLASSES, output_directory)
    with av.open(output_directory / "clip.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(6) / 25)
    for frame, labels in zip(frames, LABELS, strict=True):
        expected = 0.6 * 230 + 0.4 * np.array(get_class_color(6)) if labels[35, 37] else 40
        assert np.abs(frame.to_ndarray(format="rgb24")[35 * 6, 37 * 6] - np.int32(expected)).max() < 12


def test_overlay_video_of_odd_sized_images(tmp_path, output_directory):
    labels = make_labels(0, size_hw=(401, 433))
    frames = open_sequence([draw_frame(labels)] * 3)
    result = convert_labels(labels)
    records = [Record(f"a/{i}", f"a/{i}", tmp_path, result, position=(frames, i)) for i in range(3)]
    export("overlay-video", records, ["object"], output_directory)
    with av.open(output_directory / "a.mp4") as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.1, 0.2])


@pytest.mark.parametrize("name", SEQUENCE_FORMATS)
def test_results_without_frames_or_track_ids_are_rejected(name, records, tmp_path, output_directory):
    with pytest.raises(InputError, match="masklike track"):
        export(name, records, ["ring", "speck"], output_directory)
    untracked = [replace(make_records(tmp_path)[0], result=records[0].result)]
    if name in ("mots", "cvat-video"):
        with pytest.raises(InputError, match="no track ids"):
            export(name, untracked, ["ring", "speck"], output_directory)


def test_measurements_of_a_video_have_times_and_track_ids(tmp_path, output_directory):
    export("measurements", make_records(tmp_path), CLASSES, output_directory)
    *_, row = csv.DictReader((output_directory / "objects.csv").read_text().splitlines())
    assert [row[name] for name in ("z", "t", "time_s", "track_id")] == ["", "5", "0.2", "7"]
    assert float(row["mean_c2"]) == pytest.approx(230, abs=5)


@pytest.mark.parametrize("positive_count", [1, 2, 25])
@pytest.mark.parametrize("name", ["yolo", "voc"])
def test_a_single_video_validates_on_its_end(name, positive_count, tmp_path, output_directory):
    labels = [make_labels(0) * (0 < index <= positive_count) for index in range(positive_count + 3)]
    export(name, make_records(tmp_path, labels), CLASSES, output_directory)
    if name == "yolo":
        config = yaml.safe_load((output_directory / "data.yaml").read_text())
        paths = config["train"], config["val"]
    else:
        paths = "ImageSets/Segmentation/train.txt", "ImageSets/Segmentation/val.txt"
    train, val = (
        [int(line.removesuffix(".jpg")[-6:]) for line in (output_directory / path).read_text().split()]
        for path in paths
    )
    if positive_count > 1:
        assert train + val == list(range(len(labels))) and 1 in train and positive_count in val
    elif name == "yolo":
        assert train == val
