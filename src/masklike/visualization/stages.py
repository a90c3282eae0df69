"""Draw a method's stages side by side."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from masklike.core.overlay import Pixels, draw_overlay
from masklike.core.result import Result

PANEL_SIDE, CAPTION_HEIGHT, GAP = 320, 26, 6


def draw_stages(
    pixels: Pixels, stages: Mapping[str, Mapping[str, np.ndarray]], result: Result
) -> Image.Image:
    """Draw one row for each class: its stages by title, then its mask.

    A stage is an (h, w) map that spans the image or, if titled "points", (K, 2) xy coordinates in [0, 1].
    """
    scale = PANEL_SIDE / max(pixels.shape[:2])
    width, height = (max(1, round(scale * length)) for length in pixels.shape[1::-1])
    thumbnail = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.LANCZOS))
    rows = []
    for name, maps in stages.items():
        panels = [
            (
                title,
                _draw_points(thumbnail, values) if title == "points" else _draw_heatmap(thumbnail, values),
            )
            for title, values in maps.items()
        ]
        class_result = replace(result, instances=result.instances_of(name))
        rows.append(
            [*panels, (f"{name}: score {result.scores[name]:.2f}", draw_overlay(thumbnail, class_result))]
        )
    step_x, step_y = PANEL_SIDE + GAP, height + CAPTION_HEIGHT
    sheet = Image.new("RGB", (step_x * max(map(len, rows)) - GAP, step_y * len(rows)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, panels in enumerate(rows):
        for column, (title, panel) in enumerate(panels):
            sheet.paste(Image.fromarray(panel), (column * step_x, row * step_y))
            draw.text((column * step_x + 2, row * step_y + height + 4), title, "black", font)
    return sheet


def _draw_heatmap(pixels: Pixels, values: np.ndarray) -> Pixels:
    normalized = (255 * (values - values.min()) / max(np.ptp(values), 1e-6)).astype(np.uint8)
    upsampled = cv2.resize(normalized, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    heatmap = cv2.applyColorMap(upsampled, cv2.COLORMAP_VIRIDIS)[..., ::-1].copy()
    return cv2.addWeighted(heatmap, 0.8, pixels, 0.2, 0)


def _draw_points(pixels: Pixels, points_xy: np.ndarray) -> Pixels:
    canvas = pixels.copy()
    for x, y in (points_xy * pixels.shape[1::-1]).astype(int).tolist():
        cv2.circle(canvas, (x, y), 5, (255, 255, 255), -1, cv2.LINE_AA)
        cv2.circle(canvas, (x, y), 3, (220, 30, 60), -1, cv2.LINE_AA)
    return canvas
