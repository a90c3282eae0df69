// A thumbnail with its outlines and status chip.

import { coalesceCalls, ignoreError, requestJson } from "../api.js";
import { createIcon, formatCount, html, skipIfUnchanged, svg } from "../dom.js";
import { findSequence } from "../editor/sequences.js";
import {
  describeStatus,
  hasResult,
  isPredicted,
  isReviewed,
  isStale,
  isUserAnnotated,
} from "../image-status.js";
import { notifySubscribers, store, subscribe } from "../store.js";

const OVERLAY_BATCH_SIZE = 100;
const loadedTiles = new Set();

function toggleSelection(id) {
  if (!store.selectedIds.delete(id)) store.selectedIds.add(id);
  notifySubscribers();
}

export class Tile {
  #thumbnail = html("img", { alt: "", draggable: "false", decoding: "async" });
  #outlines = svg("svg", { class: "outlines", "aria-hidden": "true" });
  #chip = html("span", { class: "chip" });
  #overlay = { revision: 0, outlines: [], size_hw: [0, 0] };

  /** With `isCollapsed`, the tile of a frame stands for its whole sequence. */
  constructor(id, onOpen, { isCollapsed = false } = {}) {
    const sequence = isCollapsed && findSequence(id);
    const name = sequence
      ? `${sequence.name} · ${formatCount(sequence.frameCount, "frame")}`
      : store.images[id].name;
    this.id = id;
    this.#thumbnail.onerror = () =>
      loadedTiles.has(this) && this.#thumbnail.replaceWith(createIcon("warning"));
    const frame = html("span", { class: "frame" }, this.#thumbnail, this.#outlines);
    const label = html("span", { class: "truncated" }, html("bdi", null, name));
    const caption = html("span", { class: "caption" }, label, this.#chip);
    this.element = html(
      "button",
      { class: "tile", "data-id": id, onclick: () => (store.selectedIds ? toggleSelection(id) : onOpen(id)) },
      frame,
      caption,
    );
    this.render();
  }

  /** Request the thumbnail and keep the outlines up to date. A tile makes no request before this. */
  load() {
    if (loadedTiles.has(this)) return this;
    loadedTiles.add(this);
    this.#thumbnail.src = `api/images/${this.id}/thumbnail`;
    queueMicrotask(fetchOverlays);
    return this;
  }

  remove() {
    loadedTiles.delete(this);
    this.#thumbnail.removeAttribute("src"); // Cancels the request.
    this.element.remove();
  }

  get isOverlayOutdated() {
    const image = store.images[this.id];
    return this.#overlay.revision < image.revision && hasResult(image);
  }

  invalidateOverlay() {
    this.#overlay.revision = 0;
  }

  setOverlay(overlay) {
    this.#overlay = overlay;
    this.render();
  }

  render() {
    const image = store.images[this.id];
    const outlineColors = this.#overlay.outlines.map(
      ({ class_name, score }) =>
        (isUserAnnotated(image) || (isPredicted(image) && score >= store.threshold)) &&
        store.getClassColor(class_name),
    );
    // Stale outlines stay dimmed until the new ones arrive.
    if (isStale(image) || !this.isOverlayOutdated) this.element.classList.toggle("stale", isStale(image));
    this.element.ariaPressed = store.selectedIds ? String(store.selectedIds.has(this.id)) : null;
    this.#drawOutlines(outlineColors, this.#overlay.revision);
    this.#drawState(
      describeStatus(image),
      image.name,
      image.error,
      isReviewed(image) && !image.instance_count,
    );
  }

  #drawOutlines = skipIfUnchanged((colors) => {
    const { outlines, size_hw } = this.#overlay;
    this.#outlines.setAttribute("viewBox", `0 0 ${size_hw[1]} ${size_hw[0]}`);
    const paths = outlines.map(
      ({ path }, index) => colors[index] && svg("path", { d: path, color: colors[index] }),
    );
    this.#outlines.replaceChildren(...paths.filter(Boolean));
  });

  #drawState = skipIfUnchanged((state, name, error, isNegative) => {
    this.#chip.dataset.tone = state.tone;
    this.#chip.classList.toggle("negative", isNegative);
    this.#chip.replaceChildren(state.iconName ? createIcon(state.iconName) : "", state.shortLabel);
    this.element.title = [name, error || state.fullLabel].filter(Boolean).join("\n");
    this.element.setAttribute("aria-label", [name, state.fullLabel].filter(Boolean).join(", "));
  });
}

const fetchOverlays = coalesceCalls(async () => {
  const outdatedTiles = [...loadedTiles].filter((tile) => tile.isOverlayOutdated);
  const ids = [...new Set(outdatedTiles.map((tile) => tile.id))].slice(0, OVERLAY_BATCH_SIZE);
  if (!ids.length) return;
  const overlays = await requestJson("POST", "overlays", { ids }).catch(ignoreError);
  for (const overlay of overlays ?? []) {
    for (const tile of outdatedTiles) if (tile.id === overlay.id) tile.setOverlay(overlay);
  }
  if (overlays && ids.length === OVERLAY_BATCH_SIZE) fetchOverlays();
});

// Back from another program, the user may have edited a mask file. The request makes the server read it.
addEventListener("focus", () => {
  for (const tile of loadedTiles) tile.invalidateOverlay();
  fetchOverlays();
});

subscribe(() => {
  for (const tile of loadedTiles) tile.render();
  fetchOverlays();
});
