"""Episodes of the part benchmarks, PASCAL-Part and PACO-Part. Images are cropped to the parent object."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from masklike.evaluation.benchmarks.published.pickles import load_pickle
from masklike.evaluation.benchmarks.published.samples import Box, create_coco_sample
from masklike.evaluation.benchmarks.published.sampling import RandomChooser, limit_attempts
from masklike.evaluation.episodes import Episode, Sample, group_by

EPISODES_PER_FOLD = 2500
PASCAL_GROUPS = ("animals", "indoor", "person", "vehicles")


def sample_pascal_part(root: Path, shots: int) -> Iterator[Episode]:
    """Sample one fold for each group of objects. A class is a part of one kind of object."""
    metadata = json.loads((root / "all_obj_part_to_image.json").read_bytes())
    read_objects = cache(lambda path: json.loads(path.read_bytes())["object"])

    def choose_sample(
        chooser: RandomChooser, parent: str, part: str, ids: Sequence[str], used: list[str]
    ) -> Sample:
        """Choose an image and an instance until it has the part, and add that image to `used`."""
        attempt_counter = limit_attempts(f"{parent} {part}")
        while True:
            next(attempt_counter)
            name = chooser.choose_other(ids, used, f"{parent} {part}")
            path = root / "Annotations_Part_json_merged_part_classes" / f"{name}.json"
            instances = [pair for pair in enumerate(read_objects(path)) if pair[1]["name"] == parent]
            index, instance = chooser.choose_item(instances)
            if rles := [rle for each in instance["parts"] if each["name"] == part for rle in each["mask"]]:
                used.append(name)
                image, crop = root / "JPEGImages" / f"{name}.jpg", _parse_box(instance["bndbox"])
                return create_coco_sample(image, (path, f"{index} {part}"), rles, crop)

    for fold, group in enumerate(PASCAL_GROUPS):
        by_class = {
            (parent, part): splits
            for parent, parts in metadata[group]["object"].items()
            for part, splits in parts["part"].items()
        }
        usable = (key for key, splits in by_class.items() if splits["train"] and splits["val"])
        classes = [key for key in usable if key != ("aeroplane", "TAIL")]
        chooser = RandomChooser()
        for number in range(min(EPISODES_PER_FOLD, sum(len(splits["val"]) for splits in by_class.values()))):
            parent, part = key = classes[number % len(classes)]
            used: list[str] = []
            chosen = [
                choose_sample(chooser, parent, part, by_class[key]["val"], used) for _ in range(1 + shots)
            ]
            yield Episode(f"fold{fold}", f"{parent} {part}", chosen[0], tuple(chosen[1:]))


def sample_paco_part(root: Path, shots: int) -> Iterator[Episode]:
    """Sample four folds from the validation file, split by the training file's order of categories."""
    categories = list(load_pickle(root / "paco/paco_part_train.pkl")["cid2img"])
    metadata_path = root / "paco/paco_part_val.pkl"
    metadata = load_pickle(metadata_path)
    images = {category: _deduplicate_images(entries) for category, entries in metadata["cid2img"].items()}

    @cache
    def crop_parents(category: int, image: tuple[int, str]) -> list[Sample | None]:
        """Create a sample for each object that has the part, or None where its crop has no area."""
        parts = [record for record in metadata["img2anno"][image[0]] if record["category_id"] == category]
        path = root.joinpath("coco", *PurePosixPath(image[1]).parts[-2:])
        by_parent = group_by(parts, lambda record: f"{category} {record['obj_ann_id']}")
        return [_crop_to_parent(path, (metadata_path, key), each) for key, each in by_parent.items()]

    def sample_episode(chooser: RandomChooser, name: str, classes: Sequence[int]) -> Episode | None:
        category = chooser.choose_item(classes)
        image = chooser.choose_item(images[category])
        chosen = [chooser.choose_item(crop_parents(category, image))]
        for _ in range(shots):
            reference_image = chooser.choose_other(images[category], [image], category)
            chosen.append(chooser.choose_item(crop_parents(category, reference_image)))
        samples = tuple(filter(None, chosen))
        return Episode(name, str(category), samples[0], samples[1:]) if all(chosen) else None

    for fold in range(4):
        candidates = categories[fold::4][: len(categories) // 4]
        classes = [category for category in candidates if len(images.get(category, ())) > shots]
        chooser, name = RandomChooser(), f"fold{fold}"
        for _ in range(EPISODES_PER_FOLD):
            episodes = (sample_episode(chooser, name, classes) for _ in limit_attempts(f"list of {name}"))
            yield next(filter(None, episodes))


def _crop_to_parent(image: Path, dependencies: tuple[Path, str], records: Sequence[Any]) -> Sample | None:
    x, y, width, height = records[0]["obj_bbox"]
    left, top, right, bottom = map(math.floor, (x, y, x + width, y + height))
    if right <= left or bottom <= top:
        return None
    segmentations = (record["segmentation"] for record in records)
    return create_coco_sample(image, dependencies, segmentations, (left, top, right, bottom))


def _parse_box(box: Mapping[str, Any] | Sequence[Any]) -> Box:
    left, top, right, bottom = (int(value) for value in (box.values() if isinstance(box, Mapping) else box))
    return left, top, right, bottom


def _deduplicate_images(entries: Sequence[Mapping[int, str]]) -> list[tuple[int, str]]:
    paths: dict[int, str] = {}
    for entry in entries:
        paths.setdefault(*next(iter(entry.items())))
    return list(paths.items())
