//! Sends a copy of the stack, where only the recorder can follow it.
//!
//! HotSpot's compiled frames keep no frame pointer, and their sizes and names are in tables that
//! stay as long as the code does. So a walk ends at the first generated frame, and the recorder
//! goes on with the reader that it has for CPU samples. Only what has changed is sent again.

use crate::arch::{Context, Registers};
use crate::elf::Loaded;
use crate::ring::DROPPED;
use crate::session::Session;
use crate::stacks::Stacks;
use crate::thread::Local;
use crate::unwind::Walk;
use crate::{elf, sys};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ptally_wire::{COPIED_BYTES, Copied, Event, MAX_FRAMES, ReturnAddresses};

const PAGE: usize = 4096;
/// The unit in which a stack is compared with its last copy.
const PIECE: usize = 256;
const PIECES: usize = COPIED_BYTES / PIECE;
const LONGEST_RUN: usize = MAX_FRAMES * 8;

static IS_NEEDED: AtomicBool = AtomicBool::new(false);

/// Whether walks end at generated code.
pub fn is_needed() -> bool {
    IS_NEEDED.load(Relaxed)
}

/// Is shown each module before any code that it generates can be on a stack.
pub fn notice(module: &Loaded) {
    if module.name().ends_with(b"libjvm.so") {
        IS_NEEDED.store(true, Relaxed);
    }
}

/// Sends all registers if a sample has interrupted generated code, whose caller may be in any.
pub fn send_registers(session: Session, context: &Context) {
    if is_needed()
        && elf::find::module_at(context.registers().pc).is_none()
        && let Some((thread, _)) = Local::get().identify(session, None)
    {
        let registers = context.general();
        let word = |index| registers.get(index).map_or(0, |&word: &usize| word as u64);
        session.send(Event::Copied {
            thread,
            part: Copied::Registers,
            words: ReturnAddresses::Indexed(registers.len(), &word),
        });
    }
}

/// What the recorder has of a thread's stack. All zeroes is nothing.
pub struct Copier {
    /// Changes every hash, and so voids those that are kept.
    salt: u64,
    /// Of each piece, by its address.
    hashes: [u64; PIECES],
}

impl Copier {
    /// Makes the next copy be sent whole.
    pub fn forget(&mut self) {
        // Other programs never touch its pages.
        if is_needed() {
            self.salt += 1;
        }
    }

    /// Gives `handle` the stack of `walk`, which ended at `generated`. Returns the position after
    /// it, or [`DROPPED`].
    #[inline(never)]
    pub fn send(
        &mut self,
        session: Session,
        (thread, handle): (u32, u32),
        walk: &Walk,
        generated: Registers,
    ) -> u64 {
        let send = |part, count, word: &dyn Fn(usize) -> u64| {
            session.send(Event::Copied {
                thread,
                part,
                words: ReturnAddresses::Indexed(count, word),
            })
        };
        let Registers { pc, sp, fp } = generated;
        let (start, end) = (sp & !(PIECE - 1), end_of_copy(sp));
        // What lies below the frame changes as we run.
        let word = |address: usize| match address >= sp {
            // SAFETY: only addresses below `end` are asked for, and all from `sp` on are readable.
            true => unsafe { (address as *const u64).read_volatile() },
            false => 0,
        };
        let mut unsent = start;
        for piece in (start..=end).step_by(PIECE) {
            let has_changed = piece < end && self.note(piece, word);
            if !has_changed || piece - unsent == LONGEST_RUN {
                let part = Copied::Words(unsent as u64);
                if unsent < piece
                    && send(part, (piece - unsent) / 8, &|at| word(unsent + 8 * at)) == DROPPED
                {
                    return DROPPED;
                }
                unsent = if has_changed { piece } else { piece + PIECE };
            }
        }
        let first = [pc, sp, fp, end];
        send(Copied::Stack(handle), first.len() + walk.depth(), &|at| {
            (first.get(at).copied()).unwrap_or_else(|| walk.pc(at - first.len())) as u64
        })
    }

    /// Returns whether the piece at `address` differs from the recorder's.
    fn note(&mut self, address: usize, word: impl Fn(usize) -> u64) -> bool {
        let mix = |hash: u64, word: u64| {
            let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
            (product >> 64) as u64 ^ product as u64
        };
        let words = (address..address + PIECE).step_by(8).map(word);
        let hash = words.fold(mix(!self.salt.rotate_right(16), address as u64), mix);
        core::mem::replace(&mut self.hashes[address / PIECE % PIECES], hash) != hash
    }
}

/// The end of the whole pieces that can be read from `sp` up, as far as a copy goes.
fn end_of_copy(sp: usize) -> usize {
    let start = sp & !(PIECE - 1);
    // A thread's descriptor lies above its stack, in the same mapping.
    let known = Stacks::get().native_end(sp);
    let top = known.or(Some(sys::pthread_self()).filter(|&top| top > sp));
    let end = top.map_or(usize::MAX, |top| top.saturating_add(PIECE - 1));
    // So may our own variables, which change with each allocation.
    let variables = Some(core::ptr::from_ref(Local::get()).addr()).filter(|&at| at > sp);
    let end = end.min(variables.unwrap_or(usize::MAX));
    let end = end.min(start.saturating_add(COPIED_BYTES)) & !(PIECE - 1);
    let mut pages = (sp & !(PAGE - 1)..end).step_by(PAGE);
    let unreadable = pages.find(|&page| known.is_none() && !sys::is_readable(page));
    unreadable.unwrap_or(end).max(start)
}
