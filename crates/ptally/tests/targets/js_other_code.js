// Burns CPU in a regular expression, in WebAssembly and in code made by `new Function`.
"use strict";

// (func (export "spin") (param i32) (loop (br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1))))))
const bytes = Buffer.from(
  "0061736d0100000001050160017f0003020100070801047370696e00000a10010e000340200041016b22000d000b0b",
  "hex",
);
const { spin } = new WebAssembly.Instance(new WebAssembly.Module(bytes)).exports;
const text = "ab".repeat(100000);
const made = new Function("let sum = 0; for (let i = 0; i < 1e6; i++) sum ^= i; return sum;");

function matching() {
  return /^[ab]*c/.test(text);
}

function spinning() {
  spin(1e6);
}

function evaluating() {
  return made();
}

for (const work of [matching, spinning, evaluating]) {
  const start = process.cpuUsage();
  while (process.cpuUsage(start).user < 250000) work();
}
