//! Stacks that are written out, leaf first, and how they read.

use super::wrappers::Wrappers;
use super::{Line, Ranking, Stack, StackRow, blame};
use ptally_base::{Language, Origin, Provenance};
use ptally_store::{Amount, Frame, FrameKind, Metric, Symbol};
use std::rc::Rc;

/// A frame is `[MODULE!]NAME[@FILE:LINE]`, with `?` for no name. The modules `client`, `package`
/// and `built-in` make it Python's, and `kernel` a system call.
fn lines(stack: &str) -> Vec<Rc<Line>> {
    let frame = |text: &str| {
        let (module, rest) = text.split_once('!').unwrap_or(("/srv/app", text));
        let (name, place) = rest.split_once('@').unwrap_or((rest, ""));
        let (place, language) = (place.rsplit_once(':'), Language::Python);
        let symbol = Symbol {
            name: name.to_owned(),
            file: place.map(|(file, _)| file.to_owned()),
            line: place.map(|(_, line)| line.parse().unwrap()),
            provenance: (module.parse::<Origin>().ok())
                .map(|origin| Provenance { language, origin }),
        };
        let frame = Frame {
            name: format!("{module}+0x10"),
            kind: [FrameKind::Native, FrameKind::Kernel][usize::from(module == "kernel")],
            symbols: Vec::from_iter((name != "?").then_some(symbol)),
            ..Frame::default()
        };
        Line::all_of(&frame, module)
    };
    stack.split("; ").flat_map(frame).map(Rc::new).collect()
}

const START: &str = "libc.so.6!?; libc.so.6!__libc_start_main; ?";

fn allocation(stack: &str, wrappers: &Wrappers) -> String {
    Stack::arranged(&lines(&format!("{stack}; {START}")), Some(wrappers)).to_string()
}

#[test]
fn an_allocation_leads_with_the_users_line() {
    for (stack, shown) in [
        ("xmalloc@u.c:1; load@a.c:7; main@a.c:9", "a.c:7 load ← main"),
        ("load_alloc@a.c:7; main@a.c:9", "a.c:7 load_alloc ← main"),
        (
            "libc.so.6!strdup; walk@a.c:3; walk@a.c:4; walk@a.c:4; main@a.c:9",
            "a.c:3 walk ← main",
        ),
        (
            "std::allocator<int>::allocate@v.h:1; std::vector<int>::push_back@v.h:2; \
             add@a.cc:5; std::function<void>::operator()@f.h:3; main@a.cc:9",
            "a.cc:5 add (in std::vector::push_back) ← main",
        ),
        (
            "alloc::vec::from_elem@/rustc/1/v.rs:1; app::main@main.rs:3; \
             std::rt::lang_start_internal@/rustc/1/rt.rs:1; main",
            "main.rs:3 app::main (in alloc::vec::from_elem)",
        ),
        (
            "?; ztrymalloc; zmalloc; ?; dictAdd; ?; ?; aeMain; main",
            "dictAdd ← /srv/app+0x10 ← aeMain ← main",
        ),
        ("?; ?; main", "/srv/app+0x10 ← main"),
        (
            "/usr/lib/libz.so!grow@z.c:1; /usr/lib/libz.so!deflateInit; pack@a.c:4; main@a.c:9",
            "a.c:4 pack (in deflateInit) ← main",
        ),
    ] {
        assert_eq!(allocation(stack, &Wrappers::default()), shown);
    }
}

#[test]
fn an_interpreter_and_a_framework_are_left_out() {
    let evaluate = "python3.11!?; python3.11!_PyEval_EvalFrameDefault@ceval.c:5";
    for (stack, shown) in [
        (
            "/v/site-packages/n.so!empty@n.c:1; #; package!_read@io.py:9; #; package!read_csv@io.py:2; \
             #; client!load@job.py:24; #; built-in!wrapper@functools.py:3; #; client!view@app.py:5; \
             #; package!run@gunicorn.py:8; #; built-in!_run_code@runpy.py:1; #",
            "job.py:24 load (in read_csv) ← view",
        ),
        ("#; client!<module>@job.py:3; #", "job.py:3 <module>"),
        (
            "#; package!<module>@p.py:1; built-in!_load@<frozen importlib._bootstrap>:1; \
             client!<module>@job.py:1; #",
            "job.py:1 <module> (in import)",
        ),
        (
            "#; built-in!loads@json.py:3; package!read@p.py:2; built-in!run@threading.py:1; #",
            "p.py:2 read (in loads)",
        ),
        (
            "/srv/mine.so!fill@mine.c:8; #; client!load@job.py:2; #",
            "mine.c:8 fill ← load",
        ),
        // Before the first line of Python has run, the interpreter is all there is.
        (
            "python3.11!PyMem_Malloc; python3.11!Py_Init; python3.11!main",
            "Py_Init ← main",
        ),
    ] {
        assert_eq!(
            allocation(&stack.replace('#', evaluate), &Wrappers::default()),
            shown
        );
    }
}

#[test]
fn time_stays_with_native_code_and_a_system_call_keeps_its_name() {
    for (stack, shown) in [
        (
            "libc.so.6!memcpy; copy@a.c:2; main@a.c:9",
            "memcpy ← copy ← main",
        ),
        (
            "kernel!read; libc.so.6!__read; python3!?; client!load@job.py:2; python3!main",
            "job.py:2 load (in read)",
        ),
    ] {
        let stack = Stack::arranged(&lines(&format!("{stack}; {START}")), None);
        assert_eq!(stack.to_string(), shown);
    }
}

#[test]
fn a_wrapper_of_any_name_is_known_by_its_callers_and_sizes() {
    let mut wrappers = Wrappers::default();
    for n in 0..6 {
        wrappers.learn(&lines(&format!("need@u.c:1; user{n}@a.c:2")), 16 << n);
        wrappers.learn(&lines(&format!("new_node@u.c:5; user{n}@a.c:3")), 48);
    }
    for caller in ["user0", "user1"] {
        let stack = format!("take_alloc@u.c:8; pool_alloc@u.c:9; {caller}@a.c:4");
        wrappers.learn(&lines(&stack), 48);
    }
    for (inner, shown) in [
        ("need@u.c:1", "a.c:2 user0 (in need)"),
        ("new_node@u.c:5", "u.c:5 new_node ← user0"),
        ("take_alloc@u.c:8; pool_alloc@u.c:9", "a.c:2 user0"),
    ] {
        assert_eq!(
            allocation(&format!("{inner}; user0@a.c:2"), &wrappers),
            shown
        );
    }
}

fn ranking(stacks: &[(String, i64)]) -> Ranking {
    let row = |(stack, value): &(String, i64)| StackRow {
        stack: Stack::arranged(&lines(stack), Some(&Wrappers::default())),
        amount: Amount {
            value: *value,
            ..Amount::default()
        },
        sites: Vec::new(),
    };
    Ranking::of_rows(Metric::Live, stacks.iter().map(row).collect())
}

#[test]
fn stacks_that_read_the_same_are_one_and_a_function_counts_once_in_each() {
    let stacks = [
        ("xmalloc@u.c:1; load@a.c:7; main@a.c:20", 5),
        ("xcalloc@u.c:2; load@a.c:7; main@a.c:21", 4),
        ("load@a.c:8; parse@a.c:3; load@a.c:9; main@a.c:20", 2),
        ("parse@a.c:2; load@a.c:9; main@a.c:20", 6),
    ];
    let ranking = ranking(&stacks.map(|(stack, value)| (stack.to_owned(), value)));
    let merged = ranking.stacks(8);
    assert_eq!(
        merged
            .iter()
            .map(|row| row.amount.value)
            .collect::<Vec<_>>(),
        [9, 6, 2]
    );
    assert_eq!(merged[0].stack.lines[1].to_string(), "a.c main");
    let functions = ranking.functions().into_iter();
    let functions =
        functions.map(|row| format!("{} {} {}", row.line, row.own.value, row.total.value));
    assert_eq!(
        functions.collect::<Vec<_>>(),
        ["a.c load 11 17", "a.c:2 parse 6 8"]
    );
}

#[test]
fn several_paths_are_blamed_on_what_they_have_in_common() {
    let handled = "path#@a.c:1#; handle@a.c:30; serve@a.c:40; main@a.c:50";
    let causes = |template: &str, values: &[i64]| {
        let path = |(n, &value): (usize, _)| (template.replace('#', &n.to_string()), value);
        let mut stacks: Vec<_> = values.iter().enumerate().map(path).collect();
        stacks.push(("index@b.c:1; main@a.c:49".to_owned(), 70));
        let causes = blame(&ranking(&stacks), 30).into_iter();
        let causes = causes.map(|cause| format!("{} {cause}", cause.stacks.total.value));
        causes.collect::<Vec<_>>().join("; ")
    };
    for (template, values, blamed) in [
        (
            handled,
            &[20; 5][..],
            "100 on several paths from a.c handle; 70 at b.c:1 index",
        ),
        (
            handled,
            &[1; 100],
            "100 on several paths from a.c handle; 70 at b.c:1 index",
        ),
        (
            handled,
            &[50, 40],
            "70 at b.c:1 index; 50 at a.c:10 path0; 40 at a.c:11 path1",
        ),
        (
            handled,
            &[300, 5, 5, 5],
            "300 at a.c:10 path0; 70 at b.c:1 index",
        ),
        (
            "keep@a.c:2; path#@a.c:1#; main@a.c:50",
            &[20; 5],
            "100 at a.c:2 keep; 70 at b.c:1 index",
        ),
    ] {
        assert_eq!(causes(template, values), blamed);
    }
}

#[test]
fn a_lock_of_one_source_line_is_one_wait_however_its_threads_are_parked() {
    let merged = |reason: &str| {
        let row = |(via, value): (&str, i64)| {
            let stack =
                format!("kernel!{reason}; kernel!futex; libc.so.6!{via}; client!hot@m.py:2");
            StackRow {
                stack: Stack::arranged(&lines(&stack), None),
                amount: Amount {
                    value,
                    ..Amount::default()
                },
                sites: Vec::new(),
            }
        };
        let rows = [("pthread_cond_wait", 3), ("pthread_cond_timedwait", 1)].map(row);
        let rows = Ranking::of_rows(Metric::Wait, rows.into()).stacks(8);
        Vec::from_iter(
            rows.iter()
                .map(|row| format!("{} {}", row.amount.value, row.stack)),
        )
    };
    assert_eq!(merged("[lock]"), ["4 [lock] m.py:2 hot"]);
    assert_eq!(merged("[condition]").len(), 2);
}
