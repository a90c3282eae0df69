// Filter and sort the images, and show them as a grid or as a table of their objects.

import { byId, formatNumber, html, setText } from "../dom.js";
import { collapseSequences } from "../editor/sequences.js";
import * as imageStatus from "../image-status.js";
import { store, subscribe } from "../store.js";
import { setAcceptableImages } from "./bulk-accept.js";
import { focusTile, showTiles } from "./grid.js";
import { showMeasurements } from "./measurements.js";

const TABS = [
  ["all", "All", () => true],
  ["to-review", "To review", imageStatus.needsReview, "Nothing is waiting for review."],
  ["found", "Found", imageStatus.isFound, "Nothing has been found. Lower the threshold, or add an example."],
  ["absent", "Nothing found", imageStatus.isEmpty, "No image is without a find."],
  ["reviewed", "Reviewed", imageStatus.isReviewed, "No image has been reviewed yet."],
  ["errors", "Errors", (image) => image.state === "error", "Every image could be read."],
].map(([key, label, predicate, emptyText]) => {
  const countElement = html("span");
  const tab = { key, predicate, emptyText, countElement };
  tab.button = html("button", { class: "ghost", onclick: () => selectTab(tab) }, label, countElement);
  return tab;
});
const SORT_KEYS = {
  name: (image) => image.id,
  uncertainty: imageStatus.getReviewRank,
  score: (image) => (imageStatus.isPredicted(image) ? -imageStatus.getMaxScore(image) : 1),
  count: (image) => -image.instance_count,
  area: (image) => -image.area,
};
/** The inputs and selects by `name`, which is also their key in the URL. */
const controls = Object.fromEntries(
  [...byId("filters").querySelectorAll("[name]")].map((control) => [control.name, control]),
);
const getDefaultValue = (control) => control.options?.[0].value ?? "";

let activeTab = TABS[0];
let sortedIds = [];
let matchingIds = [];
let sortedVersion;

export const getMatchingIds = () => matchingIds;

/** Return the filters that differ from their defaults. */
export function getFilterValues() {
  const changed = Object.values(controls).filter((control) => control.value !== getDefaultValue(control));
  const values = Object.fromEntries(changed.map(({ name, value }) => [name, value]));
  return activeTab === TABS[0] ? values : { show: activeTab.key, ...values };
}

/** Apply the output of `getFilterValues`. Absent and invalid values become the defaults. */
export function setFilterValues(values) {
  const previous = JSON.stringify(getFilterValues());
  for (const control of Object.values(controls)) {
    control.value = values[control.name] ?? "";
    control.value ||= getDefaultValue(control);
  }
  activeTab = TABS.find(({ key }) => key === values.show) ?? TABS[0];
  if (!sortedVersion || JSON.stringify(getFilterValues()) !== previous) selectTab();
}

function selectTab(tab = activeTab) {
  activeTab = tab;
  sortedVersion = null;
  renderFilters({ fromTop: true });
  dispatchEvent(new Event("filterschanged"));
}

/** Return the [minimum, maximum] of a quantity, or null if neither is set. */
function getRange(quantity) {
  const [minimum, maximum] = ["min", "max"].map((bound) => controls[`${bound}_${quantity}`].value);
  return minimum || maximum ? [Number(minimum || 0), Number(maximum || Infinity)] : null;
}

function sortImages() {
  // Tiles keep their positions while results arrive, and are sorted again when the server is idle.
  const { is_busy, revision, review_ids } = store.status;
  const sortBy = controls.order.value;
  const version = sortBy === "name" ? sortBy : `${sortBy} ${revision} ${review_ids}`;
  if (!sortedVersion || (version !== sortedVersion && !is_busy)) {
    const keys = store.images.map(SORT_KEYS[sortBy]);
    sortedIds = [...keys.keys()].sort((a, b) => keys[a] - keys[b]);
    sortedVersion = version;
  }
}

function renderFilters(options) {
  sortImages();
  const isTable = controls.view.value === "objects";
  const query = normalizeText(controls.name.value.trim());
  const [countRange, areaRange] = ["count", "area"].map(getRange);
  const isInRange = (image, value, range) =>
    !range || (imageStatus.hasResult(image) && value >= range[0] && value <= range[1]);
  const isShown = (image) =>
    activeTab.predicate(image) &&
    (!query || normalizeText(image.name).includes(query)) &&
    isInRange(image, image.instance_count, countRange) &&
    (isTable || isInRange(image, image.area, areaRange)); // The table filters each object's area instead.
  matchingIds = sortedIds.filter((id) => isShown(store.images[id]));

  byId("grid").hidden = controls.order.hidden = isTable;
  showTiles(isTable ? [] : collapseSequences(matchingIds), options);
  showMeasurements(isTable ? matchingIds : null, areaRange, options);
  setAcceptableImages(isTable ? [] : matchingIds);
  byId("no-tiles").hidden = matchingIds.length > 0;
  const isFiltered = query || countRange || areaRange;
  setText("no-tiles", isFiltered ? "No image here matches the filters." : (activeTab.emptyText ?? ""));
  setText("area-label", isTable ? "Object area" : "Area");
  const hasResults = store.images.some(imageStatus.hasResult);
  byId("result-filters").hidden = controls.view.hidden = !(hasResults || isTable || countRange || areaRange);
  for (const tab of TABS) {
    const total = imageStatus.countImages(tab.predicate);
    setText(tab.countElement, formatNumber(total));
    tab.button.setAttribute("aria-pressed", tab === activeTab);
    tab.button.hidden = !total && tab !== activeTab && (tab.key === "errors" || !store.status.config_hash);
  }
}

const normalizeText = (text) => text.normalize().toLowerCase();

byId("tabs").append(...TABS.map((tab) => tab.button));
for (const control of Object.values(controls)) control.addEventListener("input", () => selectTab());
addEventListener("editorclosed", (event) => focusTile(event.detail));
subscribe(renderFilters);
