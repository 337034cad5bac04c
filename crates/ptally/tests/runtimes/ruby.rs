use crate::scripts::ruby;
use crate::support::assert_near;
use crate::{Explained, conda};
use std::path::Path;

const HEAP: &str = "runtime/ruby/heap";

fn check_heap(ruby: &Explained) {
    ruby.assert_unexplained_within(1);
    assert_eq!(ruby.under("runtime/ruby/heap/unsplit"), 0);
    let used = ruby.under("runtime/ruby/heap/used");
    assert_near("used", used, ruby.truth("used"), 1.0);
    assert_near("pages", ruby.under(HEAP), ruby.truth("pages"), 0.5);
    let free = ruby.under("runtime/ruby/heap/free");
    assert_near("free", free, ruby.truth("pages") - ruby.truth("used"), 3.0);
    let strings = ruby.count("Ruby objects", "String");
    assert_near("strings", strings, ruby.truth("strings"), 1.0);
    assert!(ruby.under("runtime/ruby/fibers") >= ruby.truth("fibers") * 4096);
}

fn check(program: &Path, remedy: &str) {
    let mut ruby = Explained::start(&mut ruby(program, &[]));
    check_heap(&ruby);
    ruby.apply_remedy(remedy, "", 25.0);
    assert!(!ruby.ledger["findings"].to_string().contains(remedy));
}

#[test]
fn the_systems_ruby_agrees_with_its_collector_and_gives_back_what_is_predicted() {
    check(Path::new("ruby"), "GC.compact");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn other_rubies_do_too() {
    check_heap(&Explained::start(&mut ruby(
        conda("rubies/2.7/bin/ruby"),
        &[],
    )));
    check(&conda("rubies/3.3/bin/ruby"), "Process.warmup");
    check(&conda("rubies/4.0/bin/ruby"), "Process.warmup");
}

#[test]
#[ignore = "scripts/test-conda runs it"]
fn yjits_code_is_named() {
    let options = ["--yjit", "--yjit-call-threshold=1"];
    let mut ruby = Explained::start(&mut ruby(conda("rubies/4.0/bin/ruby"), &options));
    // Code is compiled after each figure is taken, so a ledger lies between that and the next.
    let (least, code) = (ruby.truth("jit"), ruby.under("runtime/ruby/jit"));
    ruby.tell("");
    let bounds = least..=ruby.truth("jit");
    assert!(least > 0 && bounds.contains(&code), "{code}: {bounds:?}");
}

#[test]
fn pages_of_an_unknown_layout_are_still_rubys_and_a_note_says_so() {
    let ruby = Explained::start(&mut ruby("ruby", &[]));
    // Spoils the counts in each record, which begin with slots of 40 bytes that fill 16 KiB.
    let is_counts = |word: u64| word & 0xffff == 40 && (408..=409).contains(&(word >> 16 & 0xffff));
    let ledger = crate::distorted::ledger(&ruby, |_, word| if is_counts(word) { 7 } else { word });
    let unsplit = ledger.resident_under("runtime/ruby/heap/unsplit");
    assert_eq!(unsplit, ledger.resident_under(HEAP));
    assert_near("pages", unsplit, ruby.under(HEAP), 1.0);
    assert!(ledger.notes.concat().contains("not laid out as in"));
}

#[test]
fn pages_in_swap_cost_little_more_than_themselves() {
    let ruby = Explained::start(&mut ruby("ruby", &[]));
    let ledger = crate::distorted::with_pages_in_swap(&ruby, |page| page % 31 == 0);
    assert!(ledger.unexplained() < ledger.rss / 100);
    let heap = ledger.resident_under(HEAP);
    assert_near("pages", heap, ruby.under(HEAP) / 31 * 30, 1.0);
    assert!(ledger.resident_under("runtime/ruby/heap/unsplit") < heap / 15);
}

#[test]
fn a_leak_of_objects_is_the_verdict_and_is_not_named_by_mallocs_blocks() {
    let mut ruby = Explained::start(&mut ruby("ruby", &[]));
    ruby.tell("$small = Array.new(1_500_000) { Object.new }");
    let mut explain = std::process::Command::new(crate::support::PTALLY);
    let said = crate::support::stdout_of(explain.args(["explain", &ruby.running.pid()]));
    assert!(said.contains("% is Ruby's objects."), "{said}");

    ruby.tell("$large = Array.new(80_000) { 'x' * 1000 }");
    let findings = ruby.typed().findings;
    let group = |words| {
        &findings
            .iter()
            .find(|it| it.text.contains(words))
            .unwrap()
            .text
    };
    assert!(
        group("in Ruby objects").contains("instances of Ruby classes"),
        "{findings:?}"
    );
    assert!(
        group("in live blocks").contains("blocks of"),
        "{findings:?}"
    );
}
