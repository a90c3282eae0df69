"""Run each documented recipe with the real `fast` networks on synthetic scenes."""

import csv
import json
from pathlib import Path

import numpy as np
import pydicom.examples
import pytest
import tifffile
import yaml
from doc_examples import get_code_blocks, parse_commands
from PIL import Image
from pycocotools.coco import COCO
from scenes import EXAMPLE_COINS, compute_iou, make_background, make_scene, make_sprite
from skimage import data
from skimage.measure import find_contours

from masklike import Concept
from masklike.cli import main

TRAINING, CELLS, DICOM, DEFECTS, METHODS = get_code_blocks("docs/recipes.md", "sh")
SIZE_HW = (360, 400)
EXAMPLE, EXAMPLE_LABELS = make_scene(SIZE_HW, 2, 70, 1, coins=EXAMPLE_COINS)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch, fast_segmenter):
    """Depend on `fast_segmenter`, so that the commands share its networks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path / "cache"))


def run_commands(script):
    return [main([*arguments, "--preset", "fast"]) for arguments in parse_commands(script)]


def prepare_path(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def save_image(name, values):
    Image.fromarray(values).save(prepare_path(name))


def load_image(name):
    return np.array(Image.open(name))


def read_rows(name="out/results.csv"):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def read_statuses():
    return {row["image"]: row["status"] for row in read_rows()}


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # Inside pycocotools.
def test_training_set_recipe_exports_coco_and_yolo():
    save_image("labelled/a.jpg", EXAMPLE)
    contours = [contour[:, ::-1].tolist() for contour in find_contours(EXAMPLE_LABELS > 0)]
    shapes = [{"label": "coin", "shape_type": "polygon", "points": points} for points in contours]
    Path("labelled/a.json").write_text(json.dumps({"imagePath": "a.jpg", "shapes": shapes}))
    pixels, labels = make_scene(SIZE_HW, 2, 70, 2)
    save_image("photos/day 1/1.JPG", pixels)
    save_image("photos/day 2/1.jpg", data.rocket()[::2, ::2])
    Path("photos/broken.jpg").touch()

    assert run_commands(TRAINING) == [1]
    assert read_statuses() == {"broken.jpg": "error", "day 1/1.JPG": "found", "day 2/1.jpg": "absent"}
    coco = COCO("out/exports/coco/annotations.json")
    masks = [coco.annToMask(annotation) for annotation in coco.anns.values()]
    assert len(coco.imgs) == len(masks) == 2 and compute_iou(np.any(masks, axis=0), labels > 0) > 0.85
    yolo = Path("out/exports/yolo")
    assert yaml.safe_load((yolo / "data.yaml").read_text())["names"] == {0: "coin"}
    assert [len(path.read_text().splitlines()) for path in sorted(yolo.glob("labels/*/*"))] == [2, 0]

    modified_time = Path("out/masks/day 1/1.png").stat().st_mtime_ns
    save_image("photos/broken.jpg", pixels)
    assert run_commands(TRAINING) == [0] and read_statuses()["broken.jpg"] == "found"
    assert Path("out/masks/day 1/1.png").stat().st_mtime_ns == modified_time


def write_stack(name, pixels):
    """Write dim 12-bit counts to one channel of one slice and noise to the rest, at 0.5 µm per pixel."""
    stack = np.random.default_rng(0).integers(300, 305, (3, 2, *SIZE_HW), np.uint16)
    stack[2, 1] += 3 * pixels[..., 0].astype(np.uint16)
    metadata = {"axes": "ZCYX", "unit": "um"}
    tifffile.imwrite(prepare_path(name), stack, imagej=True, resolution=(2, 2), metadata=metadata)


def test_cell_recipe_separates_touching_cells_in_12_bit_stack():
    write_stack("marked.tif", EXAMPLE)
    tifffile.imwrite("marked-mask.tif", EXAMPLE_LABELS.astype(bool).astype(np.uint16))
    pixels, labels = make_scene(SIZE_HW, 3, 70, 3, touching=1)
    write_stack("stacks/well.tif", pixels)

    assert run_commands(CELLS) == [0]
    instance_labels = load_image("out/exports/instances/well.png")
    assert instance_labels.dtype == np.uint16 and instance_labels.max() == 3
    for row in read_rows("out/exports/measurements/objects.csv"):
        cell = instance_labels == int(row["object"])
        assert max(compute_iou(cell, labels == number) for number in (1, 2, 3)) > 0.8
        assert float(row["area_mm2"]) == pytest.approx(cell.sum() * 0.0005**2, rel=1e-4)


def write_slice(name, pixels, *, slope=1, window=400, photometric="MONOCHROME2"):
    hounsfield = (pixels[..., 0] * (400 / 255) - 160).round()
    hounsfield = 80 - hounsfield if photometric == "MONOCHROME1" else hounsfield
    scan = pydicom.examples.ct.copy()
    scan.set_pixel_data(((hounsfield + 1024) / slope).astype(np.int16), photometric, 16)
    scan.update({"RescaleSlope": slope, "RescaleIntercept": -1024, "PixelSpacing": [0.5, 0.8]})
    scan.update({"WindowCenter": 40, "WindowWidth": window})
    scan.save_as(prepare_path(name))


def test_dicom_recipe_is_invariant_to_pixel_encoding():
    reference, (colors, disk_mask) = make_background(SIZE_HW, 1), make_sprite("coin", EXAMPLE_COINS[0], 80)
    reference[100:180, 140:220][disk_mask] = colors[disk_mask]
    write_slice("marked.dcm", reference)
    pixels, labels = make_scene(SIZE_HW, 1, 80, 4)
    write_slice("series/IM1", pixels)
    write_slice("series/IM2", pixels, slope=0.5, window=4000)
    write_slice("series/IM3", pixels, photometric="MONOCHROME1")

    assert run_commands(DICOM) == [0]
    first, *others = (load_image(f"out/masks/IM{number}.png") > 0 for number in (1, 2, 3))
    assert compute_iou(first, labels > 0) > 0.85 and all(np.array_equal(first, other) for other in others)
    areas = [float(row["area_mm2"]) for row in read_rows("out/exports/measurements/images.csv")]
    assert areas == pytest.approx([0.4 * first.sum()] * 3)


def test_defect_recipe_calibrates_false_alarm_rate(capsys):
    save_image("bad.png", EXAMPLE)
    save_image("bad-mask.png", EXAMPLE_LABELS > 0)
    for seed in range(21):
        save_image(f"good/{seed}.png", make_background(SIZE_HW, 10 + seed))
    for seed in range(3):
        save_image(f"line/{seed}.png", make_background(SIZE_HW, 40 + seed))
    pixels, labels = make_scene(SIZE_HW, 1, 70, 5)
    save_image("line/bad.png", pixels)

    assert run_commands(DEFECTS) == [0, 0]
    threshold = Concept.load("defect.masklike").min_score
    assert threshold != 0.5 and f"threshold {threshold}" in capsys.readouterr().out
    absent_names = [name for name, status in read_statuses().items() if status == "absent"]
    assert len(absent_names) >= 2  # One false alarm in three is within chance.
    assert not any(load_image(f"out/masks/{name}").any() for name in absent_names)
    assert compute_iou(load_image("out/masks/bad.png") > 0, labels > 0) > 0.85


def test_method_comparison_recipe_scores_every_fold(capsys):
    for fold, query in (("fold0", make_scene(SIZE_HW, 1, 70, 6)), ("fold1", make_scene(SIZE_HW, 1, 70, 7))):
        for name, (pixels, labels) in (("a", (EXAMPLE, EXAMPLE_LABELS)), ("b", query)):
            save_image(f"tables/{fold}/images/{name}.png", pixels)
            save_image(f"tables/{fold}/masks/coin/{name}.png", labels > 0)
    Path("tables/episodes.csv").write_text("set,class,query,references\nfold0,coin,b,a\nfold1,coin,b,a\n")

    assert run_commands(METHODS) == [0]
    output = capsys.readouterr().out
    assert all(text in output for text in ("1-shot: 2 episodes", "fold0", "fold1", "gain"))
    record = json.loads(Path(output.rpartition(" are in ")[2].strip(), "record.json").read_text())
    default_row, _ = record["rows"]
    assert [each["miou"]["value"] > 85 for each in default_row["sets"].values()] == [True, True]
    assert "torch" in record["environment"]["versions"] and "0.5" in record["tolerance"]


def test_mask_is_invariant_to_bit_depth():
    save_image("a.png", EXAMPLE)
    save_image("mask.png", EXAMPLE_LABELS > 0)
    pixels, labels = make_scene(SIZE_HW, 2, 70, 2)
    copies = {
        "8-bit": pixels,
        "12-bit-shifted": pixels.astype(np.uint16) << 4,
        "12-bit-scaled": (pixels * (4095 / 255)).round().astype(np.uint16),
        "float": pixels / np.float32(255),
    }
    for name, values in copies.items():
        tifffile.imwrite(prepare_path(f"in/{name}.tif"), values, photometric="rgb")

    assert run_commands("masklike segment in --example a.png mask.png -o out") == [0]
    assert compute_iou(load_image("out/masks/8-bit.png") > 0, labels > 0) > 0.85
    assert len({Path(f"out/masks/{name}.png").read_bytes() for name in copies}) == 1
