"""Compare the loaders with a reimplementation of the published sampling that uses NumPy's `choice`."""

import os
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from evaluation import published_datasets as datasets
from evaluation.synthetic_datasets import get_sample_names, save_image
from PIL import Image

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks import load_benchmark
from masklike.evaluation.benchmarks.published import PUBLISHED, objects
from masklike.evaluation.benchmarks.published.pickles import load_pickle
from masklike.evaluation.episodes import group_by
from masklike.evaluation.published_results import get_published_score


class ReferenceSampler:
    def __init__(self):
        self.generator = np.random.RandomState(0)

    def choose_item(self, items):
        return items[self.generator.choice(len(items), 1, replace=False)[0]]

    def sample_episode(self, items, shots=1, query=None):
        chosen = [query or self.choose_item(items)]
        while len(chosen) <= shots:
            if (item := self.choose_item(items)) != chosen[0]:
                chosen.append(item)
        return chosen


def load_folds(name, data_directory, shots=1):
    return group_by(
        load_benchmark(name, data_directory=data_directory, shots=shots).episodes,
        lambda episode: episode.set_name,
    )


def test_coco_samples_published_class_sequence(tmp_path):
    datasets.write_coco(tmp_path, datasets.COCO_FOLD0_LENGTHS)
    episodes = objects.sample_coco(tmp_path / "COCO2014", 1)
    assert [next(episodes).class_name for _ in range(5)] == ["72", "44", "32", "36", "72"]


def test_coco_episodes(data_directory):
    folds = load_folds("coco-20i", data_directory, shots=2)
    assert [episodes[0].class_name for episodes in folds.values()] == ["72", "73", "74", "75"]
    assert [len(episodes) for episodes in folds.values()] == [1000] * 4
    sampler = ReferenceSampler()
    for episode in folds["fold1"][:50]:
        assert episode.class_name == str(sampler.choose_item(range(1, 80, 4)))
        assert get_sample_names(episode) == [
            f"COCO_val2014_{n:012d}" for n in sampler.sample_episode([2, 0, 3, 1], shots=2)
        ]
    assert np.flatnonzero(folds["fold0"][0].query.read().mask)[0] == 8 * 73


def test_lvis_folds_depend_on_shots(data_directory):
    folds = load_folds("lvis-92i", data_directory)
    assert [len(episodes) for episodes in folds.values()] == [2300] * 10
    assert [episode.class_name for episode in folds["fold1"][:3]] == ["98", "88", "98"]
    sampler, stems = ReferenceSampler(), [name[-16:-4] for name in datasets.LVIS_IMAGES]
    assert [get_sample_names(episode) for episode in folds["fold0"][:20]] == [
        sampler.sample_episode(stems) for _ in range(20)
    ]
    assert folds["fold0"][0].query.read().mask.sum() == 10 * 10 + 4 * 5 + 3 * 2
    second_fold = next(
        each for each in objects.sample_lvis(data_directory / "LVIS", 2) if each.set_name == "fold1"
    )
    assert second_fold.class_name == "97"


def test_fss_episodes(data_directory):
    benchmark = load_benchmark("fss-1000", data_directory=data_directory)
    sampler, numbers = ReferenceSampler(), list(range(1, 11))
    expected = [
        [f"{name}/{number}" for number in sampler.sample_episode(numbers, query=query)]
        for name in ("abe's_flyingfish", "bus")
        for query in (1, 10, *range(2, 10))
    ]
    assert [get_sample_names(episode) for episode in benchmark.episodes] == expected
    assert benchmark.episodes[0].query.read().mask.sum() == 18 * 18
    assert "This copy has 2 classes instead of 240" in benchmark.notes[0]


def test_pascal_part_episodes(data_directory):
    folds = load_folds("pascal-part", data_directory, shots=2)
    assert [len(episodes) for episodes in folds.values()] == [7, 7, 7, 6]
    assert [episode.class_name for episode in folds["fold0"][:3]] == ["cat HEAD", "cat TAIL", "cat HEAD"]
    assert {episode.class_name for episode in folds["fold3"]} == {"aeroplane HEAD"}
    sampler = ReferenceSampler()
    for episode in folds["fold0"]:
        chosen = []
        while len(chosen) < 3:
            if (name := sampler.choose_item(datasets.PASCAL_IDS)) not in chosen and sampler.choose_item(
                [False, True]
            ):
                chosen.append(name)
        assert get_sample_names(episode) == chosen
    image, mask, _, _ = folds["fold0"][0].query.read()
    assert image.shape == (26, 32, 3)
    assert np.array_equal(mask, datasets.make_box_mask(10, 8, 16, 12)[4:30, 8:40])


def test_paco_part_episodes(data_directory):
    folds = load_folds("paco-part", data_directory)
    assert [len(episodes) for episodes in folds.values()] == [2500] * 4
    classes = [{episode.class_name for episode in episodes} for episodes in folds.values()]
    assert classes == [{"8"}, {"3", "2"}, {"5", "6"}, {"1", "4"}]
    sampler, expected = ReferenceSampler(), []
    while len(expected) < 20:
        category, query, parent = (
            sampler.choose_item("32"),
            sampler.choose_item("213"),
            sampler.choose_item([71, 72]),
        )
        reference = sampler.sample_episode("213", query=query)[1]
        if parent + sampler.choose_item([71, 72]) == 2 * 71:
            expected.append([category, query, reference])
    assert [[episode.class_name, *get_sample_names(episode)] for episode in folds["fold1"][:20]] == expected
    mask = folds["fold1"][0].query.read().mask
    assert np.array_equal(
        mask, (datasets.make_box_mask(6, 4, 10, 8) | datasets.make_box_mask(12, 4, 14, 8))[2:20, 4:25]
    )


@pytest.mark.parametrize("layout", ["subdirectories", "table"])
@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("isic", ["seborrheic_keratosis", "nevus", "melanoma"]),
        ("isic-gf-sam", ["nevus", "melanoma", "seborrheic_keratosis"]),
        ("isic-one-class", ["lesion"]),
    ],
)
def test_isic_episodes(tmp_path, layout, name, order):
    datasets.write_isic(tmp_path, layout)
    ids_by_class = {**datasets.ISIC_IDS, "lesion": [f"ISIC_{number:07d}" for number in range(9)]}
    episodes, sampler = load_benchmark(name, data_directory=tmp_path).episodes, ReferenceSampler()
    expected = [(key, sampler.sample_episode(ids_by_class[key])) for key in order * (600 // len(order))]
    assert [(episode.class_name, get_sample_names(episode)) for episode in episodes] == expected
    assert np.array_equal(episodes[0].query.read().mask, datasets.MASK > 0)


def test_isic_without_diagnoses_suggests_one_class_protocol(tmp_path):
    datasets.write_isic(tmp_path, "flat")
    with pytest.raises(InputError, match=r"class_id\.csv.*isic-one-class"):
        load_benchmark("isic", data_directory=tmp_path)


def test_chest_xray_episodes(data_directory):
    episodes, sampler = (
        load_benchmark("chest-xray", data_directory=data_directory).episodes,
        ReferenceSampler(),
    )
    stems = ["CHNCXR_0001_0", "CHNCXR_0002_0", "MCUCXR_0001_0"]
    assert [get_sample_names(episode) for episode in episodes] == [
        sampler.sample_episode(stems) for _ in range(600)
    ]
    assert {episode.query.read().image.shape for episode in episodes[:9]} == {(40, 48, 3)}


def test_suim_episodes(data_directory):
    episodes, sampler = load_benchmark("suim", data_directory=data_directory).episodes, ReferenceSampler()
    expected = [
        (name, sampler.sample_episode(["d_r_1", "d_r_2", "w_r_1"] if name == "HD" else ["d_r_1", "w_r_1"]))
        for name in (datasets.SUIM_CLASSES * 3)[:15]
    ]
    assert [(episode.class_name, get_sample_names(episode)) for episode in episodes] == expected
    assert np.array_equal(episodes[0].query.read().mask, datasets.MASK > 0)


def test_isaid_episodes(data_directory):
    episodes, sampler = load_folds("isaid-5i", data_directory)["fold2"], ReferenceSampler()
    expected = [
        (str(label), sampler.sample_episode(datasets.ISAID_NAMES, query=name))
        for name in datasets.ISAID_NAMES
        for label in range(11, 16)
    ]
    assert [(episode.class_name, get_sample_names(episode)) for episode in episodes] == expected
    _, mask, ignore_mask, _ = episodes[0].query.read()
    assert mask.sum() == mask[:-1, 11].sum() == 39
    assert ignore_mask.sum() == ignore_mask[-1].sum() == 48


def test_perseg_episodes(data_directory):
    benchmark = load_benchmark("perseg", data_directory=data_directory)
    expected = [[f"{name}/0{number}", f"{name}/00"] for name in ("backpack", "cat") for number in (1, 2)]
    assert [get_sample_names(episode) for episode in benchmark.episodes] == expected
    assert benchmark.episodes[0].query.read().mask.sum() == 18 * 18
    assert benchmark.score_side is None
    with pytest.raises(InputError, match="one reference"):
        load_benchmark("perseg", data_directory=data_directory, shots=5)


def test_exif_orientation_is_ignored(tmp_path):
    datasets.write_perseg(tmp_path)
    tags = Image.Exif()
    tags[0x0112] = 6
    save_image(tmp_path / "PerSeg/Images/backpack/01.jpg", datasets.PIXELS, exif=tags)
    assert load_benchmark("perseg", data_directory=tmp_path).episodes[0].query.read().image.shape == (
        40,
        48,
        3,
    )


@pytest.mark.parametrize("subdirectory", ["Pascal-Part", "Pascal-Part/VOCdevkit/VOC2010"])
def test_data_directory_may_be_dataset_directory(data_directory, subdirectory):
    folds = Counter(
        episode.set_name
        for episode in load_benchmark("pascal-part", data_directory=data_directory / subdirectory).episodes
    )
    assert folds["fold3"] == 6


@pytest.mark.parametrize("name", PUBLISHED)
def test_missing_dataset_error_has_layout_and_source(tmp_path, name):
    with pytest.raises(InputError) as caught:
        load_benchmark(name, data_directory=tmp_path)
    message = str(caught.value)
    assert "\n" not in message
    assert all(part in message for part in (PUBLISHED[name].directory, *PUBLISHED[name].layout, "github.com"))


@pytest.mark.parametrize(
    ("name", "index", "content", "message"),
    [
        ("coco-20i", "COCO2014/splits/val/fold0.pkl", b"", "Download the published file again"),
        ("coco-20i", "COCO2014/splits/val/fold0.pkl", pickle.dumps({}), "not as published"),
        (
            "coco-20i",
            "COCO2014/splits/val/fold0.pkl",
            pickle.dumps([["a.jpg"]] * 80),
            "too few usable images",
        ),
        ("lvis-92i", "LVIS/lvis_val.pkl", b"<html>Sign in</html>", "Download the published file again"),
        ("lvis-92i", "LVIS/lvis_val.pkl", pickle.dumps({}), "not as published"),
        ("paco-part", "PACO-Part/paco/paco_part_val.pkl", pickle.dumps([]), "not as published"),
        ("isaid-5i", "iSAID/splits/val/fold1.txt", b"no label here", "not as published"),
        ("pascal-part", "Pascal-Part/VOCdevkit/VOC2010/all_obj_part_to_image.json", b"{", "not as published"),
    ],
    ids=lambda value: value if value in PUBLISHED else "",
)
def test_corrupt_index_raises_input_error(data_directory, tmp_path, name, index, content, message):
    dataset_name = index.partition("/")[0]
    shutil.copytree(data_directory / dataset_name, tmp_path / dataset_name)
    (tmp_path / index).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_benchmark(name, data_directory=tmp_path)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_load_pickle_accepts_containers_and_numeric_arrays(tmp_path, protocol):
    array = np.asfortranarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    original = {np.int64(3): [array, array > 2, b"\xff\x00", np.float32(0.5)]}
    (tmp_path / "index.pkl").write_bytes(pickle.dumps(original, protocol))
    numbers, mask, *rest = load_pickle(tmp_path / "index.pkl")[3]
    assert np.array_equal(numbers, array)
    assert np.array_equal(mask, array > 2)
    assert rest == [b"\xff\x00", 0.5]


def test_load_pickle_executes_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for original in (CreatesDirectory(), np.array([None, 1])):
        (tmp_path / "index.pkl").write_bytes(pickle.dumps({0: original}))
        with pytest.raises(InputError, match="Cannot use"):
            load_pickle(tmp_path / "index.pkl")
    assert not (tmp_path / "made").exists()


def test_published_score_exists_only_where_reported():
    assert get_published_score("coco-20i", "gf-sam", 5).miou == 66.8
    assert get_published_score("coco-20i", "gf-sam", 2) is None
    assert get_published_score("fss-1000", "rebase", 5) is None
    assert get_published_score("perseg", "persam", 1) is None
