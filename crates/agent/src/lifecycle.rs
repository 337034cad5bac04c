//! Starts the session, renews it after a fork, and ends it.

use crate::launch::{environment, yama};
use crate::ring::Ring;
use crate::session::{self, Mode, Session};
use crate::stacks::Stacks;
use crate::thread::{self, Local};
use crate::{
    address_limit, cpu_timer, facts, generation, hooks, loader_list, own_stack, placed, purge,
    sampled, seccomp, status, sys,
};
use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ptally_wire::Event;

unsafe extern "C" {
    safe fn __cxa_atexit(handler: extern "C" fn(usize), argument: usize, module: usize) -> c_int;
    safe fn __register_atfork(
        prepare: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
        module: usize,
    ) -> c_int;
}

/// The session, if this process records. It is started, or renewed in a child, as needed.
#[inline(always)]
pub fn current() -> Option<Session> {
    if !session::is_recording() && !start() {
        return None;
    }
    // SAFETY: a process that records is connected.
    let session = unsafe { session::connected() };
    Some(match session.image {
        0 => Session {
            image: start_raw_child(),
            ..session
        },
        _ => session,
    })
}

/// Starts on the first hook or in our constructor, whichever comes first: other libraries'
/// constructors may run before ours. Returns whether the process now records.
#[cold]
fn start() -> bool {
    session::mode() == Mode::Unstarted
        && (cfg!(placed) || environment::is_ready())
        && session::claim_start()
        && own_stack::run(open)
}

fn open() -> bool {
    let prepare = |_: &Ring| {
        if session::interval() != 0 {
            sampled::prepare();
        }
    };
    let connect = |path| address_limit::asking_once(|| session::connect(path).inspect(prepare));
    let ring = match cfg!(placed) {
        true => Ring::mapped().filter(Ring::is_open).inspect(prepare),
        false => environment::adopt().and_then(connect),
    };
    let Some(ring) = ring else {
        session::switch_off();
        return false;
    };
    hooks::prepare();
    if hooks::has_built_in_allocator() {
        session::note_built_in_allocator();
    }
    let pid = sys::pid().unwrap_or_else(sys::libc_tid);
    let _ = ring
        .header
        .first_pid
        .compare_exchange(0, pid, Relaxed, Relaxed);
    let (session, may_hide_secret) = announce_program(ring, pid);
    send_own_mappings(session);
    let _ = ring
        .header
        .launching
        .fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    if !cfg!(placed) {
        yama::admit_recorder_if_new(session);
    }
    session::begin_recording();
    purge::skip_requests(session);
    let has_new_module = loader_list::announce_all(session);
    // A program that runs has installed its filters, and would be held up by the search.
    if !cfg!(placed) || placed::orders().is_new != 0 {
        seccomp::scan::inspect_all(session);
    }
    crate::runtimes::look(session);
    // The recorder must read these while they exist. All else can wait for its next turn.
    if cfg!(placed) || has_new_module || may_hide_secret {
        ring.wake_recorder();
    }
    true
}

/// Announces a new program. Also returns whether its arguments may hold a secret that the recorder
/// can know only from its environment.
#[inline(never)]
fn announce_program(ring: Ring, pid: u32) -> (Session, bool) {
    let mut buffer = [0; 1024];
    let arguments = match cfg!(placed) {
        true => None,
        false => environment::initial_arguments().map(|all| all.copy_into(&mut buffer)),
    };
    let is_harmless = arguments.is_some_and(|text| {
        let has_one_word = text.iter().filter(|byte| b"\0 ".contains(byte)).count() == 1;
        let variables = environment::current().iter().map(CStr::to_bytes);
        has_one_word && text.ends_with(b"\0") || facts::knows_environment(ring.header, variables)
    });
    let session = session::announce_image(ring, pid, Local::get().fork.take(), arguments);
    (session, !is_harmless)
}

/// A fork that was not glibc's has run no handler, and has left glibc's idea of the pid stale.
#[cold]
#[inline(never)]
fn start_raw_child() -> u32 {
    own_stack::run(|| {
        Ring::mapped().map_or(0, |ring| start_child(ring, sys::pid().unwrap_or(0)).image)
    })
}

fn start_child(ring: Ring, pid: u32) -> Session {
    seccomp::restart_in_child();
    sampled::restart_in_child();
    let session = session::announce_image(ring, pid, Local::get().fork.take(), None);
    generation::advance();
    thread::restart_in_child();
    send_own_mappings(session);
    session
}

fn send_own_mappings(session: Session) {
    sampled::mappings()
        .chain(thread::mappings())
        .for_each(|(address, bytes)| session.send_own(address, bytes));
}

/// Takes leave of the recorder. With `may_purge`, the allocator is in a state to be called.
pub fn end(may_purge: bool) {
    let paused = own_stack::run(|| {
        let session = current().filter(|session| session.is_own_process())?;
        let peak = status::peak_resident_bytes();
        Some((session, peak, session.pause_at_end(peak)))
    });
    if let Some((session, peak, has_paused)) = paused {
        if may_purge && has_paused && session.ring.header.purge_at_end.load(Relaxed) != 0 {
            purge::purge(session);
        }
        session.send(Event::Exit {
            image: session.image,
            peak_rss: peak.unwrap_or(0),
        });
    }
}

/// Registered before the loader's own exit handler, so it runs after every destructor.
extern "C" fn at_exit(_: usize) {
    end(true);
}

/// The child announces itself only once it runs, and by then the parent may have freed blocks.
extern "C" fn before_fork() {
    if let Some(session) = current() {
        let (image, fork) = (session.image, session.new_id());
        Local::get().fork.set(fork);
        session.send(Event::Forking { image, fork });
    }
}

extern "C" fn in_forking_parent() {
    Local::get().fork.set(0);
}

extern "C" fn in_forked_child() {
    if session::is_recording() {
        own_stack::run(|| match Ring::mapped() {
            Some(ring) if ring.is_open() => {
                let session = start_child(ring, sys::pid().unwrap_or_else(sys::libc_tid));
                yama::admit_recorder(session);
                cpu_timer::start_process(session);
            }
            _ => session::switch_off(),
        });
    }
}

/// Notes the bounds of the first thread's stack, on which `arguments` lie.
pub fn note_first_stack(arguments: usize) {
    const RLIMIT_STACK: usize = 3;
    const USUAL: usize = 8 << 20;
    let limit = sys::limits(RLIMIT_STACK).map_or(USUAL, |[soft, _]| soft.min(USUAL));
    // The arguments and the environment may take a quarter of it, or else 128 KiB.
    let bytes = limit.saturating_sub((limit / 4).max(128 << 10));
    Stacks::get().set_native(arguments, bytes);
}

#[cfg(not(placed))]
#[used]
#[cfg_attr(image, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: extern "C" fn(c_int, *mut *const c_char) = {
    extern "C" fn construct(argument_count: c_int, arguments: *mut *const c_char) {
        let session = current();
        note_first_stack(arguments as usize);
        // Not from a hook: `setenv` and `atexit` allocate while they hold locks and pointers.
        environment::hide(arguments.wrapping_add(argument_count as usize + 1));
        if let Some(session) = session {
            cpu_timer::start_process(session);
            __cxa_atexit(at_exit, 0, 0);
            __register_atfork(before_fork, in_forking_parent, in_forked_child, 0);
        }
    }
    construct
};
