// The class list: select, add, rename, recolor and remove.

import { openClassDialog } from "./dialogs/classes.js";
import { createIcon, createIconButton, html, skipIfUnchanged } from "./dom.js";
import { sendAfterEdits } from "./editor/annotation-cache.js";
import { sendUpdate, store, subscribe } from "./store.js";

/** Render the list in `section`. A click on a class calls `onSelect` if given, and otherwise renames it. */
export function initClassList(section, onSelect) {
  const list = html("ul", { class: "list classes" });
  const attributes = { class: "ghost small", "aria-label": "Add a class", onclick: addClass };
  const addButton = html("button", attributes, createIcon("plus"), "Add");
  const editAttributes = { class: "ghost small", "aria-label": "Reorder and merge classes" };
  const editButton = html("button", { ...editAttributes, onclick: openClassDialog }, "Edit…");
  const buttons = html("span", { class: "row" }, editButton, addButton);
  section.append(html("div", { class: "heading" }, html("h2", null, "Classes"), buttons), list);

  const renderList = skipIfUnchanged((classes, selectedName) => {
    editButton.hidden = classes.length < 2;
    const focusedIndex = [...list.querySelectorAll("button.name")].indexOf(document.activeElement);
    list.replaceChildren(...classes.map((entry, index) => createItem(entry, index, selectedName)));
    list.querySelectorAll("button.name")[focusedIndex]?.focus();
  });
  subscribe(() => renderList(store.status.classes, onSelect && store.activeClassName));

  function createItem({ name, color }, index, selectedName) {
    const isSelected = name === selectedName;
    const setColor = (event) => sendUpdate("PATCH", "classes", { name, color: event.target.value });
    const removeClass = () => sendAfterEdits("DELETE", `classes?${new URLSearchParams({ name })}`);
    const renameClass = () =>
      editInline(label, name, (text) => sendAfterEdits("PATCH", "classes", { name, new_name: text }));
    const onclick = onSelect ? () => onSelect(name) : renameClass;
    const attributes = { class: "name", title: name, "aria-current": String(isSelected), onclick };
    const label = html("button", attributes, html("span", { class: "truncated" }, name));
    const swatch = { type: "color", class: "swatch", color, value: color, onchange: setColor };
    return html(
      "li",
      { class: isSelected ? "selected" : "" },
      html("input", { ...swatch, "aria-label": `Colour of ${name}` }),
      label,
      createIconButton("pencil", `Rename ${name}`, renameClass),
      store.status.classes.length > 1 && createIconButton("close", `Remove ${name}`, removeClass),
      onSelect && index < 9 && html("kbd", null, String(index + 1)),
    );
  }

  function addClass() {
    const placeholder = html("span");
    const swatch = html("span", { class: "swatch", color: "var(--border-strong)" });
    const item = html("li", null, swatch, placeholder);
    list.append(item);
    const onSubmit = async (name) =>
      (await sendUpdate("POST", "classes", { name })) && onSelect?.(name, { keepInstanceClass: true });
    editInline(placeholder, "", onSubmit, () => item.remove());
  }
}

/** Replace `element` with a text input until Enter, Escape or blur. */
function editInline(element, text, onSubmit, onClose) {
  const input = html("input", {
    type: "text",
    class: "name",
    value: text,
    maxlength: 100,
    "aria-label": "Class name",
    placeholder: "Name",
  });
  input.addEventListener("keydown", (event) => {
    if (event.key === "Escape") input.value = text;
    if (!event.isComposing && (event.key === "Escape" || event.key === "Enter")) input.blur();
    event.stopPropagation();
  });
  input.addEventListener(
    "blur",
    async () => {
      const newText = input.value.trim();
      if (newText && newText !== text) await onSubmit(newText);
      input.replaceWith(element);
      onClose?.();
    },
    { once: true },
  );
  element.replaceWith(input);
  input.focus();
  input.select();
}
