//! The modules that a stack passes through: their unwind rules, and telling the recorder of each
//! before any stack uses it.

use crate::arch::SIGNAL_RETURN;
use crate::elf::{Loaded, find::module_at};
use crate::facts::{Fact, Facts};
use crate::machine_code::Call;
use crate::runtimes::copier;
use crate::session::Session;
use crate::unwind::rule::{Base, Rule};
use crate::unwind::{dwarf, guess};
use crate::{extents, generation, placed, sys};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};
use ptally_wire::{Event, LoadedModule, Span};

/// By hash: the identity of an announced module, and in the low bits the generation it was
/// announced in. A collision only makes a module be announced again.
#[unsafe(link_section = ".bss.large")]
static ANNOUNCED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];
/// The same for the first few, in order. Most programs have no more, and touch no page of the rest.
static FIRST_ANNOUNCED: [AtomicU64; 16] = [const { AtomicU64::new(0) }; _];
const GENERATION_MASK: u64 = (1 << 24) - 1;

/// The unwind rule for a return address.
#[cold]
pub fn rule_at(session: Session, pc: usize) -> Rule {
    let Some(module) = module_at(pc - 1) else {
        return rule_outside_modules(pc);
    };
    announce(session, &module);
    match dwarf::rule_at(&module, pc) {
        rule if rule.base == Base::Unknown && is_root_without_table(&module, pc) => {
            Rule::plain(Base::Root)
        }
        rule => guess::complete(&module, pc, rule),
    }
}

/// The loader's entry point, which runs constructors, has no table. musl has none at all, and calls
/// `main` and each thread's function through a pointer.
fn is_root_without_table(module: &Loaded, pc: usize) -> bool {
    if cfg!(placed) && placed::orders().is_glibc == 0 {
        return extents::LIBC.contains(pc)
            && guess::call_before(module, pc) == Some(Call::Indirect);
    }
    extents::LOADER.contains(pc)
}

/// Whether a walk must start from the caller of the code that was interrupted at `pc`, as with
/// stubs. `return_address` gives what the return address is if that code has no frame.
pub fn is_frameless(session: Session, pc: usize, return_address: impl FnOnce() -> usize) -> bool {
    module_at(pc).is_some_and(|module| {
        announce(session, &module);
        guess::is_frameless(&module, pc, return_address)
    })
}

/// Generated code, or an emulator's page for returning from signal handlers.
fn rule_outside_modules(pc: usize) -> Rule {
    // SAFETY: the kernel has just read these eight bytes.
    let returns_from_signal =
        sys::is_readable(pc) && unsafe { *(pc as *const [u8; 8]) } == SIGNAL_RETURN;
    if returns_from_signal {
        Rule::plain(Base::SignalContext)
    } else if copier::is_needed() {
        Rule::plain(Base::Copied)
    } else {
        Rule::GUESS
    }
}

/// A hash of what the module is and where, with the present generation in its low bits.
fn identity(module: &Loaded) -> u64 {
    let what = module.build_id().unwrap_or(module.name());
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = what.iter().fold(mix(1, module.bias as u64), |hash, &byte| {
        mix(hash, byte.into())
    });
    hash & !GENERATION_MASK | u64::from(generation::get()) & GENERATION_MASK
}

fn announced_entry(identity: u64) -> &'static AtomicU64 {
    let fits = |entry: &&AtomicU64| {
        [0, identity & !GENERATION_MASK].contains(&(entry.load(Acquire) & !GENERATION_MASK))
    };
    (FIRST_ANNOUNCED.iter().find(fits))
        .unwrap_or(&ANNOUNCED[(identity >> 40) as usize % ANNOUNCED.len()])
}

fn is_announced(identity: u64, compared: u64) -> bool {
    (announced_entry(identity).load(Acquire) ^ identity) & compared == 0
}

/// Whether the module was sent in this generation or an earlier one.
pub fn was_ever_announced(module: &Loaded) -> bool {
    is_announced(identity(module), !GENERATION_MASK)
}

/// Sends the module unless it was sent in this generation. Returns the position after it.
pub fn announce(session: Session, module: &Loaded) -> Option<u64> {
    let identity = identity(module);
    if is_announced(identity, u64::MAX) {
        return None;
    }
    copier::notice(module);
    let position = send(session, module);
    announced_entry(identity).store(identity, Release);
    Some(position)
}

#[inline(never)]
fn send(session: Session, module: &Loaded) -> u64 {
    // Short, for the sake of small stacks. The recorder finds a longer path in the process's map.
    let mut buffer = [0; 512];
    let name = module.name();
    let length = match name.first() {
        None if Facts::of(session.ring.header, module.build_id()).has(Fact::IsOpen) => 0,
        None => sys::read_link(c"/proc/self/exe", &mut buffer).unwrap_or(0),
        Some(b'/') => 0,
        Some(_) if name.starts_with(b"linux-vdso") => 0,
        Some(_) => {
            let folder = sys::working_directory(&mut buffer)
                .unwrap_or(0)
                .min(buffer.len() - 1);
            buffer[folder] = b'/';
            folder + 1
        }
    };
    let (code, build_id) = (module.code(), module.build_id().filter(|id| id.len() <= 32));
    session.send(Event::Module(LoadedModule {
        image: session.image,
        code: Span::new(code.start, code.len()),
        bias: module.bias as u64,
        time: sys::now(sys::Clock::SinceBoot).unwrap_or(0),
        build_id: build_id.unwrap_or_default(),
        path: [&buffer[..length], name],
    }))
}
