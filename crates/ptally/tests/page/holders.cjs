// The saved holders of targets/holders/known.c, before and after its list grew.

const assert = require("node:assert/strict");
const { onPage } = require("./browser.cjs");

onPage("before.html", "the holders are a tree that opens on the largest", async (report) => {
  assert.ok((await report.sections()).includes("Holders"));
  const row = (/** @type {string} */ path) => `#holder-tree [data-owner="${path}"]`;
  assert.match(await report.text(row("globals/g_list/node")), /2.1 MiB.*g_list → 10,000 × node/);
  assert.ok(await (await report.find(row("globals/g_list/node/payload"))).isVisible());
  assert.match(
    await report.text("#holder-notes"),
    /shared by globals\/g_left and globals\/g_right/,
  );
});

onPage("grown.html", "a diff names the root that grew", async (report) => {
  assert.match((await report.texts("#holder-changes li"))[0], /^\+4.3 MiB globals\/g_list /);
});
