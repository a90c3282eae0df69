import av
import numpy as np
import pytest
import tifffile
from PIL import Image
from sequence_samples import write_video

from masklike.core.errors import InputError
from masklike.io.images import ReadOptions, read_channel_values
from masklike.io.sequences import open_sequence


def make_frames(count):
    return [np.full((48, 64, 3), 2 * index, np.uint8) for index in range(count)]


def test_directory_is_in_natural_order_without_other_files(tmp_path):
    for index, name in enumerate(["f1.png", "F2.png", "f10.png", "f10_b.png", ".f3.png"]):
        Image.fromarray(make_frames(5)[index]).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "labels.png").mkdir()
    frames = open_sequence(tmp_path)
    assert [frames.get_name(index) for index in range(len(frames))] == ["f1", "F2", "f10", "f10_b"]
    assert [frame.pixels[0, 0, 0] for frame in frames] == [0, 2, 4, 6]
    assert frames.get_time(1) is None and open_sequence(frames) is frames


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_video_is_the_same_backwards_and_has_times(tmp_path, name, monkeypatch):
    frames = open_sequence(write_video(tmp_path / name, make_frames(100)))
    forwards = [frame.pixels for frame in frames]
    opened, real_open = [], av.open
    monkeypatch.setattr(av, "open", lambda *a, **k: opened.append(a) or real_open(*a, **k))
    assert all(np.array_equal(a.pixels, b) for a, b in zip(reversed(frames), forwards[::-1], strict=True))
    assert len(opened) <= 4  # One restart per block of cached frames.
    assert (len(frames), frames.size_hw, frames.get_name(12)) == (100, (48, 64), "000012")
    assert frames.get_time(50) == pytest.approx(2)


def test_16bit_frames_share_one_window_and_keep_their_values(tmp_path):
    ramp = np.linspace(0, 1, 48 * 64).reshape(48, 64)
    stack = np.array([300 + ramp * peak for peak in (1000, 2000, 3000)], np.uint16)
    for index, values in enumerate(stack):
        tifffile.imwrite(tmp_path / f"{index}.tif", values)
    for frames in (open_sequence(tmp_path), open_sequence(stack)):
        assert [int(frame.pixels.max()) for frame in frames] == pytest.approx([85, 170, 255], abs=2)
        assert np.array_equal(read_channel_values(frames.get_source(1))[..., 0], stack[1])


def test_original_values_ignore_the_selected_channel_and_range(tmp_path):
    values = np.random.default_rng(0).integers(0, 4000, (5, 20, 30), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, metadata={"axes": "CYX"})
    actual = read_channel_values(tmp_path / "a.tif", ReadOptions(channel=2, intensity_range=(0, 9)))
    assert np.array_equal(actual, np.moveaxis(values, 0, 2))


def test_invalid_sequences_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no images"):
        open_sequence(tmp_path)
    with pytest.raises(InputError, match=r"missing\.mp4"):
        open_sequence(tmp_path / "missing.mp4")
    with pytest.raises(InputError, match="generator"):
        open_sequence(frame for frame in make_frames(2))
    with pytest.raises(InputError, match="--max-frames"):
        open_sequence(make_frames(3), ReadOptions(max_frames=2))
    with pytest.raises(InputError, match=r"Frame 1 .* is 64x10 pixels, but frame 0 is 64x48"):
        open_sequence([make_frames(1)[0], make_frames(1)[0][:10]])[1]
