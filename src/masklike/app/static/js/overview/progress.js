// The progress indicator and the Stop button.

import { setCommandEnabled } from "../commands.js";
import { byId, formatNumber, setText } from "../dom.js";
import { countImages, isReviewed, isUserAnnotated, needsReview } from "../image-status.js";
import { sendUpdate, store, subscribe } from "../store.js";

/** Return the message to show while the models download or load, or "". */
export function getStartupMessage() {
  const { phase, downloads, error } = store.status;
  if (error) return "";
  if (phase === "downloading")
    return `Downloading ${downloads.length > 1 ? "the models" : "a model"}. This happens once and may take minutes…`;
  return phase === "loading" ? "Loading the models…" : "";
}

subscribe(() => {
  const { phase, config_hash, remaining_count, is_stopped, downloads, error } = store.status;
  const total = store.images.length;
  const reviewCount = countImages(needsReview);
  const isLearning = phase === "learning" && !error;
  const isSearching = remaining_count > 0 && !isLearning && !getStartupMessage() && !store.connectionError;
  const progressText = `${formatNumber(total - remaining_count)} of ${formatNumber(total)}`;
  let text = getStartupMessage();
  if (store.connectionError) text = "";
  else if (isLearning) text = "Learning from the examples…";
  else if (isSearching) text = `${is_stopped ? "Stopped at" : "Searching"} ${progressText}`;
  else if (config_hash && !text)
    text = `${formatNumber(countImages(isReviewed))} reviewed · ${formatNumber(reviewCount)} to review`;
  setText("progress-text", text);
  byId("progress-text").title = downloads.join("\n");
  byId("progress-spinner").hidden = Boolean(store.connectionError) || !(isLearning || getStartupMessage());
  Object.assign(byId("progress-bar"), { hidden: !isSearching, max: total, value: total - remaining_count });
  byId("stop").hidden = !isSearching;
  setText("stop", is_stopped ? "Resume" : "Stop");
  setCommandEnabled("review", reviewCount > 0);
  setCommandEnabled("export", reviewCount > 0 || store.images.some(isUserAnnotated));
});

byId("stop").addEventListener("click", () =>
  sendUpdate("PATCH", "settings", { is_stopped: !store.status.is_stopped }),
);
