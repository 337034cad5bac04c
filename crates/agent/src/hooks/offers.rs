//! Lets the recorder patch an allocator that is built into a module, whose calls pass no loader.

use super::patched;
use crate::elf::{self, Loaded};
use crate::extents::{AGENT, ALLOCATOR};
use crate::facts::{self, Fact, Facts};
use crate::placed::layout::{ISLAND_BYTES, SIGNS_OF_ALLOCATOR};
use crate::seccomp::Syscall;
use crate::session::{self, Session};
use crate::{address_limit, sys};
use ptally_wire::Event;

/// Offers `module` with room for stubs, if it may hold an allocator. Returns the position after
/// which the recorder has dealt with it. The loader's list must not be changing.
pub fn offer(session: Session, module: &Loaded) -> Option<u64> {
    let (code, header) = (module.code().start, session.ring.header);
    if cfg!(placed)
        || session::interval() == u64::MAX
        || ALLOCATOR.contains(code)
        || AGENT.contains(code)
        || Facts::of(header, module.build_id()).has(Fact::HasNoAllocator)
    {
        return None;
    }
    let link = elf::links().find(|link| link.is(module))?;
    if !link
        .imports()
        .any(|name| SIGNS_OF_ALLOCATOR.contains(&name))
    {
        facts::learn(header, module.build_id(), &[Fact::HasNoAllocator]);
        return None;
    }
    address_limit::cover(ISLAND_BYTES);
    // If that place is taken, the kernel's next choice is near the latest library.
    let below = module.extent(0).start.saturating_sub(ISLAND_BYTES) & !(ISLAND_BYTES - 1);
    // SAFETY: a new mapping, placed by the kernel, overlaps nothing.
    let island =
        usize::try_from(unsafe { sys::invoke(Syscall::MapIsland, [below, ISLAND_BYTES]) }).ok()?;
    session.send_own(island, ISLAND_BYTES);
    Some(session.send(Event::Offer {
        image: session.image,
        code: code as u64,
        island: island as u64,
        entries: patched::entries().wrapping_sub(AGENT.start()) as u32,
    }))
}
