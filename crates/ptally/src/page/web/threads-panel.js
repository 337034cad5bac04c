// Threads over time: a lane for each, coloured by whether it ran or what it waited for.

import { byId, fill, html, linkButton, svg } from "./dom.js";
import { amount, count, duration, plural } from "./format.js";
import { hasPart, readPart } from "./parts.js";
import { ALL_PROCESSES, follow, head, highest, showStacks, state, update } from "./state.js";

/** The colour of each state, among those of the theme. */
const STATE_COLOURS = new Map([
  ["running", "releasable"],
  ["lock", "unexplained"],
  ["condition", "files"],
  ["socket", "live"],
  ["listening", "files"],
  ["pipe", "mmap"],
  ["disk", "runtime"],
  ["sleep", "overhead"],
  ["child", "stacks"],
  ["waiting for a CPU", "pinned"],
  ["throttled", "more"],
  ["traced", "quiet"],
  ["other", "other"],
  ["unknown", "quiet"],
]);
const AXIS_MARKS = [0, 0.25, 0.5, 0.75, 1];

/** @param {string} name */
function stateColour(name) {
  return `var(--${STATE_COLOURS.get(name) ?? "other"})`;
}

/**
 * @param {LanesPart} part
 * @param {Lane} lane
 */
function laneChart({ states, steps }, { percents, totals }) {
  const end = steps.at(-1) ?? 1;
  const floors = steps.map(() => 100);
  const areas = [...states.keys()].reverse().map((index) => {
    const bars = percents.map((own, step) => {
      if (own[index] === 0) return "";
      floors[step] -= own[index];
      return `M${steps[step - 1] ?? 0},${floors[step]}H${steps[step]}v${own[index]}H${steps[step - 1] ?? 0}z`;
    });
    const title = svg("title", {}, `${states[index]}: ${amount(totals[index], "nanoseconds")}`);
    const attributes = { "data-state": states[index], fill: stateColour(states[index]) };
    return bars.some(Boolean) && svg("path", { ...attributes, d: bars.join("") }, title);
  });
  const outside =
    state.from === null
      ? []
      : [
          [0, state.from],
          [state.to, end],
        ];
  return svg(
    "svg",
    { viewBox: `0 0 ${end} 100`, preserveAspectRatio: "none", "aria-hidden": true },
    ...areas,
    ...outside.map(([x, to]) =>
      svg("rect", { class: "veil", x, width: Math.max(0, to - x), height: 100 }),
    ),
  );
}

/**
 * @param {LanesPart} part
 * @param {Lane} lane
 */
function laneRow(part, lane) {
  const label = lane.isIdle ? `${count(lane.count)} idle: ${lane.label}` : lane.label;
  const button = linkButton(label, () =>
    showStacks({ metric: "wait", stacksProcess: ALL_PROCESSES, threads: new Set(lane.threads) }),
  );
  button.title = label;
  const running = lane.totals.at(-1) ?? 0;
  const times = [running, lane.totals.reduce((a, b) => a + b) - running];
  return html(
    "tr",
    { class: lane.isIdle ? "idle" : "busy" },
    html("td", {}, button),
    ...times.map((nanos) => html("td", { class: "number" }, amount(nanos, "nanoseconds"))),
    html("td", {}, laneChart(part, lane)),
  );
}

async function drawLanes() {
  const part = /** @type {LanesPart} */ ((await readPart("lanes")).document);
  const { states, steps, lanes } = part;
  const threads = (/** @type {boolean} */ isIdle) =>
    lanes.reduce((sum, lane) => sum + (lane.isIdle === isIdle ? lane.count : 0), 0);
  byId("threads-caption").textContent =
    `${plural(threads(false), "busy thread")}, and ${count(threads(true))} idle. Click a name for its stacks, or drag a range.`;
  const marks = AXIS_MARKS.map((share) => html("span", {}, duration(share * (steps.at(-1) ?? 0))));
  const titles = html(
    "tr",
    {},
    html("th", {}, "Thread"),
    ...["Running", "Waiting"].map((title) => html("th", { class: "number" }, title)),
    html("th", {}, html("div", { class: "axis" }, ...marks)),
  );
  fill(byId("lanes"), [
    html("thead", {}, titles),
    html("tbody", {}, ...lanes.map((lane) => laneRow(part, lane))),
  ]);
  const shown = states.filter((_, index) =>
    lanes.some(({ percents }) => percents.some((step) => step[index] > 0)),
  );
  fill(
    byId("lanes-legend"),
    shown.map((name) =>
      html(
        "li",
        {},
        html("span", { class: "swatch", style: `background: ${stateColour(name)}` }),
        name,
      ),
    ),
  );
}

/**
 * A drag over the lanes selects a range, and a click none.
 * @param {HTMLElement} table
 */
function selectByDragging(table) {
  /** @param {PointerEvent} event */
  const stepAt = ({ clientX }) => {
    const { left, width } = table.querySelector("svg")?.getBoundingClientRect() ?? new DOMRect();
    const time = ((clientX - left) / width) * (head.steps.at(-1) ?? 0);
    return highest([0, ...head.steps], (step) => -Math.abs(step - time)) ?? 0;
  };
  /** @type {number | null} */
  let first = null;
  table.onpointerdown = (event) => {
    first = event.target instanceof SVGElement ? stepAt(event) : null;
  };
  table.onpointerup = (event) => {
    if (first === null) return;
    const [from, to] = [first, stepAt(event)].sort((a, b) => a - b);
    update({ from: from === to ? null : from, to });
  };
}

/** What the page opens on, if it is about waits: those of all the busy threads. */
export function openingWaits() {
  const threads = head.busyThreads ?? [];
  if (!head.answer.waiting || head.answer.metric !== null) return {};
  const isAll = threads.length === 0 || threads.length === head.threads.length;
  return { metric: "wait", stacksProcess: ALL_PROCESSES, threads: isAll ? null : new Set(threads) };
}

export function startThreads() {
  byId("threads").hidden = !hasPart("lanes");
  if (!hasPart("lanes")) return;
  // The lanes take the place of a timeline that has nothing to show.
  if (head.processes.every(({ ledgers }) => ledgers.length === 0))
    byId("timeline").hidden = byId("controls").hidden = true;
  selectByDragging(byId("lanes"));
  follow(["from", "to"], drawLanes);
}
