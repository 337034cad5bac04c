"""Leaves CPython's arenas sparse. With an argument, a child process does the work instead."""

import os
import sys


def survivors() -> list[str]:
    rows = [str(number) * 20 for number in range(400_000)]
    return rows[::100]


if len(sys.argv) > 2:
    reader, writer = os.pipe()
    if os.fork() == 0:
        with open(writer, "w") as pipe:
            pipe.write("\n".join(survivors()))
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        kept = pipe.read().split()
else:
    kept = survivors()
print(0, flush=True)
sys.stdin.read()
