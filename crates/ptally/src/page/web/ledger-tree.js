// Draws the ledger's tree, for one moment or with the change since another.

import { byId, changeOf, fill, html, onKey } from "./dom.js";
import { percent, size } from "./format.js";
import { head, state, update } from "./state.js";

/** A row opens by itself from this share of the whole. */
const OPEN_FROM = 0.15;

const EMPTY = { resident: 0, private: 0, swapped: 0, bands: [] };

/**
 * How much a row changed. For one moment, this is its size.
 * @param {Row} row
 */
export function weightOf(row) {
  return Math.abs(row.resident - (row.before ?? 0));
}

/**
 * @param {Row} row
 * @returns {Row[]} All rows below it.
 */
export function rowsBelow(row) {
  return row.children.flatMap((child) => [child, ...rowsBelow(child)]);
}

/**
 * Gives the rows of a range the figures of its two ends, the largest change first.
 * @param {RangeRow} row
 * @param {LedgerPart["inRange"]} now
 * @param {LedgerPart["inRange"]} earlier
 * @returns {Row}
 */
export function withFigures(row, now, earlier) {
  const children = row.children
    .filter(({ id }) => id in now || id in earlier)
    .map((child) => withFigures(child, now, earlier))
    .sort((a, b) => Number(a.isGathered) - Number(b.isGathered) || weightOf(b) - weightOf(a));
  const figures = now[row.id] ?? { ...earlier[row.id], ...EMPTY };
  const { resident: before, private: privateBefore } = earlier[row.id] ?? {};
  return { ...row, ...figures, before, privateBefore, children };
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
  const whole = root.children.reduce((sum, row) => sum + weightOf(row), 0);
  /** @type {{row: Row, parent: Row, depth: number, isOpen: boolean}[]} */
  const shown = [];
  /** @type {(parent: Row, depth: number) => void} */
  const list = (parent, depth) => {
    for (const row of parent.children) {
      const isLarge = weightOf(row) > whole * OPEN_FROM || rowsBelow(row).includes(selected);
      const isOpen = row.children.length > 0 && (opened.get(row.path) ?? isLarge);
      shown.push({ row, parent, depth, isOpen });
      if (isOpen) list(row, depth + 1);
    }
  };
  list(root, 0);

  const items = shown.map(({ row, parent, depth, isOpen }, index) => {
    const name = row.isGathered ? `${row.children.length} others` : row.name;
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
        html("span", { class: "label", title: row.path }, name),
        badge,
      ),
      meter(row, root.resident),
      html("span", { class: "number" }, size(row.resident)),
      isChange
        ? changeOf(row.resident - (row.before ?? 0), "bytes")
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
  return row.isMixed ? `partly ${row.how}` : row.how;
}
