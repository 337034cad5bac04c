"""Keeps one object in eight, prints what the allocator says of itself, and waits."""

import json
import os
import re
import sys
import tempfile
import threading

MADE = 400_000
THREADS = 20


class Kept:
    """The class that the census must count."""

    def __init__(self, number: int) -> None:
        self.text = f"object number {number}"


def allocator_figure(report: str, name: str) -> int:
    """One line of the part of the report that is about pymalloc."""
    match = re.search(rf"{name}.*=\s*([\d,]+)", report)
    assert match, name
    return int(match.group(1).replace(",", ""))


def main() -> None:
    """Builds the heap and reports on it."""
    for _ in range(THREADS):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    kept = [Kept(number) for number in range(MADE)][::8]
    allocator_figure("warm = 1", "warm")
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
        sys._debugmallocstats()
        file.seek(0)
        report = file.read()
    truth = {"kept": len(kept)}
    if "allocated blocks" in report:
        truth["used"] = allocator_figure(report, "bytes in allocated blocks")
        truth["free_blocks"] = allocator_figure(report, "bytes in available blocks")
        truth["arenas"] = allocator_figure(report, "bytes/arena")
    print(json.dumps(truth), flush=True)
    sys.stdin.read()


main()
