// The export dialog: write formats, and save the concept with the command that applies it.

import { requestJson } from "../api.js";
import { registerCommands } from "../commands.js";
import { byId, formatCount, formatNumber, html, setText } from "../dom.js";
import { requireSavedEdits } from "../editor/annotation-cache.js";
import { countImages, hasResult, isReviewed, isStale } from "../image-status.js";
import { pollStatus, sendUpdate, store, subscribe } from "../store.js";
import { runWithResult } from "./result.js";

const DEFAULT_FORMAT = "coco";
const dialog = byId("export-dialog");
const formats = byId("formats");
const [exportButton, saveButton] = ["write-export", "save-concept"].map(byId);

function openDialog() {
  if (!formats.elements.length) {
    for (const [value, summary] of Object.entries(store.project.formats)) {
      const checkbox = html("input", { type: "checkbox", value });
      checkbox.checked = value === DEFAULT_FORMAT;
      const description = html("span", { class: "muted" }, summary);
      formats.append(html("label", null, checkbox, html("b", null, value), description));
    }
  }
  for (const checkbox of formats.elements)
    checkbox.checked ||= store.status.outdated_exports.includes(checkbox.value);
  // Clear the previous results, which may be outdated.
  if (!exportButton.disabled) byId("export-result").replaceChildren();
  byId("concept-result").replaceChildren();
  dialog.showModal();
  exportButton.focus();
  renderDialog();
}

function renderDialog() {
  if (!dialog.open) return;
  const { config_hash, export_progress, outdated_exports } = store.status;
  const [pendingCount, staleCount] = [(image) => image.state === "pending", isStale].map(countImages);
  const errorCount = countImages((image) => image.state === "error");
  setText("scope-all-text", `All with a result (${formatNumber(countImages(hasResult))})`);
  setText("scope-reviewed-text", `Only the reviewed (${formatNumber(countImages(isReviewed))})`);
  const skipped = [
    pendingCount && `${formatCount(pendingCount, "image")} without a result`,
    errorCount && `${formatCount(errorCount, "image")} with an error`,
  ].filter(Boolean);
  const notes = [
    skipped.length && `Left out: ${skipped.join(" and ")}.`,
    staleCount && `Included as shown, from earlier examples: ${formatCount(staleCount, "image")}.`,
    outdated_exports.length && `Outdated on disk: ${outdated_exports.join(", ")}.`,
  ];
  setText("export-note", notes.filter(Boolean).join(" "));
  byId("export-progress").value = export_progress ?? 0;
  byId("export-progress").hidden = byId("cancel-export").hidden = export_progress === null;
  byId("concept-section").hidden = !config_hash;
}

async function writeExports() {
  const selected = [...formats.querySelectorAll(":checked")].map(({ value }) => value);
  if (!selected.length) throw new Error("Choose at least one format.");
  await requireSavedEdits();
  const body = { formats: selected, reviewed_only: byId("scope-reviewed").checked };
  const summaries = await requestJson("POST", "exports", body).finally(pollStatus);
  return summaries.flatMap(({ format, directory, image_count, instance_count, warnings }) => {
    const counts = `: ${formatCount(instance_count, "object")} in ${formatCount(image_count, "image")}`;
    const notes = warnings.map((warning) => html("p", { class: "muted" }, warning));
    return [html("p", null, html("b", null, format), counts), html("code", null, directory), ...notes];
  });
}

async function saveConcept() {
  const image_directory = byId("target-directory").value;
  const { command } = await requestJson("POST", "concept", { image_directory });
  const code = html("code", { id: "command" }, command);
  async function copyCommand({ target }) {
    getSelection().selectAllChildren(code);
    const isCopied = await navigator.clipboard.writeText(command).then(
      () => true,
      () => false,
    );
    setText(target, isCopied ? "Copied" : "Selected: copy it with the keyboard");
  }
  return [
    html("p", null, "Saved. Run this in a terminal:"),
    code,
    html("button", { class: "small", onclick: copyCommand }, "Copy command"),
  ];
}

exportButton.onclick = () => runWithResult(byId("export-result"), [exportButton], "Writing…", writeExports);
saveButton.onclick = () => runWithResult(byId("concept-result"), [saveButton], "Saving…", saveConcept);
byId("target-directory").addEventListener("keydown", ({ key }) => key === "Enter" && saveButton.click());
byId("cancel-export").addEventListener("click", () => sendUpdate("DELETE", "exports"));
registerCommands({ export: openDialog });
subscribe(renderDialog);
subscribe(() => setText("export-state", store.status.outdated_exports.length ? "Export outdated" : ""));
