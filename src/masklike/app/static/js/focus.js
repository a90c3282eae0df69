// Keep the keyboard focus nearby when the focused control is removed, hidden or disabled.

import { byId } from "./dom.js";

const CONTROLS = "button:enabled, input:enabled, select:enabled";
let focused = null;

const isUsable = (element) => element.isConnected && !element.disabled && element.checkVisibility();
const getLabel = (element) => element.getAttribute("aria-label") ?? element.textContent;

/** Return the control that replaced the focused one, else the first in its nearest remaining ancestor. */
function findReplacement({ element, ancestors }) {
  const isInEditor = ancestors.includes(byId("editor")) && !byId("editor").hidden;
  if (isInEditor) return byId("stage"); // Enter must accept the image, not press another button.
  for (const ancestor of ancestors.filter(isUsable)) {
    const controls = [...ancestor.querySelectorAll(CONTROLS)].filter(isUsable);
    const twin = controls.find((control) => getLabel(control) === getLabel(element));
    if (controls.length) return twin ?? controls.find((control) => control.matches(".name")) ?? controls[0];
  }
  return null;
}

function restoreFocus() {
  if (!focused || isUsable(focused.element)) return;
  const isLost = [document.body, focused.element].includes(document.activeElement);
  const replacement = isLost && findReplacement(focused);
  focused = null;
  if (replacement) replacement.focus({ preventScroll: true });
}

addEventListener("focusin", ({ target }) => {
  const ancestors = [];
  for (let parent = target.parentElement; parent; parent = parent.parentElement) ancestors.push(parent);
  focused = { element: target, ancestors };
});
new MutationObserver(restoreFocus).observe(document.body, {
  subtree: true,
  childList: true,
  attributeFilter: ["hidden", "disabled"],
});
