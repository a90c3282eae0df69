"""Oversized files are rejected from their headers, in a process with a memory limit."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pydicom.examples
import pytest
import tifffile
from PIL import Image

SIDE = 60_000
SMALL = Image.new("RGB", (8, 8))
MEMORY_LIMITED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
from masklike.core.errors import InputError
from masklike.io.annotations import read_annotations
from masklike.io.images import read_image
from masklike.io.masks import read_mask

for name in sys.argv[1:]:
    pixel_readers = [read_image, lambda name: read_mask(name, (8, 8))]
    for read in [read_annotations] if name.endswith(("json", "xml")) else pixel_readers:
        try:
            read(name)
            print(name, "was accepted")
        except InputError as error:
            print(error)
"""


def write_oversized_header(path, marker, offset, layout):
    """Save a small image, then overwrite the size in its header."""
    SMALL.save(path)
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, data.index(marker) + offset, SIDE, SIDE)
    if path.suffix == ".png":
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    path.write_bytes(data)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_files_are_rejected_within_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each thread's buffers count towards the cap.
    SMALL.save(tmp_path / "small.png")
    write_oversized_header(tmp_path / "huge.png", b"IHDR", 4, ">II")
    write_oversized_header(tmp_path / "huge.jpg", b"\xff\xc0", 5, ">HH")
    write_oversized_header(tmp_path / "huge.bmp", b"BM", 18, "<II")
    write_oversized_header(tmp_path / "huge.gif", b"GIF", 6, "<HH")
    tifffile.imwrite(tmp_path / "huge.tif", np.zeros((16, 16), np.uint16), compression="zlib")
    with tifffile.TiffFile(tmp_path / "huge.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[tag].overwrite(SIDE)
        file.pages.first.tags["ImageDescription"].overwrite("")
    for name, tags in (("huge", {"Rows": SIDE, "Columns": SIDE}), ("huge-count", {"NumberOfFrames": 2**30})):
        scan = pydicom.examples.ct.copy()
        scan.update(tags)
        scan.save_as(tmp_path / f"{name}.dcm")
    for name in ("huge.json", "huge.xml"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(1 << 30)
    zigzag = [[0, 0], [8, 8]] * 400_000
    coco = {
        "images": [{"id": 1, "file_name": "small.png"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [np.ravel(zigzag).tolist()]}],
    }
    (tmp_path / "huge-outline.json").write_text(json.dumps(coco))

    files = sorted(tmp_path.glob("huge*"))
    lines = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *files], text=True
    ).splitlines()
    assert len(lines) > len(files)
    assert [
        line for line in lines if not any(word in line for word in ("limit", "--max-", "outline is over"))
    ] == []
