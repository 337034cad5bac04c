//! A stopped thread's vector registers, through which compilers move pairs of pointers.

use super::Tracee;
use std::io;
use std::ops::Range;

/// The words of the kernel's floating-point state that are `xmm0` to `xmm15`, or `v0` to `v31`.
const VECTOR_WORDS: Range<usize> = if cfg!(target_arch = "x86_64") {
    20..52
} else {
    0..64
};

impl Tracee {
    /// The low 16 bytes of each vector register, as words.
    pub fn vector_words(self) -> io::Result<Vec<u64>> {
        let mut state = [0_u64; 64];
        let mut span = libc::iovec {
            iov_base: state.as_mut_ptr().cast(),
            iov_len: size_of_val(&state),
        };
        let (get, floating) = (libc::PTRACE_GETREGSET.into(), libc::NT_PRFPREG as usize);
        // SAFETY: the kernel writes within `span`, and any bytes are valid words.
        unsafe { self.request(get, floating, &raw mut span as usize) }?;
        Ok(state[VECTOR_WORDS].to_vec())
    }
}
