//! What a program needs to reach the recorder: the agent's images, the ring, and two variables.

use super::Options;
use crate::model::Model;
use crate::session::nanos;
use crate::{Waker, cpu};
use ptally_agent::Flavour;
use ptally_agent::launch::{self, InheritedState, Verdict};
use ptally_agent::seccomp::{self, Syscall, Syscalls};
use ptally_os::linux::channel::{Channel, SealedFile};
use ptally_os::linux::seccomp::fatal_calls;
use ptally_wire::{self as wire, Header, Obstacle, Slot, lane, state};
use std::ffi::{CString, OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// A stack or a path must fit several times over.
const FEWEST_SLOTS: usize = 1024;
const MOST_SLOTS: usize = 1 << 24;
/// The ring counts toward each program's RSS, so it is small unless it has much to carry.
const SAMPLED_RING_BYTES: u64 = 256 << 10;
const EXACT_RING_BYTES: u64 = 2 << 20;
/// For programs that would feel the others under their limit on address space.
const FRUGAL_RING_BYTES: u64 = 64 << 10;
const SAMPLED_MAX_WAIT: Duration = Duration::from_millis(50);
/// One step of an agent's wait.
const ATTACHED_MAX_WAIT: Duration = Duration::from_millis(9);
const EXACT_MAX_WAIT: Duration = Duration::from_secs(3);

/// The files behind a recording's agents. They stay open until ptally exits, since a program
/// may be about to load them when the recording ends.
#[derive(Clone)]
pub struct Link {
    channel: &'static Channel,
    /// Their paths, by flavour.
    images: Vec<String>,
}

impl Link {
    /// Makes the files. Call it on the thread that lives as long as the recording.
    pub fn create(options: &Options) -> io::Result<Self> {
        // What we run of the agent's code obeys this too, and passes it on to programs.
        seccomp::forbid(Syscalls::of(&fatal_calls(Syscall::ALL)));
        let usual = || {
            let is_costly = |bytes| {
                launch::is_costly(wire::shared_bytes(
                    bytes as usize / size_of::<Slot>(),
                    options.interval,
                ))
            };
            let mut sizes = [EXACT_RING_BYTES, SAMPLED_RING_BYTES]
                .into_iter()
                .skip(usize::from(options.interval >= 4096));
            sizes
                .find(|&bytes| !is_costly(bytes))
                .unwrap_or(FRUGAL_RING_BYTES)
        };
        let bytes = options.ring_bytes.unwrap_or_else(usual);
        let capacity = (bytes as usize / size_of::<Slot>())
            .clamp(FEWEST_SLOTS, MOST_SLOTS)
            .next_power_of_two();

        let mut link = Self {
            channel: Box::leak(Box::new(Channel::create(capacity, options.interval)?)),
            images: Vec::new(),
        };
        let header = link.header();

        for (image, descriptor) in ptally_agent::images().iter().zip(&header.images) {
            let file = Box::leak(Box::new(SealedFile::holding(wire::IMAGE_NAME, image)?));
            descriptor.store(file.descriptor(), Relaxed);
            link.images.push(file.path());
        }
        header
            .capabilities
            .store(launch::capabilities_after_exec(), Relaxed);
        // Not for a placed agent, whose threads may have been forbidden the clock before it came.
        if options.interval == 0 && ptally_os::linux::vitals::trusts_time_stamp_counter() {
            header.has_clock.store(1, Relaxed);
        }
        link.open(options, SAMPLED_MAX_WAIT);
        Ok(link)
    }

    /// The link to an agent that is placed in a program, which `is_new` or else runs already.
    pub(super) fn placed(channel: Channel, options: &Options, is_new: bool) -> Self {
        static RINGS: AtomicU32 = AtomicU32::new(1);
        let link = Self {
            channel: Box::leak(Box::new(channel)),
            images: Vec::new(),
        };
        // Ids must differ between rings, so each starts halfway between two others. They should
        // also differ from those that the agent has from an earlier recording.
        let first_id = RINGS.fetch_add(1, Relaxed).reverse_bits();
        let offset = RandomState::new().hash_one(()) as u16;
        (link.header().last_id).store(first_id.wrapping_add(offset.into()), Relaxed);
        let max_wait = if is_new {
            SAMPLED_MAX_WAIT
        } else {
            ATTACHED_MAX_WAIT
        };
        link.open(options, max_wait);
        link
    }

    /// Fills in the header, and lets agents record.
    fn open(&self, options: &Options, sampled_max_wait: Duration) {
        static SPINS: OnceLock<u32> = OnceLock::new();
        let header = self.header();
        header.interval.store(options.interval, Relaxed);
        let max_wait = options.max_wait.unwrap_or(match options.interval {
            0 => EXACT_MAX_WAIT,
            _ => sampled_max_wait,
        });
        let max_wait = max_wait.as_millis().try_into().unwrap_or(u32::MAX);
        header.max_wait_millis.store(max_wait, Relaxed);
        header
            .spins_per_milli
            .store(*SPINS.get_or_init(spins_per_milli), Relaxed);
        header.purge_at_end.store(options.purge.into(), Relaxed);
        header.seed.store(RandomState::new().hash_one(()), Relaxed);
        header.magic.store(wire::MAGIC, Relaxed);
        header.state.store(state::RECORDING, Relaxed);
    }

    /// Frees the ring's memory, once it is closed and read.
    pub(super) fn release(&self) {
        self.channel.release();
    }

    /// For the session, so that agents can wake it too.
    pub fn waker(&self) -> Waker {
        Waker::on(&self.header().asleep.0)
    }

    /// Has the agents of programs that start from now on sample their threads' CPU time.
    pub fn use_cpu_timers(&self, period: Duration, model: &mut Model) {
        self.header().cpu_period.store(nanos(period), Relaxed);
        cpu::Engine::Timers.declare(period, model);
    }

    /// Asks every recorded process to purge its allocator at its next recorded allocation.
    pub fn request_purge(&self) {
        self.header().purge_requests.fetch_add(1, Relaxed);
    }

    /// Has each new process let us read it, where Yama allows that only to its ancestors. Not for
    /// a recorder that is one: naming it would let all its descendants in.
    pub fn ask_for_access(&self) {
        let is_needed = ptally_os::linux::yama_scope().is_none_or(|scope| scope == 1);
        self.header().wants_access.store(is_needed.into(), Relaxed);
    }

    /// Keeps the agent's files for a moment if a program is about to load them.
    pub fn wait_for_launches(&self) {
        for _ in 0..250 {
            if self.header().launching.load(SeqCst) == 0 {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub(super) fn header(&self) -> &'static Header {
        self.channel.header()
    }

    pub(super) fn slots(&self) -> &'static [Slot] {
        self.channel.slots()
    }

    pub(super) fn cells(&self) -> &'static [lane::Cell] {
        self.channel.cells()
    }

    /// Whether `region` is a process's mapping of the ring.
    pub(super) fn is_ring(&self, region: &ptally_process::Region) -> bool {
        self.channel.is_mapped_at(region)
    }

    /// Whether `path` is that of one of the agent's images.
    pub(super) fn is_image(&self, path: &Path) -> bool {
        self.images
            .iter()
            .any(|image| path.as_os_str() == image.as_str())
    }

    /// Our environment with what `program` needs to load the agent, or why it cannot.
    pub fn environment_for(&self, program: &Path) -> Result<Vec<OsString>, Obstacle> {
        const PRELOAD: &str = "LD_PRELOAD";
        if !launch::may_pass_on() {
            return Err(Obstacle::Sandboxed);
        }
        let path =
            CString::new(program.as_os_str().as_bytes()).map_err(|_| Obstacle::Unreadable)?;
        let linked = match launch::probe(&path) {
            Verdict::Loads(flavour) => flavour,
            Verdict::Missing => Flavour::Plain,
            Verdict::Blocked(obstacle) => return Err(obstacle),
        };
        let original = std::env::var_os(PRELOAD);
        let flavour = original
            .as_ref()
            .and_then(|libraries| launch::flavour_named_in(libraries.as_bytes()));
        let image = &self.images[flavour.unwrap_or(linked) as usize];
        if !Path::new(&image).exists() {
            return Err(Obstacle::Unreachable);
        }
        self.header().launching.fetch_add(1, Relaxed);
        let mut preload = OsString::from(image);
        preload.extend(
            original
                .iter()
                .flat_map(|libraries| [":".as_ref(), libraries.as_os_str()]),
        );
        // Ours come first, which lets the agent hide them without moving the others.
        let mut session = OsString::from(self.channel.path());
        session.push(OsStr::from_bytes(InheritedState::of_this_process().bytes()));
        let mut variables = vec![(wire::SESSION_VARIABLE.into(), session)];
        variables.extend(
            original
                .is_none()
                .then(|| (PRELOAD.into(), preload.clone())),
        );
        let others = std::env::vars_os().filter(|(name, _)| name != wire::SESSION_VARIABLE);
        variables.extend(others.map(|(name, value)| {
            if name == PRELOAD {
                (name, preload.clone())
            } else {
                (name, value)
            }
        }));
        Ok(variables
            .into_iter()
            .map(|(name, value): (OsString, OsString)| [name, value].join("=".as_ref()))
            .collect())
    }
}

/// Times the loop in which an agent waits if it may neither sleep nor read a clock.
fn spins_per_milli() -> u32 {
    const SPINS: u32 = 300;
    let time = |_| {
        let start = Instant::now();
        ptally_agent::spin(&AtomicU32::new(0), 0, SPINS.into());
        start.elapsed().as_nanos()
    };
    let nanos = (0..3).map(time).min().unwrap_or(0).max(SPINS.into());
    (u128::from(SPINS) * 1_000_000 / nanos) as u32
}

/// Why the hooks will see nothing of the heap of `program`, which meets `obstacle`.
pub fn why_blocked(program: &Path, obstacle: Obstacle) -> String {
    let object = std::fs::File::open(program)
        .ok()
        .and_then(|file| ptally_binary::Module::open(file, program).ok());
    match object.is_some_and(|object| object.is_go()) {
        true => format!("{}, and {}", super::lifecycle::GO, why_unseen(obstacle)),
        false => why_unseen(obstacle).to_owned(),
    }
}

/// Why the hooks saw nothing of a program's heap.
pub(super) fn why_unseen(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::Static => "it is statically linked, so nothing can be preloaded into it",
        Obstacle::Privileged => {
            "it is setuid, setgid or has file capabilities, so the loader refuses preloads"
        }
        Obstacle::Architecture => "it is built for another processor or word size",
        Obstacle::OtherLibc => "it does not use glibc",
        Obstacle::Unreachable => {
            "it runs as another user, or in another root or namespace, and cannot reach ptally"
        }
        Obstacle::Unreadable => {
            "its file cannot be read, so it is not known whether it could load the agent"
        }
        Obstacle::OtherRecorder => "another ptally records it",
        Obstacle::Sandboxed => {
            "a seccomp filter may forbid the system calls with which the hooks start"
        }
    }
}
