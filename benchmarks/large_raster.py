"""Measure the peak memory of segmenting and exporting a large GeoTIFF, and count its known objects.

Run on Linux: python benchmarks/large_raster.py DIRECTORY [--side 20000] [--diameter 64] [segment flags]
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import rasterio
import rasterio.features
from scipy.ndimage import center_of_mass
from scipy.spatial import KDTree

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from geo_samples import NORTH_UP, UTM
from scenes import make_scene

SCENE_SIDE = 1000
FORMATS = ("geotiff", "geotiff-instances", "geojson", "qupath", "measurements", "masks", "instances")


def write_inputs(directory, side, diameter):
    """Repeat a scene over a 16-bit raster whose last square is nodata. Return the objects' (N, 2) centers."""
    pixels, labels = make_scene((SCENE_SIDE,) * 2, round((400 / diameter) ** 2), diameter, 0)
    planes = np.moveaxis(pixels, 2, 0).astype(np.uint16) * 13 + 200
    centers = np.array(center_of_mass(labels > 0, labels, range(1, labels.max() + 1)))[:, ::-1] + 0.5
    corners = [(x, y) for y in range(0, side, SCENE_SIDE) for x in range(0, side, SCENE_SIDE)][:-1]
    if not (directory / "raster.tif").exists():
        profile = {"nodata": 0, "tiled": True, "photometric": "rgb", "bigtiff": True}
        with (
            rasterio.Env(GDAL_CACHEMAX=128 << 20),
            rasterio.open(
                directory / "raster.tif", "w", "GTiff", side, side, 3, UTM, NORTH_UP, "uint16", **profile
            ) as dataset,
        ):
            for corner in corners:
                dataset.write(planes, window=rasterio.windows.Window(*corner, SCENE_SIDE, SCENE_SIDE))
    shapes = [shape for shape, _ in rasterio.features.shapes(labels, labels > 0, transform=NORTH_UP)]
    (directory / "example.geojson").write_text(json.dumps(shapes))
    return np.concatenate([centers + corner for corner in corners])


def measure_command(*words):
    argv = [sys.executable, "-m", "masklike", *map(str, words)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, argv, os.environ), 0)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{words[0]}: status {status}, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {cpu_seconds:.0f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--side", type=int, default=20_000)
    parser.add_argument("--diameter", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    directory = arguments.directory
    directory.mkdir(parents=True, exist_ok=True)
    centers = write_inputs(directory, arguments.side, arguments.diameter)
    raster, output = directory / "raster.tif", directory / "out"
    example = "--example", raster, directory / "example.geojson"
    measure_command("segment", raster, *example, "-o", output, "--overlays", "--export", *FORMATS, *flags)
    found = np.genfromtxt(output / "exports/measurements/objects.csv", delimiter=",", names=True)
    distances, indices = KDTree(centers).query(np.column_stack([found["centre_x"], found["centre_y"]]))
    counts = np.bincount(indices[distances < arguments.diameter / 2], minlength=len(centers))
    print(
        f"{len(centers):,} objects: {np.sum(counts == 1):,} found once, {np.sum(counts > 1):,} more often, "
        f"{np.sum(counts == 0):,} missed; {len(found) - counts.sum():,} false"
    )


if __name__ == "__main__":
    main()
