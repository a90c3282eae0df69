"""Draw a grid of captioned thumbnails."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from masklike.core.overlay import Pixels, downscale_image


def draw_contact_sheet(tiles: Sequence[tuple[Pixels, str]], tile_side: int = 256) -> Image.Image:
    """Arrange (H, W, 3) images in a grid, each above its caption. Long captions are elided in the middle."""
    gap, caption_height = 6, 20
    column_count = max(1, min(len(tiles), math.ceil(math.sqrt(1.5 * len(tiles)))))
    row_count = max(1, math.ceil(len(tiles) / column_count))
    step_x, step_y = tile_side + gap, tile_side + caption_height + gap
    sheet = Image.new("RGB", (column_count * step_x + gap, row_count * step_y + gap), (24, 24, 24))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, (pixels, caption) in enumerate(tiles):
        left, top = gap + index % column_count * step_x, gap + index // column_count * step_y
        tile = Image.fromarray(downscale_image(pixels, tile_side))
        sheet.paste(tile, (left + (tile_side - tile.width) // 2, top + (tile_side - tile.height) // 2))
        text = full_text = " ".join(caption.encode(errors="replace").decode().split())
        kept_length = min(len(full_text) // 2, tile_side // 4)
        while kept_length and draw.textlength(text, font) > tile_side:
            text, kept_length = f"{full_text[:kept_length]}...{full_text[-kept_length:]}", kept_length - 1
        draw.text((left, top + tile_side + 3), text, fill=(230, 230, 230), font=font)
    return sheet
