// The page of `cut_short` in fixture.rs: `server`, with a peak and CPU samples between its snapshots.

const assert = require("node:assert/strict");
const { onPage } = require("./browser.cjs");

const PAGE = "cut-short.html";

onPage(PAGE, "it says first that it is unfinished, and why", async (report) => {
  const [first, second] = await report.texts("#answer > :first-child li");
  assert.match(first, /^The recording is unfinished/);
  assert.match(second, /most likely out of memory.* limit of 512.0 MiB/);
});

onPage(PAGE, "the peak is the kernel's", async (report) => {
  assert.equal(await report.text("h1"), "server (pid 100) peaked at 416.0 MiB or more");
  assert.match(await report.text("#summary"), /^At 2.00 s .* held 90.0 MiB/);
  assert.match((await (await report.find("#chart")).textContent()) ?? "", /Peak RSS 416.0\sMiB/);
  assert.equal(await report.text("#selection"), "Largest ledger, at 2.00 s");
});

onPage(PAGE, "CPU samples lie where they were taken", async (report) => {
  await report.click("[data-metric=cpu]");
  assert.equal(await report.total(), 400);
  await report.focus("#chart");
  await report.press("Shift+ArrowRight");
  assert.equal(await report.text("#selection"), "2.00 s to 3.00 s");
  assert.equal(await report.total(), 150, "50 of those stored at 4 s were taken at 2.5 s");
});
