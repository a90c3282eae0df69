"""A CVAT auto-annotation function: pass this module's name to `cvat-cli task auto-annotate`."""

from types import ModuleType
from typing import Any

from PIL.Image import Image

from masklike.adapters.reading import apply_concept_reading
from masklike.core.concept import Concept
from masklike.core.errors import import_extra
from masklike.core.result import Result
from masklike.inference.segmenter import Segmenter
from masklike.io.exports.polygons import trace_edge_polygons
from masklike.io.rle import encode_cvat


def create(concept: str, **settings: Any) -> DetectionFunction:
    """Return the auto-annotation function for a saved concept.

    Args:
        concept: The path of the concept file. Its preset, method, options, channel and intensity
            range are used.
        **settings: Further `Segmenter` arguments, such as `device`.
    """
    loaded = Concept.load(concept)
    concept_settings = {name: loaded.made_by[name] for name in ("preset", "method")}
    return DetectionFunction(Segmenter(**concept_settings | settings), loaded)


class DetectionFunction:
    """The function that `annotate_task` runs. Classes match the task's labels by name."""

    def __init__(self, segmenter: Segmenter, concept: Concept) -> None:
        self._segmenter = apply_concept_reading(segmenter, concept)
        self._concept = concept
        sdk = _import_sdk()
        labels = [sdk.label_spec(name, index, type="mask") for index, name in enumerate(concept.classes)]
        self.spec = sdk.DetectionFunctionSpec(labels=labels)

    def detect(self, context: Any, image: Image) -> list[Any]:
        """Return the CVAT shapes for one frame."""
        result = self._segmenter.segment(image, self._concept, min_score=context.conf_threshold)
        shapes = to_cvat(result, polygons=context.conv_mask_to_poly)
        return [shape for shape in shapes if shape.score >= (context.conf_threshold or 0)]


def to_cvat(result: Result, *, polygons: bool = False) -> list[Any]:
    """Return CVAT shapes with label ids from 0. The polygons of one instance share a group."""
    sdk, classes, shapes = _import_sdk(), list(result.scores), []
    for number, instance in enumerate(result.instances, 1):
        label, score = classes.index(instance.class_name), float(instance.score)
        if polygons:
            parts = [part.ravel().astype(float).tolist() for part in trace_edge_polygons(instance)]
            group = number if len(parts) > 1 else 0
            shapes += [sdk.polygon(label, part, score=score, group=group) for part in parts]
        else:
            left, top, right, bottom = instance.box
            points = [*encode_cvat(instance.crop), left, top, right - 1, bottom - 1]
            shapes.append(sdk.mask(label, list(map(float, points)), score=score))
    return shapes


def _import_sdk() -> ModuleType:
    return import_extra("cvat_sdk.auto_annotation", "cvat", "The CVAT function")
