// Diffs of `server` in fixture.rs: a.ptally leaks 16 MiB, and b.ptally 48 MiB.

const assert = require("node:assert/strict");
const { MIB, onPage } = require("./browser.cjs");

onPage("runs.html", "two runs differ by their leak", async (report) => {
  assert.equal(await report.text("h1"), "RSS grew by 32.0 MiB, from 76.0 MiB to 108.0 MiB");
  assert.match(await report.text("#findings"), /\+32.0 MiB of live heap .* leak/);
  assert.equal(await report.row("heap"), "heap 88.0 MiB +32.0 MiB");
  assert.equal(await report.total(), 32 * MIB);
  assert.match(await report.text("#stacks-caption"), /in 1 stack, from 27.0 MiB to 59.0 MiB/);
  await report.click("[data-metric=cpu]");
  assert.equal(await report.total(), 0);
});

onPage("moments.html", "growth and shrinkage do not hide each other", async (report) => {
  assert.deepEqual((await report.texts("#functions tbody tr")).slice(0, 2), [
    "load −30.0 MiB −30.0 MiB",
    "leak +4.0 MiB +4.0 MiB",
  ]);
  await report.focus("#flame");
  await report.press("ArrowDown", "ArrowDown");
  assert.match(await report.text("#flame-status"), /^−30.0 MiB · 88.2% of all change .* load$/);
});

onPage("ledgers.html", "saved ledgers have rows and no stacks", async (report) => {
  assert.match(await report.text("h1"), /^RSS shrank by 32.0 MiB/);
  assert.ok(!(await report.sections()).includes("Stacks"));
  assert.match(await report.text("#row"), /^heap\/live\/requested .* −32.0 MiB from 58.0 MiB/);
});
