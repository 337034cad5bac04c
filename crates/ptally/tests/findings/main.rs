//! Each kind of finding: build its cause, apply the printed remedy, and compare what the kernel
//! gets back with what was predicted. The cured program is the healthy twin.

#[path = "../support/mod.rs"]
mod support;

mod fit;
mod program;

use program::{Program, Started, c, java};
use ptally_ledger::{Explanation, Finding, FindingKind};
use support::{Scratch, assert_near, stdout_of};

/// How a remedy is applied. The words are those that it must have.
enum Apply {
    /// Start the program again with the finding's `environment`.
    Setting(&'static str),
    /// The same, and then make the collection that the setting has a JVM make within a minute.
    SettingAndCollection(&'static str),
    /// Have the running program make the call.
    Call(&'static str),
    /// Run the command that the remedy quotes.
    Command(&'static str),
    /// Start the program's changed version.
    Change(&'static str),
    /// The same, for a finding that only a recording gives.
    RecordedChange(&'static str),
}
use Apply::{Call, Change, Command, RecordedChange, Setting, SettingAndCollection};

macro_rules! cases {
    ($($name:ident: $kind:literal, $program:expr, $apply:expr;)*) => {
        const KINDS_WITH_CASES: &[&str] = &[$($kind),*];
        $(#[test] fn $name() { check($kind, &$program, &$apply); })*
    };
}

const MIMALLOC: &str = "libmimalloc.so.2";

cases! {
    glibc_holes: "releasable", c("holes"), Call("malloc_trim(0)");
    glibc_holes_of_small_blocks: "releasable", c("holes_of_small_blocks"), Call("malloc_trim(0)");
    glibc_holes_in_arenas: "arenas", c("holes_in_threads"), Call("malloc_trim(0)");
    glibc_threshold_in_threads: "mmap-threshold", c("buffers_in_threads"),
        Setting("MALLOC_MMAP_THRESHOLD_=131072");
    glibc_threshold_between_blocks: "mmap-threshold", c("buffers_between_blocks"),
        Setting("MALLOC_MMAP_THRESHOLD_=131072");
    glibc_top_by_tunable: "arena-tops",
        c("all_freed").with("GLIBC_TUNABLES", "glibc.malloc.trim_threshold=0x40000000:glibc.malloc.check=0"),
        Setting("GLIBC_TUNABLES=glibc.malloc.check=0:glibc.malloc.trim_threshold=131072");
    glibc_top_by_pad: "arena-tops", c("all_freed").with("MALLOC_TOP_PAD_", "268435456"),
        Setting("MALLOC_TOP_PAD_=131072");
    glibc_top_by_call: "arena-tops", c("tuned_by_call"), Change("mallopt(M_TRIM_THRESHOLD");
    glibc_fastbins: "fastbins", c("small_blocks_freed").with("GLIBC_TUNABLES", "glibc.malloc.check=0"),
        Setting("GLIBC_TUNABLES=glibc.malloc.check=0:glibc.malloc.mxfast=0");
    glibc_alignment: "alignment", c("aligned"), Change("less alignment");
    pinned_pages: "fragmentation", c("pinned"), Change("pool of their own");
    rounding: "rounding", c("rounded").on_jemalloc(""), RecordedChange("size class");
    jemalloc_dirty: "releasable", c("holes").on_jemalloc("dirty_decay_ms:-1,tcache:false"),
        Setting("MALLOC_CONF=tcache:false,dirty_decay_ms:0,");
    jemalloc_muzzy: "muzzy", c("decayed").on_jemalloc("muzzy_decay_ms:-1,tcache:false"),
        Setting("MALLOC_CONF=tcache:false,muzzy_decay_ms:0,");
    jemalloc_caches: "thread-caches", c("thread_caches").on_jemalloc("dirty_decay_ms:0,narenas:1"),
        Setting("MALLOC_CONF=dirty_decay_ms:0,narenas:1,tcache:false,");
    jemalloc_padding: "padding", c("large_blocks").on_jemalloc(""),
        Change("together");
    tcmalloc_free_spans: "releasable", c("holes").on("libtcmalloc_minimal.so.4").with("TCMALLOC_RELEASE_RATE", "0"),
        Setting("TCMALLOC_AGGRESSIVE_DECOMMIT=true");
    mimalloc_remote_frees: "remote-frees", c("remote_frees").on(MIMALLOC), Call("mi_collect(true)");
    scudo_free_pages: "releasable", c("holes").on_scudo("release_to_os_interval_ms=-1"), Call("M_PURGE");
    scudo_small_classes: "small-class-pages", c("small_class_pages").on_scudo(""), Change("in arrays");
    scudo_quarantine: "quarantine",
        c("churn").on_scudo("quarantine_size_kb=65536:thread_local_quarantine_size_kb=1024:quarantine_max_chunk_size=2048"),
        Setting("SCUDO_OPTIONS=quarantine_max_chunk_size=2048:quarantine_size_kb=0");
    deep_stacks: "deep-stacks", c("deep_stacks"), Change("off the stack");
    unjoined_threads: "unjoined-threads", c("unjoined"), Change("pthread_join");
    lazy_free: "lazy-free", c("lazy_free"), Change("MADV_DONTNEED");
    huge_pages_in_stacks: "huge-pages", c("huge_stacks"), Change("PR_SET_THP_DISABLE");
    huge_pages_in_a_sparse_block: "huge-pages", c("huge_sparse"), Change("PR_SET_THP_DISABLE");
    huge_pages_by_the_program_on_jemalloc: "huge-pages", c("huge_sparse").on_jemalloc(""),
        Change("PR_SET_THP_DISABLE");
    huge_pages_by_jemalloc: "huge-pages", c("huge_by_malloc").on_jemalloc("thp:always"),
        Setting("MALLOC_CONF=thp:never");
    deleted_mapping: "deleted-files", c("deleted_mapping"), Change("unmap");
    page_tables: "page-tables", c("page_tables"), Change("munmap");
    memfds: "open-files", c("memfds"), Change("close");
    deleted_tmpfs_files: "open-files", c("tmpfs_files"), Change("close");
    unix_sockets: "socket-buffers", c("unix_sockets"), Change("read");
    tcp_sockets: "socket-buffers", c("tcp_sockets"), Change("read");
    ruby_arenas: "arenas", Program::new("wasteful.rb", "turns"), Call("Fiddle");
    python_arenas: "runtime-free", Program::new("wasteful.py", "sparse"), Change("child process");
    go_idle_heap: "runtime-free", Program::new("go/main.go", "burst"), Call("debug.FreeOSMemory()");
    jvm_native_heap: "releasable", java("native", &["-Xmx64m", "-XX:MaxDirectMemorySize=200m"]), Command("System.trim_native_heap");
    jvm_touched_heap: "runtime-free", java("idle", &["-XX:+UseG1GC", "-Xms600m", "-XX:+AlwaysPreTouch"]),
        Setting("-XX:-AlwaysPreTouch");
    jvm_large_heap: "runtime-free", java("churn", &["-XX:+UseG1GC", "-Xms400m", "-Xmx400m", "-XX:+AlwaysPreTouch"]),
        SettingAndCollection("-Xmx400m -XX:G1PeriodicGCInterval");
    jvm_after_a_burst: "runtime-free", java("burst", &["-XX:+UseG1GC", "-Xms350m", "-Xmx350m"]),
        Setting("-Xmx350m");
    jvm_grown_heap: "runtime-free",
        java("churn", &["-XX:+UseG1GC", "-XX:InitialHeapSize=400m", "-XX:MinHeapSize=8m", "-Xmx400m", "-XX:+AlwaysPreTouch"]),
        Command("GC.run");
    jvm_large_serial_heap: "runtime-free", java("churn", &["-XX:+UseSerialGC", "-Xms800m", "-Xmx800m"]),
        Setting("-Xmx800m");
}

/// The other kinds, each with the file whose tests have it, or the reason why none can.
const OTHER_KINDS: &[(&str, &str)] = &[
    ("live", "fit.rs: its remedy is the next step in a search"),
    (
        "near-limit",
        "explain/selection.rs: its bytes are room, not memory",
    ),
    ("copy-on-write", "explain/groups.rs"),
    ("loaded-after-fork", "explain/groups.rs"),
    ("shared-memory", "explain/groups.rs"),
    ("growth", "answer/findings.rs"),
    ("live-stacks", "answer/findings.rs"),
    ("swap", "only older recordings have it"),
    ("counted-again", "only older recordings have it"),
    ("other", "only files of other releases have it"),
];

#[test]
fn every_kind_has_a_case() {
    for (_, name) in FindingKind::NAMES {
        let is_elsewhere = OTHER_KINDS.iter().any(|(other, _)| other == name);
        assert!(KINDS_WITH_CASES.contains(name) != is_elsewhere, "{name}");
    }
}

#[track_caller]
fn first<'l>(ledger: &'l Explanation, kind: &str) -> &'l Finding {
    let found = ledger.findings.first();
    let found = found.filter(|found| String::from(found.kind) == kind);
    found.unwrap_or_else(|| panic!("not {kind}: {:#?} {:?}", ledger.findings, ledger.entries))
}

/// Fails if more is found than that memory is in use.
#[track_caller]
fn assert_healthy(ledger: &Explanation) {
    let is_in_use =
        |found: &Finding| matches!(found.kind, FindingKind::Live | FindingKind::LiveStacks);
    assert!(
        ledger.findings.iter().all(is_in_use),
        "{:#?}",
        ledger.findings
    );
}

/// The call or command between backticks in a remedy that has the words `with`.
fn quoted(remedy: &str, with: &str) -> String {
    let mut quotes = remedy.split('`').skip(1).step_by(2);
    quotes
        .find(|quote| quote.contains(with))
        .unwrap()
        .to_owned()
}

fn start_with(program: &Program, scratch: &Scratch, found: &Finding) -> Started {
    let variables = found.environment.iter();
    let program = variables.fold(program.clone(), |program, (name, value)| {
        program.with(name, value)
    });
    program.start(scratch, &[])
}

fn check(kind: &str, program: &Program, apply: &Apply) {
    let scratch = Scratch::new();
    let mut running = program.start(&scratch, &[]);
    let mut ledger = match apply {
        RecordedChange(_) => {
            let mut ledger = program.recorded(&scratch, &[]);
            (ledger.findings).retain(|found| found.kind != FindingKind::LiveStacks);
            ledger
        }
        _ => running.ledger(),
    };
    if kind == "padding" {
        first(&ledger, "live");
        ledger.findings.remove(0);
    }
    let (found, before) = (first(&ledger, kind), running.memory());
    let (Setting(words)
    | SettingAndCollection(words)
    | Call(words)
    | Command(words)
    | Change(words)
    | RecordedChange(words)) = apply;
    assert!(found.remedy.contains(words), "{found:#?}");
    assert_eq!(
        found.environment.is_empty(),
        !matches!(apply, Setting(_) | SettingAndCollection(_)),
        "{found:#?}"
    );
    match apply {
        Setting(_) => running = start_with(program, &scratch, found),
        SettingAndCollection(_) => {
            running = start_with(program, &scratch, found);
            stdout_of(&mut scratch.command("jcmd", &[&running.pid(), "GC.run"]));
        }
        Call(_) => running.tell(&quoted(&found.remedy, words)),
        Command(_) => drop(stdout_of(
            &mut scratch.command("sh", &["-c", &quoted(&found.remedy, words)]),
        )),
        Change(_) | RecordedChange(_) => running = program.start(&scratch, &["fixed"]),
    }
    let twin = match apply {
        RecordedChange(_) => program.recorded(&scratch, &["fixed"]),
        _ => running.ledger(),
    };
    let saved = before.saturating_sub(running.memory());
    println!("{kind}: {:?} bytes predicted, {saved} saved", found.saves);
    assert_near(&format!("{found:#?}"), saved, found.saves.unwrap(), 25.0);
    assert_healthy(&twin);
}
