"""Concept files that the first release wrote open whole."""

from dataclasses import replace

import numpy as np
import pytest
from format1_support import EXPECTED, FIXTURES, hash_array
from PIL import Image
from scenes import compute_iou

from masklike import Concept, MasklikeError, Segmenter


@pytest.mark.parametrize("method", EXPECTED["concepts"])
def test_concept_loads_and_reproduces_its_mask(method, settings):
    expected, path = EXPECTED["concepts"][method], FIXTURES / f"concepts/{method}.masklike"
    concept = Concept.load(path)
    assert (list(concept.classes), concept.min_score) == (expected["classes"], expected["min_score"])
    assert concept.fingerprint == expected["fingerprint"]
    hashes = {
        name: {key: hash_array(x) for key, x in state.items()} for name, state in concept.states.items()
    }
    assert hashes == expected["arrays"]
    assert Concept.from_bytes(concept.to_bytes()).fingerprint == expected["fingerprint"]

    segmenter = Segmenter.from_settings(replace(settings, method=method))
    result = segmenter.segment(FIXTURES / "images/a.png", concept, min_score=0)
    assert result.scores == pytest.approx(expected["scores"], abs=1e-3)
    assert compute_iou(result.mask, np.asarray(Image.open(path.with_suffix(".png")))) > 0.98


def test_newer_state_version_survives_saving_and_is_refused(settings):
    concept = Concept.load(FIXTURES / "concepts/masklike.masklike")
    newer = Concept.from_bytes(replace(concept, state_version=99).to_bytes())
    assert (concept.state_version, newer.state_version) == (1, 99)
    assert newer.fingerprint != concept.fingerprint
    with pytest.raises(MasklikeError, match=r"state version 99.*Upgrade"):
        Segmenter.from_settings(settings).segment(FIXTURES / "images/a.png", newer)
