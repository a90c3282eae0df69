// Defect mode: select images without defects, so that whatever deviates from them is found.

import { byId, formatCount, setText } from "../dom.js";
import { sendAfterEdits } from "../editor/annotation-cache.js";
import { notifySubscribers, sendUpdate, store, subscribe } from "../store.js";

const [DEFAULT_CLASS, DEFECT_CLASS] = ["object", "defect"];

function setSelection(selection) {
  store.selectedIds = selection;
  notifySubscribers();
}

async function submitSelection() {
  const { classes, config_hash } = store.status;
  const hasDefaultClass = !config_hash && classes.length === 1 && classes[0].name === DEFAULT_CLASS;
  if (!(await sendAfterEdits("POST", "good-images", { ids: [...store.selectedIds] }))) return;
  setSelection(null);
  if (hasDefaultClass) await sendUpdate("PATCH", "classes", { name: DEFAULT_CLASS, new_name: DEFECT_CLASS });
}

subscribe(() => {
  const { selectedIds, status, project } = store;
  byId("selection-bar").hidden = !selectedIds;
  byId("start-defect-mode").hidden = !project.supports_negatives;
  byId("add-good-images").hidden = !status.is_defect_mode || !status.example_ids.length;
  byId("submit-good-images").disabled = !selectedIds?.size;
  setText("submit-good-images", `Learn from ${formatCount(selectedIds?.size ?? 0, "good image")}`);
});

for (const id of ["start-defect-mode", "add-good-images"])
  byId(id).addEventListener("click", () => setSelection(new Set()));
byId("cancel-good-images").addEventListener("click", () => setSelection(null));
byId("submit-good-images").addEventListener("click", submitSelection);
