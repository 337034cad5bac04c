//! The stacks of traced calls.
//!
//! A process's map is read once after each exec. From then on every change to it is a system
//! call that passes through here, so the model is exact without being read again.

use super::call::{Call, Outcome};
use super::tracer::{Event, Thread};
use crate::modules::Modules;
use crate::space::{AddressSpace, NOW};
use crate::stacks::Stacks;
use crate::unwind::{Code, LiveStack, Runtimes, Start, Subject, Unwinder, Walk, note_mapping};
use ptally_os::CodeMapping;
use ptally_os::linux::tasks;
use ptally_process::Pid;
use ptally_store::CallsiteId;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

/// The calls that [`CallStacks`] must see, whichever are selected.
pub const MAPPING_CALLS: [&str; 9] = [
    "mmap",
    "munmap",
    "mremap",
    "mprotect",
    "pkey_mprotect",
    "shmat",
    "clone",
    "clone3",
    "vfork",
];

const RECENT_STACKS: usize = 4096;

/// Takes the stacks of system calls. It must be told of every call and event of the tracer.
#[derive(Default)]
pub struct CallStacks {
    /// The modules that the stacks refer to.
    pub modules: Modules,
    /// The stacks taken so far.
    pub stacks: Stacks,
    /// What the user has yet to be told about frames that cannot be read.
    pub notes: Vec<String>,
    unwinder: Unwinder,
    window: Vec<u8>,
    /// Finds a whole stack in one step, where `stacks` takes two for each frame.
    recent: FxHashMap<Walk, CallsiteId>,
    /// By pid. Processes that share their memory share an entry; `None` has yet to be read.
    layouts: FxHashMap<Pid, Rc<RefCell<Option<Layout>>>>,
}

#[derive(Clone, Default)]
struct Layout {
    space: AddressSpace,
    runtimes: Runtimes,
    /// The end of each file mapping that is not executable, by its start. Pieces that were
    /// unmapped may linger, which at worst costs one needless reading of the map.
    data_files: BTreeMap<u64, u64>,
    /// Whether the map must be read again before the next stack.
    is_stale: bool,
}

impl CallStacks {
    /// The stack of a thread that is stopped at the beginning of a call.
    pub fn take(&mut self, thread: Thread) -> CallsiteId {
        let tracee = thread.tracee();
        let Ok(registers) = tracee.registers() else {
            return self.stacks.intern([]);
        };
        let mut layout = self.layouts.entry(thread.pid).or_default().borrow_mut();
        let layout = layout.get_or_insert_with(|| Layout::read(thread, &mut self.modules));
        if layout.is_stale {
            let runtimes = std::mem::take(&mut layout.runtimes).searching_anew();
            *layout = Layout {
                runtimes,
                ..Layout::read(thread, &mut self.modules)
            };
        }
        let code = Code {
            space: &layout.space,
            modules: &self.modules,
            time: NOW,
        };
        let read = |address, buffer: &mut [u8]| tracee.read(address, buffer);
        let mut memory = LiveStack::new(read, &mut self.window);
        let subject = Some(Subject {
            runtimes: &mut layout.runtimes,
            pid: thread.pid,
            tid: thread.tid,
            time: NOW,
            is_stopped: true,
        });
        let walk = (self.unwinder).unwind(&registers, Start::InCall, &mut memory, code, subject);
        self.notes.append(&mut layout.runtimes.take_notes());
        if let Some(&known) = self.recent.get(walk) {
            return known;
        }
        if self.recent.len() == RECENT_STACKS {
            self.recent.clear();
        }
        *self
            .recent
            .entry(walk.clone())
            .or_insert(self.stacks.intern(walk.frames()))
    }

    /// Follows a call that begins. Take its stack first.
    pub fn entered(&mut self, thread: Thread, call: &Call) {
        // Before this call is seen to end, another thread may be given the same addresses.
        if call.known_name() == Some("munmap")
            && let Some(shared) = self.layouts.get(&thread.pid)
            && let Some(layout) = &mut *shared.borrow_mut()
        {
            layout.unmap(pages(call.args[0], call.args[1]));
        }
    }

    /// Follows a call that has ended.
    pub fn left(&mut self, thread: Thread, call: &Call, outcome: Outcome) {
        if let Some(shared) = self.layouts.get(&thread.pid) {
            let modules = &mut self.modules;
            if let Some(layout) = &mut *shared.borrow_mut() {
                layout.is_stale = layout.is_stale || !layout.follow(thread, call, outcome, modules);
            }
        }
    }

    /// Follows forks, execs and exits.
    pub fn happened(&mut self, thread: Thread, event: Event) {
        match event {
            Event::Spawned { child, by } if child.pid != thread.pid => {
                let mut layout = Rc::clone(self.layouts.entry(thread.pid).or_default());
                if !by.is_some_and(|call| shares_memory(thread, &call)) {
                    layout = Rc::new(RefCell::clone(&layout));
                }
                self.layouts.insert(child.pid, layout);
            }
            // The first thread's end is reported last.
            Event::Executed | Event::Ended(_) if thread.tid == thread.pid.main_thread() => {
                self.layouts.remove(&thread.pid);
            }
            _ => {}
        }
    }
}

fn shares_memory(parent: Thread, call: &Call) -> bool {
    let mut flags = call.args[0].to_ne_bytes();
    match call.known_name() {
        Some("vfork") => return true,
        Some("clone") => {}
        Some("clone3") if parent.tracee().read(call.args[0], &mut flags) == flags.len() => {}
        _ => return false,
    }
    u64::from_ne_bytes(flags) & libc::CLONE_VM as u64 != 0
}

/// Rounds up to the smallest page size. With larger pages, the rest holds no code of the file.
fn pages(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length.checked_next_multiple_of(4096).unwrap_or(u64::MAX))
}

impl Layout {
    fn read(thread: Thread, modules: &mut Modules) -> Self {
        let mut layout = Self::default();
        for mapping in tasks::code_mappings(thread.tid).unwrap_or_default() {
            if mapping.executable {
                note_mapping(&mut layout.space, modules, thread.tid, &mapping, None, 0);
            } else {
                layout
                    .data_files
                    .insert(mapping.range.start, mapping.range.end);
            }
        }
        layout
    }

    /// Applies a call's effect. Returns false after the rare calls that take a fresh reading:
    /// those that move a file's pages or make them executable.
    fn follow(
        &mut self,
        thread: Thread,
        call: &Call,
        outcome: Outcome,
        modules: &mut Modules,
    ) -> bool {
        let [address, length, third, flags, fd, offset] = call.args;
        let executable = third & libc::PROT_EXEC as u64 != 0;
        let Outcome::Value(result) = outcome else {
            return call.known_name() != Some("munmap");
        };
        match call.known_name().unwrap_or_default() {
            "mmap" => {
                let range = pages(result as u64, length);
                self.unmap(range.clone());
                match (flags & libc::MAP_ANONYMOUS as u64 != 0, executable) {
                    (true, _) => {}
                    (false, true) => {
                        return self
                            .map_file(thread, range, fd as i32, offset, modules)
                            .is_some();
                    }
                    (false, false) => drop(self.data_files.insert(range.start, range.end)),
                }
                true
            }
            "mprotect" | "pkey_mprotect" => {
                !(executable && self.has_data_file(pages(address, length)))
            }
            "mremap" => {
                let was_code = self.space.find(address, NOW).is_some();
                let was_data_file = self.has_data_file(pages(address, 1));
                let range = pages(result as u64, third);
                self.unmap(range.clone());
                self.data_files
                    .extend(was_data_file.then_some((range.start, range.end)));
                !was_code
            }
            "shmat" => third & libc::SHM_REMAP as u64 == 0,
            _ => true,
        }
    }

    fn map_file(
        &mut self,
        thread: Thread,
        range: Range<u64>,
        fd: i32,
        offset: u64,
        modules: &mut Modules,
    ) -> Option<()> {
        use std::os::unix::fs::MetadataExt;
        let link = PathBuf::from(format!("/proc/{}/fd/{fd}", thread.tid));
        let file = link.metadata().ok()?;
        let mapping = CodeMapping {
            range,
            offset,
            device: file.dev(),
            inode: file.ino(),
            path: link.read_link().ok()?,
            executable: true,
        };
        note_mapping(
            &mut self.space,
            modules,
            thread.tid,
            &mapping,
            Some(link),
            0,
        );
        Some(())
    }

    fn unmap(&mut self, range: Range<u64>) {
        self.data_files
            .extract_if(range.clone(), |_, end| *end <= range.end)
            .for_each(drop);
        self.space.unmap(range, 0);
    }

    fn has_data_file(&self, range: Range<u64>) -> bool {
        self.data_files
            .range(..range.end)
            .any(|(_, &end)| end > range.start)
    }
}
