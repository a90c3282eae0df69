"""Labeling configurations, images and annotations for the tests of the Label Studio backend."""

import io

import numpy as np
from PIL import Image, ImageDraw
from skimage.measure import find_contours, regionprops

LABEL = '<Label value="coin"/><Label value="unused"/>'
CONTROLS = {
    "brush": f'<BrushLabels name="tool" toName="photo">{LABEL}</BrushLabels>',
    "polygon": f'<PolygonLabels name="tool" toName="photo">{LABEL}</PolygonLabels>',
    "rectangle": f'<RectangleLabels name="tool" toName="photo">{LABEL}</RectangleLabels>',
}


def make_config(controls):
    return f'<View><Image name="photo" value="$image"/>{controls}</View>'


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def make_result(labels, shape, class_name="coin"):
    """Return an annotation's `result` for (H, W) instance labels, without using masklike's encoders."""
    height, width = labels.shape
    entries = []
    for region in regionprops(labels):
        mask = labels == region.label
        if shape == "brush":
            from label_studio_sdk.converter.brush import mask2rle

            value = {"format": "rle", "rle": mask2rle(mask.astype(np.uint8) * 255)}
        elif shape == "polygon":
            points = (find_contours(mask)[0][::4, ::-1] + 0.5) * 100 / (width, height)
            value = {"points": points.tolist(), "closed": True}
        else:
            top, left, bottom, right = (np.array(region.bbox) * 100 / (height, width, height, width)).tolist()
            value = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
        entries.append(
            {
                "id": f"region{region.label}",
                "type": f"{shape}labels",
                "from_name": "tool",
                "to_name": "photo",
                "original_width": width,
                "original_height": height,
                "value": {**value, f"{shape}labels": [class_name]},
            }
        )
    return entries


def draw_result(entries, size_hw):
    """Return the (H, W) union of a `result`'s regions, without using masklike's decoders."""
    height, width = size_hw
    mask = np.zeros(size_hw, bool)
    for value in (entry["value"] for entry in entries):
        if "rle" in value:
            from label_studio_sdk.converter.brush import decode_rle

            mask |= decode_rle(value["rle"]).reshape(height, width, 4)[..., 3] > 0
        elif "points" in value:
            canvas = Image.new("1", (4 * width, 4 * height))
            points = np.array(value["points"]) * canvas.size / 100
            ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=1)
            mask |= np.asarray(canvas)[2::4, 2::4]
        else:
            left, right = (round(x * width / 100) for x in (value["x"], value["x"] + value["width"]))
            top, bottom = (round(y * height / 100) for y in (value["y"], value["y"] + value["height"]))
            mask[top:bottom, left:right] = True
    return mask
