// Render an annotation: its instances on the stage and in the list, and the state of the controls.

import { getCommandButtons, setCommandEnabled } from "../commands.js";
import { byId, formatNumber, setText } from "../dom.js";
import { countImages, describeStatus, isPredicted, isUserAnnotated, needsReview } from "../image-status.js";
import { getStartupMessage } from "../overview/progress.js";
import { store } from "../store.js";
import { renderInstanceList } from "./instance-list.js";
import { getUpcomingIds, imageQueue } from "./navigation.js";
import { renderOutlines } from "./outline-layer.js";
import { findSequence } from "./sequences.js";
import { tools } from "./tools.js";

const SAVE_STATE_LABELS = { "": "", saving: "Saving…", saved: "Saved", failed: "Not saved" };
const NO_INSTANCES = [];

/** `annotation` is null while the image loads, or if it cannot be read. */
export function renderEditor(id, annotation) {
  const image = store.images[id];
  const instances = annotation?.instances ?? NO_INSTANCES;
  renderOutlines(instances, annotation?.selectedInstance);
  renderInstanceList(annotation, JSON.stringify(store.status.classes.map(({ color }) => color)));
  renderRegion(annotation);

  const state = describeStatus(image);
  setText("image-name", image.name);
  byId("image-name").title = image.name;
  setText("image-state", state.fullLabel);
  byId("image-state").dataset.tone = state.tone;
  setText("save-state", SAVE_STATE_LABELS[annotation?.saveState ?? ""]);
  byId("save-state").classList.toggle("failed", annotation?.saveState === "failed");
  byId("stage").classList.toggle("busy", Boolean(annotation?.isBusy));
  setText("hint", getStartupMessage() || tools.hint);
  const position = imageQueue.isReview
    ? `${formatNumber(countImages(needsReview))} to review`
    : `${formatNumber(imageQueue.index + 1)} of ${formatNumber(imageQueue.ids.length)}`;
  setText("position", position);

  setText("instances-title", instances.length ? `Objects · ${formatNumber(instances.length)}` : "Objects");
  setText("instances-note", annotation ? getInstancesNote(image, instances) : "");
  setText("review-note", annotation ? getReviewNote(annotation) : "");
  setText("accept-label", annotation?.isRegionPending ? "Rectangle is complete" : "Accept");
  byId("learn-from-corrections").checked = store.status.learns_from_corrections;
  byId("learn-from-corrections-label").hidden = getCommandButtons("acceptAsExample")[0].hidden =
    !store.status.config_hash;
  byId("discard").hidden = !annotation || !(isUserAnnotated(image) || image.error);
  const canAddCandidates = Boolean(annotation && store.status.config_hash);
  getCommandButtons("addCandidates")[0].hidden = !canAddCandidates;

  const hasResult = annotation && (isPredicted(annotation.status) || isUserAnnotated(annotation.status));
  const canAccept = hasResult || instances.length > 0 || annotation?.pendingCount > 0;
  const enabled = {
    accept: canAccept,
    acceptAsExample: canAccept,
    acceptEmpty: annotation,
    addCandidates: canAddCandidates,
    complete: instances.length || annotation?.pendingCount,
    undo: annotation?.undoStack.length || annotation?.pendingCount,
    redo: annotation?.redoStack.length || annotation?.pendingCount,
    previous: imageQueue.index > 0,
    next: getUpcomingIds(1).length,
  };
  for (const [name, value] of Object.entries(enabled)) setCommandEnabled(name, Boolean(value));
}

function getInstancesNote(image, instances) {
  if (image.error) return image.error;
  if (instances.length) return describeClassCounts(instances);
  if (isPredicted(image)) return "Nothing was found. If something is there, click it.";
  if (isUserAnnotated(image)) return "Nothing is marked.";
  return store.status.config_hash && !store.status.is_stopped
    ? "Searching this image…"
    : "Click the thing that you are looking for.";
}

function getReviewNote({ id, instances, region, isRegionPending }) {
  const { config_hash, uses_saved_concept, learns_from_corrections } = store.status;
  if (isRegionPending)
    return "Mark every object in the rectangle. masklike learns from it and searches the rest.";
  if (region) return "The rectangle is the example. Check the objects outside it, then accept.";
  if (!config_hash && findSequence(id))
    return instances.length ? "Mark every one in this frame, then propagate." : "";
  if (!config_hash)
    return instances.length
      ? "Mark every one in this image, then accept. What you leave unmarked counts as background."
      : "";
  if (store.exampleIds.has(id)) return "This image is an example, so a change here updates the others.";
  return uses_saved_concept && learns_from_corrections
    ? "Your first example replaces the saved concept."
    : "";
}

/** Return the object count, by class if several classes are present. */
function describeClassCounts(instances) {
  const groups = Map.groupBy(instances, (instance) => instance.class_name);
  const counts = [...groups].map(([name, members]) => `${formatNumber(members.length)} ${name}`);
  return counts.length > 1 ? counts.join(" · ") : "";
}

/** Dim everything outside the rectangle. */
function renderRegion(annotation) {
  const [left, top, right, bottom] = annotation?.region ?? [];
  const { width, height } = annotation?.size ?? {};
  const outline = annotation?.region
    ? `M0 0H${width}V${height}H0zM${left} ${top}H${right}V${bottom}H${left}z`
    : "";
  if (byId("region").getAttribute("d") !== outline) byId("region").setAttribute("d", outline);
  byId("region").classList.toggle("pending", Boolean(annotation?.isRegionPending));
}
