"""Synthetic sequences with known labels."""

import numpy as np
from scipy.ndimage import gaussian_filter


def create_texture(shape, seed, sigma=1.5):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return noise / noise.std()


def draw_clip(frame_count):
    """Return (N, 64, 96) frames and labels: disk 3 moves right and box 700 left, by one pixel per frame."""
    rows, columns = np.mgrid[:64, :96]
    objects = {
        3: (np.hypot(rows - 18, columns - 20) < 11, 200, 1),
        700: ((abs(rows - 46) < 10) & (abs(columns - 70) < 12), 40, -1),
    }
    frames = np.repeat(115 + 10 * create_texture((1, 64, 96), 0), frame_count, axis=0)
    labels = np.zeros(frames.shape, np.uint16)
    for track_id, (mask, brightness, speed) in objects.items():
        texture = brightness + 12 * create_texture((64, 96), track_id)
        for index in range(frame_count):
            moved = np.roll(mask, speed * index, axis=1)
            frames[index][moved], labels[index][moved] = texture[mask], track_id
    return frames.clip(0, 255).astype(np.uint8), labels


def paint_track_ids(result):
    """Return a result as (H, W) labels. Overlapping instances would add up to an unknown id."""
    return sum((each.mask * each.track_id for each in result.instances), np.zeros(result.size_hw, int))
