"""Write GeoTIFF files and pyramidal slides with known coordinates."""

import numpy as np
import rasterio
import tifffile
from rasterio.transform import Affine

UTM = "EPSG:32616"
NORTH_UP = Affine(0.5, 0, 733_600, 0, -0.5, 3_725_100)


def write_geotiff(path, values, transform=NORTH_UP, crs=UTM, **profile):
    """Write (H, W) or (H, W, C) values with rasterio."""
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    count, height, width = planes.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, planes.dtype, **profile
    ) as dataset:
        dataset.write(planes)
    return path


def make_transform(generator):
    """Return a random rotated, anisotropic and possibly south-up transform near `NORTH_UP`."""
    width, height = generator.uniform(0.2, 3, 2) * (1, generator.choice([-1, 1]))
    origin = Affine.translation(NORTH_UP.c, NORTH_UP.f)
    return (
        origin
        @ Affine.rotation(generator.choice([0, generator.uniform(0, 360)]))
        @ Affine.scale(width, height)
    )


def write_slide(path, pixels, factors=(1, 2, 4), **options):
    """Write an Aperio slide with 0.25 µm pixels, or an OME-TIFF if `path` ends in .ome.tif."""
    is_ome = path.name.endswith(".ome.tif")
    with tifffile.TiffWriter(path, ome=is_ome) as file:
        for factor in factors:
            height, width = (length // factor * factor for length in pixels.shape[:2])
            settings = {"description": "Aperio Image Library v12\n|MPP = 0.25", "metadata": None}
            if is_ome and factor == 1:
                sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
                settings = {"subifds": len(factors) - 1, "metadata": sizes}
            elif is_ome:
                settings = {"subfiletype": 1}
            file.write(pixels[:height:factor, :width:factor], tile=(32, 32), **settings, **options)
            if factor == 1 and not is_ome:
                file.write(pixels[::16, ::16], **settings)  # The thumbnail.
    return path
