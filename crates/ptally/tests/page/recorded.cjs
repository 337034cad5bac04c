// Real recordings of targets/session_cache.c, whose constants give the figures expected here.

const assert = require("node:assert/strict");
const { onPage } = require("./browser.cjs");

const LEAKED = 40 * 500 * 600;

onPage("exact.html", "the leak is exact, and leads to its line", async (report) => {
  await report.click("#to-end");
  await report.click("[data-metric=live]");
  await report.choose(
    "#stacks-thread",
    (await report.texts("#stacks-thread option")).findIndex((name) => name.startsWith("audit")),
  );
  assert.equal(await report.total(), LEAKED);
  assert.match(await report.text("#source .hot"), /malloc\(AUDIT_RECORD\)/);
});

onPage("exact.html", "the sessions pin the pages that the buffers left", async (report) => {
  await report.click("#to-end");
  await report.click("[data-metric=pinned]");
  assert.equal((await report.texts("#functions tbody code"))[0], "open_session");
  const tiles = await (
    await report.find("#tiles span")
  ).evaluateAll((all) => all.map((tile) => tile.getAttribute("title")));
  // The buffers had 73 of the heap's 112 MiB, and sessions keep under 3% of their pages.
  const pinned = tiles.filter((title) => /about 9\d% pinned/.test(title ?? ""));
  assert.ok(
    pinned.length > 0.6 * tiles.length && pinned.length < 0.8 * tiles.length,
    `${pinned.length} of ${tiles.length}`,
  );
});

onPage("sampled.html", "sampled figures carry the error that theory gives", async (report) => {
  await report.click("#to-end");
  await report.click("[data-metric=live]");
  await report.type("#search", "append_record");
  const [, error] = /± ([\d.]+) KiB/.exec(await report.text("#functions tbody tr")) ?? [];
  const [, interval] = /sampled every ([\d.]+) KiB/.exec(await report.text("#facts")) ?? [];
  const expected = Math.sqrt((LEAKED / 1024) * Number(interval));
  assert.ok(Math.abs(Number(error) / expected - 1) < 0.2, `${error} KiB against ${expected}`);
});

onPage("toy.html", "the owners of targets/toy_runtime.c are a tree", async (report) => {
  await report.click("#to-end");
  const bytes = async (/** @type {string} */ path) =>
    (await report.find(`[data-owner="${path}"] .number`)).getAttribute("title");
  assert.equal(await bytes("js/self-hosted"), "40,000 bytes");
  assert.equal(await bytes("parser"), "64,000 bytes");
  assert.match(await report.text("#owner-notes"), /Nobody claimed 20.5 KiB from lose_blocks/);
  await report.click("[data-owner=parser]");
  assert.equal(await (await report.find('[data-owner="parser/nodes"]')).isVisible(), false);
});

onPage(
  "tree.html",
  "processes are listed by size, and stubs before exec are not",
  async (report) => {
    const [first, ...rest] = await report.texts("#process option");
    assert.match(first, /^1\d\d.\d MiB · session_cache --a-flag · pid \d+$/);
    assert.deepEqual(rest.map((text) => text.split(" ")[3]).sort(), ["bash", "toy"]);
  },
);
