"""Waits that take a cgroup of one's own."""

from support import BARE, RECORD, Program, figure, new_cgroup, output, trial

WALL = (*RECORD, "-e", "wall")
SPIN = """
import time
input("ready\\n")
start, used = time.monotonic_ns(), time.thread_time_ns()
while time.thread_time_ns() - used < 4e8: pass
print(time.monotonic_ns() - start - (time.thread_time_ns() - used), flush=True)
"""


def waited(*parts: str) -> int:
    folded = output("ptally", "export", "out.ptally", "--format", "folded").splitlines()
    return sum(int(line.split()[-1]) for line in folded if all(part in line for part in parts))


@trial(BARE)
def a_cpu_quota_is_told_from_a_busy_cpu() -> None:
    cgroup = new_cgroup({"cpu.max": "20000 100000"})
    program = Program("python3", "-c", SPIN, cgroup=cgroup)
    recorder = Program("sh", "-c", 'exec "$@" 2>&1', "sh", *[word for word in WALL if word != "-q"], "-p", program.pid)
    before = figure(cgroup / "cpu.stat", "throttled_usec")
    measured = int(program.ask())
    assert program.finish() == recorder.finish() == 0
    counted = 1000 * (figure(cgroup / "cpu.stat", "throttled_usec") - before)
    throttled = waited("[throttled]")
    assert measured * 0.95 < throttled and abs(throttled - counted) < counted * 0.05, (throttled, measured, counted)
    assert "throttled by the cgroup" in output("ptally", "report", "out.ptally").splitlines()[0]
