// The histogram of predicted scores, and the threshold slider.

import { coalesceCalls } from "../api.js";
import { byId, formatNumber, setText, skipIfUnchanged, svg } from "../dom.js";
import { getMaxScore, isFound, isPredicted } from "../image-status.js";
import { notifySubscribers, sendUpdate, store, subscribe } from "../store.js";

const BIN_COUNT = 25;
const [WIDTH, HEIGHT] = [200, 60];
const THROTTLE_MS = 120;
const slider = byId("threshold");

const drawHistogram = skipIfUnchanged((bins, threshold, hasScores) => {
  const [maxCount, binWidth, thresholdX] = [Math.max(1, ...bins), WIDTH / BIN_COUNT, threshold * WIDTH];
  const bars = bins.flatMap((imageCount, index) => {
    // A square-root scale keeps small bins visible next to bins of thousands.
    const height = imageCount && Math.max(2, HEIGHT * Math.sqrt(imageCount / maxCount));
    const [left, right] = [index * binWidth + 0.5, (index + 1) * binWidth - 0.5];
    const splitX = Math.min(right, Math.max(left, thresholdX));
    const createBar = (side, x, width) => svg("rect", { class: side, x, width, y: HEIGHT - height, height });
    return [createBar("below", left, splitX - left), createBar("above", splitX, right - splitX)];
  });
  const line = hasScores ? svg("line", { x1: thresholdX, x2: thresholdX, y2: HEIGHT }) : "";
  byId("histogram").replaceChildren(...bars, line);
});

subscribe(() => {
  const bins = new Array(BIN_COUNT).fill(0);
  const predicted = store.images.filter(isPredicted);
  for (const image of predicted)
    bins[Math.min(BIN_COUNT - 1, Math.floor(getMaxScore(image) * BIN_COUNT))] += 1;
  const foundCount = predicted.filter(isFound).length;
  const hasConcept = Boolean(store.status.config_hash);
  drawHistogram(bins, store.threshold, hasConcept);
  slider.value = store.threshold;
  byId("histogram").toggleAttribute("hidden", !hasConcept);
  slider.hidden = !hasConcept;
  setText("threshold-value", hasConcept ? store.threshold.toFixed(2) : "");
  setText("absent-count", hasConcept ? `${formatNumber(predicted.length - foundCount)} nothing found` : "");
  setText("found-count", hasConcept ? `${formatNumber(foundCount)} found` : "");
  const hint = "Raise it to drop false finds. Reviewed images never change.";
  setText("threshold-note", hasConcept ? hint : "Scores appear here after the first example.");
});

const sendThreshold = coalesceCalls(async (threshold) => {
  await sendUpdate("PATCH", "settings", { threshold });
  await new Promise((resolve) => setTimeout(resolve, THROTTLE_MS));
});

slider.addEventListener("input", async () => {
  store.pendingThreshold = slider.valueAsNumber;
  notifySubscribers();
  await sendThreshold(store.pendingThreshold);
  store.pendingThreshold = null;
  notifySubscribers();
});
