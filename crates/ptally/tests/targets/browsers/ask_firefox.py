"""Has a headless Firefox show a file in about:memory, and then save its own report.

Usage: ask_firefox.py FILE SAVED. Prints the two pages and their warnings as JSON.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 240
READ_PAGE = """
const found = document.querySelectorAll(".badInputWarning, .accuracyWarning, .invalid");
// Every process has a place for warnings, which is empty if there are none.
const warnings = [...found].map(element => element.textContent).filter(Boolean);
const page = {text: document.body.textContent, warnings};
return document.querySelector(".entries, .badInputWarning") && page;
"""
SAVE_REPORT = """
const [path, done] = arguments;
Cc["@mozilla.org/memory-info-dumper;1"].getService(Ci.nsIMemoryInfoDumper)
  .dumpMemoryReportsToNamedFile(path, () => done(true), null, false, false);
"""
# Marionette picks a free port. Firefox stays off the network.
PREFERENCES = """
user_pref("marionette.port", 0);
user_pref("network.dns.disabled", true);
user_pref("network.captive-portal-service.enabled", false);
user_pref("network.connectivity-service.enabled", false);
user_pref("browser.startup.page", 0);
"""


class Marionette:
    """Firefox's remote protocol: JSON, each message preceded by its length."""

    def __init__(self, port: int) -> None:
        connection = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self.stream = connection.makefile("rwb")
        self.receive()

    def receive(self) -> Any:
        length = b"".join(iter(lambda: self.stream.read(1) or sys.exit("Firefox hung up"), b":"))
        return json.loads(self.stream.read(int(length)))

    def call(self, command: str, **parameters: Any) -> Any:
        message = json.dumps([0, 1, command, parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self.receive()
        if error:
            sys.exit(f"{command}: {error}")
        return result.get("value", result)

    def show(self, file: str) -> Any:
        self.call("WebDriver:Navigate", url=f"about:memory?file={file}")
        return wait_for(lambda: self.call("WebDriver:ExecuteScript", script=READ_PAGE, args=[]))

    def save_report(self, saved: str) -> None:
        self.call("Marionette:SetContext", value="chrome")
        self.call("WebDriver:ExecuteAsyncScript", script=SAVE_REPORT, args=[saved])
        self.call("Marionette:SetContext", value="content")


def wait_for(answer: Any) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := answer()):
        if time.monotonic() > deadline:
            sys.exit("Firefox did not answer")
        time.sleep(0.2)
    return result


@contextlib.contextmanager
def started() -> Iterator[tuple[Marionette, int]]:
    """A session with a new Firefox, and the id of its first process and of their group."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        Path(profile, "user.js").write_text(PREFERENCES)
        firefox = subprocess.Popen(
            ["firefox-esr", "--headless", "--marionette", "--no-remote", "--profile", profile],
            env={
                "HOME": profile,
                "PATH": os.environ["PATH"],
                "MOZ_REMOTE_ALLOW_SYSTEM_ACCESS": "1",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            port = Path(profile, "MarionetteActivePort")
            remote = Marionette(int(wait_for(lambda: port.exists() and port.read_text())))
            remote.call("WebDriver:NewSession")
            remote.call("WebDriver:SetTimeouts", script=PATIENCE_SECONDS * 1000)
            yield remote, firefox.pid
        finally:
            os.killpg(firefox.pid, signal.SIGKILL)
            firefox.wait()


def main(file: str, saved: str) -> None:
    with started() as (remote, _):
        ours = remote.show(file)
        remote.save_report(saved)
        print(json.dumps([ours, remote.show(saved)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
