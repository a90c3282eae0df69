// The virtualized grid. Only visible rows are rendered, so its cost is independent of the image count.

import { byId } from "../dom.js";
import { browseImages } from "../editor/navigation.js";
import { setVisibleImages } from "../store.js";
import { Tile } from "./tile.js";

const MIN_TILE_WIDTH = 156;
const GAP = 12;
const CAPTION_HEIGHT = 30;
const SCROLL_DEBOUNCE_MS = 80;

const grid = byId("grid");
const container = byId("tiles");
const tiles = new Map();
let ids = [];
let columnCount = 1;
let rowHeight = 1;
let focusedIndex = 0;
let previousScrollTop = 0;
let debounceTimer;

/** Show these images, in this order. */
export function showTiles(newIds, { fromTop = false } = {}) {
  if (fromTop) grid.scrollTop = focusedIndex = 0;
  if (newIds.length === ids.length && newIds.every((id, index) => id === ids[index])) return;
  ids = newIds;
  layoutTiles();
}

export function focusTile(id) {
  if (ids.includes(id)) focusIndex(ids.indexOf(id));
}

function layoutTiles() {
  const availableWidth = container.clientWidth + GAP;
  columnCount = Math.max(1, Math.floor(availableWidth / (MIN_TILE_WIDTH + GAP)));
  const width = availableWidth / columnCount - GAP;
  rowHeight = Math.round(0.75 * width) + CAPTION_HEIGHT + GAP / 2;
  container.style.height = `${Math.ceil(ids.length / columnCount) * rowHeight}px`;

  const top = grid.scrollTop;
  const firstVisible = Math.floor(top / rowHeight) * columnCount;
  const visibleEnd = Math.ceil((top + grid.clientHeight) / rowHeight) * columnCount;
  const start = Math.max(0, firstVisible - columnCount);
  const renderedIds = ids.slice(start, visibleEnd + columnCount);
  const renderedSet = new Set(renderedIds);
  for (const [id, tile] of tiles) {
    if (renderedSet.has(id)) continue;
    if (tile.element === document.activeElement) grid.focus({ preventScroll: true });
    tile.remove();
    tiles.delete(id);
  }
  if (focusedIndex < start || focusedIndex >= start + renderedIds.length) focusedIndex = firstVisible;
  renderedIds.forEach((id, offset) => {
    const index = start + offset;
    if (!tiles.has(id)) tiles.set(id, new Tile(id, () => browseImages(ids, id), { isCollapsed: true }));
    const { element } = tiles.get(id);
    element.style.width = `${width}px`;
    element.style.left = `${(index % columnCount) * (width + GAP)}px`;
    element.style.top = `${Math.floor(index / columnCount) * rowHeight}px`;
    element.tabIndex = index === focusedIndex ? 0 : -1;
    if (!element.isConnected) container.append(element);
  });

  const loadTiles = () => {
    const visibleIds = ids.slice(firstVisible, visibleEnd);
    setVisibleImages("grid", [...new Set([...visibleIds, ...renderedIds])]);
    for (const id of [...visibleIds, ...renderedIds]) tiles.get(id).load();
  };
  // Debounced during fast scrolling, so that skipped thumbnails are never requested.
  clearTimeout(debounceTimer);
  if (Math.abs(top - previousScrollTop) < rowHeight / 2) loadTiles();
  else debounceTimer = setTimeout(loadTiles, SCROLL_DEBOUNCE_MS);
  previousScrollTop = top;
}

function focusIndex(index) {
  focusedIndex = Math.max(0, Math.min(ids.length - 1, index));
  const top = Math.floor(focusedIndex / columnCount) * rowHeight;
  grid.scrollTop = Math.min(top, Math.max(grid.scrollTop, top + rowHeight + GAP - grid.clientHeight));
  layoutTiles();
  tiles.get(ids[focusedIndex])?.element.focus({ preventScroll: true });
}

grid.addEventListener("keydown", (event) => {
  const pageSize = Math.floor(grid.clientHeight / rowHeight) * columnCount;
  const offsetByKey = {
    ArrowLeft: -1,
    ArrowRight: 1,
    ArrowUp: -columnCount,
    ArrowDown: columnCount,
    PageUp: -pageSize,
    PageDown: pageSize,
    Home: -ids.length,
    End: ids.length,
  };
  if (!(event.key in offsetByKey)) return;
  event.preventDefault();
  focusIndex(focusedIndex + offsetByKey[event.key]);
});
grid.addEventListener("scroll", layoutTiles, { passive: true });
new ResizeObserver(layoutTiles).observe(grid);
