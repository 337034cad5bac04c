// A real recording of targets/waits/waits.c, in which each thread waits in one way.

const assert = require("node:assert/strict");
const { onPage } = require("./browser.cjs");

onPage("waits.html", "a thread's lane shows its wait, and leads to its stacks", async (report) => {
  assert.deepEqual(await report.sections(), ["Threads over time", "Stacks"]);
  assert.match(await report.text("#headline"), /waited .* for a lock$/);
  const lane = (await report.find("#lanes tr")).filter({ hasText: "in_receive" });
  assert.equal(await lane.locator("[data-state=socket]").count(), 1);
  assert.equal(await lane.locator("[data-state=lock]").count(), 0);
  const all = await report.total();
  await lane.locator("button").click();
  assert.ok((await report.total()) < all / 4);
  assert.equal((await report.texts("#functions tbody code"))[0], "[socket]");
});
