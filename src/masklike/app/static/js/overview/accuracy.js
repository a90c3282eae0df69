// Each class's estimated accuracy, and its history over the examples.

import { byId, html, skipIfUnchanged, svg } from "../dom.js";
import { store, subscribe } from "../store.js";

const [WIDTH, HEIGHT] = [200, 36];
const MIN_AXIS_SPAN = 0.2;
/** The estimate has leveled off if its last PLATEAU_LENGTH values differ by less than PLATEAU_SPAN. */
const [PLATEAU_LENGTH, PLATEAU_SPAN] = [4, 0.02];

const toPercent = (iou) => Math.round(100 * iou);

function createChart(history) {
  const ious = history.map(([, iou]) => iou);
  const [minimum, maximum] = [Math.min(...ious), Math.max(...ious)];
  const span = Math.max(MIN_AXIS_SPAN, maximum - minimum);
  const [firstCount, lastCount] = [history[0][0], history.at(-1)[0]];
  const points = history.map(([exampleCount, iou]) => [
    (WIDTH * (exampleCount - firstCount)) / (lastCount - firstCount),
    HEIGHT * (0.5 - (iou - (minimum + maximum) / 2) / span),
  ]);
  const labels = history.map(([exampleCount, iou]) => `${exampleCount} examples: ${toPercent(iou)}%`);
  const createMarker = (point, index) =>
    svg("path", { d: `M${point}h0.01` }, svg("title", null, labels[index]));
  const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  const line = svg("polyline", { points: points.join(" ") });
  return svg("svg", { ...attributes, "aria-label": labels.join(", ") }, line, ...points.map(createMarker));
}

function describeTrend(history) {
  if (!history.length) return "Needs two examples.";
  const [exampleCount, iou] = history.at(-1);
  const recent = history.slice(-PLATEAU_LENGTH).map(([, value]) => value);
  if (recent.length === PLATEAU_LENGTH && Math.max(...recent) - Math.min(...recent) < PLATEAU_SPAN)
    return `${exampleCount} examples. The last few changed little.`;
  if (history.length === 1) return `${exampleCount} examples.`;
  const [previousCount, previousIou] = history.at(-2);
  const change = (toPercent(iou) - toPercent(previousIou)).toLocaleString("en", { signDisplay: "always" });
  return `${exampleCount} examples, ${change} since ${previousCount}.`;
}

const renderAccuracy = skipIfUnchanged((accuracy) => {
  byId("accuracy-section").hidden = !accuracy.length;
  const items = accuracy.map(({ class_name, history, color }) => {
    const value = html("b", null, history.length ? `${toPercent(history.at(-1)[1])}%` : "–");
    const heading = html("div", { class: "split" }, html("span", { class: "truncated" }, class_name), value);
    const note = html("p", { class: "muted" }, describeTrend(history));
    return html("li", { color }, heading, history.length > 1 && createChart(history), note);
  });
  byId("accuracy").replaceChildren(...items);
});

subscribe(() =>
  renderAccuracy(
    store.status.accuracy.map((entry) => ({ ...entry, color: store.getClassColor(entry.class_name) })),
  ),
);
