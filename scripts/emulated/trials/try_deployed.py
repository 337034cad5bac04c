"""The unit and the container's command of docs/deploying.md, under real systemd and Podman."""

import functools
import re
import shutil
from pathlib import Path

import support
from support import Program, explain, near, output, totals, trial, under
from try_access import YAMA, has_walked_family, wait_until_complete

MANUAL = Path("/usr/local/deploying.md")
# What manual_server.c keeps.
SESSIONS = 4_000_000


def blocks(language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL.read_text(), re.MULTILINE | re.DOTALL)


@trial(["systemd"])
def unit() -> None:
    support.setting(YAMA, 1)
    shutil.copy("/usr/local/bin/family", "/usr/bin/app")
    own = "[Service]\nType=notify\nExecStart=/usr/bin/app\n"
    Path("/etc/systemd/system/app.service").write_text(own + "".join(blocks("ini")))
    for file in "app.ptally", "app.2.ptally":
        output("systemctl", "start", "app")
        pid = output("systemctl", "show", "-P", "MainPID", "app").strip()
        assert Path(f"/proc/{pid}/exe").readlink().name == "app"
        assert support.figure(f"/proc/{pid}/status", "Seccomp") == 2
        names = [process["name"] for process in explain("--cgroup", "app.service")["group"]["processes"]]
        assert names.count("app") == 3, names
        path = f"/var/lib/app/{file}"
        support.eventually("all have ledgers", functools.partial(has_walked_family, path), pause=2)
        output("systemctl", "stop", "app")
        assert output("systemctl", "show", "-P", "Result", "app") == "success\n"
        wait_until_complete(path)


def make_image() -> None:
    """An image called `server`, with nothing but glibc, libgcc and that program."""
    root = Path("image")
    names = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libgcc_s.so.1")
    libraries = [f"/lib/x86_64-linux-gnu/{name}" for name in names]
    files = {name: name for name in [*libraries, "/lib64/ld-linux-x86-64.so.2"]}
    for inside, file in (files | {"/app/server": "/usr/local/bin/manual_server"}).items():
        (root / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / inside[1:])
    Path("/etc/containers/containers.conf").write_text('[containers]\nnetns = "none"\n')
    output("tar", "-cf", "image.tar", "-C", root, ".")
    output("podman", "import", "-q", "image.tar", "server")


@trial(["systemd"])
def container() -> None:
    make_image()
    [commands] = [block for block in blocks("sh") if "docker run" in block]
    Path("out").mkdir()
    report = output("sh", "-ec", commands.replace("docker", "podman").replace("IMAGE", "server"))
    assert "open_session" in report, report
    near(totals("live", "open_session", file="out/server.ptally")[0], SESSIONS, SESSIONS / 3)
    assert totals("cpu", "main.*", file="out/server.ptally")[0] > 0

    Program("podman", "run", "-i", "--cidfile=id", "--memory=64m", "server", "/app/server", "wait")
    ledger = explain("--cgroup", Path("id").read_text()[:12])
    assert (ledger["name"], ledger["cgroup"]["limit"]) == ("server", 64 << 20), ledger["cgroup"]
    near(under(ledger, "heap/live"), SESSIONS, SESSIONS / 100)
