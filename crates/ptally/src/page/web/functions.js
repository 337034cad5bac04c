// The table of top functions, and the source lines of the selected one.

import { byId, changeOf, fill, html, linkButton, onKey } from "./dom.js";
import { amount, baseName, count, percent, standardError } from "./format.js";
import { hasPart, readPart } from "./parts.js";
import { sumsByFunction, sumsByLocation } from "./profile.js";
import { waitingNode } from "./stacks.js";
import { head, state, update } from "./state.js";

const MOST_FUNCTIONS = 100;
const MOST_LINES = 100;
const LINES_OF_CONTEXT = 2;

/**
 * @param {import("./profile.js").Profile} profile
 * @param {number} value
 */
function figureCell({ metric, isChange }, value) {
  if (value === 0) return html("td", { class: "number quiet" }, "–");
  return html(
    "td",
    { class: "number" },
    isChange ? changeOf(value, metric.unit) : amount(value, metric.unit),
  );
}

/**
 * @param {"self" | "total"} key
 * @param {string} title
 * @param {string} meaning
 */
function sortingHeader(key, title, meaning) {
  const { sortedBy } = state;
  const button = linkButton(key === sortedBy ? `${title} ↓` : title, () =>
    update({ sortedBy: key }),
  );
  button.id = `sort-${key}`;
  return html(
    "th",
    { class: "number", title: meaning, "aria-sort": key === sortedBy ? "descending" : undefined },
    button,
  );
}

/**
 * Draws the table, and returns the function to open on: that of the answer's wait, or its first.
 * @param {import("./profile.js").Profile} profile
 * @param {boolean[] | null} matches By function.
 */
export function drawFunctions(profile, matches) {
  const { stacks, metric, total, isChange } = profile;
  const sums = sumsByFunction(profile).filter(({ key }) => matches?.[key] ?? true);
  const { sortedBy } = state;
  const isWait = metric.name === "wait";
  sums.sort(
    (a, b) =>
      Math.abs(b[sortedBy]) - Math.abs(a[sortedBy]) || Math.abs(b.total) - Math.abs(a.total),
  );
  const rows = sums.slice(0, MOST_FUNCTIONS).map((sum) => {
    const [name, module] = [stacks.names[sum.key], baseName(stacks.moduleOf(sum.key))];
    const row = html(
      "tr",
      { "data-function": sum.key, tabindex: -1 },
      html(
        "td",
        { title: name },
        html("code", {}, name),
        " ",
        html("span", { class: "quiet wide" }, module),
      ),
      figureCell(profile, sum.self),
      figureCell(profile, sum.total),
      total.variance > 0 &&
        html("td", { class: "number quiet wide" }, standardError(sum.variance, metric.unit)),
      !isChange && html("td", { class: "number quiet" }, percent(sum.total, total.value)),
    );
    row.onfocus = () => update({ function: sum.key });
    row.onkeydown = (event) => {
      /** @param {Element | null} other */
      const moveTo = (other) => () => other instanceof HTMLElement && other.focus();
      onKey(event, {
        ArrowUp: moveTo(row.previousElementSibling),
        ArrowDown: moveTo(row.nextElementSibling),
      });
    };
    return row;
  });
  const headers = html(
    "tr",
    {},
    html(
      "th",
      {},
      sums.length > rows.length
        ? `Top ${rows.length} of ${count(sums.length)} functions`
        : "Function",
    ),
    sortingHeader(
      "self",
      "Self",
      isWait
        ? "Waits in the function, or in a library that it called"
        : "Stacks that end in the function",
    ),
    sortingHeader("total", "Total", "Stacks that pass through the function"),
    total.variance > 0 && html("th", { class: "number wide" }, "Error"),
    !isChange && html("th", { class: "number" }, "Share"),
  );
  const focused = byId("functions").querySelector("button:focus")?.id;
  const table = html("table", {}, html("thead", {}, headers), html("tbody", {}, ...rows));
  fill(byId("functions"), [
    rows.length > 0 ? table : html("p", { class: "empty" }, "No function to show."),
  ]);
  if (focused) document.getElementById(focused)?.focus();
  const site = isWait ? (head.leadingWait ?? null) : null;
  const leader = site === null ? null : stacks.fn[waitingNode(stacks, stacks.siteNode[site])];
  return (sums.find(({ key, self }) => key === leader && self > 0) ?? sums.at(0))?.key;
}

/**
 * Marks a function in the table, and draws its lines.
 * @param {import("./profile.js").Profile} profile
 * @param {number | undefined} fn
 */
export async function drawSource(profile, fn) {
  const rows = [...byId("functions").querySelectorAll("tbody tr")];
  const selected = rows.find((row) => row.getAttribute("data-function") === String(fn));
  for (const row of rows) {
    row.setAttribute("aria-current", String(row === selected));
    row.setAttribute("tabindex", row === (selected ?? rows[0]) ? "0" : "-1");
  }
  const { stacks } = profile;
  const sums = fn === undefined ? [] : sumsByLocation(profile, fn);
  if (fn === undefined || sums.length === 0) {
    fill(byId("source"), [html("p", { class: "empty" }, "Select a function to see its lines.")]);
    return;
  }
  const texts = hasPart("sources") ? (await readPart("sources")).document : {};
  sums.sort((a, b) => Math.abs(b.total) - Math.abs(a.total));
  const byFile = Map.groupBy(sums.slice(0, MOST_LINES), ({ key }) => stacks.locationFile[key]);
  const sections = [...byFile].flatMap(([file, own]) => {
    const path = stacks.files[file];
    const place = html(
      "p",
      { class: "place" },
      html("code", {}, stacks.names[fn]),
      " ",
      html("span", { class: "quiet" }, path || stacks.moduleOf(fn)),
    );
    if (!path)
      return [
        place,
        html("p", { class: "empty" }, "No lines are known: this code has no debug information."),
      ];
    const totals = new Map(own.map(({ key, total }) => [stacks.locationLine[key], total]));
    const missing =
      !texts[file] &&
      html(
        "p",
        { class: "empty" },
        "The text of this file is not in the page.",
        hasPart("sources") ? "" : " --source adds it.",
      );
    return [place, listing(profile, totals, texts[file] ?? {}, Math.abs(sums[0].total)), missing];
  });
  fill(byId("source"), sections);
}

/**
 * @param {import("./profile.js").Profile} profile
 * @param {Map<number, number>} totals By line number.
 * @param {Record<number, string>} text By line number.
 * @param {number} largest
 */
function listing(profile, totals, text, largest) {
  const lines = new Set(totals.keys());
  for (const line of totals.keys()) {
    for (let near = line - LINES_OF_CONTEXT; near <= line + LINES_OF_CONTEXT; near++) {
      if (near in text) lines.add(near);
    }
  }
  const rows = [...lines]
    .sort((a, b) => a - b)
    .flatMap((line, index) => {
      const total = totals.get(line);
      const gap = html(
        "tr",
        {},
        html("td", {}),
        html("td", { class: "number quiet" }, "⋮"),
        html("td", {}),
      );
      const row = html(
        "tr",
        total === undefined
          ? {}
          : { class: "hot", style: `--share: ${Math.abs(total) / largest || 0}` },
        total === undefined ? html("td", {}) : figureCell(profile, total),
        html("td", { class: "number quiet" }, line === 0 ? "?" : String(line)),
        html("td", {}, text[line]),
      );
      return index > 0 && !lines.has(line - 1) ? [gap, row] : [row];
    });
  return html("table", {}, ...rows);
}
