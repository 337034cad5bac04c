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
  assert.equal((await report.texts("#functions tbody code"))[0], "take_byte");
  assert.match(await report.text("#source .place"), /take_byte.*waits\.c/s);
});

onPage("waits.html", "the source opens on the line of the answer's wait", async (report) => {
  const name = await report.text("#source .place code");
  assert.match(name, /^in_(contended|file)$/);
  const line = await report.text("#source tr.hot td:nth-child(2)");
  assert.ok((await report.text("body")).includes(`waits.c:${line} ${name}`));
  assert.equal(await report.text("#functions tr[aria-current=true] code"), name);
});
