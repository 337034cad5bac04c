//! The process's link to the recorder, and the image that it sends events as.

use crate::arch::CURRENT_DIRECTORY;
use crate::ring::{DROPPED, Ring};
use crate::seccomp::{self, Syscall, Syscalls};
use crate::{address_limit, extents, generation, own_stack, shared, sys, timer_signal};
use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use ptally_wire::{
    self as wire, Event, Kind, Limitation, Message, NewImage, Payload, Slot, Span, lane,
};

/// What the hooks do.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Mode {
    Unstarted,
    Starting,
    Sampled,
    Exact,
    Off,
}

const PAGE: usize = 4096;

static MODE: AtomicU8 = AtomicU8::new(Mode::Unstarted as u8);
static RING_BYTES: AtomicUsize = AtomicUsize::new(0);
static INTERVAL: AtomicU64 = AtomicU64::new(0);
/// A page that holds the image's id, and that a forked child finds zeroed. So even a fork made
/// by a raw system call cannot pass its events off as its parent's.
static IMAGE_PAGE: AtomicUsize = AtomicUsize::new(0);
/// The image's id again, which a child inherits.
static LAST_IMAGE: AtomicU32 = AtomicU32::new(0);
static PID: AtomicU32 = AtomicU32::new(0);
/// In another pid namespace our pids would name strangers to the recorder.
static FOREIGN_PIDS: AtomicBool = AtomicBool::new(false);
/// The program has called `vfork`, so a thread may be another process's.
static HAS_VFORKED: AtomicBool = AtomicBool::new(false);
/// What else the event that announces the image says, and whether it was dropped.
static PARENT_PID: AtomicU32 = AtomicU32::new(0);
static FORKED_FROM: AtomicU32 = AtomicU32::new(0);
static FORK: AtomicU32 = AtomicU32::new(0);
static HAS_BUILT_IN_ALLOCATOR: AtomicBool = AtomicBool::new(false);
static UNANNOUNCED: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn mode() -> Mode {
    // SAFETY: only values of `Mode` are stored.
    unsafe { core::mem::transmute::<u8, Mode>(MODE.load(Acquire)) }
}

#[inline(always)]
pub fn is_recording() -> bool {
    matches!(mode(), Mode::Sampled | Mode::Exact)
}

/// Returns true to the one caller that is to start the session.
pub fn claim_start() -> bool {
    let (unstarted, starting) = (Mode::Unstarted as u8, Mode::Starting as u8);
    MODE.compare_exchange(unstarted, starting, SeqCst, SeqCst)
        .is_ok()
}

/// Lets the hooks record, if [`connect`] has succeeded.
pub fn begin_recording() {
    if shared::address() != 0 {
        let mode = if interval() == 0 {
            Mode::Exact
        } else {
            Mode::Sampled
        };
        MODE.store(mode as u8, Release);
    }
}

pub fn note_built_in_allocator() {
    HAS_BUILT_IN_ALLOCATOR.store(true, Relaxed);
}

/// Has the next hook start a new image, whatever was recorded before.
pub fn expect_start() {
    LAST_IMAGE.store(0, Relaxed);
    FOREIGN_PIDS.store(false, Relaxed);
    MODE.store(Mode::Unstarted as u8, Release);
}

pub fn switch_off() {
    MODE.store(Mode::Off as u8, Relaxed);
}

pub fn interval() -> u64 {
    INTERVAL.load(Relaxed)
}

/// The pid that this image was announced under. A vfork child's differs.
pub fn pid() -> u32 {
    PID.load(Relaxed)
}

pub fn note_vfork() {
    HAS_VFORKED.store(true, Relaxed);
}

pub fn has_foreign_pids() -> bool {
    FOREIGN_PIDS.load(Relaxed)
}

/// A recording image.
#[derive(Clone, Copy)]
pub struct Session {
    pub ring: Ring,
    pub image: u32,
}

/// The session, whose image is 0 in a forked child that has yet to announce itself.
///
/// # Safety
/// [`connect`] must have succeeded.
#[inline(always)]
pub unsafe fn connected() -> Session {
    Session {
        // SAFETY: `connect` stored a checked mapping.
        ring: unsafe { Ring::at(shared::address(), shared::capacity()) },
        image: image_id().load(Relaxed),
    }
}

/// The session, if it records and needs no renewing. That is so once a hook has had it.
#[inline(always)]
pub fn running() -> Option<Session> {
    // SAFETY: a process that records is connected.
    is_recording()
        .then(|| unsafe { connected() })
        .filter(|session| session.image != 0)
}

/// The same, if it records every block.
#[inline(always)]
pub fn exact() -> Option<Session> {
    // SAFETY: a process that records is connected.
    (mode() == Mode::Exact)
        .then(|| unsafe { connected() })
        .filter(|session| session.image != 0)
}

#[inline(always)]
fn image_id() -> &'static AtomicU32 {
    // SAFETY: `connect` mapped the page for good.
    unsafe { &*(IMAGE_PAGE.load(Relaxed) as *const AtomicU32) }
}

pub fn connect(path: &CStr) -> Option<Ring> {
    let file = sys::File::open(CURRENT_DIRECTORY, path, true)?;
    // The size tells the layout. The header must agree, since any process can write there.
    let size = file.size();
    let mut layouts = (0..u32::BITS).flat_map(|power| [(1 << power, 0), (1 << power, 1)]);
    let (capacity, sampled) = layouts.find(|&(slots, interval)| {
        let bytes = wire::shared_bytes(slots, interval);
        size.map_or_else(|| file.has_size(bytes), |size| size == bytes)
    })?;
    let bytes = wire::shared_bytes(capacity, sampled);
    address_limit::cover(extents::own_module().len());
    let address = file.map_shared(bytes)?;
    // SAFETY: the mapping is never removed, and has that many slots.
    unsafe { join(address, bytes, capacity as u64) }
}

/// Makes the mapping of `bytes` at `address` the process's ring, if its header agrees.
///
/// # Safety
/// The mapping must stay, and have room for a header and `capacity` slots, a power of two.
pub unsafe fn join(address: usize, bytes: usize, capacity: u64) -> Option<Ring> {
    // SAFETY: as the caller promises.
    let ring = unsafe { Ring::at(address, capacity) };
    let interval = ring.header.interval.load(Relaxed);
    // A placed agent's mapping has room for any ring.
    let needed = wire::shared_bytes(capacity as usize, interval);
    let fits = needed == bytes || cfg!(placed) && needed < bytes;
    if !fits || ring.header.magic.load(Relaxed) != wire::MAGIC {
        return None;
    }
    if !ring.is_open() {
        let _ = ring
            .header
            .launching
            .fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        return None;
    }
    let page = match IMAGE_PAGE.load(Relaxed) {
        0 => sys::map_private(PAGE)?,
        page => page,
    };
    // SAFETY: zero means that the image has no id yet.
    unsafe { sys::wipe_on_fork(page, PAGE) };
    RING_BYTES.store(bytes, Relaxed);
    IMAGE_PAGE.store(page, Relaxed);
    // SAFETY: as for `ring`.
    unsafe { shared::set(address, ring.capacity) };
    INTERVAL.store(interval, Relaxed);
    Some(ring)
}

/// `pid` is 0 if it is not known, and `fork` unless an [`Event::Forking`] has announced this image.
/// `arguments` that are not given are read from `/proc`.
pub fn announce_image(ring: Ring, pid: u32, fork: u32, arguments: Option<&[u8]>) -> Session {
    let image = ring.header.last_id.fetch_add(1, Relaxed) + 1;
    let forked_from = LAST_IMAGE.swap(image, Relaxed);
    let forked_by = PID.swap(pid, Relaxed);
    // The first process of a new pid namespace has no parent there.
    let parent = sys::parent_pid().unwrap_or(if pid > 1 { forked_by } else { 0 });
    image_id().store(image, Relaxed);
    FOREIGN_PIDS.fetch_or(parent == 0 && forked_from != 0, Relaxed);
    PARENT_PID.store(parent, Relaxed);
    FORKED_FROM.store(forked_from, Relaxed);
    FORK.store(fork, Relaxed);
    let session = Session { ring, image };
    session.send_image(arguments);
    session
}

/// The address and size of the ring and of the image's page, once they are mapped.
pub fn mappings() -> impl Iterator<Item = (usize, usize)> {
    [
        (shared::address(), RING_BYTES.load(Relaxed)),
        (IMAGE_PAGE.load(Relaxed), PAGE),
    ]
    .into_iter()
    .filter(|&(address, _)| address != 0)
}

/// Tells the recorder that a range is the profiler's.
pub fn announce_own(address: usize, bytes: usize) {
    if let Some(session) = running() {
        session.send_own(address, bytes);
    }
}

impl Session {
    /// Returns the position after the event, or [`DROPPED`], as also if the recorder is gone.
    #[inline(always)]
    pub fn send(self, event: Event) -> u64 {
        match event.encode() {
            (message, None) => self.send_out_of_line(message),
            (message, Some(payload)) => self.send_with(message, &payload),
        }
    }

    #[inline(never)]
    fn send_out_of_line(self, message: Message) -> u64 {
        self.send_message(message)
    }

    /// As [`Self::send`], for an event that is encoded and has no payload.
    #[inline(always)]
    pub fn send_message(self, message: Message) -> u64 {
        self.ring.send(message).unwrap_or_else(|| {
            switch_off();
            0
        })
    }

    /// Each lane's positions and cells.
    pub fn lanes(self) -> impl Iterator<Item = (&'static lane::Ends, &'static [lane::Cell])> {
        let slots = self.ring.capacity as usize;
        let each = lane::cells(slots, interval());
        let first = shared::address() + wire::HEADER_BYTES + slots * size_of::<Slot>();
        // SAFETY: `connect` checked that the mapping has these cells, which are all atomics.
        let cells = unsafe { core::slice::from_raw_parts(first as *const _, lane::LANES * each) };
        self.ring.header.lanes.iter().zip(cells.chunks(each.max(1)))
    }

    #[inline(never)]
    fn send_with(self, message: Message, payload: &Payload) -> u64 {
        let end = own_stack::run(|| self.ring.send_with(message, payload));
        if end == Some(DROPPED) && message.kind() == Kind::Module {
            // So that it is sent again before a stack uses it.
            generation::advance();
        }
        end.unwrap_or_else(|| {
            switch_off();
            DROPPED
        })
    }

    /// An id that no image, thread or ticket has.
    pub fn new_id(self) -> u32 {
        self.ring.header.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Announces the image. Returns whether the ring had room for that.
    #[inline(never)]
    fn send_image(self, arguments: Option<&[u8]>) -> bool {
        let (mut buffer, forked_from) = ([0; 1024], FORKED_FROM.load(Relaxed));
        let file = (forked_from == 0 && arguments.is_none())
            .then(|| sys::File::open(CURRENT_DIRECTORY, c"/proc/self/cmdline", false));
        let command_line = file.flatten().map(|file| &*file.read_at(0, &mut buffer));
        let if_shared = |pid| if has_foreign_pids() { 0 } else { pid };
        let event = Event::Image(NewImage {
            image: self.image,
            pid: if_shared(pid()),
            parent_pid: if_shared(PARENT_PID.load(Relaxed)),
            forked_from,
            fork: FORK.load(Relaxed),
            has_built_in_allocator: HAS_BUILT_IN_ALLOCATOR.load(Relaxed),
            time: sys::now(sys::Clock::SinceBoot).unwrap_or(0),
            arguments: arguments.or(command_line).unwrap_or_default(),
        });
        let is_sent = self.send(event) != DROPPED;
        UNANNOUNCED.store(!is_sent, Relaxed);
        if is_sent {
            self.send_own(IMAGE_PAGE.load(Relaxed), PAGE);
            self.send_consequences_of(seccomp::forbidden());
        }
        is_sent
    }

    /// Whether the recorder knows of the image. If that message was dropped, it is tried again.
    pub fn is_announced(self) -> bool {
        if !UNANNOUNCED.load(Relaxed) {
            return true;
        }
        if self.ring.is_stalled() || !UNANNOUNCED.swap(false, Relaxed) {
            self.ring.count_dropped();
            return false;
        }
        generation::advance();
        self.send_image(None)
    }

    /// Tells the recorder what follows for an image in which `calls` are forbidden.
    pub fn send_consequences_of(self, calls: Syscalls) {
        if calls.has_any(&[Syscall::FutexWake]) {
            self.send_limitation(Limitation::CannotWake);
        }
        let wants_timers = self.ring.header.cpu_period.load(Relaxed) != 0;
        if wants_timers && timer_signal::is_endangered_by(calls) {
            self.send_limitation(Limitation::TimersForbidden);
        }
    }

    pub fn send_limitation(self, limitation: Limitation) {
        self.send(Event::Limited {
            image: self.image,
            limitation,
        });
    }

    pub fn send_own(self, address: usize, bytes: usize) {
        self.send(Event::Own {
            image: self.image,
            span: Span::new(address, sys::in_whole_pages(address + bytes) - address),
        });
    }

    /// False in a vfork child, which only borrows its parent's image, and where one cannot tell.
    pub fn is_own_process(self) -> bool {
        sys::pid().map_or(!HAS_VFORKED.load(Relaxed), |own| own == pid())
    }
}
