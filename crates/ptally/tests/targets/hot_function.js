// Spends half a second in one function, which V8 compiles.
"use strict";

function hotFunction(rounds) {
  let sum = 0;
  for (let i = 0; i < rounds; i++) {
    sum = (sum * 31 + i) | 0;
  }
  return sum;
}

const start = process.cpuUsage();
while (process.cpuUsage(start).user < 500000) {
  hotFunction(1000000);
}
