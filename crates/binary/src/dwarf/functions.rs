//! A unit's functions, the calls inlined into them, and the scopes that hold them.

use super::ranges::Extent;
use super::unit::Unit;
use super::value::Value;
use crate::Function;
use crate::intervals::Intervals;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Room for this many inlined calls spares most chains a second allocation.
const USUAL_DEPTH: usize = 16;

pub(super) struct Functions {
    by_address: Intervals<u32>,
    bodies: Vec<Body>,
    /// Namespaces, classes and functions that have children, in the unit's order.
    scopes: Vec<Scope>,
    /// Whether an entry could not be read.
    pub damaged: bool,
}

struct Scope {
    entries: Range<u32>,
    parent: Option<u32>,
}

/// A function that was compiled on its own.
pub(super) struct Body {
    pub offset: u64,
    pub low_address: Option<u64>,
    /// Its description, once asked for.
    pub function: OnceLock<Option<Arc<Function>>>,
    calls: OnceLock<Calls>,
}

/// An inlined call.
#[derive(Default)]
pub(super) struct Call {
    /// The entry that names the called function.
    pub offset: u64,
    pub low_address: Option<u64>,
    pub file: Option<u32>,
    pub line: u32,
    pub column: u32,
    pub discriminator: u32,
    /// The called function's description, once asked for.
    pub function: OnceLock<Option<Arc<Function>>>,
}

/// Where a call lies, among the addresses and among the calls.
struct Outline {
    /// From the start of its first range to the end of its last.
    span: Range<u64>,
    ranges: Range<u32>,
    /// The number of the first call that is not inside this one.
    after: u32,
}

/// A function's inlined calls, each followed by those inside it.
#[derive(Default)]
struct Calls {
    calls: Vec<Call>,
    /// By call, apart from `calls` so that a search reads little memory.
    outlines: Vec<Outline>,
    ranges: Vec<Range<u64>>,
}

impl Functions {
    /// Keeps whatever comes before an entry that cannot be read.
    pub fn read(unit: &Unit) -> Self {
        let (mut ranges, mut bodies, mut scopes) = (Vec::new(), Vec::new(), Vec::<Scope>::new());
        let mut entries = unit.entries(unit.header.size as u64);
        // The innermost scope, and what it was outside each entry whose children we are in.
        let mut scope = None;
        let mut outer = Vec::new();
        loop {
            let offset = entries.offset();
            let Some(entry) = entries.next_entry() else {
                break;
            };
            let Some(entry) = entry else {
                let outside = outer.pop().flatten();
                if let Some(closed) = scope.filter(|_| scope != outside) {
                    scopes[closed as usize].entries.end = offset as u32;
                }
                scope = outside;
                continue;
            };
            if entry.has_children {
                outer.push(scope);
                if is_scope(entry.tag) {
                    scopes.push(Scope {
                        entries: offset as u32..u32::MAX,
                        parent: scope,
                    });
                    scope = Some(scopes.len() as u32 - 1);
                }
            }
            if entry.tag == gimli::DW_TAG_subprogram && entry.has_code {
                let mut extent = Extent::default();
                let Some(()) = entries.read(entry, |name, value| extent.note(name, value)) else {
                    break;
                };
                extent.for_each(unit, |range| ranges.push((range, bodies.len() as u32)));
                bodies.push(Body {
                    offset,
                    low_address: extent.low(unit),
                    function: OnceLock::new(),
                    calls: OnceLock::new(),
                });
            } else if entries.skip(entry).is_none() {
                break;
            }
        }
        // Of two descriptions of the same code, the later is taken, as llvm-symbolizer does.
        ranges.reverse();
        Self {
            by_address: Intervals::new(ranges),
            bodies,
            scopes,
            damaged: !outer.is_empty(),
        }
    }

    pub fn at(&self, address: u64) -> Option<&Body> {
        self.by_address
            .holding(address)
            .next()
            .map(|&index| &self.bodies[index as usize])
    }

    /// The entries of the scopes around the entry at `offset`, innermost first.
    pub fn scopes_around(&self, offset: u64) -> impl Iterator<Item = u64> {
        let before = self
            .scopes
            .partition_point(|scope| u64::from(scope.entries.start) < offset);
        let parent = |scope: &&Scope| scope.parent.map(|index| &self.scopes[index as usize]);
        std::iter::successors(self.scopes[..before].last(), parent)
            .filter(move |scope| u64::from(scope.entries.end) > offset)
            .map(|scope| scope.entries.start.into())
    }
}

fn is_scope(tag: gimli::DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_namespace
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_structure_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_subprogram
    )
}

impl Body {
    /// The inlined calls that hold `address`, outermost first.
    pub fn calls_at(&self, unit: &Unit, address: u64) -> Vec<&Call> {
        let Calls {
            calls,
            outlines,
            ranges,
        } = self.calls.get_or_init(|| {
            let mut calls = Calls::default();
            calls.read(unit, self.offset);
            calls
        });
        let mut chain = Vec::with_capacity(USUAL_DEPTH);
        let (mut index, mut end) = (0, calls.len());
        while let Some(call) = outlines[..end].get(index) {
            let own = || &ranges[call.ranges.start as usize..call.ranges.end as usize];
            let after = (call.after as usize).min(end);
            if call.span.contains(&address) && own().iter().any(|range| range.contains(&address)) {
                chain.push(&calls[index]);
                (index, end) = (index + 1, after);
            } else {
                index = after;
            }
        }
        chain
    }
}

impl Calls {
    fn read(&mut self, unit: &Unit, function: u64) -> Option<()> {
        let mut entries = unit.entries(function);
        // For each entry whose children we are in, its number if it is a call.
        let mut open: Vec<Option<usize>> = Vec::new();
        // The depth of a function nested in this one, whose calls are its own.
        let mut nested_at = None;
        loop {
            let offset = entries.offset();
            if let Some(entry) = entries.next_entry()? {
                let is_call = entry.tag == gimli::DW_TAG_inlined_subroutine && nested_at.is_none();
                if is_call {
                    let mut call = Call {
                        offset,
                        ..Call::default()
                    };
                    let mut extent = Extent::default();
                    entries.read(entry, |name, value| call.note(name, value, &mut extent))?;
                    let first = self.ranges.len() as u32;
                    extent.for_each(unit, |range| self.ranges.push(range));
                    call.low_address = extent.low(unit);
                    let own = self.ranges[first as usize..].iter().cloned();
                    let span = own.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
                    self.outlines.push(Outline {
                        span: span.unwrap_or_default(),
                        ranges: first..self.ranges.len() as u32,
                        after: if entry.has_children {
                            u32::MAX
                        } else {
                            self.calls.len() as u32 + 1
                        },
                    });
                    self.calls.push(call);
                } else {
                    entries.skip(entry)?;
                }
                if entry.has_children {
                    if entry.tag == gimli::DW_TAG_subprogram && !open.is_empty() {
                        nested_at.get_or_insert(open.len());
                    }
                    open.push(is_call.then(|| self.calls.len() - 1));
                }
            } else {
                if let Some(call) = open.pop()? {
                    self.outlines[call].after = self.calls.len() as u32;
                }
                nested_at = nested_at.filter(|&depth| depth < open.len());
            }
            if open.is_empty() {
                return Some(());
            }
        }
    }
}

impl Call {
    #[inline]
    fn note<'a>(&mut self, name: gimli::DwAt, value: Value<'a>, extent: &mut Extent<'a>) {
        match (name, value) {
            (gimli::DW_AT_abstract_origin, Value::UnitReference(origin)) => self.offset = origin,
            (gimli::DW_AT_call_file, Value::Number(file)) => self.file = Some(file as u32),
            (gimli::DW_AT_call_line, Value::Number(line)) => self.line = line as u32,
            (gimli::DW_AT_call_column, Value::Number(column)) => self.column = column as u32,
            (DW_AT_GNU_DISCRIMINATOR, Value::Number(number)) => self.discriminator = number as u32,
            _ => extent.note(name, value),
        }
    }
}

const DW_AT_GNU_DISCRIMINATOR: gimli::DwAt = gimli::DwAt(0x2136);
