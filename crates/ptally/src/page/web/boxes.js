// The flame graph's tree. A box finds its children only when it is wide enough to be drawn, so the
// cost follows the pixels and not the number of stacks.

import { Sum } from "./profile.js";

/** @typedef {import("./profile.js").Profile} Profile */
/** @typedef {import("./profile.js").Leaf} Leaf */

export const ROOT_FUNCTION = -1;

/** A function under one path of callers or, inverted, of callees. */
export class Box extends Sum {
  /** @type {Leaf[]} The stacks that pass through it. */
  leaves = [];
  /** @type {number[]} For each of them, where it goes on; 0 if it ends here. */
  cursors = [];
  /** @type {Box[] | undefined} */
  #children;

  /**
   * @param {Walk} walk
   * @param {number} fn
   * @param {Box | null} parent
   */
  constructor(walk, fn, parent) {
    super();
    this.walk = walk;
    this.fn = fn;
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
  }

  /** The widest first. */
  get children() {
    if (this.#children) return this.#children;
    /** @type {Map<number, Box>} */
    const children = new Map();
    this.cursors.forEach((cursor, index) => {
      if (cursor === 0) return;
      const fn = this.walk.functionAt(cursor);
      let child = children.get(fn);
      if (!child) children.set(fn, (child = new Box(this.walk, fn, this)));
      child.take(this.leaves[index], this.walk.next(cursor));
    });
    this.leaves = [];
    this.cursors = [];
    this.#children = [...children.values()].sort((a, b) => b.weight - a.weight || a.fn - b.fn);
    return this.#children;
  }

  /**
   * @param {Leaf} leaf
   * @param {number} cursor
   */
  take(leaf, cursor) {
    this.add(leaf);
    this.leaves.push(leaf);
    this.cursors.push(cursor);
  }

  /** The boxes from the root down to this one. */
  get path() {
    const path = [];
    for (let box = /** @type {Box | null} */ (this); box; box = box.parent) path.push(box);
    return path.reverse();
  }
}

/**
 * A way through a stack. A cursor is a place in it, and 0 is past its end.
 * @typedef {object} Walk
 * @property {(leaf: Leaf) => number} first
 * @property {(cursor: number) => number} next
 * @property {(cursor: number) => number} functionAt
 */

/**
 * @param {Profile} profile
 * @returns {Walk}
 */
function towardsRoot({ stacks: { parent, fn } }) {
  return {
    first: (leaf) => leaf.node,
    next: (node) => parent[node],
    functionAt: (node) => fn[node],
  };
}

/**
 * Nodes know only their parents, so this copies each stack into one array, to be read backwards.
 * @param {Profile} profile
 * @returns {Walk}
 */
function towardsLeaf({ stacks: { parent, fn }, leaves }) {
  const depths = new Int32Array(parent.length);
  for (let node = 1; node < parent.length; node++) depths[node] = depths[parent[node]] + 1;
  const frames = new Int32Array(leaves.reduce((sum, leaf) => sum + depths[leaf.node] + 1, 0));
  let length = 0;
  return {
    first(leaf) {
      frames[length++] = ROOT_FUNCTION;
      for (let { node } = leaf; node !== 0; node = parent[node]) frames[length++] = fn[node];
      return leaf.node === 0 ? 0 : length - 1;
    },
    next: (cursor) => (frames[cursor - 1] === ROOT_FUNCTION ? 0 : cursor - 1),
    functionAt: (cursor) => frames[cursor],
  };
}

/**
 * @param {Profile} profile
 * @param {boolean} isInverted Whether the leaves come first.
 */
export function rootBox(profile, isInverted) {
  const walk = isInverted ? towardsRoot(profile) : towardsLeaf(profile);
  const root = new Box(walk, ROOT_FUNCTION, null);
  for (const leaf of profile.leaves) root.take(leaf, walk.first(leaf));
  return root;
}
