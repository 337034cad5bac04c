// Opens files in speedscope in Chromium, has it save each in its own format, and prints a line of
// JSON for each: the total weight of every leaf function.
// Usage: node speedscope.cjs FILE...

const fs = require("node:fs");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const PATIENCE_MS = 120_000;

async function weightsByLeaf(browser, file) {
  const page = await browser.newPage({ offline: true });
  page.setDefaultTimeout(PATIENCE_MS);
  await page.goto(pathToFileURL(require.resolve("speedscope/dist/release/index.html")).href);
  await page.setInputFiles("input[type=file]", file);
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    page.getByText("Export").click(),
  ]);
  const { shared, profiles } = JSON.parse(fs.readFileSync(await download.path(), "utf8"));
  const weights = {};
  const open = [];
  let last = 0;
  for (const { type, frame, at } of profiles[0].events) {
    const leaf = shared.frames[open.at(-1)]?.name;
    if (leaf) weights[leaf] = (weights[leaf] ?? 0) + at - last;
    last = at;
    if (type === "O") open.push(frame);
    else open.pop();
  }
  return weights;
}

async function main() {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
  });
  try {
    for (const file of process.argv.slice(2)) {
      console.log(JSON.stringify(await weightsByLeaf(browser, file)));
    }
  } finally {
    await browser.close();
  }
}

main();
