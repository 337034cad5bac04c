//! x86-64: system calls, thread-local storage, entry points and frame layouts.

use super::Registers;
use core::arch::asm;

pub const ELF_MACHINE: u16 = 62;
pub const DWARF_FP: u64 = 6;
pub const DWARF_SP: u64 = 7;

/// Offsets of the interrupted pc, sp and fp from the stack pointer of a signal frame.
pub const SIGNAL_CONTEXT: Registers = Registers {
    pc: 168,
    sp: 160,
    fp: 120,
};
/// The code that returns from a signal handler: `mov rax, 15; syscall`.
pub const SIGNAL_RETURN: [u8; 8] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f];

/// System call numbers.
pub mod call {
    pub const CLOSE: usize = 3;
    pub const LSEEK: usize = 8;
    pub const MMAP: usize = 9;
    pub const MUNMAP: usize = 11;
    pub const SIGPROCMASK: usize = 14;
    pub const PREAD: usize = 17;
    pub const MADVISE: usize = 28;
    pub const GETPID: usize = 39;
    pub const GETCWD: usize = 79;
    pub const GETRUSAGE: usize = 98;
    pub const GETUID: usize = 102;
    pub const GETGID: usize = 104;
    pub const GETEUID: usize = 107;
    pub const GETEGID: usize = 108;
    pub const GETPPID: usize = 110;
    pub const PRCTL: usize = 157;
    pub const GETTID: usize = 186;
    pub const FGETXATTR: usize = 193;
    pub const FUTEX: usize = 202;
    pub const TGKILL: usize = 234;
    pub const OPENAT: usize = 257;
    pub const FSTATAT: usize = 262;
    pub const READLINKAT: usize = 267;
    pub const FACCESSAT: usize = 269;
    pub const SIGACTION: usize = 13;
    pub const MLOCK: usize = 149;
    pub const MUNLOCK: usize = 150;
    pub const MLOCKALL: usize = 151;
    pub const MLOCK2: usize = 325;
    pub const MPROTECT: usize = 10;
    pub const MEMFD_CREATE: usize = 319;
    pub const PRLIMIT: usize = 302;
    pub const SECCOMP: usize = 317;
    pub const SIGALTSTACK: usize = 131;
    pub const SIGRETURN: usize = 15;
    pub const RESTART_SYSCALL: usize = 219;
    pub const TIMER_CREATE: usize = 222;
    pub const TIMER_SETTIME: usize = 223;
    pub const TIMER_DELETE: usize = 226;
    pub const CLOCK_GETTIME: usize = 228;
}

/// Recognises the few instructions of which a system call is made, without decoding the others.
pub mod instructions {
    use super::call::{PRCTL, SECCOMP};

    pub const ALIGNMENT: usize = 1;
    /// The second and third bytes where [`constant`] finds either call's number.
    pub const MARKS: [[u8; 2]; 2] = [(SECCOMP as u16).to_le_bytes(), (PRCTL as u16).to_le_bytes()];

    fn word(code: &[u8], at: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?))
    }

    /// The constant that follows the byte `at`, if it is moved somewhere, and whether that is to
    /// where a call's number or a first argument goes.
    pub fn constant(code: &[u8], at: usize) -> Option<(u32, bool)> {
        let is_passed = match code.get(..=at)? {
            [.., 0x41, 0xb8..=0xbf] => false,
            [.., opcode @ 0xb8..=0xbf] | [.., 0xc7, opcode @ 0xc0..=0xc7] => {
                [0, 7].contains(&(opcode & 7))
            }
            [.., 0xc7, 0x45, _] | [.., 0xc7, 0x44, 0x24, _] => false,
            [.., 0x6a] => return Some(((*code.get(at + 1)?).into(), false)),
            _ => return None,
        };
        Some((word(code, at + 1)?, is_passed))
    }

    /// Whether `syscall` is there, and not two bytes of a number or a displacement.
    pub fn is_trap(code: &[u8], at: usize) -> bool {
        let (before, rest) = code.split_at(at);
        let is_operand = || match (before, rest) {
            // Zeroes end a constant that may be loaded just before the trap.
            ([.., 0, 0], [_, _, next, ..]) if *next != 0 => false,
            ([.., 0xe8 | 0xe9] | [.., 0xe8 | 0xe9, _], [_, _, 0..=3 | 0xfc.., ..]) => true,
            (_, [_, _, 0, ..] | [_, _, 0xff, 0xff, ..]) => true,
            ([.., 0xe8 | 0xe9], [_, _, _, 0..=3 | 0xfc.., ..]) => true,
            ([.., 0x8b | 0x8d, operand], _) => operand & 0xc7 == 5,
            // The shuffles and rotations that have 0x0f or 5 among their operands.
            ([.., 0x0f, 0x3a], _) => true,
            _ => false,
        };
        rest.starts_with(&[0x0f, 0x05]) && !is_operand()
    }

    /// How far from `at` a direct call or jump there leads.
    pub fn callee(code: &[u8], at: usize) -> Option<isize> {
        let distance = word(code, at + 1)? as i32 as isize + 5;
        matches!(code[at], 0xe8 | 0xe9).then_some(distance)
    }
}

/// The kernel refuses a smaller alternate stack.
pub const LEAST_SIGNAL_STACK: usize = 2048;

/// The index of `st_mode` among the 32-bit words of `struct stat`.
pub const STAT_MODE: usize = 6;
/// The index of `st_uid`; `st_gid` follows it.
pub const STAT_UID: usize = 7;

/// # Safety
/// The arguments must be valid for the call.
#[inline]
pub unsafe fn syscall(number: usize, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller vouches for the arguments; the kernel clobbers only rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result
}

/// The time-stamp counter, read after all earlier loads.
#[inline(always)]
pub fn clock() -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: reads a counter, which the thread may while `Header::has_clock` is set.
    unsafe {
        asm!("lfence", "rdtsc", out("eax") low, out("edx") high, options(nostack, preserves_flags))
    };
    ptally_wire::pair(low, high)
}

/// Starts fetching a cache line that is soon to be written.
#[inline(always)]
pub fn prefetch_for_write(address: usize) {
    // SAFETY: a hint, which neither reads nor faults.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags)) };
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) address, options(nomem, nostack, preserves_flags)) };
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
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "test rdx, rdx",
        "cmovnz rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc"
    )
}

/// The thread pointer, which the C library sets.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: the descriptor starts with its own address.
    unsafe {
        asm!("mov {}, qword ptr fs:0", out(reg) address, options(pure, nomem, nostack, preserves_flags))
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
        asm!("mov [{0}], {1}", in(reg) address, in(reg) word, options(nostack, preserves_flags))
    };
}

/// The address of this thread's `ptally_thread_local`.
#[inline(always)]
pub fn thread_local() -> usize {
    let address;
    // SAFETY: reads the thread pointer and the offset that the loader stored.
    unsafe {
        asm!("mov {0}, qword ptr fs:0", "add {0}, qword ptr [rip + ptally_thread_local@GOTTPOFF]",
            out(reg) address, options(pure, nomem, nostack));
    }
    address
}

/// A return address as the instruction pointer will hold it.
#[inline(always)]
pub fn plain_address(pc: usize) -> usize {
    pc
}

/// The body of a naked function that passes up to three arguments to `$inner`, followed by the
/// caller's pc, sp and fp.
macro_rules! pass_caller {
    ($inner:path) => {
        core::arch::naked_asm!(".cfi_startproc", "mov rcx, [rsp]", "lea r8, [rsp + 8]", "mov r9, rbp", "jmp {}", ".cfi_endproc", sym $inner)
    };
}
pub(crate) use pass_caller;

/// The body of a naked function that hands a [`Call`] and `r11` to `$inner`, and follows the
/// [`super::Outcome`].
macro_rules! spill_and_call {
    ($inner:path) => {
        core::arch::naked_asm!(".cfi_startproc", "sub rsp, 56", ".cfi_adjust_cfa_offset 56",
            "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx",
            "mov [rsp + 24], rcx", "mov [rsp + 32], r8", "mov [rsp + 40], r9",
            "mov [rsp + 48], rbp", "mov rdi, rsp", "mov rsi, r11", "call {}", "mov r11, rdx",
            "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]",
            "mov rcx, [rsp + 24]", "mov r8, [rsp + 32]", "mov r9, [rsp + 40]",
            "add rsp, 56", ".cfi_adjust_cfa_offset -56",
            "test r11, r11", "jz 2f", "jmp r11", "2: ret", ".cfi_endproc", sym $inner)
    };
}
pub(crate) use spill_and_call;

/// What [`spill_and_call`] saved. The caller's stack arguments follow it.
#[repr(C)]
pub struct Call {
    pub arguments: [usize; 6],
    pub fp: usize,
    pub pc: usize,
}

/// Where a signal handler returns to.
#[unsafe(naked)]
pub extern "C" fn return_from_signal() {
    core::arch::naked_asm!("mov rax, 15", "syscall")
}

/// The start of a `ucontext_t`.
#[repr(C)]
pub struct Context([usize; 22]);

impl Context {
    /// The interrupted registers.
    pub fn registers(&self) -> Registers {
        let Registers { pc, sp, fp } = SIGNAL_CONTEXT;
        Registers {
            pc: self.0[pc / 8],
            sp: self.0[sp / 8],
            fp: self.0[fp / 8],
        }
    }

    /// The general registers, in the kernel's order.
    pub fn general(&self) -> &[usize] {
        &self.0[5..]
    }

    /// The caller's registers, if the interrupted function has not touched the stack.
    pub fn caller_of_frameless(&self, is_readable: fn(usize) -> bool) -> Registers {
        let Registers { sp, fp, .. } = self.registers();
        // SAFETY: the word is read only if the kernel could read it.
        let top = is_readable(sp).then(|| unsafe { (sp as *const usize).read_unaligned() });
        Registers {
            pc: top.unwrap_or(1),
            sp: sp.wrapping_add(8),
            fp,
        }
    }
}
