// Pure functions on immutable instances. Points are [x, y] and boxes [left, top, right, bottom], in pixels.

const hitTestContext = new OffscreenCanvas(1, 1).getContext("2d");
const paths = new WeakMap();
let lastKey = 0;

/** Add a `key`, which identifies the instance across edits. */
export const withKey = (instance, key = ++lastKey) => ({ ...instance, key });
export const toPayload = ({ class_name, score, box, counts, track_id }) => ({
  class_name,
  score,
  box,
  counts,
  track_id,
});

const describeInstance = ({ class_name, box, counts, track_id }) =>
  `${box} ${track_id} ${counts} ${class_name}`;
const getBoxArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
export const doBoxesIntersect = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

/** Convert loaded payloads to instances. Those equal to one of `previous` keep its key. */
export function reuseInstances(previous, payloads) {
  const keys = new Map(previous.map((instance) => [describeInstance(instance), instance.key]));
  return payloads.map((payload) => {
    const description = describeInstance(payload);
    const key = keys.get(description);
    keys.delete(description);
    return withKey(payload, key);
  });
}

/** Replace each of `originals` by the payload at its index, or remove it. Further payloads are appended. */
export function applyReplacements(instances, originals, payloads) {
  const replacements = new Map();
  for (const [index, original] of originals.entries()) {
    const payload = payloads[index];
    if (!payload) replacements.set(original.key, []);
    else if (describeInstance(payload) !== describeInstance(original))
      replacements.set(original.key, withKey(payload, original.key));
  }
  const added = payloads.slice(originals.length).map((payload) => withKey(payload));
  if (!replacements.size && !added.length) return instances;
  return [...instances.flatMap((instance) => replacements.get(instance.key) ?? instance), ...added];
}

export function getBoundingBox(points, margin) {
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  return [
    Math.min(...xs) - margin,
    Math.min(...ys) - margin,
    Math.max(...xs) + margin,
    Math.max(...ys) + margin,
  ];
}

/** Return the median longer side of a class's boxes, or undefined if there are too few to predict another. */
export function estimateObjectSide(instances, className) {
  const sides = instances
    .filter(({ class_name }) => class_name === className)
    .map(({ box }) => Math.max(box[2] - box[0], box[3] - box[1]));
  return sides.length < 2 ? undefined : sides.sort((a, b) => a - b)[(sides.length - 1) >> 1];
}

function containsPoint(instance, [x, y]) {
  const [left, top, right, bottom] = instance.box;
  if (x < left || x >= right || y < top || y >= bottom) return false;
  if (!paths.has(instance)) paths.set(instance, new Path2D(instance.outline));
  return hitTestContext.isPointInPath(
    paths.get(instance),
    Math.floor(x) + 0.5,
    Math.floor(y) + 0.5,
    "evenodd",
  );
}

/** Return the smallest instance at the point, so that nested instances can be selected. */
export const findInstanceAt = (instances, point) =>
  instances
    .filter((instance) => containsPoint(instance, point))
    .sort((a, b) => getBoxArea(a) - getBoxArea(b))[0];

/** Return the instances that a polyline passes through, in the order in which it enters them. */
export function findInstancesAlong(instances, points) {
  const box = getBoundingBox(points, 1);
  const nearby = instances.filter((instance) => doBoxesIntersect(instance.box, box));
  const found = new Set();
  for (const [index, [x, y]] of points.entries()) {
    const [nextX, nextY] = points[index + 1] ?? [x, y];
    const stepCount = Math.max(1, Math.ceil(Math.hypot(nextX - x, nextY - y)));
    for (let step = 0; step < stepCount; step++) {
      const fraction = step / stepCount;
      found.add(findInstanceAt(nearby, [x + fraction * (nextX - x), y + fraction * (nextY - y)]));
    }
  }
  return [...found].filter(Boolean);
}

/** Compare by distance to the box, and break ties by distance to its center. */
export function findNearestInstance(instances, [x, y]) {
  const getDistance = ({ box: [left, top, right, bottom] }) =>
    Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom)) +
    Math.hypot(left + right - 2 * x, top + bottom - 2 * y) / 1000;
  return instances.reduce(
    (best, each) => (getDistance(each) < getDistance(best) ? each : best),
    instances[0],
  );
}
