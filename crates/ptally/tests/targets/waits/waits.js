// Waits in known ways, and prints the nanoseconds that it measured in each function.

function in_signalled() {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500);
}

const start = process.hrtime.bigint();
in_signalled();
const nanos = process.hrtime.bigint() - start;
console.log(`in_signalled ${nanos}`);
