// The page of `server` in fixture.rs, whose table gives the figures expected here.

const assert = require("node:assert/strict");
const { readFileSync } = require("node:fs");
const { MIB, onPage } = require("./browser.cjs");

const PAGE = "server.html";
const HOSTILE = String.raw`</script><img src=x onerror="document.title='run'"><!--\x1b[2J\u{202e}&amp;`;

onPage(PAGE, "opens on the answer, at the peak", async (report) => {
  assert.equal(await report.text("h1"), "server (pid 100) peaked at 90.0 MiB or more");
  // The guess counts as unexplained: (5 + 1) / 90.
  assert.match(await report.text("#facts li"), /^6.7% unexplained$/m);
  // The terminal's verdict and findings, in its order.
  const printed = readFileSync("server.txt", "utf8");
  assert.ok(printed.includes(`${await report.text("h1")}: ${await report.text("#summary")}\n`));
  const [answer, end] = printed
    .split(/^Ledger at 4.*$/m)
    .map((text) =>
      [...text.matchAll(/^ +([\d.]+ MiB) {2}((?:is|kept) .*)$/gm)].map(
        ([, bytes, words]) => `${bytes} ${words}.`,
      ),
    );
  const cards = await report.texts("#findings li > :first-child");
  assert.deepEqual(
    [answer[0], ...cards.slice(0, answer.length)],
    ["2.0 MiB is free but pinned.", ...answer],
  );
  assert.equal(await report.text("#ledger-findings"), "");
  assert.equal(await report.text("#selection"), "Peak, at 2.00 s");
  assert.equal(await report.total(), 68 * MIB);
  assert.deepEqual(await report.sections(), [
    "RSS over time",
    "Ledger",
    "Stacks",
    "Heap pages",
    "Map",
  ]);
  await report.click("#to-end");
  assert.deepEqual(await report.texts("#ledger-findings li > :first-child"), end);
});

onPage(PAGE, "a moment drives the ledger, the stacks, the pages and the map", async (report) => {
  await report.focus("#chart");
  await report.press("ArrowRight");
  assert.equal(await report.text("#selection"), "At 3.00 s");
  assert.equal(await report.row("heap"), "heap 52.0 MiB 72.2%");
  assert.equal(await report.total(), 42 * MIB);
  assert.equal((await report.texts("#tiles span")).length, 3);
  assert.match(await report.text("#regions tbody tr"), /^malloc arena 52.0 MiB/);
  await report.click("[data-metric=pinned]");
  assert.equal(await report.total(), 10 * MIB);
  await report.click("[data-metric=live]");
  await report.type("#scrubber", "1");
  assert.equal(await report.total(), 44 * MIB, "the stacks are those of the headline's process");
  await report.choose("#stacks-process", "All processes");
  assert.equal(await report.total(), 45 * MIB, "the child still runs");
  await report.click("#to-end");
  assert.equal(await report.total(), 27 * MIB, "the end has what the child never freed");
});

onPage(PAGE, "a dragged range shows what changed in it", async (report) => {
  const plot = await (await report.find("#chart .grid")).first().boundingBox();
  assert.ok(plot);
  const { mouse } = report.page;
  await mouse.move(plot.x + plot.width / 2, plot.y - 20);
  await mouse.down();
  await mouse.move(plot.x + plot.width * 0.75, plot.y - 20);
  await mouse.up();
  assert.equal(await report.text("#selection"), "2.00 s to 3.00 s");
  assert.equal(await report.row("heap"), "heap 52.0 MiB −18.0 MiB");
  assert.equal(await report.total(), -26 * MIB);
  assert.match(await report.text("#stacks-caption"), /4.0 MiB more .* 30.0 MiB less/);
  await report.focus("#chart");
  await report.press("Shift+End");
  for (const [metric, total] of Object.entries({
    allocated: 8 * MIB,
    pinned: 28 * MIB,
    cpu: 200,
  })) {
    await report.click(`[data-metric=${metric}]`);
    assert.equal(await report.total(), total, metric);
  }
});

onPage(PAGE, "rows explain themselves and say how they are known", async (report) => {
  assert.equal(await report.row("mmap/pool"), "mmap/pool guessed 5.0 MiB 5.6%");
  await report.focus("#tree [tabindex='0']");
  assert.match(await report.text("#row"), /^heap\/live\/requested 68.0 MiB .* estimated/);
  await report.press("ArrowDown");
  assert.match(
    await report.text("#row"),
    /^heap\/free\/fragmented .* No purge .* What to do .* pool/,
  );
  await report.press("ArrowLeft", "ArrowLeft");
  assert.equal(await report.row("heap/free/fragmented"), "");
  await report.press("ArrowRight", "ArrowRight", "ArrowDown");
  await report.click("#row button");
  assert.deepEqual(await report.texts("#metrics [aria-pressed=true]"), ["Pinned"]);
});

onPage(PAGE, "the flame graph zooms and inverts by keyboard", async (report) => {
  const whole = await report.picture();
  await report.focus("#flame");
  await report.press("ArrowDown", "ArrowDown", "ArrowRight");
  assert.equal(await report.text("#flame-status"), "28.0 MiB · 41.2% · 3 blocks · serve");
  await report.press("Enter", "ArrowDown", "ArrowDown");
  assert.match(
    await report.text("#flame-status"),
    /^20.0 MiB .* reserve$/,
    "inlined calls are frames",
  );
  await report.press("Escape");
  assert.equal(await report.picture(), whole);
  await report.click("#invert");
  await report.focus("#flame");
  await report.press("ArrowDown", "ArrowRight", "ArrowDown");
  assert.match(await report.text("#flame-status"), /^20.0 MiB .* parse$/);
});

onPage(PAGE, "a click zooms, and the zoom outlasts a change of moment", async (report) => {
  const canvas = await report.find("#flame-canvas");
  const width = await canvas.evaluate((element) => element.clientWidth);
  await canvas.click({ position: { x: width * 0.8, y: 50 } });
  // Under `serve`, the left edge is now `parse`. Unzoomed, nothing is there.
  await canvas.hover({ position: { x: 5, y: 70 } });
  assert.match(await report.text("#flame-status"), /parse$/);
  await report.click("#to-end");
  assert.match(await report.text("#flame-status"), /^16.0 MiB .* serve$/);
  await report.click("#unzoom");
  assert.match(await report.text("#flame-status"), /^26.0 MiB .* all$/);
});

onPage(PAGE, "search marks, sums and filters", async (report) => {
  const plain = await report.picture();
  await report.press("/", "E", "r", "v");
  assert.equal(
    await report.text("#matched"),
    "28.0 MiB matches (41.2%)",
    "serve and reserve overlap",
  );
  assert.notEqual(await report.picture(), plain);
  await report.type("#search", "^l(oad|eak)$");
  assert.deepEqual(await report.texts("#functions tbody code"), ["load", "leak"]);
  for (const name of ["operator[", "[kernel]"]) {
    await report.type("#search", name);
    assert.equal(await report.text("#matched"), "0 B matches (0.0%)", name);
  }
});

onPage(PAGE, "filters narrow the stacks to a process or to threads", async (report) => {
  await report.choose("#stacks-thread", "worker (2 threads)");
  assert.equal(await report.total(), 28 * MIB);
  await report.choose("#stacks-thread", "worker (103)");
  assert.equal(await report.total(), 8 * MIB);
  await report.choose("#stacks-process", 2);
  assert.equal(await report.total(), MIB, "the child's own peak");
});

onPage(
  PAGE,
  "the top table sorts, counts recursion once, and leads to source lines",
  async (report) => {
    await report.focus("#functions [tabindex='0']");
    await report.press("ArrowDown", "ArrowDown");
    assert.deepEqual(await report.texts("#source .hot"), ["8.0 MiB 14 text_of_line(14) < 1;"]);
    assert.equal((await report.texts("#source tr")).length, 5);
    await report.click("#sort-total");
    assert.equal((await report.texts("#functions tbody tr"))[0], "main – 68.0 MiB 100.0%");
    await report.click("[data-metric=cpu]");
    assert.match(await report.text("#functions"), /walk 400 400 ± 20 100.0%/);
  },
);

onPage(PAGE, "reload, a copied link and Back keep the view", async (report) => {
  const { page } = report;
  const view = async () => [
    await report.texts("#selection, #row code:first-child, #matched, [aria-pressed=true]"),
    await (await report.find("#search")).inputValue(),
    await (await report.find("#stacks-thread")).inputValue(),
    await report.total(),
    await report.text("#flame-status"),
  ];
  const opening = await view();
  await report.click("#to-end");
  const atEnd = await view();
  await report.click('[data-path="mmap/pool"]');
  await report.choose("#stacks-thread", "worker (2 threads)");
  await report.type("#search", "a&b=#%");
  await report.click("#invert");
  await report.focus("#flame");
  await report.press("ArrowDown", "Enter");
  const [chosen, link] = [await view(), page.url()];
  assert.match(String(chosen.at(-1)), /leak$/);
  await page.reload();
  assert.deepEqual(await view(), chosen);
  for (let steps = 0; steps < 5; steps++) await page.goBack();
  assert.deepEqual(await view(), atEnd);
  await page.goBack();
  assert.deepEqual(await view(), opening);
  await page.goto(link);
  assert.deepEqual(await view(), chosen);
  await page.goto(link.replace(/#.*/, "#process=9&metric=x&to=y&stacksProcess=-4&section=%00"));
  assert.deepEqual(await view(), opening, "what this page cannot show is passed over");
});

onPage(PAGE, "showing a row's stacks clears an old search", async (report) => {
  await report.type("#search", "load");
  await report.click("#row button");
  assert.equal(await (await report.find("#search")).inputValue(), "");
  assert.ok((await report.texts("#functions tbody code")).includes("leak"));
});

onPage(PAGE, "the map finds an address that no double can hold", async (report) => {
  await report.click("#map-order");
  await report.type("#map-filter", "0xffff000000dfffff");
  assert.match(
    await report.text("#regions tbody tr"),
    /^ffff000000000000-ffff000000e00000 rw- code/,
  );
  await report.type("#map-filter", "0xffff000000e00000");
  assert.equal(await report.text("#regions"), "No region matches.");
});

onPage(PAGE, "markup and terminal escapes stay text", async (report) => {
  await report.choose("#stacks-process", "All processes");
  assert.ok((await report.text("#stacks-thread")).includes(HOSTILE));
  await report.choose("#process", 1);
  const places = [
    "h1",
    "#command",
    "#findings",
    "#process",
    "#sums",
    "#functions",
    "#source",
    "#regions",
    "#notes",
  ];
  for (const place of places) assert.ok((await report.text(place)).includes(HOSTILE), place);
  assert.ok((await report.text("#tree")).includes(HOSTILE.replace("/", "\\")));
  assert.equal(await (await report.find("img")).count(), 0);
  assert.ok((await report.page.title()).startsWith(HOSTILE));
});

onPage(
  PAGE,
  "the theme follows the system until it is switched",
  async (report) => {
    const background = async () =>
      (await report.find("body")).evaluate((body) => getComputedStyle(body).backgroundColor);
    const flame = await report.picture();
    assert.match(await background(), /^rgb\(\d\d, \d\d, \d\d\)$/);
    await report.press("Tab", "Enter");
    assert.match(await background(), /^rgb\(2\d\d, 2\d\d, 2\d\d\)$/);
    assert.notEqual(await report.picture(), flame);
  },
  { colorScheme: "dark" },
);

for (const width of [320, 390]) {
  onPage(
    PAGE,
    `a screen of ${width} pixels needs no scrolling sideways`,
    async (report) => {
      assert.equal(await (await report.find("html")).evaluate((root) => root.scrollWidth), width);
    },
    { viewport: { width, height: 700 } },
  );
}
