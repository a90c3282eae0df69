"""Builders of small annotation files, and the masks that they describe."""

import base64
import io
import json

import numpy as np
from PIL import Image

H, W = 40, 50
LEFT = np.zeros((H, W), bool)
LEFT[8:20, 5:15] = True
RIGHT = np.roll(LEFT, 25, axis=1)
OUTLINE = np.array([[5, 8], [15, 8], [15, 20], [5, 20]])
PIXEL_OUTLINES = [np.minimum(OUTLINE, (14, 19)) + np.array([shift, 0]) for shift in (0, 25)]
BOX = (5, 8, 15, 20)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_image(path, size=(W, H)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path)
    return path


def encode_base64_png(values):
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def make_labelme_document(*shape_specs, name="a.jpg", **overrides):
    shape_list = [
        {"label": label, "shape_type": kind, "points": np.array(points).tolist()}
        for label, kind, points in shape_specs
    ]
    return {
        "shapes": shape_list,
        "imagePath": name,
        "imageData": None,
        "imageHeight": H,
        "imageWidth": W,
    } | overrides


def make_coco_document(names, *entries):
    return {
        "images": [{"id": i, "file_name": name, "height": H, "width": W} for i, name in enumerate(names)],
        "categories": [{"id": 7, "name": "猫"}, {"id": 9, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 7} | entry for entry in entries],
    }
