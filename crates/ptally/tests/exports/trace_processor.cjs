// Loads a trace into Perfetto's trace processor and prints each query's cells as a line of JSON.
// Usage: node trace_processor.cjs ENGINE_FOLDER TRACE QUERY...
//
// The engine is built for a web worker and speaks protobuf, so this stands in for both.

const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const [engine, trace, ...queries] = process.argv.slice(2);
const [APPEND, FINALIZE, QUERY] = [1, 2, 3];
const [NULL, VARINT, FLOAT, STRING] = [1, 2, 3, 4];

function varint(value) {
  return value < 128 ? [value] : [(value & 127) | 128, ...varint(Math.floor(value / 128))];
}

/** Encodes one field: a number, or bytes. */
function field(number, value) {
  if (typeof value === "number") return Buffer.from([...varint(number << 3), ...varint(value)]);
  return Buffer.concat([
    Buffer.from([...varint((number << 3) | 2), ...varint(value.length)]),
    value,
  ]);
}

class Reader {
  constructor(bytes) {
    this.bytes = Buffer.from(bytes);
    this.at = 0;
  }

  varint() {
    let value = 0n;
    for (let shift = 0n; ; shift += 7n) {
      const byte = this.bytes.readUInt8(this.at++);
      value |= BigInt(byte & 127) << shift;
      if (byte < 128) return Number(BigInt.asIntN(64, value));
    }
  }
}

/** The values of one field in a message that has only varints and bytes. */
function values(message, wanted) {
  const reader = new Reader(message);
  const found = [];
  while (reader.at < reader.bytes.length) {
    const [tag, number] = [reader.varint(), reader.varint()];
    const value =
      (tag & 7) === 2 ? reader.bytes.subarray(reader.at, (reader.at += number)) : number;
    if (tag >> 3 === wanted) found.push(value);
  }
  return found;
}

function cells(batch) {
  const [types, varints, floats, strings] = [1, 2, 3, 5].map((n) =>
    Buffer.concat(values(batch, n)),
  );
  const [numbers, texts] = [new Reader(varints), strings.toString().split("\0")];
  let floatsRead = 0;
  const read = {
    [NULL]: () => null,
    [VARINT]: () => numbers.varint(),
    [FLOAT]: () => floats.readDoubleLE(8 * floatsRead++),
    [STRING]: () => texts.shift(),
  };
  return [...types].map((type) => read[type]());
}

/** Starts the engine, and returns a function that makes a request and returns its replies. */
async function connect() {
  class XMLHttpRequest {
    open(_method, url) {
      this.response = fs.readFileSync(path.join(engine, path.basename(url)));
    }
    send() {}
  }
  const worker = { XMLHttpRequest, TextDecoder, URL, console, crypto, performance, setTimeout };
  Object.assign(worker, { self: worker, WorkerGlobalScope: class {}, location: { href: "/" } });
  vm.runInNewContext(fs.readFileSync(path.join(engine, "engine_bundle.js"), "utf8"), worker);
  await new Promise(setImmediate);
  const received = [];
  const port = { postMessage: (bytes) => received.push(Buffer.from(bytes)) };
  worker.onmessage({ data: port });
  const WorkerBytes = vm.runInContext("Uint8Array", worker);
  return (method, ...args) => {
    port.onmessage({
      data: WorkerBytes.from(field(1, Buffer.concat([field(2, method), ...args]))),
    });
    return values(Buffer.concat(received.splice(0)), 1);
  };
}

/** The results in field `number` of `replies`, none of which may carry an error. */
function results(replies, number) {
  const found = replies.flatMap((reply) => values(reply, number));
  const [error] = found.flatMap((result) => values(result, 2));
  if (error?.length) throw new Error(error.toString());
  return found;
}

connect().then((request) => {
  results(request(APPEND, field(101, fs.readFileSync(trace))), 201);
  request(FINALIZE);
  for (const query of queries) {
    const replies = request(QUERY, field(103, field(1, Buffer.from(query))));
    const batches = results(replies, 203).flatMap((result) => values(result, 3));
    console.log(JSON.stringify(batches.flatMap(cells)));
  }
});
