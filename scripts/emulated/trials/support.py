"""What the trials share: their list, programs that run beside them, and ptally's answers."""

import contextlib
import functools
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

KIB, MIB = 1 << 10, 1 << 20
PAGE = os.sysconf("SC_PAGESIZE")
USER = 1000
ARM = ("aarch64", "aarch64-16k")
# Those in which the trials own the machine. In the other, systemd does.
BARE = ("x86-64", *ARM)
ALL = (*BARE, "systemd")
RECORD = ("ptally", "record", "-q", "--force", "-o", "out.ptally")
Json = dict[str, Any]


class Trial(NamedTuple):
    name: str
    run: Callable[[], None]
    guests: Sequence[str]
    is_short: bool

    def names(self) -> set[str]:
        """The words that select it."""
        return {self.name, self.name.split(":")[0], *["short"] * self.is_short}


TRIALS: list[Trial] = []
# Undoes what the running trial did.
afterwards = contextlib.ExitStack()


def trial(guests: Sequence[str], *cases: str, short: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Lists a function as a trial, or as one for each of `cases`."""

    def add(run: Callable[..., None]) -> Callable[..., None]:
        for case in [[case] for case in cases] or [[]]:
            TRIALS.append(Trial(":".join([run.__name__, *case]), functools.partial(run, *case), guests, short))
        return run

    return add


def output(*command: object, user: int | None = None) -> str:
    """The output of a command, which must succeed."""
    words = list(map(str, command))
    return subprocess.check_output(words, text=True, user=user, group=user, timeout=300)


class Program:
    """A program that prints a line once it is ready, and then one for each that it reads."""

    def __init__(self, *command: object, user: int | None = None, cgroup: Path | None = None) -> None:
        enter = ["sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"] if cgroup else []
        pipe, words = subprocess.PIPE, [*enter, *map(str, command)]
        self.process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, user=user, group=user)
        afterwards.callback(self.process.wait)
        afterwards.callback(self.process.kill)
        self.pid = self.process.pid
        self.greeting = self.line()

    def line(self) -> str:
        assert self.process.stdout
        return str(self.process.stdout.readline()).strip()

    def ask(self, question: str = "") -> str:
        assert self.process.stdin
        print(question, file=self.process.stdin, flush=True)
        return self.line()

    def finish(self) -> int:
        """Ends its input, and returns its status."""
        self.process.communicate(timeout=300)
        return self.process.returncode


def eventually(what: str, holds: Callable[[], object], pause: float = 0.05) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)


def setting(path: str, value: object) -> None:
    """Changes a setting of the kernel for this trial."""
    before = Path(path).read_text()
    chosen = re.search(r"\[(\w+)]", before)
    afterwards.callback(Path(path).write_text, chosen[1] if chosen else before)
    Path(path).write_text(str(value))


def new_cgroup(settings: dict[str, object]) -> Path:
    folder = Path("/sys/fs/cgroup", Path.cwd().name)
    folder.mkdir()
    for name, value in settings.items():
        (folder / name).write_text(str(value))
    return folder


def figure(file: object, name: str) -> int:
    """The number after `name` in a file of the kernel's, in bytes if it is in kB."""
    found = re.search(rf"^{name}:?\s+(\d+)( kB)?$", Path(str(file)).read_text(), re.MULTILINE)
    assert found, f"{file} has no {name}"
    return int(found[1]) * (KIB if found[2] else 1)


def explain(*arguments: object, user: int | None = None) -> Json:
    ledger: Json = json.loads(output("ptally", "explain", "--json", *arguments, user=user))
    assert under(ledger, "") == ledger["rss"]
    return ledger


def under(ledger: Json, *paths: str) -> int:
    return sum(entry["resident"] for entry in ledger["entries"] if entry["path"].startswith(paths))


def unknown(ledger: Json) -> int:
    """The resident bytes that have no owner, or whose blocks were not read."""
    return under(ledger, "unexplained", "heap/unsplit")


def near(actual: float, truth: float, slack: float) -> None:
    assert abs(actual - truth) <= slack, f"{actual} is not within {slack} of {truth}"


def sql(query: str, file: object = "out.ptally") -> list[str]:
    return output("ptally", "sql", "--csv", file, query).splitlines()[1:]


def totals(metric: str, *patterns: str, file: object = "out.ptally") -> list[int]:
    """For each pattern, the sum over the stacks that end with it."""
    stacks = output("ptally", "export", file, "--format", "folded", "--metric", metric)
    return [sum(map(int, re.findall(rf"(?:^|;){pattern} (\d+)$", stacks, re.MULTILINE))) for pattern in patterns]


def assert_totals(metric: str, truths: dict[str, int], file: object = "out.ptally") -> None:
    found = dict(zip(truths, totals(metric, *truths, file=file), strict=True))
    assert found == truths, found
