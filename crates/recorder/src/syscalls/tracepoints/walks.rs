//! Walks copies of stacks, and remembers the walks.
//!
//! A walk depends only on the addresses that it reads: those of code, and those in the stack. They
//! are kept as its proof, and a copy that has the same ones in the same places is not walked.

use crate::modules::Modules;
use crate::space::{AddressSpace, NOW};
use crate::stacks::{Frame, Stacks};
use crate::unwind::{
    Code, CopiedStack, End, LiveStack, Memory, Start, Unwinder, has_runtime, note_mapping,
};
use ptally_os::CodeMapping;
use ptally_os::linux::perf::calls::FewRegisters;
use ptally_os::linux::ptrace::Tracee;
use ptally_process::Tid;
use ptally_store::CallsiteId;
use rustc_hash::FxHashMap;

/// For one stack pointer and program counter.
const MOST_PROOFS: usize = 48;
/// In all proofs of an image.
const MOST_WORDS: usize = 1 << 18;
/// A word that is less than this above the stack pointer may point into the stack.
const LARGEST_STACK: u64 = 1 << 30;

/// A return address may carry a signature in the bits above these.
const ADDRESS_BITS: u64 = match cfg!(target_arch = "aarch64") {
    true => (1 << 48) - 1,
    false => u64::MAX,
};

/// What a walk found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Found {
    pub stack: CallsiteId,
    /// Whether it ended for want of a word that the copy does not have.
    pub is_cut: bool,
}

struct Proof {
    registers: [Option<u64>; 5],
    /// Each with its offset in the copy.
    words: Box<[(usize, u64)]>,
    found: Found,
}

impl Proof {
    fn holds(&self, registers: &FewRegisters, copy: &[u8]) -> bool {
        let has = |&(at, word): &(usize, u64)| copy[at..].starts_with(&word.to_ne_bytes());
        self.words.iter().all(has)
            && (self.registers.iter().zip(registers.0))
                .all(|(needed, now)| needed.is_none_or(|needed| needed == now))
    }
}

/// The code of one process image, and the walks through it.
#[derive(Default)]
pub(super) struct Layout {
    space: AddressSpace,
    /// Whether it has had a runtime, whose frames are not all in a copy of the stack.
    pub has_runtime: bool,
    /// By stack pointer, program counter and length of the copy.
    proofs: FxHashMap<(u64, u64, usize), Vec<Proof>>,
    words: usize,
}

impl Layout {
    pub fn forked(&self) -> Self {
        Self {
            space: self.space.clone(),
            has_runtime: self.has_runtime,
            ..Self::default()
        }
    }

    fn forget(&mut self) {
        self.proofs.clear();
        self.words = 0;
    }
}

/// A copy that notes what is read of it.
struct Watched<'a> {
    copy: CopiedStack<'a>,
    read: &'a mut Vec<(usize, u64)>,
    has_missed: bool,
}

impl Memory for Watched<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        let word = self.copy.word(address);
        match word {
            Some(word) => self.read.push(((address - self.copy.start) as usize, word)),
            None => self.has_missed = true,
        }
        word
    }
}

#[derive(Default)]
pub(super) struct Walker {
    pub modules: Modules,
    pub stacks: Stacks,
    unwinder: Unwinder,
    /// By module.
    has_runtime: Vec<bool>,
    read: Vec<(usize, u64)>,
    window: Vec<u8>,
}

impl Walker {
    pub fn map(&mut self, layout: &mut Layout, tid: Tid, mapping: &CodeMapping) {
        note_mapping(&mut layout.space, &mut self.modules, tid, mapping, None, 0);
        let new = &self.modules.all()[self.has_runtime.len()..];
        self.has_runtime.extend(new.iter().map(has_runtime));
        if let Some(mapped) = layout.space.find(mapping.range.start, NOW) {
            layout.has_runtime |= self.has_runtime[mapped.module.0 as usize];
        }
        layout.forget();
    }

    pub fn walk(&mut self, layout: &mut Layout, registers: &FewRegisters, copy: &[u8]) -> Found {
        let sp = registers.sp();
        let key = (sp, registers.pc(), copy.len());
        let mut known = layout.proofs.get(&key).into_iter().flatten();
        if let Some(proof) = known.find(|proof| proof.holds(registers, copy)) {
            return proof.found;
        }
        self.read.clear();
        let mut memory = Watched {
            copy: CopiedStack {
                start: sp,
                bytes: copy,
            },
            read: &mut self.read,
            has_missed: false,
        };
        let code = Code {
            space: &layout.space,
            modules: &self.modules,
            time: NOW,
        };
        let walk = (self.unwinder).unwind(&registers.all(), Start::InCall, &mut memory, code, None);
        let mut has_generated_code = false;
        let frames = walk.frames();
        let frames = frames.inspect(|one| has_generated_code |= matches!(one, Frame::Jit { .. }));
        let found = Found {
            stack: self.stacks.intern(frames),
            is_cut: memory.has_missed && walk.end != End::Root,
        };
        // A guess that failed, or one that led to generated code, depends on other words too.
        if (walk.end == End::Root || found.is_cut) && !has_generated_code {
            let is_address = |word: u64| {
                word.wrapping_sub(sp) < LARGEST_STACK
                    || layout.space.find(word & ADDRESS_BITS, NOW).is_some()
            };
            self.read.retain(|&(_, word)| is_address(word));
            let proof = Proof {
                registers: registers.0.map(|word| is_address(word).then_some(word)),
                words: self.read[..].into(),
                found,
            };
            layout.words += proof.words.len() + 1;
            if layout.words > MOST_WORDS {
                layout.forget();
            }
            match layout.proofs.entry(key).or_default() {
                all if all.len() < MOST_PROOFS => all.push(proof),
                all => all[found.stack.0 as usize % MOST_PROOFS] = proof,
            }
        }
        found
    }

    /// Walks the stack of a thread that has not run since it had these `registers`.
    pub fn walk_in_place(
        &mut self,
        layout: &Layout,
        tid: Tid,
        registers: &FewRegisters,
        start: Start,
    ) -> Found {
        let read = |address, buffer: &mut [u8]| Tracee(tid).read(address, buffer);
        let mut memory = LiveStack::new(read, &mut self.window);
        let code = Code {
            space: &layout.space,
            modules: &self.modules,
            time: NOW,
        };
        let walk = (self.unwinder).unwind(&registers.all(), start, &mut memory, code, None);
        Found {
            stack: self.stacks.intern(walk.frames()),
            is_cut: !matches!(walk.end, End::Root | End::TooDeep),
        }
    }

    /// Whether the stack `whole` has the frames of `cut` at its leaf end.
    pub fn continues(&self, whole: CallsiteId, cut: CallsiteId) -> bool {
        let mut pairs = self
            .stacks
            .leaf_first(cut)
            .zip(self.stacks.leaf_first(whole));
        pairs.all(|(inner, same)| inner == same || *inner == Frame::Truncated)
    }
}
