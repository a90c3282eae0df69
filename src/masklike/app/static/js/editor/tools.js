// The editing tools and their pointer gestures.

import { getCommandButtons, isTyping, registerCommands } from "../commands.js";
import { byId, html, svg } from "../dom.js";
import { notifySubscribers, store } from "../store.js";
import * as edits from "./edits.js";
import { findInstanceAt } from "./instances.js";
import { viewport } from "./viewport.js";

const TOOLS = {
  click: [
    "Click",
    "Click an object, or drag a box around it. Shift-click adds to it, and right-click cuts from it.",
  ],
  include: ["Add", "Click a missing part. It joins the nearest object, unless you have selected one."],
  exclude: ["Cut", "Click a part that does not belong to the object."],
  box: ["Box", "Drag a box around one object."],
  brush: ["Brush", "Paint across an object to extend it. Press Esc to start a new one."],
  eraser: ["Eraser", "Rub out what does not belong."],
  split: ["Split", "Draw a line across an object, or click the part that should be its own object."],
  merge: ["Merge", "Drag across the objects that are one, or click one after the other."],
  delete: ["Delete", "Click an object, or drag across several."],
  region: ["Region", "Drag a rectangle, and mark every object in it. A click removes the rectangle."],
  select: [
    "Select",
    "Click an object to select it, then a class to change it. Drag to move, scroll to zoom.",
  ],
};
const POLYLINE_EDITS = {
  split: edits.splitInstances,
  merge: edits.mergeInstances,
  delete: edits.removeInstancesAlong,
};
const MIN_DRAG_PIXELS = 5;
const DOUBLE_CLICK_MS = 400;
const stage = byId("stage");
const gestureLayer = byId("gesture");
const brushCursor = svg("circle", { class: "brush-cursor" });

export const tools = {
  name: "click",
  /** The annotation being edited, or null while it loads. */
  annotation: null,
  get hint() {
    return TOOLS[this.name][1];
  },
  get isBrush() {
    return this.name === "brush" || this.name === "eraser";
  },
};
let gesture = null;
let previousClick = null;
let isSpaceDown = false;

export function selectTool(name) {
  tools.name = stage.dataset.tool = name;
  for (const toolName of Object.keys(TOOLS))
    getCommandButtons(toolName)[0].setAttribute("aria-pressed", toolName === name);
  byId("brush-size").hidden = !tools.isBrush;
  brushCursor.remove();
  previousClick = null;
  if (name === "merge") tools.annotation?.selectInstance(null); // The first click chooses the target.
  if (store.status) notifySubscribers();
}

const getBrushRadius = () => Math.max(0.5, byId("radius").valueAsNumber / viewport.scale);

function resizeBrush(step) {
  byId("radius").valueAsNumber += step;
  brushCursor.setAttribute("r", getBrushRadius());
}

const getDistance = (event, other) =>
  Math.hypot(event.clientX - other.clientX, event.clientY - other.clientY);

/** Return whether a click repeats the previous one, as the second half of a double click does. */
function isRepeatedClick(event) {
  const previous = previousClick;
  previousClick = event;
  if (previous?.button !== event.button || previous.shiftKey !== event.shiftKey) return false;
  return (
    event.timeStamp - previous.timeStamp < DOUBLE_CLICK_MS && getDistance(event, previous) <= MIN_DRAG_PIXELS
  );
}

function startPan(downEvent, onClick) {
  let previousEvent = downEvent;
  stage.classList.add("panning");
  return {
    onMove(event) {
      viewport.pan(event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY);
      previousEvent = event;
    },
    onEnd: (isDrag) => isDrag || onClick?.(),
  };
}

function startStroke(downEvent, annotation) {
  const erase = tools.name === "eraser" || downEvent.button === 2;
  const [points, radius] = [[viewport.toImage(downEvent)], getBrushRadius()];
  const color = erase
    ? "white"
    : store.getClassColor(
        edits.findStrokeTarget(annotation, points, store.activeClassName)?.class_name ??
          store.activeClassName,
      );
  const preview = svg("path", { class: "stroke", color, "stroke-width": 2 * radius, d: `M${points[0]}h0` });
  return {
    ...trackPolyline(points, preview),
    onEnd: () => edits.applyStroke(annotation, points, radius, erase),
  };
}

const trackPolyline = (points, preview) => ({
  preview,
  onMove(event) {
    points.push(viewport.toImage(event));
    preview.setAttribute("d", `M${points.join("L")}`);
  },
});

function startPolyline(downEvent, annotation, edit) {
  const points = [viewport.toImage(downEvent)];
  return {
    ...trackPolyline(points, svg("path", { class: "line" })),
    onEnd: (isDrag) => edit(annotation, isDrag ? points : points.slice(0, 1)),
  };
}

/** Track a rectangle that is clipped to the image. `onBox` receives it unless it is empty. */
function startBox(downEvent, color, onBox, onClick) {
  const start = viewport.toImage(downEvent);
  const preview = svg("path", { class: "box", color });
  const limits = [viewport.size.width, viewport.size.height];
  let box;
  return {
    preview,
    onMove(event) {
      const current = viewport.toImage(event);
      const getCorner = (pick) =>
        limits.map((limit, axis) => Math.max(0, Math.min(limit, pick(start[axis], current[axis]))));
      box = [...getCorner(Math.min), ...getCorner(Math.max)];
      preview.setAttribute("d", `M${box[0]} ${box[1]}H${box[2]}V${box[3]}H${box[0]}z`);
    },
    onEnd: (isDrag) => (isDrag ? box[0] < box[2] && box[1] < box[3] && onBox(box) : onClick()),
  };
}

function startRegion(downEvent, annotation) {
  const setRegion = (box) =>
    annotation.setRegion(box.map((edge, index) => (index < 2 ? Math.floor : Math.ceil)(edge)));
  return startBox(downEvent, "white", setRegion, () => annotation.setRegion(null));
}

function startPrompt(downEvent, annotation) {
  const point = viewport.toImage(downEvent);
  const isExclusion = downEvent.button === 2 || downEvent.altKey || tools.name === "exclude";
  const isRefinement = isExclusion || downEvent.shiftKey || tools.name === "include";
  const onClick = () => {
    if (!viewport.contains(point)) return annotation.selectInstance(null);
    return isRefinement
      ? edits.refineInstance(annotation, point, !isExclusion)
      : edits.clickInstance(annotation, point);
  };
  if (isRefinement) return { onEnd: onClick };
  return startBox(
    downEvent,
    store.getClassColor(store.activeClassName),
    (box) => edits.boxInstance(annotation, box),
    onClick,
  );
}

function startGesture(event, annotation) {
  if (event.button === 1 || isSpaceDown) return startPan(event);
  if (tools.name === "select")
    return startPan(event, () =>
      annotation.selectInstance(findInstanceAt(annotation.instances, viewport.toImage(event))?.key),
    );
  if (tools.name === "region") return startRegion(event, annotation);
  if (tools.name in POLYLINE_EDITS) return startPolyline(event, annotation, POLYLINE_EDITS[tools.name]);
  return tools.isBrush ? startStroke(event, annotation) : startPrompt(event, annotation);
}

stage.addEventListener("pointerdown", (event) => {
  if (!tools.annotation || gesture) return;
  stage.setPointerCapture(event.pointerId);
  gesture = { ...startGesture(event, tools.annotation), downEvent: event, isDrag: false };
  if (gesture.preview) gestureLayer.append(gesture.preview);
});

stage.addEventListener("pointermove", (event) => {
  if (tools.annotation && tools.isBrush) {
    const [cx, cy] = viewport.toImage(event);
    for (const [name, value] of Object.entries({ cx, cy, r: getBrushRadius() }))
      brushCursor.setAttribute(name, value);
    if (!brushCursor.isConnected) gestureLayer.append(brushCursor);
  }
  if (event.pointerId !== gesture?.downEvent.pointerId) return;
  gesture.isDrag ||= getDistance(event, gesture.downEvent) > MIN_DRAG_PIXELS;
  gesture.onMove?.(event);
});

for (const type of ["pointerup", "pointercancel"]) {
  stage.addEventListener(type, async (event) => {
    if (event.pointerId !== gesture?.downEvent.pointerId) return;
    const { onEnd, isDrag, preview } = gesture;
    gesture = null;
    stage.classList.remove("panning");
    if (type === "pointerup" && (isDrag || !isRepeatedClick(event))) await onEnd(isDrag);
    preview?.remove();
  });
}
stage.addEventListener("pointerleave", () => brushCursor.remove());
stage.addEventListener("contextmenu", (event) => event.preventDefault());

for (const type of ["keydown", "keyup", "blur"]) {
  addEventListener(type, (event) => {
    if (type === "keydown" && !event.repeat) previousClick = null;
    if (type !== "blur" && event.key !== " ") return;
    isSpaceDown = type === "keydown" && !isTyping(event);
    stage.dataset.tool = isSpaceDown ? "select" : tools.name;
  });
}

for (const [name, [label]] of Object.entries(TOOLS)) {
  byId("tools").append(html("button", { class: "ghost", "data-icon": name, "data-command": name }, label));
  registerCommands({ [name]: () => selectTool(name) });
}
registerCommands({ shrinkBrush: () => resizeBrush(-3), growBrush: () => resizeBrush(3) });
selectTool("click");
