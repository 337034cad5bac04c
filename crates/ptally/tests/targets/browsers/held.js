// Keeps objects, elements, a buffer and a WebAssembly memory of known sizes.
"use strict";
const MIB = 1 << 20;
const made = Array.from({ length: 400000 }, (_, number) => ({ number, text: `text ${number}` }));
const elements = Array.from({ length: 60000 }, (_, number) => {
  const element = globalThis.document.createElement("p");
  element.textContent = `paragraph ${number}`;
  return element;
});
const memory = new WebAssembly.Memory({ initial: (32 * MIB) >> 16 });
new Uint8Array(memory.buffer).fill(1, 0, 24 * MIB);
globalThis.kept = [
  made.filter((_, index) => index % 4 !== 0),
  elements.filter((_, index) => index % 4 !== 0),
  new Uint8Array(20 * MIB).fill(1),
  memory,
];
made.length = 0;
elements.length = 0;
