// The dialog that reorders and merges classes.

import { byId, createIconButton, html, setText, skipIfUnchanged } from "../dom.js";
import { sendAfterEdits } from "../editor/annotation-cache.js";
import { sendUpdate, store, subscribe } from "../store.js";

const dialog = byId("classes-dialog");
const [sourceSelect, targetSelect] = ["merge-source", "merge-target"].map(byId);

function moveClass(index, step) {
  const names = store.status.classes.map(({ name }) => name);
  const reordered = names.toSpliced(index, 1).toSpliced(index + step, 0, names[index]);
  sendUpdate("PUT", "classes/order", { names: reordered });
}

function createItem({ name, color }, index, classes) {
  const [up, down] = [
    createIconButton("up", `Move ${name} up`, () => moveClass(index, -1), "small"),
    createIconButton("down", `Move ${name} down`, () => moveClass(index, 1), "small"),
  ];
  up.disabled = index === 0;
  down.disabled = index === classes.length - 1;
  const label = html("span", { class: "truncated" }, name);
  return html("li", null, html("span", { class: "swatch", color }), label, up, down);
}

function describeMerge() {
  const [source, target] = [sourceSelect.value, targetSelect.value];
  const note = `Every ${source} becomes ${target}, in all images and examples. This cannot be undone.`;
  setText("merge-note", source === target ? "Choose two different classes." : note);
  byId("merge-classes").disabled = source === target;
}

const renderClasses = skipIfUnchanged((classes) => {
  byId("class-order").replaceChildren(...classes.map(createItem));
  for (const select of [sourceSelect, targetSelect])
    select.replaceChildren(...classes.map(({ name }) => html("option", { value: name }, name)));
  describeMerge(); // Both selects show the first class, so a second click cannot merge another pair.
});

export const openClassDialog = () => dialog.showModal();

for (const select of [sourceSelect, targetSelect]) select.addEventListener("change", describeMerge);
byId("merge-classes").addEventListener("click", () =>
  sendAfterEdits("POST", "classes/merge", { name: sourceSelect.value, target: targetSelect.value }),
);
subscribe(() => renderClasses(store.status.classes));
