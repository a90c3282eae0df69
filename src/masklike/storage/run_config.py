"""The run configuration: every parameter other than the image that affects a result."""

import json
from typing import Any

from masklike.core.concept import Concept
from masklike.core.segment_options import SegmentOptions
from masklike.io.read_options import ReadOptions
from masklike.storage.files import hash_bytes

RunConfig = dict[str, Any]


def create_run_config(concept: Concept, read_options: ReadOptions, options: SegmentOptions) -> RunConfig:
    """Build the run configuration, normalized by a JSON round trip. Its hash is stored with each result.

    An option at its default is omitted, so that adding one keeps stored results valid.
    The read limits and `mask_value` are omitted because they do not change a result.
    """
    values = {
        **concept.made_by,
        "channel": read_options.channel,
        "page": read_options.page,
        "intensity_range": read_options.intensity_range,
        **{
            name: value
            for name in ("bands", "level", "axis", "series")
            if (value := getattr(read_options, name))
        },
        "overlap": False,  # These two defaults are part of the hashes in format 1 directories.
        "tile": True,
        **options.get_overrides(),
        "min_score": float(concept.min_score if options.min_score is None else options.min_score),
        "concept": concept.fingerprint,
    }
    return dict(json.loads(json.dumps(values)))


def describe_difference(old: RunConfig, new: RunConfig) -> str:
    """Describe the first parameter that differs, as a phrase to follow "made with"."""
    for name in new | old:
        old_value, new_value = old.get(name), new.get(name)
        if name == "options" and old_value and new_value:  # Options come and go between versions.
            new_value = {key: new_value.get(key, value) for key, value in old_value.items()}
        if name not in ("concept", "min_score") and old_value != new_value:
            if isinstance(old_value, dict) and isinstance(new_value, dict):
                return describe_difference(old_value, new_value)
            return f"{name.replace('_', '-')} {old_value} (now {new_value})"
    return "other examples"  # Checked last, because the concept's fingerprint depends on the settings.


def hash_run_config(run_config: RunConfig | None) -> str:
    """Return the hash that is stored as `ResultEntry.job`."""
    return hash_bytes(json.dumps(run_config, sort_keys=True).encode())


def hash_search_config(run_config: RunConfig) -> str:
    """Hash a run configuration without its threshold. Equal hashes imply equal scores."""
    return hash_run_config({**run_config, "min_score": None})
