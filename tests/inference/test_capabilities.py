"""The default method's capabilities, with the real `fast` networks on scenes whose objects are known."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scenes import EXAMPLE_COINS, compute_iou, count_matches, make_background, make_scene
from skimage import data

from masklike import Example, Segmenter
from masklike.core.errors import InputError, MasklikeWarning
from masklike.models.decoder import SamEmbedding

EXAMPLE, LABELS = make_scene((400, 400), 3, 70, 1, coins=EXAMPLE_COINS, eyes=2)
COINS, EYES = Example(EXAMPLE, LABELS > 0, "coin"), Example(EXAMPLE, LABELS < 0, "eye")
QUERY, TRUTH = make_scene((360, 480), 3, 70, 2, eyes=2)


@pytest.fixture(scope="module")
def coin(fast_segmenter):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MasklikeWarning)
        return fast_segmenter.learn([COINS])


def test_the_mask_follows_a_moved_and_mirrored_target(fast_segmenter, coin):
    for change in (
        np.asarray,
        np.fliplr,
        np.flipud,
        lambda array: np.pad(array, [(90, 0), (0, 70)] + [(0, 0)] * (array.ndim - 2), "edge"),
    ):
        assert compute_iou(fast_segmenter.segment(change(QUERY), coin).mask, change(TRUTH) > 0) > 0.85


def test_a_result_does_not_depend_on_order_threads_or_the_form_of_the_image(fast_segmenter, coin, tmp_path):
    first = fast_segmenter.segment(QUERY, coin)
    Image.fromarray(QUERY).save(tmp_path / "target.png")
    fast_segmenter.networks[0]._memory_cache.clear()
    images = [data.coffee(), tmp_path / "target.png", data.rocket(), Image.fromarray(QUERY)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: fast_segmenter.segment(image, coin), images))
    assert all(other.score == first.score and (other.mask == first.mask).all() for other in results[1::2])


@pytest.mark.parametrize(
    "image", [data.rocket(), make_background((300, 300), 4), np.full((200, 300, 3), 128, np.uint8)]
)
def test_an_image_without_the_class_comes_back_empty_unless_forced(fast_segmenter, coin, image):
    result = fast_segmenter.segment(image, coin)
    assert result.score < 0.5 < fast_segmenter.segment(QUERY, coin).score
    assert result.instances == () and result.mask.shape == image.shape[:2] and not result.mask.any()
    forced = fast_segmenter.segment(image, coin, min_score=0)
    assert forced.score == result.score and forced.mask.any()


def test_negative_images_and_regions_lower_the_score_of_similar_objects(fast_segmenter):
    pixels, labels = make_scene((400, 400), 2, 70, 1, coins=EXAMPLE_COINS)
    eyes, eye_labels = make_scene((400, 400), 0, 70, 3, eyes=3)
    further_eyes = make_scene((400, 400), 0, 70, 4, eyes=2)[0]
    scores = []
    for negatives in ([], [Example(eyes, negative=True)], [Example(eyes, eye_labels < 0, negative=True)]):
        concept = fast_segmenter.learn([Example(pixels, labels > 0), *negatives])
        scores.append(fast_segmenter.segment(further_eyes, concept).score)
    assert max(scores[1:]) < min(0.5, scores[0] - 0.05)
    assert compute_iou(fast_segmenter.segment(QUERY, concept).mask, TRUTH > 0) > 0.85


def test_a_false_alarm_rate_sets_the_threshold_from_negatives(fast_segmenter):
    negatives = [Example(make_background((300, 300), seed), negative=True) for seed in range(5, 11)]
    concept = fast_segmenter.learn([COINS, *negatives], false_alarm_rate=0.25)
    highest = max(fast_segmenter.segment(example.image, concept).score for example in negatives)
    assert highest < concept.min_score <= highest + 0.001
    assert fast_segmenter.segment(QUERY, concept).mask.any()
    with pytest.raises(InputError, match="needs 99 images"):
        fast_segmenter.learn([COINS, *negatives], false_alarm_rate=0.01)


def test_touching_objects_are_counted_one_by_one(fast_segmenter, coin):
    pixels, labels = make_scene((480, 480), 8, 70, 3, touching=0.9)
    instances = fast_segmenter.segment(pixels, coin).instances
    assert len(instances) == count_matches(instances, labels) == 8
    assert np.sum([instance.mask for instance in instances], axis=0).max() == 1
    assert all(instance.class_name == "coin" and 0.5 < instance.score <= 1 for instance in instances)


def test_classes_share_one_pass_and_compete_unless_they_may_overlap(fast_segmenter, monkeypatch):
    concept = fast_segmenter.learn([COINS, EYES, Example(EXAMPLE, LABELS != 0, "disc")])
    calls, encode = [], fast_segmenter.networks[0].encode
    monkeypatch.setattr(
        fast_segmenter.networks[0], "encode", lambda pixels: (calls.append(1), encode(pixels))[1]
    )
    shared = fast_segmenter.segment(QUERY, concept, overlap=True)
    assert len(calls) == 1 and concept.classes == ("coin", "eye", "disc")
    for name, truth in zip(concept.classes, (TRUTH > 0, TRUTH < 0, TRUTH != 0), strict=True):
        assert compute_iou(shared.mask_of(name), truth) > 0.8
    apart = fast_segmenter.segment(QUERY, concept)
    assert np.sum([apart.mask_of(name) for name in concept.classes], axis=0).max() == 1
    assert compute_iou(apart.mask, shared.mask) > 0.97


def test_a_class_of_wholes_does_not_erase_the_class_of_their_parts(fast_segmenter):
    image, (rows, columns) = data.astronaut(), np.ogrid[:512, :512]
    face, head = (
        np.hypot((columns - 224) / x, (rows - y) / (1.2 * x)) < 1 for x, y in ((42, 122), (78, 108))
    )
    concept = fast_segmenter.learn(
        [Example(image, head, "head"), Example(image, face, "face")], validate=False
    )
    query = np.roll(image, (30, 60), axis=(0, 1))
    overlapping, exclusive = (fast_segmenter.segment(query, concept, overlap=x) for x in (True, False))
    assert compute_iou(exclusive.mask_of("face"), overlapping.mask_of("face")) > 0.8


def test_sam_proposes_no_masks_for_a_crowd(monkeypatch):
    segmenter, outputs = Segmenter("fast", options={"sam": True}), []
    concept, decode = segmenter.learn([COINS]), SamEmbedding.decode
    monkeypatch.setattr(SamEmbedding, "decode", lambda *x: (outputs.append(x[2]), decode(*x))[1])
    for count, has_proposals in ((3, True), (10, False)):
        outputs.clear()
        pixels, labels = make_scene((600, 600), count, 60, 3)
        assert count_matches(segmenter.segment(pixels, concept).instances, labels) == count
        assert ("all" in outputs) == has_proposals


@pytest.mark.parametrize("mark", [{"box": (82, 104, 123, 145)}, {"clicks": [(102, 125)]}, "painted"])
def test_one_labeled_instance_among_many_finds_them_all(fast_segmenter, mark):
    left, right = data.coins()[:, :134], data.coins()[:, 134:]
    disc = np.hypot(*(np.indices(left.shape) - np.array([125, 102])[:, None, None])) < 18.5
    if mark != "painted":
        assert compute_iou(fast_segmenter.prompt(left, **mark), disc) > 0.85
    example = Example(left, disc) if mark == "painted" else Example(left, **mark)
    assert 15 <= len(fast_segmenter.segment(right, fast_segmenter.learn([example])).instances) <= 17


@pytest.mark.parametrize("size_hw", [(400, 400), (1100, 1100)], ids=["whole", "in tiles"])
def test_sam_runs_only_on_images_that_reach_the_threshold(fast_segmenter, monkeypatch, size_hw):
    segmenter, calls = Segmenter("fast", options={"sam": True}), []
    pixels, labels = make_scene((400, 400), 1, 24, 1, coins=EXAMPLE_COINS)
    concept, query = segmenter.learn([Example(pixels, labels > 0)]), make_scene(size_hw, 1, 24, 5)[0]
    embed = segmenter.networks[1].embed
    monkeypatch.setattr(segmenter.networks[1], "embed", lambda pixels: (calls.append(1), embed(pixels))[1])
    absent = segmenter.segment(query, concept, min_score=1)
    assert not calls and not absent.instances
    forced = segmenter.segment(query, concept, min_score=0)
    assert calls and forced.instances and forced.score == absent.score


def test_a_photo_that_shows_the_object_larger_is_not_tiled(fast_segmenter, coin, monkeypatch):
    large = Image.fromarray(QUERY).resize((2880, 2160))
    calls, encode = [], fast_segmenter.networks[0].encode
    monkeypatch.setattr(
        fast_segmenter.networks[0], "encode", lambda pixels: (calls.append(1), encode(pixels))[1]
    )
    assert compute_iou(fast_segmenter.segment(large, coin).mask[3::6, 3::6], TRUTH > 0) > 0.85
    assert len(calls) <= 2


def test_suspect_examples_get_a_warning(fast_segmenter):
    speck, scattered = np.zeros((400, 400), bool), np.zeros((400, 400), bool)
    speck[5, 5] = True
    with pytest.warns(MasklikeWarning, match="only a few pixels"):
        fast_segmenter.learn([Example(EXAMPLE, speck)])
    scattered[170:230, 170:230] = True
    with pytest.warns(MasklikeWarning, match="not found in its own image"):
        fast_segmenter.learn([Example(np.full_like(EXAMPLE, 90), scattered)])
    wrong = Example(data.astronaut(), class_name="coin", box=(355, 0, 465, 290))
    with pytest.warns(MasklikeWarning, match="unlike the other examples") as caught:
        fast_segmenter.learn([COINS, Example(QUERY, TRUTH > 0, "coin"), wrong])
    assert len(caught) == 1


def test_suggestions_cover_each_kind_of_image(fast_segmenter):
    images = [make_background((200, 200), seed) for seed in range(4)] + [data.coffee(), data.coffee()[20:]]
    first, second = fast_segmenter.suggest(images, 2)
    assert first < 4 <= second
