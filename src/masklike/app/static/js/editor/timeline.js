// The frame slider of a sequence, and the propagation of its keyframes.

import { coalesceCalls, ignoreError, requestJson } from "../api.js";
import { registerCommands, setCommandEnabled } from "../commands.js";
import { byId, formatCount, formatNumber, setText, svg } from "../dom.js";
import { needsReview } from "../image-status.js";
import { pollStatus, store, subscribe } from "../store.js";
import { showError, showToast } from "../toast.js";
import { flushAnnotations } from "./annotation-cache.js";
import { withViewQuery } from "./levels.js";
import { openImage } from "./navigation.js";
import { findSequence } from "./sequences.js";
import { tools } from "./tools.js";

const POLL_INTERVAL_MS = 400;
const NO_STATUS = { spans: [], is_running: false, error: "" };
const slider = byId("frame");
let sequence;
let frameIndex = 0;
let status = NO_STATUS;
let polledRevision;
let pollTimer;

/** Show the timeline at image `id`, or hide it if that is undefined or not a frame. */
export function showTimeline(id) {
  if (findSequence(id) !== sequence) [sequence, status, polledRevision] = [findSequence(id), NO_STATUS, null];
  byId("timeline").hidden = byId("accept-frames").hidden = !sequence;
  frameIndex = id - sequence?.firstId;
  renderTimeline();
  pollIfOutdated();
}

/** Open the next (1) or previous (-1) frame, and return whether there was one. */
export function stepFrame(step) {
  const index = frameIndex + step;
  return (
    Boolean(sequence) && index >= 0 && index < sequence.frameCount && openImage(sequence.firstId + index)
  );
}

/** Return whether the open frame's instances come from propagation instead of the user. */
export const isFramePropagated = () =>
  status.spans.some(
    ({ start, stop, state }) => start <= frameIndex && frameIndex < stop && state !== "keyframe",
  );

function renderTimeline() {
  const countFrames = (...states) =>
    status.spans.reduce(
      (total, { start, stop, state }) => total + states.includes(state) * (stop - start),
      0,
    );
  setCommandEnabled("previousFrame", frameIndex > 0);
  setCommandEnabled("nextFrame", frameIndex + 1 < sequence?.frameCount);
  setCommandEnabled("propagate", Boolean(sequence));
  if (!sequence) return;
  const { frameCount } = sequence;
  Object.assign(slider, { max: frameCount - 1, value: frameIndex });
  setText("frame-label", `${formatNumber(frameIndex + 1)} of ${formatNumber(frameCount)}`);
  const remainingCount = countFrames("keyframe") && countFrames("outdated", "unlabeled");
  const idleLabel = remainingCount ? `Propagate to ${formatCount(remainingCount, "frame")}` : "Propagate";
  setText("propagate-label", status.is_running ? `Stop · ${formatNumber(remainingCount)} left` : idleLabel);
  byId("accept-frames").disabled = status.is_running || !countFrames("propagated", "keyframe");
  const createRectangle = ({ start, stop }) =>
    `M${Math.max(0, start - 0.5)} 0H${Math.min(frameCount - 1, stop - 0.5)}v1H${Math.max(0, start - 0.5)}z`;
  const paths = ["propagated", "outdated", "keyframe"].map((state) =>
    svg("path", {
      class: state,
      d: status.spans
        .filter((span) => span.state === state)
        .map(createRectangle)
        .join(""),
    }),
  );
  byId("frame-states").setAttribute("viewBox", `0 0 ${frameCount - 1} 1`);
  byId("frame-states").replaceChildren(...paths);
}

const pollSequence = coalesceCalls(async () => {
  const polled = sequence;
  clearTimeout(pollTimer);
  const response =
    polled && (await requestJson("GET", `images/${polled.firstId}/sequence`).catch(ignoreError));
  if (!response || polled !== sequence) return;
  if (response.error && response.error !== status.error) showToast(response.error, { isError: true });
  status = response;
  renderTimeline();
  if (status.is_running) pollTimer = setTimeout(pollSequence, POLL_INTERVAL_MS);
});

function pollIfOutdated() {
  if (!sequence || polledRevision === store.status.revision) return;
  polledRevision = store.status.revision;
  pollSequence();
}

/** Send a request about the sequence once the edits of all frames are saved. */
async function updateSequence(send) {
  const { annotation } = tools;
  if (!annotation || !(await flushAnnotations())) return;
  await annotation.updateOnServer(() => send(annotation));
  status = { ...status, error: "" };
  await pollSequence();
}

async function acceptFrames({ id }) {
  const { firstId, frameCount } = findSequence(id);
  await pollStatus();
  const frames = store.images.slice(firstId, firstId + frameCount).filter(needsReview);
  const revisions = Object.fromEntries(frames.map((frame) => [frame.id, frame.revision]));
  showToast(`Accepted ${formatCount(await requestJson("POST", "acceptance", { revisions }), "frame")}.`);
}

const startPropagation = (annotation) => annotation.request("POST", withViewQuery("sequence/propagation"));
const stopPropagation = () =>
  requestJson("DELETE", `images/${sequence.firstId}/sequence/propagation`).then(pollSequence, showError);

registerCommands({
  previousFrame: () => stepFrame(-1),
  nextFrame: () => stepFrame(1),
  propagate: () => (status.is_running ? stopPropagation() : updateSequence(startPropagation)),
});
slider.addEventListener("input", () => openImage(sequence.firstId + slider.valueAsNumber));
byId("accept-frames").addEventListener("click", () => updateSequence(acceptFrames));
subscribe(pollIfOutdated);
