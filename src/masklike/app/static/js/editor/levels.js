// The channel and the intensity window through which the editor and SAM see an image.

import { ignoreError, requestJson } from "../api.js";
import { byId, html, setText } from "../dom.js";

const SLIDER_STEP_COUNT = 1000;
const [channelSelect, levelSlider, windowSlider] = ["channel", "level", "window"].map(byId);
/** The user's choice. It applies to every image that has this channel and a compatible bit depth. */
const view = { channel: null, window: null };
let imageId;
let levels = null;

/** Dispatches "change" when the user changes the view. */
export const viewEvents = new EventTarget();

const getChannel = () =>
  view.channel < levels?.channel_count && levels.channel_count > 1 ? view.channel : null;
const getWindow = () => (levels?.value_range ? view.window : null);
const formatValue = (value) => String(Number(value.toPrecision(5)));

export function withViewQuery(route) {
  const [low, high] = getWindow() ?? [];
  const entries = Object.entries({ channel: getChannel(), low, high }).filter(([, value]) =>
    Number.isFinite(value),
  );
  return entries.length ? `${route}?${new URLSearchParams(entries)}` : route;
}

const hasCustomView = () => view.channel !== null || view.window !== null;

/** Load an image's channel count and value range, if they are needed: that decodes it again. */
export async function loadLevels(id) {
  imageId = id;
  if (!byId("levels").open && !hasCustomView()) return;
  const query = view.channel === null ? "" : `?channel=${view.channel}`;
  const loaded = await requestJson("GET", `images/${id}/levels${query}`).catch(ignoreError);
  if (imageId !== id) return;
  levels = loaded;
  renderLevels();
}

function renderLevels() {
  const { channel_count = 1, value_range, default_window, default_channel } = levels ?? {};
  byId("channel-label").hidden = channel_count < 2;
  byId("window-controls").hidden = !value_range;
  byId("reset-levels").hidden = !hasCustomView();
  const options = Array.from({ length: channel_count }, (_, index) => html("option", null, String(index)));
  channelSelect.replaceChildren(
    ...(default_channel === null ? [html("option", { value: "" }, "All")] : []),
    ...options,
  );
  channelSelect.value = getChannel() ?? default_channel ?? "";
  if (value_range) {
    const [low, high] = view.window ?? default_window;
    const [min, max] = [
      Math.min(value_range[0], default_window[0]),
      Math.max(value_range[1], default_window[1]),
    ];
    const step = (max - min) / SLIDER_STEP_COUNT;
    Object.assign(levelSlider, { min, max, step, value: (low + high) / 2 });
    Object.assign(windowSlider, { min: step, max: max - min, step, value: high - low });
  }
  renderValues();
}

function renderValues() {
  const [low, high] = getWindow() ?? levels?.default_window ?? [0, 0];
  setText("level-value", formatValue((low + high) / 2));
  setText("window-value", formatValue(high - low));
  const flags = [
    getChannel() !== null && `--channel ${getChannel()}`,
    getWindow() && `--intensity-range ${formatValue(low)} ${formatValue(high)}`,
  ].filter(Boolean);
  const isAdjustable = levels?.value_range || levels?.channel_count > 1;
  const note = flags.length ? `To search all images this way, start masklike with ${flags.join(" ")}` : "";
  setText("levels-note", isAdjustable ? note : "This image has one 8-bit channel.");
}

async function resetWindow(channel) {
  Object.assign(view, { channel, window: null });
  await loadLevels(imageId);
  viewEvents.dispatchEvent(new Event("change"));
}

for (const slider of [levelSlider, windowSlider]) {
  slider.addEventListener("input", () => {
    const [low, high] = view.window ?? levels.default_window;
    const level = slider === levelSlider ? slider.valueAsNumber : (low + high) / 2;
    const width = slider === windowSlider ? slider.valueAsNumber : high - low;
    view.window = [level - width / 2, level + width / 2];
    byId("reset-levels").hidden = false;
    renderValues();
    viewEvents.dispatchEvent(new Event("change"));
  });
}
channelSelect.addEventListener("change", () => {
  byId("stage").focus();
  resetWindow(channelSelect.value === "" ? null : Number(channelSelect.value));
});
byId("levels").addEventListener("toggle", () => loadLevels(imageId));
byId("reset-levels").addEventListener("click", () => resetWindow(null));
