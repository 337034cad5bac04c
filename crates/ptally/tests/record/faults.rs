//! Page faults by stack.

use crate::*;

#[test]
fn each_touched_page_is_a_fault_of_its_toucher() {
    let scratch = with_program("blocks");
    // Without --exact one fault in 16 is sampled, on each processor that the thread visits.
    for (flags, percent) in [
        ("-q -e faults --exact", 2.0),
        ("-q -e heap,cpu,faults", 20.0),
    ] {
        silently(&mut recorder(&scratch, flags, &["./blocks", "touch_pages"]));
        let faults = number(
            &scratch,
            "select sum(value) from metric_by_stack where metric = 'faults' and stack like '%;main;touch_pages'",
        );
        support::assert_near(flags, faults, 300, percent);
        assert_eq!(sql(&scratch, "select count(*) from process"), "1");
    }
}
