// Interpret an image's status under the current concept and threshold.

import { store } from "./store.js";

const UNCERTAINTY_MARGIN = 0.1;

/** Return whether the image has a prediction, from the current concept or an earlier one. */
export const isPredicted = (image) => image.state === "predicted" && store.status.config_hash !== "";
export const isStale = (image) => isPredicted(image) && image.config_hash !== store.status.config_hash;
export const isReviewed = (image) => image.state === "reviewed";
export const isUserAnnotated = (image) => image.state === "draft" || isReviewed(image);
export const hasResult = (image) => isPredicted(image) || isUserAnnotated(image);
export const needsReview = (image) => image.state === "draft" || isPredicted(image);
export const getMaxScore = (image) => Math.max(0, ...image.scores);

/** Return whether the image has instances at the slider's threshold, even before the server applies it. */
export function isFound(image) {
  if (!isPredicted(image)) return isUserAnnotated(image) && image.instance_count > 0;
  const passes = getMaxScore(image) >= store.threshold;
  // A lower threshold adds nothing to a stale prediction until its image is searched again.
  const isFinal = image.threshold === store.threshold || isStale(image);
  return passes && (!isFinal || image.instance_count > 0);
}

export const isEmpty = (image) => hasResult(image) && !isFound(image);

/** Return how near the threshold any class scores. A class without examples scores exactly 0. */
const getThresholdDistance = (image) =>
  Math.min(1, ...image.scores.filter(Boolean).map((score) => Math.abs(score - store.threshold)));

/** Return the ascending key of the review queue: drafts, the server's ranking, then doubtful scores. */
export function getReviewRank(image) {
  if (image.state === "draft") return -2;
  if (!isPredicted(image)) return isReviewed(image) ? 4 : 3;
  const position = store.reviewPositions.get(image.id);
  return position === undefined ? getThresholdDistance(image) : position / store.reviewPositions.size - 1;
}

/** Return the tone, icon and labels of the image's status chip. */
export function describeStatus(image) {
  if (image.state === "error") return { tone: "error", shortLabel: "Error", fullLabel: "Error" };
  if (image.state === "draft")
    return { tone: "warning", iconName: "pencil", shortLabel: "Draft", fullLabel: "Not accepted yet" };
  if (isReviewed(image)) {
    const [iconName, label] = store.exampleIds.has(image.id) ? ["star", "Example"] : ["check", "Reviewed"];
    const [shortLabel, fullLabel] = image.instance_count
      ? [label, label]
      : ["None", `${label}: nothing here`];
    return { tone: "success", iconName, shortLabel, fullLabel };
  }
  if (!isPredicted(image))
    return { tone: "", shortLabel: "", fullLabel: store.status.config_hash ? "Not searched yet" : "" };
  const score = getMaxScore(image).toFixed(2);
  const [shortLabel, fullLabel] = isFound(image) ? [score, "Found"] : [`None · ${score}`, "Nothing found"];
  if (isStale(image)) return { tone: "", shortLabel, fullLabel: "From earlier examples" };
  if (getThresholdDistance(image) < UNCERTAINTY_MARGIN)
    return { tone: "warning", shortLabel, fullLabel: `${fullLabel}, doubtful · score ${score}` };
  return { tone: isFound(image) ? "accent" : "", shortLabel, fullLabel: `${fullLabel} · score ${score}` };
}

export const countImages = (predicate) => store.images.reduce((total, image) => total + predicate(image), 0);
