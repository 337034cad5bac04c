//! Reads the stack of a blocked thread, which stays as it is for as long as the wait lasts.

use super::Report;
use super::account::Cause;
use super::reason::{Clues, Hints};
use super::sampler::MILLISECOND;
use crate::modules::Modules;
use crate::space::{AddressSpace, NOW};
use crate::stacks::{Frame, Stacks};
use crate::syscalls::Call;
use crate::unwind::{Code, LiveStack, Runtimes, Start, Subject, Unwinder, note_mapping};
use ptally_os::Registers;
use ptally_os::linux::tasks;
use ptally_os::linux::waits::{self, Blocked};
use ptally_process::{Pid, Tid};
use ptally_store::CallsiteId;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;

/// A map that may lack some code is read again after the first of these times, and then ever later.
const REREAD_AFTER: std::ops::Range<u64> = MILLISECOND..4000 * MILLISECOND;

/// What was read of a thread. It holds only if the thread did not run between the two times.
#[derive(Clone, Copy)]
pub(super) struct Sighting {
    pub cause: Cause,
    pub from: u64,
    pub until: u64,
}

pub(super) enum Look {
    Blocked(Sighting),
    Awake,
    Gone,
}

#[derive(Default)]
struct Image {
    /// `None` if it is to be read.
    space: Option<AddressSpace>,
    runtimes: Runtimes,
    next_reading: u64,
    readings: u32,
}

#[derive(Default)]
pub(super) struct BlockedStacks {
    /// Whether ptally itself may stop threads. A stop at a system call looks like a wait in it.
    expects_stops: bool,
    modules: Modules,
    modules_reported: usize,
    stacks: Stacks,
    /// For the stacks that have been reported.
    hints: FxHashMap<CallsiteId, Hints>,
    images: FxHashMap<Pid, Image>,
    denied: FxHashSet<Pid>,
    unwinder: Unwinder,
    window: Vec<u8>,
    clues: Clues,
}

impl BlockedStacks {
    pub fn new(expects_stops: bool) -> Self {
        Self {
            expects_stops,
            ..Self::default()
        }
    }

    /// The image of `pid` has ended.
    pub fn forget(&mut self, pid: Pid) {
        self.images.remove(&pid);
        self.denied.remove(&pid);
    }

    pub fn note_new_code(&mut self, pid: Pid) {
        if let Some(image) = self.images.get_mut(&pid) {
            image.space = None;
        }
    }

    /// As [`Self::look`], where nothing tells of new code but a stack that leads into it.
    pub fn look_anew(&mut self, pid: Pid, tid: Tid, reports: &mut Vec<Report>) -> Look {
        let look = self.look(pid, tid, reports);
        let is_strange = |frame: &Frame| matches!(frame, Frame::Jit { .. } | Frame::Truncated);
        if let Look::Blocked(Sighting { cause, until, .. }) = look
            && (cause.stack).is_some_and(|stack| self.stacks.leaf_first(stack).any(is_strange))
            && let Some(image) = (self.images.get_mut(&pid)).filter(|it| until >= it.next_reading)
        {
            let pause = REREAD_AFTER.start << image.readings.min(32);
            (image.space, image.next_reading) = (None, until + pause.min(REREAD_AFTER.end));
            image.readings += 1;
            return self.look(pid, tid, reports);
        }
        look
    }

    pub fn look(&mut self, pid: Pid, tid: Tid, reports: &mut Vec<Report>) -> Look {
        let from = ptally_os::now();
        // This comes first, as the stop may end at any moment.
        let is_stopped =
            self.expects_stops && waits::Status::of(tid).is_some_and(|it| it.state == 't');
        if is_stopped {
            let (cause, until) = (Cause::TRACED, ptally_os::now());
            return Look::Blocked(Sighting { cause, from, until });
        }
        let (cause, until) = match Blocked::of(tid) {
            Ok(Some(blocked)) => self.read(pid, tid, blocked, reports),
            Ok(None) => return Look::Awake,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                // The files of a thread that is ending become root's.
                let is_ending = || {
                    waits::Status::of(tid).is_none_or(|it| it.image.is_none() && it.state != 'S')
                };
                if !self.denied.contains(&pid) && !is_ending() {
                    self.denied.insert(pid);
                    let why = tasks::why_untraceable(pid, &error).one_line();
                    let text = format!("its waits have no stacks or reasons, as {why}");
                    reports.push(Report::Note(Some(pid), text));
                }
                (Cause::UNKNOWN, from)
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                return Look::Gone;
            }
            Err(_) => (Cause::UNKNOWN, from),
        };
        Look::Blocked(Sighting { cause, from, until })
    }

    /// The cause of a wait, and when the last of it was read.
    fn read(
        &mut self,
        pid: Pid,
        tid: Tid,
        blocked: Blocked,
        reports: &mut Vec<Report>,
    ) -> (Cause, u64) {
        let compat = (blocked.sp | blocked.pc) >> 32 == 0;
        let call = (blocked.call).map(|(number, args)| Call {
            number,
            args,
            compat,
        });
        let clue = self.clues.of(tid, call.as_ref(), blocked.sp);
        let (mut frames, until) = match compat {
            true => (Vec::new(), ptally_os::now()),
            false => self.unwind(pid, tid, blocked, reports),
        };
        // No thread starts in a wait. On aarch64 the return address may be in a register.
        if frames.len() < 2 {
            frames.insert(0, Frame::Truncated);
        }
        frames.extend(call.map(|call| Frame::Kernel(call.name().into())));
        let stack = self.stacks.intern(frames.iter().cloned());
        let hints = self.hints.entry(stack).or_insert_with(|| {
            let modules = self.modules.all();
            let new = &modules[std::mem::replace(&mut self.modules_reported, modules.len())..];
            reports.extend(new.iter().cloned().map(Report::Module));
            reports.push(Report::Stack(stack, frames.clone()));
            Hints::default()
        });
        let reason = clue.reason(hints, &frames, &self.modules);
        (
            Cause {
                stack: Some(stack),
                reason,
            },
            until,
        )
    }

    /// The frames, root first.
    fn unwind(
        &mut self,
        pid: Pid,
        tid: Tid,
        blocked: Blocked,
        reports: &mut Vec<Report>,
    ) -> (Vec<Frame>, u64) {
        let image = self.images.entry(pid).or_default();
        let space = image.space.get_or_insert_with(|| {
            image.runtimes = std::mem::take(&mut image.runtimes).searching_anew();
            let mut space = AddressSpace::default();
            let mappings = tasks::code_mappings(tid).unwrap_or_default();
            for mapping in mappings.iter().filter(|mapping| mapping.executable) {
                note_mapping(&mut space, &mut self.modules, tid, mapping, None, 0);
            }
            space
        });
        let code = Code {
            space,
            modules: &self.modules,
            time: NOW,
        };
        let mut until = ptally_os::now();
        let read = |address, buffer: &mut [u8]| {
            let length = waits::read_memory(tid, address, buffer);
            until = ptally_os::now();
            length
        };
        let subject = Subject {
            runtimes: &mut image.runtimes,
            pid,
            tid,
            time: NOW,
            is_stopped: true,
        };
        let start = Start::Blocked {
            in_call: blocked.call.is_some(),
        };
        let (registers, mut memory) = (registers(blocked), LiveStack::new(read, &mut self.window));
        let walk = (self.unwinder).unwind(&registers, start, &mut memory, code, Some(subject));
        if image.runtimes.any() {
            until = ptally_os::now();
        }
        let notes = image.runtimes.take_notes().into_iter();
        reports.extend(notes.map(|note| Report::Note(Some(pid), note)));
        (walk.frames().collect(), until)
    }
}

/// The registers that are known; the others are 0. `vfork` keeps its return address in an argument's.
fn registers(blocked: Blocked) -> Registers {
    const ARGUMENTS: [u16; 6] = match cfg!(target_arch = "x86_64") {
        true => [5, 4, 1, 10, 8, 9],
        false => [0, 1, 2, 3, 4, 5],
    };
    let mut registers = Registers::default();
    for (number, value) in ARGUMENTS
        .into_iter()
        .zip(blocked.call.unwrap_or_default().1)
    {
        registers.set(number, value);
    }
    registers.set(Registers::STACK_POINTER, blocked.sp);
    registers.set(Registers::PROGRAM_COUNTER, blocked.pc);
    registers
}
