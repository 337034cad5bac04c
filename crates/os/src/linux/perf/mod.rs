//! CPU sampling with perf events: a software clock per thread, and one buffer per CPU.
//!
//! Each sample carries the thread's registers and a copy of the top of its stack. The same
//! buffers tell of new code mappings, threads and execs, so the map never has to be read again.

mod record;
mod ring;

pub use record::{Kind, Record, Sample};

use perf_event_open_sys::bindings as sys;
use ring::Ring;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::time::Duration;

/// The most stack that the kernel copies into one sample, less room for the other fields.
const MOST_STACK_BYTES: usize = 63 * 1024;
/// A sample takes its whole stack allowance in the buffer, used or not. Buffers hold this many.
const SAMPLES_PER_BUFFER: usize = 32;
/// What an ordinary user may lock for each CPU, whatever RLIMIT_MEMLOCK is.
const SMALL_BUFFER_BYTES: usize = 512 * 1024;
const LARGE_BUFFER_BYTES: usize = 2 * 1024 * 1024;
/// Below this a buffer is not worth having.
const LEAST_BUFFER_BYTES: usize = 128 * 1024;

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
    events: Vec<File>,
}

#[derive(Debug)]
struct Buffer {
    cpu: i32,
    ring: Ring,
    /// The index of the event that is polled for this buffer.
    watched: usize,
}

impl Sampler {
    /// Samples the thread `tid` once for each `period` of CPU time that it uses.
    ///
    /// Asks for time in the kernel and for large buffers first, and settles for what is allowed.
    pub fn open(tid: u32, period: Duration, begin: Begin) -> io::Result<Self> {
        let cpus = online_cpus()?;
        let (mut kernel, mut buffer_bytes) = (true, LARGE_BUFFER_BYTES);
        loop {
            let attributes = attributes(period, begin, kernel, buffer_bytes);
            let open = |&cpu| open_event(attributes, tid, cpu);
            let events = match cpus.iter().map(open).collect::<io::Result<Vec<_>>>() {
                Err(error) if kernel && error.kind() == io::ErrorKind::PermissionDenied => {
                    kernel = false;
                    continue;
                }
                events => events?,
            };
            let map = |event| Ring::map(event, buffer_bytes);
            match events.iter().map(map).collect::<io::Result<Vec<_>>>() {
                Ok(rings) => {
                    let buffer = |(watched, (cpu, ring))| Buffer { cpu, ring, watched };
                    let buffers = cpus
                        .into_iter()
                        .zip(rings)
                        .enumerate()
                        .map(buffer)
                        .collect();
                    return Ok(Self {
                        attributes,
                        buffers,
                        events,
                    });
                }
                Err(_) if buffer_bytes > SMALL_BUFFER_BYTES => buffer_bytes /= 2,
                Err(_) if buffer_bytes > LEAST_BUFFER_BYTES => buffer_bytes = LEAST_BUFFER_BYTES,
                Err(error) => return Err(io::Error::new(io::ErrorKind::OutOfMemory, error)),
            }
        }
    }

    /// Samples one more thread, into the same buffers.
    pub fn add(&mut self, tid: u32) -> io::Result<()> {
        for (index, buffer) in self.buffers.iter().enumerate() {
            let event = open_event(self.attributes, tid, buffer.cpu)?;
            let owner = self.events[index].as_raw_fd();
            // SAFETY: both descriptors are open perf events, and the request takes no pointer.
            if unsafe { perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), owner) } != 0 {
                return Err(io::Error::last_os_error());
            }
            self.events.push(event);
        }
        Ok(())
    }

    /// Whether time in the kernel is sampled too.
    pub fn samples_kernel(&self) -> bool {
        self.attributes.exclude_kernel() == 0
    }

    /// All the CPU time that the sampled threads have used, in the kernel too.
    pub fn cpu_time(&self) -> Duration {
        let nanos = |mut event: &File| {
            let mut count = [0; 8];
            event
                .read_exact(&mut count)
                .map_or(0, |()| u64::from_ne_bytes(count))
        };
        Duration::from_nanos(self.events.iter().map(nanos).sum())
    }

    /// Waits until a buffer needs emptying, `wake` is readable, or `timeout` has passed.
    pub fn wait(&mut self, wake: BorrowedFd, timeout: Duration) {
        let readable = |fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        let mut polled: Vec<_> = (self.buffers.iter())
            .map(|buffer| self.events.get(buffer.watched).map_or(-1, File::as_raw_fd))
            .chain([wake.as_raw_fd()])
            .map(readable)
            .collect();
        // SAFETY: the pointer and length describe `polled`.
        unsafe {
            libc::poll(
                polled.as_mut_ptr(),
                polled.len() as _,
                timeout.as_millis() as _,
            )
        };
        // An event whose threads have all ended stays ready for ever: watch the buffer's next one.
        let cpus = self.buffers.len();
        for (buffer, polled) in self.buffers.iter_mut().zip(polled) {
            if polled.revents & libc::POLLHUP != 0 {
                buffer.watched += cpus;
            }
        }
    }

    /// Empties the buffers. Records are in order of time for each CPU, but not between CPUs.
    pub fn drain(&mut self, mut each: impl FnMut(Record)) {
        for Buffer { cpu, ring, .. } in &mut self.buffers {
            ring.drain(|bytes| {
                record::parse(bytes, *cpu as u32)
                    .into_iter()
                    .for_each(&mut each)
            });
        }
    }
}

fn attributes(period: Duration, begin: Begin, kernel: bool, buffer: usize) -> sys::perf_event_attr {
    let mut attr = sys::perf_event_attr {
        size: sys::PERF_ATTR_SIZE_VER5,
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_TASK_CLOCK.into(),
        sample_type: record::SAMPLE_FIELDS,
        sample_regs_user: record::REGISTER_MASK,
        sample_stack_user: (buffer / SAMPLES_PER_BUFFER).min(MOST_STACK_BYTES) as u32,
        clockid: libc::CLOCK_BOOTTIME,
        ..Default::default()
    };
    attr.sample_period = period.as_nanos() as u64;
    attr.wakeup_watermark = (buffer / 4) as u32;
    attr.set_use_clockid(1);
    attr.set_watermark(1);
    attr.set_inherit(1);
    attr.set_disabled((begin == Begin::AtExec).into());
    attr.set_enable_on_exec((begin == Begin::AtExec).into());
    attr.set_exclude_kernel((!kernel).into());
    attr.set_exclude_hv(1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_task(1);
    attr.set_sample_id_all(1);
    attr
}

fn open_event(mut attributes: sys::perf_event_attr, tid: u32, cpu: i32) -> io::Result<File> {
    let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` is at least as large as its `size` field says.
    match unsafe { perf_event_open_sys::perf_event_open(&mut attributes, tid as _, cpu, -1, flags) }
    {
        // SAFETY: the descriptor is new, and nothing else owns it.
        fd @ 0.. => Ok(unsafe { File::from_raw_fd(fd) }),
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
