// What is selected, and the one loop that keeps the panels in step with it.

import { byId, isDark } from "./dom.js";
import { duration } from "./format.js";
import { hasPart, readPart } from "./parts.js";

/** @param {unknown} error */
export function showFailure(error) {
  byId("failure").textContent = `This page cannot be shown: ${error}. Make it again with ptally.`;
  byId("failure").hidden = false;
  throw error;
}

export const head = /** @type {Head} */ ((await readPart("head").catch(showFailure))?.document);

export const ALL_PROCESSES = -1;

export const state = {
  /** The process whose ledgers are shown. */
  process: 0,
  /** The start of the selected range; null if a moment is selected. */
  from: /** @type {number | null} */ (null),
  /** The selected moment, or the end of the range. */
  to: 0,
  /** The path of the ledger's selected row. */
  row: "",
  metric: "",
  stacksProcess: ALL_PROCESSES,
  /** The threads whose stacks are shown; null for all. */
  threads: /** @type {Set<number> | null} */ (null),
  isInverted: false,
  /** Whether stacks that have source frames keep their interpreter's. */
  showsAllFrames: false,
  /** The functions from the flame graph's root to the box that fills it. */
  zoom: /** @type {number[]} */ ([]),
  search: "",
  /** The function whose source lines are shown; null for the largest. */
  function: /** @type {number | null} */ (null),
  /** The column that orders the top functions. */
  sortedBy: /** @type {"self" | "total"} */ ("self"),
  mapFilter: "",
  isByAddress: false,
  /** The section that was last jumped to. */
  section: "",
  isDark: isDark(),
};

/** @typedef {keyof typeof state} StateKey */
/** @type {{keys: StateKey[], draw: () => void | Promise<void>}[]} */
const panels = [];
/** @type {Set<StateKey>} */
const changed = new Set();
let isDrawing = false;

/**
 * Has `draw` run whenever one of `keys` changes.
 * @param {StateKey[]} keys
 * @param {() => void | Promise<void>} draw
 */
export function follow(keys, draw) {
  panels.push({ keys, draw });
}

/** @param {Partial<typeof state>} changes */
export function update(changes) {
  Object.assign(state, changes);
  for (const key of Object.keys(changes)) changed.add(/** @type {StateKey} */ (key));
  if (!isDrawing) drawChanges().catch(showFailure);
}

/** Changes that arrive while a panel waits for its data are drawn together afterwards. */
async function drawChanges() {
  isDrawing = true;
  byId("page").ariaBusy = "true";
  while (changed.size > 0) {
    const due = panels.filter(({ keys }) => keys.some((key) => changed.has(key)));
    changed.clear();
    for (const { draw } of due) await draw();
  }
  byId("page").ariaBusy = "false";
  isDrawing = false;
}

/**
 * Moves to the flame graph, with nothing left of an earlier search, zoom or filter.
 * @param {Partial<typeof state>} changes
 */
export function showStacks(changes) {
  const fresh = { search: "", zoom: [], function: null, threads: null };
  update({ ...fresh, stacksProcess: state.process, section: "stacks", ...changes });
  byId("flame").focus({ preventScroll: true });
}

/** @param {string} name */
export function findMetric(name) {
  return head.metrics.find((metric) => metric.name === name);
}

/**
 * The last of the items with the highest score.
 * @template T
 * @param {readonly T[]} items
 * @param {(item: T) => number} score
 * @returns {T | undefined}
 */
export function highest(items, score) {
  return items.length ? items.reduce((a, b) => (score(b) >= score(a) ? b : a)) : undefined;
}

/**
 * The ledger nearest to `time` of those that have a part of `kind`.
 * @param {Process | undefined} process
 * @param {number} time
 * @param {string} kind
 */
export function nearestLedger(process, time, kind) {
  const kept = (process?.ledgers ?? []).filter(({ id }) => hasPart(`${kind}-${id}`));
  return highest(kept, (ledger) => -Math.abs(ledger.time - time));
}

/**
 * @param {LedgerPoint} point
 * @returns {Promise<LedgerPart>}
 */
export async function readLedger(point) {
  return (await readPart(`ledger-${point.id}`)).document;
}

/** @param {Process | undefined} process */
export function peakLedger(process) {
  return highest(process?.ledgers ?? [], (ledger) => ledger.rss);
}

/**
 * The kernel's peak of RSS, which no ledger need have caught.
 * @param {Process | undefined} process
 */
export function peakRss(process) {
  return Math.max(process?.peakRss ?? 0, peakLedger(process)?.rss ?? 0);
}

/**
 * Whether a process's largest ledger is of its peak, as nearly as the kernel counts.
 * @param {Process | undefined} process
 */
export function hasPeakLedger(process) {
  const rss = peakLedger(process)?.rss;
  return rss !== undefined && peakRss(process) - rss <= Math.max(2 ** 20, rss / 32);
}

/**
 * When a process had its highest RSS or, failing that, its largest heap.
 * @param {Process | undefined} process
 */
export function peakTime(process) {
  return peakLedger(process)?.time ?? process?.heapPeakTime ?? head.duration;
}

/**
 * A time in words that can follow a verb.
 * @param {number} time
 */
export function at(time) {
  return head.sides ? (time === 0 ? "before" : "after") : `at ${duration(time)}`;
}
