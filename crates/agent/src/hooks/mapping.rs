//! The program's own `mmap`, `mremap` and `munmap`. The allocator's are left to its blocks.

use super::ALLOCATOR;
use crate::arch::{Call, Outcome, spilling_entry};
use crate::extents::LIBC;
use crate::next::{self, Next};
use crate::session::Session;
use crate::thread::Local;
use crate::{lifecycle, own_stack, runtimes};
use ptally_wire::{Event, Span};

const FAILED: usize = usize::MAX;

/// The session, unless the allocator or libc is the caller.
fn session_for(call: &Call) -> Option<Session> {
    let from_allocator = Local::get().in_allocator.get() || ALLOCATOR.contains(call.pc);
    if from_allocator || cfg!(placed) && LIBC.contains(call.pc) {
        None
    } else {
        lifecycle::current()
    }
}

fn forward(real: usize, call: &Call) -> usize {
    // SAFETY: the program's own arguments go to the function it meant to call.
    unsafe { next::call::<6>(real, core::array::from_fn(|index| call.arguments[index])) }
}

/// Sends the event that `event` makes of the thread and the stack of `call`.
#[inline(always)]
fn send_with_stack(session: Session, call: &Call, event: impl FnOnce(u32, u32) -> Event<'static>) {
    own_stack::run(|| {
        let (thread, stack) = Local::get().identify(session, Some(call.caller()))?;
        Some(session.send(event(thread, stack)))
    });
}

#[inline(always)]
pub fn map(call: &Call, real: usize) -> Outcome {
    const MAP_ANONYMOUS: usize = 0x20;
    let [_, bytes, _, flags, ..] = call.arguments;
    let address = forward(real, call);
    if address != FAILED
        && let Some(session) = session_for(call)
    {
        send_with_stack(session, call, |thread, stack| Event::Map {
            thread,
            stack,
            span: Span::new(address, bytes),
            is_anonymous: flags & MAP_ANONYMOUS != 0,
        });
    }
    Outcome::value(address)
}

extern "C" fn mmap(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"mmap");
    map(call, NEXT.address())
}
spilling_entry!("mmap", mmap);
spilling_entry!("mmap64", mmap);

#[inline(always)]
pub fn unmap(call: &Call, real: usize) -> Outcome {
    let [address, bytes, ..] = call.arguments;
    runtimes::note_unmapping();
    if let Some(session) = session_for(call) {
        session.send(Event::Unmap {
            image: session.image,
            span: Span::new(address, bytes),
        });
    }
    Outcome::value(forward(real, call))
}

extern "C" fn munmap(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"munmap");
    unmap(call, NEXT.address())
}
spilling_entry!("munmap", munmap);

#[inline(always)]
pub fn remap(call: &Call, real: usize) -> Outcome {
    const MREMAP_DONTUNMAP: usize = 4;
    let [old, old_bytes, bytes, flags, ..] = call.arguments;
    runtimes::note_unmapping();
    let thread = session_for(call)
        .and_then(|session| Some((session, Local::get().identify(session, None)?.0)));
    if let Some((session, thread)) = thread {
        session.send(Event::Remapping {
            thread,
            span: Span::new(old, old_bytes),
        });
    }
    let address = forward(real, call);
    if let Some((session, _)) = thread {
        let span = match address {
            FAILED => Span::default(),
            _ => Span::new(address, bytes),
        };
        send_with_stack(session, call, |thread, stack| Event::Remapped {
            thread,
            stack,
            span,
            old_stays: flags & MREMAP_DONTUNMAP != 0,
        });
    }
    Outcome::value(address)
}

extern "C" fn mremap(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"mremap");
    remap(call, NEXT.address())
}
spilling_entry!("mremap", mremap);
