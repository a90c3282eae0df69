"""Write class and instance labels as GeoTIFF, on the grid of each source."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from masklike.io.decoders import translate_read_errors
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.images import record_overlap_loss
from masklike.io.exports.job import ExportJob
from masklike.io.exports.rasters import iterate_label_strips
from masklike.io.exports.record import Record
from masklike.io.exports.source_images import locate_record_in_world
from masklike.io.geo.gdal import import_rasterio
from masklike.io.images import describe_source

_TILE_SIDE = 256
_CACHE_BYTES = 64 << 20  # GDAL's default is 5% of the computer's memory.
NO_GEOREFERENCE_LOSS = "the source has no georeference, so the output is in pixel coordinates."


def write_geotiff(job: ExportJob) -> None:
    """Write one raster of class ids per image, and a table of the ids."""
    rasterio = import_rasterio("The geotiff export")
    class_ids = job.get_class_ids(1, range(1, 1 << 16))
    rows = [("value", "class"), *((class_id, name) for name, class_id in class_ids.items())]
    job.output.write("classes.csv", b"".join(map(encode_csv_row, rows)))
    colors = {0: (0, 0, 0)} | {i: tuple(bytes.fromhex(job.colors[name][1:])) for name, i in class_ids.items()}
    dtype = np.min_scalar_type(max(colors))

    def encode_record(record: Record) -> bytes:
        values = [class_ids[instance.class_name] for instance in record.result.instances]
        return _encode_labels(rasterio, job, record, values, dtype, colors)

    for record, data in job.iter_loaded(encode_record):
        job.output.write(f"{record.stem}.tif", data)
        record_overlap_loss(job, record.result, has_instance_labels=False)


def write_geotiff_instances(job: ExportJob) -> None:
    """Write one raster of object numbers per image."""
    rasterio = import_rasterio("The geotiff-instances export")

    def encode_record(record: Record) -> bytes:
        values = range(1, len(record.result.instances) + 1)
        dtype = np.promote_types(np.min_scalar_type(len(values)), np.uint16)
        return _encode_labels(rasterio, job, record, values, dtype)

    for record, data in job.iter_loaded(encode_record):
        job.output.write(f"{record.stem}.tif", data)
        record_overlap_loss(job, record.result)


def _encode_labels(
    rasterio: Any,
    job: ExportJob,
    record: Record,
    values: Sequence[int],
    dtype: np.dtype,
    colors: Mapping[int, tuple[int, ...]] | None = None,
) -> bytes:
    """Encode a tiled GeoTIFF whose internal mask marks the source's nodata."""
    raster, result = locate_record_in_world(record, job.reading), record.result
    height, width = result.size_hw
    profile = {"driver": "GTiff", "height": height, "width": width, "count": 1, "dtype": dtype}
    profile |= {
        "tiled": True,
        "blockxsize": _TILE_SIDE,
        "blockysize": _TILE_SIDE,
        "compress": "deflate",
        "zlevel": 1,
    }
    if georeference := raster.georeference if raster else None:
        profile |= {
            "transform": rasterio.Affine(*georeference.transform),
            "crs": georeference.crs_wkt or None,
        }
    else:
        job.record_loss(NO_GEOREFERENCE_LOSS)
    settings = {"GDAL_CACHEMAX": _CACHE_BYTES, "GDAL_TIFF_INTERNAL_MASK": True, "GDAL_PAM_ENABLED": False}
    with rasterio.Env(**settings), rasterio.MemoryFile() as file:
        with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
            dataset = file.open(**profile)
        with dataset:
            if colors:
                dataset.write_colormap(1, colors)
            for index, strip in enumerate(iterate_label_strips(result, values, dtype, _TILE_SIDE)):
                top, bottom = index * _TILE_SIDE, index * _TILE_SIDE + len(strip)
                window = rasterio.windows.Window(0, top, width, bottom - top)
                dataset.write(strip, 1, window=window)
                if raster and raster.may_have_nodata:
                    # A user's edit can lie on nodata, and must stay visible.
                    with translate_read_errors(describe_source(record.source)):
                        is_valid = ~raster.read_nodata_mask((0, top, width, bottom)) | (strip > 0)
                    dataset.write_mask(is_valid.view(np.uint8) * np.uint8(255), window=window)
        return bytes(file.read())
