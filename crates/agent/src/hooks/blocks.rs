//! What every allocation entry point does, whatever its name and arguments.

use super::{AGENT, ALLOCATOR, LOADER};
use crate::arch::Registers;
use crate::session::{self, Mode, Session};
use crate::thread::Local;
use crate::wire::{IN_ALLOCATOR, Kind, Message, pair};
use crate::{modules, next, purge, sampled};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The allocator's `malloc_usable_size`, or 0.
static USABLE_SIZE: AtomicUsize = AtomicUsize::new(0);

pub fn measure_with(usable_size: Option<usize>) {
    USABLE_SIZE.store(usable_size.unwrap_or(0), Relaxed);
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
    allocate_slowly(size, caller.pc, caller.sp, caller.fp, real)
}

#[inline(always)]
fn allocate_slowly(
    size: usize,
    pc: usize,
    sp: usize,
    fp: usize,
    real: impl FnOnce() -> usize,
) -> usize {
    let local = Local::get();
    let due = due(local, size, pc);
    let block = local.call_allocator(real);
    if block != 0 && due {
        record(Kind::Allocate, block, size, pc, sp, fp);
    }
    block
}

/// Whether one entry point of the allocator is calling another, which must not count twice.
#[inline(always)]
fn is_nested(local: &Local, caller: usize) -> bool {
    local.in_allocator.get() && (ALLOCATOR.contains(caller) || AGENT.contains(caller))
}

/// Whether this allocation is to be recorded.
#[inline(always)]
pub fn due(local: &Local, size: usize, caller: usize) -> bool {
    let Some(session) = session::current() else {
        if session::mode() == Mode::Off {
            local.gap.set(usize::MAX);
        }
        return false;
    };
    let due = session::interval() == 0 || local.is_sampled(session, size);
    if local.loading.get() {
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
        modules::refresh(session);
        local.loading.set(true);
        local.gap.set(0);
    }
}

#[inline(never)]
fn record(kind: Kind, block: usize, size: usize, pc: usize, sp: usize, fp: usize) {
    let caller = Registers { pc, sp, fp };
    let Some(session) = session::current() else {
        return;
    };
    let Some((thread, handle)) = Local::get().identify(session, (block != 0).then_some(caller))
    else {
        return;
    };
    let mut added = 0;
    if block != 0 {
        if let usable_size @ 1.. = USABLE_SIZE.load(Relaxed) {
            // tcmalloc allocates in its first call of this, which must not be recorded in turn.
            // SAFETY: the allocator that defines this function has just returned the block.
            let usable =
                Local::get().call_allocator(|| unsafe { next::call(usable_size, [block]) });
            added = u32::try_from(usable.wrapping_sub(size).wrapping_add(1)).unwrap_or(0);
        }
        if session::interval() != 0 {
            sampled::insert(block);
        }
    }
    Local::get().blocks.send(
        session,
        Message {
            kind,
            extra: handle,
            a: block as u64,
            b: size as u64,
            c: pair(thread, added),
        },
    );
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
    if known { session::current() } else { None }
}

/// Records the end of `block`, then calls `real`: once that has run, another thread may be given
/// the same address.
#[inline(always)]
pub fn release(block: usize, real: impl FnOnce() -> usize) -> usize {
    if may_be_recorded(block)
        && let Some(session) = forget(block)
    {
        Local::get().blocks.send(
            session,
            Message::new(Kind::Free, block as u64, 0, session.image.into()),
        );
    }
    real()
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
    if !may_be_recorded(old) || !detach(local, old, caller.pc) {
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
#[inline(never)]
fn detach(local: &Local, old: usize, caller: usize) -> bool {
    if !is_nested(local, caller)
        && let Some(session) = forget(old)
        && let Some((thread, _)) = local.identify(session, None)
    {
        local.blocks.send(
            session,
            Message::new(
                Kind::Detach,
                old as u64,
                thread.into(),
                session.image.into(),
            ),
        );
        return true;
    }
    false
}

#[cold]
fn reattach(local: &Local, old: usize) {
    if let Some(session) = session::current()
        && let Some((thread, _)) = local.identify(session, None)
    {
        if session::interval() != 0 {
            sampled::insert(old);
        }
        session.send(Message::new(Kind::Reattach, 0, 0, thread.into()));
    }
}
