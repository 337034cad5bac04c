//! ptrace, for tracing system calls and for the opt-in sampler.
//!
//! Threads are always seized, never attached with SIGSTOP, and nothing here asks the kernel to
//! kill them with us: when the tracing thread ends, for whatever reason, they run on. Every
//! request must come from the thread that seized.

mod at_exec;
mod exec;
mod held;
mod release;
mod signals;
mod suspend;
mod ticker;
mod vectors;
mod wait;

pub use at_exec::at_exec;
pub use exec::Exec;
pub use held::HeldChild;
pub use release::stop_between_calls;
pub use signals::{Caught, Interruptions, die_by, mute_stops, send_signal};
pub use suspend::Suspender;
pub use ticker::Ticker;
pub use wait::{Stop, collect, wait_for, wait_for_any};

use super::seccomp::{self, Call};
use crate::Registers;
use ptally_process::{Pid, Tid};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;

/// A thread that the calling thread traces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub Tid);

/// Which stops a seized thread reports, besides signals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follow {
    /// Nothing more, and its children are not traced.
    Thread,
    /// Execs, and new threads and processes, which are traced from their first instruction.
    Descendants,
    /// The same, and the calls that a seccomp filter selects.
    Filtered,
}

/// How a stopped thread goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    /// Until its next system call begins or ends.
    ToCall,
    /// Until a signal or an event.
    Freely,
    /// It stays stopped as job control wants, and reports when it is continued.
    Listening,
    /// It is no longer traced.
    Detached,
}

/// Where a thread stands in a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStop {
    /// The call is about to run.
    Entry {
        /// The call's number.
        number: u64,
        /// The six argument registers.
        args: [u64; 6],
        /// Whether the call came through the 32-bit interface, which has its own numbers.
        compat: bool,
    },
    /// The call has run.
    Exit {
        /// What it returned; a negated error number if it failed.
        value: i64,
        /// Whether it failed.
        failed: bool,
    },
}

/// A signal on its way to a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalInfo {
    /// The signal's number.
    pub signal: i32,
    /// `si_code`: why it was sent.
    pub code: i32,
    /// The sender, or for SIGCHLD the child, where `code` says that there is one.
    pub pid: i32,
    /// The faulting address, where the signal is a fault.
    pub address: u64,
}

/// The kernel's `struct ptrace_syscall_info`, with its union as plain words.
#[repr(C)]
#[derive(Default)]
struct SyscallInfo {
    op: u8,
    arch: u32,
    instruction_pointer: u64,
    stack_pointer: u64,
    words: [u64; 8],
}

const PTRACE_GET_SYSCALL_INFO: libc::c_long = 0x420e;
const INFO_ENTRY: u8 = 1;
const INFO_EXIT: u8 = 2;
const INFO_SECCOMP: u8 = 3;

impl Tracee {
    /// Starts tracing the thread `tid`, which keeps running.
    pub fn seize(tid: Tid, follow: Follow) -> io::Result<Self> {
        seccomp::check(Call::Ptrace)?;
        let descendants = libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACEEXEC;
        let options = match follow {
            Follow::Thread => 0,
            Follow::Descendants => descendants,
            Follow::Filtered => descendants | libc::PTRACE_O_TRACESECCOMP,
        };
        Self(tid).command(libc::PTRACE_SEIZE.into(), options)?;
        Ok(Self(tid))
    }

    /// Asks the thread to stop; it then reports [`Stop::Paused`], or another stop that came first.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT.into(), 0)
    }

    /// Lets the stopped thread go on, delivering `signal` unless that is 0.
    pub fn resume(self, how: Resume, signal: i32) -> io::Result<()> {
        let request = match how {
            Resume::ToCall => libc::PTRACE_SYSCALL,
            Resume::Freely => libc::PTRACE_CONT,
            Resume::Listening => libc::PTRACE_LISTEN,
            Resume::Detached => libc::PTRACE_DETACH,
        };
        self.command(request.into(), signal)
    }

    /// Describes a [`Stop::Call`].
    pub fn call(self) -> io::Result<CallStop> {
        let mut info = SyscallInfo::default();
        let size = size_of::<SyscallInfo>();
        // SAFETY: the kernel writes at most `size` bytes, and any bytes are a valid `SyscallInfo`.
        unsafe { self.request(PTRACE_GET_SYSCALL_INFO, size, &raw mut info as usize) }?;
        let [first, args @ .., _] = info.words;
        match info.op {
            INFO_ENTRY | INFO_SECCOMP => Ok(CallStop::Entry {
                number: first,
                args,
                compat: info.arch != seccomp::NATIVE_ARCH,
            }),
            INFO_EXIT => Ok(CallStop::Exit {
                value: first as i64,
                failed: args[0] as u8 != 0,
            }),
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    /// The new thread of a [`Stop::Spawned`], or the id that a thread had before [`Stop::Executed`].
    pub fn other_thread(self) -> io::Result<Tid> {
        let mut message: libc::c_ulong = 0;
        // SAFETY: this request writes one `c_ulong`.
        unsafe {
            self.request(
                libc::PTRACE_GETEVENTMSG.into(),
                0,
                &raw mut message as usize,
            )
        }?;
        Ok(Tid(message as u32))
    }

    /// Describes a [`Stop::Signal`].
    pub fn signal(self) -> io::Result<SignalInfo> {
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: this request writes one `siginfo_t`. All its variants are plain integers and
        // addresses, so reading one that does not apply gives a useless value and no more.
        unsafe {
            self.request(
                libc::PTRACE_GETSIGINFO.into(),
                0,
                info.as_mut_ptr() as usize,
            )?;
            let info = info.assume_init();
            Ok(SignalInfo {
                signal: info.si_signo,
                code: info.si_code,
                pid: info.si_pid(),
                address: info.si_addr() as u64,
            })
        }
    }

    /// The stopped thread's registers. Fails for a 32-bit thread.
    pub fn registers(self) -> io::Result<Registers> {
        self.user_registers().map(|user| in_dwarf_order(&user))
    }

    /// Undoes the EINTR that tracing causes in calls the kernel never restarts, such as
    /// `epoll_wait`. A signal handler that runs first still ends the call, as it would untraced.
    ///
    /// A timeout would start afresh, so a call that has one is restarted only if it `just_began`.
    /// Such a sleep is also made anew, where the kernel would resume it with `restart_syscall`, which
    /// the program's seccomp filter may not expect.
    /// Only x86-64 allows any of this: aarch64 has overwritten the call's first argument by now.
    pub fn restart_interrupted_wait(self, just_began: bool) {
        #[cfg(target_arch = "x86_64")]
        if let Ok(user) = self.user_registers() {
            const ERESTARTNOHAND: isize = 514;
            const ERESTART_RESTARTBLOCK: i32 = 516;
            let (error, has_timeout) = match user.orig_rax as libc::c_long {
                libc::SYS_epoll_wait | libc::SYS_epoll_pwait => (libc::EINTR, user.r10 as i32 >= 0),
                libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => (libc::EINTR, user.r10 != 0),
                libc::SYS_rt_sigtimedwait => (libc::EINTR, user.rdx != 0),
                libc::SYS_io_getevents => (libc::EINTR, user.r8 != 0),
                libc::SYS_semop => (libc::EINTR, false),
                libc::SYS_poll => (ERESTART_RESTARTBLOCK, user.rdx as i32 >= 0),
                libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_futex => {
                    (ERESTART_RESTARTBLOCK, true)
                }
                _ => return,
            };
            if user.rax as i64 == -i64::from(error) && (just_began || !has_timeout) {
                let rax = std::mem::offset_of!(libc::user_regs_struct, rax);
                let poke = libc::PTRACE_POKEUSER.into();
                // SAFETY: this request touches none of our memory.
                let _ = unsafe { self.request(poke, rax, -ERESTARTNOHAND as usize) };
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = just_began;
    }

    /// The programs of the stopped thread's seccomp filters.
    pub fn seccomp_filters(self) -> io::Result<Vec<Vec<[u8; 8]>>> {
        const PTRACE_SECCOMP_GET_FILTER: libc::c_long = 0x420c;
        const MOST_INSTRUCTIONS: usize = 4096;
        let mut filters = Vec::new();
        loop {
            let mut program = vec![[0_u8; 8]; MOST_INSTRUCTIONS];
            let (get, tid) = (PTRACE_SECCOMP_GET_FILTER, self.0.0 as usize);
            // SAFETY: the kernel writes one filter, and has accepted none that is longer.
            let length = unsafe {
                libc::syscall(
                    libc::SYS_ptrace,
                    get,
                    tid,
                    filters.len(),
                    program.as_mut_ptr(),
                )
            };
            match (usize::try_from(length), io::Error::last_os_error()) {
                (Ok(length), _) => program.truncate(length),
                (_, error) if error.kind() == io::ErrorKind::NotFound => return Ok(filters),
                (_, error) => return Err(error),
            }
            filters.push(program);
        }
    }

    /// Whether this thread belongs to the process `pid`.
    pub fn belongs_to(self, pid: Pid) -> bool {
        // SAFETY: the call takes only numbers, and signal 0 sends nothing.
        let found =
            unsafe { libc::syscall(libc::SYS_tgkill, pid.0 as usize, self.0.0 as usize, 0_usize) };
        found == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
    }

    /// Copies the thread's memory at `address` up to the first unreadable page, and returns how
    /// many bytes that was.
    pub fn read(self, address: u64, buffer: &mut [u8]) -> usize {
        if seccomp::allows(Call::ProcessVmReadv) {
            return super::remote::read(self.0.0, address, buffer);
        }
        let memory = File::open(format!("/proc/{}/mem", self.0));
        (memory.and_then(|memory| memory.read_at(buffer, address))).unwrap_or(0)
    }

    fn user_registers(self) -> io::Result<libc::user_regs_struct> {
        let mut user = MaybeUninit::<libc::user_regs_struct>::zeroed();
        let mut span = libc::iovec {
            iov_base: user.as_mut_ptr().cast(),
            iov_len: size_of::<libc::user_regs_struct>(),
        };
        let (get, general) = (libc::PTRACE_GETREGSET.into(), libc::NT_PRSTATUS as usize);
        // SAFETY: the kernel writes within `span`, and any bytes are valid registers.
        let user = unsafe {
            self.request(get, general, &raw mut span as usize)?;
            user.assume_init()
        };
        if span.iov_len == size_of::<libc::user_regs_struct>() {
            Ok(user)
        } else {
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    fn command(self, request: libc::c_long, data: i32) -> io::Result<()> {
        // SAFETY: callers pass only requests that take a number and touch none of our memory.
        unsafe { self.request(request, 0, data as usize) }
    }

    /// # Safety
    /// Where `request` takes `address` or `data` as a pointer, it must be valid for that request.
    unsafe fn request(self, request: libc::c_long, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: the caller vouches for the pointers.
        match unsafe { libc::syscall(libc::SYS_ptrace, request, self.0.0 as usize, address, data) }
        {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn in_dwarf_order(r: &libc::user_regs_struct) -> Registers {
    Registers([
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15, r.rip,
    ])
}

#[cfg(target_arch = "aarch64")]
fn in_dwarf_order(user: &libc::user_regs_struct) -> Registers {
    let mut registers = Registers::default();
    registers.0[..user.regs.len()].copy_from_slice(&user.regs);
    registers.set(Registers::STACK_POINTER, user.sp);
    registers.set(Registers::PROGRAM_COUNTER, user.pc);
    registers
}
