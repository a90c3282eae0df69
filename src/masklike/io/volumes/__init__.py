"""Read scans and stacks with their geometry, and read and write label volumes on their grids."""

from masklike.io.volumes.dicom_seg import write_dicom_seg
from masklike.io.volumes.drawn import DrawnSlices, find_drawn_slices
from masklike.io.volumes.examples import read_volume_examples
from masklike.io.volumes.formats import is_volume, read_volume, write_label_volume
from masklike.io.volumes.labels import read_label_volume
from masklike.io.volumes.volume import Volume, VolumeSlice, VolumeSlices

__all__ = [
    "DrawnSlices",
    "Volume",
    "VolumeSlice",
    "VolumeSlices",
    "find_drawn_slices",
    "is_volume",
    "read_label_volume",
    "read_volume",
    "read_volume_examples",
    "write_dicom_seg",
    "write_label_volume",
]
