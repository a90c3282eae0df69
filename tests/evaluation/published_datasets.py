"""Write a miniature copy of each published benchmark in its own directory layout."""

import collections
import json
import pickle

import numpy as np
from evaluation.synthetic_datasets import make_square_scene, save_image
from pycocotools import mask as coco_mask

PIXELS, MASK = make_square_scene(0)
COCO_FOLD0_LENGTHS = [19217, 727, 816, 172, 1203, 699, 805, 709, 142, 655]
COCO_FOLD0_LENGTHS += [516, 312, 577, 331, 3648, 3722, 200, 389, 773, 170]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def make_box_mask(left, top, right, bottom):
    mask = np.zeros(MASK.shape, np.uint8, order="F")
    mask[top:bottom, left:right] = 1
    return mask


def encode_rle(mask):
    return {"size": list(mask.shape), "counts": coco_mask.encode(mask)["counts"].decode()}


def format_coco_name(number):
    return f"val2014/COCO_val2014_{number:012d}.jpg"


def write_coco(data_directory, fold0_lengths=None):
    root = data_directory / "COCO2014"
    for number in range(4):
        save_image(root / format_coco_name(number), PIXELS)
        labels = np.arange(MASK.size).reshape(MASK.shape) // 8 % 81
        save_image((root / "annotations" / format_coco_name(number)).with_suffix(".png"), labels)
    for fold in range(4):
        images_by_class = {
            index: [format_coco_name(number) for number in (2, 0, 3, 1)] for index in range(80)
        }
        if fold == 0 and fold0_lengths:
            images_by_class = {
                4 * v: list(map(format_coco_name, range(length))) for v, length in enumerate(fold0_lengths)
            }
        write_file(root / f"splits/val/fold{fold}.pkl", pickle.dumps(images_by_class))


LVIS_IMAGES = ["val2017/000000000007.jpg", "train2017/000000000003.jpg", "val2017/000000000005.jpg"]


def write_lvis(data_directory):
    """Categories 100 down to 76. Category 99 has one image, and 98 has two."""
    for name in LVIS_IMAGES:
        save_image(data_directory / "LVIS/coco" / name, PIXELS)
    segmentations = [
        [[2, 2, 12, 2, 12, 12, 2, 12]],
        encode_rle(make_box_mask(20, 20, 24, 25)),
        make_box_mask(30, 0, 33, 2),
    ]
    record = {"annotations": [{"segmentation": segmentation} for segmentation in segmentations]}
    metadata = {
        category: dict.fromkeys(LVIS_IMAGES[: {99: 1, 98: 2}.get(category, 3)], record)
        for category in range(100, 75, -1)
    }
    write_file(data_directory / "LVIS/lvis_val.pkl", pickle.dumps(metadata))


def write_fss(data_directory):
    write_file(data_directory / "FSS-1000/splits/test.txt", b"bus\r\nabe's_flyingfish\r\n")
    for name in ("bus", "abe's_flyingfish"):
        for number in range(1, 11):
            save_image(data_directory / f"FSS-1000/data/{name}/{number}.jpg", make_square_scene(number)[0])
            save_image(
                data_directory / f"FSS-1000/data/{name}/{number}.png",
                np.where(make_square_scene(number)[1], 128, 127),
            )


PASCAL_IDS = ["2008_3", "2008_1", "2008_2"]


def write_pascal_part(data_directory):
    """In each image, only the second of the two cats has a head."""
    root = data_directory / "Pascal-Part/VOCdevkit/VOC2010"
    head = {
        "name": "HEAD",
        "mask": [encode_rle(make_box_mask(10, 8, 14, 12)), encode_rle(make_box_mask(14, 8, 16, 12))],
    }
    tail = {"name": "TAIL", "mask": [encode_rle(make_box_mask(20, 20, 30, 25))]}
    corners = {"xmin": 8, "ymin": 4, "xmax": 40, "ymax": 30}
    objects = [
        {"name": "cat", "bndbox": dict.fromkeys(corners, 0), "parts": []},
        {"name": "aeroplane", "bndbox": corners, "parts": [head, tail]},
        {"name": "cat", "bndbox": corners, "parts": [head, tail]},
    ]
    for name in PASCAL_IDS:
        save_image(root / f"JPEGImages/{name}.jpg", PIXELS)
        path = root / f"Annotations_Part_json_merged_part_classes/{name}.json"
        write_file(path, json.dumps({"object": objects}).encode())
    splits = {"train": ["2007_1"], "val": PASCAL_IDS}
    cat = {"cat": {"part": {"HEAD": splits, "PAW": {"train": [], "val": ["2008_1"]}, "TAIL": splits}}}
    plane = {"aeroplane": {"part": {"TAIL": splits, "HEAD": splits}}}
    groups = {"vehicles": plane, "person": cat, "indoor": cat, "animals": cat}
    index = {group: {"object": objects} for group, objects in groups.items()}
    write_file(root / "all_obj_part_to_image.json", json.dumps(index).encode())


PACO_CATEGORIES = [8, 3, 5, 1, 7, 2, 6, 4]


def write_paco_part(data_directory):
    """Each part has two parents an image; the crop of parent 72 has no area. Category 7 has one image."""
    root = data_directory / "PACO-Part"
    paths = {
        number: f"/elsewhere/coco/{('train', 'val')[number % 2]}2017/{number}.jpg" for number in (2, 1, 3)
    }
    for path in paths.values():
        save_image(root / path.removeprefix("/elsewhere/"), PIXELS)
    parts = [
        (71, [4.6, 2.5, 20.6, 18.0], make_box_mask(6, 4, 10, 8)),
        (72, [3.1, 2, 0.5, 9], make_box_mask(3, 2, 4, 9)),
    ]
    parts.append((71, [4.6, 2.5, 20.6, 18.0], make_box_mask(12, 4, 14, 8)))
    records = [
        {
            "category_id": category,
            "obj_ann_id": parent,
            "obj_bbox": corners,
            "segmentation": encode_rle(mask),
        }
        for category in PACO_CATEGORIES
        for parent, corners, mask in parts
    ]
    images = collections.defaultdict(list)
    for category in sorted(PACO_CATEGORIES):
        images[category] = [{number: paths[number]} for number in ((2, 2) if category == 7 else (2, 1, 2, 3))]
    val = {"cid2img": images, "img2anno": dict.fromkeys(paths, records)}
    write_file(root / "paco/paco_part_val.pkl", pickle.dumps(val))
    write_file(
        root / "paco/paco_part_train.pkl", pickle.dumps({"cid2img": dict.fromkeys(PACO_CATEGORIES, ())})
    )


ISIC_IDS = {
    name: [f"ISIC_{number:07d}" for number in range(first, 9, 3)]
    for first, name in enumerate(["seborrheic_keratosis", "nevus", "melanoma"])
}


def write_isic(data_directory, layout="subdirectories"):
    root = data_directory / "ISIC"
    for number, ids in enumerate(ISIC_IDS.values(), 1):
        for name in ids:
            directory = str(number) if layout == "subdirectories" else ""
            save_image(root / "ISIC2018_Task1-2_Training_Input" / directory / f"{name}.jpg", PIXELS)
            save_image(root / "ISIC2018_Task1_Training_GroundTruth" / f"{name}_segmentation.png", MASK)
    if layout == "table":
        rows = [f"{name},{diagnosis}" for diagnosis, ids in ISIC_IDS.items() for name in reversed(ids)]
        write_file(root / "class_id.csv", "\r\n".join(["ID,Class", *rows]).encode())


def write_chest_xray(data_directory):
    for name in ("MCUCXR_0001_0", "CHNCXR_0002_0", "CHNCXR_0001_0", "CHNCXR_0003_1"):
        save_image(data_directory / f"LungSegmentation/CXR_png/{name}.png", PIXELS[..., 0])
    for name in ("MCUCXR_0001_0", "CHNCXR_0002_0_mask", "CHNCXR_0001_0_mask"):
        save_image(data_directory / f"LungSegmentation/masks/{name}.png", MASK)


SUIM_CLASSES = ["FV", "HD", "PF", "RI", "RO", "SR", "WR"]


def write_suim(data_directory):
    """The image d_r_2 shows only the class HD. Masks are twice as tall as their images."""
    for stem in ("d_r_1", "d_r_2", "w_r_1"):
        save_image(data_directory / f"SUIM/images/{stem}.jpg", PIXELS)
        for name in SUIM_CLASSES:
            save_image(
                data_directory / f"SUIM/masks/{name}/{stem}.bmp",
                MASK.repeat(2, 0) * (stem != "d_r_2" or name == "HD"),
            )


ISAID_NAMES = ["P0003_0_256", "P0001__0_256", "P0002_0_256"]


def write_isaid(data_directory):
    """Column c of each label map has the label c, up to 15; the last row is ignored."""
    labels = np.tile(np.where(np.arange(48) < 16, np.arange(48), 0), (40, 1))
    labels[-1] = 255
    for name in ISAID_NAMES:
        save_image(data_directory / f"iSAID/val/images/{name}.png", PIXELS)
        save_image(data_directory / f"iSAID/val/semantic_png/{name}_instance_color_RGB.png", labels)
    for fold in range(3):
        lines = [f"{name}__{5 * fold + label:02d}\n" for name in ISAID_NAMES for label in range(1, 6)]
        write_file(data_directory / f"iSAID/splits/val/fold{fold}.txt", "".join(lines).encode())


def write_perseg(data_directory):
    for seed, name in enumerate(("cat", "backpack")):
        for number in range(3):
            pixels, mask = make_square_scene(10 * seed + number)
            save_image(data_directory / f"PerSeg/Images/{name}/{number:02d}.jpg", pixels)
            save_image(
                data_directory / f"PerSeg/Annotations/{name}/{number:02d}.png",
                (mask[..., None] > 0) * [128, 0, 0],
            )
    write_file(data_directory / "PerSeg/Images/.DS_Store", b"")


WRITERS = (
    write_coco,
    write_lvis,
    write_fss,
    write_pascal_part,
    write_paco_part,
    write_isic,
    write_chest_xray,
    write_suim,
    write_isaid,
    write_perseg,
)
