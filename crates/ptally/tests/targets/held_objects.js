// Keeps objects in several of V8's spaces, prints V8's own figures for them, and waits.
// Run with --expose-gc. With the argument "worker", a second isolate does the same.
"use strict";
const v8 = require("node:v8");
const { Worker, isMainThread, parentPort } = require("node:worker_threads");

const made = Array.from({ length: 600000 }, (_, number) => ({ number, text: `text ${number}` }));
globalThis.kept = [made.filter((_, index) => index % 4 !== 0), new Array(2e6).fill(0.5)];
made.length = 0;

function spaces() {
  globalThis.gc();
  globalThis.gc();
  return v8.getHeapSpaceStatistics();
}

function report(others) {
  const truth = {};
  for (const space of [...spaces(), ...others]) {
    truth[space.space_name] = (truth[space.space_name] ?? 0) + space.space_size;
    const used = `${space.space_name}_used`;
    truth[used] = (truth[used] ?? 0) + space.space_used_size;
  }
  console.log(JSON.stringify(truth));
}

if (!isMainThread) {
  parentPort.on("message", () => {});
  parentPort.postMessage(spaces());
} else {
  process.stdin.resume();
  process.stdout.write("");
  if (process.argv[2] === "worker") {
    new Worker(__filename).on("message", report);
  } else {
    report([]);
  }
}
