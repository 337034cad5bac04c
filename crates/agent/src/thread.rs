//! What the agent keeps for each thread.
//!
//! [`Local`] is a few words of static TLS. The larger [`State`] is mapped when a thread first
//! needs a stack, and passes to a new thread once its owner has ended. No destructor is involved,
//! so events count through the last round of the program's own.

use crate::arch::{self, Registers};
use crate::session::{self, Session};
use crate::unwind::{Memo, Walk, memo, rule};
use crate::wire::{self, Kind, Message, pair};
use crate::{lane, modules, sampled, sys};
use core::cell::{Cell, UnsafeCell};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

/// All zeroes is a new thread.
#[repr(C)]
pub struct Local {
    /// Bytes until the next sample. At 0, every allocation takes the slow path.
    pub gap: Cell<usize>,
    /// The thread is within a call to the real allocator.
    pub in_allocator: Cell<bool>,
    /// The thread called `dlopen`, and only the loader has allocated since.
    pub loading: Cell<bool>,
    /// The thread is using its [`Recorder`]; a signal handler that allocates must not.
    busy: Cell<bool>,
    /// The id of the innermost scope's owner, or 0.
    pub owner: Cell<u64>,
    pub blocks: lane::Sender,
    random: Cell<u64>,
    state: Cell<Option<&'static State>>,
}

/// All zeroes is a new state.
#[repr(C, align(64))]
struct State {
    next: AtomicUsize,
    /// The owner's tid, and in the high half a count of owners.
    owner: AtomicU64,
    /// The owner's [`Local`]. Another thread with that address proves that the owner has ended.
    local: AtomicUsize,
    /// The thread's id on the wire, which belongs to `image`.
    id: AtomicU32,
    image: AtomicU32,
    /// Address and size of memory in which to prepare an exec.
    scratch: [AtomicUsize; 2],
    recorder: UnsafeCell<Recorder>,
}

struct Recorder {
    /// The [`epoch`] that the caches are valid for.
    epoch: u64,
    stacks_sent: u64,
    /// The thread's owner as the recorder knows it.
    owner_sent: u64,
    name: [u8; 16],
    walk: Walk,
    memo: Memo,
}

/// The tid of a state that a vfork child took on behalf of its parent's thread.
const UNKNOWN_TID: u32 = u32::MAX;
/// How many other threads a new one checks for having ended, at a system call each.
const OWNERS_CHECKED: usize = 4;

static STATES: AtomicUsize = AtomicUsize::new(0);
static LAST_CHECKED: AtomicUsize = AtomicUsize::new(0);
static SEEDS: AtomicU64 = AtomicU64::new(0);

/// A state and, after it, its memo's tables. A thread that is sampled touches only a few pages.
fn state_bytes() -> usize {
    (size_of::<State>() + Memo::bytes(memo_size())).next_multiple_of(4096)
}

fn memo_size() -> memo::Size {
    match session::interval() {
        0 => memo::Size::LARGE,
        _ => memo::Size::SMALL,
    }
}

fn state_at(address: usize) -> Option<&'static State> {
    // SAFETY: every address in the list is 0 or a state, and states are never unmapped.
    unsafe { (address as *const State).as_ref() }
}

fn states_from(first: usize) -> impl Iterator<Item = &'static State> {
    core::iter::successors(state_at(first), |state| state_at(state.next.load(Acquire)))
}

/// The address and size of every state.
pub fn mappings() -> impl Iterator<Item = (usize, usize)> {
    states_from(STATES.load(Acquire)).map(|state| (state.address(), state_bytes()))
}

/// Gives the thread that forked its new tid, and samples unlike its parent's.
pub fn restart_in_child() {
    let local = Local::get();
    local.gap.set(0);
    local.random.set(0);
    if let Some(state) = local.state.get() {
        state.owner.store(sys::tid().into(), Relaxed);
    }
}

impl State {
    fn address(&self) -> usize {
        core::ptr::from_ref(self).expose_provenance()
    }

    /// Takes the state over for `tid`, if `has_ended` says so of its owner.
    fn take_over(&self, tid: u32, has_ended: impl Fn(u32) -> bool) -> bool {
        let owner = self.owner.load(Acquire);
        let successor = pair(tid, ((owner >> 32) as u32).wrapping_add(1));
        has_ended(owner as u32)
            && self
                .owner
                .compare_exchange(owner, successor, AcqRel, Relaxed)
                .is_ok()
    }

    fn reuse(local: usize, tid: u32) -> Option<&'static Self> {
        let has_ended =
            |owner| owner != UNKNOWN_TID && sys::thread_has_ended(session::pid(), owner);
        let all = || states_from(STATES.load(Acquire));
        let mut predecessors = all().filter(|state| state.local.load(Relaxed) == local);
        if let Some(state) = predecessors
            .find(|state| state.take_over(tid, |owner| owner == UNKNOWN_TID || has_ended(owner)))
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

    fn create(session: Session, tid: u32) -> Option<&'static Self> {
        let state = state_at(sys::map_private(state_bytes())?)?;
        let tables = state.address() + size_of::<Self>();
        // SAFETY: nobody else has the state yet. Its mapping is zeroed, stays, and has that room.
        unsafe { (*state.recorder.get()).memo = Memo::at(tables, memo_size()) };
        state.owner.store(tid.into(), Relaxed);
        let _ = STATES.fetch_update(AcqRel, Acquire, |first| {
            state.next.store(first, Relaxed);
            Some(state.address())
        });
        session.send_own(state.address(), state_bytes());
        Some(state)
    }
}

impl Local {
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: the loader zeroes this block for each thread, and `Cell` keeps it on that thread.
        unsafe { &*(arch::thread_local() as *const Self) }
    }

    /// Calls the real allocator, marked so that hooks it calls in turn know it.
    #[inline(always)]
    pub fn call_allocator(&self, call: impl FnOnce() -> usize) -> usize {
        let outer = self.in_allocator.replace(true);
        let result = call();
        self.in_allocator.set(outer);
        result
    }

    /// Counts `size` bytes toward the next sample, and returns whether they hold it.
    pub fn is_sampled(&self, session: Session, size: usize) -> bool {
        let mut random = match self.random.get() {
            0 => {
                let thread = pair(SEEDS.fetch_add(1, Relaxed) as u32, session.image);
                session.ring.header.seed.load(Relaxed) ^ thread.wrapping_mul(0xd134_2543_de82_ef95)
            }
            random => random,
        };
        let mut draw = || sampled::draw_gap(&mut random, session::interval());
        // The distribution has no memory, so a gap may be dropped and drawn again at any time.
        let gap = if self.gap.get() == 0 {
            draw()
        } else {
            self.gap.get()
        };
        self.gap.set(if size < gap { gap - size } else { draw() });
        self.random.set(random);
        size >= gap
    }

    #[inline(always)]
    fn state(&self, session: Session) -> Option<&'static State> {
        self.state.get().or_else(|| self.acquire_state(session))
    }

    #[cold]
    fn acquire_state(&self, session: Session) -> Option<&'static State> {
        let local = core::ptr::from_ref(self).addr();
        let tid = if session.is_own_process() {
            sys::tid()
        } else {
            UNKNOWN_TID
        };
        let Some(state) = State::reuse(local, tid).or_else(|| State::create(session, tid)) else {
            session.ring.header.dropped.fetch_add(1, Relaxed);
            return None;
        };
        state.local.store(local, Relaxed);
        // SAFETY: the state is this thread's now, and not yet visible to a signal handler.
        let recorder = unsafe { &mut *state.recorder.get() };
        (recorder.epoch, recorder.stacks_sent) = (0, 0);
        self.state.set(Some(state));
        Some(state)
    }

    /// At least `bytes` of memory that outlives a vfork child's exec without leaking.
    pub fn scratch(&self, session: Session, bytes: usize) -> Option<usize> {
        let [address, size] = &self.state(session)?.scratch;
        if size.load(Relaxed) < bytes {
            let bytes = bytes.next_power_of_two();
            let old = (
                address.swap(sys::map_private(bytes)?, Relaxed),
                size.swap(bytes, Relaxed),
            );
            // SAFETY: only this thread's exec hooks use the old area, and none is in progress.
            unsafe { sys::unmap(old.0, old.1) };
        }
        Some(address.load(Relaxed))
    }

    /// As [`Self::identify`], if the recorder knows all that there is to tell.
    #[inline(always)]
    pub fn recognise(&self, session: Session, caller: Registers) -> Option<(u32, u32)> {
        let state = self.state.get().filter(|_| !self.busy.get())?;
        self.busy.set(true);
        compiler_fence(SeqCst);
        // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
        let recorder = unsafe { &*state.recorder.get() };
        let is_current =
            recorder.epoch == epoch(session) && recorder.owner_sent == self.owner.get();
        let handle = is_current
            .then(|| recorder.memo.find(caller.plain()).ok())
            .flatten();
        compiler_fence(SeqCst);
        self.busy.set(false);
        Some((state.id.load(Relaxed), handle?))
    }

    /// The thread's id on the wire, and a handle for the stack of `caller` if one is given.
    #[inline(always)]
    pub fn identify(&self, session: Session, caller: Option<Registers>) -> Option<(u32, u32)> {
        let state = self.state(session)?;
        if self.busy.replace(true) {
            return Some((state.id.load(Relaxed), wire::NO_STACK));
        }
        compiler_fence(SeqCst);
        // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
        let recorder = unsafe { &mut *state.recorder.get() };
        let epoch = epoch(session);
        if recorder.epoch != epoch {
            recorder.renew(session, state, epoch);
        }
        if recorder.owner_sent != self.owner.get() {
            recorder.send_owner(session, state, self.owner.get());
        }
        let mut handle = wire::NO_STACK;
        if let Some(caller) = caller.map(Registers::plain) {
            handle = match recorder.memo.find(caller) {
                Ok(known) => known,
                Err(vacancy) => recorder.send_stack(session, state, caller, vacancy),
            };
        }
        compiler_fence(SeqCst);
        self.busy.set(false);
        Some((state.id.load(Relaxed), handle))
    }
}

/// The modules' generation and the recorder's resync count. A change voids a thread's caches.
#[inline(always)]
fn epoch(session: Session) -> u64 {
    pair(
        modules::generation(),
        session.ring.header.resync.load(Relaxed),
    )
}

impl Recorder {
    #[cold]
    fn renew(&mut self, session: Session, state: &State, epoch: u64) {
        self.epoch = epoch;
        self.walk.forget();
        self.memo.forget();
        if state.image.swap(session.image, Relaxed) != session.image {
            state.id.store(
                session.ring.header.last_id.fetch_add(1, Relaxed) + 1,
                Relaxed,
            );
        }
        self.name = sys::thread_name();
        self.send_name(session, state);
        if self.owner_sent != 0 {
            self.send_owner(session, state, 0);
        }
    }

    #[cold]
    fn send_owner(&mut self, session: Session, state: &State, owner: u64) {
        self.owner_sent = owner;
        session.send(Message::new(
            Kind::Scope,
            owner,
            0,
            state.id.load(Relaxed).into(),
        ));
    }

    fn send_name(&self, session: Session, state: &State) {
        let tid = match state.owner.load(Relaxed) as u32 {
            UNKNOWN_TID => session::pid(),
            tid => tid,
        };
        let message = Message::new(
            Kind::Thread,
            tid.into(),
            session.image.into(),
            state.id.load(Relaxed).into(),
        );
        session.send_text(message, &self.name);
    }

    /// Walks the stack, sends the frames that changed since the last walk, and returns its handle.
    #[inline(never)]
    fn send_stack(
        &mut self,
        session: Session,
        state: &State,
        caller: Registers,
        vacancy: memo::Vacancy,
    ) -> u32 {
        self.stacks_sent += 1;
        // Threads tend to get their names early, so look ever less often.
        if self.stacks_sent > 1 && self.stacks_sent.is_power_of_two() {
            let name = sys::thread_name();
            if core::mem::replace(&mut self.name, name) != name {
                self.send_name(session, state);
            }
        }
        let (walk, generation) = (&mut self.walk, self.epoch as u32);
        let kept = walk.take(caller, |pc| {
            rule::cached(pc, generation, || modules::rule_at(session, pc))
        });
        let handle = self.memo.insert(vacancy, caller, walk.proof());
        let thread = pair(state.id.load(Relaxed), walk.is_truncated().into());
        let message = Message::new(Kind::Stack, handle.into(), kept as u64, thread);
        let end = session.send_with(message, walk.depth() - kept, &|index| {
            walk.pc(kept + index) as u64
        });
        Local::get().blocks.follow(session, end);
        handle
    }
}
