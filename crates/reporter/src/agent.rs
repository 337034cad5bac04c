//! The agent's entry points, each of which does nothing and returns 0 if the agent is absent.
//!
//! They are weak references, which the loader fills in. Stable Rust offers those only through
//! assembly. Unlike `dlsym` they need no start-up, so they also work inside an allocator.

/// The address of the function `$name`, or 0.
macro_rules! find {
    ($name:literal) => {{
        let address: usize;
        #[cfg(all(target_os = "linux", target_arch = "x86_64", target_pointer_width = "64", not(miri)))]
        // SAFETY: reads an entry of the global offset table, which the loader set once.
        unsafe {
            core::arch::asm!(concat!(".weak ", $name),
                concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) address, options(pure, nomem, nostack, preserves_flags));
        }
        #[cfg(all(target_os = "linux", target_arch = "aarch64", target_pointer_width = "64", not(miri)))]
        // SAFETY: as above.
        unsafe {
            core::arch::asm!(concat!(".weak ", $name), concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address, options(pure, nomem, nostack, preserves_flags));
        }
        #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"),
            target_pointer_width = "64", not(miri))))]
        {
            address = 0;
        }
        address
    }};
}

macro_rules! entry_points {
    ($($function:ident($($argument:ident),*) = $name:literal;)*) => {$(
        /// # Safety
        /// Text must be readable for its length, and a callback must suit its context.
        #[inline(always)]
        pub unsafe fn $function($($argument: usize),*) -> usize {
            type Function = unsafe extern "C" fn($($argument: usize),*) -> usize;
            match find!($name) {
                0 => 0,
                // SAFETY: the name fixes the signature, and the caller vouches for the arguments.
                address => unsafe { core::mem::transmute::<usize, Function>(address)($($argument),*) },
            }
        }
    )*};
}

entry_points! {
    owner(path, length) = "ptally_v1_owner";
    enter(owner) = "ptally_v1_enter";
    range(owner, start, size, name, length) = "ptally_v1_range";
    heap(name, length, is_pool) = "ptally_v1_heap";
    allocated(heap, block, size) = "ptally_v1_allocated";
    freed(heap, block) = "ptally_v1_freed";
    cleared(heap, start, size) = "ptally_v1_cleared";
    add(name, length, function, context, any_thread) = "ptally_v1_add";
    remove(reporter) = "ptally_v1_remove";
    safe_point(forced) = "ptally_v1_safe_point";
    report(sink, path, path_length, kind, amount, description, length) = "ptally_v1_report";
    claim(sink, block, size) = "ptally_v1_claim";
}

/// Whether the program runs with the agent.
#[inline(always)]
pub fn is_present() -> bool {
    find!("ptally_v1_enter") != 0
}

/// Where the agent can read `text`.
#[inline(always)]
pub fn address_of(text: &str) -> usize {
    text.as_ptr().expose_provenance()
}
