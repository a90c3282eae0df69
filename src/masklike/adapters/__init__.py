"""Connect masklike to other tools, whose libraries are imported on first use."""

from masklike.adapters.fiftyone import label_samples, to_fiftyone
from masklike.adapters.supervision import to_supervision

__all__ = ["label_samples", "to_fiftyone", "to_supervision"]
