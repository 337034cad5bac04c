//! `mlockall`, made to leave the agent's memory out.
//!
//! Every mapping counts toward the limit on locked memory, touched or not. The usual limit is
//! 8 MiB, and the agent's few would take it from a program that fits without them.

use crate::arch::{Call, Outcome, call, spilling_entry};
use crate::next::Next;
use crate::{elf, sampled, session, sys, thread};
use core::ops::Range;

const MCL_CURRENT: usize = 1;
const MCL_FUTURE: usize = 2;
const MCL_ONFAULT: usize = 4;
const PAGE: usize = 4096;

extern "C" fn mlockall(call: &Call) -> Outcome {
    const ENOMEM: isize = 12;
    static NEXT: Next = Next::new(c"mlockall");
    let flags = call.arguments[0] as u32 as usize;
    let own = Own::find();
    // SAFETY: no memory is passed.
    let is_locked = match unsafe { sys::invoke(call::MLOCKALL, [flags]) } {
        0 => true,
        error => error == -ENOMEM && lock_programs_share(&own, flags).is_some(),
    };
    if !is_locked {
        // SAFETY: as above. This fails in the same way, and sets `errno`.
        return Outcome::value(unsafe { NEXT.call([flags]) });
    }
    for range in own.ranges() {
        // SAFETY: unlocking changes no content.
        unsafe { sys::invoke(call::MUNLOCK, [range.start, range.len()]) };
    }
    Outcome::value(0)
}
spilling_entry!("mlockall", mlockall);

/// The agent's memory.
struct Own {
    module: Range<usize>,
}

impl Own {
    fn find() -> Self {
        let mut module = 0..0;
        elf::each_loaded(|loaded| {
            if loaded.code().contains(&(mlockall as *const () as usize)) {
                let extent = loaded.extent(0);
                module = extent.start / PAGE * PAGE..extent.end.next_multiple_of(PAGE);
            }
            module.is_empty()
        });
        Self { module }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        (session::mappings()
            .chain(sampled::tables())
            .chain(thread::mappings()))
        .map(|(address, bytes)| address..(address + bytes).next_multiple_of(PAGE))
        .chain([self.module.clone()])
    }

    /// Shows `visit` every mapped range that is not the agent's.
    fn each_other(&self, mut visit: impl FnMut(Range<usize>)) -> Option<()> {
        each_mapping(|mut rest| {
            while !rest.is_empty() {
                let within = |own: &Range<usize>| own.start < rest.end && own.end > rest.start;
                let first = self.ranges().filter(within).min_by_key(|own| own.start);
                let own = first.unwrap_or(rest.end..rest.end);
                if rest.start < own.start {
                    visit(rest.start..own.start);
                }
                rest.start = own.end;
            }
        })
    }
}

/// Does what `mlockall` would have done without the agent, if that would have worked.
fn lock_programs_share(own: &Own, flags: usize) -> Option<()> {
    const RLIMIT_MEMLOCK: usize = 8;
    const MLOCK_ONFAULT: usize = 1;
    let (mut needed, mut limits) = (0, [0_usize; 2]);
    own.each_other(|range| needed += range.len())?;
    let into = limits.as_mut_ptr() as usize;
    // SAFETY: the kernel writes the two limits.
    unsafe { sys::invoke(call::GETRLIMIT, [RLIMIT_MEMLOCK, into]) };
    if needed > limits[0] {
        return None;
    }
    // SAFETY: locking changes no content. As in `mlockall`, a range that cannot be made resident,
    // such as a guard page, is no failure.
    unsafe {
        if flags & MCL_FUTURE != 0 {
            sys::invoke(call::MLOCKALL, [flags & !MCL_CURRENT]);
        }
        own.each_other(|range| {
            match flags & MCL_ONFAULT {
                0 => sys::invoke(call::MLOCK, [range.start, range.len()]),
                _ => sys::invoke(call::MLOCK2, [range.start, range.len(), MLOCK_ONFAULT]),
            };
        })
    }
}

/// Reads the `START-END ` that begins each line of the process's map.
fn each_mapping(mut visit: impl FnMut(Range<usize>)) -> Option<()> {
    let map = sys::File::open(sys::CURRENT_DIRECTORY, c"/proc/self/maps", false)?;
    let (mut buffer, mut offset) = ([0; 512], 0);
    let (mut bounds, mut field) = ([0_usize; 2], 0);
    loop {
        let text = map.read_at(offset, &mut buffer);
        if text.is_empty() {
            return Some(());
        }
        offset += text.len() as u64;
        for &byte in &*text {
            match (bounds.get_mut(field), char::from(byte).to_digit(16)) {
                (Some(bound), Some(digit)) => *bound = *bound << 4 | digit as usize,
                (Some(_), None) => field += 1,
                (None, _) if byte == b'\n' => {
                    visit(bounds[0]..bounds[1]);
                    (bounds, field) = ([0; 2], 0);
                }
                (None, _) => {}
            }
        }
    }
}
