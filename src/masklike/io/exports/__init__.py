"""Export results in the formats of other tools. Each writer is imported on first use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from masklike.core.classes import ClassDefinition
from masklike.core.errors import OutputError, check_choice
from masklike.io.exports.record import Record
from masklike.io.read_options import ReadOptions

if TYPE_CHECKING:
    from masklike.io.exports.job import ExportReport

__all__ = ["ALL_FORMATS", "FORMATS", "SEQUENCE_FORMATS", "VOLUME_FORMATS", "Record", "export"]

# Each format's module, which has a function `write_<format>`, and a description.
_WRITERS = {
    "masks": ("images", "PNG masks: 0 and 255, or class numbers with a palette"),
    "class-masks": ("images", "PNG masks of 0 and 255, in a directory for each class"),
    "instances": ("images", "label images with a number for each object"),
    "imagej-roi": ("imagej_roi", "an ImageJ ROI set for each image"),
    "overlays": ("images", "the images with their objects drawn on them"),
    "cutouts": ("images", "each object on a transparent background"),
    "measurements": ("measurements", "tables of sizes, shapes and intensities"),
    "coco": ("coco", "COCO with run-length masks"),
    "coco-polygons": ("coco", "COCO with polygons, for trainers that need them"),
    "yolo": ("yolo", "a YOLO segmentation dataset"),
    "labelme": ("labelme", "labelme files beside their images"),
    "voc": ("voc", "Pascal VOC masks and boxes"),
    "cvat": ("cvat", "CVAT for images 1.1"),
    "label-studio": ("label_studio", "Label Studio tasks with brush predictions"),
    "geotiff": ("geotiff", "GeoTIFF rasters of class ids, on the source's grid"),
    "geotiff-instances": ("geotiff", "GeoTIFF rasters with a number for each object"),
    "geojson": ("geojson", "polygons in the source's coordinate system"),
    "qupath": ("geojson", "GeoJSON detections for QuPath, in level 0 pixels"),
}
_SEQUENCE_WRITERS = {
    "overlay-video": ("overlay_video", "an MP4 video of each sequence with its objects drawn on it"),
    "davis": ("tracks", "DAVIS 2017: palette PNGs with a value for each tracked object"),
    "mots": ("tracks", "MOTS text with run-length masks and track ids"),
    "cvat-video": ("cvat_video", "CVAT for video 1.1, with a polygon track for each object"),
}
_VOLUME_WRITERS = {
    "label-volumes": ("volumes", "a label volume on the grid of each scan or stack"),
    "dicom-seg": ("volumes", "a DICOM Segmentation object for each series"),
}
FORMATS = {name: summary for name, (_, summary) in _WRITERS.items()}
# The formats that hold only frames of videos, volumes and other sequences.
SEQUENCE_FORMATS = {name: summary for name, (_, summary) in _SEQUENCE_WRITERS.items()}
# The formats that hold only slices of volumes.
VOLUME_FORMATS = {name: summary for name, (_, summary) in _VOLUME_WRITERS.items()}
ALL_FORMATS = FORMATS | SEQUENCE_FORMATS | VOLUME_FORMATS


def export(
    format: str,
    records: Iterable[Record],
    classes: Sequence[str | ClassDefinition],
    directory: str | Path,
    reading: ReadOptions = ReadOptions(),
    *,
    images: bool = True,
) -> ExportReport:
    """Write records in one of `FORMATS`, replacing the previous export in `directory`.

    If the export fails or is killed, the previous one stays whole. A user's files are never destroyed.

    Args:
        format: A key of `FORMATS`, `SEQUENCE_FORMATS` or `VOLUME_FORMATS`.
        records: The segmented images. Iterated once, one record at a time.
        classes: The classes in order, as names or definitions. Ids and colors are written where the
            format can hold them.
        directory: The output directory of this export.
        reading: The options with which the images were read for segmentation.
        images: Whether datasets include copies of the images. If False, labels name the originals.

    Returns:
        The image and instance counts, and what the format could not represent.

    Raises:
        InputError: `format` or an instance's class is unknown, a class is repeated, or no image can be read.
        OutputError: `directory` is not writable, or a user's file would be overwritten.
    """
    with stage_export(format, records, classes, directory, reading, images=images) as report:
        return report


@contextmanager
def stage_export(
    format: str,
    records: Iterable[Record],
    classes: Sequence[str | ClassDefinition],
    directory: str | Path,
    reading: ReadOptions,
    *,
    images: bool = True,
) -> Iterator[ExportReport]:
    """Write an export as `export` does, but replace the previous one only if the block succeeds."""
    from masklike.io.exports.destination import replace_export
    from masklike.io.exports.job import ExportJob

    writers = _WRITERS | _SEQUENCE_WRITERS | _VOLUME_WRITERS
    check_choice("format", format, writers)
    write = getattr(import_module(f"{__name__}.{writers[format][0]}"), f"write_{format.replace('-', '_')}")
    try:
        with replace_export(Path(directory)) as destination:
            with closing(ExportJob(records, classes, destination, reading, images)) as job:
                write(job)
            yield job.get_report()
    except MemoryError as error:
        raise OutputError(f"Memory ran out while exporting {format}. Use another format.") from error
