// Keep the open image and the filters in the URL's fragment, so that a reload or a bookmark restores them.

import { browseImages } from "./editor/navigation.js";
import { collapseSequences } from "./editor/sequences.js";
import { getFilterValues, getMatchingIds, setFilterValues } from "./overview/filters.js";
import { store } from "./store.js";

const DEBOUNCE_MS = 100; // Browsers limit the rate of history updates.
let openId = null;
/** The image to open once the editor, which Back and Forward close, has saved and closed. */
let requestedId = null;
let debounceTimer;

function writeLocation() {
  const parameters = new URLSearchParams(getFilterValues());
  // The name, because ids change when images are added.
  if (openId !== null) parameters.set("image", store.images[openId].name);
  const url = new URL(location);
  url.hash = parameters;
  if (url.href !== location.href) history.replaceState(history.state, "", url);
}

function scheduleWrite() {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(writeLocation, DEBOUNCE_MS);
}

function openRequestedImage() {
  const [id, ids] = [requestedId, collapseSequences(getMatchingIds())];
  requestedId = null;
  writeLocation(); // The editor adds its own history entry, so that Back returns to this one.
  if (id !== null) browseImages(ids, id);
}

/** Apply the URL. Call it first when the images are known. */
export function readLocation() {
  const { image, ...filterValues } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  requestedId = store.images.find(({ name }) => name === image)?.id ?? null;
  const isClosingEditor = openId !== null && requestedId === null;
  if (!isClosingEditor) setFilterValues(filterValues); // The earlier entry may have outdated filters.
  if (openId === null) openRequestedImage();
}

addEventListener("openimage", ({ detail }) => {
  const wasClosed = openId === null;
  openId = detail;
  if (wasClosed) writeLocation();
  else scheduleWrite();
});
addEventListener("editorclosed", () => {
  openId = null;
  openRequestedImage();
});
addEventListener("filterschanged", scheduleWrite);
addEventListener("popstate", () => store.status && readLocation());
