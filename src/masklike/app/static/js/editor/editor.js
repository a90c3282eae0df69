// The editor screen: open an image, accept it and advance to the next.

import { coalesceCalls } from "../api.js";
import { initClassList } from "../classes.js";
import { getCommandButtons, isTyping, registerCommands } from "../commands.js";
import { byId, createIcon, html } from "../dom.js";
import { countImages, needsReview } from "../image-status.js";
import { notifySubscribers, pollStatus, sendUpdate, setVisibleImages, store, subscribe } from "../store.js";
import { showError, showToast } from "../toast.js";
import { getAnnotation } from "./annotation-cache.js";
import { addCandidates, completeInstances, removeInstance, setInstanceClass } from "./edits.js";
import { loadLevels, viewEvents, withViewQuery } from "./levels.js";
import { getUpcomingIds, imageQueue, navigate, startReview } from "./navigation.js";
import { renderEditor } from "./render.js";
import { findSequence } from "./sequences.js";
import { isFramePropagated, showTimeline, stepFrame } from "./timeline.js";
import { tools } from "./tools.js";
import { viewport } from "./viewport.js";
import { scheduleWarmUp } from "./warm-up.js";

const stage = byId("stage");
/** The open image's annotation, and that of the image on the stage, which lags while a frame loads. */
let current = null;
let displayed = null;
let preloaded = null;
let requestedObject = null;
let isLeaving = false;

const redraw = () => current && renderEditor((displayed ?? current).id, displayed);
const withAnnotation = (action) => () => tools.annotation && !isLeaving && action(tools.annotation);
const getImageUrl = (id) => withViewQuery(`api/images/${id}/display`);
const createImageElement = (id) =>
  html("img", { src: getImageUrl(id), alt: store.images[id].name, draggable: "false" });

function openImage(id) {
  const isOtherFrame = displayed && findSequence(id) && findSequence(id) === findSequence(displayed.id);
  [current, tools.annotation] = [getAnnotation(id), null];
  current.addEventListener("change", redraw);
  if (!history.state) history.pushState("image", ""); // Makes the browser's Back button return to the grid.
  byId("editor").hidden = false;
  byId("overview").inert = true;
  showTimeline(id);
  setVisibleImages("editor", [id, ...getUpcomingIds(3)]);
  if (isOtherFrame) return showLatestImage(); // Keeps the zoom, and the previous frame until this one is ready.
  displayed = null;
  byId("image-layer").replaceChildren();
  byId("stage-message").replaceChildren(html("span", { class: "spinner" }));
  stage.focus();
  redraw();
  showImage(current);
}

async function showImage(annotation) {
  const { id } = annotation;
  if (!displayed) await loadLevels(id);
  const isPreloaded = preloaded?.getAttribute("src") === getImageUrl(id);
  const imageElement = isPreloaded ? preloaded : createImageElement(id);
  const results = await Promise.allSettled([annotation.sync(), imageElement.decode()]);
  // While the slider moves, show the frames that it has passed.
  if (
    current !== annotation &&
    !(displayed && findSequence(id) && findSequence(id) === findSequence(displayed.id))
  )
    return;
  const failure = results.find(({ reason }) => reason);
  byId("stage-message").replaceChildren(
    ...(failure ? [createIcon("warning"), html("p", null, failure.reason.message)] : []),
  );
  byId("image-layer").replaceChildren(...(failure ? [] : [imageElement]));
  if (!failure && String(Object.values(annotation.size)) !== String(Object.values(displayed?.size ?? {})))
    viewport.fit(annotation.size);
  displayed = failure ? null : annotation;
  tools.annotation = displayed === current ? displayed : null;
  selectRequestedObject();
  scheduleWarmUp();
  redraw();
  const [next] = findSequence(id) ? [] : getUpcomingIds(1);
  preloaded = next === undefined ? null : createImageElement(next);
}

const showLatestImage = coalesceCalls(() => current && showImage(current));

/** Select and show the object that another screen asked for, once its image is displayed. */
function selectRequestedObject() {
  const { annotation } = tools;
  if (!annotation || requestedObject?.id !== annotation.id) return;
  const { box, className } = requestedObject;
  const isRequested = (instance) => instance.class_name === className && String(instance.box) === String(box);
  annotation.selectInstance(annotation.instances.find(isRequested)?.key);
  viewport.showBox(box);
  requestedObject = null;
}

function closeEditor() {
  if (!current) return;
  [current, displayed, tools.annotation] = [null, null, null];
  byId("editor").hidden = true;
  byId("overview").inert = false;
  showTimeline();
  setVisibleImages("editor", []);
  notifySubscribers();
  dispatchEvent(new CustomEvent("editorclosed", { detail: imageQueue.ids[imageQueue.index] }));
}

/** Await `action` while keys are ignored, so that none acts on the next image. */
async function runExclusively(action) {
  if (isLeaving) return;
  isLeaving = true;
  try {
    await action();
  } finally {
    isLeaving = false;
  }
}

/** Call `leave` after the queued edits. Those that cannot be saved stay in memory, and are retried. */
function leaveImage(leave) {
  return runExclusively(async () => {
    const { name } = store.images[current.id];
    if (!(await current.flush()))
      showToast(`Your changes to ${name} are not saved yet. Keep this tab open: it retries.`, {
        isError: true,
      });
    leave();
  });
}

function acceptImage({ empty = false, asExample = false }) {
  const { annotation } = tools;
  if (!annotation) return;
  const { config_hash, learns_from_corrections } = store.status;
  const [wasExample, isRectangle] = [
    store.exampleIds.has(annotation.id),
    annotation.isRegionPending && !empty,
  ];
  let isExample;
  const shouldLearn = (instances) => {
    const isUseful = instances.length > 0 || (Boolean(config_hash) && store.project.supports_negatives);
    const isCorrected = instances.length < annotation.instances.length || annotation.isCorrected;
    const isUserLabeled = !isFramePropagated() || annotation.undoStack.length > 0 || empty;
    const isAutomatic = isUserLabeled && (!config_hash || (learns_from_corrections && isCorrected));
    isExample = isUseful && (asExample || wasExample || isRectangle || isAutomatic);
    return isExample;
  };
  return runExclusively(async () => {
    // An image with only a rectangle labeled stays a draft: its other objects are still missing.
    if (!(await annotation.commit({ accept: !isRectangle, empty, shouldLearn }))) return;
    await pollStatus();
    if (isExample && !store.exampleIds.has(annotation.id))
      showToast(`Saved, but not learned from: ${store.project.max_examples} examples is the limit.`);
    else if (isExample && config_hash && !wasExample) showToast(describeNewExample(annotation.id));
    if (isRectangle) addCandidates(annotation);
    else advanceAfterAccept(isExample && !config_hash);
  });
}

function describeNewExample(id) {
  const isLearning = store.status.learning_ids.includes(id) && !store.status.is_stopped;
  return `Added to the examples.${isLearning ? " The other images are being updated." : ""}`;
}

function advanceAfterAccept(isFirstExample) {
  if (!imageQueue.isReview && stepFrame(1)) return;
  if (!isFirstExample && navigate(1)) return;
  closeEditor(); // After the first example, this shows the grid while the predictions arrive.
  if (imageQueue.isReview && !countImages(needsReview) && !store.status.remaining_count)
    showToast("Every image is reviewed. Press E to export.", { seconds: 6 });
}

/** Set the active class. With the Select tool, also assign it to the selected instance. */
function selectClass(name, { keepInstanceClass = false } = {}) {
  const { annotation } = tools;
  store.selectedClassName = name;
  if (annotation?.selectedInstance && tools.name === "select" && !keepInstanceClass)
    setInstanceClass(annotation, annotation.selectedKey, name);
  else if (annotation?.selectedInstance?.class_name !== name) annotation?.selectInstance(null);
  notifySubscribers();
}

const toggleStageClass = (command, className) =>
  getCommandButtons(command)[0].setAttribute("aria-pressed", stage.classList.toggle(className));

registerCommands({
  review: () => startReview(),
  accept: () => acceptImage({}),
  acceptAsExample: () => acceptImage({ asExample: true }),
  acceptEmpty: () => acceptImage({ empty: true }),
  previous: () => leaveImage(() => navigate(-1)),
  next: () => leaveImage(() => navigate(1)),
  close: (event) =>
    event && tools.isBrush && tools.annotation?.selectedInstance
      ? tools.annotation.selectInstance(null)
      : leaveImage(closeEditor),
  addCandidates: withAnnotation(addCandidates),
  complete: withAnnotation(completeInstances),
  undo: withAnnotation((annotation) => annotation.undo()),
  redo: withAnnotation((annotation) => annotation.redo()),
  remove: withAnnotation((annotation) => removeInstance(annotation)),
  selectNext: withAnnotation(({ instances, selectedInstance }) =>
    tools.annotation.selectInstance(instances[instances.indexOf(selectedInstance) + 1]?.key),
  ),
  zoomIn: () => viewport.zoom(1.5),
  zoomOut: () => viewport.zoom(1 / 1.5),
  fit: () => viewport.fit(),
  toggleMasks: () => toggleStageClass("toggleMasks", "masks-hidden"),
  toggleColors: () => toggleStageClass("toggleColors", "colored-by-class"),
});

initClassList(byId("editor-classes"), selectClass);
byId("discard").onclick = withAnnotation((annotation) => annotation.discard());
byId("learn-from-corrections").addEventListener("change", ({ target }) =>
  sendUpdate("PATCH", "settings", { learns_from_corrections: target.checked }),
);
// After a click on a control, Enter should accept the image and not press that control again.
byId("editor").addEventListener("click", ({ detail }) => {
  if (detail && current && !document.activeElement.matches("[type=text], [type=color], select, dialog *"))
    stage.focus();
});
viewEvents.addEventListener("change", () => showLatestImage());
addEventListener("popstate", () => current && leaveImage(closeEditor));
addEventListener("closeeditor", () => current && leaveImage(closeEditor));
addEventListener("openimage", ({ detail }) => openImage(detail));
addEventListener("selectobject", ({ detail }) => {
  requestedObject = detail;
  selectRequestedObject();
});
addEventListener("keydown", (event) => {
  const selectedClass = current && /^[1-9]$/.test(event.key) && store.status.classes[event.key - 1];
  if (selectedClass && !isTyping(event) && !event.ctrlKey && !event.metaKey && !event.altKey)
    selectClass(selectedClass.name);
});
subscribe(() => {
  if (tools.annotation && store.images[current.id].revision > current.status.revision)
    current.sync().catch(showError);
  redraw();
});
