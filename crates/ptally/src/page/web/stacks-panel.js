// The section of stacks: its metrics, filters and search, around the flame graph and the tables.

import { byId, fill, html, onKey, typed } from "./dom.js";
import { Flame } from "./flame.js";
import { amount, count, percent, plural, standardError } from "./format.js";
import { drawFunctions, drawSource } from "./functions.js";
import { offerProcesses } from "./processes.js";
import { profileOf, sumOfMatches } from "./profile.js";
import { readStacks } from "./stacks.js";
import { ALL_PROCESSES, findMetric, follow, head, state, update } from "./state.js";

/** Beyond this many, threads are offered only by name. */
const MOST_THREADS_LISTED = 200;

/**
 * Which names hold `search`, in either case: as text or, if none does, as a regular expression.
 * @param {string[]} names
 * @param {string} search
 */
function findMatches(names, search) {
  const text = search.toLowerCase();
  const asText = names.map((name) => name.toLowerCase().includes(text));
  // Frames such as `[kernel]` have brackets, and as a set of letters that matches nearly all.
  if (asText.includes(true) || /^\[[^\]]*\]$/.test(search)) return asText;
  try {
    const pattern = new RegExp(search, "i");
    return names.map((name) => pattern.test(name));
  } catch {
    return asText;
  }
}

/** @param {import("./profile.js").Profile} profile */
function drawTotal({ metric, total, when, isChange, leaves }) {
  const { unit } = metric;
  const [grown, shrunk] = [(total.weight + total.value) / 2, (total.weight - total.value) / 2];
  const isSampled = total.variance > 0 || (metric.kind === "held" && Boolean(head.interval));
  fill(byId("stacks-caption"), [
    html("strong", { "data-value": total.value }, amount(total.value, unit, isChange)),
    `${standardError(total.variance, unit)} in ${plural(leaves.length, "stack")}, ${when}. `,
    `${metric.meaning}${isSampled && unit === "bytes" ? ", estimated from samples" : ""}. `,
    isChange &&
      html("span", { class: "more" }, `${amount(grown, unit)} more in stacks that grew, `),
    isChange &&
      html("span", { class: "less" }, `${amount(shrunk, unit)} less in those that shrank.`),
  ]);
}

/** Offers the selected process's threads: by name, and then one by one. */
function drawThreadChoices() {
  const own = [...head.threads.keys()].filter((thread) =>
    [ALL_PROCESSES, head.threads[thread].process].includes(state.stacksProcess),
  );
  /** @type {[string, number[] | null][]} */
  const choices = [["All threads", null]];
  const busy = head.busyThreads ?? [];
  if (busy.length > 0 && busy.length < head.threads.length) choices.push(["Busy threads", busy]);
  for (const [name, threads] of Map.groupBy(
    own,
    (thread) => head.threads[thread].name || "unnamed",
  )) {
    if (threads.length > 1) choices.push([`${name} (${count(threads.length)} threads)`, threads]);
    if (threads.length > 1 && own.length > MOST_THREADS_LISTED) continue;
    for (const thread of threads) choices.push([`${name} (${head.threads[thread].tid})`, [thread]]);
  }
  const select = typed("stacks-thread", HTMLSelectElement);
  fill(
    select,
    choices.map(([title]) => new Option(title)),
  );
  select.hidden = own.length < 2;
  const chosen = [...(state.threads ?? [])].join();
  select.selectedIndex = choices.findIndex(([, threads]) => (threads ?? []).join() === chosen);
  select.onchange = () => {
    const [, threads] = choices[select.selectedIndex];
    update({ threads: threads && new Set(threads) });
  };
}

function connectControls() {
  const buttons = head.metrics.map(({ name, title, meaning }) => {
    const button = html("button", { type: "button", title: meaning, "data-metric": name }, title);
    button.onclick = () => update({ metric: name });
    return button;
  });
  fill(byId("metrics"), buttons);

  const processes = typed("stacks-process", HTMLSelectElement);
  offerProcesses(processes, new Option("All processes", String(ALL_PROCESSES)));
  processes.onchange = () => update({ stacksProcess: Number(processes.value), threads: null });

  const search = typed("search", HTMLInputElement);
  search.oninput = () => update({ search: search.value.trim() });
  document.addEventListener("keydown", (event) => {
    if (!(event.target instanceof HTMLInputElement && event.target.type === "search"))
      onKey(event, { "/": () => search.focus() });
  });
  byId("invert").onclick = () => update({ isInverted: !state.isInverted });
  byId("all-frames").onclick = () => update({ showsAllFrames: !state.showsAllFrames, zoom: [] });

  follow(["showsAllFrames"], async () => {
    byId("all-frames").ariaPressed = String(state.showsAllFrames);
    byId("all-frames").hidden = (await readStacks(false)) === (await readStacks(true));
  });
  follow(["stacksProcess", "threads"], drawThreadChoices);
  follow(["search"], () => {
    if (search.value.trim() !== state.search) search.value = state.search;
  });
  follow(["metric", "stacksProcess", "isInverted"], () => {
    for (const button of buttons)
      button.ariaPressed = String(button.dataset.metric === state.metric);
    processes.value = String(state.stacksProcess);
    byId("invert").ariaPressed = String(state.isInverted);
  });
}

export function startStacks() {
  byId("stacks").hidden = head.metrics.length === 0;
  if (head.metrics.length === 0) return;
  // Stacks of two builds are matched by name, and their lines have nothing in common.
  byId("source").hidden = Boolean(head.sides);
  connectControls();
  /** @type {import("./profile.js").Profile} */
  let profile;
  /** @type {Flame} */
  let flame;
  /** @type {boolean[] | null} */
  let matches = null;
  /** @type {number | undefined} */
  let topFunction;
  /** @type {import("./state.js").StateKey[]} */
  const selection = ["from", "to", "metric", "stacksProcess", "threads", "showsAllFrames"];

  follow(selection, async () => {
    profile = await profileOf(findMetric(state.metric) ?? head.metrics[0], { ...state });
    flame ??= new Flame(profile);
    drawTotal(profile);
  });
  follow([...selection, "isInverted"], () => flame.show(profile, state.isInverted));
  follow(["zoom"], () => flame.zoomIn());
  follow(["search", "isDark"], () => {
    matches = state.search ? findMatches(profile.stacks.names, state.search) : null;
    flame.highlight(matches);
  });
  follow([...selection, "search", "sortedBy"], () => {
    const sum = matches && sumOfMatches(profile, matches);
    const share =
      sum &&
      `${amount(sum.value, profile.metric.unit, profile.isChange)} matches (${percent(sum.weight, profile.total.weight)})`;
    fill(byId("matched"), [share]);
    topFunction = drawFunctions(profile, matches);
  });
  follow([...selection, "search", "sortedBy", "function"], () =>
    drawSource(profile, state.function ?? topFunction),
  );
}
