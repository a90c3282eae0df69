"""Time a new example: PYTHONPATH=tests python benchmarks/app_refit.py IMAGES MASKS PRESET COUNT...

For each COUNT, it adds that example after COUNT - 1 others, and reports the elapsed and the CPU time until
24 visible images have new predictions. MASKS holds a PNG for each of 24 + COUNT images; 255 is foreground.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from app_support import encode_mask, start_server_thread
from PIL import Image

from masklike.core.settings import Settings

VISIBLE_COUNT = 24


def time_example(client, index, instance):
    """Draw and accept an example. Return the seconds until the fit ends and until the grid is updated."""
    engine, statuses = client.session.engine, client.session.workspace.status_index.statuses
    old_hash = engine.config_hash
    client.save_result(index, instance, accept=False)
    engine.run_exclusive(lambda: None)  # The app encodes a draft while the user looks at it.
    start = np.array([time.monotonic(), time.process_time()])
    client.save_result(index, instance, as_example=True)
    durations = []
    for is_waiting in (
        lambda: engine.config_hash == old_hash,
        lambda: any(status.config_hash == old_hash for status in statuses[:VISIBLE_COUNT]),
    ):
        while is_waiting():
            time.sleep(0.02)
        durations.append([time.monotonic(), time.process_time()] - start)
    return durations


def main(image_directory, mask_directory, settings, counts):
    mask_paths = sorted(mask_directory.rglob("*.png"))[: VISIBLE_COUNT + max(counts)]
    image_paths = {path.stem: path for path in image_directory.iterdir()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory, "images")).mkdir()
        for index, path in enumerate(image_paths[path.stem] for path in mask_paths):
            shutil.copy(path, directory / f"{index:04d}{path.suffix}")
        with start_server_thread(directory, Path(temporary_directory, "out"), settings) as client:
            client.request_json("PUT", "visible-images", ids=list(range(VISIBLE_COUNT)))
            masks = (np.array(Image.open(path)) == 255 for path in mask_paths[VISIBLE_COUNT:])
            examples = list(enumerate(map(encode_mask, masks), VISIBLE_COUNT))
            for previous_count, count in zip([0, *counts], counts, strict=False):
                with client.session.engine.search.pause():
                    for index, instance in examples[previous_count : count - 1]:
                        client.save_result(index, instance, accept=False, as_example=True)
                while client.request_json("GET", "status")["is_busy"]:
                    time.sleep(1)
                fit, grid = time_example(client, *examples[count - 1])
                print(f"example {count}: fit {fit[0]:.2f} s ({fit[1]:.2f} CPU s), ", end="")
                print(f"grid {grid[0]:.2f} s ({grid[1]:.2f} CPU s)", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Settings(preset=sys.argv[3]), sorted(map(int, sys.argv[4:])))
