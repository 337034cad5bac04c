//! What the agent keeps for each thread.
//!
//! [`Local`] is a few words of static TLS. The larger [`State`] is mapped when a thread first
//! needs a stack, and passes to a new thread once its owner has ended. No destructor is involved,
//! so events count through the last round of the program's own. Threads for which none may be
//! mapped take turns with one shared state.

mod cache;
mod state;

pub use state::{discard_memos, mappings, timers};

use crate::arch::Registers;
use crate::placed::areas;
use crate::session::{self, Session};
use crate::stacks::Stacks;
use crate::{lane, own_stack, sampled, signal_stack, sys, tls};
use cache::{NO_CALLER, StackCache, UNKNOWN_OWNER, epoch};
use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use ptally_wire::{self as wire, pair};
use state::{SHARED_IS_TAKEN, State, UNKNOWN_TID, take_shared_state};

/// All zeroes is a new thread.
#[repr(C)]
pub struct Local {
    /// Bytes until the next sample. At 0, every allocation takes the slow path.
    pub gap: Cell<usize>,
    /// The thread is within a call to the real allocator.
    pub in_allocator: Cell<bool>,
    /// The thread called `dlopen`, and only the loader has allocated since.
    pub loading: Cell<bool>,

    /// The thread is using its [`StackCache`]; a signal handler that allocates must not.
    busy: Cell<bool>,
    /// Within a hook of a built-in allocator, what tells the usable size of its blocks; or else 0.
    pub measure: Cell<usize>,
    /// The id of the innermost scope's owner, or 0.
    pub owner: Cell<u64>,
    pub blocks: lane::Writer,
    random: Cell<u64>,
    /// The image and the id on the wire of a thread that uses the shared state.
    guest: Cell<(u32, u32)>,
    /// That thread's [`State::scratch`].
    scratch: [AtomicUsize; 2],

    state: Cell<Option<&'static State>>,
    /// The id of the fork that the thread is making, or 0.
    pub fork: Cell<u32>,
}

static SEEDS: AtomicU64 = AtomicU64::new(0);

/// Gives the thread that forked its new tid, and samples unlike its parent's.
pub fn restart_in_child() {
    let local = Local::get();
    local.gap.set(0);
    local.random.set(0);
    if let Some(state) = local.state.get() {
        state.owner.store(sys::tid().into(), Relaxed);
    }
    SHARED_IS_TAKEN.store(false, Relaxed);
    // Writing a zero again would copy the page.
    for timer in timers().filter(|timer| timer.load(Relaxed) != 0) {
        timer.store(0, Relaxed);
    }
}

/// Maps what threads will need once nothing more can be mapped.
pub fn prepare_shared_state(session: Session) {
    Local::get().state();
    State::shared(session);
}

impl Local {
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: the area is this type's, for which all zeroes is a new thread.
        unsafe { tls::area::<Self, { tls::THREAD }>() }
    }

    /// As [`Self::get`] in a placed agent, if that needs no search.
    #[inline(always)]
    pub fn at_hand() -> Option<&'static Self> {
        // SAFETY: as for `get`.
        areas::at_hand().map(|block| unsafe { &*((block + tls::THREAD) as *const Self) })
    }

    /// Drops what held for an earlier recording.
    pub fn begin_recording(&self) {
        self.gap.set(0);
        self.blocks.rest();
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
    fn state(&self) -> Option<&'static State> {
        self.state.get().or_else(|| self.acquire_state())
    }

    /// Whether the thread takes turns with the shared state.
    fn is_guest(&self) -> bool {
        self.guest.get().0 != 0
    }

    /// Where the thread keeps its CPU timer, and the stack for that timer's signals.
    pub fn timer_place(&self, session: Session) -> Option<(&'static AtomicU32, (usize, usize))> {
        let state = self.state()?;
        if state.signal_stack().0 == 0 {
            let bytes = signal_stack::bytes();
            let address = sys::map_private(bytes)?;
            state.signal_stack[1].store(bytes, Relaxed);
            state.signal_stack[0].store(address, Relaxed);
            session.send_own(address, bytes);
        }
        Some((&state.timer, state.signal_stack()))
    }

    #[cold]
    #[inline(never)]
    fn acquire_state(&self) -> Option<&'static State> {
        if self.is_guest() {
            return None;
        }
        own_stack::run(|| self.find_state(session::running()?))
    }

    fn find_state(&self, session: Session) -> Option<&'static State> {
        let local = core::ptr::from_ref(self).addr();
        let tid = if session.is_own_process() {
            sys::tid()
        } else {
            UNKNOWN_TID
        };
        let state = State::reuse(local, tid).or_else(|| State::create(session, tid))?;
        state.local.store(local, Relaxed);
        // SAFETY: the state is this thread's now, and not yet visible to a signal handler.
        let cache = unsafe { &mut *state.cache.get() };
        (cache.epoch, cache.stacks_sent) = (0, 0);
        self.state.set(Some(state));
        Stacks::get().own_top.set(state.stack_top());
        Some(state)
    }

    /// At least `bytes` of memory that outlives a vfork child's exec without leaking.
    pub fn scratch(&self, bytes: usize) -> Option<usize> {
        let [address, size] = self.state().map_or(&self.scratch, |state| &state.scratch);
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
        self.recall(session, |cache| (!cache.merges).then(|| caller.plain()))
    }

    /// The same where the process has a runtime.
    #[inline(always)]
    pub fn recognise_merged(&self, session: Session, caller: Registers) -> Option<(u32, u32)> {
        self.recall(session, |cache| Some(cache.merged_key(caller.plain())))
    }

    /// The thread's id, and the handle that the memo has under `key`.
    #[inline(always)]
    fn recall(
        &self,
        session: Session,
        key: impl FnOnce(&StackCache) -> Option<Registers>,
    ) -> Option<(u32, u32)> {
        let state = self.state.get().filter(|_| !self.busy.get())?;
        self.busy.set(true);
        compiler_fence(SeqCst);
        // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
        let cache = unsafe { &*state.cache.get() };
        let is_current = cache.epoch == epoch(session) && cache.owner_sent == self.owner.get();
        let handle = is_current
            .then(|| cache.memo.find(key(cache)?).ok())
            .flatten();
        compiler_fence(SeqCst);
        self.busy.set(false);
        Some((state.id.load(Relaxed), handle?))
    }

    /// The thread's id on the wire, and a handle for the stack of `caller` if one is given.
    #[inline(always)]
    pub fn identify(&self, session: Session, caller: Option<Registers>) -> Option<(u32, u32)> {
        if let Some(state) = self.state.get().filter(|_| !self.busy.get()) {
            self.busy.set(true);
            compiler_fence(SeqCst);
            // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
            let cache = unsafe { &*state.cache.get() };
            let is_current = cache.epoch == epoch(session) && cache.owner_sent == self.owner.get();
            let handle = is_current.then(|| match caller {
                Some(_) if cache.merges => None,
                Some(caller) => cache.memo.find(caller.plain()).ok(),
                None => Some(wire::NO_STACK),
            });
            compiler_fence(SeqCst);
            self.busy.set(false);
            if let Some(handle) = handle.flatten() {
                return Some((state.id.load(Relaxed), handle));
            }
        }
        let Registers { pc, sp, fp } = caller.unwrap_or(NO_CALLER);
        self.introduce(pc, sp, fp)
    }

    /// As [`Self::identify`], but quicker where the process has a runtime.
    #[inline(always)]
    pub fn identify_merged(&self, session: Session, caller: Registers) -> Option<(u32, u32)> {
        (self.recognise_merged(session, caller))
            .or_else(|| self.introduce(caller.pc, caller.sp, caller.fp))
    }

    /// As [`Self::identify`], where the recorder must first be told something.
    #[inline(never)]
    fn introduce(&self, pc: usize, sp: usize, fp: usize) -> Option<(u32, u32)> {
        let Some(state) = self.state() else {
            return self.introduce_guest(Registers { pc, sp, fp });
        };
        if self.busy.replace(true) {
            return Some((state.id.load(Relaxed), wire::NO_STACK));
        }
        compiler_fence(SeqCst);
        let known = Stacks::get().run_on(Some(state.stack_top()), move || {
            // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
            let cache = unsafe { &mut *state.cache.get() };
            cache.update(session::running()?, state, Registers { pc, sp, fp })
        });
        compiler_fence(SeqCst);
        self.busy.set(false);
        known
    }

    /// As [`Self::introduce`], with the shared state.
    #[cold]
    #[inline(never)]
    fn introduce_guest(&self, caller: Registers) -> Option<(u32, u32)> {
        let session = session::running()?;
        if self.busy.replace(true) {
            let (image, id) = self.guest.get();
            return (image == session.image).then_some((id, wire::NO_STACK));
        }
        compiler_fence(SeqCst);
        let state = State::shared(session).filter(|_| take_shared_state(session));
        let known = state.and_then(|state| {
            let known = Stacks::get().run_on(Some(state.stack_top()), || {
                // SAFETY: no other thread has the state, and `busy` keeps signal handlers out.
                let cache = unsafe { &mut *state.cache.get() };
                if self.guest.get().0 != session.image {
                    self.guest.set((session.image, session.new_id()));
                    Stacks::get().is_guest.set(true);
                }
                if state.id.swap(self.guest.get().1, Relaxed) != self.guest.get().1 {
                    state.image.store(session.image, Relaxed);
                    state.owner.store(sys::tid().into(), Relaxed);
                    (cache.epoch, cache.owner_sent) = (0, UNKNOWN_OWNER);
                }
                cache.update(session, state, caller)
            });
            SHARED_IS_TAKEN.store(false, SeqCst);
            known
        });
        if state.is_none() {
            session.ring.count_dropped();
        }
        compiler_fence(SeqCst);
        self.busy.set(false);
        known
    }
}
