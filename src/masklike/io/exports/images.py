"""Write the formats that are directories of images: masks, label images, overlays and cutouts."""

from dataclasses import replace

import numpy as np

from masklike.core.overlay import Pixels
from masklike.core.result import Result
from masklike.io.exports import rasters
from masklike.io.exports.cells import encode_csv_row
from masklike.io.exports.encoders import encode_png
from masklike.io.exports.job import ExportJob
from masklike.io.exports.names import get_class_directories
from masklike.io.exports.record import Record
from masklike.io.exports.source_images import read_pixel_windows, read_pixels


def write_masks(job: ExportJob) -> None:
    """Write one PNG per image and, for several classes, a table of their values."""
    class_ids = None
    if len(job.classes) > 1:
        class_ids = job.get_class_ids(1, range(1, 1 << 16))
        rows = [("value", "class"), *((class_id, name) for name, class_id in class_ids.items())]
        job.output.write("classes.csv", b"".join(map(encode_csv_row, rows)))
    for record in job.iter_records():
        job.output.write(f"{record.stem}.png", rasters.encode_mask_png(record.result, job.colors, class_ids))
        record_overlap_loss(job, record.result, has_instance_labels=False)


def write_class_masks(job: ExportJob) -> None:
    """Write one 0/255 PNG per class and image, so that classes can overlap."""
    directories = get_class_directories(job.classes)
    for record in job.iter_records():
        for name, score in record.result.scores.items():
            subset = replace(record.result, scores={name: score}, instances=record.result.instances_of(name))
            job.output.write(f"{directories[name]}/{record.stem}.png", rasters.encode_mask_png(subset))


def write_instances(job: ExportJob) -> None:
    """Write one instance label image per image."""
    for record in job.iter_records():
        suffix, data = rasters.encode_instance_labels(record.result)
        job.output.write(record.stem + suffix, data)
        record_overlap_loss(job, record.result)


def write_overlays(job: ExportJob) -> None:
    """Write each image, downscaled, with its instances drawn on it."""

    def load_pixels(record: Record) -> Pixels:
        size_hw = record.result.size_hw
        return read_pixels(record, job.reading, rasters.OVERLAY_SIDE * min(size_hw) // max(size_hw) or 1)

    for record, pixels in job.iter_loaded(load_pixels):
        overlay = rasters.encode_overlay_jpeg(pixels, record.result, colors=job.colors)
        job.output.write(f"{record.stem}.jpg", overlay)


def write_cutouts(job: ExportJob) -> None:
    """Write each instance's box as an RGBA PNG, transparent and black outside the mask."""
    directories = get_class_directories(job.classes)
    loaded = job.iter_loaded(lambda r: read_pixel_windows(r, job.reading) if r.result.instances else None)
    for record, pixels in loaded:
        for number, instance in sorted(
            enumerate(record.result.instances, 1), key=lambda pair: pair[1].box[1]
        ):
            opaque = np.dstack([pixels[instance.window], np.full(instance.crop.shape, 255, np.uint8)])
            path = f"{directories[instance.class_name]}/{record.stem}_{number}.png"
            job.output.write(path, encode_png(opaque * instance.crop[..., None]))


def record_overlap_loss(job: ExportJob, result: Result, *, has_instance_labels: bool = True) -> None:
    """Record a loss if instances overlap, which one value per pixel cannot represent."""
    area = sum(instance.area for instance in result.instances)
    if len(result.instances) < 2 or area == (union_area := _count_covered_pixels(result)):
        return
    class_names = {instance.class_name for instance in result.instances}
    subsets = (replace(result, instances=result.instances_of(name)) for name in class_names)
    if sum(map(_count_covered_pixels, subsets)) > union_area:
        job.record_loss("classes overlap and the smaller object is on top. class-masks and coco keep both.")
    elif has_instance_labels:
        job.record_loss("objects overlap and the smaller one is on top. coco keeps both.")


def _count_covered_pixels(result: Result) -> int:
    strips = rasters.iterate_label_strips(result, [1] * len(result.instances), np.uint8)
    return sum(int(np.count_nonzero(strip)) for strip in strips)
