// The instances on the stage. Only the paths of changed instances are touched.

import { byId, svg } from "../dom.js";
import { store } from "../store.js";

const GOLDEN_ANGLE_DEGREES = 137.508; // Consecutive multiples are far apart on the color wheel.
const group = byId("instance-outlines");
/** {instance, path, colorIndex} by instance key. */
const entries = new Map();
let renderedInstances;
let renderedClasses;

/** Return an instance's own color. The first instance of each class has the class's color. */
export function getInstanceColor({ key, class_name }) {
  const index = entries.get(key)?.colorIndex;
  if (!index) return store.getClassColor(class_name);
  return `hsl(${((index * GOLDEN_ANGLE_DEGREES) % 360).toFixed(1)} 90% ${[58, 46, 70][index % 3]}%)`;
}

export function renderOutlines(instances, selectedInstance) {
  const classes = JSON.stringify(store.status.classes.map(({ name, color }) => [name, color]));
  if (instances !== renderedInstances) updatePaths(instances);
  if (classes !== renderedClasses) entries.forEach(updateColors);
  [renderedInstances, renderedClasses] = [instances, classes];
  // The selection is in another layer, so that changing it repaints no outline.
  const [selection, outline] = [byId("selection"), selectedInstance?.outline ?? ""];
  if (selection.getAttribute("d") !== outline) selection.setAttribute("d", outline);
}

function updatePaths(instances) {
  const instancesByKey = new Map(instances.map((instance) => [instance.key, instance]));
  for (const [key, { instance, path }] of entries) {
    const { class_name, track_id } = instancesByKey.get(key) ?? {};
    if (class_name === instance.class_name && track_id === instance.track_id) continue;
    path.remove();
    entries.delete(key);
  }
  const allocateColorIndex = createColorAllocator();
  for (const instance of instances) {
    let entry = entries.get(instance.key);
    if (!entry) {
      const path = group.appendChild(svg("path", { "data-key": instance.key }));
      entry = { instance, path, colorIndex: allocateColorIndex(instance) };
      entries.set(instance.key, entry);
      updateColors(entry);
    } else if (entry.instance.outline === instance.outline) continue;
    entry.instance = instance;
    entry.path.setAttribute("d", instance.outline);
  }
}

/** Return a function that gives an instance its track's index, or else the first unused one of its class. */
function createColorAllocator() {
  const allocators = new Map();
  return ({ class_name, track_id }) => {
    if (track_id) return track_id - 1;
    if (!allocators.has(class_name)) {
      const classEntries = [...entries.values()].filter(({ instance }) => instance.class_name === class_name);
      allocators.set(class_name, { used: new Set(classEntries.map((entry) => entry.colorIndex)), next: 0 });
    }
    const allocator = allocators.get(class_name);
    while (allocator.used.has(allocator.next)) allocator.next += 1;
    return allocator.next++;
  };
}

function updateColors({ instance, path }) {
  path.style.setProperty("--color", store.getClassColor(instance.class_name));
  path.style.setProperty("--instance-color", getInstanceColor(instance));
}
