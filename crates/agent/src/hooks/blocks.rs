//! What every allocation entry point does, whatever its name and arguments.

use super::{AGENT, ALLOCATOR, LOADER, rounding};
use crate::arch::Registers;
use crate::runtimes::python;
use crate::session::{self, Mode, Session};
use crate::thread::Local;
use crate::{lifecycle, loader_list, own_stack, placed, purge, sampled};
use ptally_wire::lane::Entry;
use ptally_wire::{Allocation, BlockEvent, Event, IN_ALLOCATOR, SMALL_OBJECT, Sender};

/// How a block came to be.
#[derive(Clone, Copy)]
enum Kind {
    Allocate,
    Reallocate,
}

/// Calls `real`, which returns a block of `size` bytes or 0, and records the block if it is due.
#[inline(always)]
pub fn allocate(size: usize, caller: Registers, real: impl FnOnce() -> usize) -> usize {
    let local = Local::get();
    let gap = local.gap.get();
    if size < gap {
        local.gap.set(gap - size);
        return local.call_allocator(real);
    }
    if !is_routine(local) {
        return allocate_slowly(size, caller.pc, caller.sp, caller.fp, real);
    }
    match local.call_allocator(real) {
        0 => 0,
        block => {
            // SAFETY: the allocator has just returned the block.
            let added = unsafe { rounding::added(local, block, size) };
            record_routine(block, size, added, caller.pc, caller.sp, caller.fp)
        }
    }
}

/// As [`allocate`], where the size is known only afterwards.
///
/// # Safety
/// `real` must return a string, or 0.
#[inline(always)]
pub unsafe fn duplicate(caller: Registers, real: impl FnOnce() -> usize) -> usize {
    match Local::get().call_allocator(real) {
        0 => 0,
        block => {
            // SAFETY: as the caller promises.
            let text = unsafe { core::ffi::CStr::from_ptr(block as *const _) };
            allocate(text.count_bytes() + 1, caller, || block)
        }
    }
}

/// Whether every block is recorded, and [`due`] would have nothing else to do.
#[inline(always)]
fn is_routine(local: &Local) -> bool {
    session::exact().is_some_and(|session| !purge::is_requested(session))
        && !(local.in_allocator.get() | local.loading.get())
        && local.owner.get() != IN_ALLOCATOR
}

/// As [`record`], for a thread whose stack is known. In exact mode a program spends more time here
/// than anywhere else in the agent, so all that is rare is left to tail calls. Returns `block`.
#[inline(never)]
fn record_routine(block: usize, size: usize, added: u32, pc: usize, sp: usize, fp: usize) -> usize {
    let caller = Registers { pc, sp, fp };
    let known = |session| Some((session, Local::get().recognise(session, caller)?));
    match session::exact().and_then(known) {
        Some((session, known)) => send_routine(session, known, block, size, added),
        None if python::is_present() => record_in_python(block, size, added, pc, sp, fp),
        None => record_here(Kind::Allocate, block, size, pc, sp, fp),
    }
}

/// As [`record_routine`], for a stack that has Python's frames.
#[inline(never)]
fn record_in_python(
    block: usize,
    size: usize,
    added: u32,
    pc: usize,
    sp: usize,
    fp: usize,
) -> usize {
    let caller = Registers { pc, sp, fp };
    let known = |session| Some((session, Local::get().recognise_merged(session, caller)?));
    match session::exact().and_then(known) {
        Some((session, known)) => send_routine(session, known, block, size, added),
        None => record_here(Kind::Allocate, block, size, pc, sp, fp),
    }
}

/// Returns `block`.
#[inline(always)]
fn send_routine(
    session: Session,
    (thread, handle): (u32, u32),
    block: usize,
    size: usize,
    added: u32,
) -> usize {
    let entry = Entry::Block(allocation(Kind::Allocate, block, size, handle, added)).encode();
    if entry.is_some_and(|entry| Local::get().blocks.try_lane(session, entry)) {
        return block;
    }
    send_allocation(Kind::Allocate, block, size, handle, added, thread)
}

#[inline(always)]
fn allocation(kind: Kind, block: usize, size: usize, stack: u32, added: u32) -> BlockEvent {
    let new = Allocation {
        address: block as u64,
        size: size as u64,
        stack,
        added,
    };
    match kind {
        Kind::Allocate => BlockEvent::Allocate(new),
        Kind::Reallocate => BlockEvent::Reallocate(new),
    }
}

/// Returns `block`.
#[inline(never)]
fn send_allocation(
    kind: Kind,
    block: usize,
    size: usize,
    stack: u32,
    added: u32,
    thread: u32,
) -> usize {
    if let Some(session) = lifecycle::current() {
        let event = allocation(kind, block, size, stack, added);
        let is_sent = Local::get()
            .blocks
            .send(session, Sender::Thread(thread), event);
        if is_sent && session::interval() != 0 && block != 0 {
            return remember(block);
        }
    }
    block
}

/// Returns `block`, which is a sample.
#[inline(never)]
fn remember(block: usize) -> usize {
    sampled::insert(block);
    sampled::catch_up();
    block
}

#[inline(never)]
fn allocate_slowly(
    size: usize,
    pc: usize,
    sp: usize,
    fp: usize,
    real: impl FnOnce() -> usize,
) -> usize {
    let local = Local::get();
    let due = due_out_of_line(size, pc);
    let block = local.call_allocator(real);
    if block != 0 && due {
        return record(Kind::Allocate, block, size, pc, sp, fp);
    }
    block
}

/// Keeps the frame that lies above the allocator's small.
#[inline(never)]
fn due_out_of_line(size: usize, caller: usize) -> bool {
    due(Local::get(), size, caller)
}

/// Whether one entry point of the allocator is calling another, which must not count twice.
#[inline(always)]
pub fn is_nested(local: &Local, caller: usize) -> bool {
    local.in_allocator.get()
        && (local.measure.get() != 0 || ALLOCATOR.contains(caller) || AGENT.contains(caller))
}

/// Whether this allocation is to be recorded.
#[inline(always)]
pub fn due(local: &Local, size: usize, caller: usize) -> bool {
    /// A placed agent that is off still looks now and then, to learn that ptally has died.
    const OFF_GAP: usize = if cfg!(placed) { 1 << 16 } else { usize::MAX };
    let is_open = |session: &Session| !cfg!(placed) || session.ring.is_open();
    let Some(session) = lifecycle::current().filter(is_open) else {
        if cfg!(placed) {
            placed::leave_if_over();
        }
        if session::mode() == Mode::Off {
            local.gap.set(OFF_GAP);
        }
        return false;
    };
    let due = session::interval() == 0 || local.is_sampled(session, size);
    if !cfg!(placed) && local.loading.get() {
        follow_loader(local, session, caller);
    }
    if local.owner.get() == IN_ALLOCATOR {
        return false;
    }
    if local.in_allocator.get() {
        return due && !is_nested(local, caller);
    }
    purge::serve_requests(session);
    due
}

/// The loader allocates after it maps a library and before `dlopen` returns. That is the agent's
/// only moment to act, since a wrapper around `dlopen` would change whose search path applies.
#[cold]
fn follow_loader(local: &Local, session: Session, caller: usize) {
    local.loading.set(false);
    if LOADER.contains(caller) || local.in_allocator.get() {
        loader_list::refresh(session);
        local.loading.set(true);
        local.gap.set(0);
    } else {
        crate::runtimes::after_loading(session);
    }
}

/// As [`allocate`] past its count, for an object that `real` takes from CPython's arenas.
#[inline(always)]
pub fn allocate_small_object(
    size: usize,
    caller: Registers,
    real: impl FnOnce() -> usize,
) -> usize {
    const ALIGNMENT: usize = 16;
    let local = Local::get();
    let is_routine = is_routine(local);
    let is_due = is_routine || due_out_of_line(size, caller.pc);
    let block = real();
    let record = move || {
        let (thread, handle) = local.identify_merged(lifecycle::current()?, caller)?;
        let (stack, added) = (handle ^ SMALL_OBJECT, size.wrapping_neg() % ALIGNMENT + 1);
        Some(send_allocation(
            Kind::Allocate,
            block,
            size,
            stack,
            added as u32,
            thread,
        ))
    };
    match block != 0 && is_due {
        true if is_routine => record(),
        true => own_stack::run(record),
        false => None,
    };
    block
}

/// Returns `block`. Samples are rare, so all work on them is done on the agent's own stack.
#[inline(always)]
fn record(kind: Kind, block: usize, size: usize, pc: usize, sp: usize, fp: usize) -> usize {
    match session::interval() {
        0 => record_here(kind, block, size, pc, sp, fp),
        _ => record_aside(kind, block, size, pc, sp, fp),
    }
}

#[inline(never)]
fn record_aside(kind: Kind, block: usize, size: usize, pc: usize, sp: usize, fp: usize) -> usize {
    own_stack::run(move || record_here(kind, block, size, pc, sp, fp))
}

#[inline(never)]
fn record_here(kind: Kind, block: usize, size: usize, pc: usize, sp: usize, fp: usize) -> usize {
    let (local, caller) = (Local::get(), Registers { pc, sp, fp });
    let Some((thread, handle)) = lifecycle::current()
        .and_then(|session| local.identify(session, (block != 0).then_some(caller)))
    else {
        return block;
    };
    let mut added = 0;
    if block != 0 {
        // SAFETY: the allocator has just returned the block.
        added = unsafe { rounding::added(local, block, size) };
    }
    send_allocation(kind, block, size, handle, added, thread)
}

/// False if the recorder certainly does not know `block`.
#[inline(always)]
pub fn may_be_recorded(block: usize) -> bool {
    session::mode() == Mode::Exact || sampled::may_contain(block)
}

/// The session, if it must hear that `block` is going.
#[inline(always)]
fn forget(block: usize) -> Option<Session> {
    let known = block != 0 && (session::mode() == Mode::Exact || sampled::remove(block));
    if known { lifecycle::current() } else { None }
}

/// Records the end of `block`, then calls `real`: once that has run, another thread may be given
/// the same address.
#[inline(always)]
pub fn release(block: usize, real: impl FnOnce() -> usize) -> usize {
    let is_settled = match session::exact() {
        Some(session) => {
            let entry = Entry::Block(BlockEvent::Free(block as u64)).encode();
            block == 0 || entry.is_some_and(|entry| Local::get().blocks.try_lane(session, entry))
        }
        None => !may_be_recorded(block),
    };
    if is_settled {
        real()
    } else {
        release_slowly(block, real)
    }
}

#[inline(never)]
fn release_slowly(block: usize, real: impl FnOnce() -> usize) -> usize {
    match session::mode() {
        Mode::Exact => send_free(block),
        _ => release_sample(block),
    }
    real()
}

#[inline(never)]
fn release_sample(block: usize) {
    if sampled::remove(block) {
        own_stack::run(move || send_free(block));
    }
}

#[inline(never)]
fn send_free(block: usize) {
    if let Some(session) = lifecycle::current().filter(|_| block != 0) {
        let (sender, event) = (Sender::Image(session.image), BlockEvent::Free(block as u64));
        if !Local::get().blocks.send(session, sender, event) {
            postpone_free(block);
        }
    }
}

#[cold]
fn postpone_free(block: usize) {
    if session::interval() != 0 {
        sampled::postpone_free(block);
    }
}

/// Calls `real`, which moves `old` to a block of `size` bytes or fails with 0, and records that.
#[inline(always)]
pub fn reallocate(
    old: usize,
    size: usize,
    caller: Registers,
    real: impl FnOnce() -> usize,
) -> usize {
    let local = Local::get();
    if !may_be_recorded(old) || !detach(old, caller.pc) {
        return allocate(size, caller, real);
    }
    let due = due(local, size, caller.pc);
    let block = local.call_allocator(real);
    // No block for no bytes means that the old one was freed.
    if block == 0 && size != 0 {
        reattach(local, old);
    } else {
        record(
            Kind::Reallocate,
            if due { block } else { 0 },
            size,
            caller.pc,
            caller.sp,
            caller.fp,
        );
    }
    block
}

/// Returns whether the recorder now holds `old` aside until it hears the outcome.
#[inline(always)]
fn detach(old: usize, caller: usize) -> bool {
    match session::mode() {
        Mode::Exact => detach_here(old, caller),
        _ => detach_aside(old, caller),
    }
}

#[inline(never)]
fn detach_aside(old: usize, caller: usize) -> bool {
    own_stack::run(move || detach_here(old, caller))
}

#[inline(never)]
fn detach_here(old: usize, caller: usize) -> bool {
    let local = Local::get();
    let Some(session) = (!is_nested(local, caller)).then(|| forget(old)).flatten() else {
        return false;
    };
    let is_sent = local.identify(session, None).is_some_and(|(thread, _)| {
        let event = BlockEvent::Detach(old as u64);
        local.blocks.send(session, Sender::Thread(thread), event)
    });
    if !is_sent {
        postpone_free(old);
    }
    is_sent
}

#[cold]
fn reattach(local: &Local, old: usize) {
    if let Some(session) = lifecycle::current()
        && let Some((thread, _)) = local.identify(session, None)
    {
        if session::interval() != 0 {
            sampled::insert(old);
        }
        session.send(Event::Reattach { thread });
    }
}
