//! `record --push`, against a mock of Pyroscope.

use crate::pyroscope::{BAD_PROFILE, NO_ANSWER, OUTAGE, Request, mock};
use crate::support::{Running, Scratch, output};
use crate::tls::Authority;
use crate::{MIB, pprof, ptally, recorded, sql};
use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

/// Records the usual program, which must succeed and be recorded whole. Returns ptally's words.
fn record(flags: &str, millis: u32) -> (Scratch, String) {
    // Plain HTTP needs no certificates.
    record_trusting("missing.pem".as_ref(), flags, millis)
}

fn record_trusting(certificates: &Path, flags: &str, millis: u32) -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.compile("varied_work.c", "app", &[]);
    let line = format!(
        "record -q --exact -e heap,cpu --every 50ms -o run.ptally --push-every 100ms {flags} ./app {millis}"
    );
    let ran = output(
        ptally(&scratch, &line)
            .env("SSL_CERT_FILE", certificates)
            .env_remove("SSL_CERT_DIR"),
    );
    let told = String::from_utf8(ran.stderr).unwrap();
    assert!(ran.status.success(), "{told}");
    assert!(!scratch.path("run.ptally-wal").exists());
    assert_eq!(
        sql(
            &scratch,
            "select int_value from metadata where name = 'complete'"
        ),
        ["1"]
    );
    assert_eq!(recorded(&scratch, "live")["inlined_keep"], 3 * MIB);
    (scratch, told)
}

#[test]
fn the_uploads_add_up_to_the_recording_over_tls_and_despite_an_outage() {
    let (plain, requests) = mock(|index, _| *[503, OUTAGE].get(index).unwrap_or(&200));
    let authority = Authority::new();
    let (_front, address) = authority.front(&plain, "IP:127.0.0.1", 1);
    let flags = format!(
        "--push https://me:s%40c%2Fet@{address}/ --push-label region=eu&1 --push-tenant team"
    );
    let (scratch, told) = record_trusting(&authority.file(), &flags, 1200);
    assert_eq!(told, "");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (mut memory, mut cpu) = (Vec::new(), Vec::new());
    for (index, (_, request)) in requests
        .try_iter()
        .filter(|(status, _)| *status == 200)
        .enumerate()
    {
        let [from, until] =
            ["from", "until"].map(|name| request.query[name].parse::<u64>().unwrap());
        assert!(now - 600 < from && from < until && until <= now + 1);
        assert_eq!(
            [&request.query["name"], &request.query["format"]],
            ["app{region=eu&1}", "pprof"]
        );
        assert_eq!(request.headers["x-scope-orgid"], "team");
        assert_eq!(request.headers["authorization"], "Basic bWU6c0BjL2V0");
        let file = format!("{index}.pb.gz");
        std::fs::write(scratch.path(&file), request.body).unwrap();
        let kind = if request.profile.is_of_heap {
            &mut memory
        } else {
            &mut cpu
        };
        kind.push(file);
    }
    assert!(memory.len() > 1, "{memory:?}");
    for (sample_type, files, metric) in [
        ("alloc_space", memory, "allocated"),
        ("samples", cpu, "cpu"),
    ] {
        let files: Vec<_> = files.iter().map(String::as_str).collect();
        assert_eq!(
            pprof(&scratch, sample_type, &files),
            recorded(&scratch, metric)
        );
    }
}

#[test]
fn an_upload_is_tried_a_bounded_number_of_times() {
    let failing: fn(usize, &Request) -> u16 = |_, _| OUTAGE;
    for (status, most_attempts) in [(failing, 5), (|_, _| BAD_PROFILE, 1)] {
        let (address, requests) = mock(status);
        let (_, told) = record(&format!("--push http://me:secret@{address}"), 1000);
        assert!(
            told.contains("profiles were not pushed")
                && told.contains("why?")
                && !told.contains("secret"),
            "{told}"
        );
        let mut attempts = BTreeMap::<_, u32>::new();
        for (_, request) in requests.try_iter() {
            *attempts.entry(request.body).or_default() += 1;
        }
        assert!(
            attempts
                .into_values()
                .max()
                .is_some_and(|most| most <= most_attempts)
        );
    }
}

#[test]
fn an_upload_that_may_have_arrived_is_not_sent_again() {
    let (address, requests) = mock(|index, _| [NO_ANSWER, 504][index % 2]);
    let (_, told) = record(&format!("--push http://{address}"), 500);
    let bodies: Vec<_> = requests.try_iter().map(|(_, sent)| sent.body).collect();
    let distinct: std::collections::BTreeSet<_> = bodies.iter().collect();
    assert!(bodies.len() > 1 && distinct.len() == bodies.len(), "{told}");
}

#[test]
fn a_server_that_never_answers_loses_nothing_here() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_, told) = record(
        &format!("--push http://{}", silent.local_addr().unwrap()),
        300,
    );
    assert!(
        told.contains("did not answer in time") || told.contains("timeout"),
        "{told}"
    );
}

#[test]
fn a_bad_destination_stops_ptally_before_the_command() {
    let (scratch, (address, _)) = (Scratch::new(), mock(|_, _| 200));
    for (url, words) in [
        (
            format!("https://{address}"),
            "found no certificate to trust",
        ),
        (format!("http://me:a/b@{address}"), "write / as %2F"),
        (
            format!("http://{address}{}", " --push-label a=b".repeat(21)),
            "has room for 20",
        ),
        (address, "needs a server's URL"),
    ] {
        let mut command = ptally(
            &scratch,
            &format!("record -o run.ptally --push {url} touch ran"),
        );
        let ran = output(
            command
                .env("SSL_CERT_FILE", "missing.pem")
                .env_remove("SSL_CERT_DIR"),
        );
        assert!(
            ran.status.code() == Some(125) && String::from_utf8_lossy(&ran.stderr).contains(words)
        );
        assert!(!scratch.path("ran").exists() && !scratch.path("run.ptally").exists());
    }
}

#[test]
fn profiles_that_the_server_never_takes_hold_up_no_others() {
    let (address, requests) = mock(|_, request| if request.profile.is_of_heap { 429 } else { 200 });
    let (scratch, told) = record(&format!("--push http://{address}"), 1200);
    assert!(told.contains("429"), "{told}");
    let taken = requests.try_iter().filter(|(status, _)| *status == 200);
    assert_eq!(
        taken
            .map(|(_, request)| request.profile.totals[0] as i64)
            .sum::<i64>(),
        recorded(&scratch, "cpu").values().sum::<i64>()
    );
}

#[test]
fn a_server_that_is_not_trusted_gets_nothing() {
    let (plain, requests) = mock(|_, _| 200);
    let (_front, address) = Authority::new().front(&plain, "IP:127.0.0.1", 1);
    let flags = format!("--push https://me:secret@{address}");
    let (_, told) = record_trusting(&Authority::new().file(), &flags, 300);
    assert!(
        told.contains("not signed by an authority") && told.contains("SSL_CERT_FILE"),
        "{told}"
    );
    assert!(requests.try_recv().is_err() && !told.contains("secret"));
}

/// Records `many_stacks`, until a profile with all of its blocks has been pushed.
fn assert_fits(depth: u32) -> Request {
    const SMALL: u64 = 17_000;
    let (scratch, (address, requests)) = (Scratch::new(), mock(|_, _| 200));
    let long_name = format!("-DLONG_NAME={}", "é".repeat(40_000));
    scratch.compile("many_stacks.c", "app", &["-O0", &long_name]);
    let line = format!(
        "record -q --exact -e heap -o run.ptally --push-every 2s --push http://{address} ./app {depth}"
    );
    let mut recorder = Running::start(&mut ptally(&scratch, &line));
    let mut allocated = [0, 0];
    let last = loop {
        let (status, request) = requests.recv_timeout(Duration::from_secs(600)).unwrap();
        assert_eq!(status, 200);
        let totals = &request.profile.totals;
        allocated = [allocated[0] + totals[0], allocated[1] + totals[1]];
        if totals[2] >= SMALL + 2 {
            break request;
        }
    };
    drop(recorder.child.stdin.take());
    assert!(recorder.finish().success());
    let whole = [SMALL + 2, SMALL * 100 + 3_000_000];
    assert_eq!((allocated, &last.profile.totals[2..]), (whole, &whole[..]));
    assert!(
        last.profile.deepest > 400,
        "the large block's stack is whole"
    );
    std::fs::write(scratch.path("last.pb.gz"), &last.body).unwrap();
    let by_leaf = pprof(&scratch, "inuse_space", &["last.pb.gz"]);
    assert_eq!(
        (by_leaf["small"], by_leaf["large"]),
        (SMALL as i64 * 100, 1_000_000)
    );
    last
}

#[test]
fn too_many_samples_are_folded_with_their_totals_kept() {
    assert!(assert_fits(0).profile.samples >= 12_000);
}

#[test]
fn too_many_bytes_are_folded_with_their_totals_kept() {
    assert!(assert_fits(150).profile.size > 1 << 20);
}
