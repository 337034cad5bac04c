// The owner tree: whose the allocated bytes are, by the program's own account.

import { byId, fill, html, sentence } from "./dom.js";
import { count, size } from "./format.js";
import { at, follow, head, nearestLedger, peakLedger, readLedger, state } from "./state.js";

/** A tree of more leaves than this starts with its branches closed. */
const MOST_OPEN_OWNERS = 60;
const CULPRIT_FRAMES = 4;

/** @param {OwnerRow[]} rows */
function ownedBytes(rows) {
  return rows.reduce((sum, row) => sum + row.bytes, 0);
}

/**
 * @param {OwnerRow[]} rows Leaves whose paths have their first `depth` names in common.
 * @param {number} depth
 * @param {boolean} isOpen
 * @returns {HTMLElement[]} The largest first.
 */
function ownerBranches(rows, depth, isOpen) {
  const groups = [...Map.groupBy(rows, (row) => row.path.split("/")[depth])];
  groups.sort(([, a], [, b]) => ownedBytes(b) - ownedBytes(a));
  return groups.map(([name, group]) => {
    const below = group.filter((row) => row.path.split("/").length > depth + 1);
    const isLeaf = below.length === 0;
    const bytes = ownedBytes(group);
    const line = html(
      isLeaf ? "div" : "summary",
      { class: "owner", "data-owner": group[0].path.split("/", depth + 1).join("/") },
      html("span", { class: "number", title: `${count(bytes)} bytes` }, size(bytes)),
      html("code", {}, name.replaceAll("\\", "/")),
      isLeaf && group.some((row) => row.how !== "counted") && " (estimated)",
      isLeaf && html("span", { class: "quiet" }, ` ${group[0].description ?? ""}`),
    );
    if (isLeaf) return line;
    return html(
      "details",
      { open: isOpen || undefined },
      line,
      ...ownerBranches(below, depth + 1, isOpen),
    );
  });
}

/** The selected moment's ledger if it has owners, and otherwise the peak's. */
async function ledgerWithOwners() {
  const process = head.processes[state.process];
  const peak = peakLedger(process);
  for (const time of [state.to, peak?.time ?? state.to]) {
    const point = nearestLedger(process, time, "ledger");
    const owners = point && (await readLedger(point)).ledger.owners;
    if (point && owners) return { point, owners };
  }
  return undefined;
}

async function drawOwners() {
  const found = await ledgerWithOwners();
  byId("owners").hidden = !found;
  if (!found) return;
  const { rows, problems, unclaimed = [] } = found.owners;
  byId("owners-caption").textContent =
    `Allocated bytes, resident or not, ${at(found.point.time)}: ${size(ownedBytes(rows))}.`;
  fill(byId("owner-tree"), ownerBranches(rows, 0, rows.length <= MOST_OPEN_OWNERS));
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
