"""The ledger against the kernel's own figures, under settings that a whole machine must have."""

import json
import os
import signal
import time
from glob import glob
from pathlib import Path

import support
from support import (
    ALL,
    BARE,
    KIB,
    MIB,
    PAGE,
    RECORD,
    Json,
    Program,
    explain,
    figure,
    near,
    new_cgroup,
    output,
    setting,
    totals,
    trial,
    under,
    unknown,
)

THP = "/sys/kernel/mm/transparent_hugepage"
LIBRARIES = {
    "jemalloc": "/usr/lib/*/libjemalloc.so.2",
    "mimalloc": "/usr/lib/*/libmimalloc.so.2",
    "tcmalloc": "/usr/lib/*/libtcmalloc_minimal.so.4",
}
# The blocks of libc and libstdc++ themselves.
OTHER_BLOCKS = 100 * KIB


def listed_heap(allocator: str, cgroup: Path | None = None) -> Program:
    preload = [] if allocator == "glibc" else [f"LD_PRELOAD={glob(LIBRARIES[allocator])[0]}"]
    return Program("env", *preload, "listed_heap", cgroup=cgroup)


def resident_live_bytes(program: Program) -> int:
    """The bytes of the blocks that the program has listed, on the pages that the kernel has present."""
    by_page: dict[int, int] = {}
    for start, size in json.loads(program.greeting):
        for page in range(start // PAGE, (start + size - 1) // PAGE + 1):
            by_page[page] = by_page.get(page, 0) + min(start + size, (page + 1) * PAGE) - max(start, page * PAGE)
    with open(f"/proc/{program.pid}/pagemap", "rb") as table:
        return sum(size for page, size in by_page.items() if os.pread(table.fileno(), 8, 8 * page)[7] & 0x80)


def kernels(program: Program, name: str) -> int:
    return figure(f"/proc/{program.pid}/smaps_rollup", name)


def checked_ledger(program: Program) -> Json:
    threads = list(Path(f"/proc/{program.pid}/task").glob("*/stat"))
    support.eventually("it waits", lambda: all(") S " in stat.read_text() for stat in threads))
    before = [kernels(program, name) for name in ("Rss", "Swap", "AnonHugePages")]
    ledger = explain(program.pid)
    assert [ledger["rss"], ledger["swapped"], ledger["huge"]] == before, (ledger["rss"], before)
    assert [kernels(program, name) for name in ("Rss", "Swap")] == before[:2], "reading it moved pages"
    return ledger


@trial(BARE, "glibc", "jemalloc", "mimalloc", "tcmalloc")
def ledger(allocator: str) -> None:
    setting(f"{THP}/enabled", "always")
    program = listed_heap(allocator)
    ledger = checked_ledger(program)
    assert allocator in ledger["heaps"][0]["allocator"], ledger
    near(under(ledger, "heap/live"), resident_live_bytes(program), OTHER_BLOCKS)
    assert unknown(ledger) < ledger["rss"] / 50, (ledger["unexplained_ranges"], ledger["notes"])


@trial(["x86-64"], "jemalloc", "mimalloc", "tcmalloc")
@trial(ALL, "glibc", short=True)
def swap(allocator: str) -> None:
    """The kernel picks the pages. It begins with the oldest, which hold the allocator's own tables."""
    setting(f"{THP}/enabled", "never")
    output("mkswap", "/dev/vdc")
    output("swapon", "/dev/vdc")
    support.afterwards.callback(output, "swapoff", "/dev/vdc")
    cgroup = new_cgroup({})
    program = listed_heap(allocator, cgroup)
    while kernels(program, "Swap") < MIB:
        (cgroup / "memory.reclaim").write_text("256K")
    ledger, truth = checked_ledger(program), resident_live_bytes(program)
    live, lost = under(ledger, "heap/live"), unknown(ledger)
    print(f"{ledger['swapped']} in swap: {live} of {truth} live bytes found, {lost} unknown")
    # glibc's records are in its blocks. One page of the others' describes up to 3 MiB, or a thread's cache.
    most_lost, in_caches = (ledger["swapped"] / 2, 0) if allocator == "glibc" else (truth / 2, MIB)
    assert lost <= most_lost, ledger["notes"]
    assert truth - lost <= live <= truth + OTHER_BLOCKS + in_caches


@trial(BARE)
def huge_pages() -> None:
    setting(f"{THP}/enabled", "always")
    huge = int(Path(f"{THP}/hpage_pmd_size").read_text())
    ledger = checked_ledger(Program("huge_pages", "sparse", huge))
    assert ledger["huge"] == 4 * huge
    [finding] = [finding for finding in ledger["findings"] if finding["kind"] == "huge-pages"]
    assert "write `madvise`" in finding["remedy"], finding
    Path(f"{THP}/enabled").write_text("madvise")
    near(ledger["anonymous"] - kernels(Program("huge_pages", "sparse", huge), "Anonymous"), finding["saves"], huge / 4)


@trial(ALL)
def hugetlb() -> None:
    setting("/proc/sys/vm/nr_hugepages", 4)
    huge = figure("/proc/meminfo", "Hugepagesize")
    program = Program("huge_pages", "hugetlb", huge)
    ledger = checked_ledger(program)
    assert ledger["hugetlb"] == kernels(program, "Private_Hugetlb") == 4 * huge
    assert unknown(ledger) < 16 * PAGE, ledger["unexplained_ranges"]


@trial(["x86-64"])
def sanitizer() -> None:
    """Its shadow is 14 TiB, and this kernel has no PAGEMAP_SCAN."""
    program, start = Program("sanitized", "wait"), time.monotonic()
    ledger = checked_ledger(program)
    # This clock counts instructions. Reading an entry for every page takes it minutes.
    assert time.monotonic() - start < 5
    assert any("PAGEMAP_SCAN" in note for note in ledger["notes"]), ledger["notes"]


@trial(ALL)
def charge() -> None:
    cgroup = new_cgroup({"memory.max": 200 * MIB})
    program = Program("grows_on_cue", cgroup=cgroup)
    bridge = explain("--cgroup", cgroup)["cgroup"]
    assert bridge["limit"] == 200 * MIB
    near(bridge["charge"], int((cgroup / "memory.current").read_text()), 128 * PAGE)
    assert kernels(program, "Rss") + sum(term["bytes"] for term in bridge["terms"]) == bridge["charge"], bridge
    assert all(term["name"] != "unexplained" for term in bridge["terms"]), bridge


@trial(ALL, short=True)
def group_oom() -> None:
    """ptally dies with the program, and its recording still tells why, and what grew."""
    cgroup = new_cgroup({"memory.max": 160 * MIB, "memory.oom.group": 1})
    program, steps = Program(*RECORD, "grows_on_cue", cgroup=cgroup), 0
    while program.greeting:
        if int((cgroup / "memory.current").read_text()) > 130 * MIB:
            time.sleep(1.5)
        program.greeting, steps = program.ask(), steps + 1
    assert program.finish() == -signal.SIGKILL
    assert figure(cgroup / "memory.events", "oom_group_kill") == 1
    report = " ".join(output("ptally", "report", "out.ptally").split())
    assert "out of memory" in report and "a memory limit of 160.0 MiB" in report, report
    # It died in the step after the last whole one.
    near(totals("live", "main")[0], (steps + 0.5) * 16 * MIB, 16 * MIB)


@trial(BARE)
def own_pages() -> None:
    """The agent's mappings are the profiler's to the end of their pages, whatever size those have."""
    bare = explain(Program("manual_server", "wait").pid)
    assert Program(*RECORD, "manual_server", "wait").finish() == 0
    recorded = explain("out.ptally")
    assert under(recorded, "profiler") > 0
    # For its record of the agent, the loader's own allocator may map two more pages.
    assert unknown(recorded) - unknown(bare) in (0, PAGE, 2 * PAGE), recorded["unexplained_ranges"]
