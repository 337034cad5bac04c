// Times a report page, and speedscope on the same stacks, in Chromium.
// usage: node page.cjs PAGE FOLDED RUNS
// Prints the milliseconds of each one's best run, from navigation to the first painted flame graph.

const fs = require("node:fs");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const PATIENCE_MS = 300_000;

/**
 * Folded stacks in speedscope's own format, which names each function once and so is far smaller.
 * @param {string} folded
 */
function inSpeedscopeFormat(folded) {
  /** @type {Map<string, number>} */
  const ids = new Map();
  const idOf = (/** @type {string} */ name) => ids.get(name) ?? ids.set(name, ids.size).size - 1;
  const lines = folded.trimEnd().split("\n");
  const samples = lines.map((line) => line.slice(0, line.lastIndexOf(" ")).split(";").map(idOf));
  const weights = lines.map((line) => Number(line.slice(line.lastIndexOf(" "))));
  const endValue = weights.reduce((a, b) => a + b);
  return JSON.stringify({
    $schema: "https://www.speedscope.app/file-format-schema.json",
    shared: { frames: [...ids.keys()].map((name) => ({ name })) },
    profiles: [
      { type: "sampled", name: "stacks", unit: "bytes", startValue: 0, endValue, samples, weights },
    ],
  });
}

/**
 * @param {import("playwright-core").Browser} browser
 * @param {string} file
 * @param {() => boolean} isDrawn
 * @param {string} [upload] A file for the page's file chooser.
 */
async function time(browser, file, isDrawn, upload) {
  const page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE_MS);
  await page.goto(pathToFileURL(file).href, { waitUntil: "commit" });
  if (upload) await page.setInputFiles("input[type=file]", upload);
  await page.waitForFunction(isDrawn);
  const millis = await page.evaluate(async () => {
    await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now();
  });
  await page.close();
  return millis;
}

async function main() {
  const [page, folded, runs] = process.argv.slice(2);
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
  });
  const peer = require.resolve("speedscope/dist/release/index.html");
  const profile = `${folded}.speedscope.json`;
  fs.writeFileSync(profile, inSpeedscopeFormat(fs.readFileSync(folded, "utf8")));
  const isOursDrawn = () => document.querySelector("#page[aria-busy=false]") !== null;
  const isPeerDrawn = () =>
    document.title.startsWith("stacks") && document.querySelectorAll("canvas").length > 1;
  let [ours, theirs] = [Infinity, Infinity];
  for (let run = 0; run < Number(runs); run++) {
    ours = Math.min(ours, await time(browser, page, isOursDrawn));
    theirs = Math.min(theirs, await time(browser, peer, isPeerDrawn, profile));
  }
  await browser.close();
  console.log(ours, theirs);
}

main();
