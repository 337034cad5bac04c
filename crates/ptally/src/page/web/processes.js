// The lists from which a process is chosen.

import { fill } from "./dom.js";
import { size } from "./format.js";
import { head, peakRss } from "./state.js";

const LONGEST_COMMAND = 120;

/** @param {Process} process */
function sizeOf(process) {
  return peakRss(process) || process.heapPeak;
}

/** The places in `head.processes` of those worth a choice, the largest first. */
export const listedProcesses = [...head.processes.keys()]
  .filter((index) => !head.processes[index].isStub)
  .sort((a, b) => sizeOf(head.processes[b]) - sizeOf(head.processes[a]));

/** @param {number} index */
function processOption(index) {
  const process = head.processes[index];
  const { name, pid, command } = process;
  const words = command.slice(command.search(/ |$/), LONGEST_COMMAND);
  const text = [
    sizeOf(process) > 0 && size(sizeOf(process)),
    `${name}${words}${command.length > LONGEST_COMMAND ? "…" : ""}`,
    pid !== 0 && `pid ${pid}`,
  ];
  const option = new Option(text.filter(Boolean).join(" · "), String(index));
  option.title = command;
  return option;
}

/**
 * Offers the processes in `select`, after `first`. Each option's value is its process's place.
 * @param {HTMLSelectElement} select
 * @param {HTMLOptionElement[]} first
 */
export function offerProcesses(select, ...first) {
  fill(select, [...first, ...listedProcesses.map(processOption)]);
  select.hidden = listedProcesses.length < 2;
}
