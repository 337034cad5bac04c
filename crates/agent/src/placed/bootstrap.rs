//! The code that ptally writes into a program's padding, and that one of the program's threads runs
//! at the entry of a function.
//!
//! It shares two 32-bit words with ptally. It acts only if the first holds the process's own pid,
//! and clears it, so it acts once and never in a forked child. It makes a memory file, shows its
//! descriptor plus one in the second word, and waits a few naps for ptally to fill in the
//! [`super::layout::Orders`]. It then maps the file, calls the agent, closes the file, and leaves 0
//! or a negated error number in the second word. Nothing here needs ptally to stay alive.
//!
//! It is entered with the function's entry and the original function in two scratch registers, and
//! goes to the first if it has acted and to the second if not. Its last two words are parameters.

use crate::arch::call;

/// How long a nap is.
pub const NAP_NANOS: u64 = 200_000;
/// The result if ptally did not answer in time.
pub const TIMED_OUT: i32 = -110;
/// The result if the address was taken.
pub const TAKEN: i32 = -17;

macro_rules! bootstrap {
    ($($line:literal)*) => {
        core::arch::global_asm!(
            ".pushsection .rodata.ptally_bootstrap,\"a\"",
            ".balign 8",
            ".globl ptally_bootstrap, ptally_bootstrap_end",
            ".hidden ptally_bootstrap, ptally_bootstrap_end",
            "ptally_bootstrap:",
            $($line,)*
            ".balign 8",
            "6: .quad 0, {nap}",
            "7: .asciz \"ptally-agent\"",
            ".balign 8",
            "8: .quad 0",
            "9: .quad 0",
            "ptally_bootstrap_end:",
            ".popsection",
            nap = const NAP_NANOS,
            timed_out = const TIMED_OUT,
            getpid = const call::GETPID,
            memfd_create = const call::MEMFD_CREATE,
            pread = const call::PREAD,
            futex = const call::FUTEX,
            mmap = const call::MMAP,
            close = const call::CLOSE,
        );
    };
}

#[cfg(target_arch = "x86_64")]
bootstrap! {
    "mov rax, [rip + 8f]; cmp dword ptr [rax], 0; jne 2f; jmp r11"
    "2: push rbp; mov rbp, rsp; push rdi; push rsi; push rdx; push rcx; push r8; push r9"
    "push r10; push rbx; push r12; push r13; sub rsp, 32; and rsp, -16"
    "mov rbx, rax; xor r12d, r12d; xchg [rbx], r12d"
    "mov eax, {getpid}; syscall; cmp eax, r12d; jne 25f"
    "lea rdi, [rip + 7f]; mov esi, 3; mov eax, {memfd_create}; syscall; test eax, eax; js 24f"
    "mov r12d, eax; inc eax; mov [rbx + 4], eax; mov r13, [rip + 9f]; and qword ptr [rsp], 0"
    "3: mov edi, r12d; mov rsi, rsp; mov edx, 32; xor r10d, r10d; mov eax, {pread}; syscall"
    "cmp qword ptr [rsp], 0; jne 4f"
    "mov rdi, rsp; xor esi, esi; xor edx, edx; lea r10, [rip + 6f]; mov eax, {futex}; syscall"
    "dec r13; jnz 3b; mov eax, {timed_out}; jmp 23f"
    "4: mov rsi, [rsp + 16]; test rsi, rsi; jz 5f"
    "mov rdi, [rsp + 8]; mov edx, 5; mov r10d, 0x100002; mov r8, r12; xor r9d, r9d"
    "mov eax, {mmap}; syscall; cmp rax, rdi; je 5f; test rax, rax; js 23f; mov eax, -17; jmp 23f"
    "5: mov edi, r12d; call [rsp + 24]"
    "23: mov r13d, eax; mov edi, r12d; mov eax, {close}; syscall; mov eax, r13d"
    "24: mov [rbx + 4], eax"
    "25: lea rsp, [rbp - 80]; pop r13; pop r12; pop rbx; pop r10"
    "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi; pop rbp; jmp r10"
}

#[cfg(target_arch = "aarch64")]
bootstrap! {
    "hint 38; ldr x16, 8f; ldr w10, [x16]; cbnz w10, 2f; br x17"
    "2: sub sp, sp, 144; stp x0, x1, [sp, 32]; stp x2, x3, [sp, 48]; stp x4, x5, [sp, 64]"
    "stp x6, x7, [sp, 80]; stp x9, x19, [sp, 96]; stp x20, x21, [sp, 112]; stp x8, x30, [sp, 128]"
    "mov x19, x16"
    "22: ldaxr w20, [x19]; stlxr w10, wzr, [x19]; cbnz w10, 22b"
    "mov x8, {getpid}; svc 0; cmp w0, w20; b.ne 25f"
    "adr x0, 7f; mov x1, 3; mov x8, {memfd_create}; svc 0; tbnz w0, 31, 24f"
    "mov w20, w0; add w0, w0, 1; str w0, [x19, 4]; ldr x21, 9f; str xzr, [sp]"
    "3: mov x0, x20; mov x1, sp; mov x2, 32; mov x3, 0; mov x8, {pread}; svc 0"
    "ldr x0, [sp]; cbnz x0, 4f"
    "mov x0, sp; mov x1, 0; mov x2, 0; adr x3, 6f; mov x8, {futex}; svc 0"
    "subs x21, x21, 1; b.ne 3b; mov w0, {timed_out}; b 23f"
    "4: ldp x0, x1, [sp, 8]; cbz x1, 5f"
    "mov x21, x0; mov x2, 5; mov x3, 2; movk x3, 0x10, lsl 16; mov x4, x20; mov x5, 0"
    "mov x8, {mmap}; svc 0; cmp x0, x21; b.eq 5f; tbnz x0, 63, 23f; mov w0, -17; b 23f"
    "5: mov x0, x20; ldr x16, [sp, 24]; blr x16"
    "23: mov w21, w0; mov x0, x20; mov x8, {close}; svc 0; mov w0, w21"
    "24: str w0, [x19, 4]"
    "25: ldp x0, x1, [sp, 32]; ldp x2, x3, [sp, 48]; ldp x4, x5, [sp, 64]; ldp x6, x7, [sp, 80]"
    "ldp x16, x19, [sp, 96]; ldp x20, x21, [sp, 112]; ldp x8, x30, [sp, 128]; add sp, sp, 144"
    "br x16"
}

/// The code without its parameters, which are to follow it: the address of the two words, and the
/// most naps to take.
pub fn code() -> &'static [u8] {
    unsafe extern "C" {
        static ptally_bootstrap: u8;
        static ptally_bootstrap_end: u8;
    }
    let (start, end) = (&raw const ptally_bootstrap, &raw const ptally_bootstrap_end);
    // SAFETY: the two labels enclose read-only bytes.
    unsafe { core::slice::from_raw_parts(start, end.addr() - start.addr() - 16) }
}
