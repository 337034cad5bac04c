// The owner tree: whose the allocated bytes are, by the program's own account.

import { byId, fill, html, sentence } from "./dom.js";
import { count, size } from "./format.js";
import { at, follow, head, nearestLedger, peakLedger, readLedger, state } from "./state.js";

/** A tree of more leaves than this starts with its branches closed. */
const MOST_OPEN_OWNERS = 60;
const CULPRIT_FRAMES = 4;

/**
 * @param {OwnerRow} row
 * @returns {number}
 */
function leafCount({ children }) {
  return children.reduce((sum, child) => sum + leafCount(child), 0) || 1;
}

/**
 * @param {OwnerRow} parent
 * @param {(row: OwnerRow) => boolean} isOpen
 * @returns {HTMLElement[]}
 */
export function ownerBranches(parent, isOpen) {
  return parent.children.map((row) => {
    const isLeaf = row.children.length === 0;
    const line = html(
      isLeaf ? "div" : "summary",
      { class: "owner", "data-owner": row.path },
      html("span", { class: "number", title: `${count(row.bytes)} bytes` }, size(row.bytes)),
      html("code", {}, row.name.replaceAll("\\", "/")),
      isLeaf && row.how !== "counted" && " (estimated)",
      isLeaf && html("span", { class: "quiet" }, ` ${row.description ?? ""}`),
    );
    if (isLeaf) return line;
    return html("details", { open: isOpen(row) || undefined }, line, ...ownerBranches(row, isOpen));
  });
}

/** The selected moment's ledger if it has owners, and otherwise the peak's. */
async function ledgerWithOwners() {
  const process = head.processes[state.process];
  const peak = peakLedger(process);
  for (const time of [state.to, peak?.time ?? state.to]) {
    const point = nearestLedger(process, time, "ledger");
    const part = point && (await readLedger(point));
    const [owners, tree] = [part?.ledger.owners, part?.ownerTree];
    if (point && owners && tree) return { point, owners, tree };
  }
  return undefined;
}

async function drawOwners() {
  const found = await ledgerWithOwners();
  byId("owners").hidden = !found;
  if (!found) return;
  const { tree, owners } = found;
  const { problems, unclaimed = [] } = owners;
  byId("owners-caption").textContent =
    `Allocated bytes, resident or not, ${at(found.point.time)}: ${size(tree.bytes)}.`;
  const isOpen = leafCount(tree) <= MOST_OPEN_OWNERS;
  fill(
    byId("owner-tree"),
    ownerBranches(tree, () => isOpen),
  );
  fill(byId("owner-notes"), [
    ...problems.map((problem) => html("li", {}, ...sentence(problem))),
    ...unclaimed.map(({ bytes, stack }) =>
      html(
        "li",
        {},
        `Nobody claimed ${size(bytes)} from `,
        html("code", {}, stack.slice(0, CULPRIT_FRAMES).join(" ← ")),
      ),
    ),
  ]);
}

export function startOwners() {
  follow(["process", "to"], drawOwners);
}
