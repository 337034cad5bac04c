// The timeline and the bar below it, where a moment or a range is selected.

import { openingTime } from "./answer.js";
import { Chart } from "./chart.js";
import { byId, changeOf, fill, html, onKey, onResize, set, swatch, typed } from "./dom.js";
import { changesByStep, stepsUntil } from "./figures.js";
import { duration, size } from "./format.js";
import { hasPart } from "./parts.js";
import { offerProcesses } from "./processes.js";
import {
  findMetric,
  follow,
  hasPeakLedger,
  head,
  highest,
  nearestLedger,
  peakLedger,
  peakRss,
  peakTime,
  state,
  update,
} from "./state.js";

/** A press that moves less than this many pixels is a click. */
const LEAST_DRAG = 5;

/** @type {import("./chart.js").Curves} */
let curves;
/** @type {Chart} */
let chart;
/** @type {number[]} The times that can be selected, in order. */
let moments = [];
/** The end of a range that stays while the other moves. */
let anchor = 0;

async function readCurves() {
  const index = state.process;
  const process = head.processes[index];
  const ledgers = process?.ledgers ?? [];
  const isAlone = head.processes.length < 2;
  const start = isAlone ? 0 : Math.min(process.start, ledgers[0]?.time ?? Infinity);
  const end = isAlone
    ? head.duration
    : Math.max(process.end ?? head.duration, ledgers.at(-1)?.time ?? 0);
  const [changes, cpu] = head.sides
    ? [[], []]
    : await Promise.all([changesByStep("live", index), changesByStep("cpu", index)]);
  let sum = 0;
  const requested = changes.some(Boolean) ? changes.map((change) => (sum += change)) : [];
  const missedPeak = head.sides || hasPeakLedger(process) ? 0 : peakRss(process);
  curves = { ledgers, requested, cpu, start, end, missedPeak };
  const kept = ledgers.filter(({ id }) => hasPart(`ledger-${id}`)).map(({ time }) => time);
  const times = [start, end, ...kept, ...head.steps.filter((time) => time > start && time < end)];
  moments = [...new Set(times)].sort((a, b) => a - b);
}

/** @param {number} time */
function nearestMoment(time) {
  return highest(moments, (moment) => -Math.abs(moment - time)) ?? 0;
}

/**
 * Selects the time between `anchor` and `time`. The heap's peak cannot follow, so `live` takes over.
 * @param {number} time
 */
function selectTo(time) {
  const metric = state.metric === "peak" && findMetric("live") ? "live" : state.metric;
  update({
    from: anchor === time ? null : Math.min(anchor, time),
    to: Math.max(anchor, time),
    metric,
  });
}

/** @param {number} time */
function selectMoment(time) {
  anchor = time;
  selectTo(time);
}

function selectionInWords() {
  const { from, to } = state;
  if (from !== null) return `${duration(from)} to ${duration(to)}`;
  const process = head.processes[state.process];
  const reason = process?.ledgers.find(({ time }) => time === to)?.reason ?? "";
  if (to === peakLedger(process)?.time)
    return `${hasPeakLedger(process) ? "Peak" : "Largest ledger"}, at ${duration(to)}`;
  if (reason.endsWith("purge")) return `At ${duration(to)}, ${reason.replace("-", " the ")}`;
  return `${reason === "end" || to >= curves.end ? "End, at" : "At"} ${duration(to)}`;
}

function drawLegend() {
  const process = head.processes[state.process];
  const [earlier, now] = [state.from, state.to].map((time) =>
    time === null ? undefined : nearestLedger(process, time, "ledger"),
  );
  /** @type {(mark: Element, title: string, bytes: number, before?: number) => HTMLElement} */
  const item = (mark, title, bytes, before) =>
    html(
      "li",
      {},
      mark,
      title,
      before === undefined
        ? html("span", { class: "number" }, size(bytes))
        : changeOf(bytes - before, "bytes"),
    );
  const items = [];
  if (now) {
    items.push(
      set(item(html("span", { class: "rule" }), "RSS", now.rss, earlier?.rss), { class: "whole" }),
    );
    for (const [band, { name, title }] of [...head.bands.entries()].reverse()) {
      if (name !== "unexplained" && !curves.ledgers.some((ledger) => ledger.bands[band] > 0))
        continue;
      items.push(item(swatch(name), title, now.bands[band], earlier?.bands[band]));
    }
  }
  if (curves.requested.length > 0) {
    const requestedAt = (/** @type {number} */ time) => curves.requested[stepsUntil(time) - 1] ?? 0;
    const [mark, title] = [
      html("span", { class: "rule dashed" }),
      head.interval ? "Requested (est.)" : "Requested",
    ];
    items.push(
      item(
        mark,
        title,
        requestedAt(state.to),
        state.from === null ? undefined : requestedAt(state.from),
      ),
    );
  }
  fill(byId("legend"), items);
}

function drawTimeline() {
  const element = byId("chart");
  const words = head.sides ? "From before to after" : selectionInWords();
  if (state.from === null || ![state.from, state.to].includes(anchor))
    anchor = state.from ?? state.to;
  chart = new Chart(curves, element.clientWidth);
  fill(element, [chart.draw(state.from, state.to, words)]);
  drawLegend();
  byId("selection").textContent = words;
  if (head.sides) return;
  const [index, last] = [moments.indexOf(nearestMoment(state.to)), moments.length - 1];
  set(element, {
    "aria-valuemin": 0,
    "aria-valuemax": last,
    "aria-valuenow": index,
    "aria-valuetext": words,
  });
  set(typed("scrubber", HTMLInputElement), { max: last, "aria-valuetext": words }).valueAsNumber =
    index;
  typed("process", HTMLSelectElement).value = String(state.process);
}

function connectChart() {
  const element = byId("chart");
  /** @param {PointerEvent} event */
  const momentAt = ({ clientX }) =>
    nearestMoment(chart.timeAt(clientX - element.getBoundingClientRect().left));
  let pressedAt = 0;
  element.onpointerdown = (event) => {
    if (event.button !== 0) return;
    element.setPointerCapture(event.pointerId);
    pressedAt = event.clientX;
    (event.shiftKey ? selectTo : selectMoment)(momentAt(event));
  };
  element.onpointermove = (event) => {
    if (
      !element.hasPointerCapture(event.pointerId) ||
      Math.abs(event.clientX - pressedAt) < LEAST_DRAG
    )
      return;
    selectTo(momentAt(event));
  };
  element.onkeydown = (event) => {
    const moving = moments.indexOf(
      nearestMoment(state.to === anchor ? (state.from ?? state.to) : state.to),
    );
    /** @param {number} index */
    const moveTo = (index) => () =>
      (event.shiftKey ? selectTo : selectMoment)(
        moments[Math.max(0, Math.min(index, moments.length - 1))],
      );
    const page = Math.ceil(moments.length / 10);
    onKey(event, {
      ArrowLeft: moveTo(moving - 1),
      ArrowRight: moveTo(moving + 1),
      PageUp: moveTo(moving - page),
      PageDown: moveTo(moving + page),
      Home: moveTo(0),
      End: moveTo(Infinity),
      Escape: () => selectMoment(peakTime(head.processes[state.process])),
    });
  };
}

function connectBar() {
  const scrubber = typed("scrubber", HTMLInputElement);
  scrubber.oninput = () => selectMoment(moments[scrubber.valueAsNumber]);
  byId("to-peak").onclick = () => selectMoment(peakTime(head.processes[state.process]));
  byId("to-end").onclick = () => selectMoment(curves.end);
  byId("to-all").onclick = () => {
    anchor = curves.start;
    selectTo(curves.end);
  };
  const select = typed("process", HTMLSelectElement);
  select.onchange = () => {
    const process = Number(select.value);
    update({
      process,
      stacksProcess: process,
      threads: null,
      from: null,
      to: openingTime(process),
    });
  };
}

export function startTimeline() {
  offerProcesses(typed("process", HTMLSelectElement));
  if (head.sides) {
    byId("timeline").hidden = head.processes[0].ledgers.length === 0;
    byId("timeline-title").textContent = "RSS";
    byId("timeline-hint").hidden = byId("controls").hidden = true;
    set(byId("chart"), {
      class: "chart fixed",
      role: "img",
      "aria-label": "Both ledgers",
    }).removeAttribute("tabindex");
  } else {
    connectChart();
    connectBar();
  }
  follow(["process"], readCurves);
  follow(["process", "from", "to"], drawTimeline);
  onResize(byId("chart"), () => curves && drawTimeline());
}
