//! aarch64: system calls, thread-local storage, entry points and frame layouts.

use super::Registers;
use core::arch::asm;

pub const ELF_MACHINE: u16 = 183;
pub const DWARF_FP: u64 = 29;
pub const DWARF_SP: u64 = 31;

/// Offsets of the interrupted pc, sp and fp from the stack pointer of a signal frame.
pub const SIGNAL_CONTEXT: Registers = Registers {
    pc: 568,
    sp: 560,
    fp: 544,
};
/// The code that returns from a signal handler: `mov x8, 139; svc 0`.
pub const SIGNAL_RETURN: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4];

/// System call numbers.
pub mod call {
    pub const FGETXATTR: usize = 10;
    pub const GETCWD: usize = 17;
    pub const FACCESSAT: usize = 48;
    pub const OPENAT: usize = 56;
    pub const CLOSE: usize = 57;
    pub const LSEEK: usize = 62;
    pub const PREAD: usize = 67;
    pub const READLINKAT: usize = 78;
    pub const FSTATAT: usize = 79;
    pub const FUTEX: usize = 98;
    pub const TGKILL: usize = 131;
    pub const SIGPROCMASK: usize = 135;
    pub const PRCTL: usize = 167;
    pub const GETRUSAGE: usize = 165;
    pub const GETPID: usize = 172;
    pub const GETPPID: usize = 173;
    pub const GETUID: usize = 174;
    pub const GETEUID: usize = 175;
    pub const GETGID: usize = 176;
    pub const GETEGID: usize = 177;
    pub const GETTID: usize = 178;
    pub const MUNMAP: usize = 215;
    pub const MMAP: usize = 222;
    pub const MADVISE: usize = 233;
    pub const MLOCK: usize = 228;
    pub const MUNLOCK: usize = 229;
    pub const MLOCKALL: usize = 230;
    pub const MLOCK2: usize = 284;
    pub const MPROTECT: usize = 226;
    pub const MEMFD_CREATE: usize = 279;
    pub const PRLIMIT: usize = 261;
    pub const SECCOMP: usize = 277;
    pub const SIGALTSTACK: usize = 132;
    pub const SIGRETURN: usize = 139;
    pub const RESTART_SYSCALL: usize = 128;
    pub const TIMER_CREATE: usize = 107;
    pub const TIMER_SETTIME: usize = 110;
    pub const TIMER_DELETE: usize = 111;
    pub const CLOCK_GETTIME: usize = 113;
    pub const SIGACTION: usize = 134;
}

/// Recognises the few instructions of which a system call is made.
pub mod instructions {
    use super::call::{PRCTL, SECCOMP};

    pub const ALIGNMENT: usize = 4;
    /// The second and third bytes where [`constant`] finds either call's number.
    pub const MARKS: [[u8; 2]; 2] = [[(SECCOMP >> 3) as u8, 0x80], [(PRCTL >> 3) as u8, 0x80]];

    fn word(code: &[u8], at: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?))
    }

    /// The constant that a `movz` there loads, and whether that is to where a call's number or a
    /// first argument goes.
    pub fn constant(code: &[u8], at: usize) -> Option<(u32, bool)> {
        let word = word(code, at).filter(|word| word & 0x7fe0_0000 == 0x5280_0000)?;
        Some((word >> 5 & 0xffff, [0, 8].contains(&(word & 31))))
    }

    /// Whether `svc 0` is there.
    pub fn is_trap(code: &[u8], at: usize) -> bool {
        word(code, at) == Some(0xd400_0001)
    }

    /// How far from `at` a `b` or `bl` there leads.
    pub fn callee(code: &[u8], at: usize) -> Option<isize> {
        let word = word(code, at).filter(|word| word & 0x7c00_0000 == 0x1400_0000)?;
        Some(((word << 6) as i32 >> 4) as isize)
    }
}

/// The kernel refuses a smaller alternate stack.
pub const LEAST_SIGNAL_STACK: usize = 5120;

/// The index of `st_mode` among the 32-bit words of `struct stat`.
pub const STAT_MODE: usize = 4;
/// The index of `st_uid`; `st_gid` follows it.
pub const STAT_UID: usize = 6;

/// # Safety
/// The arguments must be valid for the call.
#[inline]
pub unsafe fn syscall(number: usize, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller vouches for the arguments; the kernel changes only x0.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    result
}

/// The counter here ticks too seldom to order threads' events, so `Header::has_clock` is never set.
#[inline(always)]
pub fn clock() -> u64 {
    0
}

/// Starts fetching a cache line that is soon to be written.
#[inline(always)]
pub fn prefetch_for_write(address: usize) {
    // SAFETY: a hint, which neither reads nor faults.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
    };
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: reads a register.
    unsafe { asm!("mov {}, sp", out(reg) address, options(nomem, nostack, preserves_flags)) };
    address
}

/// Calls `function` with `argument` on the stack that ends at `top`, or on this one if that is 0.
///
/// # Safety
/// The function must take that argument, and the stack must be aligned, unused and large enough.
#[unsafe(naked)]
pub unsafe extern "C" fn call_on_stack(argument: usize, function: usize, top: usize) {
    core::arch::naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "cbz x2, 2f",
        "mov sp, x2",
        "2: blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc"
    )
}

/// The thread pointer, which the C library sets.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: reads a register.
    unsafe {
        asm!("mrs {}, tpidr_el0", out(reg) address, options(pure, nomem, nostack, preserves_flags))
    };
    address
}

/// Replaces eight bytes of code with one store.
///
/// # Safety
/// They must be writable, and the new ones fit to run.
pub unsafe fn store_code(address: usize, word: u64) {
    // SAFETY: as the caller promises.
    unsafe {
        asm!("str {1}, [{0}]", "dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) address, in(reg) word, options(nostack, preserves_flags))
    };
}

/// The address of this thread's `ptally_thread_local`.
#[inline(always)]
pub fn thread_local() -> usize {
    let address;
    // SAFETY: reads the thread pointer and the offset that the loader stored.
    unsafe {
        asm!("adrp {0}, :gottprel:ptally_thread_local",
            "ldr {0}, [{0}, :gottprel_lo12:ptally_thread_local]",
            "mrs {1}, tpidr_el0", "add {0}, {0}, {1}",
            out(reg) address, out(reg) _, options(pure, nomem, nostack));
    }
    address
}

/// A return address without the signature that pointer authentication puts in its top bits.
#[inline(always)]
pub fn plain_address(pc: usize) -> usize {
    pc & ((1 << 48) - 1)
}

/// The body of a naked function that passes up to three arguments to `$inner`, followed by the
/// caller's pc, sp and fp.
macro_rules! pass_caller {
    ($inner:path) => {
        core::arch::naked_asm!(".cfi_startproc", "mov x3, x30", "mov x4, sp", "mov x5, x29", "b {}", ".cfi_endproc", sym $inner)
    };
}
pub(crate) use pass_caller;

/// The body of a naked function that hands a [`Call`] and `x17` to `$inner`, and follows the
/// [`super::Outcome`].
macro_rules! spill_and_call {
    ($inner:path) => {
        core::arch::naked_asm!(".cfi_startproc", "sub sp, sp, 80", ".cfi_def_cfa_offset 80",
            "stp x0, x1, [sp]", "stp x2, x3, [sp, 16]", "stp x4, x5, [sp, 32]",
            "stp x6, x7, [sp, 48]", "stp x29, x30, [sp, 64]",
            ".cfi_offset x29, -16", ".cfi_offset x30, -8",
            "mov x0, sp", "mov x1, x17", "bl {}", "mov x16, x1", "cbz x16, 2f", "ldr x0, [sp]",
            "2: ldp x1, x2, [sp, 8]", "ldp x3, x4, [sp, 24]", "ldp x5, x6, [sp, 40]", "ldr x7, [sp, 56]",
            "ldp x29, x30, [sp, 64]", "add sp, sp, 80",
            ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
            "cbz x16, 3f", "br x16", "3: ret", ".cfi_endproc", sym $inner)
    };
}
pub(crate) use spill_and_call;

/// What [`spill_and_call`] saved. The caller's stack arguments follow it.
#[repr(C)]
pub struct Call {
    pub arguments: [usize; 8],
    pub fp: usize,
    pub pc: usize,
}

/// Where a signal handler returns to.
#[unsafe(naked)]
pub extern "C" fn return_from_signal() {
    core::arch::naked_asm!("mov x8, 139", "svc 0")
}

/// The start of a `ucontext_t`.
#[repr(C)]
pub struct Context {
    before_registers: [usize; 23],
    /// `x0` to `x30`, the stack pointer and the program counter.
    x: [usize; 33],
}

impl Context {
    /// The interrupted registers.
    pub fn registers(&self) -> Registers {
        Registers {
            pc: self.x[32],
            sp: self.x[31],
            fp: self.x[29],
        }
    }

    /// The general registers, in the kernel's order.
    pub fn general(&self) -> &[usize] {
        &self.x
    }

    /// The caller's registers, if the interrupted function has not touched the stack.
    pub fn caller_of_frameless(&self, _is_readable: fn(usize) -> bool) -> Registers {
        Registers {
            pc: self.x[30],
            ..self.registers()
        }
    }
}
