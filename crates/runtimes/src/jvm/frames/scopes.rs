//! A compiled method's debug information: the methods, inlined ones too, that run at an address.

use super::blobs::Compiled;
use super::bytes::Stream;
use super::layout::Layout;
use super::methods::Methods;
use crate::frames::{Memory, Named, Thread};
use ptally_process::Address;
use rustc_hash::FxHashMap;
use std::ops::Range;

const DEEPEST_INLINING: usize = 256;

pub(super) struct Scopes {
    /// The described addresses in ascending order, each with its place in `stream`.
    described: Vec<(u64, u32)>,
    stream: Vec<u8>,
    metadata: Vec<u8>,
    /// By place in `stream`, innermost first.
    frames: FxHashMap<u32, Vec<Named>>,
}

impl Scopes {
    pub fn read(compiled: &Compiled, code: &Range<u64>, memory: &dyn Memory) -> Option<Self> {
        let bytes =
            |part: &Range<Address>| memory.bytes(part.start, part.end.offset_from(part.start)?);
        // A `PcDesc` is four numbers. The first two are the offsets of its code and of its scope.
        let pcs = bytes(&compiled.pcs)?;
        let records = pcs.as_chunks::<4>().0.as_chunks::<4>().0.iter();
        let described: Vec<_> = (records.map(|record| record.map(u32::from_le_bytes)))
            .map(|[pc, scope, ..]| (code.start + u64::from(pc), scope))
            .filter(|&(pc, scope)| scope != 0 && pc <= code.end)
            .collect();
        described.is_sorted_by_key(|(pc, _)| pc).then_some(())?;
        Some(Self {
            described,
            stream: bytes(&compiled.scopes)?,
            metadata: bytes(&compiled.metadata)?,
            frames: FxHashMap::default(),
        })
    }

    pub fn size(&self) -> usize {
        size_of_val(&self.described[..]) + self.stream.len() + self.metadata.len()
    }

    /// The first described address from `pc` on, and its scope.
    pub fn next(&self, pc: u64) -> Option<(u64, u32)> {
        let index = self.described.partition_point(|&(at, _)| at < pc);
        self.described.get(index).copied()
    }

    /// The scope of exactly `pc`.
    pub fn at(&self, pc: u64) -> Option<u32> {
        self.next(pc)
            .and_then(|(at, scope)| (at == pc).then_some(scope))
    }

    /// The frames of `scope`, innermost first, if they end with the method that was compiled.
    pub fn frames(
        &mut self,
        scope: u32,
        compiled: &Compiled,
        methods: &mut Methods,
        layout: &Layout,
        thread: &Thread,
    ) -> Option<&[Named]> {
        if !self.frames.contains_key(&scope) {
            let (mut frames, mut next, mut method) = (Vec::new(), scope, Address::NULL);
            while next != 0 && frames.len() < DEEPEST_INLINING {
                let mut stream = Stream {
                    rest: self.stream.get(next as usize..)?,
                    excludes_zero: layout.excludes_zero,
                };
                next = stream.unsigned()?;
                // Both count from 1. The bytecode 0 is the method's entry.
                let (number, bytecode) = (stream.unsigned()?, stream.unsigned()?);
                let word = (self.metadata.as_chunks().0).get(number.checked_sub(1)? as usize)?;
                method = Address(u64::from_le_bytes(*word));
                let found = methods.get(method, layout, thread)?;
                frames.push(found.frame(Some(bytecode.saturating_sub(1)), true));
            }
            (next == 0 && method == compiled.method).then_some(())?;
            self.frames.insert(scope, frames);
        }
        self.frames.get(&scope).map(Vec::as_slice)
    }
}
