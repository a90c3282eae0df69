// Accept every unreviewed result that the filters show, and undo that.

import { requestJson } from "../api.js";
import { byId, formatCount, formatNumber, setText } from "../dom.js";
import { requireSavedEdits } from "../editor/annotation-cache.js";
import { needsReview } from "../image-status.js";
import { pollStatus, store } from "../store.js";
import { showError, showToast } from "../toast.js";

const [acceptButton, undoButton] = ["accept-shown", "undo-accept"].map(byId);
let images = [];
let isPending = false;

export function setAcceptableImages(ids) {
  images = ids.map((id) => store.images[id]).filter(needsReview);
  acceptButton.hidden = !images.length;
  setText(acceptButton, `Accept ${formatNumber(images.length)} shown`);
}

/** Send one request at a time, and pass the number of affected images to `onSuccess`. */
async function sendRequest(method, body, onSuccess) {
  if (isPending) return;
  isPending = true;
  await requireSavedEdits()
    .then(() => requestJson(method, "acceptance", body))
    .then(onSuccess, showError);
  await pollStatus();
  isPending = false;
}

acceptButton.addEventListener("click", () => {
  const total = images.length;
  const revisions = Object.fromEntries(images.map(({ id, revision }) => [id, revision]));
  sendRequest("POST", { revisions }, (imageCount) => {
    const skipped = imageCount < total ? ` ${formatNumber(total - imageCount)} had just changed.` : "";
    showToast(`Accepted ${formatCount(imageCount, "image")}.${skipped}`);
    undoButton.hidden = !imageCount;
  });
});
undoButton.addEventListener("click", () =>
  sendRequest("DELETE", undefined, (imageCount) => {
    showToast(`Returned ${formatCount(imageCount, "image")} to the review.`);
    undoButton.hidden = true;
  }),
);
