// The top of the page: what happened, where the bytes were, and what to do about it.

import { rootBox } from "./boxes.js";
import { byId, fill, html, linkButton, prose, sentence } from "./dom.js";
import { amount, count, duration, percent, size, standardError } from "./format.js";
import { profileOf } from "./profile.js";
import {
  at,
  findMetric,
  follow,
  hasPeakLedger,
  head,
  highest,
  nearestLedger,
  peakLedger,
  peakRss,
  peakTime,
  readLedger,
  showStacks,
  state,
} from "./state.js";

/** Every finding has a card. Other cards only fill up to this number. */
const MOST_CARDS = 4;
const CALLERS_NAMED = 2;
const LONGEST_NAME = 80;
/** A change is named from this share of all change, and from this many standard errors. */
const LEAST_SHARE = 0.05;
const LEAST_ERRORS = 2;
/** What a band's bytes are, to follow "is". */
const BAND_PHRASES = new Map([
  ["files", "code and other mapped files"],
  ["stacks", "thread stacks"],
  ["other", "the kernel's and ptally's own pages"],
  ["mmap", "mapped outside the allocator"],
  ["runtime", "managed by the language runtime"],
  ["live", "heap in use"],
  ["overhead", "the allocator's caches, tables and unread pages"],
  ["pinned", "free heap that live blocks pin in place"],
  ["releasable", "free heap that could go back to the kernel"],
  ["unexplained", "unexplained"],
]);

/**
 * @param {string} figure
 * @param {import("./dom.js").Child[]} text
 * @param {import("./dom.js").Child[]} rest
 */
function card(figure, text, ...rest) {
  return html("li", {}, html("p", {}, html("strong", {}, figure), ...text), ...rest);
}

/** @param {number} process */
function answerOf(process) {
  return process === (head.subject ?? process) ? head.answer : head.processes[process].answer;
}

/**
 * The moment that the answer about a process is of.
 * @param {number} process
 */
export function openingTime(process) {
  return answerOf(process)?.time ?? peakTime(head.processes.at(process));
}

/** @param {string | null} metric */
function stacksLink(metric) {
  if (metric === null || !findMetric(metric)) return null;
  return linkButton("Show the stacks →", () =>
    showStacks({ metric, from: null, to: openingTime(state.process) }),
  );
}

/** @param {Finding} finding */
export function findingCard({ bytes, text, remedy, saving, stacks, metric }) {
  return card(
    size(bytes),
    prose(` ${text}.`),
    ...stacks.map((stack) =>
      html(
        "p",
        { class: "culprit", title: stack.text },
        stacks.length > 1 && html("span", { class: "quiet" }, `${size(stack.bytes)} `),
        html("code", {}, stack.text),
      ),
    ),
    html("p", { class: "caption" }, ...sentence(remedy)),
    saving && html("p", { class: "saving" }, ...sentence(saving)),
    stacksLink(metric),
  );
}

/** @param {Answer["leaders"][number]} leader */
function leaderCard({ title, line, value, total, metric }) {
  const unit = findMetric(metric)?.unit ?? "bytes";
  const isCount = unit !== "bytes" && unit !== "nanoseconds";
  const whole = isCount ? `${amount(total, unit)} ${unit}` : amount(total, unit);
  return card(
    percent(value, total),
    [` of ${whole} is in `, html("code", {}, line), "."],
    !isCount && html("p", { class: "caption" }, `${title}.`),
    stacksLink(metric),
  );
}

/** @param {Answer} answer */
function waitingCard({ waiting, verdict }) {
  if (!waiting?.stacks.length) return null;
  const isHeadline = waiting.verdict === verdict;
  return card(
    "Waits",
    [isHeadline ? " of the busy threads, the likeliest trouble first." : ` ${waiting.verdict}`],
    ...waiting.stacks.map(({ nanos, text }) =>
      html(
        "p",
        { class: "culprit" },
        html("span", { class: "quiet" }, `${amount(nanos, "nanoseconds")} `),
        html("code", {}, text),
      ),
    ),
    waiting.remedy && html("p", { class: "caption" }, ...sentence(waiting.remedy)),
    stacksLink("wait"),
  );
}

/**
 * Names the function in which the stacks of a diff grew most, and its usual callers.
 * @param {string} name The metric.
 * @param {string} phrase What leads from the figure to the function.
 */
async function growthCard(name, phrase) {
  const metric = findMetric(name);
  if (!metric) return null;
  const profile = await profileOf(metric, { from: 0, to: 1, stacksProcess: 0, threads: null });
  const leader = highest(rootBox(profile, true).children, ({ value }) => value);
  if (!leader || leader.value <= LEAST_SHARE * profile.total.weight) return null;
  if (leader.value <= LEAST_ERRORS * Math.sqrt(leader.variance)) return null;
  const nameOf = (/** @type {{fn: number}} */ { fn }) => {
    const whole = profile.stacks.names[fn];
    return html(
      "code",
      { title: whole },
      whole.length > LONGEST_NAME ? `${whole.slice(0, LONGEST_NAME)}…` : whole,
    );
  };
  const callers = [];
  for (
    let box = leader.children.at(0);
    box && box.weight > leader.weight / 2;
    box = box.children.at(0)
  ) {
    if (callers.length === CALLERS_NAMED) break;
    if (box.fn !== box.parent?.fn) callers.push(box);
  }
  const mostly = callers.some(({ weight }) => weight < leader.weight) ? "Mostly called" : "Called";
  const { unit } = metric;
  const error = html("span", { class: "quiet" }, standardError(leader.variance, unit));
  return card(
    amount(leader.value, unit, true),
    [error, ` ${phrase} `, nameOf(leader), "."],
    callers.length > 0 &&
      html(
        "p",
        { class: "caption" },
        `${mostly} from `,
        ...callers.flatMap((box, i) => [i > 0 && " ← ", nameOf(box)]),
        ".",
      ),
    linkButton("Show the stacks →", () => showStacks({ metric: name, function: leader.fn })),
  );
}

/**
 * The largest of `sizes`, by its band's phrase.
 * @param {number[]} sizes
 */
function largestBand(sizes) {
  const band = highest([...sizes.keys()], (index) => Math.abs(sizes[index])) ?? 0;
  return { bytes: sizes[band], phrase: BAND_PHRASES.get(head.bands[band].name) };
}

/**
 * @param {Process | undefined} process
 * @returns {string[]} The headline, and the line below it.
 */
function reportInWords(process) {
  if (!process) return ["Nothing was recorded"];
  const verdict = answerOf(state.process)?.verdict;
  if (!verdict) {
    const rss = peakRss(process);
    return [rss ? `${process.name} peaked at ${size(rss)}` : `${process.name} was not measured`];
  }
  if (verdict === answerOf(state.process)?.waiting?.verdict)
    return [verdict.replace(/, in .*|\.$/s, ""), verdict.match(/, (in .*)/s)?.[1] ?? ""];
  const [, headline, rest] = /^(.*? peaked at [^:;]*|.* held [^:]*)[:;] (.*)$/s.exec(verdict) ?? [];
  return headline ? [headline, rest] : [verdict.replace(/\.$/, "")];
}

/** @param {Process} process */
function diffInWords({ ledgers: [before, after] }) {
  if (!after) return ["What changed, by stack", "There is no pair of ledgers to compare."];
  const change = after.rss - before.rss;
  const headline =
    change === 0
      ? `RSS stayed at ${size(after.rss)}`
      : `RSS ${change > 0 ? "grew" : "shrank"} by ${size(Math.abs(change))}, from ${size(before.rss)} to ${size(after.rss)}`;
  const { bytes, phrase } = largestBand(after.bands.map((own, band) => own - before.bands[band]));
  return [
    headline,
    bytes === 0 ? "" : `The largest change, ${amount(bytes, "bytes", true)}, is ${phrase}.`,
  ];
}

/** @param {Process | undefined} process */
async function reportCards(process) {
  const answer = answerOf(state.process);
  if (answer) {
    const leaders = answer.leaders.slice(0, Math.max(0, MOST_CARDS - answer.findings.length));
    return [...answer.findings.map(findingCard), waitingCard(answer), ...leaders.map(leaderCard)];
  }
  const point = nearestLedger(process, peakTime(process), "ledger");
  return point ? (await readLedger(point)).findings.map(findingCard) : [];
}

async function diffCards() {
  return [
    ...head.answer.findings.map(findingCard),
    await growthCard("live", "of live heap is the largest growth, in blocks from"),
    await growthCard("peak", "at the heap's peak is the largest growth, in blocks from"),
    await growthCard("wait", "of waiting is the largest growth, for"),
    await growthCard("cpu", "CPU samples are the largest growth, in"),
  ];
}

/** @param {Process | undefined} process */
function factsOf(process) {
  if (head.sides) return [`Before: ${head.sides[0]}`, `After: ${head.sides[1]}`];
  const peak = peakLedger(process);
  const unexplained = head.bands.findIndex(({ name }) => name === "unexplained");
  const hasHeap = findMetric("allocated") !== undefined;
  return [
    peak &&
      `${hasPeakLedger(process) ? "Peak" : "Largest ledger"} ${at(peak.time)} of ${duration(head.duration)}`,
    peak && `${percent(peak.bands[unexplained], peak.rss)} unexplained`,
    head.outcome,
    head.processes.length > 1 && `${count(head.processes.length)} processes`,
    hasHeap &&
      (head.interval
        ? `heap sampled every ${size(head.interval)}, ± is one standard error`
        : "every call of the hooks recorded"),
  ];
}

async function drawAnswer() {
  const process = head.processes[state.process];
  const [headline, summary] = head.sides ? diffInWords(process) : reportInWords(process);
  document.title = `${headline} · ptally`;
  fill(byId("headline"), [headline.replace(/(?<=\d) (?=[KMGT]iB)/g, "\u00a0")]);
  fill(byId("summary"), [summary?.replace(/^[a-z]/, (letter) => letter.toUpperCase())]);
  fill(
    byId("facts"),
    factsOf(process).map((fact) => fact && html("li", {}, fact)),
  );
  fill(byId("findings"), await (head.sides ? diffCards() : reportCards(process)));
}

export function startAnswer() {
  follow(["process"], drawAnswer);
}
