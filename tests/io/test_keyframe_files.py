import numpy as np
import pytest
from PIL import Image, ImageFilter
from sequence_samples import draw_frame, make_labels, write_video

from masklike.core.errors import InputError
from masklike.io.exports.voc import PALETTE
from masklike.io.images import ReadOptions
from masklike.io.keyframe_files import match_keyframe_files, read_keyframes
from masklike.io.sequences import open_sequence

LABELS = make_labels(0).astype(np.uint8)


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sequences")
    video = write_video(directory / "GOPR0007.mp4", [draw_frame(LABELS)] * 20)
    return {
        "video": open_sequence(video),
        "images": open_sequence([directory / f"cam2_{number:04d}.jpg" for number in range(1, 21)]),
    }


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("video", "00012.png", 12),
        ("video", "12.png", 12),
        ("video", "Frame_12_mask.png", 12),
        ("video", "GOPR0007_012.png", 12),
        ("video", "GOPR0007.png", 0),
        ("video", "mask.png", 0),
        ("video", "mask2.png", None),
        ("images", "cam2_0012.png", 11),
        ("images", "CAM2_0012_mask.png", 11),
        ("images", "man_seg012.tif", 11),
        ("images", "0000.png", None),
    ],
)
def test_names_select_frames(kind, name, expected, sequences, tmp_path):
    (path := tmp_path / name).touch()
    assert match_keyframe_files([f"5={path}"], sequences[kind]) == {5: path}
    if expected is None:
        with pytest.raises(InputError, match="INDEX="):
            match_keyframe_files([path], sequences[kind])
    else:
        assert match_keyframe_files([tmp_path], sequences[kind]) == {expected: path}


def test_two_files_for_one_frame_are_rejected(sequences, tmp_path):
    (tmp_path / "003.png").touch()
    (tmp_path / "frame3.png").touch()
    with pytest.raises(InputError, match="both label frame 3"):
        match_keyframe_files([tmp_path], sequences["video"])


def test_every_encoding_of_labels_gives_the_same_ids(tmp_path):
    indexed = Image.fromarray(LABELS)
    indexed.putpalette(PALETTE)
    images = Image.fromarray(LABELS), Image.fromarray(make_labels(0)), indexed, indexed.convert("RGB")
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    keyframes = read_keyframes({i: tmp_path / f"{i}.png" for i in range(4)}, LABELS.shape, ReadOptions())
    assert all(np.array_equal(labels, LABELS) for labels in keyframes.values())


def test_a_color_has_one_small_id_in_all_keyframes():
    colors = np.zeros((8, 3), np.uint8)
    colors[3], colors[7] = (250, 10, 10), (10, 250, 10)
    sources = {0: Image.fromarray(colors[LABELS * (LABELS == 3)]), 9: Image.fromarray(colors[LABELS])}
    keyframes = read_keyframes(sources, LABELS.shape, ReadOptions())
    assert np.array_equal(keyframes[9], (LABELS == 3) + 2 * (LABELS == 7))
    assert np.array_equal(keyframes[0], LABELS == 3)


@pytest.mark.parametrize("name", ["soft.png", "lossy.jpg"])
def test_a_soft_or_lossy_mask_is_one_object(name, tmp_path):
    Image.fromarray(np.uint8(255) * (LABELS > 0)).filter(ImageFilter.GaussianBlur(0.7)).save(tmp_path / name)
    labels = read_keyframes({0: tmp_path / name}, LABELS.shape, ReadOptions())[0]
    assert set(np.unique(labels)) == {0, 255} and np.mean((labels > 0) == (LABELS > 0)) > 0.99
