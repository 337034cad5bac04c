//! The code cache's blobs by address. Their places are reused, so the header of one that is
//! remembered is read again before it is believed.

use super::bytes::Fields;
use super::is_fresh;
use super::layout::{CacheLayout, Layout, Parts};
use crate::frames::{Memory, Thread};
use crate::jvm::code_cache::{LARGEST_SEGMENT_SHIFT, MOST_HEAPS};
use ptally_process::{Address, WORD};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

const FREE_SEGMENT: u8 = 0xff;
const MOST_HOPS: usize = 4096;
const LONGEST_NAME: u64 = 96;
const MOST_BLOBS: usize = 1 << 16;

/// A piece of generated code.
#[derive(PartialEq)]
pub(super) struct Blob {
    pub code: Range<u64>,
    /// With the return address; 0 if its frames have no one size.
    pub frame_bytes: u64,
    /// The address before which its frame is not yet built.
    pub built_at: u64,
    pub kind: Kind,
}

#[derive(PartialEq)]
pub(super) enum Kind {
    Compiled(Compiled),
    Other(Role, Arc<str>),
}

/// What a blob that is no method is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Interpreter,
    /// Moves arguments between the interpreter's and compiled code's conventions.
    Adapter,
    /// Brings a virtual thread's frames back from the heap.
    Continuation,
    /// Is called by native code.
    Upcall,
    Stub,
}

#[derive(PartialEq)]
pub(super) struct Compiled {
    /// No other compilation has it.
    pub id: u64,
    pub method: Address,
    pub is_native: bool,
    /// Where a frame returns to once it is deoptimized, and where in it the true address then is.
    pub deopt_handlers: [u64; 2],
    pub original_pc: u64,
    pub pcs: Range<Address>,
    pub scopes: Range<Address>,
    pub metadata: Range<Address>,
}

/// What a blob's name tells.
#[derive(Clone)]
enum Name {
    Method { is_native: bool },
    Other(Role, Arc<str>),
}

struct Heap {
    memory: Range<u64>,
    segment_map: Address,
    shift: u32,
}

struct Known {
    block: Address,
    blob: Arc<Blob>,
    checked: u64,
}

#[derive(Default)]
pub(super) struct Blobs {
    /// Empty until the JVM is ready to run Java code.
    heaps: Vec<Heap>,
    asked_at: u64,
    /// Where Java code returns to when C++ has called it.
    pub call_return: u64,
    /// By the start of their code.
    known: BTreeMap<u64, Known>,
    /// By the address of the text.
    names: FxHashMap<Address, Name>,
}

impl Blobs {
    /// Finds the code cache, unless that has been done.
    pub fn look(&mut self, layout: &CacheLayout, thread: &Thread) {
        if self.heaps.is_empty() && self.asked_at < thread.time {
            self.asked_at = thread.now;
            self.call_return = thread.memory.u64(layout.call_return).unwrap_or(0);
            if self.call_return != 0 {
                self.heaps = heaps(layout, thread.memory).unwrap_or_default();
            }
        }
    }

    /// Whether `pc` lies in the code cache.
    pub fn holds(&self, pc: u64) -> bool {
        self.heaps.iter().any(|heap| heap.memory.contains(&pc))
    }

    pub fn at(&mut self, pc: u64, layout: &Layout, thread: &Thread) -> Option<Arc<Blob>> {
        self.holds(pc).then_some(())?;
        let below = self.known.range(..=pc).next_back();
        if let Some((&start, known)) = below.filter(|(_, known)| pc < known.blob.code.end) {
            let (block, blob) = (known.block, known.blob.clone());
            if is_fresh(known.checked, thread) {
                return Some(blob);
            }
            // Once the process has ended, nothing can have taken the place.
            let is_unchanged = header(block, layout, thread.memory).is_none_or(|header| {
                self.parse(block, &header, layout, thread.memory).as_ref() == Some(&blob)
            });
            if is_unchanged {
                self.known.get_mut(&start)?.checked = thread.now;
                return Some(blob);
            }
            self.known.remove(&start);
        }
        let block = self.block_of(pc, thread.memory)?;
        let header = header(block, layout, thread.memory)?;
        let blob = self.parse(block, &header, layout, thread.memory);
        let blob = Arc::new(blob.filter(|blob| blob.code.contains(&pc))?);
        if self.known.len() >= MOST_BLOBS {
            self.known.clear();
            self.names.clear();
        }
        (self.known.extract_if(blob.code.clone(), |_, _| true)).for_each(drop);
        let known = Known {
            block,
            blob: blob.clone(),
            checked: thread.now,
        };
        self.known.insert(blob.code.start, known);
        Some(blob)
    }

    /// Each segment's byte in the map says how far to go back towards the start of its block.
    fn block_of(&self, pc: u64, memory: &dyn Memory) -> Option<Address> {
        let heap = self.heaps.iter().find(|heap| heap.memory.contains(&pc))?;
        let mut segment = (pc - heap.memory.start) >> heap.shift;
        for _ in 0..MOST_HOPS {
            match memory.array(heap.segment_map + segment)? {
                [0] => return Some(Address(heap.memory.start + (segment << heap.shift))),
                [FREE_SEGMENT] => break,
                [back] => segment = segment.checked_sub(back.into())?,
            }
        }
        None
    }

    fn parse(
        &mut self,
        block: Address,
        header: &Fields,
        layout: &Layout,
        memory: &dyn Memory,
    ) -> Option<Blob> {
        (header.u8(layout.cache.is_used)? == 1).then_some(())?;
        let (skip, fields) = (layout.cache.block_size, &layout.blob);
        let int = |field: u64| header.u32(skip + field);
        let pointer = |field: u64| header.pointer(skip + field);
        let inside = |field| Some(block + skip + int(field)?);
        let code = match fields.parts {
            Parts::Together {
                code_begin,
                code_end,
                ..
            } => pointer(code_begin)?.0..pointer(code_end)?.0,
            Parts::Apart { code, data, .. } => inside(code)?.0..inside(data)?.0,
        };
        (block.0 < code.start && code.start < code.end && self.holds(code.end - 1)).then_some(())?;
        let compiled = |is_native| {
            let (deopt_handlers, pcs, scopes, metadata) = match fields.parts {
                Parts::Together {
                    deopt_handlers,
                    metadata,
                    scopes,
                    dependencies,
                    ..
                } => (
                    deopt_handlers.map(pointer),
                    inside(fields.pcs)?..inside(dependencies)?,
                    pointer(scopes)?..inside(fields.pcs)?,
                    inside(metadata)?..pointer(scopes)?,
                ),
                Parts::Apart {
                    deopt_handlers,
                    mutable,
                    mutable_size,
                    relocation_size,
                    immutable,
                    immutable_size,
                    scopes,
                    ..
                } => {
                    let part = |base, from, to| {
                        Some(pointer(base)? + int(from)?..pointer(base)? + int(to)?)
                    };
                    (
                        deopt_handlers.map(inside),
                        part(immutable, fields.pcs, scopes)?,
                        part(immutable, scopes, immutable_size)?,
                        part(mutable, relocation_size, mutable_size)?,
                    )
                }
            };
            Some(Compiled {
                id: int(fields.compile_id)?,
                method: pointer(fields.method)?,
                is_native,
                deopt_handlers: deopt_handlers.map(|at| at.unwrap_or_default().0),
                original_pc: int(fields.original_pc)?,
                pcs,
                scopes,
                metadata,
            })
        };
        let kind = match self.name(pointer(fields.name)?, memory)? {
            Name::Other(role, name) => Kind::Other(role, name),
            Name::Method { is_native } => Kind::Compiled(compiled(is_native)?),
        };
        // Both are -1 where they do not apply.
        let frame_words = u64::try_from(int(fields.frame_words)? as i32).unwrap_or(0);
        let built = header.u16(skip + fields.frame_complete)? as i16;
        Some(Blob {
            built_at: code.start + u64::try_from(built).unwrap_or(0),
            code,
            frame_bytes: frame_words * WORD,
            kind,
        })
    }

    fn name(&mut self, at: Address, memory: &dyn Memory) -> Option<Name> {
        if let Some(known) = self.names.get(&at) {
            return Some(known.clone());
        }
        let to_page_end = 4096 - at.0 % 4096;
        let bytes = (memory.bytes(at, LONGEST_NAME))
            .or_else(|| memory.bytes(at, to_page_end.min(LONGEST_NAME)))?;
        let text = bytes.split(|&byte| byte == 0).next()?;
        let text = str::from_utf8(text).ok().filter(|text| !text.is_empty())?;
        let has = |part| text.to_ascii_lowercase().contains(part);
        let other = |role| Name::Other(role, format!("[{text}]").into());
        let name = match text {
            "nmethod" => Name::Method { is_native: false },
            "native nmethod" => Name::Method { is_native: true },
            "Interpreter" => other(Role::Interpreter),
            _ if has("i2c") => other(Role::Adapter),
            _ if has("continuation") => other(Role::Continuation),
            _ if has("upcall_stub") => other(Role::Upcall),
            _ => other(Role::Stub),
        };
        Some(self.names.entry(at).or_insert(name).clone())
    }
}

fn header(block: Address, layout: &Layout, memory: &dyn Memory) -> Option<Fields> {
    Fields::read(memory, block, layout.cache.block_size + layout.blob.size)
}

fn heaps(layout: &CacheLayout, memory: &dyn Memory) -> Option<Vec<Heap>> {
    let array = memory.pointer(layout.heaps)?;
    let items = memory.pointer(array + layout.heap_items)?;
    let read = |index: u32| {
        let heap = memory.pointer(items + u64::from(index) * WORD)?;
        let bound = |space, end| memory.pointer(heap + space + end);
        Some(Heap {
            memory: bound(layout.memory, layout.low)?.0..bound(layout.memory, layout.high)?.0,
            segment_map: bound(layout.segment_map, layout.low)?,
            shift: (memory.u32(heap + layout.segment_shift))
                .filter(|&shift| shift <= LARGEST_SEGMENT_SHIFT)?,
        })
    };
    (0..memory.u32(array + layout.heap_count)?.min(MOST_HEAPS))
        .map(read)
        .collect()
}
