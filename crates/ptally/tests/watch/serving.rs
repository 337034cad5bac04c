use crate::support::{Running, Scratch, assert_near, output, stdout_of};
use crate::{STEP, eventually, kernel_rss, program, start};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

/// Starts a server whose log gives its address between `before` and a character of `after`.
pub fn serve(
    scratch: &Scratch,
    log: &str,
    command: &mut Command,
    before: &str,
    after: char,
) -> (Running, String) {
    let running = Running::start(command.stderr(File::create(scratch.path(log)).unwrap()));
    let address = eventually(|| {
        let text = fs::read_to_string(scratch.path(log)).ok()?;
        Some(text.split_once(before)?.1.split_once(after)?.0.to_owned())
    });
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    (running, address)
}

fn watch(scratch: &Scratch, target: &str) -> (Running, String) {
    let mut command = scratch.ptally(&["watch", target, "-q", "--every", "100ms", "--listen", "0"]);
    serve(scratch, "watch.log", &mut command, "Serving http://", '/')
}

pub fn ask(address: &str, request: &str) -> String {
    let mut server = TcpStream::connect(address).unwrap();
    write!(server, "{request} HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    server.read_to_string(&mut answer).unwrap();
    answer
}

/// Has promtool check the page in an answer.
pub fn assert_well_formed(scratch: &Scratch, answer: &str) {
    fs::write(
        scratch.path("page"),
        answer.split_once("\r\n\r\n").unwrap().1,
    )
    .unwrap();
    stdout_of(
        scratch
            .command("promtool", &["check", "metrics"])
            .stdin(File::open(scratch.path("page")).unwrap()),
    );
}

pub struct Prometheus {
    _running: Running,
    api: String,
}

impl Prometheus {
    pub fn scraping(scratch: &Scratch, address: &str) -> Self {
        let job = format!(
            "{{job_name: ptally, scrape_interval: 1s, static_configs: [{{targets: ['{address}']}}]}}"
        );
        fs::write(
            scratch.path("config.yml"),
            format!("scrape_configs: [{job}]\n"),
        )
        .unwrap();
        let flags = [
            "--config.file=config.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
        ];
        let mut command = scratch.command("prometheus", &flags);
        let before = r#""Listening on" address="#;
        let (_running, api) = serve(scratch, "prometheus.log", &mut command, before, '\n');
        Self { _running, api }
    }

    /// Waits until `expression` has results, and returns their labels and values.
    pub fn query(&self, expression: &str) -> Vec<(Value, f64)> {
        let encoded: String = expression
            .bytes()
            .map(|byte| format!("%{byte:02x}"))
            .collect();
        let mut results = Vec::new();
        crate::support::eventually(expression, || {
            let answer = ask(&self.api, &format!("GET /api/v1/query?query={encoded}"));
            let json: Value =
                serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap_or_default();
            assert_ne!(json["status"], "error", "{expression}: {json}");
            let result = |one: &Value| {
                (
                    one["metric"].clone(),
                    one["value"][1].as_str().unwrap().parse().unwrap(),
                )
            };
            results = (json["data"]["result"]
                .as_array()
                .into_iter()
                .flatten()
                .map(result))
            .collect();
            !results.is_empty()
        });
        results
    }
}

#[test]
fn prometheus_scrapes_rows_that_add_up_to_rss() {
    let (scratch, name) = program();
    let app = start(&scratch, &name);
    let (_watch, address) = watch(&scratch, &name);
    let page = ask(&address, "GET /metrics");
    assert!(!page.contains("odd") && !page.contains(&name), "{page}");
    assert_well_formed(&scratch, &page);
    let prometheus = Prometheus::scraping(&scratch, &address);
    let query = |expression: &str| prometheus.query(expression)[0].1 as u64;
    assert_near(
        "the rows",
        query("sum(ptally_resident_bytes)"),
        kernel_rss(&app),
        0.5,
    );
    assert_eq!(
        query("abs(sum(ptally_resident_bytes) - sum(ptally_rss_bytes))"),
        0
    );
    assert_near(
        "live",
        query(r#"ptally_resident_bytes{row="heap/live"}"#),
        STEP,
        1.0,
    );
}

#[test]
fn the_exporter_outlasts_restarts_and_bad_clients() {
    let (scratch, name) = program();
    let app = start(&scratch, &name);
    let (_watch, address) = watch(&scratch, &name);
    let _stalled = TcpStream::connect(&address).unwrap();
    for (request, status) in [
        ("GET /", "404"),
        ("POST /metrics", "405"),
        ("\0\u{ff}", "405"),
        ("HEAD /metrics?a", "200"),
    ] {
        assert!(
            ask(&address, request).starts_with(&format!("HTTP/1.1 {status}")),
            "{request}"
        );
    }
    let page_with = |line: &str| {
        eventually(|| Some(ask(&address, "GET /metrics")).filter(|page| page.contains(line)))
    };
    drop(app);
    assert!(!page_with("ptally_up 0\n").contains("ptally_rss_bytes"));
    let again = start(&scratch, &name);
    page_with(&format!("ptally_pid {}\n", again.pid()));
}

#[test]
fn a_port_in_use_is_an_error() {
    let (scratch, name) = program();
    let (app, taken) = (
        start(&scratch, &name),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let port = taken.local_addr().unwrap().port().to_string();
    let ran = output(&mut scratch.ptally(&["watch", &app.pid(), "--listen", &port]));
    assert!(
        ran.status.code() == Some(1)
            && String::from_utf8_lossy(&ran.stderr).contains("cannot listen on 127.0.0.1:")
    );
}
