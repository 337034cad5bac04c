// Keeps WebAssembly memories of every kind and a compiled module, prints their sizes, and waits.
// Run with --no-wasm-lazy-compilation. With the argument "compile", it only compiles.
"use strict";
const { execFileSync } = require("node:child_process");

const MIB = 1 << 20;
const pages = (bytes) => bytes >> 16;

function leb(value) {
  return value < 128 ? [value] : [(value & 127) | 128, ...leb(value >> 7)];
}
const sized = (bytes) => [...leb(bytes.length), ...bytes];
const section = (id, items) => [id, ...sized([...leb(items.length), ...items.flat()])];

/** A module of `count` functions, each of which divides its argument by itself many times. */
function compiled(count) {
  const [ARGUMENT, DIVIDE, END, I32] = [[0x20, 0], 0x6d, 0x0b, 0x7f];
  const body = sized([0, ...ARGUMENT, ...Array(50).fill([...ARGUMENT, DIVIDE]).flat(), END]);
  const header = [0, ...Buffer.from("asm"), 1, 0, 0, 0];
  const type = section(1, [[0x60, 1, I32, 1, I32]]);
  const functions = [section(3, Array(count).fill([0])), section(10, Array(count).fill(body))];
  return new WebAssembly.Module(Uint8Array.from(header.concat(type, ...functions)));
}

const sum = (numbers) => numbers.reduce((a, b) => a + b);

/** The size of the modules' code, as V8 traces it in another process. */
function codeSize() {
  const flags = [...process.execArgv, "--trace-wasm-compilation-times"];
  const trace = execFileSync(process.execPath, [...flags, __filename, "compile"]).toString();
  return sum([...trace.matchAll(/codesize (\d+)/g)].map(([, size]) => Number(size)));
}

function hold() {
  const code = codeSize();
  const before = process.memoryUsage().external;
  const plain = new WebAssembly.Memory({ initial: pages(32 * MIB) });
  const counted = process.memoryUsage().external - before;
  const grown = new WebAssembly.Memory({ initial: 1, maximum: pages(64 * MIB) });
  grown.grow(pages(8 * MIB));
  const shared = new WebAssembly.Memory({ initial: pages(4 * MIB), maximum: 4096, shared: true });
  const memories = [plain, grown, shared];
  const written = [24 * MIB, 8 * MIB, 3 * MIB];
  memories.forEach((memory, index) => new Uint8Array(memory.buffer).fill(1, 0, written[index]));
  const buffer = new ArrayBuffer(5 * MIB, { maxByteLength: 50 * MIB });
  new Uint8Array(buffer).fill(1);
  globalThis.kept.push(memories, buffer);

  const length = sum(memories.map((memory) => memory.buffer.byteLength));
  // Versions differ in how `external` counts memories that grew or are shared.
  const external = counted + length - plain.buffer.byteLength;
  const resizable = buffer.byteLength;
  console.log(JSON.stringify({ length, written: sum(written), resizable, external, code }));
  process.stdin.resume();
}

globalThis.kept = [compiled(1000), compiled(10)];
if (process.argv[2] !== "compile") hold();
