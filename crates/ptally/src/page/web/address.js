// Keeps the view in the address's fragment, so that reload, Back and a copied link show the same.

import { byId } from "./dom.js";
import { ALL_PROCESSES, findMetric, follow, head, state, update } from "./state.js";

/** Typing, dragging and arrow keys change these many times over, which is one step for Back. */
const GRADUAL = ["from", "to", "row", "function", "search", "mapFilter"];
const GESTURE_MS = 1000;
/** Browsers refuse to change the address much more often. */
const LEAST_WAIT_MS = 300;

/** @param {string} text */
function numberIn(text) {
  return text !== "" && Number.isFinite(Number(text)) ? Number(text) : undefined;
}

/**
 * @param {string} text
 * @param {unknown[]} list
 */
function indexIn(text, list) {
  return /^\d+$/.test(text) && Number(text) < list.length ? Number(text) : undefined;
}

/** @param {string} text */
function idsIn(text) {
  return (text.match(/\d+/g) ?? []).map(Number);
}

/**
 * How each part of the view is read back. A value that this page cannot show is `undefined`.
 * @type {{[Key in keyof typeof state]?: (text: string) => (typeof state)[Key] | undefined}}
 */
const READERS = {
  process: (text) => indexIn(text, head.processes),
  from: (text) => (text === "" ? null : numberIn(text)),
  to: numberIn,
  row: (text) => text,
  metric: (text) => findMetric(text)?.name,
  stacksProcess: (text) =>
    numberIn(text) === ALL_PROCESSES ? ALL_PROCESSES : indexIn(text, head.processes),
  threads: (text) => (text === "" ? null : new Set(idsIn(text))),
  isInverted: (text) => text === "true",
  showsAllFrames: (text) => text === "true",
  zoom: idsIn,
  search: (text) => text,
  function: (text) => idsIn(text).at(0) ?? null,
  sortedBy: (text) => (text === "total" ? "total" : "self"),
  mapFilter: (text) => text,
  isByAddress: (text) => text === "true",
  section: (text) => (document.getElementById(text)?.tagName === "SECTION" ? text : undefined),
};
const VIEW_KEYS = /** @type {import("./state.js").StateKey[]} */ (Object.keys(READERS));

/** @param {unknown} value */
function asText(value) {
  return value instanceof Set || Array.isArray(value) ? [...value].join(".") : String(value ?? "");
}

/**
 * Shows the view that the address names, and from then on keeps the two alike.
 * @param {typeof state} opening The view of an address that names none.
 */
export function startAddress(opening) {
  /** @type {Record<string, string>} The view that the address has, or is about to get. */
  let known = {};
  let [lastKeys, lastTime, timer] = ["", 0, 0];
  const view = () => Object.fromEntries(VIEW_KEYS.map((key) => [key, asText(state[key])]));

  const read = () => {
    clearTimeout(timer);
    const named = new URLSearchParams(location.hash.slice(1));
    const values = VIEW_KEYS.map((key) => {
      const text = named.get(key);
      const value = text === null ? undefined : READERS[key]?.(text);
      return [key, value === undefined ? opening[key] : value];
    });
    Object.assign(state, Object.fromEntries(values));
    [known, lastKeys, timer] = [view(), "", 0];
    update({ ...state });
  };

  /** @param {"pushState" | "replaceState"} how */
  const write = (how) => {
    clearTimeout(timer);
    timer = 0;
    const own = VIEW_KEYS.filter((key) => known[key] !== asText(opening[key]));
    history[how](null, "", `#${new URLSearchParams(own.map((key) => [key, known[key]]))}`);
  };

  follow(VIEW_KEYS, () => {
    const now = view();
    const keys = VIEW_KEYS.filter((key) => now[key] !== known[key]);
    if (keys.length === 0) return;
    const goesOn =
      performance.now() - lastTime < GESTURE_MS &&
      keys.every((key) => GRADUAL.includes(key) && lastKeys.includes(key));
    if (!goesOn && timer) write("replaceState");
    // A drag starts as a moment, and then moves either end.
    [known, lastKeys, lastTime] = [
      now,
      keys.join().replace(/from|to/, "from,to"),
      performance.now(),
    ];
    if (goesOn) timer ||= window.setTimeout(() => write("replaceState"), LEAST_WAIT_MS);
    else write("pushState");
  });
  follow(["section"], () => {
    if (state.section) byId(state.section).scrollIntoView();
  });
  for (const link of byId("links").querySelectorAll("a")) {
    const section = link.hash.slice(1);
    link.onclick = (event) => {
      event.preventDefault();
      update({ section });
    };
  }
  addEventListener("popstate", read);
  read();
}
