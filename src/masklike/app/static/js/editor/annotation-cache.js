// The annotations of recently opened images, which keep their undo history and any unsaved edits.

import { sendUpdate } from "../store.js";
import { showError } from "../toast.js";
import { ImageAnnotation } from "./annotation.js";

const MAX_CACHED_ANNOTATIONS = 20;
const annotations = new Map();

export function getAnnotation(id) {
  const annotation = annotations.get(id) ?? new ImageAnnotation(id);
  annotations.delete(id);
  if (annotations.size >= MAX_CACHED_ANNOTATIONS) {
    const saved = [...annotations.values()].filter((each) => !each.hasUnsavedChanges);
    const hasNoHistory = (each) => !each.undoStack.length && !each.redoStack.length && !each.isRegionPending;
    annotations.delete((saved.find(hasNoHistory) ?? saved[0])?.id);
  }
  annotations.set(id, annotation);
  return annotation;
}

/** Wait for every image's edits, and return whether all of them are saved. */
export async function flushAnnotations() {
  const results = await Promise.all([...annotations.values()].map((annotation) => annotation.flush()));
  return results.every(Boolean);
}

/** Wait for every image's edits, and reject if one is not saved. */
export async function requireSavedEdits() {
  if (!(await flushAnnotations()))
    throw new Error("An edit is not saved yet. Keep this tab open, and try again when it is.");
}

/** Call `sendUpdate` after the pending edits, which the server would refuse if they had an outdated class. */
export const sendAfterEdits = (...request) =>
  requireSavedEdits().then(() => sendUpdate(...request), showError);

addEventListener("classrenamed", ({ detail }) => {
  for (const annotation of annotations.values()) annotation.renameClass(detail.oldName, detail.newName);
});
addEventListener("beforeunload", (event) => {
  if ([...annotations.values()].some((annotation) => annotation.hasUnsavedChanges)) event.preventDefault();
});
