// The virtualized list of instances. Only the visible rows exist, so its cost is independent of their count.

import { byId, createIconButton, html, setText } from "../dom.js";
import { removeInstance } from "./edits.js";
import { getInstanceColor } from "./outline-layer.js";

const ROW_HEIGHT = 32;
const MARGIN_ROW_COUNT = 4;
const scroller = byId("instances-scroller");
const list = byId("instances");
let annotation = null;
let rendered = {};
let startIndex = 0;
// Cached, because reading them from the DOM would force a layout of the stage in the middle of a frame.
let scrollTop = 0;
let visibleHeight = 0;

export function renderInstanceList(newAnnotation, styleKey) {
  annotation = newAnnotation;
  const { instances = null, selectedKey } = annotation ?? {};
  if (
    rendered.instances === instances &&
    rendered.selectedKey === selectedKey &&
    rendered.styleKey === styleKey
  )
    return;
  list.style.height = `${(instances?.length ?? 0) * ROW_HEIGHT}px`;
  const top = (instances?.findIndex(({ key }) => key === selectedKey) ?? -1) * ROW_HEIGHT;
  if (
    top >= 0 &&
    selectedKey !== rendered.selectedKey &&
    (top < scrollTop || top + ROW_HEIGHT > scrollTop + visibleHeight)
  )
    scroller.scrollTop = scrollTop = Math.max(0, top + (ROW_HEIGHT - visibleHeight) / 2);
  rendered = { instances, selectedKey, styleKey };
  renderRows();
}

/** Update the existing rows in place, which is fast and keeps the keyboard focus. */
function renderRows() {
  startIndex = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - MARGIN_ROW_COUNT);
  const stopIndex = Math.ceil((scrollTop + visibleHeight) / ROW_HEIGHT) + MARGIN_ROW_COUNT;
  const instances = annotation?.instances.slice(startIndex, stopIndex) ?? [];
  const hadFocus = list.contains(document.activeElement);
  list.style.paddingTop = `${startIndex * ROW_HEIGHT}px`;
  while (list.children.length > instances.length) list.lastChild.remove();
  while (list.children.length < instances.length) list.append(createRow(list.children.length));
  for (const [offset, instance] of instances.entries())
    updateRow(list.children[offset], instance, startIndex + offset);
  if (hadFocus && !list.contains(document.activeElement))
    (list.lastChild?.querySelector(".name") ?? byId("stage")).focus({ preventScroll: true });
}

function createRow(offset) {
  const getKey = () => annotation.instances[startIndex + offset].key;
  const texts = [html("span", { class: "truncated" }), html("span", { class: "muted" })];
  return html(
    "li",
    null,
    html("span", { class: "swatch" }),
    html("button", { class: "name", onclick: () => annotation.selectInstance(getKey()) }, ...texts),
    createIconButton("close", "Delete", () => removeInstance(annotation, getKey())),
  );
}

function updateRow(row, instance, index) {
  const { key, class_name, score, track_id } = instance;
  const [swatch, nameButton, deleteButton] = row.children;
  const label = track_id ? `${class_name} #${track_id}` : `${class_name} ${index + 1}`;
  row.classList.toggle("selected", key === annotation.selectedKey);
  swatch.style.setProperty("--color", getInstanceColor(instance));
  setText(nameButton.firstChild, label);
  setText(nameButton.lastChild, score < 1 ? score.toFixed(2) : "");
  deleteButton.ariaLabel = `Delete ${label}`;
}

scroller.addEventListener("scroll", () => {
  scrollTop = scroller.scrollTop;
  renderRows();
});
new ResizeObserver(() => {
  [scrollTop, visibleHeight] = [scroller.scrollTop, scroller.clientHeight];
  renderRows();
}).observe(scroller);
