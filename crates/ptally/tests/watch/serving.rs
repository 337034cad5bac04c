use crate::support::{Running, Scratch, assert_near, output, stdout_of};
use crate::{STEP, eventually, kernel_rss, program, start};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

/// Starts a server whose log gives its address between `before` and a character of `after`.
fn serve(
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

fn ask(address: &str, request: &str) -> String {
    let mut server = TcpStream::connect(address).unwrap();
    write!(server, "{request} HTTP/1.0\r\n\r\n").unwrap();
    let mut answer = String::new();
    server.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn prometheus_scrapes_rows_that_add_up_to_rss() {
    let (scratch, name) = program();
    let app = start(&scratch, &name);
    let (_watch, address) = watch(&scratch, &name);
    let page = ask(&address, "GET /metrics");
    assert!(!page.contains("odd") && !page.contains(&name), "{page}");
    fs::write(scratch.path("page"), page.split_once("\r\n\r\n").unwrap().1).unwrap();
    stdout_of(
        scratch
            .command("promtool", &["check", "metrics"])
            .stdin(File::open(scratch.path("page")).unwrap()),
    );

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
    let (_prometheus, api) = serve(
        &scratch,
        "prometheus.log",
        &mut command,
        r#""Listening on" address="#,
        '\n',
    );
    let query = |expression: &str| {
        let encoded: String = expression
            .bytes()
            .map(|byte| format!("%{byte:02x}"))
            .collect();
        eventually(|| {
            let answer = ask(&api, &format!("GET /api/v1/query?query={encoded}"));
            let json: serde_json::Value =
                serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()?;
            json["data"]["result"][0]["value"][1]
                .as_str()?
                .parse::<u64>()
                .ok()
        })
    };
    assert_near(
        "the rows",
        query("sum(ptally_resident_bytes)"),
        kernel_rss(&app),
        0.5,
    );
    assert_eq!(
        query("sum(ptally_resident_bytes) - sum(ptally_rss_bytes)"),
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
