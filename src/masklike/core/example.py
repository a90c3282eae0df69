"""A labeled image that a concept is learned from."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from masklike.core.classes import ClassDefinition
from masklike.core.errors import InputError

if TYPE_CHECKING:
    from masklike.io.images import ImageLike
    from masklike.io.masks import MaskLike

DEFAULT_CLASS, ANOMALY_CLASS = "object", "anomaly"
MAX_EXAMPLES, MAX_CLASSES, MAX_CLICKS = 1000, 255, 256


@dataclass(frozen=True, eq=False)
class Example:
    """An image and its label. Coordinates are pixels of the upright image.

    Attributes:
        image: A path, a PIL image or an array.
        mask: A path, or an (H, W) bool array. An instance label image or ROI set keeps its objects apart.
            If `image` is a volume, a label volume in which undrawn slices are unlabeled.
        class_name: Examples with the same name define one class.
        instance_labels: (H, W) integers, or the path of a label image or an ImageJ ROI set, instead of a
            mask. 0 is background, and each other value is one object. Either may be a GeoJSON file.
        box: (left, top, right, bottom) around the object, instead of a mask.
        clicks: (x, y) points on the object, instead of a mask.
        background_clicks: (x, y) points off the object, to correct a box or clicks.
        negative: The labeled region, or the whole image if there is no label, does not contain the class.
            A negative example whose class has no positive one applies to every class.
        class_definitions: The classes of the data set that it was imported from. Exports keep their ids.

    Raises:
        MasklikeError: There is more than one kind of label, or none in a positive example.
    """

    image: ImageLike
    mask: MaskLike | None = None
    class_name: str = DEFAULT_CLASS
    _: KW_ONLY
    instance_labels: MaskLike | None = None
    box: Sequence[float] | None = None
    clicks: Sequence[Sequence[float]] = ()
    background_clicks: Sequence[Sequence[float]] = ()
    negative: bool = False
    class_definitions: Sequence[ClassDefinition] = ()

    def __post_init__(self) -> None:
        if self.is_prompted or len(self.background_clicks):
            if self.mask is not None:
                raise InputError("An example has both a mask and a box or clicks. Give one or the other.")
            if self.instance_labels is not None:
                raise InputError("An example has both instance_labels and a box or clicks. Give only one.")
        has_both = self.mask is not None and self.instance_labels is not None
        if has_both and not isinstance(self, AnnotatedExample):
            raise InputError("An example has both a mask and instance_labels. Give one or the other.")
        if self.is_negative_image and not self.negative:
            raise InputError(
                "An example marks nothing. Give it a mask, instance_labels, a box or clicks, "
                "or set negative=True if the image does not contain the class."
            )
        if not isinstance(self.class_name, str) or not self.class_name.strip():
            raise InputError(f"The class name {self.class_name!r} is not usable. Give a non-empty string.")

    @property
    def is_negative_image(self) -> bool:
        """Whether the whole image is a negative example."""
        return self.mask is None and self.instance_labels is None and not self.is_prompted

    @property
    def is_prompted(self) -> bool:
        """Whether SAM predicts the mask from a box or clicks."""
        return self.box is not None or len(self.clicks) > 0


@dataclass(frozen=True, eq=False)
class AnnotatedExample(Example):
    """An imported example, with both the union of its objects as `mask` and their `instance_labels`."""


def is_negative_for_class(name: str, class_name: str, classes: Sequence[str]) -> bool:
    """Return whether a negative named `name` applies to `class_name`. An unknown name applies to all."""
    return name == class_name or name not in classes
