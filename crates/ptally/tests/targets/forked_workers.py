"""A parent with many small lists, and three workers that collect garbage.

    forked_workers.py [freeze] [touch] [late] [shifted] [table] [uneven]

`freeze` calls gc.freeze() before the fork. With `touch` the workers also read every item, and with
`late` each builds the lists for itself. `shifted` puts them at other addresses in each worker,
`table` makes one buffer of them, and with `uneven` each has more than the last.
Prints a line when they are done, and ends with stdin.
"""

import gc
import mmap
import os
import random
import sys
from collections.abc import Iterable


def load(worker: int = 0) -> "list[Iterable[object]]":
    if "table" in sys.argv:
        return [random.Random(1).randbytes(20 << 20)]
    count = 120_000 + 40_000 * worker * ("uneven" in sys.argv)
    return [[number, str(number)] for number in range(count)]


data = None if "late" in sys.argv else load()
if "freeze" in sys.argv:
    gc.freeze()
done, tell = os.pipe()
for worker in range(3):
    if os.fork() == 0:
        if "shifted" in sys.argv:
            gap = mmap.mmap(-1, (1 + worker) * 12_345_678)
            others = [str(number) for number in range(worker * 1001)]
        data = data or load(worker)
        gc.collect()
        if "touch" in sys.argv:
            sum(1 for row in data for _item in row)
        os.write(tell, b".")
        sys.stdin.read()
        os._exit(0)
    os.read(done, 1)
print("{}", flush=True)
for _ in range(3):
    os.wait()
