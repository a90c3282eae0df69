"""Convert results to FiftyOne labels."""

import os
import warnings
from typing import TYPE_CHECKING, Any

from masklike.adapters.reading import apply_concept_reading
from masklike.core.errors import InputError, MasklikeWarning, import_extra
from masklike.core.result import Result

if TYPE_CHECKING:
    from masklike.core.concept import Concept
    from masklike.inference.segmenter import Segmenter


def to_fiftyone(result: Result) -> Any:
    """Return `fiftyone.Detections` with relative boxes and (h, w) bool masks cropped to them."""
    os.environ.setdefault("FIFTYONE_DO_NOT_TRACK", "true")  # Importing it would send usage statistics.
    fo = import_extra("fiftyone", "fiftyone", "Converting to FiftyOne")
    height, width = result.size_hw
    detections = []
    for instance in result.instances:
        left, top, right, bottom = instance.box
        box = [left / width, top / height, (right - left) / width, (bottom - top) / height]
        label, score = instance.class_name, instance.score
        detections.append(fo.Detection(label=label, bounding_box=box, mask=instance.crop, confidence=score))
    return fo.Detections(detections=detections)


def label_samples(samples: Any, segmenter: Segmenter, concept: Concept, field: str = "masklike") -> None:
    """Segment FiftyOne samples and store their detections. Unreadable files cause a warning.

    Args:
        samples: A FiftyOne dataset or view.
        segmenter: The segmenter to run.
        concept: The concept to find. Its channel and intensity range apply unless `segmenter` sets others.
        field: The label field. Samples in which it is set are skipped, so a second call resumes.
    """
    segmenter = apply_concept_reading(segmenter, concept)
    for sample in samples.iter_samples(autosave=True):
        if sample.has_field(field) and sample[field] is not None:
            continue
        try:
            # By path, as FiftyOne's own loader would truncate 16-bit images to 8 bits.
            sample[field] = to_fiftyone(segmenter.segment(sample.filepath, concept))
        except InputError as error:
            warnings.warn(str(error), MasklikeWarning, stacklevel=2)
