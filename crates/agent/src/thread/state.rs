//! The memory that is mapped for a thread, and that passes to a new one once it has ended.

use super::cache::StackCache;
use crate::placed::areas;
use crate::session::{self, Session};
use crate::unwind::{Memo, memo};
use crate::{address_limit, own_stack, runtimes, sys};
use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use ptally_wire::pair;

/// All zeroes is a new state.
#[repr(C, align(64))]
pub struct State {
    next: AtomicUsize,
    /// The owner's tid, and in the high half a count of owners.
    pub owner: AtomicU64,
    /// The owner's [`Local`]. Another thread with that address proves that the owner has ended.
    pub local: AtomicUsize,
    /// The thread's id on the wire, which belongs to `image`.
    pub id: AtomicU32,
    pub image: AtomicU32,
    /// Address and size of memory in which to prepare an exec.
    pub scratch: [AtomicUsize; 2],
    /// Address and size of the stack for the timer's signals, once there is one.
    pub signal_stack: [AtomicUsize; 2],
    /// The owner's CPU timer plus one, or 0.
    pub timer: AtomicU32,
    /// The size of the mapping, whose end is the thread's own stack.
    bytes: AtomicUsize,
    pub cache: UnsafeCell<StackCache>,
}

/// The tid of a state that a vfork child took on behalf of its parent's thread.
pub const UNKNOWN_TID: u32 = u32::MAX;
/// How many other threads a new one checks for having ended, at a system call each.
const OWNERS_CHECKED: usize = 4;

static STATES: AtomicUsize = AtomicUsize::new(0);
static LAST_CHECKED: AtomicUsize = AtomicUsize::new(0);
/// The shared state, which is in no list, and whether a thread has it.
static SHARED: AtomicUsize = AtomicUsize::new(0);
pub static SHARED_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// A state, its memo's tables and a stack. A thread that is sampled touches only a few pages.
fn state_bytes(size: memo::Size) -> usize {
    (size_of::<State>() + Memo::bytes(size)).next_multiple_of(4096) + own_stack::BYTES
}

fn state_at(address: usize) -> Option<&'static State> {
    // SAFETY: every address in the list is 0 or a state, and states are never unmapped.
    unsafe { (address as *const State).as_ref() }
}

fn states_from(first: usize) -> impl Iterator<Item = &'static State> {
    core::iter::successors(state_at(first), |state| state_at(state.next.load(Acquire)))
}

/// The address and size of every state and signal stack.
pub fn mappings() -> impl Iterator<Item = (usize, usize)> {
    let states = states_from(STATES.load(Acquire)).chain(state_at(SHARED.load(Acquire)));
    let each = |state: &State| {
        [
            (state.address(), state.bytes.load(Relaxed)),
            state.signal_stack(),
        ]
    };
    states.flat_map(each).filter(|&(address, _)| address != 0)
}

/// Where each thread keeps its CPU timer.
pub fn timers() -> impl Iterator<Item = &'static AtomicU32> {
    states_from(STATES.load(Acquire)).map(|state| &state.timer)
}

/// Gives back the memory of the threads' memos, which may be in use.
pub fn discard_memos() {
    for state in states_from(STATES.load(Acquire)) {
        let tables = state.address() + size_of::<State>();
        // SAFETY: a zeroed entry is out of date, and a zeroed proof fails or has no checks.
        unsafe { sys::discard(tables, state.stack_top() - own_stack::BYTES - tables) };
    }
}

impl State {
    fn address(&self) -> usize {
        core::ptr::from_ref(self).expose_provenance()
    }

    pub fn stack_top(&self) -> usize {
        self.address() + self.bytes.load(Relaxed)
    }

    pub fn signal_stack(&self) -> (usize, usize) {
        self.signal_stack
            .each_ref()
            .map(|word| word.load(Relaxed))
            .into()
    }

    /// Takes the state over for `tid`, if `has_ended` says so of its owner.
    fn take_over(&self, tid: u32, has_ended: impl Fn(u32) -> bool) -> bool {
        let owner = self.owner.load(Acquire);
        let successor = pair(tid, ((owner >> 32) as u32).wrapping_add(1));
        let is_taken = has_ended(owner as u32)
            && self
                .owner
                .compare_exchange(owner, successor, AcqRel, Relaxed)
                .is_ok();
        if cfg!(placed) && is_taken {
            areas::release(self.local.load(Relaxed), owner as u32);
        }
        is_taken
    }

    pub fn reuse(local: usize, tid: u32) -> Option<&'static Self> {
        let ask = |owner| match owner {
            UNKNOWN_TID => None,
            _ => sys::thread_has_ended(session::pid(), owner),
        };
        let has_ended = |owner| ask(owner) == Some(true);
        let all = || states_from(STATES.load(Acquire));
        let mut predecessors = all().filter(|state| state.local.load(Relaxed) == local);
        if let Some(state) =
            predecessors.find(|state| state.take_over(tid, |owner| ask(owner) != Some(false)))
        {
            return Some(state);
        }
        let in_turn = states_from(LAST_CHECKED.load(Acquire))
            .skip(1)
            .chain(all())
            .take(OWNERS_CHECKED);
        in_turn
            .inspect(|state| LAST_CHECKED.store(state.address(), SeqCst))
            .find(|state| state.take_over(tid, has_ended))
    }

    fn map(session: Session, size: memo::Size) -> Option<&'static Self> {
        let state = state_at(sys::map_private(state_bytes(size))?)?;
        state.bytes.store(state_bytes(size), Relaxed);
        let tables = state.address() + size_of::<Self>();
        // SAFETY: nobody else has the state yet. Its mapping is zeroed, stays, and has that room.
        unsafe { (*state.cache.get()).memo = Memo::at(tables, size) };
        session.send_own(state.address(), state_bytes(size));
        Some(state)
    }

    pub fn shared(session: Session) -> Option<&'static Self> {
        state_at(SHARED.load(Acquire)).or_else(|| {
            let new = Self::map(session, memo::Size::SMALL)?.address();
            let first = SHARED.compare_exchange(0, new, AcqRel, Acquire);
            state_at(first.err().unwrap_or(new))
        })
    }

    pub fn create(session: Session, tid: u32) -> Option<&'static Self> {
        let (small, large) = match session::interval() {
            0 => (memo::Size::SMALL, memo::Size::LARGE),
            _ => (memo::Size::SMALL, memo::Size::MEDIUM),
        };
        let wants_large = session::interval() == 0 || runtimes::any();
        let is_large = wants_large && !address_limit::is_costly(state_bytes(large));
        if !is_large && STATES.load(Relaxed) != 0 && address_limit::is_costly(state_bytes(small)) {
            return None;
        }
        let state = Self::map(session, if is_large { large } else { small })?;
        state.owner.store(tid.into(), Relaxed);
        let _ = STATES.fetch_update(AcqRel, Acquire, |first| {
            state.next.store(first, Relaxed);
            Some(state.address())
        });
        Some(state)
    }
}

/// Returns false if another thread has kept the shared state for longer than a thread may wait.
pub fn take_shared_state(session: Session) -> bool {
    const SPINS: u32 = 2000;
    let header = session.ring.header;
    let take = |_| {
        core::hint::spin_loop();
        !SHARED_IS_TAKEN.load(Relaxed) && !SHARED_IS_TAKEN.swap(true, SeqCst)
    };
    (0..header.max_wait_millis.load(Relaxed) / 4 * 3 + 1).any(|_| {
        (0..SPINS).any(take) || {
            sys::nap(header);
            false
        }
    })
}
