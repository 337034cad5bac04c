//! An interpreted frame on a heap that is built by hand, whole and damaged.

use super::layout::Kind;
use super::*;
use crate::{NativeFrame, Text};

const START: u64 = 0x10_0000;

fn exports(version: (u32, u32), tagged_size: u32) -> impl Fn(&core::ffi::CStr) -> Option<u32> {
    move |name| match name.to_str().unwrap() {
        name if name.contains("major") => Some(version.0),
        name if name.contains("minor") => Some(version.1),
        "v8dbg_TaggedSize" => Some(tagged_size),
        "v8dbg_CodeKindBaseline" => Some(10),
        name if name.ends_with("SHARED_FUNCTION_INFO_TYPE") => Some(282),
        name if name.contains("JSFunction__shared") => Some(32),
        name if name.contains("BytecodeArray__data") => Some(64),
        _ => None,
    }
}

fn layout() -> &'static Layout {
    Layout::find(exports((13, 6), 8)).unwrap()
}

#[derive(Clone)]
struct Words(Vec<u64>);

impl Words {
    fn object(&mut self, words: &[u64]) -> u64 {
        self.0.extend(words);
        START + 8 * (self.0.len() - words.len()) as u64 + 1
    }

    fn typed(&mut self, instance_type: u16, fields: &[u64]) -> u64 {
        let map = self.object(&[START + 1, u64::from(instance_type) << 32]);
        self.object(&[&[map], fields].concat())
    }

    fn of_kind(&mut self, kind: Kind, fields: &[u64]) -> u64 {
        self.typed(layout().types[kind as usize], fields)
    }

    fn with_bytes(&mut self, instance_type: u16, bytes: &[u8]) -> u64 {
        let object = self.typed(instance_type, &[(bytes.len() as u64) << 32]);
        let word =
            |bytes: &[u8]| (bytes.iter()).rfold(0, |word, &byte| word << 8 | u64::from(byte));
        self.0.extend(bytes.chunks(8).map(word));
        object
    }

    /// The function, file and line of the frame whose slots are the last words.
    fn read(&self, is_current: bool) -> Option<(String, String, Option<u32>)> {
        let bytes: Vec<u8> = self.0.iter().flat_map(|word| word.to_le_bytes()).collect();
        let memory = &|address: u64, into: &mut [u8]| {
            let rest = bytes.get(usize::try_from(address.checked_sub(START)?).ok()?..)?;
            into.copy_from_slice(rest.get(..into.len())?);
            Some(())
        };
        let (layout, caches) = (layout(), &Caches::default());
        let heap = Heap {
            memory,
            layout,
            caches,
        };
        let fp = START + bytes.len() as u64;
        let frame = Frame {
            native: NativeFrame { pc: 1, sp: 0, fp },
            stack: memory,
            is_generated: false,
            is_last_with_fp: true,
            interrupted: None,
            is_current,
        };
        let [Some(Site::Function(running)), None] = heap.sites(&frame) else {
            return None;
        };
        let (mut name, mut file) = (Text::<32>::default(), Text::<32>::default());
        let found = heap.describe(heap.calls(&running).as_slice()[0], &mut name, &mut file)?;
        let [name, file] = [name, file].map(|it| String::from_utf8(it.as_bytes().into()).unwrap());
        Some((name, file, found.line))
    }
}

/// `o.f` starts on line 2 of a.js, and runs line 4 if its bytecode `has_positions`.
fn frame(has_positions: bool) -> Words {
    const ONE_BYTE: u16 = 40;
    const CONCATENATED: u16 = 41;
    let small = |number: u64| number << 32;
    let mut heap = Words(Vec::new());
    heap.object(&[START + 1, small(layout().types[Kind::Map as usize].into())]);
    let [first, second, file, source] = ["o.", "f", "a.js", "\no.f = () => {\r\n\r g();\n}"]
        .map(|text| heap.with_bytes(ONE_BYTE, text.as_bytes()));
    let name = heap.typed(CONCATENATED, &[small(3), first, second]);
    let script = heap.of_kind(Kind::Script, &[&[source, file][..], &[0; 12]].concat());
    let scope = heap.of_kind(Kind::ScopeInfo, &[4 | 1 << 14, 0, 0, small(7), 0, name]);
    // The entry is at character 7, and the first instruction at 18.
    let table_type = layout().types[Kind::CodeTable as usize];
    let table = heap.with_bytes(table_type, &[0, 32, 2, 44]) * u64::from(has_positions);
    let bytecode = heap.of_kind(Kind::Bytecode, &[small(4), 0, table, 0, 0, 0, 0, 0]);
    let shared = heap.of_kind(
        Kind::SharedInfo,
        &[bytecode, small(!0), scope, 0, script, 0, 0],
    );
    let closure = heap.object(&[START + 1, 0, 0, 0, shared]);
    heap.object(&[small(63 + 2), bytecode, 0, closure, START + 1]);
    heap
}

#[test]
fn a_line_is_the_one_that_runs_or_else_the_functions_own() {
    let at = |line| Some(("o.f".to_owned(), "a.js".to_owned(), Some(line)));
    assert_eq!(frame(true).read(true), at(4));
    assert_eq!(frame(false).read(true), at(2));
}

#[test]
fn a_closure_that_was_overwritten_gives_no_other_functions_name() {
    let mut heap = frame(true);
    let slot = heap.0.len() - 2;
    heap.0[slot] += 8;
    assert_eq!(heap.read(false), None);
}

#[test]
fn no_damage_makes_the_reader_panic_or_hang() {
    let whole = frame(true);
    let extremes = [
        0,
        1,
        u64::MAX,
        u64::MAX << 32,
        u64::MAX >> 1,
        0x7fff_ffff << 32,
    ];
    let mut still_read = 0;
    for index in 0..whole.0.len() {
        for &word in whole.0.iter().chain(&extremes) {
            let mut damaged = whole.clone();
            damaged.0[index] = word;
            still_read += usize::from(damaged.read(index % 2 == 0).is_some());
        }
    }
    assert!(still_read > 0);
}

#[test]
fn another_release_or_build_is_refused() {
    for (version, tagged_size) in [((13, 7), 8), ((13, 6), 4)] {
        assert!(Layout::find(exports(version, tagged_size)).is_none());
    }
}
