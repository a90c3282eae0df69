import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from masklike.storage.items import assign_unique_stems


@pytest.mark.parametrize(
    "expected",
    [
        {"1.jpg": "1.jpg", "1.png": "1.png", "a/1.jpg": "a/1", "v1.2.jpg": "v1.2"},
        {"Cat.jpg": "Cat.jpg", "cat.jpg": "cat.jpg~2"},
        {"x.jpg": "x.jpg", "x.png/y.jpg": "x.png/y"},
    ],
)
def test_only_names_that_share_a_stem_keep_their_extension(expected):
    assert assign_unique_stems(list(expected)) == list(expected.values())


NAME_FRAGMENTS = ["a", "A", "é", "e\u0301", ".png", ".jpg", ".JPG", "~2", "/a", "x" * 120]
NAMES = st.lists(st.sampled_from(NAME_FRAGMENTS), max_size=4).map(lambda fragments: f"a{''.join(fragments)}")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sets(st.builds(str.__add__, NAMES, st.sampled_from([".png", ".jpg"])), max_size=12))
def test_masks_never_collide_on_any_file_system(image_names):
    masks = [
        unicodedata.normalize("NFC", f"{stem}.png").lower()
        for stem in assign_unique_stems(sorted(image_names))
    ]
    assert len(set(masks)) == len(image_names)
    assert not [mask for mask in masks for other in masks if other.startswith(f"{mask}/")]
    assert all(len(mask.rpartition("/")[2].encode()) <= 255 for mask in masks)
