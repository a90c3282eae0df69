// Edit an annotation with clicks, boxes and strokes. Points are in image pixels.
// Each edit finds its instances only when it runs, because earlier edits may still be queued.

import { formatCount } from "../dom.js";
import { store } from "../store.js";
import { showToast } from "../toast.js";
import {
  applyReplacements,
  doBoxesIntersect,
  estimateObjectSide,
  findInstanceAt,
  findInstancesAlong,
  findNearestInstance,
  getBoundingBox,
  toPayload,
} from "./instances.js";
import { withViewQuery } from "./levels.js";
import { viewport } from "./viewport.js";

const filterByClass = (instances, name) => instances.filter(({ class_name }) => class_name === name);

/**
 * Return the instances after the replacement, or nothing if they are unchanged. With `winner` ("edited",
 * "existing" or "smaller"), also resolve the overlaps that it creates within a class.
 */
async function replaceInstances(annotation, originals, payloads, winner) {
  const previous = annotation.instances;
  const instances = applyReplacements(previous, originals, payloads);
  if (instances === previous) return;
  if (!winner) return instances;
  const unchanged = new Set(previous);
  const edited = instances.filter((instance) => !unchanged.has(instance));
  const isNeighbor = ({ class_name, box }) =>
    edited.some((other) => other.class_name === class_name && doBoxesIntersect(other.box, box));
  const existing = instances.filter((instance) => unchanged.has(instance) && isNeighbor(instance));
  annotation.selectedKey = edited[0]?.key;
  if (!existing.length) return instances;
  const body = { edited: edited.map(toPayload), existing: existing.map(toPayload), winner };
  return applyReplacements(
    instances,
    [...edited, ...existing],
    await annotation.request("POST", "overlaps", body),
  );
}

async function predictInstance(annotation, prompt, winner) {
  const object_side = estimateObjectSide(annotation.instances, prompt.class_name);
  const payloads = await annotation.request("POST", withViewQuery("prompt"), { ...prompt, object_side });
  if (!payloads.length) return showToast("No object stands out there. Zoom in, or use the box or the brush.");
  return replaceInstances(annotation, [], payloads, winner);
}

const createPrompt = (fields) => ({ class_name: store.activeClassName, region: viewport.region, ...fields });

/** Select the active class's instance at `click`, or else add one. */
export function clickInstance(annotation, click) {
  const prompt = createPrompt({ click });
  return annotation.edit(() => {
    const hitInstance = findInstanceAt(filterByClass(annotation.instances, prompt.class_name), click);
    return hitInstance
      ? annotation.selectInstance(hitInstance.key)
      : predictInstance(annotation, prompt, "existing");
  });
}

/** Add the instance in `box`. It replaces an instance that covers mostly the same pixels. */
export function boxInstance(annotation, box) {
  const prompt = createPrompt({ box });
  return annotation.edit(() => predictInstance(annotation, prompt, "smaller"));
}

/** Add the part at `click` to the chosen or nearest instance, or cut it from the instance that has it. */
export function refineInstance(annotation, click, include) {
  const prompt = createPrompt({ click });
  return annotation.edit(async () => {
    const { instances, selectedInstance, selectedKey, chosenKey } = annotation;
    const original = include
      ? (selectedKey === chosenKey && selectedInstance) || findNearestInstance(instances, click)
      : findInstanceAt(instances, click);
    if (!original && include) return predictInstance(annotation, prompt, "existing");
    if (!original) return showToast("Click on the part of an object that does not belong to it.");
    if (include && findInstanceAt(filterByClass(instances, original.class_name), click))
      return showToast("That part belongs to an object already. To join two objects, use Merge.");
    const body = { instance: toPayload(original), click, include, region: prompt.region };
    const payloads = await annotation.request("POST", withViewQuery("refinement"), body);
    return replaceInstances(annotation, [original], payloads, include && "existing");
  });
}

/** Return the instance that a stroke extends: one that it passes through, or else the selected one. */
export function findStrokeTarget({ instances, selectedInstance }, points, className) {
  if (selectedInstance && findInstancesAlong([selectedInstance], points).length) return selectedInstance;
  return findInstancesAlong(filterByClass(instances, className), points)[0] ?? selectedInstance;
}

/** Paint on an instance or start a new one, or erase from every instance that the stroke overlaps. */
export function applyStroke(annotation, points, radius, erase) {
  const [class_name, box] = [store.activeClassName, getBoundingBox(points, radius)];
  return annotation.edit(async () => {
    const originals = erase
      ? annotation.instances.filter((instance) => doBoxesIntersect(instance.box, box))
      : [findStrokeTarget(annotation, points, class_name)].filter(Boolean);
    const body = { class_name, instances: originals.map(toPayload), points, radius, erase };
    return replaceInstances(
      annotation,
      originals,
      await annotation.request("POST", "stroke", body),
      !erase && "edited",
    );
  });
}

/** Split the instances along a polyline, or detach the part at a single point. */
export function splitInstances(annotation, points) {
  return annotation.edit(async () => {
    const originals = findInstancesAlong(annotation.instances, points);
    const payloads = await annotation.request("POST", "split", {
      instances: originals.map(toPayload),
      points,
    });
    const instances = await replaceInstances(annotation, originals, payloads);
    return instances ?? showToast("Draw the line all the way across an object, or click one of its parts.");
  });
}

/** Merge the instances along a polyline. A single one is merged into the selected instance, or selected. */
export function mergeInstances(annotation, points) {
  return annotation.edit(async () => {
    let originals = findInstancesAlong(annotation.instances, points);
    const { selectedInstance } = annotation;
    if (originals.length === 1 && selectedInstance && selectedInstance !== originals[0])
      originals = [selectedInstance, ...originals];
    if (originals.length < 2) return annotation.selectInstance(originals[0]?.key);
    const payloads = await annotation.request("POST", "merge", { instances: originals.map(toPayload) });
    const instances = await replaceInstances(annotation, originals, payloads, "edited");
    annotation.selectedKey = null; // The next click starts another merge.
    return instances;
  });
}

export function removeInstancesAlong(annotation, points) {
  return annotation.edit(() =>
    replaceInstances(annotation, findInstancesAlong(annotation.instances, points), []),
  );
}

export function removeInstance(annotation, key) {
  return annotation.edit(() => {
    const originals = annotation.instances.filter((each) => each.key === (key ?? annotation.selectedKey));
    return replaceInstances(annotation, originals, []);
  });
}

export function setInstanceClass(annotation, key, class_name) {
  return annotation.edit(() => {
    const originals = annotation.instances.filter((instance) => instance.key === key);
    const payloads = originals.map((instance) => ({ ...instance, class_name }));
    return replaceInstances(annotation, originals, payloads, "smaller");
  });
}

function addProposals(annotation, route, fields) {
  return annotation.edit(async () => {
    const body = { instances: annotation.instances.map(toPayload), ...fields };
    const payloads = await annotation.request("POST", route, body);
    const count = payloads.length;
    showToast(
      count ? `Added ${formatCount(count, "object")}.` : "masklike finds nothing more in this image.",
    );
    return replaceInstances(annotation, [], payloads);
  });
}

/** Add the concept's predictions that existing instances do not cover, even those below the threshold. */
export const addCandidates = (annotation) =>
  addProposals(annotation, "candidates", { excluded_region: annotation.exampleRegion });

/** Learn the active class from its instances in this image or its rectangle, and add the others. */
export function completeInstances(annotation) {
  if (annotation.region && !annotation.isRegionPending) return addCandidates(annotation);
  showToast("Learning from the marked objects…", { seconds: 10 });
  const fields = { class_name: store.activeClassName, region: annotation.region };
  return addProposals(annotation, withViewQuery("completion"), fields);
}
