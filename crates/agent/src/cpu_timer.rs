//! CPU sampling where perf events are denied: one timer on each thread's own CPU clock.
//!
//! The timers raise the signal that glibc keeps for changing user ids. glibc lets no program
//! block, catch or wait for that signal, so every thread is sampled whatever its mask, and
//! SIGPROF stays the program's. glibc's own uses of it are passed on to glibc's handler.
//!
//! A CPU clock runs only while its thread does, and since Linux 5.10 its timers fire on the way
//! back to the program. No call is therefore interrupted.

use crate::arch::{self, Registers};
use crate::next::{self, Next};
use crate::seccomp::{self, Syscall};
use crate::session::{self, Session};
use crate::stacks::Stacks;
use crate::thread::{self, Local};
use crate::timer_signal::{GLIBC_HANDLER, is_endangered_by};
use crate::{modules, own_stack, signal_stack, sys};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use ptally_wire::{Event, Limitation};

/// glibc's SIGSETXID.
pub const SIGNAL: usize = 33;
const SI_TIMER: i32 = -2;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// No timer may start any more.
static STOPPED: AtomicBool = AtomicBool::new(false);
/// The key under which each thread keeps its timer, so that the timer ends with the thread.
static TIMER_KEY: AtomicU32 = AtomicU32::new(NO_KEY);
const NO_KEY: u32 = u32::MAX;

/// Starts sampling a new or forked process on its only thread, if the recorder asked for that.
pub fn start_process(session: Session) {
    static CREATE_KEY: Next = Next::new(c"pthread_key_create");
    if !is_wanted(session) {
        return;
    }
    if TIMER_KEY.load(Relaxed) == NO_KEY && CREATE_KEY.address() != 0 {
        // SAFETY: the function writes one 32-bit key, and the destructor takes one word.
        unsafe {
            CREATE_KEY.call([
                TIMER_KEY.as_ptr() as usize,
                end_thread as *const () as usize,
            ])
        };
    }
    start_thread(session);
}

fn period(session: Session) -> u64 {
    session.ring.header.cpu_period.load(Relaxed)
}

pub fn is_wanted(session: Session) -> bool {
    period(session) != 0
}

pub fn is_in_use() -> bool {
    TIMER_KEY.load(Relaxed) != NO_KEY
}

/// Deletes every thread's timer for good. Returns whether there was any.
pub fn stop_all() -> bool {
    STOPPED.store(true, SeqCst);
    thread::timers().filter(|&timer| delete(timer)).count() > 0
}

/// Starts sampling the calling thread.
pub fn start_thread(session: Session) {
    const NEEDED: [Syscall; 5] = [
        Syscall::MapPrivate,
        Syscall::SignalStack,
        Syscall::SignalAction,
        Syscall::CreateTimer,
        Syscall::SetTimer,
    ];
    // Either has been announced.
    if STOPPED.load(SeqCst) || is_endangered_by(seccomp::forbidden()) {
        return;
    }
    // glibc installs its handler when it starts the first thread, so ours may be gone again.
    install_handler();
    if !seccomp::allows(&NEEDED) {
        return session.send_limitation(Limitation::TimersForbidden);
    }
    let place = Local::get().timer_place(session);
    match place.filter(|&(_, stack)| signal_stack::install(stack)) {
        Some((place, _)) => create_timer(session, place),
        None => session.send_limitation(Limitation::NoRoomForTimer),
    }
}

fn create_timer(session: Session, place: &'static AtomicU32) {
    static SET_SPECIFIC: Next = Next::new(c"pthread_setspecific");
    const SIGEV_THREAD_ID: u32 = 4;
    let mut event = [0_u32; 16];
    event[2..5].copy_from_slice(&[SIGNAL as u32, SIGEV_THREAD_ID, sys::tid()]);
    let [seconds, nanos] = [
        period(session) / NANOS_PER_SECOND,
        period(session) % NANOS_PER_SECOND,
    ];
    let schedule = [seconds, nanos, seconds, nanos];
    let mut timer = 0_u32;
    // SAFETY: the arrays have the layouts of `sigevent` and `itimerspec`, and the key is ours.
    unsafe {
        if sys::invoke(
            Syscall::CreateTimer,
            [event.as_ptr() as usize, &raw mut timer as usize],
        ) != 0
        {
            return;
        }
        place.store(timer + 1, SeqCst);
        if !STOPPED.load(SeqCst) {
            sys::invoke(
                Syscall::SetTimer,
                [timer as usize, schedule.as_ptr() as usize],
            );
        }
        if is_in_use() {
            SET_SPECIFIC.call([TIMER_KEY.load(Relaxed) as usize, place.as_ptr() as usize]);
        }
    }
}

extern "C" fn end_thread(place: &AtomicU32) {
    delete(place);
}

/// Deletes the timer that a thread keeps at `place`. Returns whether there was one.
fn delete(place: &AtomicU32) -> bool {
    let timer = place.swap(0, SeqCst).checked_sub(1);
    // SAFETY: no memory is passed.
    timer
        .map(|timer| unsafe { sys::invoke(Syscall::DeleteTimer, [timer as usize]) })
        .is_some()
}

/// Takes one signal and returns from it.
///
/// # Safety
/// The process must be one that can be spared, with a single thread.
pub unsafe fn rehearse_signal() {
    install_handler();
    GLIBC_HANDLER.store(0, Release);
    if let Some(pid) = sys::pid() {
        let arguments = [pid as usize, pid as usize, SIGNAL, 0, 0, 0];
        // SAFETY: the handler passes over a signal that is no timer's.
        unsafe { arch::syscall(arch::call::TGKILL, arguments) };
    }
}

fn install_handler() {
    /// SA_SIGINFO, SA_RESTORER, SA_ONSTACK and SA_RESTART, as glibc has them.
    const FLAGS: usize = 0x1c00_0004;
    let ours = on_signal as *const () as usize;
    // With all signals blocked, no handler of the program's runs inside ours, unsampled.
    let action = [
        ours,
        FLAGS,
        arch::return_from_signal as *const () as usize,
        usize::MAX,
    ];
    let mut old = [0_usize; 4];
    // SAFETY: both arrays have the layout of the kernel's `sigaction`.
    let failed = unsafe { sys::invoke(Syscall::SignalAction, [0, old.as_mut_ptr() as usize]) };
    if failed == 0 && old[0] != ours {
        GLIBC_HANDLER.store(old[0], Release);
        // SAFETY: as above.
        unsafe { sys::invoke(Syscall::SignalAction, [action.as_ptr() as usize, 0]) };
    }
}

/// The start of a timer's `siginfo_t`.
#[repr(C)]
struct TimerInfo {
    signal_and_errno: u64,
    code: i32,
    padding: u32,
    timer: u32,
    /// The periods that passed unsignalled, since the kernel looks at timers only once a tick.
    overrun: u32,
}

extern "C" fn on_signal(signal: usize, info: &TimerInfo, context: &arch::Context) {
    const SIG_IGN: usize = 1;
    if info.code != SI_TIMER {
        let handler = GLIBC_HANDLER.load(Acquire);
        if handler > SIG_IGN {
            let arguments = [
                signal,
                &raw const *info as usize,
                &raw const *context as usize,
            ];
            // SAFETY: these are the arguments that the kernel would have given that handler.
            unsafe { next::call(handler, arguments) };
        }
        return;
    }
    // Without the agent the thread would not be running at all.
    if sys::is_spinning().get() {
        return;
    }
    seccomp::attempt(Syscall::SignalReturn, || {
        // The interrupted code is the agent's if it was on the agent's stack.
        let context = Some(context).filter(|_| !Stacks::get().is_switched());
        own_stack::run(|| on_tick(info, context));
    });
}

fn on_tick(info: &TimerInfo, context: Option<&arch::Context>) {
    match session::running().filter(|session| session.ring.is_open()) {
        None => {
            if let Some(own) = thread::timers().find(|place| place.load(SeqCst) == info.timer + 1) {
                delete(own);
            }
        }
        // The interrupted code may hold a place in the ring, and then nothing drains past it.
        Some(session) if session.ring.is_crowded() => {
            session
                .ring
                .header
                .lost_ticks
                .fetch_add(info.overrun + 1, Relaxed);
        }
        Some(session) => send_tick(session, context, info.overrun + 1),
    }
}

/// An instruction that is the leaf of the interrupted stack, or 0, and where to walk the rest from.
fn leaf_and_start(session: Session, context: &arch::Context) -> (usize, Registers) {
    let interrupted = context.registers();
    // A walk starts from a return address, and looks at the byte before it.
    let mut start = Registers {
        pc: interrupted.pc.wrapping_add(1),
        ..interrupted
    };
    let mut leaf = 0;
    // Stubs, and on aarch64 leaf functions, have no rule that a walk can use, nor any frame.
    if modules::is_frameless(session, interrupted.pc, || {
        context.caller_of_frameless(sys::is_readable).pc
    }) {
        (leaf, start) = (
            interrupted.pc,
            context.caller_of_frameless(sys::is_readable),
        );
    }
    (leaf, start)
}

fn send_tick(session: Session, context: Option<&arch::Context>, periods: u32) {
    if let Some(context) = context {
        crate::runtimes::copier::send_registers(session, context);
    }
    let (leaf, start) = context
        .map(|context| leaf_and_start(session, context))
        .unzip();
    // A runtime that is caught at any instruction may have stale pointers in its frames.
    crate::runtimes::note_unmapping();
    let Some((thread, stack)) = Local::get().identify(session, start) else {
        return;
    };
    let (leaf, time) = (
        leaf.unwrap_or(0),
        sys::now(sys::Clock::SinceBoot).unwrap_or(0),
    );
    session.send(Event::Tick {
        thread,
        stack,
        leaf: leaf as u64,
        time,
        periods,
    });
}
