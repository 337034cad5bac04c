"""Runs the trials inside a guest: main.py GUEST [short | TRIAL | TRIAL:CASE]..."""

import contextlib
import importlib
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import support


def main(guest: str, wanted: list[str]) -> int:
    for file in sorted(Path(__file__).parent.glob("try_*.py")):
        importlib.import_module(file.stem)
    if unknown := set(wanted).difference(*(trial.names() for trial in support.TRIALS)):
        print(f"error: no trial is called {', '.join(unknown)}; there are:", *(t.name for t in support.TRIALS))
        return 2
    os.environ["PTALLY_MAX_WAIT"] = "10s"
    wrong = 0
    for trial in support.TRIALS:
        if guest not in trial.guests or (wanted and not trial.names().intersection(wanted)):
            continue
        start, verdict = time.monotonic(), "right"
        os.chdir(tempfile.mkdtemp())
        Path().chmod(0o777)
        try:
            with contextlib.ExitStack() as support.afterwards:
                trial.run()
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            verdict, wrong = "WRONG", wrong + 1
        print(f"{verdict} {trial.name} ({time.monotonic() - start:.1f} s)")
    return int(wrong > 0)


sys.exit(main(sys.argv[1], sys.argv[2:]))
