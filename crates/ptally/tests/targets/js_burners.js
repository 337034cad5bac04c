// Two callers that burn CPU 3:1 in one function, for as many milliseconds as the argument says.
// Each line that a test looks for ends in a comment with its name.
"use strict";

function burn(rounds) {
  let sum = 0;
  for (let i = 0; i < rounds; i++) sum = (sum * 31 + i) | 0; // loop
  return sum;
}

function heavy(rounds) {
  return burn(3 * rounds) + 1; // heavy
}

function light(rounds) {
  return burn(rounds) + 1; // light
}

function main(milliseconds) {
  const start = process.cpuUsage();
  let sum = 0;
  while (process.cpuUsage(start).user < milliseconds * 1000) {
    // A length that varies keeps the callers from running in step with the sampler.
    const rounds = 20000 + Math.floor(Math.random() * 20000);
    sum += heavy(rounds); // calls heavy
    sum += light(rounds); // calls light
  }
  return sum;
}

console.log("ready");
process.exitCode = main(Number(process.argv[2])) === 0.5 ? 1 : 0;
