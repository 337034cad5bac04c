//! Finds the runtimes of one process image, and holds the readers of their frames.

use super::Code;
use crate::modules::{ModuleFile, ModuleId};
use ptally_process::{Address, Pid};
use ptally_runtimes::frames::{FrameReader, Memory, RUNTIMES, Runtime};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// A runtime that is not ready is asked again after this many nanoseconds, and then ever later.
const FIRST_WAIT: u64 = 2_000_000;

/// The runtimes that a module holds: a bit for each of [`RUNTIMES`].
pub(super) type Marks = FxHashMap<ModuleId, u32>;

type Readers = [Box<dyn FrameReader>];

/// The runtimes of one image. Until a module shows one, nothing of the process is read.
#[derive(Default)]
pub struct Runtimes {
    /// The state of the address space that was last searched.
    revision: u64,
    /// A bit for each runtime that a module holds, and for each that needs no further try.
    present: u32,
    settled: u32,
    next_try: u64,
    wait: u64,
    readers: Vec<Box<dyn FrameReader>>,
    memory: Option<ProcessMemory>,
    notes: Vec<String>,
}

/// The file stays bound to its image, so a later one under the same pid is never read.
#[cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "only Linux has it")
)]
struct ProcessMemory(File);

impl Memory for ProcessMemory {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self.0.read_exact_at(buffer, address.0).ok()
    }
}

/// A forked child has the same runtimes, but they are read through its own memory.
impl Clone for Runtimes {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Runtimes {
    /// What the user has yet to be told about frames that cannot be read.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// The same, for an address space that has been made anew.
    pub fn searching_anew(self) -> Self {
        Self {
            revision: 0,
            ..self
        }
    }

    /// Whether a module holds `runtime`.
    pub fn holds(&self, runtime: &Runtime) -> bool {
        with_bits().any(|(bit, one)| one.symbol == runtime.symbol && self.present & bit != 0)
    }

    /// Whether the frames of any runtime are being read.
    pub fn any(&self) -> bool {
        !self.readers.is_empty()
    }

    /// The readers, with those of any runtime that has been loaded since the last call.
    pub(super) fn readers(
        &mut self,
        pid: Pid,
        code: Code,
        marks: &mut Marks,
    ) -> Option<(&mut Readers, &dyn Memory)> {
        if std::mem::replace(&mut self.revision, code.space.revision()) != self.revision {
            for id in code.space.modules() {
                self.present |= *marks
                    .entry(id)
                    .or_insert_with(|| mark(code.modules.get(id)));
            }
        }
        if self.present != self.settled && ptally_os::now() >= self.next_try {
            self.open(pid);
            self.wait = self.wait.saturating_mul(2).max(FIRST_WAIT);
            self.next_try = ptally_os::now().saturating_add(self.wait);
        }
        let memory = self.memory.as_ref()?;
        Some((&mut self.readers, memory))
    }

    #[cfg(target_os = "linux")]
    fn open(&mut self, pid: Pid) {
        use ptally_os::OpenError;
        use ptally_runtimes::frames::Unreadable;
        let target = match ptally_os::linux::open_unmeasured(pid) {
            Ok(target) => target,
            Err(OpenError::Denied { cause, remedy, .. }) => {
                self.notes.push(format!(
                    "stacks have native frames only, as the memory of pid {pid} cannot be read: {cause}; {remedy}"
                ));
                self.settled = self.present;
                return;
            }
            Err(_) => return,
        };
        let process = ptally_process::Process::new(&target, false);
        let waiting = self.present & !self.settled;
        for (bit, runtime) in with_bits().filter(|(bit, _)| waiting & bit != 0) {
            match (runtime.open)(&process) {
                Ok(reader) => self.readers.push(reader),
                Err(Unreadable::Unknown(note)) => self.notes.push(note),
                Err(Unreadable::NotYet) => continue,
            }
            self.settled |= bit;
        }
        if self.any() && self.memory.is_none() {
            self.memory = target.into_memory().map(ProcessMemory);
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn open(&mut self, _: Pid) {
        self.settled = self.present;
    }
}

fn with_bits() -> impl Iterator<Item = (u32, &'static Runtime)> {
    (0..).map(|index| 1 << index).zip(RUNTIMES)
}

/// Whether `file` holds any runtime whose frames can be read.
#[cfg(target_os = "linux")]
pub(crate) fn has_runtime(file: &ModuleFile) -> bool {
    mark(file) != 0
}

fn mark(file: &ModuleFile) -> u32 {
    let name = file.path.file_name().unwrap_or_default().to_string_lossy();
    let holds = |runtime: &Runtime| {
        let is_library = (runtime.libraries.iter()).any(|library| name.starts_with(library));
        (is_library || !name.contains(".so"))
            && (file.object.as_ref()).is_some_and(|object| object.exports(runtime.symbol))
    };
    (with_bits().filter(|(_, runtime)| holds(runtime)))
        .map(|(bit, _)| bit)
        .sum()
}
