// Starts the panels, and chooses what the page opens on.

import { startAddress } from "./address.js";
import { openingTime, startAnswer } from "./answer.js";
import { byId, fill, html, isDark, sentence } from "./dom.js";
import { startHolders } from "./holders-panel.js";
import { startLedger } from "./ledger-panel.js";
import { startMap } from "./map-panel.js";
import { startOwners } from "./owners-panel.js";
import { startPages } from "./pages-panel.js";
import { listedProcesses } from "./processes.js";
import { startStacks } from "./stacks-panel.js";
import { findMetric, follow, head, state, update } from "./state.js";
import { openingWaits, startThreads } from "./threads-panel.js";
import { startTimeline } from "./timeline.js";

/** The answer's process at its moment, with the stacks of its large row; or both sides of a diff. */
function openingState() {
  const process = head.subject ?? listedProcesses.at(0) ?? 0;
  const wanted = head.sides ? ["live"] : [head.answer.metric ?? "", "peak", "cpu"];
  return {
    ...state,
    process,
    stacksProcess: process,
    metric: (wanted.map(findMetric).find(Boolean) ?? head.metrics.at(0))?.name ?? "",
    ...(head.sides ? { from: 0, to: 1 } : { to: openingTime(process), ...openingWaits() }),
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
startThreads();
startOwners();
startHolders();
startStacks();
startPages();
startMap();
startFrame();
startAddress(openingState());
