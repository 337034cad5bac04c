// The stacks that a selection leaves, and their sums by function and by line.

import { figuresOf } from "./figures.js";
import { readStacks, waitingNode } from "./stacks.js";
import { ALL_PROCESSES, head, state } from "./state.js";

/** A sum over stacks. `weight` adds up their magnitudes, so growth and shrinkage do not cancel. */
export class Sum {
  weight = 0;
  value = 0;
  count = 0;
  variance = 0;

  /** @param {Sum} other */
  add(other) {
    this.weight += other.weight;
    this.value += other.value;
    this.count += other.count;
    this.variance += other.variance;
  }
}

/** One stack's figure. */
export class Leaf extends Sum {
  node = 0;
}

/** @typedef {Awaited<ReturnType<typeof profileOf>>} Profile */

/**
 * @param {Metric} metric
 * @param {import("./figures.js").Span & {threads: Set<number> | null}} selection
 */
export async function profileOf(metric, selection) {
  const { stacksProcess, threads } = selection;
  const stacks = await readStacks(state.showsAllFrames);
  const { figures, when, isChange = false } = await figuresOf(metric, selection);
  const isShown = head.threads.map(
    ({ process }, thread) =>
      (stacksProcess === ALL_PROCESSES || stacksProcess === process) &&
      (threads?.has(thread) ?? true),
  );
  /** @type {Leaf[]} */
  const leaves = [];
  const leafOfNode = new Int32Array(stacks.parent.length);
  stacks.siteNode.forEach((node, site) => {
    if (figures.value[site] === 0 || !isShown[stacks.siteThread[site]]) return;
    leafOfNode[node] ||= leaves.push(new Leaf());
    const leaf = leaves[leafOfNode[node] - 1];
    leaf.node = node;
    leaf.value += figures.value[site];
    leaf.count += figures.count[site];
    leaf.variance += Math.max(0, figures.variance[site]);
    leaf.weight = Math.abs(leaf.value);
  });
  const total = new Sum();
  for (const leaf of leaves) total.add(leaf);
  return {
    stacks,
    metric,
    when,
    isChange,
    leaves: leaves.filter((leaf) => leaf.weight > 0),
    total,
  };
}

/**
 * Sums by a key of each frame. A stack counts once for a key, however often it recurses.
 * @param {Profile} profile
 * @param {Int32Array} keyOfNode
 * @param {number} keys How many keys there are.
 * @param {number} [onlyFunction]
 */
function sumsBy({ stacks, leaves, metric }, keyOfNode, keys, onlyFunction) {
  const [self, total, variance] = Array.from({ length: 3 }, () => new Float64Array(keys));
  const lastLeaf = new Int32Array(keys).fill(-1);
  const { parent, fn } = stacks;
  leaves.forEach((leaf, index) => {
    // Every wait ends in its reason, which is no function.
    const own = metric.name === "wait" ? waitingNode(stacks, leaf.node) : leaf.node;
    if (onlyFunction === undefined || fn[own] === onlyFunction) self[keyOfNode[own]] += leaf.value;
    for (let node = leaf.node; node !== 0; node = parent[node]) {
      const key = keyOfNode[node];
      if (lastLeaf[key] === index || (onlyFunction !== undefined && fn[node] !== onlyFunction))
        continue;
      lastLeaf[key] = index;
      total[key] += leaf.value;
      variance[key] += leaf.variance;
    }
  });
  const sums = [];
  for (let key = 0; key < keys; key++) {
    if (lastLeaf[key] >= 0)
      sums.push({ key, self: self[key], total: total[key], variance: variance[key] });
  }
  return sums;
}

/** @param {Profile} profile */
export function sumsByFunction(profile) {
  return sumsBy(profile, profile.stacks.fn, profile.stacks.names.length);
}

/**
 * @param {Profile} profile
 * @param {number} fn
 */
export function sumsByLocation(profile, fn) {
  return sumsBy(profile, profile.stacks.location, profile.stacks.locationLine.length, fn);
}

/**
 * The sum of the stacks that hold a matching function.
 * @param {Profile} profile
 * @param {boolean[]} matches By function.
 */
export function sumOfMatches({ stacks, leaves }, matches) {
  const sum = new Sum();
  for (const leaf of leaves) {
    let { node } = leaf;
    while (node !== 0 && !matches[stacks.fn[node]]) node = stacks.parent[node];
    if (node !== 0) sum.add(leaf);
  }
  return sum;
}
