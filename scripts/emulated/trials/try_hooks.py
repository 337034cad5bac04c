"""Each way in which the agent reaches a program, against totals that are known by construction."""

import subprocess
import time
from pathlib import Path

from support import (
    ARM,
    BARE,
    RECORD,
    Program,
    assert_totals,
    eventually,
    output,
    sql,
    trial,
)

HEAP = (*RECORD, "-e", "heap")
# What one round of growing.c leaves live.
GROWN = {
    "grow;by_malloc": 3_000_000,
    "grow;by_calloc": 77,
    "grow;by_realloc": 5000,
    "grow;by_memalign": 300,
    "grow;by_aligned_alloc": 640,
    "grow;by_pointer": 123,
    "grow;from_old": 9000,
    "in_thread": 12963,
    "grow;in_child": 555,
}


def ask_while_attached(program: Program, question: str) -> None:
    recorder = subprocess.Popen([*HEAP, "--exact", "-p", str(program.pid)])
    try:
        eventually("the agent is there", lambda: "ptally" in Path(f"/proc/{program.pid}/maps").read_text())
        time.sleep(0.5)
        program.ask(question)
    finally:
        recorder.terminate()
    assert recorder.wait() == 0


@trial(BARE, "dynamic", "static", "musl", "static_musl", "jemalloc")
def launched(name: str) -> None:
    output(*HEAP, "--exact", f"/usr/local/bin/{name}", "at_once")
    assert_totals("live", GROWN)


@trial(BARE, "dynamic", "static", "musl", "static_musl")
def attached(name: str) -> None:
    program = Program(name, "busy")
    ask_while_attached(program, "g")
    assert_totals("live", GROWN)
    assert program.ask("c") == "same"


@trial(["aarch64"])
def guarded() -> None:
    """A built-in allocator, made for 4 KiB pages, in a library with BTI and signed return addresses."""
    program = Program(*HEAP, "--exact", "dynamic", "idle")
    program.ask("l")
    assert program.finish() == 0
    assert_totals("allocated", {"plug_in.*": 3668})


@trial(ARM)
def rounds() -> None:
    Path("plug_in.so").symlink_to("/usr/local/bin/plug_in.so")
    server = Program("busy_server")
    for flags in [], ["--exact"], [], []:
        output(*HEAP, "--duration", "200ms", *flags, "-p", server.pid)
        assert sql("select count(*) > 0 from heap_by_stack") == ["1"]
        assert server.ask().endswith(" same")
    for delay in 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1:
        with subprocess.Popen([*HEAP, "-p", str(server.pid)]) as recorder:
            time.sleep(delay)
            recorder.kill()
        assert server.ask()
    # The last was recording, so the agent takes its hooks out itself.
    time.sleep(0.2)
    assert server.ask().endswith(" same")


@trial(ARM)
def python() -> None:
    source = """
import select, sys
kept, size = [None] * 1000, 167
def grow():
    for at in range(1000):
        kept[at] = b'x' * size
print(flush=True)
while True:
    while not select.select([0], [], [], 0.01)[0]:
        bytes(3000)
    sys.stdin.readline()
    grow()
    print('grown', flush=True)"""
    program = Program("python3", "-S", "-c", source)
    ask_while_attached(program, "")
    assert_totals("live", {"<module>;grow.*": 200_000})
    assert program.ask() == "grown"


@trial(ARM)
def holders() -> None:
    program = Program("known")
    time.sleep(0.1)
    said = output("ptally", "holders", program.pid)
    assert "held by globals/g_list: 10,000 × node → payload" in said, said
    assert "shared by globals/g_left and globals/g_right" in said, said
