// Show a request's progress and result in a dialog.

import { html } from "../dom.js";

/** Disable `buttons` while `action` runs, then show the nodes that it returns, or its error. */
export async function runWithResult(container, buttons, pendingText, action) {
  const focusedElement = document.activeElement;
  container.classList.remove("failed");
  container.replaceChildren(html("p", { class: "row" }, html("span", { class: "spinner" }), pendingText));
  for (const button of buttons) button.disabled = true;
  try {
    container.replaceChildren(...(await action()));
  } catch (error) {
    container.classList.add("failed");
    container.replaceChildren(error.message);
  }
  for (const button of buttons) button.disabled = false;
  if (buttons.includes(focusedElement)) focusedElement.focus();
}
