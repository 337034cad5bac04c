// Each site's figure for a metric and a selection. A metric's kind says how it relates to time:
//   level  has a value at each moment, and a range shows its change (live, mapped)
//   held   the same, but measured only when a ledger is taken (resident, pinned)
//   flow   adds up over a range, or else over the whole recording (allocated, cpu)
//   peak   belongs to one fixed moment
// In a diff every metric is `compared`: its one step holds the changes.

import { amount, duration } from "./format.js";
import { hasPart, readPart } from "./parts.js";
import { readStacks } from "./stacks.js";
import { ALL_PROCESSES, at, head, nearestLedger } from "./state.js";

/** @typedef {{value: Float64Array, count: Float64Array, variance: Float64Array}} Figures */
/** @typedef {{from: number | null, to: number, stacksProcess: number}} Span */

/** @returns {Promise<Figures>} */
async function noFigures() {
  const { length } = (await readStacks()).siteNode;
  const [value, count, variance] = Array.from({ length: 3 }, () => new Float64Array(length));
  return { value, count, variance };
}

/**
 * Adds the steps of a part from `first` up to, but without, `end`.
 * @param {Figures} figures
 * @param {string} name
 * @param {number} first
 * @param {number} end
 */
async function addSteps(figures, name, first, end) {
  if (!hasPart(name)) return figures;
  const { document: scale, columns } = await readPart(name);
  const [lengths, sites, values, counts, variances] = columns;
  for (let step = 0, row = 0; step < Math.min(end, lengths.length); row += lengths[step++]) {
    if (step < first) continue;
    for (let i = row, site = 0; i < row + lengths[step]; i++) {
      site += sites[i];
      figures.value[site] += values[i];
      figures.count[site] += counts[i];
      figures.variance[site] += variances[i] * scale.varianceUnit;
    }
  }
  return figures;
}

/**
 * How many steps lie before `time`, to the nearest. A process's last ledger counts them all.
 * @param {number} time
 * @param {number[]} steps
 */
export function stepsUntil(time, steps = head.steps) {
  const next = steps.findIndex((step) => step >= time);
  if (next < 0) return steps.length;
  const isOf = (/** @type {string} */ reason) =>
    head.processes.some(({ ledgers }) =>
      ledgers.some((ledger) => ledger.time === time && ledger.reason === reason),
    );
  // The step after a peak has already lost what made it.
  if (isOf("peak") && steps[next] > time && next > 0) return next;
  const isNearer = steps[next] - time <= time - (steps[next - 1] ?? 0);
  return isNearer || isOf("end") || isOf("death") ? next + 1 : next;
}

/**
 * Whether a process counts at `time`. At the end, all count with what they never freed.
 * @param {Process} process
 * @param {number} time
 */
function counts(process, time) {
  return time >= head.duration || (time >= process.start && time <= (process.end ?? Infinity));
}

/**
 * The figures of a level or held metric at one moment, and the times that they are really from.
 * @param {Metric} metric
 * @param {number} time
 * @param {number} only A process that counts even after its end, or `ALL_PROCESSES`.
 */
async function levelAt(metric, time, only) {
  const figures = await noFigures();
  const isCounted = head.processes.map((process, index) =>
    only === ALL_PROCESSES ? counts(process, time) : index === only,
  );
  if (metric.kind === "held") {
    const times = [];
    for (const process of head.processes.filter((_, index) => isCounted[index])) {
      const ledger = nearestLedger(process, time, "resident");
      if (!ledger) continue;
      times.push(ledger.time);
      await addSteps(figures, `${metric.name}-${ledger.id}`, 0, 1);
    }
    return { figures, time: times.length === 1 ? times[0] : time };
  }
  const steps = stepsUntil(time);
  await addSteps(figures, metric.name, 0, steps);
  (await readStacks()).siteThread.forEach((thread, site) => {
    if (isCounted[head.threads[thread].process]) return;
    figures.value[site] = figures.count[site] = figures.variance[site] = 0;
  });
  return { figures, time: head.steps[steps - 1] ?? 0 };
}

/**
 * @param {Metric} metric
 * @param {Span} span
 */
async function flowIn(metric, { from, to }) {
  const steps = metric.name === "cpu" ? head.cpuSteps : head.steps;
  const [first, end] =
    from === null ? [0, steps.length] : [stepsUntil(from, steps), stepsUntil(to, steps)];
  const figures = await addSteps(await noFigures(), metric.name, first, end);
  // A count of samples is about Poisson.
  if (metric.unit === "samples") figures.variance.set(figures.value);
  const [start, stop] = [first, end].map((step) => duration(steps[step - 1] ?? 0));
  const isWhole = first === 0 && end === steps.length;
  return { figures, when: isWhole ? "over the whole recording" : `from ${start} to ${stop}` };
}

/**
 * @param {Metric} metric
 * @param {Span} span
 * @returns {Promise<{figures: Figures, when: string, isChange?: boolean}>}
 */
export async function figuresOf(metric, span) {
  const { from, to, stacksProcess } = span;
  if (metric.kind === "flow") return flowIn(metric, span);
  if (metric.kind === "compared") {
    const [before, after] = (metric.totals ?? []).map((total) => amount(total, metric.unit));
    const figures = await addSteps(await noFigures(), metric.name, 0, 1);
    return { figures, when: `from ${before} to ${after}`, isChange: true };
  }
  if (metric.kind === "peak") {
    const isOwn = stacksProcess !== ALL_PROCESSES && hasPart("own-peaks");
    const time = isOwn ? head.processes[stacksProcess].heapPeakTime : head.heapPeakTime;
    const figures = await addSteps(await noFigures(), isOwn ? "own-peaks" : "peak", 0, 1);
    return { figures, when: at(time ?? 0) };
  }
  const { figures, time } = await levelAt(metric, to, stacksProcess);
  if (from === null) return { figures, when: to >= head.duration ? "at the end" : at(time) };
  const earlier = await levelAt(metric, from, stacksProcess);
  for (let site = 0; site < figures.value.length; site++) {
    figures.value[site] -= earlier.figures.value[site];
    figures.count[site] -= earlier.figures.count[site];
    // Blocks that are live at both times cancel, so this errs on the safe side.
    figures.variance[site] += earlier.figures.variance[site];
  }
  const when = `from ${duration(earlier.time)} to ${duration(time)}`;
  return { figures, when, isChange: true };
}

/**
 * A metric's change in each step, for one process.
 * @param {string} name
 * @param {number} process
 */
export async function changesByStep(name, process) {
  if (!hasPart(name)) return [];
  const [{ siteThread }, { columns }] = await Promise.all([readStacks(), readPart(name)]);
  const [lengths, sites, values] = columns;
  let row = 0;
  return Array.from(lengths, (length) => {
    let sum = 0;
    for (let site = 0, end = row + length; row < end; row++) {
      site += sites[row];
      if (head.threads[siteThread[site]].process === process) sum += values[row];
    }
    return sum;
  });
}
