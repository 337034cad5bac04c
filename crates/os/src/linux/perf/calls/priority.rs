//! The scheduling of the threads that read the calls.

use crate::linux::perf::preempt;
use std::mem::zeroed;

/// Makes the calling thread run on `cpu` the moment it wakes, and until it sleeps again. Returns
/// whether that is allowed. The threads that it starts begin the same way.
pub fn run_ahead_on(cpu: i32) -> bool {
    preempt::on(Some(cpu));
    // SAFETY: the call takes and returns plain numbers.
    let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0_usize) };
    [libc::SCHED_FIFO, libc::SCHED_RR].contains(&(policy as i32))
}

/// Schedules the calling thread like the main one.
pub fn run_as_usual() {
    let (main, own) = (std::process::id() as usize, 0_usize);
    // SAFETY: all zeros is a valid value of both structures, and each call is given its size.
    unsafe {
        let (mut cpus, mut priority): ([u64; 128], libc::sched_param) = zeroed();
        let size = size_of_val(&cpus);
        if libc::syscall(libc::SYS_sched_getaffinity, main, size, &raw mut cpus) > 0 {
            libc::syscall(libc::SYS_sched_setaffinity, own, size, &raw const cpus);
        }
        let policy = libc::syscall(libc::SYS_sched_getscheduler, main);
        libc::syscall(libc::SYS_sched_getparam, main, &raw mut priority);
        libc::syscall(
            libc::SYS_sched_setscheduler,
            own,
            policy,
            &raw const priority,
        );
    }
}
