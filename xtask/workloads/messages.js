// What a node service does: parses JSON, fills Buffers, hashes, and awaits. The argument
// multiplies the work.
"use strict";

const crypto = require("node:crypto");

const recent = new Map();

function makeOrder(id) {
  const items = Array.from({ length: 1 + (id % 60) }, (_, index) => ({
    name: `item ${(id * 31 + index) % 1000}`,
    price: (id + index) % 97,
  }));
  return { id, customer: `customer${id % 5000}@example.org`, items };
}

function frame(order) {
  const body = Buffer.from(JSON.stringify(order));
  const digest = crypto.createHash("sha1").update(body).digest();
  return Buffer.concat([digest, body]);
}

async function handle(message) {
  const order = JSON.parse(message.subarray(20).toString());
  await null;
  const total = order.items.reduce((sum, item) => sum + item.price, 0);
  const page = Buffer.alloc(4096 + 64 * order.items.length, order.customer.replace(/@.*/, ""));
  recent.set(order.id % 2000, page);
  return total;
}

async function main(count) {
  let total = 0;
  for (let id = 0; id < count; id++) {
    total += await handle(frame(makeOrder(id)));
    if (id % 100 === 0) await new Promise(setImmediate);
  }
  console.log(total);
}

main(30000 * Number(process.argv[2] ?? 1));
