// The tree of call stacks that stacks.rs packs. Node 0 is the root, and parents precede children.

import { readPart } from "./parts.js";

/** `FrameKind` of the store crate, by number. */
const FRAME_KINDS = ["native", "jit", "interpreted", "kernel", "truncated"];

/** `Level` of stacks.rs. */
const [MACHINERY, SOURCE] = [1, 2];

/** @typedef {Awaited<ReturnType<typeof buildStacks>>} Stacks */

async function buildStacks() {
  const { document: names, columns } = await readPart("stacks");
  const [modules, kinds, locationFunction, locationFile, locationLine] = columns;
  const [distances, locations, siteSteps, siteThread, levels, nearness] = columns.slice(5);
  const nodes = distances.length + 1;
  const [parent, location, fn] = Array.from({ length: 3 }, () => new Int32Array(nodes));
  for (let node = 1; node < nodes; node++) {
    parent[node] = node - distances[node - 1];
    location[node] = locations[node - 1];
    fn[node] = locationFunction[location[node]];
  }
  const siteNode = new Int32Array(siteSteps.length);
  for (let site = 0, node = 0; site < siteNode.length; site++) {
    node += siteSteps[site];
    siteNode[site] = node;
  }
  return {
    /** @type {string[]} */
    names: names.functions,
    /** @type {string[]} */
    files: names.files,
    /** @type {(fn: number) => string} */
    moduleOf: (index) => names.modules[modules[index]],
    /** @type {(fn: number) => string} */
    kindOf: (index) => FRAME_KINDS[kinds[index]],
    locationFile,
    locationLine,
    parent,
    location,
    fn,
    siteNode,
    siteThread,
    levels,
    nearness,
  };
}

/**
 * The caller of `leaf` that is nearest to the user's own code: the line at which a thread waited.
 * @param {Stacks} stacks
 * @param {number} leaf
 */
export function waitingNode({ parent, fn, nearness }, leaf) {
  let nearest = leaf;
  for (let node = leaf; node !== 0; node = parent[node]) {
    if (nearness[fn[node]] > nearness[fn[nearest]]) nearest = node;
  }
  return nearest;
}

/**
 * The same stacks, but without the interpreter's own frames in those that have source frames.
 * Their shorter paths are further nodes of the one tree. If none is shorter, it is `stacks` itself.
 * @param {Stacks} stacks
 * @returns {Stacks}
 */
function withoutMachinery(stacks) {
  const { levels, locationLine } = stacks;
  if (!levels.includes(SOURCE) || !levels.includes(MACHINERY)) return stacks;
  const [parent, location, fn] = [[...stacks.parent], [...stacks.location], [...stacks.fn]];
  const shorter = new Int32Array(parent.length);
  const hasSource = new Uint8Array(parent.length);
  /** @type {Map<number, number>} By parent and location. */
  const added = new Map();
  for (let node = 1; node < shorter.length; node++) {
    const [above, level] = [shorter[parent[node]], levels[fn[node]]];
    hasSource[node] = hasSource[parent[node]] || Number(level === SOURCE);
    const key = above * locationLine.length + location[node];
    if (level !== MACHINERY && !added.has(key)) {
      added.set(key, parent.push(above) - 1);
      location.push(location[node]);
      fn.push(fn[node]);
    }
    shorter[node] = added.get(key) ?? above;
  }
  return {
    ...stacks,
    parent: Int32Array.from(parent),
    location: Int32Array.from(location),
    fn: Int32Array.from(fn),
    siteNode: stacks.siteNode.map((node) => (hasSource[node] ? shorter[node] : node)),
  };
}

/** @type {Promise<Stacks> | undefined} */
let builtStacks;
/** @type {Promise<Stacks> | undefined} */
let shorterStacks;

export function readStacks(showsAllFrames = true) {
  builtStacks ??= buildStacks();
  return showsAllFrames ? builtStacks : (shorterStacks ??= builtStacks.then(withoutMachinery));
}
