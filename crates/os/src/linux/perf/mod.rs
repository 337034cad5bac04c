//! CPU sampling with perf events: a software clock per thread, and one buffer per CPU.
//!
//! Each sample carries the thread's registers and a copy of the top of its stack. The same
//! buffers tell of new code mappings, threads and execs, so the map never has to be read again.

mod bell;
pub mod calls;
mod preempt;
mod record;
mod ring;

pub use bell::SwitchBell;

use super::seccomp::{self, Call};
use crate::Backoff;
use crate::sampling::{Engine, Kind, Record, SLOW_PERIOD, Totals};
use perf_event_open_sys::bindings as sys;
use ptally_base::Diagnostic;
use ptally_process::Tid;
use ring::Ring;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

/// The most stack that the kernel copies into one sample, less room for the other fields.
pub const MOST_STACK_BYTES: usize = 63 * 1024;
/// A sample takes its whole stack allowance in the buffer, used or not. Buffers hold at least
/// this many.
const SAMPLES_PER_BUFFER: usize = 16;
/// What an ordinary user may lock for each CPU, whatever RLIMIT_MEMLOCK is.
const SMALL_BUFFER_BYTES: usize = 512 * 1024;
const LARGE_BUFFER_BYTES: usize = 4 << 20;
/// Buffers are locked and cleared before the program can start, so many CPUs get smaller ones.
const ALL_BUFFERS_BYTES: usize = 32 << 20;
/// Below this a buffer is not worth having.
const LEAST_BUFFER_BYTES: usize = 128 * 1024;

/// Faults come in bursts, hundreds to the millisecond, so each takes less room.
const FAULT_STACK_BYTES: usize = 8 * 1024;
const TOUCH_STACK_BYTES: usize = 16 * 1024;
/// The reader of addresses reads the stacks too, and so many faults have only a few of those.
const FAULTS_PER_WAKE: u32 = 256;

/// What makes a thread's next sample due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// This much CPU time.
    CpuTime(Duration),
    /// This many page faults.
    Faults(u32),
    /// The same, with deeper stacks, which a prompt reader can have at once.
    Touches(u32),
    /// Each page fault. Nothing is told but its address.
    FaultAddresses,
    /// Nothing. Context switches are told instead, and seldom wake anyone.
    Switches,
}

impl Trigger {
    fn is_slow(self) -> bool {
        matches!(self, Self::CpuTime(period) if period >= SLOW_PERIOD)
    }
}

impl From<Duration> for Trigger {
    fn from(period: Duration) -> Self {
        Self::CpuTime(period)
    }
}

/// When sampling begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Begin {
    /// At once.
    Now,
    /// When the thread, or a child that it starts later, runs a new program.
    AtExec,
}

/// The events that sample some threads and everything that those start.
pub struct Sampler {
    attributes: sys::perf_event_attr,
    buffers: Vec<Buffer>,
    /// For each thread that was asked for, one event for each buffer.
    events: Vec<Arc<File>>,
    /// Since the last mapping. A new library should be opened before anyone deletes it, but
    /// mappings wake no one.
    backoff: Backoff,
    pace: Pace,
    /// The last drain found records, so that more are likely.
    had_records: bool,
}

/// How soon records are read.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// No more often than this, so that several are read at once.
    Batches(Duration),
    /// At once, by a thread that has yet to move to the buffer's CPU.
    Prompt,
    /// At once, on that CPU.
    Preempting,
}

#[derive(Debug)]
struct Buffer {
    cpu: i32,
    /// Shared with a prompt reader, while there is one.
    ring: Arc<Mutex<Ring>>,
    /// The index of the event that is polled for this buffer.
    watched: usize,
}

impl Sampler {
    /// Samples the thread `tid` at each `trigger`.
    ///
    /// Asks for time in the kernel and for large buffers first, and settles for what is allowed.
    pub fn open(tid: Tid, trigger: impl Into<Trigger>, begin: Begin) -> io::Result<Self> {
        let trigger = trigger.into();
        let cpus = online_cpus()?;
        let share = ALL_BUFFERS_BYTES / cpus.len().next_power_of_two();
        let has_no_stacks = matches!(trigger, Trigger::FaultAddresses | Trigger::Switches);
        let most = if trigger.is_slow() || has_no_stacks {
            2 * SMALL_BUFFER_BYTES
        } else {
            LARGE_BUFFER_BYTES
        };
        let mut buffer_bytes = share.clamp(2 * SMALL_BUFFER_BYTES, most);
        let (mut kernel, mut read_format) = (true, u64::from(sys::PERF_FORMAT_LOST));
        loop {
            let mut attributes = attributes(trigger, begin, kernel, buffer_bytes);
            attributes.read_format = read_format;
            let open = |&cpu| open_event(attributes, tid, cpu);
            let events = match cpus.iter().map(open).collect::<io::Result<Vec<_>>>() {
                Err(error) if kernel && error.kind() == io::ErrorKind::PermissionDenied => {
                    kernel = false;
                    continue;
                }
                // Before Linux 6.0.
                Err(error) if read_format != 0 && error.kind() == io::ErrorKind::InvalidInput => {
                    read_format = 0;
                    continue;
                }
                events => events?,
            };
            let map = |event| Ring::map(event, buffer_bytes);
            match events.iter().map(map).collect::<io::Result<Vec<_>>>() {
                Ok(rings) => {
                    let buffer = |(watched, (cpu, ring))| Buffer {
                        cpu,
                        ring: Arc::new(Mutex::new(ring)),
                        watched,
                    };
                    let buffers = cpus
                        .into_iter()
                        .zip(rings)
                        .enumerate()
                        .map(buffer)
                        .collect();
                    return Ok(Self {
                        attributes,
                        buffers,
                        events: events.into_iter().map(Arc::new).collect(),
                        backoff: Backoff::since(crate::now()),
                        pace: Pace::Batches(batch_time(trigger, &attributes, buffer_bytes)),
                        had_records: false,
                    });
                }
                Err(_) if buffer_bytes > SMALL_BUFFER_BYTES => buffer_bytes /= 2,
                Err(_) if buffer_bytes > LEAST_BUFFER_BYTES => buffer_bytes = LEAST_BUFFER_BYTES,
                Err(error) => return Err(io::Error::new(io::ErrorKind::OutOfMemory, error)),
            }
        }
    }

    /// Samples one more thread, into the same buffers.
    pub fn add(&mut self, tid: Tid) -> io::Result<()> {
        // It has an event for every buffer or for none, since they are found by their places.
        let mut added = Vec::new();
        for (buffer, owner) in self.buffers.iter().zip(&self.events) {
            let event = open_event(self.attributes, tid, buffer.cpu)?;
            redirect(&event, owner)?;
            added.push(Arc::new(event));
        }
        self.events.extend(added);
        Ok(())
    }

    /// Refuses so many more threads if they would take too many descriptors.
    pub fn check_room_for(&self, threads: usize) -> io::Result<()> {
        check_room(self.events.len() + threads * self.buffers.len())
    }

    /// A way to read its records from another thread than the one that waits for them.
    pub fn tap(&self) -> Tap {
        let share = |buffer: &Buffer| (buffer.cpu, Arc::downgrade(&buffer.ring));
        Tap(self.buffers.iter().map(share).collect())
    }

    /// How much of its stack a sample carries at most.
    pub fn stack_bytes(&self) -> usize {
        self.attributes.sample_stack_user as usize
    }

    /// Whether time in the kernel is sampled too.
    pub fn samples_kernel(&self) -> bool {
        self.attributes.exclude_kernel() == 0
    }
}

/// Refuses a number of `events` that would not leave us half of the descriptors that we may have.
fn check_room(events: usize) -> io::Result<()> {
    const WHY: &str = "its threads would take too many of ptally's file descriptors";
    // SAFETY: `sysconf` takes and returns plain numbers.
    match events <= unsafe { libc::sysconf(libc::_SC_OPEN_MAX) } as usize / 2 {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::QuotaExceeded, WHY)),
    }
}

/// The buffers of a [`Sampler`], by CPU.
pub struct Tap(Vec<(i32, Weak<Mutex<Ring>>)>);

impl Tap {
    /// Passes on the records that no one has read yet.
    pub fn drain(&self, each: &mut dyn FnMut(Record)) {
        for (cpu, ring) in &self.0 {
            if let Some(ring) = ring.upgrade() {
                drain(&ring, *cpu, each);
            }
        }
    }
}

fn drain(ring: &Mutex<Ring>, cpu: i32, each: &mut dyn FnMut(Record)) {
    let mut ring = ring.lock().unwrap_or_else(PoisonError::into_inner);
    ring.drain(|bytes| {
        if let Some(record) = record::parse(bytes, cpu as u32) {
            each(record);
        }
    });
}

impl Engine for Sampler {
    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for event in &self.events {
            let mut words = [[0; 8]; 2];
            if (&**event).read(words.as_flattened_mut()).is_ok() {
                let [nanos, lost] = words.map(u64::from_ne_bytes);
                totals.cpu_time += Duration::from_nanos(nanos);
                totals.lost += lost;
            }
        }
        totals
    }

    fn wait(&mut self, stop: BorrowedFd) {
        let readable = |fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        let is_taken_over = match self.pace {
            Pace::Batches(_) => (self.buffers.iter()).all(|one| Arc::strong_count(&one.ring) > 1),
            Pace::Prompt => {
                (self.buffers.iter()).for_each(|buffer| preempt::on(Some(buffer.cpu)));
                self.pace = Pace::Preempting;
                false
            }
            Pace::Preempting => false,
        };
        // Only one of those who poll an event is told of its records.
        let watched = |buffer: &Buffer| self.events.get(buffer.watched).filter(|_| !is_taken_over);
        let mut polled: Vec<_> = (self.buffers.iter())
            .map(|buffer| watched(buffer).map_or(-1, |event| event.as_raw_fd()))
            .chain([stop.as_raw_fd()])
            .map(readable)
            .collect();
        let poll = |polled: &mut [libc::pollfd], time: Duration| {
            // SAFETY: the pointer and length describe `polled`.
            unsafe {
                libc::poll(
                    polled.as_mut_ptr(),
                    polled.len() as _,
                    time.as_millis() as i32,
                )
            }
        };
        if let Pace::Batches(time) = self.pace {
            let longest = self.backoff.wait(crate::now());
            if self.had_records && !time.is_zero() {
                poll(&mut [readable(stop.as_raw_fd())], time.min(longest));
            }
            // After a long rest, there are surely enough.
            if !self.had_records || time < Backoff::SHORTEST {
                poll(&mut polled, longest);
            }
        } else {
            poll(&mut polled, Duration::from_secs(1));
        }
        // An event whose threads have all ended stays ready for ever: watch the buffer's next one.
        let cpus = self.buffers.len();
        for (buffer, polled) in self.buffers.iter_mut().zip(polled) {
            if polled.revents & libc::POLLHUP != 0 {
                buffer.watched += cpus;
            }
        }
    }

    fn drain(&mut self, each: &mut dyn FnMut(Record)) {
        self.had_records = false;
        for Buffer { cpu, ring, .. } in &self.buffers {
            drain(ring, *cpu, &mut |record| {
                self.had_records = true;
                if matches!(record.kind, Kind::Mapped(_)) {
                    self.backoff = Backoff::since(record.time);
                }
                each(record);
            });
        }
    }

    fn prompt_readers(&mut self) -> Vec<Box<dyn Engine>> {
        let cpus = self.buffers.len();
        let reader = |buffer: &Buffer| -> Box<dyn Engine> {
            let events = self.events.iter().skip(buffer.watched).step_by(cpus);
            Box::new(Self {
                attributes: self.attributes,
                buffers: vec![Buffer {
                    cpu: buffer.cpu,
                    ring: Arc::clone(&buffer.ring),
                    watched: 0,
                }],
                events: events.cloned().collect(),
                backoff: self.backoff,
                pace: Pace::Prompt,
                had_records: false,
            })
        };
        self.buffers.iter().map(reader).collect()
    }
}

/// How long records may gather: at most until samples have filled a third of the buffer.
fn batch_time(trigger: Trigger, attributes: &sys::perf_event_attr, buffer: usize) -> Duration {
    const LONGEST: Duration = Duration::from_millis(50);
    match trigger {
        Trigger::CpuTime(period) => {
            let samples = buffer as u32 / attributes.sample_stack_user / 3;
            period.saturating_mul(samples).min(LONGEST)
        }
        Trigger::Touches(_) | Trigger::FaultAddresses => Duration::from_millis(1),
        Trigger::Faults(_) | Trigger::Switches => Duration::ZERO,
    }
}

/// Makes the calling thread run the moment it wakes. It must sleep most of the time.
pub fn wake_promptly() {
    preempt::on(None);
}

/// Whether perf events are likely to work. Opening a real one can take milliseconds, so this asks
/// for a thread that cannot exist, which the kernel notices only after checking our permission.
pub fn seems_allowed() -> bool {
    let attributes = attributes(
        Duration::from_millis(1).into(),
        Begin::AtExec,
        false,
        SMALL_BUFFER_BYTES,
    );
    open_event(attributes, Tid(i32::MAX as u32), 0)
        .is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

/// Explains why [`Sampler::open`] failed with `error`.
pub fn why_unavailable(error: &io::Error) -> Diagnostic {
    let paranoid = super::procfs::text("/proc/sys/kernel/perf_event_paranoid").ok();
    let paranoid = paranoid.and_then(|level| level.trim().parse::<i32>().ok());
    let (cause, remedy) = match (error.kind(), paranoid) {
        _ if seccomp::is_forbidden(error) => return error.into(),
        (_, None) => (
            "this kernel has none".to_owned(),
            "use a kernel built with CONFIG_PERF_EVENTS",
        ),
        (io::ErrorKind::OutOfMemory, _) => (
            format!("their buffers cannot be locked in memory: {error}"),
            "raise `ulimit -l`, or end other profilers",
        ),
        (io::ErrorKind::PermissionDenied, Some(level @ 3..)) => (
            format!("kernel.perf_event_paranoid is {level}"),
            "sudo sysctl kernel.perf_event_paranoid=2",
        ),
        (io::ErrorKind::PermissionDenied, _) => (
            "the process is another user's, or a security module forbids them".to_owned(),
            "run ptally as root, or give it CAP_PERFMON",
        ),
        _ => return error.into(),
    };
    Diagnostic::new(cause).help(remedy)
}

fn attributes(trigger: Trigger, begin: Begin, kernel: bool, buffer: usize) -> sys::perf_event_attr {
    let (event, period, stack_bytes) = match trigger {
        Trigger::CpuTime(period) => (
            sys::PERF_COUNT_SW_TASK_CLOCK,
            period.as_nanos() as u64,
            MOST_STACK_BYTES,
        ),
        Trigger::Faults(count) => (
            sys::PERF_COUNT_SW_PAGE_FAULTS,
            count.into(),
            FAULT_STACK_BYTES,
        ),
        Trigger::Touches(count) => (
            sys::PERF_COUNT_SW_PAGE_FAULTS,
            count.into(),
            TOUCH_STACK_BYTES,
        ),
        Trigger::FaultAddresses => (sys::PERF_COUNT_SW_PAGE_FAULTS, 1, 0),
        Trigger::Switches => (sys::PERF_COUNT_SW_DUMMY, 1, 0),
    };
    let mut attr = sys::perf_event_attr {
        size: sys::PERF_ATTR_SIZE_VER5,
        type_: sys::PERF_TYPE_SOFTWARE,
        config: event.into(),
        sample_type: record::SAMPLE_FIELDS,
        sample_regs_user: record::REGISTER_MASK,
        sample_stack_user: (buffer / SAMPLES_PER_BUFFER).min(stack_bytes) as u32,
        clockid: libc::CLOCK_BOOTTIME,
        ..Default::default()
    };
    attr.sample_period = period;
    // This cannot be changed later, when the program turns out to need a prompt reader.
    attr.wakeup_watermark = match trigger {
        Trigger::CpuTime(_) | Trigger::Touches(_) => attr.sample_stack_user / 2,
        Trigger::Faults(_) | Trigger::Switches => buffer as u32 / 4,
        Trigger::FaultAddresses => FAULTS_PER_WAKE * record::ADDRESS_SAMPLE_BYTES as u32,
    };
    attr.set_use_clockid(1);
    attr.set_watermark(1);
    attr.set_inherit(1);
    attr.set_disabled((begin == Begin::AtExec).into());
    attr.set_enable_on_exec((begin == Begin::AtExec).into());
    attr.set_exclude_kernel((!kernel).into());
    attr.set_exclude_hv(1);
    attr.set_sample_id_all(1);
    if trigger == Trigger::FaultAddresses {
        (attr.sample_type, attr.sample_regs_user) = (record::ADDRESS_FIELDS, 0);
        return attr;
    }
    if trigger == Trigger::Switches {
        (attr.sample_type, attr.sample_regs_user) = (record::ADDRESS_FIELDS, 0);
        attr.set_context_switch(1);
    }
    report_changes(&mut attr);
    attr
}

/// Has the event tell of mapped code, names, execs, and threads that start and end.
fn report_changes(attr: &mut sys::perf_event_attr) {
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
}

fn open_event(mut attributes: sys::perf_event_attr, tid: Tid, cpu: i32) -> io::Result<File> {
    seccomp::check(Call::PerfEventOpen)?;
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` is at least as large as its `size` field says.
    match unsafe {
        perf_event_open_sys::perf_event_open(&mut attributes, tid.0 as _, cpu, -1, flags)
    } {
        // SAFETY: the descriptor is new, and nothing else owns it.
        fd @ 0.. => Ok(unsafe { File::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends the records of `event` to the buffer of `owner`.
fn redirect(event: &File, owner: &File) -> io::Result<()> {
    // SAFETY: both descriptors are open perf events, and the request takes no pointer.
    match unsafe { perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), owner.as_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn online_cpus() -> io::Result<Vec<i32>> {
    let listed = std::fs::read_to_string("/sys/devices/system/cpu/online");
    match listed.ok().and_then(|list| parse_cpu_list(&list)) {
        Some(cpus) => Ok(cpus),
        // SAFETY: `sysconf` takes and returns plain numbers.
        None => match unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } {
            count @ 1.. => Ok((0..count as i32).collect()),
            _ => Err(io::Error::last_os_error()),
        },
    }
}

fn parse_cpu_list(list: &str) -> Option<Vec<i32>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<i32>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists_may_have_holes() {
        assert_eq!(super::parse_cpu_list("0-2,5\n"), Some(vec![0, 1, 2, 5]));
        assert_eq!(super::parse_cpu_list(""), None);
    }
}
