"""`watch` on a parent cgroup: the kernel's own cgroups, and the names of systemd and Podman."""

import ctypes
import re
import subprocess
from pathlib import Path

import support
from support import KIB, MIB, USER, Program, eventually, near, output, trial
from try_deployed import SESSIONS, make_image

POD = "0f2b7c1e-93aa-4d10-b5c6-7e8f90a1b2c3"
CONTAINER = "5a" * 32
# What grows_on_cue.c keeps at its start, and for each line.
STEP = 16 * MIB


def keep_the_daemon_set_s_capabilities() -> None:
    drop_from_bounding_set, dac_read_search, sys_ptrace = 24, 2, 19
    for capability in set(range(64)) - {dac_read_search, sys_ptrace}:
        ctypes.CDLL(None).prctl(drop_from_bounding_set, capability, 0, 0, 0)


class Exporter:
    def __init__(self, *flags: str) -> None:
        command = ["ptally", "watch", "-q", "--listen=0", "--cpu-budget=50%", *flags]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=keep_the_daemon_set_s_capabilities)  # noqa: PLW1509
        support.afterwards.callback(process.wait)
        support.afterwards.callback(process.kill)
        assert process.stderr
        self.url = process.stderr.readline().split()[-1]
        self.page = ""

    def scrape(self) -> str:
        self.page = output("busybox", "wget", "-qO-", self.url)
        return self.page

    def figure(self, metric: str, name: str, row: str = "") -> int:
        """The sum of a workload's series in the last page."""
        pattern = rf'^ptally_workload_{metric}{{name="{re.escape(name)}".*{row}.*}} (\d+)$'
        return sum(map(int, re.findall(pattern, self.page, re.MULTILINE)))


@trial(["x86-64"])
def fleet() -> None:
    top = support.new_cgroup({"cgroup.subtree_control": "+memory"})
    pod, service = top / f"pod{POD}", top / "db.service"
    for folder in pod, service, pod / CONTAINER:
        folder.mkdir()
    (pod / "cgroup.subtree_control").write_text("+memory")
    (service / "memory.max").write_text(str(48 * MIB))
    Path("var/log/containers").mkdir(parents=True)
    Path(f"var/log/containers/web_shop_app-{CONTAINER}.log").symlink_to("/nowhere")
    as_user = f"import os; os.setgid({USER}); os.setuid({USER}); os.execlp('grows_on_cue', 'app')"
    app = Program("python3", "-c", as_user, cgroup=pod / CONTAINER)
    app.ask()
    Program("manual_server", "wait", cgroup=service)
    hog = Program("grows_on_cue", cgroup=service)
    exporter = Exporter("--cgroup", top.name, "--host-root=.")
    eventually("all are visited", lambda: "\nptally_group_processes 3\n" in exporter.scrape())
    assert "\nptally_workloads 2\n" in exporter.page, exporter.page
    near(exporter.figure("resident_bytes", "shop/web/app", "heap/live"), 2 * STEP, STEP / 50)
    near(exporter.figure("rss_bytes", "shop/web/app"), support.figure(f"/proc/{app.pid}/smaps_rollup", "Rss"), 0)
    near(exporter.figure("pss_bytes", "db.service", "heap"), STEP + SESSIONS, MIB)
    near(exporter.figure("charge_bytes", "db.service"), int((service / "memory.current").read_text()), 512 * KIB)
    assert exporter.figure("limit_bytes", "db.service") == 48 * MIB

    while hog.ask():
        pass
    eventually("the kill is seen", lambda: exporter.scrape() and exporter.figure("processes", "db.service") == 1)
    assert exporter.figure("oom_kills_total", "db.service") == 1
    near(exporter.figure("resident_bytes", "db.service", "heap/live"), SESSIONS, SESSIONS / 100)
    app.finish()
    (pod / CONTAINER).rmdir()
    eventually("the container's series are gone", lambda: "shop" not in exporter.scrape())


@trial(["systemd"])
def fleet_of_a_host() -> None:
    make_image()
    for name, flags in ("kept", []), ("brief", ["--rm", "--cgroup-manager=cgroupfs"]):
        Program("podman", "run", "-i", f"--name={name}", "-eTOKEN=secret", "--memory=64m", *flags, "server", "/app/server", "wait")
    Program("systemd-run", "-q", "--pipe", "--unit=db", "-pDynamicUser=yes", "/usr/local/bin/manual_server", "wait")
    exporter = Exporter("--cgroup=/")
    eventually("all are visited", lambda: "\nptally_workloads_unvisited 0\n" in exporter.scrape())
    for name in "kept", "brief", "db.service":
        near(exporter.figure("resident_bytes", name, "heap/live"), SESSIONS, SESSIONS / 100)
    assert exporter.figure("limit_bytes", "kept") == 64 * MIB
    assert exporter.figure("pid", "init.scope") == 1 and "secret" not in exporter.page
    output("systemctl", "stop", "db")
    output("podman", "kill", "kept", "brief")
    eventually("their series are gone", lambda: not re.search('name="(kept|brief|db.service)"', exporter.scrape()))
