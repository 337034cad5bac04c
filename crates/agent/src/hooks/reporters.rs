//! The program's reporters, and the safe points at which they run.
//!
//! The list is kept here so that every library of a program shares it. A reporter that may run
//! on any thread gets one of its own, so the program goes on if it hangs.

use super::blocks;
use super::owners::{intern, text};
use crate::arch::{Call, Outcome, entry, spilling_entry};
use crate::next::{self, Next};
use crate::seccomp::{self, Syscall};
use crate::session::Session;
use crate::thread::Local;
use crate::{lifecycle, shared, sys};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use ptally_wire::{self as wire, Event, PauseReason, ReporterEvent, Span};

/// Unforced reports may take one part in this many of the program's time.
const TIME_SHARE: u64 = 25;
const WAIT_MILLIS: u64 = 100;

/// Values of [`Reporter::state`].
const FREE: u32 = 0;
const FILLING: u32 = 1;
const IDLE: u32 = 2;
const RUNNING: u32 = 3;

/// All zeroes is a free place.
struct Reporter {
    state: AtomicU32,
    name: AtomicU64,
    function: AtomicUsize,
    context: AtomicUsize,
    any_thread: AtomicBool,
    /// It was removed while it hung, and is not to run again.
    removed: AtomicBool,
    /// The id of its latest run.
    run: AtomicU32,
    /// The bytes that it has claimed since its last report.
    claimed: AtomicU64,
}

// SAFETY: every field is an atomic integer or flag, for which zero is valid.
#[unsafe(link_section = ".bss.large")]
static REPORTERS: [Reporter; 1024] = unsafe { core::mem::zeroed() };
/// The recorder's count of requests, plus one, when a safe point last polled it.
static REQUEST_SEEN: AtomicU32 = AtomicU32::new(0);
/// No unforced report starts before this time.
static PAID_UNTIL: AtomicU64 = AtomicU64::new(0);

impl Reporter {
    /// A handle is a place in the list, plus one.
    fn of(handle: usize) -> Option<&'static Self> {
        REPORTERS.get(handle.wrapping_sub(1))
    }

    fn change(&self, from: u32, to: u32) -> bool {
        self.state.load(Relaxed) == from
            && self
                .state
                .compare_exchange(from, to, AcqRel, Relaxed)
                .is_ok()
    }

    /// Returns false if it still runs after [`wire::REPORTER_TIMEOUT_MILLIS`].
    fn wait(&self) -> bool {
        let mut waited = 0;
        while self.state.load(Acquire) == RUNNING && waited < wire::REPORTER_TIMEOUT_MILLIS {
            let Some(header) = shared::header() else {
                break;
            };
            if sys::wait(&self.state, RUNNING, WAIT_MILLIS, header) {
                waited += WAIT_MILLIS;
            }
        }
        self.state.load(Acquire) != RUNNING
    }

    #[inline(always)]
    fn send(&self, session: Session, event: ReporterEvent) {
        session.send(Event::Reporter {
            image: session.image,
            run: self.run.load(Relaxed),
            event,
        });
    }
}

unsafe extern "C" fn add(call: &Call) -> Outcome {
    let [name, length, function, context, any_thread, ..] = call.arguments;
    let mut places = (1..).zip(&REPORTERS).filter(|_| function != 0);
    let Some((handle, reporter)) = places.find(|(_, place)| place.change(FREE, FILLING)) else {
        return Outcome::value(0);
    };
    // SAFETY: the program passes its own text.
    reporter
        .name
        .store(intern(unsafe { text(name, length) }), Relaxed);
    reporter.function.store(function, Relaxed);
    reporter.context.store(context, Relaxed);
    reporter.any_thread.store(any_thread != 0, Relaxed);
    reporter.removed.store(false, Relaxed);
    reporter.state.store(IDLE, Release);
    Outcome::value(handle)
}
spilling_entry!("ptally_v1_add", add);

/// Returns 0 if the reporter hangs, so that its context must stay.
extern "C" fn remove(handle: usize) -> usize {
    let Some(reporter) = Reporter::of(handle) else {
        return 1;
    };
    reporter.removed.store(true, Relaxed);
    while reporter.wait() {
        if reporter.change(IDLE, FREE) || reporter.state.load(Acquire) == FREE {
            return 1;
        }
    }
    0
}
entry!("ptally_v1_remove", remove);

/// Calls a reporter that is marked as running. Its handle is the sink that it reports to.
extern "C" fn run(handle: usize) -> usize {
    if let Some(reporter) = Reporter::of(handle) {
        let outer = Local::get().owner.replace(0);
        let arguments = [handle, reporter.context.load(Relaxed)];
        // SAFETY: the program gave this function for these arguments.
        unsafe { next::call(reporter.function.load(Relaxed), arguments) };
        Local::get().owner.set(outer);
        if let Some(session) = lifecycle::current() {
            reporter.send(session, ReporterEvent::End { has_hung: false });
        }
        reporter.state.store(IDLE, Release);
        sys::futex_wake(&reporter.state);
    }
    0
}

/// Starts [`run`] on a new thread that takes none of the program's signals.
fn run_on_new_thread(handle: usize) -> bool {
    static CREATE: Next = Next::new(c"pthread_create");
    static DETACH: Next = Next::new(c"pthread_detach");
    /// All but the two that glibc keeps for itself.
    const SIGNALS: u64 = !(3 << 31);
    // What a new thread needs is up to glibc, so under any filter the caller's thread must do.
    if seccomp::is_confined() || CREATE.address() == 0 || DETACH.address() == 0 {
        return false;
    }
    let (blocked, mut mask, mut thread) = (SIGNALS, 0_u64, 0_usize);
    let (blocked, mask) = (&raw const blocked as usize, &raw mut mask as usize);
    let outer = Local::get().owner.replace(wire::IN_ALLOCATOR);
    // SAFETY: the masks and the thread's id are locals of the right sizes, and `run` is a
    // thread's start routine.
    let started = unsafe {
        sys::invoke(Syscall::SetSignalMask, [blocked, mask]);
        let start = run as *const () as usize;
        let error = CREATE.call([&raw mut thread as usize, 0, start, handle]) as u32;
        sys::invoke(Syscall::SetSignalMask, [mask, 0]);
        if error == 0 {
            DETACH.call([thread]);
        }
        error == 0
    };
    Local::get().owner.set(outer);
    started
}

fn now() -> u64 {
    sys::now(sys::Clock::Monotonic).unwrap_or(0)
}

extern "C" fn safe_point(forced: usize) {
    let Some(session) = lifecycle::current() else {
        return;
    };
    let request = session
        .ring
        .header
        .report_requests
        .load(Relaxed)
        .wrapping_add(1);
    let is_asked =
        REQUEST_SEEN.load(Relaxed) != request && REQUEST_SEEN.swap(request, Relaxed) != request;
    if forced != 0 || is_asked && now() >= PAID_UNTIL.load(Relaxed) {
        let start = now();
        // Those that cannot hold this thread for good come first.
        run_all(session, true);
        run_all(session, false);
        session.pause(PauseReason::Report);
        PAID_UNTIL.store(start + now().saturating_sub(start) * TIME_SHARE, Relaxed);
    }
}
entry!("ptally_v1_safe_point", safe_point);

fn run_all(session: Session, any_thread: bool) {
    for (handle, reporter) in (1..).zip(&REPORTERS) {
        let is_due =
            reporter.any_thread.load(Relaxed) == any_thread && !reporter.removed.load(Relaxed);
        if !is_due || !reporter.change(IDLE, RUNNING) {
            continue;
        }
        reporter.run.store(
            session.ring.header.last_id.fetch_add(1, Relaxed) + 1,
            Relaxed,
        );
        reporter.claimed.store(0, Relaxed);
        let name = reporter.name.load(Relaxed);
        reporter.send(
            session,
            ReporterEvent::Start {
                name,
                handle: handle as u64,
            },
        );
        if !(any_thread && run_on_new_thread(handle)) {
            run(handle);
        } else if !reporter.wait() {
            reporter.send(session, ReporterEvent::End { has_hung: true });
        }
    }
}

unsafe extern "C" fn report(call: &Call) -> Outcome {
    let [sink, path, path_length, kind, amount, description, ..] = call.arguments;
    if let (Some(reporter), Some(session)) = (Reporter::of(sink), lifecycle::current()) {
        // SAFETY: the program passes its own texts, and the second's length as the last argument.
        let [path, description] =
            unsafe { [text(path, path_length), text(description, call.argument(6))] };
        let report = ReporterEvent::Report {
            path,
            description,
            kind: kind as u64,
            amount: amount as u64,
            claimed: reporter.claimed.swap(0, Relaxed),
        };
        reporter.send(session, report);
    }
    Outcome::value(0)
}
spilling_entry!("ptally_v1_report", report);

extern "C" fn claim(sink: usize, block: usize, bytes: usize) {
    let Some(reporter) = Reporter::of(sink).filter(|_| block != 0) else {
        return;
    };
    reporter.claimed.fetch_add(bytes as u64, Relaxed);
    if blocks::may_be_recorded(block)
        && let Some(session) = lifecycle::current()
    {
        reporter.send(session, ReporterEvent::Claim(Span::new(block, bytes)));
    }
}
entry!("ptally_v1_claim", claim);
