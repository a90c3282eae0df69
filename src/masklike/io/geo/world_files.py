"""Detect an image whose only georeference is a world file, which masklike does not read."""

import os
from pathlib import Path

from masklike.core.errors import InputError
from masklike.io.geo.raster import Raster


def check_no_world_file(source: object, raster: Raster | None) -> None:
    """Raise `InputError` if `source` would be taken to be in pixels although a GIS reads its world file."""
    if not isinstance(source, str | os.PathLike) or (raster and raster.georeference):
        return
    path = Path(source)
    suffix = path.suffix.lower()
    for world_suffix in (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld") if suffix else ():
        for world_file in map(path.with_suffix, (world_suffix, world_suffix.upper())):
            if os.path.isfile(world_file):  # noqa: PTH113  # False for a name that is too long.
                raise InputError(
                    f"The georeference of {path} is in the world file {world_file.name}, which is not read. "
                    "Embed it with `gdal_translate -a_srs EPSG:CODE INPUT OUTPUT.tif`, and use that file."
                )
