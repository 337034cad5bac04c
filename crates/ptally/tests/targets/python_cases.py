"""Programs whose Python stacks are known. The argument names one."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable

kept: list[bytes] = []
libc = ctypes.CDLL(None)


def spin(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(2000):
            pass


def heavy(unit: float) -> None:
    spin(3 * unit)


def light(unit: float) -> None:
    spin(unit)


def rounds() -> None:
    for unit in (0.0231, 0.0293, 0.0347, 0.0419, 0.0531):  # Out of step with the kernel's ticks.
        heavy(unit)
        light(unit)


def split() -> None:
    """Burns CPU time 3:1, on the first thread and then on another."""
    rounds()
    thread = threading.Thread(target=rounds)
    thread.start()
    thread.join()


def waiting_split() -> None:
    print("ready", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.02)
    split()


def squeeze(data: bytes) -> None:
    zlib.compress(data)


def sum_up(data: bytes) -> None:
    zlib.crc32(data)


def rest() -> None:
    time.sleep(0.0002)


def bursts() -> None:
    """Does two kinds of work and sleeps, each for less time than lies between two samples."""
    text, zeroes = os.urandom(6000), bytes(400000)
    while time.process_time() < 0.8:
        squeeze(text)
        sum_up(zeroes)
        rest()


def compiled_anew() -> None:
    """Makes, runs and frees functions that differ only in their names."""
    for number in range(20):
        source = f"def made_{number:02}():\n    return bytes({(number + 1) * 100000})"
        scope: dict[str, Callable[[], bytes]] = {}
        exec(compile(source, f"made_{number:02}.py", "exec"), scope)  # noqa: S102
        kept.append(scope.pop(f"made_{number:02}")())


def without_gil() -> None:
    libc.malloc(7000000)


def compare(*_: object) -> int:
    kept.append(bytes(5000000))
    return 0


def called_back() -> None:
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    libc.qsort((ctypes.c_int * 2)(), 2, 4, callback)


def größe_名() -> None:
    kept.append(bytes(3000000))


def descend(depth: int) -> None:
    if depth:
        descend(depth - 1)
    else:
        kept.append(bytes(2000000))


def in_child() -> None:
    kept.extend(bytes(200) for _ in range(40000))


def places() -> None:
    compiled_anew()
    thread = threading.Thread(target=without_gil)
    thread.start()
    thread.join()
    called_back()
    größe_名()
    descend(300)
    if os.fork() == 0:
        in_child()
    else:
        os.wait()
    os._exit(0)


def ask_parent() -> None:
    for _ in range(25):
        os.getppid()


def calls() -> None:
    thread = threading.Thread(target=ask_parent)
    thread.start()
    thread.join()
    ask_parent()


def survivor() -> bytes:
    return bytes(400)


def passing() -> bytes:
    return bytes(400)


def pinned() -> None:
    """Leaves 40 MiB of arenas to one object in twenty."""
    made = [passing() if at % 20 else survivor() for at in range(100000)]
    kept.extend(made[::20])
    del made
    sys._debugmallocstats()
    os._exit(0)


def layout() -> None:
    """Prints how many in a hundred objects lie right after the one made before."""
    objects = [bytes(400) for _ in range(20000)]
    print(sum(id(objects[at]) - id(objects[at - 1]) == 448 for at in range(1, 20000)) // 200)


globals()[sys.argv[1]]()
