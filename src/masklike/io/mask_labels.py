"""Tabulate the distinct values of a mask image, using a few bytes of memory per pixel."""

from dataclasses import dataclass

import numpy as np

from masklike.core.errors import InputError
from masklike.io.decoders.raw_image import RawImage
from masklike.io.intensity import find_8bit_scale, iter_row_blocks, scale_to_uint8

MaskValue = int | tuple[int, int, int]

IGNORE = 255
_MAX_CLASS_INDEX = 64  # 255 is the ignore label only if all other values are below this.
_VOC_IGNORE_COLOR = (224, 224, 192)
MASK_STACK_MESSAGE = "it is a stack of several masks. Give one (H, W) mask for each example."

COLOR_TOLERANCE = 40  # Maximum distance, in 8-bit levels, of a cluster center from the painted color.


@dataclass(frozen=True, eq=False)
class Labels:
    """A mask image as an index map into a table of its N distinct values."""

    index: np.ndarray  # (H, W) table row of each pixel.
    areas: np.ndarray  # (N,) pixel counts.
    colors: np.ndarray  # (N, 3) display colors.
    numbers: np.ndarray  # (N,) gray values or palette indices; NaN for RGB colors.
    is_quantized: bool = False  # The rows are cluster centers of a soft or lossy mask, not exact values.
    transparent_row: int | None = None  # The row of transparent pixels.
    erased: np.ndarray | None = None  # (H, W) bool, True for pixels that no mask includes.

    @property
    def is_black(self) -> np.ndarray:
        return np.abs(self.colors).max(axis=1) <= (0.08 * self.colors.max() if self.is_quantized else 0)

    @property
    def is_white(self) -> np.ndarray:
        return self.colors.min(axis=1) >= 0.9 * (255 if self.colors.max() <= 255 else 65535)

    @property
    def is_ignored(self) -> np.ndarray:
        """(N,) bool, True for the ignore label that VOC-style datasets give to outlines."""
        others = self.numbers[self.numbers != IGNORE]
        has_class_indices = np.all(others < _MAX_CLASS_INDEX) and others.any()
        return (self.numbers == IGNORE) & has_class_indices | (self.colors == _VOC_IGNORE_COLOR).all(axis=1)

    def to_mask(self, selected: np.ndarray) -> np.ndarray:
        """Return the (H, W) bool mask of the labels that (N,) bool `selected` marks."""
        mask: np.ndarray = selected[self.index]
        if self.erased is not None:
            mask[self.erased] = False
        return mask

    def compute_border_fractions(self) -> np.ndarray:
        """Return the (N,) fraction of the image border that each label covers."""
        border = get_border_pixels(self.index)
        return np.bincount(border, minlength=len(self.areas)) / len(border)

    def match_value(self, value: MaskValue) -> np.ndarray:
        """Return (N,) bool, True for the rows that match a number or color."""
        table = self.colors if isinstance(value, tuple) else self.numbers[:, None]
        distances = np.nan_to_num(np.abs(table - value).max(axis=1), nan=np.inf)
        if self.transparent_row is not None and (isinstance(value, tuple) or (distances == 0).sum() > 1):
            distances[self.transparent_row] = np.inf
        return distances <= min(distances.min(), COLOR_TOLERANCE if self.is_quantized else 0)

    def name(self, row: int) -> str:
        """Format a row's value in the syntax of `--mask-value`."""
        if np.isnan(self.numbers[row]):
            return ",".join(f"{component:.0f}" for component in self.colors[row])
        return f"{self.numbers[row]:.0f}"

    def format_values(self) -> str:
        """Format the values of the largest labels for an error message."""
        rows = np.sort(np.argsort(-self.areas)[:8])
        return "; ".join(dict.fromkeys(map(self.name, rows))) + (
            "; ..." if len(self.areas) > len(rows) else ""
        )


def get_border_pixels(values: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of an (H, W) array."""
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def count_rows(index: np.ndarray, row_count: int, where: np.ndarray | None = None) -> np.ndarray:
    """Return the (row_count,) histogram of an (H, W) index map, over the pixels in `where` if given."""
    areas = np.zeros(row_count)
    for rows in iter_row_blocks(index):  # `bincount` converts its input to 64 bits.
        block = index[rows].ravel() if where is None else index[rows][where[rows]]
        areas += np.bincount(block, minlength=row_count)
    return areas


def extract_exact_labels(raw_image: RawImage) -> Labels:
    """Return one label per distinct value, without quantization."""
    return tabulate_values(_convert_to_integers(raw_image), raw_image.palette)


def _convert_to_integers(raw_image: RawImage) -> np.ndarray:
    """Return the samples as (H, W, 1) integers or (H, W, 3) uint8."""
    values = raw_image.values
    if raw_image.nodata is not None:
        values = np.where(raw_image.nodata, 0, values)
    if values.shape[2] > 1 and all(np.array_equal(values[..., 0], c) for c in np.moveaxis(values, 2, 0)[1:]):
        values = values[..., :1]
    if values.shape[2] > 1:
        if raw_image.is_multichannel or values.dtype == bool:
            raise InputError(MASK_STACK_MESSAGE)
        return scale_to_uint8(values)
    if values.dtype == bool:
        return (values ^ raw_image.is_inverted).view(np.uint8)
    if values.dtype.kind != "f":
        return values
    return _convert_floats(values)


def _convert_floats(values: np.ndarray) -> np.ndarray:
    """Convert (H, W, 1) labels, 8-bit fractions or probabilities to integers. Non-finite values become 0."""
    levels = _find_distinct(values)
    is_integral = not np.any(levels % 1) or (levels.min() >= 0 and levels.max() > 1)
    if not is_integral and levels.min() < 0:
        raise InputError("it holds scores, not labels. Threshold it first, for example as scores > 0.")
    is_probability = len(levels) > 2 and not find_8bit_scale(levels[None])
    bounds = [np.min_scalar_type(int(bound)) for bound in (levels.min().round(), levels.max().round())]
    integers = np.empty(values.shape, np.result_type(*bounds) if is_integral else np.uint8)
    for rows in iter_row_blocks(values):
        block = np.nan_to_num(values[rows], posinf=0, neginf=0)
        if is_integral:
            integers[rows] = block.round()
        else:
            integers[rows] = block > 0.5 if is_probability else scale_to_uint8(block, (0, 1))
    return integers


def _find_distinct(values: np.ndarray) -> np.ndarray:
    """Return the distinct values, thinned in each block to 1,024 that include its extremes."""
    parts = []
    for rows in iter_row_blocks(values):
        levels = np.unique(np.nan_to_num(values[rows], posinf=0, neginf=0))
        parts.append(levels[np.linspace(0, len(levels) - 1, min(len(levels), 1024)).round().astype(int)])
    return np.unique(np.concatenate(parts))


def tabulate_values(values: np.ndarray, palette: np.ndarray | None) -> Labels:
    """Return the labels of (H, W, 1) integers or (H, W, 3) uint8 colors."""
    is_color = values.shape[2] == 3
    blocks = list(iter_row_blocks(values))
    distinct = np.unique(np.concatenate([np.unique(_encode_runs(values[rows])[0]) for rows in blocks]))
    index = np.empty(values.shape[:2], np.min_scalar_type(len(distinct)))
    areas = np.zeros(len(distinct))
    for rows in blocks:
        codes, lengths = _encode_runs(values[rows])
        table_rows = np.searchsorted(distinct, codes)
        index[rows] = np.repeat(table_rows.astype(index.dtype), lengths).reshape(-1, values.shape[1])
        areas += np.bincount(table_rows, lengths, len(distinct))
    numbers = distinct.astype(np.float64)
    if is_color:
        colors, numbers = distinct[:, None] >> (16, 8, 0) & 255, np.full(len(distinct), np.nan)
    elif palette is not None and (len(distinct) == 1 or np.ptp(palette[distinct], axis=0).any()):
        colors = palette[distinct]
    else:
        colors = numbers[:, None].repeat(3, axis=1)
    return Labels(index, areas, colors.astype(np.float64), numbers)


def _encode_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's value (0xRRGGBB for colors) and length. A mask has far fewer runs than pixels."""
    codes = values[..., 0]
    if values.shape[2] == 3:
        codes = codes.astype(np.uint32) << 16 | values[..., 1].astype(np.uint16) << 8 | values[..., 2]
    codes = codes.ravel()
    starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))
    return codes[starts], np.diff(starts, append=codes.size)
