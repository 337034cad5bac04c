use crate::scripts::{PHP_WORK, php};
use crate::servers::PhpFpm;
use crate::support::{assert_near, at_rest};
use crate::{Explained, conda, json, number};
use ptally_ledger::{Explanation, HeapSummary};
use std::path::Path;

fn zend(ledger: &Explanation) -> &HeapSummary {
    let mut heaps = ledger.heaps.iter();
    let found = heaps.find(|heap| heap.allocator == "PHP's Zend MM");
    found.unwrap_or_else(|| panic!("{:?} {:?}", ledger.heaps, ledger.notes))
}

/// `used` was taken by the script, which then allocated a little to print it.
fn check_heap(ledger: &Explanation, used: u64) {
    let heap = zend(ledger);
    assert!(ledger.unexplained() < ledger.rss / 100, "{ledger:#x?}");
    assert_eq!(ledger.resident_under("heap/unsplit"), 0);
    assert_eq!(ledger.notes, [""; 0]);
    assert_eq!(heap.counter.as_ref().unwrap().value, Some(heap.live));
    assert_near("used", heap.live, used, 0.1);
    assert!(heap.free > heap.live);
}

fn check(program: &Path) {
    let mut php = Explained::start(&mut php(program, &[]));
    let before = php.typed();
    check_heap(&before, php.truth("used"));
    let mapped = ["PHP chunk", "PHP huge block"].map(|label| php.mapped(label, "reserved"));
    assert_eq!(mapped.iter().sum::<u64>(), php.truth("mapped"));
    php.apply_remedy("gc_mem_caches", ";", 5.0);
    check_heap(&php.typed(), php.truth("used"));
}

#[test]
fn the_systems_php_agrees_with_its_counter_and_gives_back_what_is_predicted() {
    check(Path::new("php"));
}

#[test]
fn no_recording_is_offered_of_a_heap_that_it_would_not_see() {
    let php = Explained::start(&mut php(Path::new("php"), &[]));
    let mut explain = std::process::Command::new(crate::support::PTALLY);
    let text = crate::support::stdout_of(explain.args(["explain", &php.running.pid()]));
    assert!(text.contains("ptally watch"), "{text}");
    assert!(!text.contains("ptally record"), "{text}");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn php_7_4_and_8_5_do_too() {
    check(&conda("phps/7.4/bin/php"));
    check(&conda("phps/8.5/bin/php"));
}

fn check_opcache(program: &Path) {
    let settings = [
        "opcache.enable_cli=1",
        "opcache.jit=on",
        "opcache.jit_buffer_size=8M",
    ];
    let php = Explained::start(&mut php(program, &settings));
    let scripts = php.mapped("PHP opcache", "reserved");
    assert_near("scripts", scripts, php.truth("opcache"), 1.0);
    assert_near(
        "code",
        php.mapped("PHP JIT code", "reserved"),
        php.truth("jit"),
        1.0,
    );
    assert_eq!(php.under("shared/opcache"), php.under("shared"));
}

#[test]
fn the_opcache_is_named() {
    check_opcache(Path::new("php"));
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn an_opcache_that_is_built_in_is_named() {
    check_opcache(&conda("phps/8.5/bin/php"));
}

#[test]
fn the_stacks_of_fibers_are_named() {
    let mut php = Explained::start(&mut php("php", &["fiber.stack_size=256K"]));
    assert_eq!(php.under("runtime/php"), 0);
    php.tell(
        "for ($n = 0; $n < 1000; $n++) ($all[] = new Fiber(fn() => Fiber::suspend()))->start();",
    );
    php.assert_rows_explain_themselves();
    // The kernel may merge a few with a mapping that lies right after them.
    let stacks = php.mapped("PHP fiber stack", "committed");
    assert_near("stacks", stacks, 1000 * (256 << 10), 5.0);
    php.assert_unexplained_within(1);
}

fn ledger_of_worker(fpm: &PhpFpm) -> Explanation {
    let pid = fpm.worker();
    let printed = at_rest(&pid, || json("explain", &pid)).to_string();
    ptally_formats::json::read_ledger(&printed).unwrap()
}

#[test]
fn a_worker_of_php_fpm_is_read_within_a_request() {
    let fpm = PhpFpm::start("");
    let (used, _connection) = fpm.hold(PHP_WORK);
    let ledger = ledger_of_worker(&fpm);
    check_heap(&ledger, used);
    assert!(ledger.resident_under("shared/opcache/scripts") > 0);
}

#[test]
fn an_idle_worker_keeps_chunks_that_a_new_one_does_not() {
    let fpm = PhpFpm::start("");
    fpm.serve(PHP_WORK);
    let idle = ledger_of_worker(&fpm);
    assert!(idle.unexplained() < idle.rss / 100);
    let found = &idle.findings[0];
    assert!(found.remedy.contains("pm.max_requests"), "{found:?}");

    let fpm = PhpFpm::start("pm.max_requests = 1");
    let first = fpm.worker();
    fpm.serve(PHP_WORK);
    crate::support::eventually("it is replaced", || fpm.worker() != first);
    let saved = idle.anonymous - ledger_of_worker(&fpm).anonymous;
    assert_near("saved", saved, found.saves.unwrap(), 10.0);
}

#[test]
fn with_malloc_in_its_place_no_heap_is_made_up() {
    let php = Explained::start(php("php", &[]).env("USE_ZEND_ALLOC", "0"));
    php.assert_unexplained_within(1);
    assert_eq!(php.typed().heaps.len(), 1);
    assert_eq!(php.ledger["notes"], serde_json::json!([]));
}

#[test]
fn a_heap_that_does_not_add_up_keeps_its_small_blocks_unsplit_and_a_note_says_so() {
    let php = Explained::start(&mut php("php", &[]));
    let counted = number(&php.ledger["heaps"][0]["live"]);
    let ledger = crate::distorted::ledger(&php, |_, word| word + 8 * u64::from(word == counted));
    assert!(ledger.unexplained() < ledger.rss / 100);
    assert!(ledger.resident_under("heap/unsplit") > counted);
    assert_eq!(zend(&ledger).counter.as_ref().unwrap().value, None);
    assert!(ledger.notes.concat().contains("do not add up"));
}

#[test]
fn pages_in_swap_cost_little_more_than_themselves() {
    let php = Explained::start(&mut php("php", &[]));
    let ledger = crate::distorted::with_pages_in_swap(&php, |page| page % 512 % 16 == 5);
    assert!(ledger.unexplained() < ledger.rss / 100);
    assert!(ledger.resident_under("heap/unsplit") < ledger.rss / 50);
    for row in ["heap/live", "heap/free"] {
        assert_near(
            row,
            ledger.resident_under(row),
            php.under(row) / 16 * 15,
            5.0,
        );
    }
}

#[test]
fn free_pages_in_chunks_that_values_pin_are_part_of_the_saving() {
    let [scattered, packed] = ["$n % 50 == 0", "$n < 4000"].map(|stays| {
        let script = format!(
            "for ($n = 0; $n < 200000; $n++) $all[] = ['id' => $n, 's' => str_repeat('x', 100) . $n];
             for ($n = 0; $n < 200000; $n++) if (!({stays})) unset($all[$n]);
             gc_mem_caches(); echo '{{}}', PHP_EOL; fgets(STDIN);"
        );
        let mut php = std::process::Command::new("php");
        Explained::start(php.args(["-d", "memory_limit=-1", "-r", &script])).typed()
    });
    let found = &scattered.findings[0];
    assert_eq!(found.kind, ptally_ledger::FindingKind::Fragmentation);
    let saved = scattered.anonymous - packed.anonymous;
    assert_near("saved", saved, found.saves.unwrap(), 15.0);
}
