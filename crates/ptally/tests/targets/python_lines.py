"""Keeps memory from many kinds of Python code, each on a line of its own.

With `trace`, prints the bytes that tracemalloc finds for each of those lines.
The objects are of types that have no free lists, so that each is a new block.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Generator, Iterator

COUNT = 20000
kept: list[object] = [None] * 16
slots: list[object]


def small() -> None:
    for at in range(COUNT):
        slots[at] = bytes(100)  # measured


def large() -> None:
    for at in range(COUNT // 20):
        slots[at] = b"x" * (3000 + at % 2)  # measured


def grown() -> None:
    for at in range(COUNT // 4):
        slots[at] = grow(bytearray(), at % 8)


def grow(buffer: bytearray, steps: int) -> bytearray:
    for _ in range(steps):
        buffer += FILLING  # measured
    return buffer


def shrunk() -> None:
    for at in range(COUNT // 4):
        slots[at] = buffer = bytearray(2000)
        del buffer[300:]  # measured


def generator() -> Iterator[bytes]:
    while True:
        yield b"g" * (COUNT // 100)  # measured


def generated() -> None:
    for at, value in zip(range(COUNT), generator()):
        slots[at] = value


class Pause:
    def __await__(self) -> Generator[None, None, None]:
        yield


async def coroutine(at: int) -> None:
    await Pause()
    for offset in range(COUNT // 10):
        slots[at + offset] = b"c" * (COUNT // 200)  # measured


def awaited() -> None:
    tasks = [coroutine(at).__await__() for at in range(0, COUNT, COUNT // 10)]
    for task in tasks * 2:
        next(task, None)


class Worker(threading.Thread):
    def run(self) -> None:
        for at in range(COUNT):
            slots[at] = b"t" * (COUNT // 80)  # measured


def threaded() -> None:
    worker = Worker()
    worker.start()
    worker.join()


FILLING = b"f" * 120
# The allocator takes its table of arenas from malloc, which tracemalloc does not count.
room = [bytes(450) for _ in range(80000)]
del room
if sys.argv[1:] == ["trace"]:
    import json
    import tracemalloc

    tracemalloc.start()
for index, work in enumerate([small, large, grown, shrunk, generated, awaited, threaded]):
    slots = [None] * COUNT
    kept[index] = slots
    work()
if sys.argv[1:] == ["trace"]:
    statistics = tracemalloc.take_snapshot().statistics("lineno")
    own = [one for one in statistics if one.traceback[0].filename == __file__]
    print(json.dumps({one.traceback[0].lineno: one.size for one in own}), flush=True)
os._exit(0)
