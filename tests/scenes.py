"""Scenes with known objects: real coins and cat's eyes pasted on real textures, all from scikit-image."""

import functools

import cv2
import numpy as np
from skimage import data

# Center x, center y and radius in data.coins().
EXAMPLE_COINS = [(44, 54, 20), (45, 124, 19), (102, 195, 20), (46, 260, 26)]
TARGET_COINS = [(155, 50, 21), (215, 51, 22), (335, 44, 27), (271, 119, 23), (212, 193, 22), (347, 187, 29)]


@functools.cache
def make_sprite(kind, circle, diameter):
    x, y, radius = circle
    source = data.chelsea() if kind == "eye" else np.dstack([data.coins()] * 3) * np.array([1, 0.9, 0.6])
    crop = source[y - radius : y + radius, x - radius : x + radius].astype(np.uint8)
    rows, columns = np.mgrid[:diameter, :diameter] + 0.5 - diameter / 2
    return cv2.resize(crop, (diameter, diameter), interpolation=cv2.INTER_AREA), np.hypot(
        rows, columns
    ) < diameter / 2


def make_background(size_hw, seed, texture="grass"):
    tile = np.roll(getattr(data, texture)(), 97 * seed, axis=(0, 1))
    gray = np.pad(tile, [(0, max(0, length - 512)) for length in size_hw], mode="symmetric")[
        : size_hw[0], : size_hw[1]
    ]
    return np.dstack([cv2.convertScaleAbs(gray, alpha=scale, beta=30) for scale in (0.25, 0.45, 0.3)])


def make_scene(size_hw, count, diameter, seed, *, touching=0.0, coins=TARGET_COINS, eyes=0, texture="grass"):
    """Return pixels and labels: positive on coins, negative on eyes. A fraction `touching` of them touch."""
    generator = np.random.default_rng(seed)
    pixels, labels = make_background(size_hw, seed, texture), np.zeros(size_hw, np.int32)
    placed = np.empty((0, 3))
    while len(placed) < count + eyes:
        size = round(diameter * generator.uniform(0.85, 1.15))
        center = generator.uniform(size, np.array(size_hw) - size)
        touches = len(placed) and generator.random() < touching
        if touches:
            other, angle = generator.choice(placed), generator.uniform(0, 2 * np.pi)
            center = other[:2] + (other[2] + size / 2 - 1) * np.array([np.sin(angle), np.cos(angle)])
        gaps = np.hypot(*(placed[:, :2] - center).T) - placed[:, 2] - size / 2
        outside = (center < size).any() or (center > np.array(size_hw) - size).any()
        if outside or (gaps < (-1.5 if touches else diameter / 2)).any():
            continue
        placed = np.vstack([placed, [*center, size / 2]])
        is_coin = len(placed) <= count
        circle = coins[generator.integers(len(coins))] if is_coin else (171, 116, 32)
        colors, disc = make_sprite("coin" if is_coin else "eye", circle, size)
        top, left = (center - size / 2).round().astype(int)
        window = slice(top, top + size), slice(left, left + size)
        pixels[window][disc] = np.rot90(colors, generator.integers(4))[disc]
        labels[window][disc] = len(placed) if is_coin else -len(placed)
    return pixels, labels


def add_stripes(pixels, labels):
    """Invert vertical stripes of the background, which makes every tile salient."""
    is_stripe = (np.arange(labels.shape[1]) % 200 < 30) & (labels == 0)
    return np.where(is_stripe[..., None], 255 - pixels, pixels)


def compute_iou(first, second):
    return np.count_nonzero(first & second) / max(1, np.count_nonzero(first | second))


def count_matches(instances, labels):
    """Count the true objects that some instance matches with an IoU over 0.5."""
    areas, found = np.bincount(labels[labels > 0]), 0
    for instance in instances:
        shared = np.bincount(np.maximum(labels[instance.window][instance.crop], 0), minlength=len(areas))
        found += (shared[1:] / (areas + instance.area - shared)[1:]).max(initial=0) > 0.5
    return int(found)
