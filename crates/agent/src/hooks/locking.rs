//! `mlockall`, made to leave the agent's memory out.
//!
//! Every mapping counts toward the limit on locked memory, touched or not. The usual limit is
//! 8 MiB, and the agent's few would take it from a program that fits without them.

use crate::arch::CURRENT_DIRECTORY;
use crate::arch::{self, Call, Outcome, call, spilling_entry};
use crate::next::Next;
use crate::seccomp::{self, Syscall};
use crate::{sampled, session, sys, thread};
use core::ops::Range;

const MCL_CURRENT: usize = 1;
const MCL_FUTURE: usize = 2;
const MCL_ONFAULT: usize = 4;

extern "C" fn mlockall(call: &Call) -> Outcome {
    const ENOMEM: isize = 12;
    static NEXT: Next = Next::new(c"mlockall");
    let flags = call.arguments[0] as u32 as usize;
    let own = Own::find();
    let is_locked = match lock_all(flags) {
        0 => true,
        error => error == -ENOMEM && lock_programs_share(&own, flags).is_some(),
    };
    if !is_locked {
        // SAFETY: no memory is passed. This fails in the same way, and sets `errno`.
        return Outcome::value(unsafe { NEXT.call([flags]) });
    }
    for range in own.ranges() {
        // SAFETY: unlocking changes no content.
        unsafe { sys::invoke(Syscall::Unlock, [range.start, range.len()]) };
    }
    Outcome::value(0)
}
spilling_entry!("mlockall", mlockall);

/// The program's own call, so no filter needs asking.
fn lock_all(flags: usize) -> isize {
    // SAFETY: no memory is passed.
    unsafe { arch::syscall(call::MLOCKALL, [flags, 0, 0, 0, 0, 0]) }
}

/// The agent's memory.
struct Own {
    module: Range<usize>,
}

impl Own {
    fn find() -> Self {
        Self {
            module: crate::extents::own_module(),
        }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        (session::mappings()
            .chain(sampled::mappings())
            .chain(thread::mappings()))
        .map(|(address, bytes)| address..sys::in_whole_pages(address + bytes))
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
    let mut needed = 0;
    own.each_other(|range| needed += range.len())?;
    if needed > sys::limits(RLIMIT_MEMLOCK)?[0]
        || !seccomp::allows(&[Syscall::Lock, Syscall::LockOnFault])
    {
        return None;
    }
    // SAFETY: locking changes no content. As in `mlockall`, a range that cannot be made resident,
    // such as a guard page, is no failure.
    unsafe {
        if flags & MCL_FUTURE != 0 {
            lock_all(flags & !MCL_CURRENT);
        }
        own.each_other(|range| {
            match flags & MCL_ONFAULT {
                0 => sys::invoke(Syscall::Lock, [range.start, range.len()]),
                _ => sys::invoke(Syscall::LockOnFault, [range.start, range.len()]),
            };
        })
    }
}

/// Reads the `START-END ` that begins each line of the process's map.
fn each_mapping(mut visit: impl FnMut(Range<usize>)) -> Option<()> {
    let map = sys::File::open(CURRENT_DIRECTORY, c"/proc/self/maps", false)?;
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
