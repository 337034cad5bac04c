// The holders: what keeps the live blocks alive.

import { byId, changeOf, fill, html, sentence } from "./dom.js";
import { size } from "./format.js";
import { ownerBranches } from "./owners-panel.js";
import { follow, head, nearestLedger, readLedger, state } from "./state.js";

/** A row opens by itself from this share of the live bytes. */
const HOLDER_OPEN_FROM = 0.1;

async function drawHolders() {
  const point = nearestLedger(head.processes[state.process], state.to, "ledger");
  const holders = point && (await readLedger(point))?.holders;
  byId("holders").hidden = !holders;
  if (!holders) return;
  const { tree, notes } = holders;
  byId("holders-caption").textContent =
    `What keeps ${size(tree.bytes)} of live blocks alive, resident or not.`;
  fill(
    byId("holder-changes"),
    (head.holderChanges ?? []).map(({ root, before, after, trail }) =>
      html(
        "li",
        {},
        changeOf(after - before, "bytes"),
        " ",
        html("code", {}, root),
        trail && html("span", { class: "quiet" }, ` ${trail}`),
      ),
    ),
  );
  fill(
    byId("holder-tree"),
    ownerBranches(tree, (row) => row.bytes > tree.bytes * HOLDER_OPEN_FROM),
  );
  fill(
    byId("holder-notes"),
    notes.map((note) => html("li", {}, ...sentence(note))),
  );
}

export function startHolders() {
  follow(["process", "to"], drawHolders);
}
