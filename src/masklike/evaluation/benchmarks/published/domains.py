"""Episodes of the cross-domain benchmarks: skin lesions, chest X-rays, underwater and aerial images."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from masklike.core.errors import InputError
from masklike.evaluation.benchmarks.files import index_images
from masklike.evaluation.benchmarks.published import samples
from masklike.evaluation.benchmarks.published.sampling import FoldSampler
from masklike.evaluation.episodes import Episode, Sample

# In the order of INSID3's code and of the subdirectories 1, 2 and 3; then in GF-SAM's order.
ISIC_CLASSES = ("seborrheic_keratosis", "nevus", "melanoma")
ISIC_CLASSES_GF_SAM = ("nevus", "melanoma", "seborrheic_keratosis")
ISIC_IMAGE_DIRECTORY = "ISIC2018_Task1-2_Training_Input"
ISIC_MASK_DIRECTORY = "ISIC2018_Task1_Training_GroundTruth"
SUIM_CLASSES = ("FV", "HD", "PF", "RI", "RO", "SR", "WR")


def sample_isic(root: Path, shots: int, classes: Sequence[str] = ISIC_CLASSES) -> list[Episode]:
    """Sample 600 episodes, cycling through the diagnoses in `classes`.

    If `classes` is empty, diagnoses are ignored and all images form the single class "lesion".
    """

    def create_sample(_: str, image: Path) -> Sample:
        mask = root / ISIC_MASK_DIRECTORY / f"{image.stem}_segmentation.png"
        return samples.create_gray_sample(image, mask)

    images = sorted((root / ISIC_IMAGE_DIRECTORY).rglob("ISIC_*.jpg"), key=lambda path: path.name)
    by_class = {"lesion": images}
    if classes:
        diagnoses = _read_diagnoses(root / "class_id.csv", images)
        by_class = {
            name: [image for image in images if diagnoses.get(image.stem) == name] for name in classes
        }
        classified_count = sum(map(len, by_class.values()))
        if len(diagnoses) > len(images) or classified_count < len(images):
            raise ValueError(
                f"{ISIC_IMAGE_DIRECTORY} has {len(images)} images and class_id.csv has {len(diagnoses)} "
                f"diagnoses, but {classified_count} images have a diagnosis among {', '.join(classes)}"
            )
    return FoldSampler("all", by_class, create_sample, shots).sample_round_robin(600)


def sample_chest_xray(root: Path, shots: int) -> list[Episode]:
    """Sample 600 episodes over the images that have a mask."""

    def create_sample(_: str, mask: Path) -> Sample:
        stem = mask.stem if "MCUCXR" in mask.name else mask.stem.removesuffix("_mask")
        return samples.create_gray_sample(root / "CXR_png" / f"{stem}.png", mask)

    by_class = {"lung": sorted((root / "masks").glob("[!.]*.png"))}
    return FoldSampler("all", by_class, create_sample, shots).sample_round_robin(600)


def sample_suim(root: Path, shots: int) -> list[Episode]:
    """Sample as many episodes as there are non-empty masks."""

    def create_sample(_: str, mask: Path) -> Sample:
        return samples.create_gray_sample(root / "images" / f"{mask.stem}.jpg", mask)

    masks = {name: index_images(root / "masks" / name).values() for name in SUIM_CLASSES}
    by_class = {
        name: [mask for mask in masks[name] if samples.read_gray_mask(mask).any()] for name in SUIM_CLASSES
    }
    mask_count = sum(map(len, by_class.values()))
    return FoldSampler("all", by_class, create_sample, shots).sample_round_robin(mask_count)


def sample_isaid(root: Path, shots: int) -> Iterator[Episode]:
    """Yield one episode for each `IMAGE__LABEL` line of `splits/val/fold{0,1,2}.txt`.

    The line's image is the query. Its references are drawn at random from the fold's images of that label.
    """

    def create_sample(label: int, name: str) -> Sample:
        labels = root / "val/semantic_png" / f"{name}_instance_color_RGB.png"
        return samples.create_label_sample(root / "val/images" / f"{name}.png", labels, label, ignored=255)

    for number in range(3):
        lines = (root / f"splits/val/fold{number}.txt").read_text(encoding="utf-8-sig").split()
        queries = [(int(label), name) for name, _, label in (line.rpartition("__") for line in lines)]
        labels = range(5 * number + 1, 5 * number + 6)
        by_class = {label: [name for other, name in queries if other == label] for label in labels}
        sampler = FoldSampler(f"fold{number}", by_class, create_sample, shots)
        yield from (sampler.sample_episode(label, name) for label, name in queries)


def _read_diagnoses(table_path: Path, images: Sequence[Path]) -> dict[str, str]:
    """Map each image's stem to its class, from the numbered subdirectories or else from the table."""
    by_number = {str(number): name for number, name in enumerate(ISIC_CLASSES, 1)}
    if all(image.parent.name in by_number for image in images):
        return {image.stem: by_number[image.parent.name] for image in images}
    if not table_path.exists():
        raise InputError(
            f"ISIC's three classes need {table_path} (from github.com/ANDYZAQ/GF-SAM), or the images "
            "sorted into subdirectories 1, 2 and 3. Without either, run isic-one-class."
        )
    rows = csv.DictReader(table_path.read_text(encoding="utf-8-sig").splitlines())
    return {row["ID"]: by_number.get(row["Class"], row["Class"].lower().replace(" ", "_")) for row in rows}
