// Have SAM encode what the next click will need while the user is still looking.

import { coalesceCalls, ignoreError } from "../api.js";
import { byId } from "../dom.js";
import { store } from "../store.js";
import { estimateObjectSide, findInstanceAt } from "./instances.js";
import { withViewQuery } from "./levels.js";
import { tools } from "./tools.js";
import { viewport } from "./viewport.js";

const VIEW_DEBOUNCE_MS = 200;
const POINTER_DEBOUNCE_MS = 60;
const MAX_SMALL_OBJECT_FRACTION = 1 / 7; // Of the image's side. SAM sees smaller objects in tiles.
let viewTimer;
let pointerTimer;

const sendWarmUp = coalesceCalls((fields) => {
  const body = { region: viewport.region, ...fields };
  return tools.annotation?.request("POST", withViewQuery("warm-up"), body).catch(ignoreError);
});

export function scheduleWarmUp() {
  clearTimeout(viewTimer);
  viewTimer = setTimeout(sendWarmUp, VIEW_DEBOUNCE_MS);
}

function warmUpTile(click) {
  const { instances, size } = tools.annotation ?? {};
  if (!instances || !viewport.contains(click) || findInstanceAt(instances, click)) return;
  const object_side = estimateObjectSide(instances, store.activeClassName);
  if (object_side < MAX_SMALL_OBJECT_FRACTION * Math.max(size.width, size.height))
    sendWarmUp({ click, object_side });
}

viewport.addEventListener("change", scheduleWarmUp);
for (const type of ["pointermove", "pointerdown"]) {
  byId("stage").addEventListener(type, (event) => {
    clearTimeout(pointerTimer);
    if (tools.name === "click" && !event.buttons)
      pointerTimer = setTimeout(warmUpTile, POINTER_DEBOUNCE_MS, viewport.toImage(event));
  });
}
