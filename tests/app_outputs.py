"""Read the objects and classes from each of the app's outputs, and assert that they agree."""

import csv
import json
import shutil
from contextlib import contextmanager

import numpy as np
from app_support import SIZE_HW, decode_mask
from PIL import Image

from masklike.batch.folder import RunFolder
from masklike.io.rle import decode_coco

ORIGINS = {"predicted": "model", "draft": "draft", "reviewed": "reviewed"}


def sort_objects(pairs):
    """Convert (class name, (H, W) mask) pairs to a comparable value."""
    return sorted((name, tuple(np.flatnonzero(mask).tolist())) for name, mask in pairs)


def read_served_results(client):
    """Return the class names, and the (origin, objects) of each image with a result, by name."""
    status, results = client.wait_until_idle(), {}
    for image in status["images"]:
        if image["state"] in ORIGINS:
            instances = client.get_result(image["id"])["instances"]
            objects = sort_objects((each["class_name"], decode_mask([each])) for each in instances)
            assert (image["instance_count"], image["area"]) == (len(objects), sum(len(x) for _, x in objects))
            results[image["name"]] = ORIGINS[image["state"]], objects
    return [entry["name"] for entry in status["classes"]], results


def read_stored_results(output_directory):
    """Return the same as `read_served_results`, as `masklike export` reads it after an exit."""
    with RunFolder(output_directory) as run_folder:
        entries = {item.name: run_folder.get_entry(item) for item in run_folder.items}
        return [each.name for each in run_folder.class_definitions], {
            record.name: (
                "draft" if entries[record.name].is_draft else entries[record.name].origin,
                sort_objects((each.class_name, each.mask) for each in record.result.instances),
            )
            for record in run_folder.records()
        }


def assert_files_agree(output_directory, class_names, results):
    """Compare results.csv and masks/ with the output of `read_served_results`."""
    path = output_directory / "results.csv"
    rows = csv.DictReader(
        path.read_text(encoding="utf-8-sig").splitlines() if results or path.exists() else []
    )
    expected_rows = []
    for image_name, (origin, objects) in sorted(results.items()):
        for name in class_names:
            areas = [len(pixels) for class_name, pixels in objects if class_name == name]
            expected_rows.append((image_name, name, str(len(areas)), str(sum(areas)), origin))
    assert [
        tuple(row[key] for key in ("image", "class", "count", "area", "origin")) for row in rows
    ] == expected_rows

    assert {path.name for path in output_directory.glob("masks/*")} == results.keys()
    for image_name, (_, objects) in results.items():
        values = np.array(Image.open(output_directory / "masks" / image_name)).ravel()
        is_valid = np.zeros(values.size, bool)  # Where classes overlap, a pixel has the number of either.
        is_background = np.ones(values.size, bool)
        for name, pixels in objects:
            number, indices = 255 if len(class_names) == 1 else class_names.index(name) + 1, list(pixels)
            is_valid[indices] |= values[indices] == number
            is_background[indices] = False
        assert np.where(is_background, values == 0, is_valid).all(), image_name


def assert_export_agrees(client, output_directory, results):
    """Export COCO, and compare its classes, colors and objects with what the server shows."""
    client.request_json("POST", "exports", formats=["coco"])
    [path] = (output_directory / "exports" / "coco").rglob("*.json")
    coco = json.loads(path.read_bytes())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    classes = client.request_json("GET", "status")["classes"]
    assert list(names.values()) == [entry["name"] for entry in classes]
    for category, entry in zip(coco["categories"], classes, strict=True):
        assert "color" not in category or f"#{bytes(category['color']).hex()}" == entry["color"]
    exported = {
        image["file_name"].rpartition("/")[2]: sort_objects(
            (names[each["category_id"]], decode_coco(each["segmentation"]))
            for each in coco["annotations"]
            if each["image_id"] == image["id"]
        )
        for image in coco["images"]
    }
    assert exported == {name: objects for name, (_, objects) in results.items()}


def assert_outputs_agree(client, output_directory):
    """Assert that the server, the table, the masks and a new export agree. Return the served results."""
    class_names, results = read_served_results(client)
    assert_files_agree(output_directory, class_names, results)
    if results:
        assert_export_agrees(client, output_directory, results)
    return class_names, results


def rename_objects(results, old_name, new_name):
    """Return the expected results after a rename or merge or, if `new_name` is None, a removal."""
    return {
        image_name: (
            origin,
            sorted(
                (new_name if name == old_name else name, x)
                for name, x in objects
                if new_name or name != old_name
            ),
        )
        for image_name, (origin, objects) in results.items()
    }


def get_class_masks(objects):
    masks = {name: np.zeros(SIZE_HW, bool) for name, _ in objects}
    for name, pixels in objects:
        masks[name].flat[list(pixels)] = True
    return masks


@contextmanager
def simulate_kill(client, output_directory):
    """Restore the output directory, after the block has stopped the server, to its state before the block."""
    snapshot = output_directory.with_name("snapshot")
    with client.session.workspace.run_folder.store.database.lock:  # Every write holds it.
        shutil.copytree(output_directory, snapshot)
    yield
    shutil.rmtree(output_directory)
    snapshot.rename(output_directory)
