// Starts the panels, and chooses what the page opens on.

import { startAddress } from "./address.js";
import { startAnswer } from "./answer.js";
import { byId, fill, html, isDark, sentence } from "./dom.js";
import { startLedger } from "./ledger-panel.js";
import { startMap } from "./map-panel.js";
import { startOwners } from "./owners-panel.js";
import { startPages } from "./pages-panel.js";
import { listedProcesses } from "./processes.js";
import { startStacks } from "./stacks-panel.js";
import { findMetric, follow, head, highest, peakLedger, peakTime, state, update } from "./state.js";
import { startTimeline } from "./timeline.js";

/** The metric whose stacks explain a band. Of equal bands, the last wins. */
const METRIC_OF_BAND = [
  ["mmap", "mapped"],
  ["pinned", "pinned"],
  ["live", "peak"],
];

/**
 * The metric that explains the most bytes of the peak.
 * @param {LedgerPoint | undefined} peak
 */
function openingMetric(peak) {
  const offered = METRIC_OF_BAND.filter(([, metric]) => findMetric(metric));
  const [, best = "cpu"] =
    highest(
      offered,
      ([name]) => peak?.bands[head.bands.findIndex((band) => band.name === name)] ?? 0,
    ) ?? [];
  return (findMetric(head.sides ? "live" : best) ?? head.metrics.at(0))?.name ?? "";
}

/** The largest process at its peak, or both sides of a diff. */
function openingState() {
  const process = listedProcesses.at(0) ?? 0;
  const largest = head.processes.at(process);
  return {
    ...state,
    process,
    stacksProcess: process,
    metric: openingMetric(peakLedger(largest)),
    ...(head.sides ? { from: 0, to: 1 } : { to: peakTime(largest) }),
  };
}

function startFrame() {
  byId("command").textContent = byId("command").title = head.command ?? "";
  byId("theme").onclick = () => {
    document.documentElement.dataset.theme = isDark() ? "light" : "dark";
    update({ isDark: isDark() });
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = () => update({ isDark: isDark() });
  follow(["isDark"], () => {
    byId("theme").textContent = state.isDark ? "Light" : "Dark";
  });
  follow(["process", "to"], () => {
    for (const link of byId("links").querySelectorAll("a"))
      link.hidden = byId(link.hash.slice(1)).hidden;
  });
  for (const list of /** @type {const} */ (["warnings", "notes"]))
    fill(
      byId(list),
      head[list].map((text) => html("li", {}, ...sentence(text))),
    );
  const recorded =
    head.started === null ? "" : `Recorded ${new Date(head.started).toLocaleString()}. `;
  byId("colophon").textContent =
    `${recorded}Made by ptally ${head.version}. This file is the whole report, and uses no network.`;
}

byId("page").hidden = false;
startAnswer();
startTimeline();
startLedger();
startOwners();
startStacks();
startPages();
startMap();
startFrame();
startAddress(openingState());
