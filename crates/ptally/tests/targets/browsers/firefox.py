"""Shows a page in a headless Firefox, and holds its processes still beside their own reports.

Usage: firefox.py PAGE. Prints a line of JSON: for each process its kind, its pid and the figures
of its about:memory. Firefox ends when standard input does.
"""

import collections
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from ask_firefox import started

# The whole report is long, and keeping it would change the heap.
REPORT = """
const [done] = arguments;
const manager = Cc["@mozilla.org/memory-reporter-manager;1"].getService(Ci.nsIMemoryReporterManager);
const reports = [];
const take = (process, path, kind, units, amount) => {
  if (/^(heap-allocated|js-main-runtime-gc-heap-committed)/.test(path)) {
    reports.push([process, path, amount]);
  }
};
const minimize = true;
manager.getReportsExtended(take, null, () => done(reports), null, false, minimize, "");
"""


def processes(reports: list[Any], parent: int) -> list[Any]:
    figures: dict[str, Any] = collections.defaultdict(collections.Counter)
    for process, path, amount in reports:
        figures[process or f"parent (pid {parent})"][path] += amount
    return [
        {"kind": kind, "pid": int(pid), "figures": figures[name]}
        for name in figures
        for kind, pid in re.findall(r"^(\w+).*\(pid (\d+)", name)
    ]


def main(page: str) -> None:
    with started() as (remote, parent):
        remote.call("WebDriver:Navigate", url=Path(page).resolve().as_uri())
        remote.call("Marionette:SetContext", value="chrome")
        reports = remote.call("WebDriver:ExecuteAsyncScript", script=REPORT, args=[])
        os.killpg(parent, signal.SIGSTOP)
        print(json.dumps(processes(reports, parent)), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
