"""Episodes of the whole-object benchmarks: COCO-20i, LVIS-92i, FSS-1000 and PerSeg."""

from collections.abc import Iterator
from pathlib import Path

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks.published import samples
from masklike.evaluation.benchmarks.published.pickles import load_pickle
from masklike.evaluation.benchmarks.published.sampling import FoldSampler
from masklike.evaluation.episodes import Episode, Sample


def sample_coco(root: Path, shots: int) -> Iterator[Episode]:
    """Sample four folds of 1000 episodes. Fold f has the classes f, f + 4, ... of 80."""

    def create_sample(class_id: int, name: str) -> Sample:
        map_path = (root / "annotations" / name).with_suffix(".png")
        return samples.create_label_sample(root / name, map_path, class_id + 1)

    for fold in range(4):
        metadata = load_pickle(root / f"splits/val/fold{fold}.pkl")
        by_class = {class_id: metadata[class_id] for class_id in range(fold, 80, 4)}
        yield from FoldSampler(f"fold{fold}", by_class, create_sample, shots).sample_random_classes(1000)


def sample_lvis(root: Path, shots: int) -> Iterator[Episode]:
    """Sample ten folds of 2300 episodes, over the categories that have more images than `shots`."""
    metadata_path = root / "lvis_val.pkl"
    metadata = load_pickle(metadata_path)

    def create_sample(category: int, name: str) -> Sample:
        segmentations = (item["segmentation"] for item in metadata[category][name]["annotations"])
        return samples.create_coco_sample(root / "coco" / name, (metadata_path, str(category)), segmentations)

    categories = [category for category, images in metadata.items() if len(images) > shots]
    for fold in range(10):
        fold_categories = categories[fold::10][: len(categories) // 10]
        by_class = {category: list(metadata[category]) for category in fold_categories}
        yield from FoldSampler(f"fold{fold}", by_class, create_sample, shots).sample_round_robin(2300)


def sample_fss(root: Path, shots: int) -> Iterator[Episode]:
    """Use each of the ten images of each test class as the query once."""

    def create_sample(name: str, stem: str) -> Sample:
        image = root / "data" / name / f"{stem}.jpg"
        return samples.create_gray_sample(image, image.with_suffix(".png"), name=f"{name}/{stem}")

    lines = (root / "splits/test.txt").read_text(encoding="utf-8-sig").splitlines()
    names = sorted(filter(None, map(str.strip, lines)))
    stems = [str(number) for number in range(1, 11)]
    sampler = FoldSampler("test", dict.fromkeys(names, stems), create_sample, shots)
    return (sampler.sample_episode(name, stem) for name in names for stem in sorted(stems))


def sample_perseg(root: Path, shots: int) -> Iterator[Episode]:
    """Use image 00 of each object as the reference for all its other images."""
    if shots > 1:
        raise InputError("PerSeg has one reference for each object. Omit --shots.")

    def create_sample(image: Path) -> Sample:
        name = f"{image.parent.name}/{image.stem}"
        return samples.create_gray_sample(image, root / "Annotations" / f"{name}.png", threshold=1, name=name)

    for image in sorted((root / "Images").glob("[!.]*/[!.]*.jpg")):
        if image.stem != "00":
            reference = create_sample(image.with_stem("00"))
            yield Episode("all", image.parent.name, create_sample(image), (reference,))
