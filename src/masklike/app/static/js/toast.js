// Transient notifications.

import { byId, html } from "./dom.js";

const MAX_TOASTS = 2;

export function showToast(text, { isError = false, seconds = isError ? 8 : 3 } = {}) {
  const toasts = byId("toasts");
  const others = [...toasts.children].filter((other) => other.textContent !== text);
  const message = html("p", { class: isError ? "failed" : "" }, text);
  toasts.replaceChildren(...others.slice(1 - MAX_TOASTS), message);
  setTimeout(() => message.remove(), seconds * 1000);
}

export const showError = (error) => showToast(error.message, { isError: true });
