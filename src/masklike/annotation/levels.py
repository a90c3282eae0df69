"""Read the channel count and the value range that the editor's display controls need."""

from dataclasses import dataclass, replace

import numpy as np

from masklike.io.images import ImageLike, ReadOptions, open_raster, read_channel_values, read_raw_image
from masklike.io.intensity import compute_window

Interval = tuple[float, float]


@dataclass(frozen=True)
class ImageLevels:
    """The display options of one image.

    Attributes:
        channel_count: The number of channels that can be viewed alone.
        default_channel: `ReadOptions.channel`. None shows all channels.
        value_range: The lowest and highest value, or None if the image has 8 bits or fewer.
        default_window: The values that are black and white unless the user sets a window.
    """

    channel_count: int
    default_channel: int | None
    value_range: Interval | None = None
    default_window: Interval | None = None


def read_levels(source: ImageLike, options: ReadOptions, channel: int | None) -> ImageLevels:
    """Describe an image's `channel`. Without one, or if the image lacks it, describe the default view."""
    if raster := open_raster(source, options):
        levels = ImageLevels(raster.band_count, options.channel)
        if channel is not None and channel < raster.band_count:
            raster = open_raster(source, replace(options, channel=channel, bands=None)) or raster
        if not (window := raster.intensity_windows[0]):
            return levels
        margin = window[1] - window[0]  # The true range would require reading every pixel.
        return replace(levels, value_range=(window[0] - margin, window[1] + margin), default_window=window)

    raw_image, values = read_raw_image(source, options), np.asarray(read_channel_values(source, options))
    levels = ImageLevels(values.shape[2], options.channel)
    if values.dtype in (np.uint8, bool) and not raw_image.window:
        return levels
    channel = channel if channel is not None and channel < values.shape[2] else options.channel
    if channel is not None and values.shape[2] > 1:
        values = values[..., channel, None]
    # A DICOM lookup table changes the scale of the values, and with it that of the file's window.
    is_linear = raw_image.modality_values is None or raw_image.modality_values is raw_image.values
    file_windows = raw_image.channel_windows or (raw_image.window,)
    file_window = file_windows[min(channel or 0, len(file_windows) - 1)] if is_linear else None
    low, high = options.intensity_range or file_window or compute_window(values)
    finite = values[np.isfinite(values)]
    value_range = (float(finite.min()), float(finite.max())) if finite.size else (low, high)
    return replace(levels, value_range=value_range, default_window=(float(low), float(high)))
