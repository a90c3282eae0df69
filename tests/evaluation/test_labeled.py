import base64
import json

import numpy as np
import pytest
from evaluation.synthetic_datasets import get_sample_names, make_square_scene, save_image, write_labeled_set

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks import load_benchmark


def test_each_labeled_image_is_query_with_other_references(tmp_path):
    write_labeled_set(tmp_path, "abcdefg", ["cell", "nucleus"])
    one_shot, nine_shot = (load_benchmark(str(tmp_path), shots=shots).episodes for shots in (1, 9))
    assert [(each.class_name, each.query.name) for each in one_shot] == [
        (class_name, name) for class_name in ("cell", "nucleus") for name in "abcdefg"
    ]
    assert all(sorted(get_sample_names(episode)) == list("abcdefg") for episode in nine_shot)
    assert [get_sample_names(episode)[:2] for episode in nine_shot] == [
        get_sample_names(episode) for episode in one_shot
    ]
    assert len({get_sample_names(episode)[1] for episode in one_shot}) > 2


@pytest.mark.parametrize(("image", "mask"), [("{}", "{}"), ("{}", "{}_mask"), ("day 1/{}", "day 1/{}")])
@pytest.mark.parametrize("value", [1, 128, 255])
def test_masks_without_class_directories(tmp_path, image, mask, value):
    pixels, foreground = make_square_scene(0)
    for name in "ab":
        save_image(tmp_path / "images" / f"{image.format(name)}.PNG", pixels)
        save_image(tmp_path / "masks" / f"{mask.format(name)}.png", (foreground > 0) * value)
    episodes = load_benchmark(str(tmp_path)).episodes
    assert [(each.class_name, each.query.name) for each in episodes] == [
        ("object", image.format(n)) for n in "ab"
    ]
    assert np.array_equal(episodes[0].query.read().mask, foreground > 0)


def test_notes_list_skipped_masks(tmp_path):
    write_labeled_set(tmp_path, "abc")
    save_image(tmp_path / "masks/square/c.png", np.zeros((40, 48)))
    save_image(tmp_path / "masks/square/lost.png", make_square_scene(0)[1])
    save_image(tmp_path / "masks/rare/a.png", make_square_scene(0)[1])
    benchmark = load_benchmark(str(tmp_path))
    assert [get_sample_names(episode) for episode in benchmark.episodes] == [["a", "b"], ["b", "a"]]
    assert [note.rpartition(" ")[2] for note in benchmark.notes] == ["square/lost.", "square/c.", "rare."]


def test_single_labeled_image_is_rejected(tmp_path):
    with pytest.raises(InputError, match="at least twice"):
        load_benchmark(str(write_labeled_set(tmp_path, "a")))


def test_duplicate_masks_are_rejected(tmp_path):
    save_image(write_labeled_set(tmp_path, "ab") / "masks/square/a_mask.png", make_square_scene(0)[1])
    with pytest.raises(InputError, match="second mask"):
        load_benchmark(str(tmp_path))


def write_labelme_export(directory, count, *, embedded=False):
    triangle = {"label": "leaf", "shape_type": "polygon", "points": [[4, 4], [30, 6], [12, 30]]}
    for number in range(count):
        image = save_image(directory / f"{number}.png", make_square_scene(number)[0])
        annotation = {"shapes": [triangle], "imagePath": image.name, "imageHeight": 40, "imageWidth": 48}
        if embedded:
            annotation["imageData"] = base64.b64encode(image.read_bytes()).decode()
            image.unlink()
        image.with_suffix(".json").write_text(json.dumps(annotation))
    return directory


@pytest.mark.parametrize("embedded", [False, True])
def test_annotation_export_has_no_per_class_limit(tmp_path, embedded):
    episodes = load_benchmark(str(write_labelme_export(tmp_path, 23, embedded=embedded))).episodes
    assert len({episode.query.name for episode in episodes}) == 23
    assert {episode.class_name for episode in episodes} == {"leaf"}
    assert episodes[0].query.read().mask[10, 12]


def test_edited_annotation_changes_only_its_fingerprint(tmp_path):
    def compute_fingerprints():
        return [episode.query.compute_fingerprint() for episode in load_benchmark(str(tmp_path)).episodes]

    annotation = write_labelme_export(tmp_path, 3) / "1.json"
    before = compute_fingerprints()
    annotation.write_text(annotation.read_text().replace("[12, 30]", "[12, 35]"))
    assert [old == new for old, new in zip(before, compute_fingerprints(), strict=True)] == [
        True,
        False,
        True,
    ]


def test_image_with_point_annotation_is_skipped(tmp_path):
    annotation = write_labelme_export(tmp_path, 3) / "1.json"
    content = json.loads(annotation.read_text())
    content["shapes"].append({"label": "leaf", "shape_type": "point", "points": [[40, 35]]})
    annotation.write_text(json.dumps(content))
    benchmark = load_benchmark(str(tmp_path))
    assert [episode.query.name for episode in benchmark.episodes] == ["0.png", "2.png"]
    assert "leaf in 1.png" in benchmark.notes[0]


def test_every_split_of_a_yolo_dataset_is_scored(tmp_path):
    for number, split in enumerate(("train", "val", "test")):
        save_image(tmp_path / f"images/{split}/a.png", make_square_scene(number)[0])
        (tmp_path / "labels" / split).mkdir(parents=True)
        (tmp_path / f"labels/{split}/a.txt").write_text("0 0.1 0.1 0.6 0.1 0.6 0.6")
    (tmp_path / "data.yaml").write_text(
        "train: images/train\nval: images/val\ntest: images/test\nnames: [leaf]"
    )
    assert len({episode.query.name for episode in load_benchmark(str(tmp_path)).episodes}) == 3
