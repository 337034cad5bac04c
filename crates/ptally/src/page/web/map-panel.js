// The map of the address space: by owner, or region by region.

import { byId, fill, html, typed } from "./dom.js";
import { count, plural, size } from "./format.js";
import { readPart } from "./parts.js";
import { at, follow, head, nearestLedger, state, update } from "./state.js";

const MOST_REGIONS = 300;
/** @type {[keyof MapTotals, string][]} */
const MAP_COLUMNS = [
  ["resident", "Resident"],
  ["dirty", "Dirty"],
  ["swapped", "Swapped"],
  ["committed", "Committed"],
  ["reserved", "Reserved"],
  ["pieces", "Pieces"],
];

/**
 * A narrow screen has room for one figure.
 * @param {keyof MapTotals} key
 */
function columnClass(key) {
  return key === "resident" ? "number" : "number wide";
}

/**
 * @param {MapRow[]} rows
 * @returns {MapRow[]} One for each owner, the most resident first.
 */
function byOwner(rows) {
  const owners = [...Map.groupBy(rows, (row) => row.label).values()].map(([first, ...rest]) => {
    const totals = { ...first.totals };
    for (const row of rest) for (const [key] of MAP_COLUMNS) totals[key] += row.totals[key];
    return { ...first, totals };
  });
  return owners.sort(
    (a, b) => b.totals.resident - a.totals.resident || b.totals.reserved - a.totals.reserved,
  );
}

/**
 * @param {MapRow} row
 * @param {string} filter Part of a label, or an address.
 */
function passes({ range, label }, filter) {
  if (!/^0x[\da-f]+$/.test(filter)) return label.toLowerCase().includes(filter);
  const [start, end] = range.split("-").map((digits) => BigInt(`0x${digits}`));
  return start <= BigInt(filter) && BigInt(filter) < end;
}

/**
 * @param {MapRow} row
 * @param {boolean} withRange
 */
function regionRow({ range, protection, label, totals }, withRange) {
  const figures = MAP_COLUMNS.map(([key]) => {
    const text = key === "pieces" ? count(totals[key]) : size(totals[key]);
    return html("td", { class: columnClass(key) }, totals[key] === 0 ? "–" : text);
  });
  const place =
    withRange && html("td", { class: "quiet" }, html("code", {}, `${range} ${protection}`));
  return html("tr", {}, place, html("td", { title: label }, label), ...figures);
}

async function drawMap() {
  const point = nearestLedger(head.processes[state.process], state.to, "map");
  byId("map").hidden = !point;
  if (!point) return;
  /** @type {MapRow[]} */
  const all = (await readPart(`map-${point.id}`)).document;
  const { mapFilter, isByAddress } = state;
  byId("map-order").ariaPressed = String(isByAddress);
  const passing = all.filter((row) => passes(row, mapFilter));
  const rows = isByAddress ? passing : byOwner(passing);
  const cut =
    rows.length > MOST_REGIONS
      ? ` The first ${MOST_REGIONS} rows are shown; filter for the others.`
      : "";
  byId("map-caption").textContent =
    `The address space ${at(point.time)}: ${plural(all.length, "region")}.${cut}`;
  const headers = html(
    "tr",
    {},
    isByAddress && html("th", { class: "range" }, "Addresses"),
    html("th", {}, "Owner"),
    ...MAP_COLUMNS.map(([key, title]) => html("th", { class: columnClass(key) }, title)),
  );
  const body = html(
    "tbody",
    {},
    ...rows.slice(0, MOST_REGIONS).map((row) => regionRow(row, isByAddress)),
  );
  const table = html("table", {}, html("thead", {}, headers), body);
  fill(byId("regions"), [
    rows.length > 0 ? table : html("p", { class: "empty" }, "No region matches."),
  ]);
}

export function startMap() {
  const filter = typed("map-filter", HTMLInputElement);
  filter.oninput = () => update({ mapFilter: filter.value.trim().toLowerCase() });
  byId("map-order").onclick = () => update({ isByAddress: !state.isByAddress });
  follow(["mapFilter"], () => {
    if (filter.value.trim().toLowerCase() !== state.mapFilter) filter.value = state.mapFilter;
  });
  follow(["process", "to", "mapFilter", "isByAddress"], drawMap);
}
