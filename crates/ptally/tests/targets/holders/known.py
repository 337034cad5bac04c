"""Holds known bytes in globals. It prints each root's bytes as JSON."""

import collections
import gc
import importlib
import json
import sys
import threading
import typing
import weakref


class Session:
    def __init__(self, size: int) -> None:
        self.history = bytearray(size)


class Slotted:
    __slots__ = ("__weakref__", "body")

    def __init__(self, size: int) -> None:
        self.body = bytes(size)


class Registry:
    everything: typing.ClassVar[list[bytes]] = []


def leak_cycles() -> None:
    for _ in range(100):
        ring: list[object] = [bytes(20000)]
        ring.append(ring)


def work(started: threading.Event) -> None:
    batch = [bytes(30000) for _ in range(100)]
    started.set()
    threading.Event().wait()
    batch.clear()


gc.disable()
CACHE = {f"swordfish{index}": Session(20000) for index in range(400)}
SLOTTED = collections.deque(Slotted(30000) for _ in range(100))
WEAK = [weakref.ref(item) for item in SLOTTED]
SMALL = [(index + 0.5,) for index in range(50000)]
Registry.everything.extend(bytes(25000) for _ in range(100))
LEFT = [bytes(1500000)]
RIGHT = LEFT[:]
BAG = Session(0)
setattr(BAG, f"swordfish_{len(CACHE)}", bytes(1000000))
globals()[f"swordfish_{len(LEFT)}"] = bytes(100)
leak_cycles()
STARTED = threading.Event()
threading.Thread(target=work, args=(STARTED,), daemon=True).start()
STARTED.wait()


def rounded(value: object) -> int:
    return (sys.getsizeof(value) + 15) // 16 * 16


TRUTH = {
    "python/__main__/CACHE": 400 * 20300,
    "python/__main__/CACHE/dict/Session/history": 400 * 20080,
    "python/__main__/SLOTTED/collections.deque/Slotted/body": 100 * 30040,
    "python/__main__/SMALL": rounded(SMALL) + 50000 * (rounded(SMALL[0]) + rounded(0.5)),
    "python/__main__/Registry/type/everything": 100 * 25040,
    "python/__main__/BAG": 1000000,
}
if "numpy" in sys.argv:
    MODEL = {"weights": importlib.import_module("numpy").arange(3000000, 400000000, 500)}
    TRUTH["python/__main__/MODEL/dict/numpy.ndarray"] = MODEL["weights"].nbytes
print(json.dumps(TRUTH), flush=True)
sys.stdin.read()
