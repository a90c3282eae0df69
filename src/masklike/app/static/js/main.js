// The entry point.

import { initClassList } from "./classes.js";
import { initCommands } from "./commands.js";
import "./dialogs/export.js";
import "./dialogs/help.js";
import "./dialogs/import.js";
import { byId, createIconButton, formatCount, setText } from "./dom.js";
import "./editor/editor.js";
import "./focus.js";
import { readLocation } from "./location.js";
import "./overview/accuracy.js";
import "./overview/examples.js";
import "./overview/good-images.js";
import "./overview/histogram.js";
import "./overview/progress.js";
import { pollStatus, sendUpdate, store } from "./store.js";
import { showToast } from "./toast.js";

initClassList(byId("overview-classes"));
initCommands();
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector("header").append(createIconButton("close", "Close", () => dialog.close(), "ghost"));
}
byId("retry").addEventListener("click", () => sendUpdate("PATCH", "settings", { is_stopped: false }));

addEventListener("status", () => {
  const errorMessage = store.connectionError || store.status.error;
  setText("error-banner-text", errorMessage);
  byId("error-banner").hidden = !errorMessage;
  byId("retry").hidden = Boolean(store.connectionError);
  if (store.status && !byId("loading").hidden) showOverview();
});

function showOverview() {
  const { name, path, notices } = store.project;
  document.title = `${name} · masklike`;
  Object.assign(byId("directory-name"), { textContent: name, title: path });
  setText("image-count", formatCount(store.images.length, "image"));
  byId("loading").hidden = true;
  byId("overview").hidden = false;
  readLocation();
  for (const notice of notices) showToast(notice, { seconds: 10 });
}

pollStatus();
