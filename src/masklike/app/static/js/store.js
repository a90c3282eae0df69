// The client-side copy of the server's state, updated by polling for changes.

import { coalesceCalls, ignoreError, requestJson } from "./api.js";
import { showError } from "./toast.js";

const BUSY_POLL_MS = 100;
const IDLE_POLL_MS = 600;

export const store = {
  project: null,
  status: null,
  images: [],
  exampleIds: new Set(),
  /** The position of each image in the server's review order. */
  reviewPositions: new Map(),
  /** The tiles that the user has selected, or null if a click opens a tile. */
  selectedIds: null,
  /** The last poll's error message, or "". */
  connectionError: "",
  /** The slider's value until the server confirms it. */
  pendingThreshold: null,
  selectedClassName: null,

  get threshold() {
    return this.pendingThreshold ?? this.status.threshold;
  },
  get activeClassName() {
    const { classes } = this.status;
    return (classes.find(({ name }) => name === this.selectedClassName) ?? classes[0]).name;
  },
  getClassColor(className) {
    return this.status.classes.find(({ name }) => name === className)?.color ?? "#999999";
  },
};

const listeners = [];
let pollTimer;
let previousSnapshot;

export const subscribe = (listener) => listeners.push(listener);

export function notifySubscribers() {
  for (const listener of listeners) listener();
}

export function mergeImageStatus(image) {
  if (!(store.images[image.id]?.revision > image.revision)) store.images[image.id] = image;
}

function announceRenames(renames) {
  for (const [oldName, newName] of renames) {
    if (store.selectedClassName === oldName) store.selectedClassName = newName;
    dispatchEvent(new CustomEvent("classrenamed", { detail: { oldName, newName } }));
  }
}

export const pollStatus = coalesceCalls(async () => {
  clearTimeout(pollTimer);
  let snapshot;
  try {
    store.project ??= await requestJson("GET", "project");
    const status = await requestJson("GET", `status?since=${store.status?.revision ?? 0}`);
    for (const image of status.images) mergeImageStatus(image);
    status.images = null;
    if (store.status) announceRenames(status.class_renames.slice(store.status.class_renames.length));
    store.reviewPositions = new Map(status.review_ids.map((id, position) => [id, position]));
    Object.assign(store, { status, exampleIds: new Set(status.example_ids), connectionError: "" });
    snapshot = JSON.stringify(status);
  } catch (error) {
    snapshot = store.connectionError = error.message;
  }
  const isBusy = !store.connectionError && (store.status.is_busy || store.status.export_progress !== null);
  if (!document.hidden) pollTimer = setTimeout(pollStatus, isBusy ? BUSY_POLL_MS : IDLE_POLL_MS);
  if (snapshot === previousSnapshot) return;
  previousSnapshot = snapshot;
  dispatchEvent(new Event("status"));
  if (store.status) notifySubscribers();
});

/** Send a request, poll the status and return whether the request succeeded. */
export async function sendUpdate(method, path, body) {
  const succeeded = await requestJson(method, path, body).then(() => true, showError);
  await pollStatus();
  return Boolean(succeeded);
}

const visibleIds = { editor: [], grid: [] };
const sendVisibleIds = coalesceCalls((ids) =>
  requestJson("PUT", "visible-images", { ids }).catch(ignoreError),
);

/** Report the images that `screen` shows, so that the search prioritizes them. */
export function setVisibleImages(screen, ids) {
  if (String(visibleIds[screen]) === String(ids)) return;
  visibleIds[screen] = ids;
  sendVisibleIds([...visibleIds.editor, ...visibleIds.grid].slice(0, 1000));
}

document.addEventListener("visibilitychange", () => document.hidden || pollStatus());
