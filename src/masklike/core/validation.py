"""How well a class's examples predict each other."""

from dataclasses import dataclass

MAX_FOLD_COUNT = 8  # With more positive references, several are left out at a time.


@dataclass(frozen=True)
class ClassValidation:
    """The leave-one-out accuracy of one class.

    Attributes:
        iou: The mean IoU on examples that were left out of the fit, from 0 to 1.
        example_ious: That of each positive image, in order. Empty for a class that uses the pixel head,
            whose `iou` is measured on held-out stripes of its examples.
        outlier_index: The index in `example_ious` of an example that disagrees with the others, or None.
    """

    iou: float
    example_ious: tuple[float, ...] = ()
    outlier_index: int | None = None
