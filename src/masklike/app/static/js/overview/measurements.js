// The table of objects and their measurements. A row opens its object in the editor.

import { coalesceCalls, requestJson } from "../api.js";
import { byId, formatNumber, html, setText } from "../dom.js";
import { browseImages } from "../editor/navigation.js";
import { store } from "../store.js";

const BUSY_REFRESH_MS = 2000;
const COLUMN_LABELS = {
  image: "Image",
  class: "Class",
  score: "Score",
  area_px: "Area (px)",
  area_mm2: "Area (mm²)",
  perimeter_px: "Perimeter (px)",
  major_axis_px: "Length (px)",
  minor_axis_px: "Width (px)",
  solidity: "Solidity",
};
const query = { column: "image", descending: false, offset: 0 };
let filter = null;
let page = { rows: [], page_size: 0 };
let loadedRevision;
let loadTime = 0;

/** Show the objects of images `ids` whose area is in `areaRange`, or hide the table if `ids` is null. */
export function showMeasurements(ids, areaRange, { fromTop = false } = {}) {
  byId("measurements").hidden = !ids;
  const [min_area, max_area] = (areaRange ?? []).map((area) => (area < Infinity ? area : undefined));
  filter = ids && { ids, min_area, max_area };
  if (fromTop) query.offset = 0;
  const { revision, is_busy } = store.status;
  const isDue = !is_busy || performance.now() - loadTime > BUSY_REFRESH_MS;
  if (ids && (fromTop || (revision !== loadedRevision && isDue && byId("editor").hidden))) loadPage();
}

const loadPage = coalesceCalls(async () => {
  if (!filter) return;
  [loadedRevision, loadTime] = [store.status.revision, performance.now()];
  try {
    page = await requestJson("POST", "measurements", { ...filter, ...query });
    const range = `${formatNumber(page.offset + 1)} to ${formatNumber(page.offset + page.rows.length)} of`;
    const note = `Objects ${range} ${formatNumber(page.object_count)}`;
    setText("measurements-note", page.object_count ? note : "No object matches the filters.");
  } catch (error) {
    page = { ...page, rows: [], offset: 0, object_count: 0 };
    setText("measurements-note", error.message);
  }
  renderPage();
});

function renderPage() {
  const { rows, offset, object_count } = page;
  const hasValues = (column) => rows.some((row) => (row[column] ?? null) !== null);
  const channelColumns = [...new Set(rows.flatMap(Object.keys))].filter((key) => key.startsWith("mean_c"));
  const columns = [...Object.keys(COLUMN_LABELS), ...channelColumns].filter(
    (column) => column === "image" || hasValues(column),
  );
  byId("measurements-head").replaceChildren(...columns.map(createHeaderCell));
  byId("measurements-body").replaceChildren(...rows.map((row) => createRow(row, columns.slice(2))));
  byId("previous-page").disabled = !offset;
  byId("next-page").disabled = offset + rows.length >= object_count;
}

function createHeaderCell(column) {
  const isSorted = column === query.column;
  const onclick = () => {
    Object.assign(query, { column, descending: isSorted && !query.descending, offset: 0 });
    loadPage();
  };
  const label = COLUMN_LABELS[column] ?? `Mean, channel ${column.slice("mean_c".length)}`;
  const order = query.descending ? "descending" : "ascending";
  const attributes = { scope: "col", "aria-sort": isSorted ? order : undefined };
  return html("th", attributes, html("button", { class: "ghost small", title: column, onclick }, label));
}

function formatCell(column, value) {
  const digits = column === "area_px" ? 0 : column.endsWith("_px") ? 1 : 2;
  const isFixed = column.endsWith("_px") || ["score", "solidity"].includes(column);
  const fixed = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return value?.toLocaleString("en", isFixed ? fixed : { maximumSignificantDigits: 4 });
}

function createRow(row, numericColumns) {
  const { id, left, top, right, bottom } = row;
  function openObject() {
    browseImages([...new Set(page.rows.map((other) => other.id))], id);
    const detail = { id, box: [left, top, right, bottom], className: row.class };
    dispatchEvent(new CustomEvent("selectobject", { detail }));
  }
  const label = html("span", { class: "truncated" }, `${store.images[id].name} · ${row.object}`);
  const swatch = html("span", { class: "swatch", color: store.getClassColor(row.class) });
  return html(
    "tr",
    { onclick: openObject },
    html("td", null, html("button", { class: "ghost small" }, label)),
    html("td", null, html("span", { class: "row" }, swatch, row.class)),
    ...numericColumns.map((column) => html("td", null, formatCell(column, row[column]))),
  );
}

for (const [id, step] of Object.entries({ "previous-page": -1, "next-page": 1 })) {
  byId(id).addEventListener("click", () => {
    query.offset = Math.max(0, page.offset + step * page.page_size);
    byId("measurements-scroller").scrollTop = 0;
    loadPage();
  });
}
