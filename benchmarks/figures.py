"""Draw the manual's figures: python benchmarks/figures.py

The plot is drawn from the first table of docs/accuracy.md and the Zen 5 timings of docs/speed.md.
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from masklike import Segmenter
from masklike.core.overlay import draw_overlay, get_class_color
from masklike.core.settings import METHODS, PRESETS
from masklike.evaluation import sample_images

DOCS = Path(__file__).parents[1] / "docs"
HEIGHT, GAP, CAPTION_HEIGHT = 230, 8, 30


def draw_strip(images, title):
    resized = [Image.fromarray(p).resize((HEIGHT * p.shape[1] // p.shape[0], HEIGHT)) for p in images]
    row = np.hstack(
        [np.pad(image, [(CAPTION_HEIGHT, 0), (0, GAP), (0, 0)], constant_values=255) for image in resized]
    )
    image = Image.fromarray(np.pad(row, [(0, 0), (0, 2 * GAP), (0, 0)], constant_values=255))
    ImageDraw.Draw(image).text((0, 3), title, fill="black", font=ImageFont.load_default(19))
    return np.asarray(image)


def draw_demo(segmenter):
    examples, boxed = sample_images.load_demo_examples(), []
    for index, example in enumerate(examples):
        image = Image.fromarray(example.image).convert("RGB")
        ImageDraw.Draw(image).rectangle(example.box, outline=get_class_color(index), width=4)
        boxed.append(np.asarray(image))
    concept = segmenter.learn(examples)
    targets = [
        np.asarray(Image.fromarray(p).convert("RGB")) for p in sample_images.load_demo_queries().values()
    ]
    overlays = [draw_overlay(pixels, segmenter.segment(pixels, concept)) for pixels in targets[:3]]
    combined = np.hstack(
        [
            draw_strip(boxed, "One box for each class"),
            draw_strip(overlays, "Found in other parts of those images"),
        ]
    )
    Image.fromarray(combined[:, : -3 * GAP]).save(DOCS / "images/demo.jpg", quality=88)
    segmenter.explain(targets[0], segmenter.learn(examples[:1])).save(DOCS / "images/stages.jpg", quality=85)


def parse_preset_table(page):
    """Map (method, preset) to the first number of each cell in the page's table with a column per preset."""
    cells = {}
    for line in re.search(r"^\| \w+ \| `fast`.*?\n\n", (DOCS / page).read_text(), re.M | re.S)[
        0
    ].splitlines():
        method, *row = (cell.split("`,")[0].strip(" `") for cell in line.strip("|").split("|"))
        if method in METHODS:
            numbers = (re.match(r"[\d.]+", cell) for cell in row)
            cells |= {(method, p): float(n[0]) for p, n in zip(PRESETS, numbers, strict=True) if n}
    return cells


def draw_plot():
    scores, seconds = parse_preset_table("accuracy.md"), parse_preset_table("speed.md")
    axes, markers = Figure((8, 4.6)).add_subplot(), dict(zip(PRESETS, "^osD", strict=True))
    for index, method in enumerate(METHODS):
        keys = [key for key in scores if key[0] == method and key in seconds]
        axes.plot([seconds[k] for k in keys], [scores[k] for k in keys], f"C{index}", label=method)
        for key in keys:
            axes.plot(seconds[key], scores[key], f"C{index}{markers[key[1]]}")
    for preset, marker in markers.items():
        axes.plot([], [], f"k{marker}", label=preset)
    axes.set(xscale="log", xlabel="seconds per image", ylabel="suite score")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.figure.savefig(DOCS / "images/accuracy-speed.png", dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    draw_demo(Segmenter())
    draw_plot()
