"""The values that per-image routes derive from the path and the query."""

from dataclasses import replace
from typing import Annotated

from fastapi import Depends, HTTPException

from masklike.annotation.image_cache import ImageCache
from masklike.app.api.session import CurrentSession
from masklike.storage.items import ImageItem

EDIT_COOLDOWN_SECONDS = 1.0  # The search stays paused after an edit, to leave the CPU to the next one.


async def _get_item(session: CurrentSession, index: int) -> ImageItem:
    if not 0 <= index < len(session.workspace.items):
        raise HTTPException(404, f"There is no image with index {index}.")
    return session.workspace.items[index]


Item = Annotated[ImageItem, Depends(_get_item)]


def _get_size_hw(session: CurrentSession, item: Item) -> tuple[int, int]:
    return session.workspace.image_cache.get_display_image(item).size_hw


async def _get_view_cache(
    session: CurrentSession, channel: int | None = None, low: float | None = None, high: float | None = None
) -> ImageCache:
    """Return the image cache with the editor's channel and intensity window, where they are given."""
    image_cache = session.workspace.image_cache
    options = image_cache.read_options
    if channel is not None:
        options = replace(options, channel=channel, bands=None)
    if low is not None and high is not None:
        options = replace(options, intensity_range=(low, high))
    return image_cache.with_read_options(options)


SizeHw = Annotated[tuple[int, int], Depends(_get_size_hw)]
ViewCache = Annotated[ImageCache, Depends(_get_view_cache)]
