"""Shows a page in a headless Chromium, and holds its processes still beside their own reports.

Usage: chromium.py PAGE. Prints a line of JSON: for each process its kind, its pid and the figures
of its memory-infra dump. Chromium ends when standard input does.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-crash-reporter",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # The reducer would shrink the heap between Chromium's own figures and ours.
    "--js-flags=--no-memory-reducer",
]


class DevTools:
    """Chromium's remote protocol: JSON on descriptors 3 and 4, each message ended by a zero."""

    def __init__(self, commands: int, answers: int) -> None:
        self.commands, self.answers = commands, answers
        self.unread = b""
        self.events: list[Any] = []

    def receive(self) -> Any:
        while b"\0" not in self.unread:
            self.unread += os.read(self.answers, 1 << 20) or sys.exit("Chromium hung up")
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method: str, session: str = "", **params: Any) -> Any:
        message = {"id": 1, "method": method, "params": params}
        message |= {"sessionId": session} if session else {}
        os.write(self.commands, json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self.receive()):
            self.events.append(answer)
        return answer["result"] if "result" in answer else sys.exit(f"{method}: {answer}")

    def wait_for(self, method: str) -> None:
        while all(event["method"] != method for event in self.events):
            self.events.append(self.receive())

    def show(self, page: Path) -> None:
        targets = self.call("Target.getTargets")["targetInfos"]
        tabs = [target for target in targets if target["type"] == "page"]
        tab = tabs[0] if tabs else self.call("Target.createTarget", url="about:blank")
        session = self.call("Target.attachToTarget", targetId=tab["targetId"], flatten=True)
        self.call("Page.navigate", session["sessionId"], url=page.resolve().as_uri())
        kept = {"expression": "'kept' in globalThis"}
        while not self.call("Runtime.evaluate", session["sessionId"], **kept)["result"]["value"]:
            time.sleep(0.1)
        self.call("HeapProfiler.collectGarbage", session["sessionId"])

    def dump(self) -> dict[int, dict[str, int]]:
        """Each process's figures, by names such as `malloc/partitions:allocated_objects_size`."""
        categories = ["disabled-by-default-memory-infra"]
        config = {"includedCategories": categories, "excludedCategories": ["*"]}
        self.call("Tracing.start", traceConfig=config | {"memoryDumpConfig": {"triggers": []}})
        self.call("Tracing.requestMemoryDump", levelOfDetail="light")
        self.call("Tracing.end")
        self.wait_for("Tracing.tracingComplete")
        figures: dict[int, dict[str, int]] = {}
        batches = [event for event in self.events if event["method"] == "Tracing.dataCollected"]
        for event in (event for batch in batches for event in batch["params"]["value"]):
            allocators = event.get("args", {}).get("dumps", {}).get("allocators", {})
            for path, node in allocators.items():
                figures.setdefault(event["pid"], {}).update(
                    (f"{path}:{name}", int(figure["value"], 16))
                    for name, figure in node.get("attrs", {}).items()
                    if figure["type"] == "scalar"
                )
        return figures


def main(page: str) -> None:
    (their_commands, commands), (answers, their_answers) = os.pipe(), os.pipe()

    def pass_pipes() -> None:
        theirs = (their_commands, their_answers)
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in theirs]
        for number, end in enumerate(ends, 3):
            os.dup2(end, number)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        chromium = subprocess.Popen(
            ["chromium", *FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"],
            env={"HOME": profile, "PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            close_fds=False,
            preexec_fn=pass_pipes,  # noqa: PLW1509 (there is one thread)
            process_group=0,
        )
        os.close(their_answers)
        try:
            remote = DevTools(commands, answers)
            remote.show(Path(page))
            processes = remote.call("SystemInfo.getProcessInfo")["processInfo"]
            figures = remote.dump()
            os.killpg(chromium.pid, signal.SIGSTOP)
            told = [
                {"kind": one["type"], "pid": one["id"], "figures": figures[one["id"]]}
                for one in processes
                if one["id"] in figures
            ]
            print(json.dumps(told), flush=True)
            sys.stdin.read()
        finally:
            os.killpg(chromium.pid, signal.SIGKILL)
            chromium.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
