//! The system's clocks, in nanoseconds.

/// The time since boot, by which every event of a recording is stamped.
pub fn now() -> u64 {
    #[cfg(not(target_os = "macos"))]
    const SINCE_BOOT: libc::clockid_t = libc::CLOCK_BOOTTIME;
    #[cfg(target_os = "macos")]
    const SINCE_BOOT: libc::clockid_t = libc::CLOCK_MONOTONIC;
    read(SINCE_BOOT)
}

/// The value of `clock`, or 0 if there is no such clock.
pub(crate) fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only fills in `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
