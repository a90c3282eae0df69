"""Check GeoJSON examples and the georeferenced exports against rasterio, pyogrio and shapely."""

import csv
import io
import json

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely
import tifffile
from export_samples import CLASSES, SIZE, make_complex_result, make_photo, read_files
from geo_samples import NORTH_UP, UTM, make_transform, write_geotiff, write_slide
from PIL import Image
from rasterio.transform import Affine

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import Example
from masklike.core.result import Result
from masklike.io import rle
from masklike.io.exports import Record, export, rasters
from masklike.io.geo import lazy_array, opening
from masklike.io.images import ReadOptions, read_image
from masklike.io.instance_labels import compact_labels, split_instances
from masklike.io.measurements import large_regions, measure_objects
from masklike.io.raster_examples import read_geojson_examples, resolve_raster_examples

RING = shapely.Point(20, 20).buffer(13.3).difference(shapely.Point(22, 19).buffer(5.1))
PAIR = shapely.MultiPolygon([shapely.box(36.2, 3.2, 44.9, 9.7), shapely.box(47.3, 30.1, 70, 35.8)])
CUSTOM_CRS = "+proj=laea +lat_0=33 +lon_0=-84 +x_0=700000 +y_0=3700000 +datum=WGS84"


def write_features(path, geometries, properties=None, encoding="utf-8", **members):
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": values}
        for geometry, values in zip(geometries, properties or [None] * len(geometries), strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features, **members}), encoding)
    return path


def read_labels(image, path, options=ReadOptions(), **keywords):
    (example,) = resolve_raster_examples([Example(image, path, **keywords)], options)
    return example.instance_labels


def make_random_result(generator):
    """Return noise, whose instances have holes and parts that touch at corners."""
    labels = generator.choice(4, SIZE, p=[0.2, 0.6, 0.1, 0.1])
    return Result(SIZE, {"ring": 1.0, "speck": 0.0}, tuple(split_instances(labels, "ring"))), labels


def create_classification(name):
    return {"objectType": "annotation", "classification": {"name": name, "color": [200, 0, 0]}}


@pytest.mark.parametrize(
    "crs", [None, "urn:ogc:def:crs:OGC:1.3:CRS84", "urn:ogc:def:crs:EPSG::3857", UTM, "omitted"]
)
@pytest.mark.parametrize("seed", range(3))
def test_polygons_land_on_their_pixels_from_any_crs(tmp_path, crs, seed):
    transform = make_transform(np.random.default_rng(seed))
    image = write_geotiff(tmp_path / "a.tif", make_photo(), transform)
    world = [shapely.affinity.affine_transform(x, transform.to_shapely()) for x in (RING, PAIR)]
    target = {None: "EPSG:4326", "omitted": UTM}.get(crs, crs)
    geometries = [shapely.geometry.shape(rasterio.warp.transform_geom(UTM, target, x)) for x in world]
    members = {} if crs in (None, "omitted") else {"crs": {"type": "name", "properties": {"name": crs}}}
    labels = read_labels(image, write_features(tmp_path / "a.geojson", geometries, **members))
    rows, columns = np.indices(SIZE) + 0.5
    assert np.array_equal(
        labels, shapely.contains_xy(RING, columns, rows) + 2 * shapely.contains_xy(PAIR, columns, rows)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_qupath_classes_at_a_lower_level(tmp_path, encoding):
    slide, options = write_slide(tmp_path / "a.svs", make_photo((131, 203))), ReadOptions(level=2)
    boxes = [shapely.box(8, 8, 40, 24), shapely.box(40, 8, 60, 24), shapely.box(160, 100, 200, 120)]
    regions = [shapely.box(0, 0, 200, 130), shapely.box(0, 0, 99, 99), shapely.Point(5, 5)]
    properties = [
        *map(create_classification, ["Tumor", "Tumor", "Stroma", "Region*"]),
        {"objectType": "annotation"},
        None,
    ]
    path = write_features(tmp_path / "a.geojson", boxes + regions, properties, encoding)
    with pytest.warns(MasklikeWarning, match="Skipped 1 of the features"):
        tumor, stroma = resolve_raster_examples(read_geojson_examples(slide, path, options), options)
        with pytest.raises(InputError, match=r"no class 'object'.*'Tumor', 'Stroma'"):
            read_labels(slide, path, options)
    assert (tumor.class_name, stroma.class_name, tumor.class_definitions[0].color) == (
        "Tumor",
        "Stroma",
        "#c80000",
    )
    assert (tumor.instance_labels[2:6, 2:10] == 1).all() and (tumor.instance_labels[2:6, 10:15] == 2).all()
    assert stroma.instance_labels[25:30, 40:50].all() and stroma.instance_labels.sum() == 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "malformed"),
        ("5", "malformed"),
        ('{"type": "Point", "coordinates": [1, 2]}', "no polygon"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [1, NaN], [1, 1]]]}', "not a number"),
        (
            '{"type": "Polygon", "coordinates": [[[33.6, -84], [33.7, -84], [33.7, -85]]]}',
            "EPSG:4326|reprojected",
        ),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [0, 1e300], [1, 1]]]}', "covers a pixel"),
        (
            '{"type": "Polygon", "coordinates": [[[0, 0], [0, 1], [1, 1]]], '
            '"crs": {"properties": {"name": "a.prj"}}}',
            "not an EPSG code",
        ),
    ],
)
def test_bad_geojson_is_a_one_line_error(tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=rf"^Cannot read .*a\.geojson: .*({message}).*$"):
        read_labels(write_geotiff(tmp_path / "a.tif", make_photo()), tmp_path / "a.geojson")


def test_a_classified_file_is_never_read_as_another_class(tmp_path):
    path = write_features(tmp_path / "a.geojson", [RING], [create_classification("Stroma")])
    assert read_labels(make_photo(), path).any()
    with pytest.raises(InputError, match=r"no class 'Tumor'.*'Stroma'"):
        read_labels(make_photo(), path, class_name="Tumor")


def test_examples_on_a_large_raster_become_tight_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "LARGE_PIXELS", 1000)
    values, corners = np.full((1500, 2500), 9, np.uint8), [(30, 40), (60, 50), (2300, 1400)]
    for x, y in corners:
        values[y : y + 10, x : x + 10] = 200
    image = write_geotiff(tmp_path / "a.tif", values)
    boxes = [shapely.box(x, y, x + 10, y + 10) for x, y in corners]
    path = write_features(tmp_path / "a.geojson", boxes, [create_classification("a")] * 3)
    prompt = Example(image, box=(2300, 1400, 2310, 1410))
    prompt, *windows = resolve_raster_examples([Example(image, path), prompt], ReadOptions())
    assert [window.instance_labels.max() for window in windows] == [2, 1]
    for window in windows:
        pixels = read_image(window.image).pixels[..., 0]
        assert pixels.shape == (128, 128) and np.array_equal(pixels == 200, window.instance_labels > 0)
    left, top, right, bottom = map(int, prompt.box)
    assert (read_image(prompt.image).pixels[top:bottom, left:right] == 200).all()


@pytest.mark.parametrize(("seed", "crs"), list(enumerate([UTM, UTM, UTM, CUSTOM_CRS, "EPSG:4326"])))
def test_exports_have_the_sources_world_coordinates(tmp_path, seed, crs):
    generator = np.random.default_rng(seed)
    transform = Affine(1e-5, 0, 5, 0, -1e-5, 52) if crs == "EPSG:4326" else make_transform(generator)
    source = write_geotiff(tmp_path / "a.tif", make_photo(), transform, crs)
    result, labels = make_random_result(generator)
    record = Record("a.tif", "a", source, result, read_image(source).spacing_xy_mm)
    for name in ("geotiff", "geotiff-instances", "geojson", "measurements"):
        assert not export(name, [record], CLASSES, tmp_path / name).losses
    for name, expected in (("geotiff", labels > 0), ("geotiff-instances", labels)):
        with rasterio.open(tmp_path / name / "a.tif") as output, rasterio.open(source) as original:
            assert (output.crs, output.transform) == (original.crs, original.transform)
            assert np.array_equal(output.read(1), expected)
    metadata, _, geometries, _ = pyogrio.raw.read(tmp_path / "geojson/a.geojson")
    polygons = shapely.from_wkb(geometries)
    assert rasterio.crs.CRS.from_user_input(metadata["crs"]) == rasterio.crs.CRS.from_user_input(crs)
    assert shapely.is_valid(polygons).all() and all(x.exterior.is_ccw for x in shapely.get_parts(polygons))
    assert np.array_equal(
        rasterio.features.rasterize(zip(polygons, (1, 2, 3), strict=True), SIZE, transform=transform), labels
    )
    rows = csv.DictReader((tmp_path / "measurements/objects.csv").read_text().splitlines())
    for row, polygon in zip(rows, polygons, strict=True):
        centroid = shapely.Point(float(row["world_x"]), float(row["world_y"]))
        assert centroid.distance(polygon.centroid) < 0.05 * abs(transform.determinant) ** 0.5
        assert crs == "EPSG:4326" or float(row["area_m2"]) == pytest.approx(polygon.area, rel=1e-4)
    assert np.array_equal(read_labels(source, tmp_path / "geojson/a.geojson"), labels)


def test_geotiff_export_masks_the_sources_nodata(tmp_path):
    values = np.ones(SIZE, np.int16)
    values[:, 30:38] = -1
    record = Record("a.tif", "a", write_geotiff(tmp_path / "a.tif", values, nodata=-1), make_complex_result())
    export("geotiff", [record], CLASSES, tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as dataset:
        assert dataset.transform == NORTH_UP and np.array_equal(dataset.dataset_mask() > 0, values > 0)


def test_qupath_export_is_in_level_0_pixels_and_reads_back(tmp_path):
    slide, options = write_slide(tmp_path / "a.svs", make_photo((163, 227))), ReadOptions(level=2)
    result, labels = make_random_result(np.random.default_rng(0))
    export("qupath", [Record("a.svs", "a", slide, result)], CLASSES, tmp_path / "out", options)
    features = json.loads((tmp_path / "out/a.geojson").read_text())["features"]
    polygons = [
        (shapely.geometry.shape(x["geometry"]), x["properties"]["measurements"]["object"]) for x in features
    ]
    assert np.array_equal(rasterio.features.rasterize(polygons, (160, 224)), labels.repeat(4, 0).repeat(4, 1))
    assert features[0]["properties"]["classification"] == {"name": "ring", "color": [0, 200, 255]}
    assert np.array_equal(
        compact_labels(read_labels(slide, tmp_path / "out/a.geojson", options)), compact_labels(labels)
    )


@pytest.mark.parametrize("name", ["masks", "class-masks", "instances", "cutouts", "measurements", "coco"])
def test_streamed_exports_equal_those_from_memory(tmp_path, monkeypatch, name):
    pixels = np.random.default_rng(0).integers(0, 255, (300, SIZE[1], 3), np.uint8)
    instances = split_instances(np.arange(300)[:, None] // 70 * (pixels[..., 0] > 99), "speck")
    result = Result((300, SIZE[1]), dict.fromkeys(CLASSES, 1.0), tuple(instances)[::-1])

    def export_contents(directory):
        record = Record("a.tif", "a", write_geotiff(tmp_path / f"{directory}.tif", pixels), result)
        export(name, [record], CLASSES, tmp_path / directory)
        images = {
            path: Image.open(io.BytesIO(data))
            for path, data in read_files(tmp_path / directory).items()
            if path.endswith(".png")
        }
        return read_files(tmp_path / directory) | {
            path: (x.mode, x.size, x.tobytes()) for path, x in images.items()
        }

    expected = export_contents("whole")
    monkeypatch.setattr(opening, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(rasters, "STREAMED_PIXELS", 1000)
    monkeypatch.setattr(lazy_array, "_CACHED_SAMPLES", 150 * 3 * SIZE[1])
    assert export_contents("streamed") == expected


@pytest.mark.parametrize("seed", range(5))
def test_objects_are_measured_and_encoded_in_strips_as_they_are_whole(monkeypatch, seed):
    generator = np.random.default_rng(seed)
    result, values = make_random_result(generator)[0], generator.integers(0, 999, (*SIZE, 2))

    def describe_objects():
        codes = [rle.encode_coco(instance.crop) for instance in result.instances]
        rows = measure_objects(result, values, (1.0, 2.5))
        return [cell for row in rows for cell in row.values() if isinstance(cell, int | float)], codes

    expected_cells, expected_codes = describe_objects()
    monkeypatch.setattr(large_regions, "STRIP_PIXELS", (4 + 3 * seed) * SIZE[1])
    monkeypatch.setattr(rle, "_STRIP_PIXELS", 100)
    cells, codes = describe_objects()
    assert codes == expected_codes and cells == pytest.approx(expected_cells, rel=1e-5)


def test_tiff_strips_equal_the_labels():
    labels = np.random.default_rng(0).integers(0, 70_000, (600, 9), np.uint32)
    data = rasters.encode_tiff_strips(np.split(labels, [256, 512]), labels.shape)
    assert np.array_equal(tifffile.imread(io.BytesIO(data)), labels)


@pytest.mark.parametrize(
    ("name", "world_name"),
    [("a.tif", "a.tfw"), ("a.tiff", "a.tiffw"), ("a.JPG", "a.JGW"), ("a.jpeg", "a.jgw"), ("a.png", "a.wld")],
)
def test_a_world_file_is_never_replaced_by_pixel_coordinates(tmp_path, name, world_name):
    Image.new("RGB", SIZE[::-1]).save(image := tmp_path / name)
    (tmp_path / world_name).write_text("0.5\n0\n0\n-0.5\n0.25\n47.75\n")
    records, message = [Record(name, "a", image, make_complex_result())], f"(?i){world_name}.*gdal_translate"
    for format_name in ("geojson", "geotiff", "geotiff-instances"):
        with pytest.raises(InputError, match=message):
            export(format_name, records, CLASSES, tmp_path / format_name)
    with pytest.raises(InputError, match=message):
        read_labels(image, write_features(tmp_path / "a.geojson", [RING]))
    assert read_labels(
        image, write_features(tmp_path / "b.geojson", [RING], [create_classification("ring")])
    ).any()
    assert export("qupath", records, CLASSES, tmp_path / "qupath").images == 1


def test_an_embedded_georeference_takes_precedence_over_a_world_file(tmp_path):
    image = write_geotiff(tmp_path / "a.tif", np.ones(SIZE, np.uint8))
    (tmp_path / "a.tfw").write_text("0.5\n0\n0\n-0.5\n0.25\n47.75\n")
    export("geotiff", [Record("a.tif", "a", image, make_complex_result())], CLASSES, tmp_path / "out")
    with rasterio.open(tmp_path / "out/a.tif") as actual, rasterio.open(image) as expected:
        assert actual.transform == expected.transform == NORTH_UP
