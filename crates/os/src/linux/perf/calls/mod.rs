//! The system calls of some threads and their descendants, through the `raw_syscalls` tracepoints.
//!
//! Every call is told with a short copy of its stack. A long copy costs several times as much, so
//! it comes from further events, which can be turned on and off.

mod closing;
mod priority;
mod record;
mod tracefs;

pub use priority::{run_ahead_on, run_as_usual};
pub use record::{CallKind, CallRecord, Entry, FewRegisters};

use super::ring::Ring;
use super::{online_cpus, open_event};
use perf_event_open_sys::{bindings as sys, ioctls};
use ptally_process::Tid;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;
use tracefs::Tracepoints;

/// The stack that comes with every call. A copy that runs into the stack's end costs a page fault.
pub const SHORT_COPY_BYTES: usize = 3 * 1024;
/// The stack that a long copy has at most.
pub const LONG_COPY_BYTES: usize = 32 * 1024;
/// How many sets of calls can be spared their long copies. An event takes a filter only once.
pub const FILTERS: usize = 2;
/// One call in so many always has a long copy. It is prime, so as to keep step with no loop.
const SAMPLE_PERIOD: u64 = 61;
const PROMPT_RING_BYTES: usize = 256 * 1024;

/// What one event tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Mappings, names, and threads that start and end. Each wakes a reader.
    Changes,
    /// The ends of calls.
    Exits,
    /// Their beginnings, with short copies.
    Entries,
    /// Long copies for a sample of the calls.
    Sampled,
    /// Nothing, but each call wakes a reader.
    Bell,
    /// Long copies: with 0 for every call, and otherwise for those that this filter passes.
    Long(usize),
}

/// The first two have the rings.
const ROLES: [Role; 6 + FILTERS] = [
    Role::Changes,
    Role::Exits,
    Role::Entries,
    Role::Sampled,
    Role::Bell,
    Role::Long(0),
    Role::Long(1),
    Role::Long(2),
];

impl Role {
    fn ring(self) -> usize {
        usize::from(!matches!(self, Self::Changes | Self::Bell))
    }
}

/// The time by which records are stamped. Tracepoints cannot use that of [`crate::now`].
pub fn record_time() -> u64 {
    crate::clock::read(libc::CLOCK_MONOTONIC)
}

/// The events of some threads. They begin turned off.
pub struct CallEvents {
    tracepoints: Tracepoints,
    cpus: Vec<i32>,
    ring_bytes: usize,
    read_format: u64,
    /// For each thread that was asked for and each CPU, an event for each of [`ROLES`].
    sets: Vec<Vec<File>>,
}

/// The records of one CPU.
pub struct CallBuffer {
    rings: Vec<Ring>,
    number_at: usize,
}

impl CallBuffer {
    /// Passes on the records that wait, each with its copy of the stack.
    pub fn drain(&mut self, mut each: impl FnMut(CallRecord, &[u8])) {
        for ring in &mut self.rings {
            ring.drain(|bytes| {
                if let Some((record, stack)) = record::parse(bytes, self.number_at) {
                    each(record, stack);
                }
            });
        }
    }
}

impl CallEvents {
    /// Opens events for the thread `tid`, with a buffer for each of [`Self::cpus`].
    pub fn open(tid: Tid) -> io::Result<(Self, Vec<CallBuffer>)> {
        let cpus = online_cpus()?;
        let mut events = Self {
            tracepoints: Tracepoints::find()?,
            ring_bytes: if cpus.len() > 16 { 2 << 20 } else { 4 << 20 },
            cpus,
            read_format: sys::PERF_FORMAT_LOST.into(),
            sets: Vec::new(),
        };
        events.sets = match events.open_sets(tid) {
            // Before Linux 6.0.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                events.read_format = 0;
                events.open_sets(tid)?
            }
            sets => sets?,
        };
        let buffer = |set: &Vec<File>| {
            let rings = (set.iter().zip([PROMPT_RING_BYTES, events.ring_bytes]))
                .map(|(owner, bytes)| Ring::map(owner, bytes))
                .collect::<io::Result<_>>()
                .map_err(|error| io::Error::new(io::ErrorKind::OutOfMemory, error))?;
            redirect(set, set, 2)?;
            let number_at = events.tracepoints.number_at;
            Ok(CallBuffer { rings, number_at })
        };
        let buffers = events.sets.iter().map(buffer).collect::<io::Result<_>>()?;
        Ok((events, buffers))
    }

    /// Opens events for one more thread, into the same buffers.
    pub fn add(&mut self, tid: Tid) -> io::Result<()> {
        let sets = self.open_sets(tid)?;
        (sets.iter().zip(&self.sets)).try_for_each(|(set, owners)| redirect(set, owners, 0))?;
        self.sets.extend(sets);
        Ok(())
    }

    /// Refuses so many more threads if they would take too many descriptors.
    pub fn check_room_for(&self, threads: usize) -> io::Result<()> {
        super::check_room((self.sets.len() + threads * self.cpus.len()) * ROLES.len())
    }

    /// The CPUs, in the order of their buffers.
    pub fn cpus(&self) -> &[i32] {
        &self.cpus
    }

    fn open_sets(&self, tid: Tid) -> io::Result<Vec<Vec<File>>> {
        let open = |&cpu| ROLES.map(|role| open_event(self.attributes(role), tid, cpu));
        (self.cpus.iter().map(|cpu| open(cpu).into_iter().collect())).collect()
    }

    fn attributes(&self, role: Role) -> sys::perf_event_attr {
        let (event, fields, stack_bytes) = match role {
            Role::Changes => (sys::PERF_COUNT_SW_DUMMY.into(), record::BARE_FIELDS, 0),
            Role::Exits => (self.tracepoints.exit, record::EXIT_FIELDS, 0),
            Role::Bell => (self.tracepoints.enter, record::BARE_FIELDS, 0),
            Role::Entries => (
                self.tracepoints.enter,
                record::ENTRY_FIELDS,
                SHORT_COPY_BYTES,
            ),
            Role::Sampled | Role::Long(_) => (
                self.tracepoints.enter,
                record::ENTRY_FIELDS,
                LONG_COPY_BYTES,
            ),
        };
        let mut attr = sys::perf_event_attr {
            size: sys::PERF_ATTR_SIZE_VER5,
            type_: sys::PERF_TYPE_TRACEPOINT,
            config: event,
            sample_type: fields,
            read_format: self.read_format,
            sample_regs_user: if stack_bytes > 0 {
                record::REGISTER_MASK
            } else {
                0
            },
            sample_stack_user: stack_bytes as u32,
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attr.sample_period = if role == Role::Sampled {
            SAMPLE_PERIOD
        } else {
            1
        };
        attr.wakeup_watermark = [1, self.ring_bytes as u32 / 4][role.ring()];
        attr.set_watermark(1);
        attr.set_use_clockid(1);
        attr.set_inherit(1);
        attr.set_disabled(1);
        attr.set_sample_id_all(1);
        if role == Role::Changes {
            attr.type_ = sys::PERF_TYPE_SOFTWARE;
            super::report_changes(&mut attr);
        }
        attr
    }

    fn with(&self, role: Role) -> impl Iterator<Item = &File> {
        let index = ROLES.iter().position(|&one| one == role);
        self.sets.iter().filter_map(move |set| set.get(index?))
    }

    /// Turns the events of `role` on or off, in every descendant too.
    pub fn turn(&self, role: Role, on: bool) {
        let request = if on { ioctls::ENABLE } else { ioctls::DISABLE };
        for event in self.with(role) {
            // SAFETY: the descriptor is an open perf event, and the request takes no pointer.
            unsafe { request(event.as_raw_fd(), 0) };
        }
    }

    /// Turns on all but the filtered events.
    pub fn start(&self) {
        (ROLES[..ROLES.len() - FILTERS].iter()).for_each(|&role| self.turn(role, true));
    }

    /// Turns all off, and returns how many records were lost, where the kernel keeps count.
    pub fn stop(&self) -> u64 {
        ROLES.iter().rev().for_each(|&role| self.turn(role, false));
        let lost = |mut event: &File| {
            let mut words = [[0; 8]; 2];
            (event.read(words.as_flattened_mut())).map_or(0, |_| u64::from_ne_bytes(words[1]))
        };
        self.sets.iter().flatten().map(lost).sum()
    }

    /// Makes `Role::Long(filter)` pass over the calls with these `numbers`. If the kernel will not,
    /// they keep their long copies.
    pub fn spare(&self, filter: usize, numbers: &[u64]) {
        let terms: Vec<_> = numbers.iter().map(|one| format!("id != {one}")).collect();
        let text = CString::new(terms.join(" && ")).unwrap_or_default();
        for event in self.with(Role::Long(filter)) {
            // SAFETY: the descriptor is an open perf event, and the kernel only reads the string.
            unsafe { ioctls::SET_FILTER(event.as_raw_fd(), text.as_ptr().cast_mut()) };
        }
    }

    /// Waits for a reason to drain a buffer, for at most `longest`. Returns false once `stop` is
    /// readable. `set` begins as the buffer's index, and is kept from one wait to the next.
    pub fn wait(&self, set: &mut usize, stop: BorrowedFd, longest: Option<Duration>) -> bool {
        let owner = |ring: usize| self.sets.get(*set).map_or(-1, |set| set[ring].as_raw_fd());
        let mut polled = [owner(0), owner(1), stop.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        let millis = longest.map_or(-1, |time| time.as_millis() as i32);
        // SAFETY: the pointer and length describe `polled`.
        unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as _, millis) };
        // An event whose threads have all ended stays ready for ever.
        if (polled[0].revents | polled[1].revents) & libc::POLLHUP != 0 {
            *set += self.cpus.len();
        }
        polled[2].revents == 0
    }
}

/// Sends the records of `set`, but for its first `skipped` events, to the rings of `owners`.
fn redirect(set: &[File], owners: &[File], skipped: usize) -> io::Result<()> {
    for (event, role) in set.iter().zip(ROLES).skip(skipped) {
        super::redirect(event, &owners[role.ring()])?;
    }
    Ok(())
}

impl Drop for CallEvents {
    fn drop(&mut self) {
        self.turn(Role::Exits, false);
        self.turn(Role::Entries, false);
        let last = |role| self.with(role).next().map(File::as_raw_fd);
        if let (Some(exits), Some(entries)) = (last(Role::Exits), last(Role::Entries)) {
            closing::outlast([exits, entries], || self.sets.clear());
        }
    }
}
