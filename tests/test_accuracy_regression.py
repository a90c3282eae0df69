"""Minimum IoU of the real small networks on scikit-image's sample images.

The ground truth comes from classical image processing or from geometry, never from masklike's output.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from scenes import EXAMPLE_COINS, compute_iou, make_background, make_scene
from scipy import ndimage
from skimage import color, data, filters, segmentation, transform

from masklike import Example, Segmenter

# Each minimum is 2 to 3 points below the IoU measured in float32, to allow for bfloat16 and other CPUs.
MIN_FAST_IOU = {"coins": 94, "stain": 94, "pasted coins": 93, "pasted eyes": 93, "silhouette": 91}
MIN_BALANCED_IOU = {"pasted coins": 95, "silhouette": 91}  # Fewer episodes, because each is slower.
MIN_BASELINE_MEAN_IOU = {"rebase": 77, "persam": 32, "gf-sam": 92, "insid3": 76}


class Episode(NamedTuple):
    reference: Example
    query_image: np.ndarray
    query_mask: np.ndarray


def split_episode(image, mask, reference_window, query_window):
    reference = Example(image[reference_window], mask[reference_window])
    return Episode(reference, image[query_window], mask[query_window])


def segment_coins():
    """Segment the coins by a watershed of the gradient, seeded at the darkest and brightest pixels."""
    image = data.coins()
    markers = np.select([image < 30, image > 150], [1, 2])
    mask = ndimage.binary_fill_holes(segmentation.watershed(filters.sobel(image), markers) == 2)
    return ndimage.binary_opening(mask, iterations=3)


def build_stain_episode():
    """Segment the brown DAB stain by color deconvolution, smoothing and Otsu's threshold."""
    image = data.immunohistochemistry()
    stain = filters.gaussian(color.rgb2hed(image)[..., 2], sigma=6)
    return split_episode(image, stain > filters.threshold_otsu(stain), np.s_[256:], np.s_[:256])


def build_distractor_episode(sign):
    """Paste coins (positive labels) and eyes (negative labels) on textures; `sign` selects the target."""
    image, labels = make_scene((360, 400), 2, 70, 1, coins=EXAMPLE_COINS, eyes=1)
    query_image, query_labels = make_scene((400, 480), 3, 56, 2, eyes=3, texture="gravel")
    return Episode(Example(image, np.sign(labels) == sign), query_image, np.sign(query_labels) == sign)


def build_silhouette_episode():
    """Fill the horse silhouette, whose legs are thinner than a patch, with brick texture."""

    def draw_silhouette(mask, seed):
        foreground = make_background(mask.shape, seed, "brick")[..., [1, 0, 2]]
        return np.where(mask[..., None], foreground, make_background(mask.shape, seed)), mask

    mask = ~data.horse()
    query_mask = transform.rotate(np.pad(mask[:, ::-1], 40), 15, order=0)
    return Episode(Example(*draw_silhouette(mask, 1)), *draw_silhouette(query_mask, 2))


@cache
def build_episodes():
    return {
        "coins": split_episode(data.coins(), segment_coins(), np.s_[:, :134], np.s_[:, 134:]),
        "stain": build_stain_episode(),
        "pasted coins": build_distractor_episode(1),
        "pasted eyes": build_distractor_episode(-1),
        "silhouette": build_silhouette_episode(),
    }


def measure_iou(segmenter, episode_name):
    """Return the episode's IoU in percent, with the presence threshold disabled."""
    episode = build_episodes()[episode_name]
    result = segmenter.segment(episode.query_image, segmenter.learn([episode.reference]), min_score=0)
    return 100 * compute_iou(result.mask, episode.query_mask)


@pytest.fixture(scope="module")
def balanced_segmenter():
    return Segmenter("balanced")


@pytest.fixture(scope="module")
def baseline_segmenters():
    """The baselines share one pair of networks, in float32: rounding can change their discrete prompts."""
    return {method: Segmenter("fast", method=method, runtime="torch") for method in MIN_BASELINE_MEAN_IOU}


def test_watershed_ground_truth_has_every_coin():
    _, coin_count = ndimage.label(segment_coins())
    assert coin_count == 24


@pytest.mark.parametrize(("episode_name", "min_iou"), MIN_FAST_IOU.items())
def test_fast_preset_reaches_min_iou(fast_segmenter, episode_name, min_iou):
    assert measure_iou(fast_segmenter, episode_name) >= min_iou


@pytest.mark.parametrize(("episode_name", "min_iou"), MIN_BALANCED_IOU.items())
def test_balanced_preset_reaches_min_iou(balanced_segmenter, episode_name, min_iou):
    assert measure_iou(balanced_segmenter, episode_name) >= min_iou


@pytest.mark.filterwarnings("ignore:INSID3 was published on DINOv3")
@pytest.mark.parametrize(("method", "min_iou"), MIN_BASELINE_MEAN_IOU.items())
def test_baseline_reaches_min_mean_iou(baseline_segmenters, method, min_iou):
    assert np.mean([measure_iou(baseline_segmenters[method], name) for name in build_episodes()]) >= min_iou


@pytest.mark.usefixtures("fast_segmenter")  # Shares its networks and cached features.
@pytest.mark.parametrize("episode_name", ["pasted coins", "pasted eyes", "silhouette"])
def test_min_iou_detects_disabled_edge_refinement(episode_name):
    segmenter = Segmenter("fast", options={"colour": False})
    assert measure_iou(segmenter, episode_name) < MIN_FAST_IOU[episode_name]
