// The pages of `script` in fixture.rs.

const assert = require("node:assert/strict");
const { MIB, onPage } = require("./browser.cjs");

onPage("a.html", "the interpreter's frames are hidden until asked for", async (report) => {
  const rows = async () =>
    (await report.texts("#functions tbody tr")).map((row) => row.split(" ± ")[0]);
  assert.deepEqual((await rows()).sort(), [
    "<module> job.py – 20.0 MiB",
    "Py_Main python3.11 – 1.0 MiB 4.8%",
    "eval python3.11 1.0 MiB 1.0 MiB 4.8%",
    "load orders.py 10.0 MiB 10.0 MiB",
    "load users.py 10.0 MiB 10.0 MiB",
  ]);
  await report.click("#all-frames");
  assert.ok((await rows()).includes("eval python3.11 1.0 MiB 21.0 MiB"));
  assert.equal(await report.total(), 21 * MIB);
});

onPage("a.html", "reserved address space gets no card", async (report) => {
  assert.match(await report.text("#findings"), /\.py:3 load/);
  assert.doesNotMatch(await report.text("#findings"), /GiB|reserve/);
});

onPage("noise.html", "a change within its error gets no card", async (report) => {
  assert.equal(await report.total(), MIB);
  assert.equal(await report.text("#findings"), "");
});
