// The section of the ledger: its tree, the selected row's explanation, and the sums beside it.

import { findingCard, openingTime } from "./answer.js";
import { byId, changeOf, fill, html, linkButton, prose, sentence } from "./dom.js";
import { count, percent, size, standardError } from "./format.js";
import { drawTree, howInBrief, rowsBelow, weightOf, withFigures } from "./ledger-tree.js";
import { readPart } from "./parts.js";
import {
  at,
  findMetric,
  follow,
  head,
  highest,
  nearestLedger,
  readLedger,
  showStacks,
  state,
} from "./state.js";

/** @type {Record<How, string>} */
const HOW_KNOWN = {
  counted: "Counted from the kernel's page tables and the owner's own structures.",
  estimated: "The owner is proven. The amount comes from samples or ratios.",
  guessed: "The owner is only likely, so these bytes count as unexplained.",
};

/** The metrics that name the stacks behind a row. */
const METRIC_OF_ROW = [
  ["heap/live", "live"],
  ["heap/free/fragmented", "pinned"],
  ["mmap", "mapped"],
  ["runtime/go/heap/used", "live"],
  ["runtime/python/arenas/used", "live"],
  ["runtime/python/arenas/free", "pinned"],
];

/**
 * How much of a row is this process's alone, if some of it is or was shared.
 * @param {Row} row
 * @param {boolean} isChange
 */
function privateLine({ resident, private: own, before = 0, privateBefore = 0 }, isChange) {
  if (own === null || privateBefore === null) return null;
  if (own === resident && privateBefore === before) return null;
  return html(
    "p",
    {},
    `${size(own)} is private`,
    ...(isChange ? [" (", changeOf(own - privateBefore, "bytes"), ")"] : []),
    `, and ${size(resident - own)} shared with other processes.`,
  );
}

/**
 * @param {Row} row
 * @param {Ledger} ledger
 * @param {boolean} isChange
 */
function drawExplanation(row, ledger, isChange) {
  const help = head.glossary[row.help ?? -1];
  const [, metric] = METRIC_OF_ROW.find(([path]) => `${row.path}/`.startsWith(`${path}/`)) ?? [];
  const before = row.before ?? 0;
  const ranges = row.path === "unexplained" ? ledger.unexplained_ranges : [];
  fill(byId("row"), [
    html("p", {}, html("code", {}, row.path)),
    html(
      "p",
      {},
      html("strong", {}, size(row.resident)),
      html("span", { class: "quiet" }, ` ${percent(row.resident, ledger.rss)} of RSS `),
      html("span", { class: `badge ${row.how}` }, howInBrief(row)),
    ),
    isChange && html("p", {}, changeOf(row.resident - before, "bytes"), ` from ${size(before)}`),
    privateLine(row, isChange),
    row.swapped > 0 && html("p", {}, `${size(row.swapped)} more is in swap.`),
    html("p", {}, ...prose(help?.meaning ?? "A row that the program or its runtime named.")),
    help && html("h3", {}, "What to do"),
    help && html("p", {}, ...prose(help.remedy)),
    html("h3", {}, "How it is known"),
    html(
      "p",
      {},
      row.path === "unexplained" ? "It is what all other rows leave of RSS." : HOW_KNOWN[row.how],
    ),
    ranges.length > 0 && html("h3", {}, "Largest ranges"),
    ...ranges.map(({ start, end, resident }) =>
      html(
        "p",
        {},
        html("code", {}, `${start.toString(16)}-${end.toString(16)}`),
        ` ${size(resident)}`,
      ),
    ),
    metric && findMetric(metric) && linkButton("Show the stacks →", () => showStacks({ metric })),
  ]);
}

/**
 * A line of a sum, rounded and to the byte.
 * @param {string} sign
 * @param {number} bytes
 * @param {string} what
 */
function sumLine(sign, bytes, what) {
  return html(
    "tr",
    { class: sign === "=" ? "reached" : undefined },
    html("td", { class: "number quiet" }, sign),
    html("td", { class: "number" }, size(bytes)),
    html("td", { class: "number quiet wide" }, count(bytes)),
    html("td", {}, what),
  );
}

/** @param {Term[]} terms */
function termLines(terms) {
  return terms.map(({ name, bytes }) => sumLine(bytes < 0 ? "−" : "+", Math.abs(bytes), name));
}

/** @param {Ledger} ledger */
function sideLines(ledger) {
  /** @type {[number | null, string][]} */
  const figures = [
    [ledger.pss, "proportional set size (PSS)"],
    [ledger.peak_rss, "peak RSS so far (VmHWM)"],
    [ledger.swapped, "in swap"],
    [ledger.huge, "of RSS in transparent huge pages"],
    [ledger.hugetlb, "in hugetlb pages, outside RSS"],
    [ledger.page_tables, "of page tables, outside RSS"],
  ];
  for (const { name, bytes } of ledger.outside ?? [])
    figures.push([bytes, `in ${name}, outside RSS`]);
  for (const { allocator, not_resident, predicted_release } of ledger.heaps) {
    figures.push([not_resident, `allocated from ${allocator} but not resident`]);
    figures.push([predicted_release, `would be returned by a purge of ${allocator}`]);
  }
  return figures.flatMap(([bytes, what]) => (bytes ? [sumLine("", bytes, what)] : []));
}

/**
 * @param {Ledger} ledger
 * @returns {Generator<[string, HTMLElement[]]>} Titles, each with its lines.
 */
function* sumsOf(ledger) {
  const { reconciliation: bridge, cgroup, rss } = ledger;
  if (bridge) {
    const { requested, live, counter } = bridge;
    const liveLine = (sign = "") => sumLine(sign, live, "usable in live blocks");
    const error = standardError((bridge.standard_error ?? 0) ** 2, "bytes");
    const start =
      requested === null
        ? [liveLine()]
        : [
            sumLine("", requested, `requested${error && ` (estimated,${error})`}`),
            ...termLines(bridge.to_live),
            liveLine("="),
          ];
    const title = `From ${requested === null ? "live blocks" : "requested bytes"} to RSS`;
    yield [title, [...start, ...termLines(bridge.to_rss), sumLine("=", rss, "RSS")]];
    if (counter) {
      const reached = counter.terms.reduce((sum, term) => sum + term.bytes, live);
      const name = counter.value === null ? `${counter.name} (predicted)` : counter.name;
      yield [
        "From live blocks to the allocator's counter",
        [liveLine(), ...termLines(counter.terms), sumLine("=", reached, name)],
      ];
    }
  }
  if (cgroup) {
    const charged = `charged to ${cgroup.path}, with ${cgroup.limit ? `a limit of ${size(cgroup.limit)}` : "no limit"}`;
    yield [
      "From RSS to the cgroup's charge",
      [sumLine("", rss, "RSS"), ...termLines(cgroup.terms), sumLine("=", cgroup.charge, charged)],
    ];
  }
  yield ["Beside the tree", sideLines(ledger)];
  for (const { title, rows } of ledger.censuses) {
    yield [title, rows.map((row) => sumLine("", row.bytes, `${count(row.count)} × ${row.name}`))];
  }
}

/** @param {Ledger} ledger */
function drawSums(ledger) {
  const open = [...byId("sums").querySelectorAll("[open] summary")].map(
    (summary) => summary.textContent,
  );
  const sums = [...sumsOf(ledger)].filter(([, lines]) => lines.length > 0);
  const notes = [
    ...ledger.notes,
    ...ledger.overlaps.map(
      ({ labels }) => `"${labels.join('" and "')}" claim the same bytes, which are counted once`,
    ),
  ];
  fill(byId("sums"), [
    html("ul", { class: "notes" }, ...notes.map((note) => html("li", {}, ...sentence(note)))),
    ...sums.map(([title, lines]) =>
      html(
        "details",
        { open: open.includes(title) || undefined },
        html("summary", {}, title),
        html("table", {}, ...lines),
      ),
    ),
  ]);
}

async function drawLedger() {
  const process = head.processes[state.process];
  const point = nearestLedger(process, state.to, "ledger");
  byId("ledger").hidden = !point;
  if (!point) return;
  const first = state.from === null ? undefined : nearestLedger(process, state.from, "ledger");
  const earlier = first === point ? undefined : first;
  const part = await readLedger(point);
  const root = earlier
    ? withFigures(
        (await readPart(`range-${state.process}`)).document,
        part.inRange,
        (await readLedger(earlier)).inRange,
      )
    : part.tree;
  const { ledger } = part;
  const rows = rowsBelow(root);
  const wanted = rows.find(({ path }) => `${path}/`.startsWith(`${state.row}/`));
  const selected =
    wanted ?? highest(rows, (row) => (row.children.length > 0 ? -1 : weightOf(row))) ?? root;
  fill(byId("ledger-caption"), [
    `The rows add up to the kernel's RSS ${at(point.time)}: ${size(ledger.rss)}`,
    earlier && ", ",
    earlier && changeOf(point.rss - earlier.rss, "bytes"),
    earlier ? ` from ${size(earlier.rss)} ${at(earlier.time)}.` : ".",
    ledger.carried_from !== undefined &&
      " No walk was made then, so rows are carried forward from the nearest one.",
    ledger.hooks_saw !== null &&
      ledger.hooks_saw < 0.9 &&
      ` Stacks cover ${percent(ledger.hooks_saw, 1)} of the live heap.`,
  ]);
  drawTree(root, selected, Boolean(earlier));
  drawExplanation(selected, ledger, Boolean(earlier));
  drawSums(ledger);
  const isAnswers = Boolean(head.sides) || point.time === openingTime(state.process);
  fill(byId("ledger-findings"), isAnswers ? [] : part.findings.map(findingCard));
}

export function startLedger() {
  follow(["process", "from", "to", "row"], drawLedger);
}
