"""Readers for the files in `fixtures/format1`."""

import csv
import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image

from masklike.batch.folder import RunFolder

FIXTURES = Path(__file__).parent / "fixtures/format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())


def hash_array(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()[:16]


def read_records(output_directory):
    with RunFolder(output_directory) as run:
        return {
            record.name: {
                "stem": record.stem,
                "scores": dict(record.result.scores),
                "instances": [
                    [instance.class_name, instance.score, list(instance.box), hash_array(instance.crop)]
                    for instance in record.result.instances
                ],
            }
            for record in run.records()
        }


def read_masks(output_directory):
    paths = (output_directory / "masks").rglob("*.png")
    return {path.relative_to(output_directory): np.asarray(Image.open(path)).tolist() for path in paths}


def read_table(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return [{**row, "error": bool(row["error"])} for row in csv.DictReader(file)]
