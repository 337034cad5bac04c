"""A parent with many small lists, and three workers that collect garbage.

    forked_workers.py [freeze] [touch] [late]

`freeze` calls gc.freeze() before the fork. With `touch` the workers also read every item, and with
`late` each builds the lists for itself. Prints a line when they are done, and ends with stdin.
"""

import gc
import os
import sys


def load() -> list[list[object]]:
    return [[number, str(number)] for number in range(120_000)]


data = None if "late" in sys.argv else load()
if "freeze" in sys.argv:
    gc.freeze()
done, tell = os.pipe()
for _ in range(3):
    if os.fork() == 0:
        data = data or load()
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
