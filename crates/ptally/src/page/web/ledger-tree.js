// The ledger's rows as a tree, for one moment or with the change since another.

import { byId, changeOf, fill, html, onKey } from "./dom.js";
import { percent, size } from "./format.js";
import { head, state, update } from "./state.js";

/** @type {How[]} From best to worst. */
const HOWS = ["counted", "estimated", "guessed"];
const MOST_CHILDREN = 6;
/** A row opens by itself from this share of the whole. */
const OPEN_FROM = 0.15;

export class Row {
  resident = 0;
  /** Its resident bytes at the start of a range. */
  before = 0;
  swapped = 0;
  /** @type {How} */
  how = "counted";
  bands = head.bands.map(() => 0);
  /** @type {number | null} Its place in the glossary. */
  help = null;
  /** @type {Row[]} */
  children = [];

  /**
   * @param {string} name
   * @param {string} path
   */
  constructor(name, path) {
    this.name = name;
    this.path = path;
  }

  /** @param {Pick<Row, "resident" | "before" | "swapped" | "how" | "bands">} other */
  add(other) {
    this.resident += other.resident;
    this.before += other.before;
    this.swapped += other.swapped;
    this.how = HOWS[Math.max(HOWS.indexOf(this.how), HOWS.indexOf(other.how))];
    this.bands = this.bands.map((bytes, band) => bytes + other.bands[band]);
  }

  /** For one moment, this is its size. */
  get weight() {
    return Math.abs(this.resident - this.before);
  }

  /** @returns {Row[]} Itself and all below it. */
  get all() {
    return [this, ...this.children.flatMap((child) => child.all)];
  }

  /** Sorts the rows below, joins an only child to its parent, and gathers the many small ones. */
  arrange() {
    while (this.path !== "" && this.children.length === 1) {
      const [only] = this.children;
      Object.assign(this, only, { name: `${this.name}/${only.name}` });
    }
    for (const child of this.children) child.arrange();
    this.children.sort((a, b) => b.weight - a.weight || b.resident - a.resident);
    if (this.path === "" || this.children.length <= MOST_CHILDREN + 1) return;
    const rest = new Row(`${this.children.length - MOST_CHILDREN} smaller`, `${this.path}/…`);
    rest.help = this.help;
    rest.children = this.children.splice(MOST_CHILDREN, Infinity, rest);
    for (const child of rest.children) rest.add(child);
  }
}

/**
 * @param {LedgerPart} now
 * @param {LedgerPart} [earlier]
 */
export function buildTree(now, earlier) {
  const root = new Row("", "");
  /** @type {Map<string, Row>} */
  const rows = new Map();
  /** @type {(part: LedgerPart, isNow: boolean) => void} */
  const addEntries = ({ ledger, bands, help }, isNow) =>
    ledger.entries.forEach(({ path, resident, swapped, how }, index) => {
      const leaf = new Row("", path);
      Object.assign(leaf, isNow ? { resident, swapped, how } : { before: resident, how });
      leaf.bands[bands[index]] = leaf.resident;
      let parent = root;
      root.add(leaf);
      for (const name of path.split("/")) {
        const own = parent === root ? name : `${parent.path}/${name}`;
        const row = rows.get(own) ?? Object.assign(new Row(name, own), { help: help[own] });
        if (!rows.has(own)) parent.children.push(row);
        rows.set(own, row);
        row.add(leaf);
        parent = row;
      }
    });
  addEntries(now, true);
  if (earlier) addEntries(earlier, false);
  root.arrange();
  return root;
}

/** @type {Map<string, boolean>} The rows that the reader has opened or closed, by path. */
const opened = new Map();

/**
 * @param {Row} row
 * @param {boolean} isOpen
 */
function setOpen(row, isOpen) {
  opened.set(row.path, isOpen);
  update({ row: row.path });
}

/**
 * @param {Row} row
 * @param {number} whole
 */
function meter(row, whole) {
  const piece = (/** @type {number} */ bytes, /** @type {number} */ band) =>
    bytes > 0 &&
    html("span", {
      style: `width: ${percent(bytes, whole)}; min-width: 1px; background: var(--${head.bands[band].name})`,
    });
  return html("span", { class: "meter" }, ...row.bands.map(piece));
}

/**
 * @param {Row} root
 * @param {Row} selected
 * @param {boolean} isChange
 */
export function drawTree(root, selected, isChange) {
  const whole = root.children.reduce((sum, row) => sum + row.weight, 0);
  /** @type {{row: Row, parent: Row, depth: number, isOpen: boolean}[]} */
  const shown = [];
  /** @type {(parent: Row, depth: number) => void} */
  const list = (parent, depth) => {
    for (const row of parent.children) {
      const isLarge = row.weight > whole * OPEN_FROM || row.all.slice(1).includes(selected);
      const isOpen = row.children.length > 0 && (opened.get(row.path) ?? isLarge);
      shown.push({ row, parent, depth, isOpen });
      if (isOpen) list(row, depth + 1);
    }
  };
  list(root, 0);

  const items = shown.map(({ row, parent, depth, isOpen }, index) => {
    const twisty = html("span", { class: "twisty" });
    const badge =
      !isOpen &&
      row.how !== "counted" &&
      html("span", { class: `badge ${row.how}` }, howInBrief(row));
    const item = html(
      "div",
      {
        role: "treeitem",
        tabindex: row === selected ? 0 : -1,
        "aria-level": depth + 1,
        "aria-selected": row === selected,
        "aria-expanded": row.children.length > 0 ? isOpen : undefined,
        "data-path": row.path,
        style: `--depth: ${depth}`,
      },
      html(
        "span",
        { class: "name" },
        twisty,
        html("span", { class: "label", title: row.path }, row.name),
        badge,
      ),
      meter(row, root.resident),
      html("span", { class: "number" }, size(row.resident)),
      isChange
        ? changeOf(row.resident - row.before, "bytes")
        : html("span", { class: "number quiet" }, percent(row.resident, root.resident)),
    );
    item.onclick = ({ target }) =>
      target === twisty || state.row === row.path
        ? setOpen(row, !isOpen)
        : update({ row: row.path });
    /** @param {Row | undefined} other */
    const moveTo = (other) => () => other && other !== root && update({ row: other.path });
    item.onkeydown = (event) =>
      onKey(event, {
        ArrowUp: moveTo(shown[index - 1]?.row),
        ArrowDown: moveTo(shown[index + 1]?.row),
        ArrowLeft: isOpen ? () => setOpen(row, false) : moveTo(parent),
        ArrowRight: isOpen ? moveTo(row.children[0]) : () => setOpen(row, true),
        Enter: () => setOpen(row, !isOpen),
        Home: moveTo(shown[0].row),
        End: moveTo(shown.at(-1)?.row),
      });
    return item;
  });
  const hadFocus = byId("tree").contains(document.activeElement);
  fill(byId("tree"), items);
  const current = items.find((item) => item.tabIndex === 0) ?? items.at(0);
  current?.setAttribute("tabindex", "0");
  if (hadFocus) current?.focus();
}

/** @param {Row} row */
export function howInBrief(row) {
  const isMixed = row.all.some(({ how }) => how !== row.how);
  return isMixed ? `partly ${row.how}` : row.how;
}
