//! A hint to the processor's cache.

/// Starts fetching `value`, so that a later use need not wait for memory.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which neither reads nor faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) value, options(readonly, nostack, preserves_flags))
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a hint, which neither reads nor faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) value, options(readonly, nostack, preserves_flags))
    };
}
