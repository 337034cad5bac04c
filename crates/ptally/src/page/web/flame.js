// Draws the flame graph, root at the top, and lets a pointer or the keyboard move about in it.

import { ROOT_FUNCTION, rootBox } from "./boxes.js";
import { byId, fill, html, onKey, onResize, typed } from "./dom.js";
import { amount, baseName, percent, plural, standardError } from "./format.js";
import { state, update } from "./state.js";

/** @typedef {import("./boxes.js").Box} Box */

const ROW_HEIGHT = 20;
const FEWEST_ROWS = 5;
const NARROWEST_BOX = 1.5;
const NARROWEST_LABEL = 28;
const LABEL_INSET = 5;
/** Hues: one for each sort of code, and for native code one of several by its module. */
const KIND_HUES = new Map([
  ["kernel", 55],
  ["jit", 150],
  ["interpreted", 110],
]);
const MODULE_HUES = [258, 205, 300, 175, 345, 232];
const [GROWTH_HUE, SHRINKAGE_HUE] = [35, 170];

export class Flame {
  #view = byId("flame");
  #canvas = typed("flame-canvas", HTMLCanvasElement);
  /** @type {{box: Box, x: number, width: number}[][]} */
  #rows = [];
  /** @type {boolean[] | null} */
  #matches = null;
  /** @type {Map<string, number>} */
  #moduleHues = new Map();
  #profile;
  #zoomed;
  #cursor;

  /** @param {import("./profile.js").Profile} profile */
  constructor(profile) {
    this.#profile = profile;
    this.#zoomed = this.#cursor = rootBox({ ...profile, leaves: [] }, true);
    this.#canvas.onpointermove = (event) => this.#point(this.#boxAt(event) ?? this.#zoomed);
    this.#canvas.onpointerleave = () => this.#point(this.#zoomed);
    this.#canvas.onclick = (event) => this.#zoom(this.#boxAt(event));
    this.#view.onscroll = () => this.#paint();
    this.#view.onkeydown = (event) => this.#onKey(event);
    byId("unzoom").onclick = () => this.#zoom(this.#zoomed.path[0]);
    onResize(this.#view, () => this.#layOut());
  }

  /**
   * Shows other figures, zoomed along the same functions as far as they still occur.
   * @param {import("./profile.js").Profile} profile
   * @param {boolean} isInverted
   */
  show(profile, isInverted) {
    this.#profile = profile;
    this.#zoomed = rootBox(profile, isInverted);
    this.zoomIn();
  }

  /** Zooms along the state's functions. */
  zoomIn() {
    let [box] = this.#zoomed.path;
    for (const fn of state.zoom) {
      const child = box.children.find((other) => other.fn === fn);
      if (!child) break;
      box = child;
    }
    this.#zoomed = this.#cursor = box;
    this.#layOut();
  }

  /** @param {boolean[] | null} matches By function. */
  highlight(matches) {
    this.#matches = matches;
    this.#paint();
  }

  /** @param {Box | undefined} box */
  #zoom(box) {
    if (!box) return;
    const zoom = box.path.slice(1).map(({ fn }) => fn);
    update({ zoom, function: zoom.at(-1) ?? null });
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const cursor = this.#cursor;
    const row = this.#rows[cursor.depth] ?? [];
    const index = row.findIndex(({ box }) => box === cursor);
    /** @param {Box | null | undefined} box */
    const moveTo = (box) => () => {
      if (!box) return;
      const [top, view] = [box.depth * ROW_HEIGHT, this.#view];
      view.scrollTop = Math.min(
        top,
        Math.max(view.scrollTop, top + ROW_HEIGHT - view.clientHeight),
      );
      this.#point(box);
    };
    onKey(event, {
      ArrowUp: moveTo(cursor.parent),
      ArrowDown: moveTo(
        this.#rows[cursor.depth + 1]?.find(({ box }) => box.parent === cursor)?.box,
      ),
      ArrowLeft: moveTo(row[index - 1]?.box),
      ArrowRight: moveTo(row[index + 1]?.box),
      Enter: () => this.#zoom(cursor),
      Escape: () => this.#zoom(cursor.path[0]),
    });
  }

  /** @param {MouseEvent} event */
  #boxAt({ offsetX, offsetY }) {
    const row = this.#rows[Math.floor((offsetY + this.#view.scrollTop) / ROW_HEIGHT)];
    return row?.find(({ x, width }) => offsetX >= x && offsetX < x + width)?.box;
  }

  /** @param {Box} box */
  #point(box) {
    if (box === this.#cursor) return;
    this.#cursor = box;
    this.#describe();
    this.#paint();
  }

  /** @param {Box} box */
  #name({ fn }) {
    return fn === ROOT_FUNCTION ? "all" : this.#profile.stacks.names[fn];
  }

  #describe() {
    const [box, { metric, isChange, total, stacks }] = [this.#cursor, this.#profile];
    const facts = [
      amount(box.value, metric.unit, isChange) + standardError(box.variance, metric.unit),
      `${percent(box.weight, total.weight)}${isChange ? " of all change" : ""}`,
      box.count !== 0 && plural(box.count, "block"),
      box.fn !== ROOT_FUNCTION && baseName(stacks.moduleOf(box.fn)),
    ];
    const name = html("code", {}, this.#name(box));
    fill(byId("flame-status"), [`${facts.filter(Boolean).join(" · ")} · `, name]);
    this.#canvas.title = this.#name(box);
  }

  #layOut() {
    const width = this.#view.clientWidth;
    const scale = width / this.#zoomed.weight;
    const rows = this.#zoomed.path.map((box) => [{ box, x: 0, width }]);
    for (let depth = rows.length - 1; rows[depth].length > 0; depth++) {
      const below = [];
      for (let { box, x } of rows[depth]) {
        for (const child of box.children) {
          if (child.weight * scale < NARROWEST_BOX) break;
          below.push({ box: child, x, width: child.weight * scale });
          x += child.weight * scale;
        }
      }
      rows.push(below);
    }
    this.#rows = rows;
    byId("flame-extent").style.height = `${Math.max(rows.length, FEWEST_ROWS) * ROW_HEIGHT}px`;
    typed("unzoom", HTMLButtonElement).disabled = this.#zoomed.depth === 0;
    this.#describe();
    this.#paint();
  }

  /** @param {number} fn */
  #hue(fn) {
    const { kindOf, moduleOf } = this.#profile.stacks;
    const hues = this.#moduleHues;
    if (!hues.has(moduleOf(fn)))
      hues.set(moduleOf(fn), MODULE_HUES[hues.size % MODULE_HUES.length]);
    return KIND_HUES.get(kindOf(fn)) ?? hues.get(moduleOf(fn));
  }

  /** @param {Box} box */
  #colour({ fn, depth, value, weight }) {
    const shade = 0.015 * ((fn * 7) % 4);
    const lightness = state.isDark ? 0.41 + shade : 0.88 - shade;
    const grey = `oklch(${state.isDark ? 0.31 : 0.94} 0.008 260)`;
    if (fn === ROOT_FUNCTION || this.#profile.stacks.kindOf(fn) === "truncated") return grey;
    if (this.#matches)
      return this.#matches[fn] ? `oklch(${state.isDark ? 0.5 : 0.86} 0.14 88)` : grey;
    if (depth < this.#zoomed.depth) return grey;
    if (!this.#profile.isChange) return `oklch(${lightness} 0.065 ${this.#hue(fn)})`;
    const chroma = (0.085 * Math.abs(value)) / weight;
    return `oklch(${lightness} ${chroma} ${value > 0 ? GROWTH_HUE : SHRINKAGE_HUE})`;
  }

  /** Paints only the rows in view: a deep stack can be taller than any canvas. */
  #paint() {
    const { clientWidth, clientHeight, scrollTop } = this.#view;
    const canvas = this.#canvas;
    const height = Math.min(clientHeight, byId("flame-extent").offsetHeight);
    [canvas.width, canvas.height] = [clientWidth * devicePixelRatio, height * devicePixelRatio];
    [canvas.style.width, canvas.style.height] = [`${clientWidth}px`, `${height}px`];
    const pen = canvas.getContext("2d");
    if (!pen) return;
    const { color, fontFamily } = getComputedStyle(this.#view);
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `12px ${fontFamily}`, textBaseline: "middle", strokeStyle: color });
    const first = Math.floor(scrollTop / ROW_HEIGHT);
    for (const { box, x, width } of this.#rows
      .slice(first, first + height / ROW_HEIGHT + 2)
      .flat()) {
      const y = box.depth * ROW_HEIGHT - scrollTop;
      const gap = Math.min(1, width / 3);
      pen.fillStyle = this.#colour(box);
      pen.fillRect(x, y, width - gap, ROW_HEIGHT - 1);
      if (box === this.#cursor && box.depth > 0)
        pen.strokeRect(x + 0.5, y + 0.5, width - 2, ROW_HEIGHT - 2);
      this.#paintNarrow(pen, box, x, width, y + ROW_HEIGHT);
      if (width < NARROWEST_LABEL) continue;
      pen.fillStyle = color;
      pen.fillText(
        shortened(pen, this.#name(box), width - 2 * LABEL_INSET),
        x + LABEL_INSET,
        y + ROW_HEIGHT / 2,
      );
    }
  }

  /**
   * Hatches the children that are too narrow to draw, which would else look like the box's own.
   * @param {CanvasRenderingContext2D} pen
   * @param {Box} box
   * @param {number} x
   * @param {number} width
   * @param {number} y
   */
  #paintNarrow(pen, box, x, width, y) {
    if (box.depth < this.#zoomed.depth) return;
    let [start, end] = [x, x];
    for (const child of box.children) {
      const own = (width * child.weight) / box.weight;
      if (own >= NARROWEST_BOX) start += own;
      end += own;
    }
    pen.fillStyle = "#8894a855";
    for (let left = start; left < end; left += 3)
      pen.fillRect(left, y, Math.min(1.5, end - left), ROW_HEIGHT - 1);
  }
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {string} text
 * @param {number} room
 */
function shortened(pen, text, room) {
  const { width } = pen.measureText(text);
  if (width <= room) return text;
  let length = Math.floor((text.length * room) / width);
  while (length > 0 && pen.measureText(`${text.slice(0, length)}…`).width > room) length--;
  return length > 0 ? `${text.slice(0, length)}…` : "";
}
