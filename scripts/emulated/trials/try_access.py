"""A user without privileges, on kernels that restrict ptrace and perf events as distributions do."""

import subprocess

from support import (
    ALL,
    BARE,
    RECORD,
    USER,
    Program,
    assert_totals,
    eventually,
    explain,
    near,
    output,
    setting,
    sql,
    totals,
    trial,
)

YAMA = "/proc/sys/kernel/yama/ptrace_scope"
KEPT = {"in_parent;keep": 1_000_000, "in_forked;keep": 18_000_000, "in_spawned;keep": 19_000_000}


def has_walked_family(file: object) -> bool:
    """Whether each process of family.c has a ledger in which its heap was walked."""
    query = "select sum(resident) from ledger_timeline where path like 'heap/live%' group by upid, ts"
    return {round(int(live) / 1e6) for live in sql(query, file)} >= {1, 18, 19}


def wait_until_complete(file: object) -> None:
    query = "select int_value from metadata where name = 'complete'"
    eventually("the recording ends", lambda: sql(query, file) == ["1"], pause=0.5)


@trial(["x86-64", "aarch64-16k"], short=True)
def yama_detached() -> None:
    setting(YAMA, 1)
    program = Program(*RECORD, "-e", "heap", "--exact", "--detach", "family", user=USER)
    # Only the recorder is let in.
    for pid in program.pid, *program.greeting.split():
        opened = subprocess.run(["sh", "-c", f": </proc/{pid}/mem"], user=USER, group=USER, capture_output=True, check=False)
        assert b"Permission denied" in opened.stderr
    assert program.finish() == 0
    wait_until_complete("out.ptally")
    assert has_walked_family("out.ptally")
    assert_totals("live", KEPT)


@trial(["x86-64"])
def yama_refusal() -> None:
    program = Program("grows_on_cue", user=USER)
    assert explain(program.pid, user=USER)["heaps"]
    setting(YAMA, 1)
    notes = explain(program.pid, user=USER)["notes"]
    assert any("kernel.yama.ptrace_scope is 1" in note for note in notes), notes


def assert_three_to_one(engine: str) -> None:
    assert sql("select str_value from metadata where name = 'cpu_engine'") == [engine]
    thrice, once = totals("cpu", "thrice;burn.*", "once;burn.*")
    near(thrice, 90, 12)
    near(once, 30, 6)


@trial(BARE, "perf", "ptrace")
def cpu(engine: str) -> None:
    output(*RECORD, "-e", "cpu", "--hz=100", "--cpu-engine", engine, "cpu_burners", "split")
    assert_three_to_one(engine)


@trial(ALL)
def unprivileged() -> None:
    """Debian's kernels deny such a user perf events."""
    setting("/proc/sys/kernel/perf_event_paranoid", 3)
    setting(YAMA, 1)
    output(*RECORD, "--hz=100", "cpu_burners", "split", user=USER)
    assert_three_to_one("timers")
    assert sql("select count(*) > 0 from ledger_timeline where path like 'heap/live%'") == ["1"]


@trial(BARE)
def traced() -> None:
    setting(YAMA, 1)
    output("ptally", "trace", "-k", "-e", "mmap", "-o", "calls", "dynamic", "at_once", user=USER)
    with open("calls") as calls:
        call = calls.read().split("1048576, PROT_READ, ")[1].split("mmap(")[0]
    assert call.index("(by_mmap+") < call.index("(grow+") < call.index("(main+"), call


@trial(BARE)
def locked() -> None:
    """The program fits its limit on locked memory, and would not with the agent's pages."""
    limited = ("sh", "-c", 'ulimit -l 5200 && exec "$@"', "sh")
    for wrapper in (), RECORD:
        assert output(*limited, *wrapper, "awkward", "lock_all", 4096, user=USER) == "locked 1 1\n"
