// The list of examples or, if there are none, the images suggested for annotation.

import { byId, createIconButton, html, setText, skipIfUnchanged } from "../dom.js";
import { browseImages } from "../editor/navigation.js";
import { sendUpdate, store, subscribe } from "../store.js";
import { Tile } from "./tile.js";

/** Return a function that renders tiles for image ids in `list`, reusing existing tiles. */
function createTileList(list, createControl) {
  const items = new Map();
  return skipIfUnchanged((ids, placeholderCount = 0) => {
    for (const [id, { tile }] of items) {
      if (ids.includes(id)) continue;
      tile.remove();
      items.delete(id);
    }
    for (const id of ids.filter((candidate) => !items.has(candidate))) {
      const tile = new Tile(id, () => browseImages([...items.keys()], id)).load();
      items.set(id, { tile, item: html("li", null, tile.element, createControl?.(id)) });
    }
    const placeholders = Array.from({ length: placeholderCount }, () => html("li", { "aria-hidden": true }));
    list.replaceChildren(...[...items.values()].map(({ item }) => item), ...placeholders);
  });
}

const showSuggestions = createTileList(byId("suggestions"));
const showExamples = createTileList(byId("examples"), (id) => {
  const removeExample = () => sendUpdate("DELETE", `images/${id}/example`);
  return createIconButton("close", `Stop learning from ${store.images[id].name}`, removeExample, "remove");
});

const showWarnings = skipIfUnchanged((warnings) =>
  byId("example-warnings").replaceChildren(...warnings.map((warning) => html("p", null, warning))),
);

subscribe(() => {
  showWarnings(store.status.example_warnings);
  const { config_hash, example_ids, learning_ids, suggested_ids, phase, uses_saved_concept, error } =
    store.status;
  showExamples(example_ids);
  const emptyText = uses_saved_concept
    ? "These results come from a saved concept. Your first example replaces it."
    : "None yet. Mark an image, or import labels that you already have.";
  setText("examples-note", example_ids.length ? "" : emptyText);

  const isNewProject = !config_hash && !learning_ids.length;
  const isSuggesting = !suggested_ids.length && phase !== "ready" && !error;
  byId("welcome").hidden = !isNewProject || Boolean(store.selectedIds);
  showSuggestions(isNewProject ? suggested_ids : [], isSuggesting ? 3 : 0);
  const note = isSuggesting
    ? "Looking for good images to start with…"
    : "These are typical of the directory, so they make a good start.";
  setText("welcome-note", isSuggesting || suggested_ids.length ? note : "");
});
