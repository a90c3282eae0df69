"""Read GeoTIFF files and pyramidal slides window by window, with their nodata and their coordinates."""

from masklike.io.geo.georeference import Georeference
from masklike.io.geo.opening import open_tiff_raster
from masklike.io.geo.raster import Raster, RasterWindow

__all__ = ["Georeference", "Raster", "RasterWindow", "open_tiff_raster"]
