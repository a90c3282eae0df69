"""Read mask files and label maps: select the foreground labels, or reject an ambiguous file."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from masklike.core.errors import InputError, MasklikeWarning
from masklike.core.example import Example
from masklike.io.decoders import translate_read_errors
from masklike.io.decoders.raw_image import RawImage
from masklike.io.imagej_rois import is_roi_file, read_roi_labels
from masklike.io.images import ImageLike, describe_source, read_image, read_raw_image
from masklike.io.instance_labels import compact_labels
from masklike.io.intensity import iter_row_blocks
from masklike.io.mask_alpha import apply_alpha
from masklike.io.mask_labels import IGNORE, Labels, MaskValue, extract_exact_labels
from masklike.io.mask_quantization import quantize_if_soft
from masklike.io.read_options import ReadOptions, format_option_name

type MaskLike = str | os.PathLike[str] | Image.Image | np.ndarray

_MIN_BORDER_FRACTION = 0.9  # A label that covers this fraction of the image border is a background candidate.
_DARK_PAINT_LEVELS = (8, 64)  # Grays that a user may pick for black. Lower values are class indices.
_VALUE_OPTION = format_option_name("mask_value")


def read_mask(source: MaskLike, size_hw: tuple[int, int], options: ReadOptions = ReadOptions()) -> np.ndarray:
    """Read a binary mask, inferring its foreground unless `options.mask_value` is set.

    Args:
        source: A path, PIL image, or (H, W) or (H, W, C) array.
        size_hw: The height and width of the annotated image.
        options: The foreground value, page and size limits.

    Returns:
        (H, W) bool, True for foreground. All False for a blank mask.

    Raises:
        InputError: The mask is unreadable, differs from `size_hw` or has an ambiguous foreground.
    """
    return read_mask_objects(source, size_hw, options)[0]


def read_mask_objects(
    source: MaskLike, size_hw: tuple[int, int], options: ReadOptions = ReadOptions()
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the mask of `read_mask` and, if it has one value per object, its compact (H, W) labels."""
    if is_roi_file(source):
        instance_labels = read_instance_labels(source, size_hw, options)
        return instance_labels > 0, instance_labels
    name = describe_source(source)
    with translate_read_errors(f"the mask ({name})"):
        raw_image = read_raw_image(source, replace(options, channel=None))
        check_same_size(raw_image.size_hw, size_hw)
        if isinstance(source, np.ndarray) and source.dtype == bool and source.ndim == 2:
            return source, None
        labels = _extract_labels(raw_image, exact_values=options.mask_value is not None)
        if options.mask_value is None:
            selected, assumption = _infer_foreground(labels, raw_image)
            if assumption:
                warnings.warn(f"The mask ({name}) was read {assumption}", MasklikeWarning, stacklevel=3)
        elif options.mask_value == "all":
            selected = _select_all_foreground(labels, has_palette=raw_image.palette is not None)
            selected = labels.is_white if _has_dark_strokes(labels) else selected
        else:
            selected = labels.match_value(options.mask_value)
            if not selected.any() and len(labels.areas) > 1:
                remedy = f"Give {_VALUE_OPTION} one of: {labels.format_values()}."
                raise InputError(f"it holds no value {options.mask_value}. {remedy}")
        has_objects = selected.sum() > 1 and options.mask_value in (None, "all")
        return labels.to_mask(selected), _number_objects(labels, selected) if has_objects else None


def read_instance_labels(
    source: MaskLike, size_hw: tuple[int, int], options: ReadOptions = ReadOptions()
) -> np.ndarray:
    """Read labels in which 0 is background and each other value or color is one object.

    Args:
        source: An (H, W) integer array, a PIL image, or the path of a label image or an ImageJ ROI set.
        size_hw: The height and width of the annotated image.
        options: The page and size limits.

    Returns:
        (H, W) unsigned integers that number the objects from 1 in raster order.

    Raises:
        InputError: The labels are unreadable, negative or not integers, or differ from `size_hw`.
    """
    with translate_read_errors(f"the instance labels ({describe_source(source)})"):
        if is_roi_file(source):
            return compact_labels(read_roi_labels(describe_source(source), size_hw))
        if not isinstance(source, str | os.PathLike | Image.Image):
            values = np.asarray(source)
            if values.ndim != 2 or values.dtype.kind not in "iu":
                actual = f"they have the type {values.dtype} and the shape {values.shape}"
                raise InputError(f"{actual}. Give instance_labels as (H, W) integers.")
            check_same_size(values.shape, size_hw)
            _check_label_values(values)
            return compact_labels(values)
        raw_image = read_raw_image(source, replace(options, channel=None))
        check_same_size(raw_image.size_hw, size_hw)
        if raw_image.is_lossy:
            raise InputError("lossy compression has changed their values. Save them as PNG or TIFF.")
        values = raw_image.values  # ImageJ stores 32-bit labels as floats.
        _check_label_values(values if raw_image.nodata is None else np.where(raw_image.nodata, 0, values))
        labels = apply_alpha(extract_exact_labels(raw_image), raw_image, exact_values=True)
        if labels.transparent_row is not None or np.isnan(labels.numbers).any():
            return _number_objects(labels, _select_all_foreground(labels, has_palette=False))
        is_outline = labels.is_ignored & (labels.numbers == IGNORE) & ~labels.is_white  # In VOC's palette.
        return _number_objects(labels, (labels.numbers != 0) & ~is_outline)


def is_binary_drawing(source: MaskLike, options: ReadOptions = ReadOptions()) -> bool:
    """Return whether a file is for `read_mask`: it is lossy, soft-edged or 0/255, or has a `mask_value`."""
    with translate_read_errors(f"the mask ({describe_source(source)})"):
        raw_image = read_raw_image(source, replace(options, channel=None))
        labels = _extract_labels(raw_image, exact_values=True)
    is_black_and_white = raw_image.palette is None and sorted(labels.numbers.tolist()) == [0, 255]
    has_foreground_value = options.mask_value not in (None, "all")
    return raw_image.is_lossy or labels.is_quantized or is_black_and_white or has_foreground_value


def _check_label_values(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and np.any(values != np.floor(values)):
        raise InputError("some values are not integers. Give 0 for background and one integer per object.")
    if (minimum := values.min()) < 0:
        raise InputError(f"they hold the negative value {minimum}. Give 0 for background, and ids from 1.")


def _number_objects(labels: Labels, selected: np.ndarray) -> np.ndarray:
    """Return compact (H, W) labels with one object for each row that (N,) bool `selected` marks."""
    return compact_labels((labels.index + 1) * labels.to_mask(selected))


def read_label_map(
    source: MaskLike,
    size_hw: tuple[int, int],
    names: Mapping[MaskValue, str] | Sequence[str] | None = None,
    options: ReadOptions = ReadOptions(),
) -> dict[str, np.ndarray]:
    """Read a label map as one binary mask per class.

    Args:
        source: A path, PIL image, or (H, W) or (H, W, C) array.
        size_hw: The height and width of the annotated image.
        names: The class name of each value or (R, G, B) color to read, or a list indexed by value
            whose first entry is the background. By default, each class is named after its value.
        options: The page and size limits.

    Returns:
        An (H, W) bool mask for each class that is present.

    Raises:
        InputError: The label map is unreadable or differs from `size_hw`.
    """
    with translate_read_errors(f"the mask ({describe_source(source)})"):
        raw_image = read_raw_image(source, replace(options, channel=None))
        check_same_size(raw_image.size_hw, size_hw)
        labels = _extract_labels(raw_image, exact_values=True)
    if names is None:
        rows = np.flatnonzero(_select_all_foreground(labels, has_palette=raw_image.palette is not None))
        return {
            labels.name(row): labels.to_mask(np.arange(len(labels.areas)) == row) for row in rows.tolist()
        }
    classes: dict[str, np.ndarray] = {}
    for value, name in names.items() if isinstance(names, Mapping) else enumerate(names[1:], start=1):
        classes[name] = classes.get(name, False) | labels.match_value(value)
    return {name: labels.to_mask(rows) for name, rows in classes.items() if rows.any()}


def read_label_map_examples(
    image: ImageLike, source: MaskLike, names: Mapping[MaskValue, str], options: ReadOptions = ReadOptions()
) -> list[Example]:
    """Return one example for each class in `names` that the label map contains."""
    masks = read_label_map(source, read_image(image, options, min_side=1).size_hw, names, options)
    if not masks:
        raise InputError(f"The mask ({describe_source(source)}) holds none of the --labels. Check them.")
    return [Example(image, mask, name) for name, mask in masks.items()]


def check_same_size(mask_hw: Sequence[int], image_hw: Sequence[int]) -> None:
    """Raise `InputError` if an annotation's size differs from its image's."""
    if tuple(mask_hw) == tuple(image_hw):
        return
    sizes = f"it is {mask_hw[1]}x{mask_hw[0]} pixels but its image is {image_hw[1]}x{image_hw[0]}"
    if tuple(mask_hw) == tuple(image_hw)[::-1]:
        raise InputError(
            f"{sizes}: width and height are swapped. The image's EXIF rotation was probably ignored or "
            "stripped. Rotate one of the two so that they match when viewed."
        )
    raise InputError(f"{sizes}. Mark the image at its own size, or give the image that was marked.")


def _extract_labels(raw_image: RawImage, *, exact_values: bool) -> Labels:
    """Return the labels that were painted. With `exact_values`, a few values are never a soft edge."""
    labels = apply_alpha(extract_exact_labels(raw_image), raw_image, exact_values=exact_values)
    if labels.transparent_row is not None or labels.is_quantized:
        return labels
    return quantize_if_soft(labels, is_lossy=raw_image.is_lossy, exact_values=exact_values)


def _infer_foreground(labels: Labels, raw_image: RawImage) -> tuple[np.ndarray, str | None]:
    """Return (N,) bool that selects the foreground, and the assumption to warn about, if any."""
    has_palette = raw_image.palette is not None
    if len(labels.areas) == 2:
        return _select_binary_foreground(labels, has_palette=has_palette), None
    remedy = f"If the gray is a class, choose with {_VALUE_OPTION}."
    if _is_trimap(labels):
        return labels.is_white, f"as a trimap: white is the object, and its mid gray is excluded. {remedy}"
    if _has_dark_strokes(labels):
        return labels.is_white, f"as binary: white is the object, and its dark gray is background. {remedy}"
    selected = _select_all_foreground(labels, has_palette=has_palette)
    if selected.sum() > 1:
        _check_instance_labels(labels, selected, is_high_depth=raw_image.values.itemsize > 1)
        return selected, f"as {selected.sum()} objects of one class."
    # 255 is either VOC's ignore label beside a class, or the object beside a dark stroke.
    white = labels.is_white & labels.is_ignored & ~selected
    if white.any() and not _is_outline(labels, white, selected):
        is_paint = labels.colors[selected].max() >= _DARK_PAINT_LEVELS[0]
        is_larger = labels.areas[selected].sum() > (2 if is_paint else 1) * labels.areas[white].sum()
        if labels.is_quantized or not is_larger:  # Label maps have exact values.
            raise _create_ambiguity_error(labels, selected | white)
        if is_paint:
            return selected, f"as a label map in which 255 is ignored. Otherwise, give {_VALUE_OPTION} 255."
    return selected, None


def _select_binary_foreground(labels: Labels, *, has_palette: bool) -> np.ndarray:
    """Return (2,) bool that selects the foreground of a two-label mask."""
    black, is_white = labels.is_black, labels.is_white
    border_fractions = labels.compute_border_fractions()
    covers_border = border_fractions >= _MIN_BORDER_FRACTION
    if labels.transparent_row is not None:
        return np.arange(2) != labels.transparent_row
    if labels.numbers[is_white].tolist() == [0] and labels.numbers[black].tolist() == [255]:
        # An inverted gray palette: the indices and the colors imply opposite foregrounds.
        if covers_border.any():
            return ~covers_border
    elif black.sum() == 1:
        # Black on white may be either polarity. Only a palette's order disambiguates it.
        white_background = is_white & covers_border & (labels.areas > labels.areas.sum() / 2)
        if not white_background.any():
            return ~black
        if has_palette and labels.numbers[white_background] == 0:
            return black
    elif covers_border.any():
        return ~covers_border
    elif is_white.sum() == 1 and np.ptp(labels.colors[~is_white]) > 32:
        return ~is_white
    elif has_palette and border_fractions[labels.numbers == 0].sum() > 0.5:  # Editors reorder palettes.
        return labels.numbers != 0
    raise _create_ambiguity_error(labels, np.ones(2, bool))


def _create_ambiguity_error(labels: Labels, candidates: np.ndarray) -> InputError:
    values = " or ".join(map(labels.name, np.flatnonzero(candidates).tolist()))
    return InputError(
        f"either of two values could be the object. Give {_VALUE_OPTION} the one that is: {values}."
    )


def _has_dark_strokes(labels: Labels) -> bool:
    """Return whether a white-on-black mask was retouched with a little dark gray instead of black."""
    white, dark = labels.is_white, ~labels.is_white & ~labels.is_black
    if white.sum() != 1 or not dark.any() or not labels.is_black.any() or labels.colors.max() > 255:
        return False
    levels = labels.colors[dark].max(axis=1)
    is_gray = np.ptp(labels.colors[dark], axis=1).max() <= 16
    is_paint = (
        is_gray and _DARK_PAINT_LEVELS[0] <= np.median(levels) and levels.max() <= _DARK_PAINT_LEVELS[1]
    )
    is_minor = 2 * labels.areas[dark].sum() <= labels.areas[white].sum()
    is_background = labels.compute_border_fractions()[white].sum() >= _MIN_BORDER_FRACTION
    return bool(is_paint and is_minor and not is_background and not _is_outline(labels, white, dark))


def _is_outline(labels: Labels, outer: np.ndarray, inner: np.ndarray) -> bool:
    """Return whether the `outer` labels form a thin band around the `inner` ones, as in VOC."""
    groups = (outer + 2 * inner).astype(np.uint8)
    # Boundary lengths by the XOR of both groups: 1 is outer and other, 2 inner and other, 3 outer and inner.
    lengths = np.zeros(4)
    for rows in iter_row_blocks(labels.index):
        block = groups[labels.index[rows.start : rows.stop + 1]]
        for neighbor in (block[1:, :-1], block[:-1, 1:]):
            pairs = block[:-1, :-1] ^ neighbor
            lengths += np.bincount(pairs[pairs > 0], minlength=4)
    thickness = 2 * labels.areas[outer].sum() / max(1, lengths[1] + lengths[3])
    is_thin = thickness <= max(8, max(labels.index.shape) / 100)
    return bool(is_thin and lengths[3] >= max(lengths[2], lengths[1] / 3))


def _is_trimap(labels: Labels) -> bool:
    """Return whether the labels are black, mid gray (unknown) and a white that is not the background."""
    gray_levels = sorted(labels.colors[:, 0]) if (labels.colors == labels.colors[:, :1]).all() else []
    has_white_border = labels.compute_border_fractions()[labels.is_white].sum() >= _MIN_BORDER_FRACTION
    return gray_levels in ([0, 127, 255], [0, 128, 255]) and not has_white_border


def _select_all_foreground(labels: Labels, *, has_palette: bool) -> np.ndarray:
    """Return (N,) bool that selects every label except the background and the ignore label."""
    if labels.transparent_row is not None:
        background = np.arange(len(labels.areas)) == labels.transparent_row
    elif labels.is_black.any():
        background = labels.is_black
    else:
        covers_border = labels.compute_border_fractions() >= _MIN_BORDER_FRACTION
        white_background = labels.is_white & covers_border & (len(labels.areas) > 1)
        background = white_background if white_background.any() else has_palette & (labels.numbers == 0)
    foreground = ~background & ~labels.is_ignored
    return np.asarray(foreground if foreground.any() else ~background)


def _check_instance_labels(labels: Labels, selected: np.ndarray, *, is_high_depth: bool) -> None:
    """Raise `InputError` unless the labels are instances: many, connected and similar in area."""
    areas = labels.areas[selected]
    if len(areas) >= (5 if is_high_depth else 20) and areas.max() <= 10 * np.median(areas):
        import cv2
        from scipy.ndimage import find_objects

        # Instances that cross are split, but class maps rarely have this many labels.
        allows_splits = len(areas) >= (20 if is_high_depth else 50)
        remaining_count = (4 if allows_splits else 1.25) * len(areas)
        boxes = find_objects(labels.index + 1)
        for row in np.flatnonzero(selected):
            crop = (labels.index[boxes[row]] == row).view(np.uint8)
            remaining_count -= cv2.connectedComponents(crop)[0] - 1
            if remaining_count < 0:
                break
        else:
            return
    raise InputError(
        f"it holds several labels ({labels.format_values()}). "
        f"Give {_VALUE_OPTION} the object's, or 'all' if each label is one object of the same kind. "
        "For several classes, name them as in --labels 1=cat 2=dog (read_label_map)."
    )
