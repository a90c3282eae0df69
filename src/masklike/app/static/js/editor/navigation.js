// The order of images in the editor: the grid's order, or the most uncertain first during a review.

import { getReviewRank, needsReview } from "../image-status.js";
import { store } from "../store.js";
import { findSequence } from "./sequences.js";

export const imageQueue = { ids: [], index: -1, isReview: false };

export const openImage = (id) => dispatchEvent(new CustomEvent("openimage", { detail: id }));

/** Open image `id`, with `ids` as its neighbors. Any frame in `ids` stands for its whole sequence. */
export function browseImages(ids, id) {
  const frames = findSequence(id);
  const index = ids.findIndex((other) => other === id || (frames && findSequence(other) === frames));
  Object.assign(imageQueue, index < 0 ? { ids: [id], index: 0 } : { ids: [...ids], index }, {
    isReview: false,
  });
  openImage(id);
}

export function startReview() {
  Object.assign(imageQueue, { ids: [], index: -1, isReview: true });
  navigate(1);
}

/** Return the next image ids. A review ranks them on every call, because the scores keep changing. */
export function getUpcomingIds(maxCount) {
  const queuedIds = imageQueue.ids.slice(imageQueue.index + 1, imageQueue.index + 1 + maxCount);
  if (!imageQueue.isReview) return queuedIds;
  const visitedIds = new Set(imageQueue.ids);
  const best = [];
  for (const image of store.images) {
    if (!needsReview(image) || visitedIds.has(image.id)) continue;
    const rank = getReviewRank(image);
    if (best.length === maxCount && rank >= best.at(-1).rank) continue;
    best.push({ id: image.id, rank });
    best.sort((a, b) => a.rank - b.rank).splice(maxCount);
  }
  return [...queuedIds, ...best.map(({ id }) => id)].slice(0, maxCount);
}

/** Open the next (1) or previous (-1) image, and return whether there was one. */
export function navigate(step) {
  const id = step > 0 ? getUpcomingIds(1)[0] : imageQueue.ids[imageQueue.index - 1];
  if (id === undefined) return false;
  imageQueue.index += step;
  imageQueue.ids[imageQueue.index] = id;
  openImage(id);
  return true;
}
