"""Waits in known ways, and prints the nanoseconds that it measured in each function."""

import queue
import threading
import time
from collections.abc import Callable

held = threading.Lock()
jobs: queue.Queue[int] = queue.Queue()


def in_nap() -> None:
    time.sleep(0.8)


def in_contended() -> None:
    with held:
        pass


def in_signalled() -> None:
    jobs.get()


def timed(wait: Callable[[], None]) -> None:
    start = time.monotonic_ns()
    wait()
    print(f"{wait.__name__} {time.monotonic_ns() - start}\n", end="")


with held:
    for each in in_contended, in_signalled:
        threading.Thread(target=timed, args=[each]).start()
    timed(in_nap)
jobs.put(0)
