//! Debug files from a server on the loopback interface.

use crate::helpers::known_chain;
use crate::support::{Scratch, output};
use crate::tls::Authority;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

const ID: &str = "0123456789abcdef0123456789abcdef01234567";
const OUR_CACHE: &str = "caches/ptally/debuginfod";

/// Gives each of `answers`, a status with headers and a body, to one request for our build id.
/// Returns its URL, and the requests in lower case.
fn answer(answers: Vec<(String, Vec<u8>)>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let (tell, told) = mpsc::channel();
    thread::spawn(move || {
        for (head, body) in answers {
            let (mut stream, _) = listener.accept().unwrap();
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            assert_eq!(request[0], format!("GET /buildid/{ID}/debuginfo HTTP/1.1"));
            let _ = tell.send(request.join("\n").to_lowercase() + "\n");
            let _ = write!(stream, "HTTP/1.1 {head}\r\n\r\n");
            let _ = stream.write_all(&body);
        }
    });
    (url, told)
}

fn file(status: u16, body: &[u8], length: usize) -> (String, Vec<u8>) {
    (
        format!("{status} Status\r\nContent-Length: {length}"),
        body.to_vec(),
    )
}

fn redirect(server: &str) -> (String, Vec<u8>) {
    let head =
        format!("302 Found\r\nLocation: {server}buildid/{ID}/debuginfo\r\nContent-Length: 0");
    (head, Vec::new())
}

/// Answers one request with `body`, which it claims has `length` bytes.
fn serve(status: u16, body: Vec<u8>, length: usize) -> String {
    answer(vec![file(status, &body, length)]).0
}

/// A stripped `a`, and its debug file's bytes.
fn program() -> (Scratch, Vec<u8>) {
    let scratch = Scratch::new();
    scratch.run(&format!(
        "gcc -O2 -g -Wl,--build-id=0x{ID} @inline_chain.c -o full; strip full -o a"
    ));
    let debug = fs::read(scratch.path("full")).unwrap();
    (scratch, debug)
}

/// Returns stdout and stderr.
fn ask(scratch: &Scratch, urls: &str) -> (String, String) {
    // Plain HTTP needs no certificates.
    ask_with(
        scratch,
        urls,
        &[("DEBUGINFOD_TIMEOUT", "5"), ("SSL_CERT_FILE", "missing")],
    )
}

fn ask_with(scratch: &Scratch, urls: &str, variables: &[(&str, &str)]) -> (String, String) {
    let mut command = scratch.line(&format!(
        "ptally addr2line -fipse a {}",
        scratch.address_of("full", "marker")
    ));
    command
        .env_clear()
        .env("DEBUGINFOD_URLS", urls)
        .env("XDG_CACHE_HOME", scratch.path("caches"))
        .envs(variables.iter().copied());
    let ran = output(command.env("DEBUGINFOD_CACHE_PATH", scratch.path("cache")));
    (
        String::from_utf8(ran.stdout).unwrap(),
        String::from_utf8(ran.stderr).unwrap(),
    )
}

#[test]
fn the_next_server_is_asked_and_its_answer_kept() {
    let (scratch, debug) = program();
    let urls = format!(
        "{} {}",
        serve(404, Vec::new(), 0),
        serve(200, debug.clone(), debug.len())
    );
    assert_eq!(ask(&scratch, &urls), (known_chain(), String::new()));
    assert_eq!(
        fs::read(scratch.path(&format!("{OUR_CACHE}/{ID}/debuginfo"))).unwrap(),
        debug
    );
    assert!(!scratch.path("cache").exists(), "elfutils would trust it");
    assert_eq!(
        ask(&scratch, &serve(500, Vec::new(), 0)),
        (known_chain(), String::new())
    );
}

#[test]
fn a_bad_answer_is_reported_and_not_kept() {
    let (scratch, debug) = program();
    scratch.run("gcc -O2 -g @inline_chain.c -o other");
    let other = fs::read(scratch.path("other")).unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for url in [
        serve(500, Vec::new(), 0),
        serve(200, other.clone(), other.len()),
        serve(200, debug[..100].to_vec(), debug.len()),
        format!("http://{}", silent.local_addr().unwrap()),
    ] {
        let (answer, warning) = ask(&scratch, &url);
        assert_eq!(answer, "?? ??:0\n");
        assert!(
            warning.contains(&format!("cannot fetch a debug file from {url}")),
            "{warning}"
        );
        assert_nothing_is_kept(&scratch);
    }
}

#[test]
fn where_signatures_are_enforced_only_what_elfutils_has_checked_is_used() {
    let (scratch, debug) = program();
    let server = serve(200, debug.clone(), debug.len());
    let assert_refused = || {
        let (answer, warning) = ask(&scratch, &format!("ima:enforcing {server}"));
        assert_eq!(answer, "?? ??:0\n");
        assert!(warning.contains("debuginfod-find"), "{warning}");
    };
    assert_refused();
    // The server answers only once, so it was not asked above.
    let relaxed = format!("ima:enforcing ima:ignore {server}");
    assert_eq!(ask(&scratch, &relaxed).0, known_chain());
    assert_refused();

    fs::create_dir_all(scratch.path(&format!("cache/{ID}"))).unwrap();
    fs::write(scratch.path(&format!("cache/{ID}/debuginfo")), debug).unwrap();
    let checked = ask(&scratch, &format!("ima:enforcing {server}"));
    assert_eq!(checked, (known_chain(), String::new()));
}

/// Fails unless nothing was found or kept, for a reason that has `words`.
#[track_caller]
fn assert_warns(scratch: &Scratch, url: &str, variables: &[(&str, &str)], words: &str) {
    let (answer, warning) = ask_with(scratch, url, variables);
    assert!(
        answer == "?? ??:0\n" && warning.contains(words),
        "{answer}{warning}"
    );
    assert_nothing_is_kept(scratch);
}

#[track_caller]
fn assert_nothing_is_kept(scratch: &Scratch) {
    let kept = scratch.path(OUR_CACHE).read_dir();
    assert_eq!(kept.map_or(0, Iterator::count), 0);
}

#[test]
fn tls_needs_a_good_certificate_and_is_never_left() {
    let ((scratch, debug), authority) = (program(), Authority::new());
    let (elsewhere, strays) = answer(vec![file(200, &debug, debug.len())]);
    let (plain, _) = answer(vec![redirect(&elsewhere), file(200, &debug, debug.len())]);
    let (ours, stranger) = (authority.file(), Authority::new());
    let trusting = [("SSL_CERT_FILE", ours.to_str().unwrap())];
    for (signer, name, days, words) in [
        (&stranger, "IP:127.0.0.1", 1, "set SSL_CERT_FILE"),
        (&authority, "DNS:other.test", 1, "is for another name"),
        (&authority, "IP:127.0.0.1", -1, "has expired"),
        (&authority, "IP:127.0.0.1", 1, "from https to http"),
    ] {
        let (_front, address) = signer.front(&plain, name, days);
        assert_warns(&scratch, &format!("https://{address}"), &trusting, words);
    }
    assert!(strays.try_recv().is_err());
    let (_front, address) = authority.front(&plain, "IP:127.0.0.1", 1);
    let secure = format!("https://{address}/");
    assert_warns(
        &scratch,
        &secure,
        &[("SSL_CERT_FILE", "missing")],
        "found no certificate",
    );
    let (start, _) = answer(vec![redirect(&secure)]);
    assert_eq!(
        ask_with(&scratch, &start, &trusting),
        (known_chain(), String::new())
    );
}

#[test]
fn redirects_are_followed_and_only_the_named_server_gets_secrets() {
    let (scratch, debug) = program();
    let (storage, abroad) = answer(vec![redirect("../../"), file(200, &debug, debug.len())]);
    let (server, at_home) = answer(vec![redirect("/"), redirect(&storage)]);
    fs::write(
        scratch.path("headers"),
        "\u{feff}X-Key: secret\r\n\r\nsecret\r\n",
    )
    .unwrap();
    let variables = [
        ("DEBUGINFOD_HEADERS_FILE", "headers"),
        ("DEBUGINFOD_MAXSIZE", "9000000"),
    ];
    let (found, warning) = ask_with(&scratch, &server.replace("//", "//me:a%40b@"), &variables);
    assert_eq!(found, known_chain());
    assert!(
        warning.contains("headers:3:") && !warning.contains("secret"),
        "{warning}"
    );
    for (requests, is_trusted) in [(at_home, true), (abroad, false)] {
        for request in [(); 2].map(|()| requests.try_recv().unwrap()) {
            assert_eq!(
                request.contains("\nx-key: secret\n"),
                is_trusted,
                "{request}"
            );
            assert_eq!(
                request.contains("\nauthorization: basic bwu6yubi\n"),
                is_trusted,
                "{request}"
            );
            assert!(request.contains("\nx-debuginfod-maxsize: 9000000\n"));
        }
    }
}

#[test]
fn limits_end_a_download() {
    let (scratch, debug) = program();
    let [too_few, enough] = [debug.len() - 1, debug.len()].map(|bytes| bytes.to_string());
    let unannounced = || answer(vec![("200 OK".to_owned(), debug.clone())]).0;
    for url in [
        serve(200, Vec::new(), debug.len()),
        serve(406, Vec::new(), 0),
        unannounced(),
    ] {
        assert_warns(
            &scratch,
            &url,
            &[("DEBUGINFOD_MAXSIZE", &too_few)],
            "larger than DEBUGINFOD_MAXSIZE",
        );
    }
    assert_warns(
        &scratch,
        &answer(vec![redirect("/"); 20]).0,
        &[],
        "more than 10 times",
    );
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    assert_warns(
        &scratch,
        &url,
        &[("DEBUGINFOD_MAXTIME", "1")],
        "DEBUGINFOD_MAXTIME",
    );
    let found = ask_with(&scratch, &unannounced(), &[("DEBUGINFOD_MAXSIZE", &enough)]);
    assert_eq!(found, (known_chain(), String::new()));
}
