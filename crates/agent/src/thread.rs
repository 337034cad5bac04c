//! What the agent keeps for each thread.
//!
//! [`Local`] is a few words of static TLS. The larger [`State`] is mapped when a thread first
//! needs a stack, and passes to a new thread once its owner has ended. No destructor is involved,
//! so events count through the last round of the program's own. Threads for which none may be
//! mapped take turns with one shared state.

use crate::arch::Registers;
use crate::placed::areas;
use crate::ring::DROPPED;
use crate::runtimes::{self, Merger, copier::Copier};
use crate::session::{self, Session};
use crate::stacks::Stacks;

use crate::unwind::{Memo, Walk, memo, rule};
use crate::{address_limit, generation, lane, modules, own_stack, sampled, signal_stack, sys, tls};
use core::cell::{Cell, UnsafeCell};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use ptally_wire::{self as wire, Declaration, Event, Kind, ReturnAddresses, pair};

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
    /// Address and size of the stack for the timer's signals, once there is one.
    signal_stack: [AtomicUsize; 2],
    /// The owner's CPU timer plus one, or 0.
    timer: AtomicU32,
    /// The size of the mapping, whose end is the thread's own stack.
    bytes: AtomicUsize,
    cache: UnsafeCell<StackCache>,
}

struct StackCache {
    /// The [`epoch`] that the caches are valid for.
    epoch: u64,
    stacks_sent: u64,
    /// The thread's owner as the recorder knows it.
    owner_sent: u64,
    name: [u8; 16],
    walk: Walk,
    memo: Memo,
    /// The process has a runtime, so stacks go through `merger`.
    merges: bool,
    merger: Merger,
    copier: Copier,
}

/// The tid of a state that a vfork child took on behalf of its parent's thread.
const UNKNOWN_TID: u32 = u32::MAX;
const UNKNOWN_OWNER: u64 = u64::MAX;
const NO_CALLER: Registers = Registers {
    pc: 0,
    sp: 0,
    fp: 0,
};
/// How many other threads a new one checks for having ended, at a system call each.
const OWNERS_CHECKED: usize = 4;

static STATES: AtomicUsize = AtomicUsize::new(0);
static LAST_CHECKED: AtomicUsize = AtomicUsize::new(0);
static SEEDS: AtomicU64 = AtomicU64::new(0);
/// The shared state, which is in no list, and whether a thread has it.
static SHARED: AtomicUsize = AtomicUsize::new(0);
static SHARED_IS_TAKEN: AtomicBool = AtomicBool::new(false);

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

/// Gives back the memory of the threads' memos, which may be in use.
pub fn discard_memos() {
    for state in states_from(STATES.load(Acquire)) {
        let tables = state.address() + size_of::<State>();
        // SAFETY: a zeroed entry is out of date, and a zeroed proof fails or has no checks.
        unsafe { sys::discard(tables, state.stack_top() - own_stack::BYTES - tables) };
    }
}

/// Maps what threads will need once nothing more can be mapped.
pub fn prepare_shared_state(session: Session) {
    Local::get().state();
    State::shared(session);
}

impl State {
    fn address(&self) -> usize {
        core::ptr::from_ref(self).expose_provenance()
    }

    fn stack_top(&self) -> usize {
        self.address() + self.bytes.load(Relaxed)
    }

    fn signal_stack(&self) -> (usize, usize) {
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

    fn reuse(local: usize, tid: u32) -> Option<&'static Self> {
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

    fn shared(session: Session) -> Option<&'static Self> {
        state_at(SHARED.load(Acquire)).or_else(|| {
            let new = Self::map(session, memo::Size::SMALL)?.address();
            let first = SHARED.compare_exchange(0, new, AcqRel, Acquire);
            state_at(first.err().unwrap_or(new))
        })
    }

    fn create(session: Session, tid: u32) -> Option<&'static Self> {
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
        self.recall(session, |_| caller.plain())
    }

    /// The thread's id, and the handle that the memo has under `key`.
    #[inline(always)]
    fn recall(
        &self,
        session: Session,
        key: impl FnOnce(&StackCache) -> Registers,
    ) -> Option<(u32, u32)> {
        let state = self.state.get().filter(|_| !self.busy.get())?;
        self.busy.set(true);
        compiler_fence(SeqCst);
        // SAFETY: the state is this thread's, and `busy` keeps its signal handlers out.
        let cache = unsafe { &*state.cache.get() };
        let is_current = cache.epoch == epoch(session) && cache.owner_sent == self.owner.get();
        let handle = is_current
            .then(|| cache.memo.find(key(cache)).ok())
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
        (self.recall(session, |cache| cache.merged_key(caller.plain())))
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

/// Returns false if another thread has kept the shared state for longer than a thread may wait.
fn take_shared_state(session: Session) -> bool {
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

/// The modules' generation and the recorder's resync count. A change voids a thread's caches.
#[inline(always)]
fn epoch(session: Session) -> u64 {
    pair(generation::get(), session.ring.header.resync.load(Relaxed))
}

impl StackCache {
    /// Tells the recorder what it does not know yet of the thread and of the stack of `caller`.
    /// Gives `None`, and counts the caller's event as dropped, if there is no room for that.
    fn update(&mut self, session: Session, state: &State, caller: Registers) -> Option<(u32, u32)> {
        let (epoch, owner) = (epoch(session), Local::get().owner.get());
        if self.epoch != epoch && !self.renew(session, state, epoch)
            || self.owner_sent != owner && !self.send_owner(session, state, owner)
        {
            return None;
        }
        let mut handle = wire::NO_STACK;
        if caller != NO_CALLER && !session.ring.would_drop(Kind::Stack, 1) {
            let key = match self.merges {
                true => self.merged_key(caller.plain()),
                false => caller.plain(),
            };
            handle = match self.memo.find(key) {
                Ok(known) => known,
                Err(vacancy) => self.send_stack(session, state, caller.plain(), (key, vacancy)),
            };
        }
        Some((state.id.load(Relaxed), handle))
    }

    /// What the memo knows a stack with source frames by. No return address looks like its `pc`,
    /// so a search by the native stack alone finds nothing.
    #[inline(always)]
    fn merged_key(&self, caller: Registers) -> Registers {
        let pc = caller.pc ^ self.merger.digest() as usize;
        Registers { pc, ..caller }
    }

    #[cold]
    fn renew(&mut self, session: Session, state: &State, epoch: u64) -> bool {
        self.copier.forget();
        self.walk.forget();
        self.memo.forget();
        self.merges = runtimes::any();
        if self.merges {
            self.merger.forget();
        }
        if state.image.swap(session.image, Relaxed) != session.image {
            state.id.store(session.new_id(), Relaxed);
        }
        self.name = sys::thread_name();
        let is_sent = session.is_announced()
            && self.send_name(session, state)
            && (self.owner_sent == 0 || self.send_owner(session, state, 0));
        self.epoch = if is_sent { epoch } else { 0 };
        is_sent
    }

    #[cold]
    fn send_owner(&mut self, session: Session, state: &State, owner: u64) -> bool {
        let thread = state.id.load(Relaxed);
        let is_sent =
            session.send(Event::Declared(Declaration::Scope { thread, owner })) != DROPPED;
        if is_sent {
            self.owner_sent = owner;
        }
        is_sent
    }

    fn send_name(&self, session: Session, state: &State) -> bool {
        let tid = match state.owner.load(Relaxed) as u32 {
            UNKNOWN_TID => session::pid(),
            tid => tid,
        };
        let event = Event::Thread {
            image: session.image,
            thread: state.id.load(Relaxed),
            tid,
            name: &self.name,
        };
        session.send(event) != DROPPED
    }

    /// Walks the stack, sends the frames that changed since the last walk, and returns its handle.
    #[inline(never)]
    fn send_stack(
        &mut self,
        session: Session,
        state: &State,
        caller: Registers,
        (key, vacancy): (Registers, memo::Vacancy),
    ) -> u32 {
        self.stacks_sent += 1;
        // Threads tend to get their names early, so poll ever less often.
        if self.stacks_sent > 1 && self.stacks_sent.is_power_of_two() {
            let name = sys::thread_name();
            if name[0] != 0 && core::mem::replace(&mut self.name, name) != name {
                self.send_name(session, state);
            }
        }
        let (walk, generation) = (&mut self.walk, self.epoch as u32);
        let rule_for = |pc| rule::cached(pc, generation, || modules::rule_at(session, pc));
        let kept = walk.take(caller, rule_for);
        let is_provable = !self.merges || self.merger.find(session, self.epoch, walk, rule_for);
        let proof = walk.proof().filter(|_| is_provable);
        let (thread, handle) = (
            state.id.load(Relaxed),
            self.memo.insert(vacancy, key, proof),
        );
        let end = if let Some(generated) = walk.left_at() {
            (self.copier).send(session, (thread, handle), walk, generated)
        } else if self.merges {
            let is_generated = |pc| rule_for(pc) == rule::Rule::GUESS;
            (self.merger).send(session, (thread, handle), walk, is_generated)
        } else {
            let pc = |index| walk.pc(kept + index) as u64;
            session.send(Event::Stack {
                thread,
                handle,
                kept: kept as u32,
                frames: ReturnAddresses::Indexed(walk.depth() - kept, &pc),
                is_truncated: walk.is_truncated(),
            })
        };
        Local::get().blocks.follow(session, end);
        if end == DROPPED {
            self.epoch = 0;
            return wire::NO_STACK;
        }
        handle
    }
}
