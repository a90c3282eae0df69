"""Write each image's instances as GeoJSON polygons: in the source's coordinates, or for QuPath."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from masklike.core.result import Instance
from masklike.io.exports.geotiff import NO_GEOREFERENCE_LOSS
from masklike.io.exports.job import ExportJob, encode_json, round_score
from masklike.io.exports.source_images import locate_record, locate_record_in_world
from masklike.io.geo import Georeference
from masklike.io.geo.gdal import import_rasterio
from masklike.io.geo.georeference import WGS84


def write_geojson(job: ExportJob) -> None:
    """Write one feature collection per image, in the coordinate system of its source."""
    with import_rasterio("The geojson export").Env():
        for record, (raster,) in job.iter_loaded(lambda each: (locate_record_in_world(each, job.reading),)):
            factor_x, factor_y = raster.downsampling_xy if raster else (1, 1)
            if not (georeference := raster.georeference if raster else None):
                job.record_loss(NO_GEOREFERENCE_LOSS)
                georeference = Georeference((factor_x, 0, 0, 0, factor_y, 0))
            pixel_area_m2 = np.prod(record.spacing_xy_mm) / 1e6 if record.spacing_xy_mm else None
            features = (
                _make_feature(
                    instance, georeference.to_world, _describe_object(instance, number, pixel_area_m2)
                )
                for number, instance in enumerate(record.result.instances, 1)
            )
            _write_collection(job, record.stem, features, _describe_crs(georeference))


def write_qupath(job: ExportJob) -> None:
    """Write one feature collection per image, of classified detections in level 0 pixel coordinates."""
    with import_rasterio("The qupath export").Env():
        for record, (raster,) in job.iter_loaded(lambda record: (locate_record(record, job.reading),)):
            factor_x, factor_y = raster.downsampling_xy if raster else (1, 1)
            to_level_0 = Georeference((factor_x, 0, 0, 0, factor_y, 0)).to_world
            features = (
                _make_feature(
                    instance,
                    to_level_0,
                    _describe_detection(instance, number, job.colors[instance.class_name]),
                )
                for number, instance in enumerate(record.result.instances, 1)
            )
            _write_collection(job, record.stem, features, {})


def _describe_object(instance: Instance, number: int, pixel_area_m2: float | None) -> dict[str, Any]:
    area = instance.area
    return {
        "object": number,
        "class": instance.class_name,
        "score": round_score(instance.score),
        "area_px": area,
        "area_m2": pixel_area_m2 and float(f"{area * pixel_area_m2:.9g}"),
    }


def _describe_detection(instance: Instance, number: int, color: str) -> dict[str, Any]:
    return {
        "objectType": "detection",
        "classification": {"name": instance.class_name, "color": list(bytes.fromhex(color[1:]))},
        "measurements": {"object": number, "score": round_score(instance.score)},
    }


def _describe_crs(georeference: Georeference) -> dict[str, Any]:
    """Return the `crs` member of GeoJSON 2008, which GDAL and QGIS read. WGS 84 is the default."""
    if not georeference.crs_wkt or georeference.crs_name == WGS84:
        return {}
    code = georeference.crs_name.replace(":", "::")
    name = f"urn:ogc:def:crs:{code}" if code else georeference.crs_wkt
    return {"crs": {"type": "name", "properties": {"name": name}}}


def _write_collection(
    job: ExportJob, stem: str, features: Iterable[dict[str, Any]], members: dict[str, Any]
) -> None:
    with job.output.open(f"{stem}.geojson") as file:
        file.write(encode_json({"type": "FeatureCollection", **members})[:-1] + b',"features":[')
        for index, feature in enumerate(features):
            file.write((b",\n" if index else b"\n") + encode_json(feature))
        file.write(b"\n]}\n")


def _make_feature(
    instance: Instance, convert_points: Callable[[np.ndarray], np.ndarray], properties: dict[str, Any]
) -> dict[str, Any]:
    """Trace valid polygons along pixel edges. Outer rings are counterclockwise, as RFC 7946 requires."""
    from rasterio.features import shapes

    polygons = []
    for shape, value in shapes(np.ascontiguousarray(instance.crop).view(np.uint8)):
        if value:
            rings = [convert_points(np.add(ring, instance.box[:2])) for ring in shape["coordinates"]]
            polygons.append([_orient_ring(ring, is_outer=index == 0) for index, ring in enumerate(rings)])
    geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": polygons}
    if len(polygons) == 1:
        geometry = {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _orient_ring(ring: np.ndarray, *, is_outer: bool) -> np.ndarray:
    x, y = (ring - ring[0]).T
    return ring if (x[:-1] @ y[1:] > x[1:] @ y[:-1]) == is_outer else ring[::-1]
