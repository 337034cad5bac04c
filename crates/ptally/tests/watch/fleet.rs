//! `watch` on a parent cgroup: folders that imitate a host's, with real processes listed in them.

use crate::serving::{Prometheus, ask, assert_well_formed, serve};
use crate::support::{Running, Scratch, assert_near, in_project, stdout_of};
use crate::{STEP, eventually, grow, kernel_rss, program, start};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Instant;

const MIB: u64 = 1 << 20;
const UID: &str = "0f2b7c1e-93aa-4d10-b5c6-7e8f90a1b2c3";
const FAST: &str = "--every=100ms --cpu-budget=100%";

/// A container's id.
fn id(number: u8) -> String {
    format!("{number:02x}").repeat(32)
}

struct Host {
    scratch: Scratch,
    program: String,
}

impl Host {
    fn new() -> Self {
        let (scratch, program) = program();
        let host = Self { scratch, program };
        host.write("sys/fs/cgroup/cgroup.procs", "");
        host
    }

    /// A reader sees the file whole or not at all, as in a cgroup.
    fn write(&self, path: &str, text: &str) {
        let (path, draft) = (self.scratch.path(path), self.scratch.path("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, text).unwrap();
        fs::rename(draft, path).unwrap();
    }

    fn place(&self, cgroup: &str, pids: &[String], charge: u64) {
        for (file, text) in [
            ("memory.stat", format!("inactive_file {MIB}\n")),
            ("memory.max", format!("{}\n", 100 * MIB)),
            ("memory.events", "oom 3\noom_kill 2\n".to_owned()),
            ("memory.current", format!("{charge}\n")),
            ("cgroup.procs", pids.join("\n")),
        ] {
            self.write(&format!("sys/fs/cgroup/{cgroup}/{file}"), &text);
        }
    }

    /// A small process called `name`, alone in `cgroup`.
    fn idle(&self, cgroup: &str, name: &str, charge: u64) -> Running {
        let _ = std::os::unix::fs::symlink("/bin/cat", self.scratch.path(name));
        let mut command = self.scratch.command(self.scratch.path(name), &[]);
        let mut running = Running::start(command.env("HOSTNAME", "secret").env("TOKEN", "secret"));
        // It echoes a line.
        grow(&mut running);
        self.place(cgroup, &[running.pid()], charge);
        running
    }

    fn app(&self) -> Running {
        start(&self.scratch, &self.program)
    }

    fn serve(&self, line: &str) -> (Running, String) {
        let mut command = self.scratch.ptally(&line.split(' ').collect::<Vec<_>>());
        serve(
            &self.scratch,
            "watch.log",
            &mut command,
            "Serving http://",
            '/',
        )
    }

    fn watch(&self, flags: &str) -> (Running, String) {
        self.serve(&format!(
            "watch --cgroup sys/fs/cgroup --host-root . --listen 0 -q {flags}"
        ))
    }
}

struct Page(String);

impl Page {
    /// The first for which `is_wanted` holds.
    #[track_caller]
    fn at(address: &str, is_wanted: impl Fn(&Self) -> bool) -> Self {
        eventually(|| Some(Self(ask(address, "GET /metrics"))).filter(&is_wanted))
    }

    /// The labels and values of a metric.
    fn all(&self, metric: &str) -> BTreeMap<&str, f64> {
        let series = self.0.lines().filter_map(|line| {
            let (labels, value) = line
                .strip_prefix("ptally_")?
                .strip_prefix(metric)?
                .rsplit_once(' ')?;
            (labels.is_empty() || labels.starts_with('{')).then(|| (labels, value.parse().unwrap()))
        });
        series.collect()
    }

    /// The sum of its series whose labels have all of `parts`, if there are any.
    fn sum(&self, metric: &str, parts: &[&str]) -> Option<u64> {
        let series = self.all(metric).into_iter();
        let chosen = series.filter(|(labels, _)| parts.iter().all(|part| labels.contains(part)));
        chosen
            .map(|(_, value)| value as u64)
            .reduce(u64::saturating_add)
    }

    fn number(&self, metric: &str) -> Option<u64> {
        self.sum(metric, &[])
    }

    fn is_complete(&self) -> bool {
        self.number("workloads_unvisited") == Some(0)
    }

    fn names(&self) -> BTreeSet<&str> {
        let series = self.all("workload_unvisited_processes").into_keys();
        series
            .map(|labels| labels.split('"').nth(1).unwrap())
            .collect()
    }
}

#[test]
fn every_kind_of_workload_goes_by_its_name() {
    let host = Host::new();
    let slice_uid = UID.replace('-', "_");
    let by_systemd =
        format!("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{slice_uid}.slice");
    let user = "user.slice/user-1000.slice/user@1000.service";
    let in_pod = |container: &str| {
        format!(
            r#"name="shop/web-7d/{container}",kind="kubernetes",namespace="shop",pod="web-7d",container="{container}""#
        )
    };
    let container =
        |kind: &str, name: &str| format!(r#"name="{name}",kind="{kind}",container="{name}""#);
    let plain = |kind: &str, name: &str| format!(r#"name="{name}",kind="{kind}""#);
    let workloads = [
        (
            "system.slice/db.service".to_owned(),
            plain("systemd", "db.service"),
        ),
        (
            "system.slice/udevd.service/udev".to_owned(),
            plain("systemd", "udevd.service"),
        ),
        (
            r#"system.slice/a\x2d"b.scope"#.to_owned(),
            plain("systemd", r#"a\\x2d\"b.scope"#),
        ),
        (
            format!("{user}/app.slice/db.service"),
            plain("systemd", "user@1000.service/db.service"),
        ),
        ("jobs/nightly".to_owned(), plain("cgroup", "jobs/nightly")),
        (
            format!("system.slice/docker-{}.scope", id(1)),
            container("docker", "cache"),
        ),
        (format!("docker/{}", id(2)), container("docker", "queue")),
        (
            format!("machine.slice/libpod-{}.scope/container", id(3)),
            container("podman", "proxy"),
        ),
        (
            format!("{user}/user.slice/libpod-{}.scope", id(4)),
            r#"name="proxy#2",kind="podman",container="proxy""#.to_owned(),
        ),
        (
            format!("system.slice/quadlet.service/libpod-payload-{}", id(5)),
            container("podman", "brief"),
        ),
        (
            format!("docker/{}", id(6)),
            container("container", &id(6)[..12]),
        ),
        (
            format!("{by_systemd}/cri-containerd-{}.scope", id(7)),
            in_pod("app-1"),
        ),
        (
            format!("{by_systemd}/crio-{}.scope", id(8)),
            in_pod("app-2"),
        ),
        (
            format!("kubepods/besteffort/pod{UID}/{}", id(9)),
            in_pod("app-3"),
        ),
        (
            format!(
                "system.slice/containerd.service/kubepods-pod{slice_uid}.slice:cri-containerd:{}",
                id(10)
            ),
            in_pod("app-4"),
        ),
        (format!("kubepods/pod{UID}/{}", id(11)), in_pod("POD")),
    ];
    let docker =
        |name: &str| json!({"Config": {"Env": ["TOKEN=secret"]}, "Name": name}).to_string();
    let podman = |number, name: &str| json!([{"id": id(number), "names": [name]}]).to_string();
    for (path, text) in [
        (
            "etc/passwd".to_owned(),
            "me:x:1000:1000::/home/me:/bin/sh\n".to_owned(),
        ),
        (
            "etc/docker/daemon.json".to_owned(),
            r#"{"data-root": "/data"}"#.to_owned(),
        ),
        (
            format!("data/containers/{}/config.v2.json", id(1)),
            docker("/cache"),
        ),
        (
            format!("data/containers/{}/config.v2.json", id(2)),
            docker("/queue"),
        ),
        (
            format!("data/containers/{}/config.v2.json", id(6)),
            docker("TOKEN=secret"),
        ),
        (
            "var/lib/containers/storage/overlay-containers/containers.json".to_owned(),
            podman(3, "proxy"),
        ),
        (
            "var/lib/containers/storage/vfs-containers/volatile-containers.json".to_owned(),
            podman(5, "brief"),
        ),
        (
            "home/me/.local/share/containers/storage/overlay-containers/containers.json".to_owned(),
            podman(4, "proxy"),
        ),
        (
            format!("var/log/pods/shop_web-7d_{UID}/app-1/0.log"),
            "secret".to_owned(),
        ),
    ] {
        host.write(&path, &text);
    }
    for number in 1..=4 {
        host.write(
            &format!(
                "var/log/containers/web-7d_shop_app-{number}-{}.log",
                id(6 + number)
            ),
            "secret",
        );
    }
    let start = |(cgroup, labels): &(String, String)| {
        host.idle(
            cgroup,
            if labels.contains("POD") {
                "pause"
            } else {
                "cat"
            },
            MIB,
        )
    };
    let running: Vec<_> = workloads.iter().map(start).collect();
    let scope = format!("machine.slice/libpod-{}.scope", id(3));
    host.place(&scope, &[], MIB);
    host.write(&format!("sys/fs/cgroup/{scope}/memory.max"), "max\n");
    let (_watch, address) = host.watch(FAST);
    let page = Page::at(&address, Page::is_complete);
    let found = page.all("workload_pid").into_iter();
    let expected = workloads.iter().zip(&running);
    assert_eq!(
        found
            .map(|(labels, pid)| (labels.to_owned(), pid.to_string()))
            .collect::<BTreeMap<_, _>>(),
        expected
            .map(|((_, labels), process)| (format!("{{{labels}}}"), process.pid()))
            .collect()
    );
    assert_eq!(page.number("workloads_unnamed"), Some(1));
    assert_eq!(
        page.sum("workload_limit_bytes", &[r#"name="proxy""#]),
        Some(100 * MIB)
    );
    assert!(!page.0.contains("secret"));
    assert_well_formed(&host.scratch, &page.0);

    host.write(
        &format!("data/containers/{}/config.v2.json", id(6)),
        &docker("/late"),
    );
    let page = Page::at(&address, |page| page.names().contains("late"));
    assert!(!page.0.contains(&id(6)[..12]));
}

#[test]
fn workloads_come_and_go_and_the_gauges_of_the_whole_stay() {
    let host = Host::new();
    let (_watch, address) = host.watch(FAST);
    let empty = Page::at(&address, |_| true);
    assert_eq!(
        (empty.number("up"), empty.number("workloads")),
        (Some(0), Some(0))
    );

    let (mut large, small, other) = (host.app(), host.app(), host.app());
    grow(&mut large);
    // A pid of a namespace that is out of sight is listed as 0.
    host.place(
        "db.service",
        &[small.pid(), large.pid(), "0".to_owned()],
        60 * MIB,
    );
    host.place("web.service", &[other.pid()], 30 * MIB);
    let page = Page::at(&address, |page| page.number("group_processes") == Some(3));
    let of_db = |metric: &str, row: &str| {
        page.sum(&format!("workload_{metric}"), &["db.service", row])
            .unwrap()
    };
    assert_eq!(of_db("pid", "").to_string(), large.pid());
    assert_eq!(of_db("resident_bytes", ""), of_db("rss_bytes", ""));
    assert_near("RSS", of_db("rss_bytes", ""), kernel_rss(&large), 0.5);
    assert_near("live", of_db("resident_bytes", "heap/live"), 2 * STEP, 1.0);
    assert_near("both heaps", of_db("pss_bytes", "heap"), 3 * STEP, 3.0);
    assert_eq!(
        [
            "processes",
            "unreadable_processes",
            "charge_bytes",
            "working_set_bytes",
            "limit_bytes",
            "oom_kills_total"
        ]
        .map(|metric| of_db(metric, "")),
        [2, 1, 60 * MIB, 59 * MIB, 100 * MIB, 2]
    );
    assert_eq!(page.number("pid").unwrap().to_string(), large.pid());
    assert_near(
        "its rows",
        page.number("resident_bytes").unwrap(),
        kernel_rss(&large),
        0.5,
    );
    assert_near(
        "all heaps",
        page.sum("group_pss_bytes", &["heap"]).unwrap(),
        4 * STEP,
        3.0,
    );

    fs::rename(
        host.scratch.path("sys/fs/cgroup/db.service"),
        host.scratch.path("removed"),
    )
    .unwrap();
    let page = Page::at(&address, |page| page.number("workloads") == Some(1));
    assert!(!page.0.contains("db.service"));
    Page::at(&address, |page| {
        page.number("pid") == Some(other.child.id().into())
    });
    host.place("web.service", &[], 0);
    let page = Page::at(&address, |page| page.number("up") == Some(0));
    assert!(!page.0.contains("name="), "{}", page.0);
}

#[test]
fn the_smallest_are_summed_as_other() {
    let host = Host::new();
    let start = |number: u64| host.idle(&format!("{number}.service"), "cat", number * 10 * MIB);
    let running: Vec<_> = (1..=6).map(start).collect();
    let (_watch, address) = host.watch(&format!("{FAST} --max-workloads=2"));
    let page = Page::at(&address, Page::is_complete);
    assert_eq!(page.names(), ["(other)", "5.service", "6.service"].into());
    assert_eq!(
        (page.number("workloads"), page.number("workloads_folded")),
        (Some(6), Some(4))
    );
    assert_eq!(page.sum("workload_processes", &["(other)"]), Some(4));
    assert_eq!(
        page.sum("workload_charge_bytes", &["(other)"]),
        Some(100 * MIB)
    );
    assert_eq!(
        page.number("workload_pss_bytes"),
        page.number("group_pss_bytes")
    );

    // A place is not lost to one that is only a little larger.
    host.place("1.service", &[running[0].pid()], 70 * MIB);
    let page = Page::at(&address, |page| {
        page.number("workload_charge_bytes") == Some(270 * MIB)
    });
    assert!(page.names().contains("5.service"));
    host.place("1.service", &[running[0].pid()], 110 * MIB);
    Page::at(&address, |page| {
        page.names() == ["(other)", "1.service", "6.service"].into()
    });
}

#[test]
fn one_budget_holds_for_all_and_what_waits_is_counted() {
    let host = Host::new();
    let start = |number| host.idle(&format!("{number}.service"), "cat", MIB);
    let _running: Vec<_> = (0..30).map(start).collect();
    let (_starved, address) = host.watch("--cpu-budget=0.001%");
    let page = Page::at(&address, |_| true);
    assert_eq!(page.number("workloads_unvisited"), Some(29));
    assert_eq!(page.number("workload_unvisited_processes"), Some(29));
    assert_eq!(page.all("workload_charge_bytes").len(), 30);
    assert_eq!(page.all("workload_processes").len(), 1);
    assert_eq!(page.all("workload_pss_bytes").len(), 10);
    assert_eq!(page.number("group_pss_bytes"), None);

    let started = Instant::now();
    let (watch, address) = host.watch("--every=10ms --cpu-budget=5%");
    let first = Page::at(&address, Page::is_complete);
    let looks = first.all("workload_look_timestamp_seconds");
    let page = Page::at(&address, |page| {
        let again = page.all("workload_look_timestamp_seconds");
        started.elapsed().as_secs() >= 4 && again.iter().all(|(labels, time)| *time > looks[labels])
    });
    let threads = fs::read_dir(format!("/proc/{}/task", watch.pid())).unwrap();
    let nanoseconds = threads.map(|thread| {
        let stat = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
        stat.split(' ').next().unwrap().parse::<f64>().unwrap()
    });
    let used = nanoseconds.sum::<f64>() / 1e9;
    // It starts with ten seconds' budget, and a visit or a scan that has begun is finished.
    let allowed = 0.05 * (started.elapsed().as_secs_f64() + 10.0) + 0.2;
    assert!(used <= allowed, "{used} of {allowed}");
    assert!(page.all("cpu_seconds_total")[""] <= used + 0.01);
}

#[test]
fn a_service_alone_and_a_chosen_process_are_watched_as_one() {
    let host = Host::new();
    let process = host.idle("db.service/main", "cat", MIB);
    host.place("db.service", &[], MIB);
    for flags in [
        "--cgroup sys/fs/cgroup/db.service".to_owned(),
        format!("--cgroup sys/fs/cgroup --process {}", process.pid()),
    ] {
        let (_watch, address) = host.serve(&format!("watch --listen 0 -q {flags}"));
        let page = Page::at(&address, |_| true);
        assert!(page.number("group_processes") == Some(1) && !page.0.contains("workload"));
    }
    let line = "watch --cgroup sys/fs/cgroup --host-root . --listen 0 -n 1";
    let printed = stdout_of(&mut host.scratch.ptally(&line.split(' ').collect::<Vec<_>>()));
    assert!(
        printed.contains(&format!(" pid={} ", process.pid())),
        "{printed}"
    );
}

#[test]
fn prometheus_answers_each_query_of_the_dashboard_from_the_daemon_set_s_command() {
    let example = |name: &str| fs::read_to_string(in_project("examples/fleet").join(name)).unwrap();
    let (host, name) = (Host::new(), "shop/web-7d/app");
    let app = host.app();
    host.place(
        &format!("kubepods/pod{UID}/{}", id(1)),
        &[app.pid()],
        51 * MIB,
    );
    host.write(
        &format!("var/log/containers/web-7d_shop_app-{}.log", id(1)),
        "",
    );
    let manifest = example("daemonset.yaml");
    let args = manifest
        .lines()
        .find_map(|line| line.trim().strip_prefix("args: "));
    let line = serde_json::from_str::<Vec<String>>(args.unwrap())
        .unwrap()
        .join(" ");
    let line = (line.replace("=/host", "=.")).replace("0.0.0.0:9847", "127.0.0.1:0");
    assert!(line.contains(" --cgroup=./") && line.contains(" --listen=127.0.0.1:0"));
    let (_watch, address) = host.serve(&line);
    let prometheus = Prometheus::scraping(&host.scratch, &address);
    let query = |text: &str| {
        let text = text.replace("$instance", ".*").replace("$workload", name);
        prometheus.query(&text.replace("$__rate_interval", "5m"))
    };

    let dashboard: Value = serde_json::from_str(&example("dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    for (variable, expected) in list(&dashboard["templating"]["list"])[1..]
        .iter()
        .zip([&*address, name])
    {
        let inside = variable["query"]
            .as_str()
            .unwrap()
            .strip_prefix("label_values(");
        let (selector, label) = inside
            .unwrap()
            .trim_end_matches(')')
            .rsplit_once(", ")
            .unwrap();
        assert_eq!(query(selector)[0].0[label], expected);
    }
    let mut sums = BTreeMap::<_, f64>::new();
    for panel in list(&dashboard["panels"]) {
        for target in list(&panel["targets"]) {
            for (labels, value) in query(target["expr"].as_str().unwrap()) {
                let legend = target["legendFormat"].as_str().unwrap().split("{{").skip(1);
                let mut shown = legend.map(|rest| rest.split_once("}}").unwrap().0);
                assert!(
                    value.is_finite() && shown.all(|label| labels[label].is_string()),
                    "{target}"
                );
                *sums
                    .entry(panel["title"].as_str().unwrap().to_owned())
                    .or_default() += value;
            }
        }
    }
    assert_eq!(sums["Working set"] as u64, 50 * MIB);
    assert_eq!(
        (sums["Share of the limit"], sums["Not seen apart"]),
        (0.5, 0.0)
    );
    assert_near("the ledger", sums["Ledger"] as u64, kernel_rss(&app), 0.5);
}
