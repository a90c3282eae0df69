// The table of commands and keyboard shortcuts, from which buttons, tooltips and the help dialog are built.

import { byId, createIcon, html } from "./dom.js";

const IS_APPLE = /Mac|iPhone|iPad/.test(navigator.platform);
const KEY_SYMBOLS = {
  Enter: "↵",
  Escape: "Esc",
  ArrowLeft: "←",
  ArrowRight: "→",
  Delete: "Del",
  Shift: "⇧",
  Mod: IS_APPLE ? "⌘" : "Ctrl",
};

/** [label, shortcuts, screen = "editor"] by group and command name. */
export const COMMANDS = {
  Review: {
    review: ["Review, most useful first", ["R"], "overview"],
    accept: ["Accept", ["Enter"]],
    acceptEmpty: ["Nothing here", ["N"]],
    acceptAsExample: ["Accept as an example", ["Shift+Enter"]],
    addCandidates: ["Look harder: add unsure finds", ["G"]],
    complete: ["Find the rest in this image", ["P"]],
    previous: ["Previous image", ["ArrowLeft"]],
    next: ["Next image", ["ArrowRight"]],
    close: ["All images", ["Escape"]],
    previousFrame: ["Previous frame", [","]],
    nextFrame: ["Next frame", ["."]],
    propagate: ["Propagate to the other frames", ["T"]],
    export: ["Export", ["E"], "overview"],
    help: ["Shortcuts", ["?"], "any"],
  },
  Mark: {
    click: ["Click a new object", ["C"]],
    include: ["Add to the object", ["A"]],
    exclude: ["Cut from the object", ["X"]],
    box: ["Box a new object", ["D"]],
    brush: ["Brush", ["B"]],
    eraser: ["Eraser", ["E"]],
    split: ["Split an object", ["S"]],
    merge: ["Merge objects", ["M"]],
    delete: ["Delete objects by clicking", ["Q"]],
    region: ["Label only a rectangle", ["R"]],
    shrinkBrush: ["Smaller brush", ["["]],
    growBrush: ["Larger brush", ["]"]],
    remove: ["Delete the object", ["Delete", "Backspace"]],
    undo: ["Undo", ["Mod+Z"]],
    redo: ["Redo", ["Mod+Shift+Z", "Mod+Y"]],
  },
  Look: {
    select: ["Select and move", ["V"]],
    selectNext: ["Select the next object", ["O"]],
    zoomIn: ["Zoom in", ["+", "="]],
    zoomOut: ["Zoom out", ["-"]],
    fit: ["Fit to the window", ["F"]],
    toggleMasks: ["Hide the masks", ["H"]],
    toggleColors: ["Color by class", ["L"]],
  },
};
const COMMANDS_BY_NAME = Object.assign({}, ...Object.values(COMMANDS));
const REPEATABLE = [
  "previous",
  "next",
  "previousFrame",
  "nextFrame",
  "undo",
  "redo",
  "shrinkBrush",
  "growBrush",
  "zoomIn",
  "zoomOut",
];
const handlers = {};

export const registerCommands = (handlersByName) => Object.assign(handlers, handlersByName);
export const getCommandButtons = (name) => document.querySelectorAll(`[data-command="${name}"]`);
export const formatShortcut = (name) =>
  COMMANDS_BY_NAME[name][1][0]
    .split(/\+(?=.)/)
    .map((key) => KEY_SYMBOLS[key] ?? key)
    .join(" ");

export function setCommandEnabled(name, isEnabled) {
  for (const button of getCommandButtons(name)) button.disabled = !isEnabled;
}

/** Return whether a key event belongs to a form control or dialog, and must not trigger a shortcut. */
export function isTyping({ target, key }) {
  if (document.querySelector("dialog[open]")) return true;
  if (target.matches("input[type=range]")) return key.startsWith("Arrow");
  if (target.matches("button, input[type=checkbox], input[type=color]"))
    return key === "Enter" || key === " ";
  return target.matches("input, select");
}

export function initCommands() {
  for (const button of document.querySelectorAll("[data-icon]"))
    button.prepend(createIcon(button.dataset.icon));
  for (const button of document.querySelectorAll("[data-command]")) {
    const name = button.dataset.command;
    const [label, keys] = COMMANDS_BY_NAME[name];
    button.title = `${label} (${formatShortcut(name)})`;
    button.setAttribute("aria-keyshortcuts", keys[0].replace("Mod", IS_APPLE ? "Meta" : "Control"));
    if (button.matches(".icon, .text-label")) button.setAttribute("aria-label", label);
    else button.append(html("kbd", { "aria-hidden": "true" }, formatShortcut(name)));
    button.addEventListener("click", () => handlers[name]());
  }
  addEventListener("keydown", (event) => {
    if (isTyping(event)) return;
    const screen = byId("editor").hidden ? "overview" : "editor";
    const shortcut = getShortcut(event);
    const name = Object.keys(COMMANDS_BY_NAME).find((candidate) => {
      const [, keys, commandScreen = "editor"] = COMMANDS_BY_NAME[candidate];
      return keys.includes(shortcut) && (commandScreen === screen || commandScreen === "any");
    });
    if (!name) return;
    event.preventDefault();
    if (!getCommandButtons(name)[0]?.disabled && (!event.repeat || REPEATABLE.includes(name)))
      handlers[name](event);
  });
}

function getShortcut(event) {
  const key = event.key.length === 1 ? event.key.toUpperCase() : event.key;
  // Many keyboard layouts need Shift or AltGr for these symbols, so those modifiers are ignored.
  if (/^[[\]?]$/.test(key) && !event.metaKey) return key;
  const shift = event.shiftKey && /^[A-Z]/.test(key);
  const parts = [(event.ctrlKey || event.metaKey) && "Mod", event.altKey && "Alt", shift && "Shift", key];
  return parts.filter(Boolean).join("+");
}
