"""Remove instances by size, position and rank."""

from collections import Counter
from collections.abc import Sequence

from masklike.core.result import Instance
from masklike.core.segment_options import SegmentOptions

SLIVER_AREA, SLIVER_RATIO = 20, 0.1  # In pixels, and relative to the typical instance of its class.


def select_instances(
    instances: Sequence[Instance], options: SegmentOptions, remove_slivers: bool
) -> tuple[Instance, ...]:
    """Keep those of the instances, given best first, that pass. `min_area` overrides `remove_slivers`."""
    areas = [instance.area for instance in instances]
    area_sums, square_sums, counts = Counter[str](), Counter[str](), Counter[str]()
    for instance, area in zip(instances, areas, strict=True):
        area_sums[instance.class_name] += area
        square_sums[instance.class_name] += area**2
    selected = []
    for instance, area in zip(instances, areas, strict=True):
        name, min_area = instance.class_name, float(options.min_area or 0)
        if options.min_area is None and remove_slivers:
            min_area = min(SLIVER_AREA, SLIVER_RATIO * square_sums[name] / area_sums[name])
        is_excluded = options.exclude_border and _touches_border(instance)
        if (
            min_area <= area <= (options.max_area or area)
            and not is_excluded
            and counts[name] != options.max_instances
        ):
            counts[name] += 1
            selected.append(instance)
    return tuple(selected)


def _touches_border(instance: Instance) -> bool:
    left, top, right, bottom = instance.box
    return min(left, top, instance.size_hw[1] - right, instance.size_hw[0] - bottom) == 0
