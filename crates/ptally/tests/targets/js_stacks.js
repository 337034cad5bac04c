// Reaches `mark` by many ways. Each time, that takes a Buffer of 4 MiB and makes a system call of
// its own, on a line whose stack V8 is asked for. Prints those stacks, as "function file:line" from
// the root. The argument is how many calls lie between two marks, so that code gets hot.
"use strict";

const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const url = require("node:url");
const v8 = require("node:v8");
const vm = require("node:vm");
const { Worker, isMainThread, workerData } = require("node:worker_threads");

const period = isMainThread ? Number(process.argv[2]) : workerData;
const marks = 3;
Error.stackTraceLimit = Infinity;

function printStack() {
  const usual = Error.prepareStackTrace;
  Error.prepareStackTrace = (_, sites) => sites;
  const sites = new Error().stack.slice(1).reverse();
  Error.prepareStackTrace = usual;
  const frames = [];
  for (const site of sites) {
    const name = site.getScriptNameOrSourceURL() ?? "node:";
    if (name.startsWith("node:") || site.isAsync()) continue;
    const file = name.startsWith("file:") ? url.fileURLToPath(name) : name;
    frames.push(`${site.getFunctionName() ?? ""} ${file}:${site.getLineNumber()}`);
  }
  fs.writeSync(1, `${frames.join(";")}\n`);
}

// Has V8 give up the optimised code of some callers while they are on the stack.
v8.setFlagsFromString("--allow-natives-syntax");
const deoptimize = vm.runInThisContext("(f) => %DeoptimizeFunction(f)");
function giveUp(i) {
  if (i > 2 * period) [repeat, middle, Shape.of, recursive].forEach(deoptimize);
}

// It is kept too long to be inlined, so its rare branch costs its callers nothing.
const mark = vm.runInThisContext(
  `(os, printStack, giveUp, period) => function mark(i) {
    if (i % period !== period - 1) return 1;
    ${"i += os.EOL.length;".repeat(100)}
    giveUp(i);
    return [Buffer.allocUnsafeSlow(4 << 20), os.getPriority(), printStack()].length + i;
  }`,
  { filename: "mark.js", lineOffset: 100 },
)(os, printStack, giveUp, period);

function inner(i) {
  return mark(i) + 1;
}

function middle(i) {
  const first = inner(i);
  return first + inner(i + 1);
}

class Shape {
  constructor(i) {
    this.size = inner(i);
  }

  get area() {
    return mark(this.size);
  }

  static of(i) {
    return new Shape(i).size;
  }
}

function* generate() {
  for (let i = 0; i < marks * period; i++) yield middle(i);
}

async function awaiting() {
  await null;
  for (let i = 0; i < marks * period; i++) {
    if (i % 1000 === 0) await null;
    inner(i);
  }
}

function recursive(depth, i) {
  return depth === 0 ? mark(i) : recursive(depth - 1, i) + 1;
}

function repeat(work) {
  let sum = 0;
  for (let i = 0; i < marks * period; i++) {
    sum += work(i);
  }
  return sum;
}

// Code that dies, so that other code gets its addresses.
function shortLived() {
  for (let round = 0; round < 12; round++) {
    const text = `${"\n".repeat(round)}(mark) => function made${round % 10}(i) { return mark(i) + 1; }`;
    const made = vm.runInThisContext(text, { filename: `made${round}.js` })(mark);
    for (let i = 0; i < period; i++) made(i);
    globalThis.gc();
  }
}

function write(name, text) {
  fs.mkdirSync(path.dirname(name), { recursive: true });
  fs.writeFileSync(name, text);
  return path.resolve(name);
}

// Every kind of line end, two bytes to a character, and operands that need a prefix.
function wideSource() {
  const filler = "// λ\r\n/* \r \u2028 */\n".repeat(300);
  const calls = "if (i < 0) mark(i);\n".repeat(300);
  return `${filler}exports.größe = function (mark, i) {\n${calls}return mark(i);\n};`;
}

async function main() {
  repeat(middle);
  repeat(Shape.of);
  repeat((i) => Object.assign(new Shape(0), { size: i }).area);
  repeat((i) => [i].map((each) => inner(each))[0]);
  repeat((i) => recursive(3, i));
  Array.from(generate());
  await awaiting();
  const wide = require(write("node_modules/wide/index.js", wideSource()));
  repeat((i) => wide.größe(mark, i));
  const source = "export function run(mark, i) {\n  return mark(i);\n}";
  const { run } = await import(url.pathToFileURL(write("a module.mjs", source)));
  repeat((i) => run(mark, i));
  shortLived();
  new Worker(__filename, { workerData: period });
}

if (isMainThread) main();
else repeat(middle);
