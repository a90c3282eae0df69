"""Call GDAL and PROJ through rasterio, without access to the network or to any file but the input."""

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from masklike.core.errors import InputError, import_extra
from masklike.io.geo.tiff_windows import Box

# Without these, GDAL opens sidecar files (.aux.xml, .ovr, .msk, .tfw), and some may name any path or URL.
_CONFIGURATION = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
    "GDAL_GEOREF_SOURCES": "INTERNAL",
}
_FILE_PARAMETER = re.compile(r"PARAMETERFILE|grids?\s*=(?!@null\b)|(init|file|model)\s*=", re.IGNORECASE)


def import_rasterio(purpose: str = "A coordinate system") -> Any:
    """Import rasterio, and disable PROJ's grid downloads for the process: conda enables them by default."""
    if os.environ.get("PROJ_NETWORK") != "OFF":
        os.environ["PROJ_NETWORK"] = "OFF"
    rasterio = import_extra("rasterio", "geo", purpose)
    # PROJ may have read the variable already. rasterio has no binding for this function.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(import_module("rasterio._base").__file__).OSRSetPROJEnableNetwork(0)
    for name in ("features", "warp"):
        import_module(f"rasterio.{name}")
    return rasterio


@contextmanager
def open_dataset(path: Path) -> Iterator[Any]:
    """Open an absolute local path with the GeoTIFF driver only, which excludes VRT and other indirections."""
    rasterio = import_rasterio()
    with rasterio.Env(**_CONFIGURATION), rasterio.open(path, driver="GTiff") as dataset:
        yield dataset


def transform_points(source_crs: str, target_crs: str, points_xy: np.ndarray) -> np.ndarray:
    """Reproject (N, 2) points, easting or longitude first. Raise `InputError` if that is impossible."""
    rasterio = import_rasterio()
    try:
        with rasterio.Env(**_CONFIGURATION):
            source, target = map(rasterio.crs.CRS.from_user_input, (source_crs, target_crs))
            if source == target:
                return points_xy
            if any(_FILE_PARAMETER.search(crs.to_wkt(version="WKT2_2019")) for crs in (source, target)):
                raise ValueError("a coordinate system refers to a grid file")
            return np.column_stack(rasterio.warp.transform(source, target, *points_xy.T))
    except Exception as error:  # The classes of GDAL's errors are private.
        raise InputError(
            f"its coordinates cannot be reprojected ({' '.join(str(error).split())[:120]}). "
            "Save them in the raster's coordinate system."
        ) from error


@dataclass(frozen=True)
class GdalWindowReader:
    """Reads windows of a GeoTIFF's first page. Each read opens the file, which bounds GDAL's block cache."""

    path: Path
    dtype: np.dtype

    def read_samples(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        left, top, right, bottom = box
        with open_dataset(self.path) as dataset:
            planes = dataset.read([band + 1 for band in bands], window=((top, bottom), (left, right)))
        return np.ascontiguousarray(np.moveaxis(planes, 0, -1), self.dtype)
