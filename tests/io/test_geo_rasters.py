"""Read GeoTIFF files and slides: windows, bands, levels, nodata and pixel sizes."""

import http.server
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import rasterio
import tifffile
from geo_samples import NORTH_UP, UTM, make_transform, write_geotiff, write_slide
from rasterio.transform import Affine

from masklike.core.errors import InputError, MasklikeWarning
from masklike.io.geo import gdal, opening
from masklike.io.geo import raster as raster_module
from masklike.io.images import Frame, ReadOptions, open_raster, read_channel_values, read_image

PIXELS = np.random.default_rng(0).integers(1, 255, (131, 203, 3), np.uint8)
RAMP = (1000 + 10 * np.arange(131)[:, None] + np.arange(203)).astype(np.uint16)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(opening, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(raster_module, "STRIP_PIXELS", 3000)


def draw_box(generator, size_hw):
    (top, bottom), (left, right) = (
        np.sort(generator.choice(n + 1, 2, replace=False)).tolist() for n in size_hw
    )
    return left, top, right, bottom


@pytest.mark.parametrize(
    "layout",
    [
        {"tile": (32, 48), "compression": "zlib", "predictor": True},
        {"tile": (16, 16)},
        {"rowsperstrip": 7, "compression": "lzw"},
        {"byteorder": ">"},
        {"tile": (32, 32), "planarconfig": "separate"},
        {"planarconfig": "separate"},
    ],
)
def test_windows_equal_slices_in_every_layout(tmp_path, small_limits, layout):
    values, generator = PIXELS.astype(np.uint16) * 257, np.random.default_rng(1)
    stored = np.moveaxis(values, 2, 0) if "planarconfig" in layout else values
    tifffile.imwrite(
        tmp_path / "a.tif", stored, photometric="rgb", extratags=[(42113, "s", 0, "0")], **layout
    )
    for path in (tmp_path / "a.tif", write_geotiff(tmp_path / "b.tif", values, photometric="rgb")):
        raster = open_raster(path)
        for left, top, right, bottom in (draw_box(generator, raster.size_hw) for _ in range(5)):
            pixels, nodata = raster.read_pixels((left, top, right, bottom))
            assert np.array_equal(pixels, PIXELS[top:bottom, left:right]) and nodata is None


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("int16", -32768), ("float32", np.nan)])
def test_one_intensity_window_without_nodata_serves_all_windows(tmp_path, small_limits, dtype, nodata):
    values = RAMP.astype(dtype)
    values[:, :60] = nodata
    raster = open_raster(write_geotiff(tmp_path / "a.tif", values, nodata=nodata))
    whole, mask = raster.read_pixels(raster.box)
    assert raster.is_large and mask[:, :60].all() and not mask[:, 60:].any() and not whole[:, :60].any()
    assert np.abs(whole[:, 60:] - read_image(RAMP[:, 60:]).pixels.astype(int)).max() <= 2
    assert np.array_equal(raster.read_pixels((100, 90, 140, 120))[0], whole[90:120, 100:140])
    assert np.isnan(raster.read_values((50, 0, 70, 1))).sum() == 10


@pytest.mark.parametrize("kind", ["value", "mask", "alpha"])
def test_nodata_mask_equals_gdals(tmp_path, kind):
    is_valid, path = PIXELS[..., 0] > 60, tmp_path / "a.tif"
    if kind == "alpha":
        write_geotiff(path, np.dstack([PIXELS, is_valid * np.uint8(255)]), photometric="rgb", alpha="yes")
    elif kind == "value":
        write_geotiff(path, PIXELS * is_valid[..., None] * np.uint8([1, 1, 0]), nodata=0)
    else:
        with rasterio.open(write_geotiff(path, PIXELS), "r+") as dataset:
            dataset.write_mask(is_valid)
    with rasterio.open(path) as dataset:
        expected = dataset.dataset_mask() == 0
    raster = open_raster(path)
    assert expected.any() and np.array_equal(raster.read_nodata_mask(raster.box), expected)


def test_bands_are_numbered_from_one(tmp_path):
    values = np.dstack([PIXELS, PIXELS // 2, PIXELS // 3])
    path = write_geotiff(tmp_path / "a.tif", values)
    tifffile.imwrite(plain := tmp_path / "b.tif", values, photometric="minisblack", planarconfig="contig")
    for source in (path, plain):
        assert np.array_equal(read_image(source, ReadOptions(bands=[9, 4, 1])).pixels, values[..., [8, 3, 0]])
        assert np.array_equal(read_image(source, ReadOptions(bands=[5])).pixels, values[..., [4, 4, 4]])
        with pytest.raises(InputError, match=r"from 1 to 9 with --bands"):
            read_image(source, ReadOptions(bands=[10]))
    with pytest.warns(MasklikeWarning, match="9 bands.*--bands"):
        assert np.array_equal(read_image(path).pixels, PIXELS)
    assert np.array_equal(read_channel_values(path, ReadOptions(bands=[2])), values)
    for bands in ([0, 1, 2], [1, 2, 3, 4], []):
        with pytest.raises(InputError, match="--bands"):
            ReadOptions(bands=bands)


def test_color_interpretation_selects_the_default_bands(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.dstack([PIXELS[..., ::-1], PIXELS]), photometric="minisblack")
    with rasterio.open(path, "r+") as dataset:
        names = ("blue", "green", "red", *["undefined"] * 3)
        dataset.colorinterp = [rasterio.enums.ColorInterp[name] for name in names]
    assert np.array_equal(read_image(path).pixels, PIXELS)


@pytest.mark.parametrize(
    ("crs", "transform", "expected_m"),
    [
        (UTM, NORTH_UP @ Affine.rotation(30) @ Affine.scale(1, 4), (0.5, 2)),
        ("EPSG:2263", Affine(1, 0, 1e6, 0, -1, 2e5), (0.3048006, 0.3048006)),  # US survey feet.
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), (0.558000, 1.114123)),
        ("EPSG:3857", Affine(1, 0, 0, 0, -1, 8_399_738), (0.501260, 0.500417)),  # At 60 degrees north.
        ('LOCAL_CS["site",UNIT["metre",1]]', NORTH_UP, (0.5, 0.5)),
        ("EPSG:4326", Affine(0.5, 0, 0, 0, -0.5, 70), None),
        (None, NORTH_UP, None),
    ],
)
def test_pixel_size_is_a_ground_distance(tmp_path, crs, transform, expected_m):
    spacing = read_image(write_geotiff(tmp_path / "a.tif", PIXELS, transform, crs)).spacing_xy_mm
    assert spacing == (expected_m and pytest.approx(1000 * np.array(expected_m), rel=1e-4))


@pytest.mark.parametrize("seed", range(4))
def test_overview_level_matches_rasterio(tmp_path, seed):
    path = write_geotiff(tmp_path / "a.tif", PIXELS, make_transform(np.random.default_rng(seed)))
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4])
    options = ReadOptions(level=2)
    with rasterio.open(path, overview_level=1) as dataset:
        assert np.array_equal(read_image(path, options).pixels, np.moveaxis(dataset.read(), 0, 2))
        corner = open_raster(path, options).georeference.to_world(np.array([[40, 30]]))[0]
        assert corner == pytest.approx(dataset.xy(30, 40, offset="ul"), abs=1e-6)


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif"])
def test_slide_levels(tmp_path, name):
    path = write_slide(tmp_path / name, PIXELS)
    image = read_image(path, ReadOptions(level=2))
    assert np.array_equal(image.pixels, PIXELS[:128:4, :200:4])
    assert image.spacing_xy_mm == pytest.approx((0.001, 0.001))
    with pytest.raises(InputError, match=r"3 levels.*--level"):
        read_image(path, ReadOptions(level=3))


@pytest.mark.parametrize("compression", ["jpeg", "jpeg2000"])
def test_lossy_slide_equals_tifffile(tmp_path, small_limits, compression):
    path = write_slide(tmp_path / "a.svs", PIXELS, compression=compression)
    assert np.array_equal(read_image(path).pixels, tifffile.imread(path))


def test_level_of_a_multichannel_stack(tmp_path):
    stack = np.stack([np.moveaxis(PIXELS, 2, 0), 255 - np.moveaxis(PIXELS, 2, 0)])
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        file.write(stack, subifds=1, photometric="minisblack", metadata={"axes": "ZCYX"})
        file.write(stack[..., ::2, ::2], subfiletype=1, photometric="minisblack")
    pixels = read_image(Frame(path, 1), ReadOptions(level=1, bands=(3, 2, 1))).pixels
    assert np.array_equal(pixels, 255 - PIXELS[::2, ::2, ::-1])


def test_oversized_slide_names_a_level_that_fits(tmp_path, small_limits):
    with pytest.raises(InputError, match=r"203x131.*--level.* to 1 \(101x65\)"):
        read_image(write_slide(tmp_path / "a.svs", PIXELS), ReadOptions(max_pixels=2000))


def test_truncated_geotiff_is_an_error(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", PIXELS)
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_without_rasterio_pixels_are_read_with_a_warning(tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", PIXELS)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.warns(MasklikeWarning, match=r'pip install ".\[geo\]"'):
        image = read_image(path)
    assert np.array_equal(image.pixels, PIXELS) and image.spacing_xy_mm is None


@pytest.fixture
def mock_server():
    """Yield the URL of a local server, and the paths that it was asked for."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):  # Called for every request, although no method is implemented.
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_gdal_opens_nothing_but_the_input(tmp_path, mock_server):
    url, requests = mock_server
    source = f"<SimpleSource><SourceFilename>/vsicurl/{url}/a.tif</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    vrt = f'<VRTDataset rasterXSize="203" rasterYSize="131">{band}</VRTDataset>'
    paths = [write_geotiff(tmp_path / name, PIXELS, nodata=0) for name in ("sidecars.tif", "tagged.tif")]
    with rasterio.open(paths[1], "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"/vsicurl/{url}/overview.tif")
    for name in ("virtual.tif", "sidecars.tif.ovr", "sidecars.tif.msk"):
        (tmp_path / name).write_text(vrt)
    (tmp_path / "sidecars.tif.aux.xml").write_text(
        "<PAMDataset><GeoTransform>0,9,0,0,0,-9</GeoTransform></PAMDataset>"
    )
    for path in paths:
        image = read_image(path, ReadOptions(level=1))
        assert np.array_equal(image.pixels, PIXELS) and image.spacing_xy_mm == (500, 500)
    with pytest.raises(InputError):
        read_image(tmp_path / "virtual.tif")
    with pytest.raises(InputError, match="grid file"):
        gdal.transform_points(f"+proj=longlat +ellps=GRS80 +nadgrids={url}/grid.tif", UTM, np.zeros((1, 2)))
    assert not requests


def test_proj_downloads_no_grid(mock_server):
    url, requests = mock_server
    script = (
        "import numpy, rasterio.warp; from masklike.io.geo.gdal import transform_points;"
        "rasterio.warp.transform('EPSG:4326', 'EPSG:3857', [0], [0]);"  # PROJ reads its configuration.
        "print(transform_points('EPSG:4326', 'EPSG:27700', numpy.array([[-1.0, 52.0]])).round(-2))"
    )
    environment = os.environ | {"PROJ_NETWORK": "ON", "PROJ_NETWORK_ENDPOINT": url}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "468700" in output and not requests
