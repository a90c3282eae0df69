// DOM helpers. Text is inserted only as text nodes and attributes, never as markup.

export const byId = (id) => document.getElementById(id);

/** Create an element. `on...` keys add listeners, `color` sets --color, and other keys set attributes. */
export function html(tag, attributes, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function createIcon(name) {
  return svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `icons.svg#${name}` }));
}

export function createIconButton(name, label, onclick, variant = "ghost small") {
  const attributes = { class: `icon ${variant}`, title: label, "aria-label": label, onclick };
  return html("button", attributes, createIcon(name));
}

/** Set the text of an element or id only if it differs, to avoid repeated screen reader announcements. */
export function setText(target, text) {
  const element = typeof target === "string" ? byId(target) : target;
  if (element.textContent !== text) element.textContent = text;
}

/** Wrap `render` so that it runs only when its arguments differ from the previous call's. */
export function skipIfUnchanged(render) {
  let previousKey;
  return (...args) => {
    const key = JSON.stringify(args);
    if (key === previousKey) return;
    previousKey = key;
    render(...args);
  };
}

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "color") element.style.setProperty("--color", value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}
