//! Makes a thread run on one CPU the moment it wakes, ahead of whatever was running there.

use crate::linux::seccomp;
use std::sync::OnceLock;

/// `struct sched_attr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    size: u32,
    policy: u32,
    flags: u64,
    nice: i32,
    priority: u32,
    runtime: u64,
    deadline: u64,
    period: u64,
}

/// Binds the calling thread to any `cpu`, and gives it the lowest real-time priority. That starves no
/// one, as the thread wakes only after another has used a period of CPU time.
///
/// Without the privilege it takes the shortest time slice. Before Linux 6.6 a thread that wakes
/// mostly comes first anyway, and from 6.12 one with a shorter slice does.
pub(super) fn on(cpu: Option<i32>) {
    static IS_SAFE: OnceLock<bool> = OnceLock::new();
    // SAFETY: `ask` makes only system calls.
    let survives = || unsafe { seccomp::survives(|| ask(cpu.or(Some(0)))) };
    if *IS_SAFE.get_or_init(|| !seccomp::is_confined() || survives()) {
        ask(cpu);
    }
}

fn ask(cpu: Option<i32>) {
    const SHORTEST_SLICE_NANOS: u64 = 100_000;
    let (mut mask, mut attributes) = ([0_u64; 128], Attributes::default());
    if let Some(cpu) = cpu
        && let Some(word) = mask.get_mut(cpu as usize / 64)
    {
        *word = 1 << (cpu % 64);
    }
    let (own, size) = (0_usize, size_of::<Attributes>());
    // SAFETY: each call is about this thread, and is given memory of the size that it is told.
    unsafe {
        if cpu.is_some() {
            libc::syscall(libc::SYS_sched_setaffinity, own, size_of_val(&mask), &mask);
        }
        if libc::syscall(
            libc::SYS_sched_getattr,
            own,
            &raw mut attributes,
            size,
            0_usize,
        ) == 0
            && attributes.policy == libc::SCHED_OTHER as u32
        {
            let real_time = Attributes {
                policy: libc::SCHED_FIFO as u32,
                priority: 1,
                runtime: 0,
                ..attributes
            };
            attributes.runtime = SHORTEST_SLICE_NANOS;
            if libc::syscall(libc::SYS_sched_setattr, own, &real_time, 0_usize) != 0 {
                libc::syscall(libc::SYS_sched_setattr, own, &attributes, 0_usize);
            }
        }
    }
}
