// 100,000 stacks of 1 to 100,000 bytes, and one of 1 TiB that is 5,000 frames deep.

const assert = require("node:assert/strict");
const { onPage } = require("./browser.cjs");

onPage("large.html", "no stack and no byte is left out", async (report) => {
  assert.equal(await report.total(), (100_000 * 100_001) / 2 + 2 ** 40);
  assert.match(await report.text("#stacks-caption"), /in 100,001 stacks/);
  await (await report.find("#flame")).evaluate((view) => view.scrollTo(0, view.scrollHeight));
  await (await report.find("#flame")).hover({ position: { x: 10, y: 10 } });
  assert.match(await report.text("#flame-status"), /^1.0 TiB .* recurse$/);
  await report.click("#invert");
  await report.type("#search", "step_");
  assert.match(await report.text("#matched"), /^4.7 GiB matches/);
});
