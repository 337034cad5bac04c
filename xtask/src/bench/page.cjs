// Times a report page, and speedscope on the same stacks, in Chromium.
// usage: node page.cjs PAGE FOLDED RUNS
// Prints the milliseconds of each one's best run, from navigation to the first painted flame graph.

const fs = require("node:fs");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const PATIENCE_MS = 300_000;

/**
 * The address at which speedscope shows a file, as its own command line arranges it.
 * @param {string} folded
 */
function speedscopeAddress(folded) {
  const script = `${fs.realpathSync(folded)}.js`;
  const content = fs.readFileSync(folded).toString("base64");
  fs.writeFileSync(script, `speedscope.loadFileFromBase64("stacks.txt", "${content}")`);
  return `${pathToFileURL(require.resolve("speedscope/dist/release/index.html"))}#localProfilePath=${script}`;
}

/**
 * @param {import("playwright-core").Browser} browser
 * @param {string} address
 * @param {() => boolean} isDrawn
 */
async function time(browser, address, isDrawn) {
  const page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE_MS);
  await page.goto(address, { waitUntil: "commit" });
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
  const peer = speedscopeAddress(folded);
  const isOursDrawn = () => document.querySelector("#page[aria-busy=false]") !== null;
  const isPeerDrawn = () =>
    document.title.startsWith("stacks.txt") && document.querySelectorAll("canvas").length > 1;
  let [ours, theirs] = [Infinity, Infinity];
  for (let run = 0; run < Number(runs); run++) {
    ours = Math.min(ours, await time(browser, pathToFileURL(page).href, isOursDrawn));
    theirs = Math.min(theirs, await time(browser, peer, isPeerDrawn));
  }
  await browser.close();
  console.log(ours, theirs);
}

main();
