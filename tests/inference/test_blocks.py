"""Segment large rasters block by block: one instance per object, no seams, and no nodata."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.features
import torch
from doc_examples import get_code_blocks, parse_commands, read_page
from geo_samples import NORTH_UP, write_geotiff, write_slide
from rasterio.transform import Affine
from scenes import make_scene

from masklike import Example, Segmenter
from masklike.cli import main
from masklike.core.segment_options import SegmentOptions
from masklike.inference import blocks
from masklike.inference.block_merging import compute_blocks, merge_blocks
from masklike.io.geo import opening
from masklike.io.images import open_raster
from masklike.io.instance_labels import (
    compact_labels,
    label_components,
    paint_instances,
    shift_instance,
    split_instances,
)
from masklike.methods.base import Method, Prediction, ScoreMaps
from masklike.methods.encoded_image import EncodedImage


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(opening, "LARGE_PIXELS", 100_000)


@dataclass(frozen=True, kw_only=True)
class BrightPixels(Method):
    """Segments what is bright, with the highest brightness as the presence."""

    min_score = 0.5

    def fit(self, references):
        return {}

    def score_image(self, image, state):
        brightness = torch.from_numpy(image.load_full_pixels()[..., 0] / np.float32(255))
        return ScoreMaps(float(brightness.max()), brightness, brightness)

    def predict_masks(self, image, scores, state):
        return Prediction(scores.similarity - scores.presence / 2, scores.presence)


def segment_bright_pixels(path, width=1.0, min_score=0.5, **options):
    networks, states = (SimpleNamespace(),) * 2, {"a": {"object_width": torch.tensor(width)}}
    return blocks.segment_blocks(
        BrightPixels(),
        open_raster(path),
        "a",
        states,
        SegmentOptions(**options),
        min_score,
        lambda pixels: EncodedImage.from_pixels(pixels, *networks),
    )


def draw_objects(generator, size_hw, count):
    """Return a mask of discs, and of lines and rings that are larger than a block."""
    canvas = np.zeros(size_hw, np.uint8)
    for index in range(count):
        first, second = (generator.random((2, 2)) * size_hw[::-1]).astype(int).tolist()
        if index < 2:
            cv2.line(canvas, first, second, 1, 3)
        else:
            cv2.circle(
                canvas,
                first,
                *((min(size_hw) // 4, 1, 3) if index < 4 else (int(generator.integers(2, 14)), 1, -1)),
            )
    return canvas.view(bool)


def predict_blocks(mask, side, perturb=lambda mask: mask):
    return [
        (block, shift_instance(instance, left, top, mask.shape))
        for block in compute_blocks(mask.shape, side)
        for left, top, right, bottom in [block.box]
        for instance in split_instances(label_components(perturb(mask[top:bottom, left:right])), "a")
    ]


@pytest.mark.parametrize("seed", range(20))
def test_merged_blocks_equal_the_whole_image(seed):
    generator = np.random.default_rng(seed)
    mask = draw_objects(generator, tuple(generator.integers(200, 700, 2).tolist()), 120)
    instances = merge_blocks(predict_blocks(mask, int(generator.integers(130, 260))), overlap=False)
    assert sum(instance.area for instance in instances) == mask.sum()
    assert np.array_equal(compact_labels(paint_instances(instances, mask.shape)), label_components(mask))


@pytest.mark.parametrize("seed", range(10))
def test_blocks_that_disagree_count_no_object_twice(seed):
    generator, canvas = np.random.default_rng(seed), np.zeros((900, 900), np.uint8)
    for center in np.indices((15, 15)).reshape(2, -1).T * 60 + 30 + generator.integers(-5, 6, (225, 2)):
        cv2.circle(canvas, center.tolist(), int(generator.integers(5, 22)), 1, -1)
    candidates = predict_blocks(
        canvas > 0, 320, lambda mask: np.roll(mask, generator.integers(-1, 2, 2), (0, 1))
    )
    candidates = [pair for pair in candidates if min(pair[1].crop.shape) > 1]  # What `roll` wrapped around.
    instances = merge_blocks(candidates, overlap=False)
    assert len(instances) == 225
    assert sum(each.area for each in instances) == np.count_nonzero(paint_instances(instances, canvas.shape))


def test_raster_has_no_seams_and_no_nodata(tmp_path):
    mask = draw_objects(np.random.default_rng(0), (1300, 2300), 300)
    with rasterio.open(write_geotiff(tmp_path / "a.tif", mask * np.uint8(255)), "r+") as dataset:
        dataset.write_mask(is_valid := np.broadcast_to(np.arange(2300) > 900, mask.shape).copy())
    scores, instances = segment_bright_pixels(tmp_path / "a.tif")
    assert scores == {"a": 1} and np.array_equal(
        compact_labels(paint_instances(instances, mask.shape)), label_components(mask & is_valid)
    )


def test_wide_objects_are_found_in_reduced_blocks(tmp_path):
    canvas = cv2.circle(np.zeros((700, 9001), np.uint8), (4500, 350), 330, 255, -1)
    for options in ({"width": 400.0}, {"object_size": 400}, {"tile": False}):
        _, (instance,) = segment_bright_pixels(write_geotiff(tmp_path / "a.tif", canvas), **options)
        assert np.count_nonzero(instance.mask != (canvas > 0)) < 0.01 * instance.area


def test_threshold_decides_only_whether_a_class_is_present(tmp_path):
    values = np.zeros((200, 2300), np.uint8)
    values[50:60, 50:60], values[50:60, 1100:1110], values[50:60, 2200:2210] = 250, 150, 100
    bright, dim = write_geotiff(tmp_path / "a.tif", values), write_geotiff(tmp_path / "b.tif", values // 3)
    assert [len(segment_bright_pixels(bright, min_score=x)[1]) for x in (0, 0.5, 0.9, 1)] == [2, 2, 2, 0]
    assert [len(segment_bright_pixels(dim, min_score=x)[1]) for x in (0, 0.5)] == [1, 0]


def test_small_raster_has_no_nodata_in_its_mask(tmp_path, tiny_segmenter):
    pixels, labels = make_scene((160, 160), 1, 50, 0)
    concept = tiny_segmenter.learn([Example(pixels, labels > 0)])
    pixels[::2] = 0
    result = tiny_segmenter.segment(write_geotiff(tmp_path / "a.tif", pixels, nodata=0), concept, min_score=0)
    assert result.mask[1::2].any() and not result.mask[::2].any()


def test_guide_examples_run(tmp_path, monkeypatch, tiny_flags, tiny_settings):
    monkeypatch.chdir(tmp_path)
    pixels, labels = make_scene((160, 160), 1, 50, 0)
    for directory, name, transform in (
        ("tiles", "buildings", NORTH_UP),
        ("slides", "nuclei", Affine.identity()),
    ):
        Path(directory).mkdir()
        shapes = [shape for shape, _ in rasterio.features.shapes(labels, labels > 0, transform=transform)]
        Path(f"{name}.geojson").write_text(json.dumps(shapes))
    write_geotiff("tiles/a.tif", pixels)
    write_slide(Path("slides/a.svs"), pixels)
    for argv in parse_commands("".join(get_code_blocks("docs/rasters.md", "sh"))):
        assert main(argv + tiny_flags * (argv[0] == "segment")) == 0
    for name in re.findall(r"`([\w-]+/exports/[^`]+)`", read_page("docs/rasters.md")):
        assert Path(name).is_file()
    namespace = {"create_segmenter": lambda _, **keywords: Segmenter.from_settings(tiny_settings, **keywords)}
    exec(
        get_code_blocks("docs/rasters.md", "python")[0].replace("Segmenter(", "create_segmenter("), namespace
    )
    assert namespace["result"].size_hw == (80, 80)


def test_command_runs_from_geojson_to_geotiff(tmp_path, monkeypatch, tiny_flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(blocks, "MAX_UNREDUCED_SIDE", 300)
    monkeypatch.setattr(blocks, "MIN_BLOCK_SIDE", 300)
    pixels, labels = make_scene((330, 400), 2, 60, 0)
    values = np.dstack([pixels, pixels]).astype(np.uint16) * 9
    values[:, :20] = 0
    write_geotiff("a.tif", values, nodata=0)
    shapes = rasterio.features.shapes(labels, labels > 0, transform=NORTH_UP)
    features = [
        {"type": "Feature", "geometry": shape, "properties": {"class": "coin"}} for shape, _ in shapes
    ]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    command = "segment a.tif --example a.tif a.geojson --bands 4,5,6 --min-score 0 --overlays -o out"
    assert main([*command.split(), "--max-pixels", "100000", *tiny_flags]) == 0
    assert main(["export", "out", "-f", "geotiff", "geojson", "measurements"]) == 0
    with rasterio.open("out/exports/geotiff/a.tif") as dataset:
        mask = dataset.read(1) > 0
        assert dataset.transform == NORTH_UP and mask.any() and not mask[:, :20].any()
    assert np.array_equal(mask, cv2.imread("out/masks/a.png", cv2.IMREAD_GRAYSCALE) > 0)
    assert '"class":"coin"' in (tmp_path / "out/exports/geojson/a.geojson").read_text()


@pytest.mark.parametrize(("pixel_scale", "expected_side"), [(1, 160), (0.5, 320)])
def test_blocks_of_an_anomaly_concept_cover_as_much_as_its_negatives(
    tmp_path, monkeypatch, tiny_segmenter, pixel_scale, expected_side
):
    normal = write_geotiff(tmp_path / "normal.tif", make_scene((160, 160), 0, 50, 0)[0])
    concept, sides = tiny_segmenter.learn([Example(normal, negative=True)]), []
    monkeypatch.setattr(
        blocks, "compute_blocks", lambda size_hw, x: sides.append(x) or compute_blocks(size_hw, x)
    )
    transform = NORTH_UP @ Affine.scale(pixel_scale)
    path = write_geotiff(tmp_path / "a.tif", make_scene((300, 400), 1, 50, 0)[0], transform)
    result = tiny_segmenter.segment(path, concept, min_score=0, object_size=20)
    assert sides == [expected_side] and result.instances_of("anomaly")
