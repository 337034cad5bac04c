// The tree of call stacks that stacks.rs packs. Node 0 is the root, and parents precede children.

import { readPart } from "./parts.js";

/** `FrameKind` of the store crate, by number. */
const FRAME_KINDS = ["native", "jit", "interpreted", "kernel", "truncated"];

/** @typedef {Awaited<ReturnType<typeof buildStacks>>} Stacks */

async function buildStacks() {
  const { document: names, columns } = await readPart("stacks");
  const [modules, kinds, locationFunction, locationFile, locationLine] = columns;
  const [distances, locations, siteSteps, siteThread] = columns.slice(5);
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
  };
}

/** @type {Promise<Stacks> | undefined} */
let builtStacks;

export function readStacks() {
  builtStacks ??= buildStacks();
  return builtStacks;
}
