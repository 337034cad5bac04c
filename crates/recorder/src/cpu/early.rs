//! Reads a sampled thread's Python or JavaScript frames at once, on the thread that takes the sample.
//!
//! ptrace holds the thread meanwhile. perf events do not, but their reader is woken on the thread's
//! own CPU, which keeps the thread from running as a rule. Whether it did is checked, by comparing
//! its stack with the sample's copy. V8's frames are in that copy, and only their names
//! are at stake.

use ptally_os::sampling::{Kind, Record, Sample};
use ptally_process::{Address, Pid, Tid};
#[cfg(target_os = "linux")]
use ptally_runtimes::frames::Unreadable;
use ptally_runtimes::python::{Reader, Stack};
use ptally_runtimes::v8::SampleReader;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Frames that are read within this many nanoseconds can stand in for those of the sample.
const MOST_LATE: u64 = 20_000_000;

/// What a sample of a Python process carries.
#[derive(Debug)]
pub(crate) enum Seen {
    /// The frames that the thread had.
    Exact(Stack),
    /// The frames of a moment later, when it still ran, which is as fair a sample. Its native
    /// stack had changed below this address.
    Later(Stack, u64),
    /// It had gone to sleep or ended, and frames read then would blame the wrong line.
    Gone,
}

#[derive(Default)]
#[cfg_attr(
    not(target_os = "linux"),
    expect(dead_code, reason = "only Linux opens readers")
)]
enum State {
    #[default]
    Unopened,
    Python(Box<Reader>, File),
    V8(Box<SampleReader>, File),
    Unreadable,
}

/// The processes that may have a CPython or a V8, each with the time since when.
#[derive(Default)]
pub(crate) struct EarlyReaders(Mutex<FxHashMap<Pid, (u64, SharedState)>>);

type SharedState = Arc<Mutex<State>>;

pub(super) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl EarlyReaders {
    pub fn any(&self) -> bool {
        !lock(&self.0).is_empty()
    }

    /// Notes that `pid` may have had one since `time`.
    pub fn expect(&self, pid: Pid, time: u64) {
        let mut all = lock(&self.0);
        let (since, state) = all.entry(pid).or_default();
        *since = time.max(*since);
        if let Ok(mut state) = state.try_lock()
            && matches!(*state, State::Unreadable)
        {
            *state = State::Unopened;
        }
    }

    /// Follows a record. Those of different CPUs come in any order.
    pub fn follow(&self, record: &Record) {
        let Record { time, pid, tid, .. } = *record;
        let forget = || lock(&self.0).retain(|&other, (since, _)| other != pid || *since > time);
        match &record.kind {
            Kind::Mapped(mapping) => {
                let name = mapping.path.file_name().unwrap_or_default();
                let name = name.to_string_lossy();
                let is_node = name == "node" || name.starts_with("libnode");
                if is_node || name.contains("python") {
                    self.expect(pid, time);
                }
                let state = lock(&self.0).get(&pid).map(|(_, state)| Arc::clone(state));
                if let Some(State::V8(reader, _)) = state.as_deref().map(lock).as_deref_mut() {
                    reader.note_mapping(mapping.range.clone(), mapping.inode != 0);
                }
            }
            Kind::Started { parent_pid, .. } if *parent_pid != pid => {
                let is_copy = lock(&self.0).contains_key(parent_pid);
                if is_copy {
                    self.expect(pid, time);
                }
            }
            Kind::Executed(_) => forget(),
            Kind::Ended if tid == pid.main_thread() => forget(),
            _ => {}
        }
    }

    /// Attaches a [`Seen`] to a sample of Python code, or its names to one of JavaScript. `taken` is
    /// its time, unless the thread is still stopped.
    pub fn read(&self, pid: Pid, tid: Tid, taken: Option<u64>, sample: &mut Sample) -> Option<()> {
        let (state, sp) = (
            Arc::clone(&lock(&self.0).get(&pid)?.1),
            sample.registers?.sp(),
        );
        let mut state = lock(&state);
        if matches!(*state, State::Unopened) {
            *state = open(pid);
        }
        let (reader, file) = match &mut *state {
            State::Python(reader, file) => (reader, file),
            State::V8(reader, file) => {
                let memory = |at: Address, buffer: &mut [u8]| file.read_exact_at(buffer, at.0).ok();
                let registers = sample.registers?;
                let leaf = [registers.pc(), sp, registers.fp()];
                let time = taken.unwrap_or_else(ptally_os::now);
                let names = reader.read((leaf, &registers.0), &sample.stack, time, &memory);
                sample.attachment = Some(Box::new(names));
                return Some(());
            }
            State::Unopened | State::Unreadable => return None,
        };
        let memory = |at: Address, buffer: &mut [u8]| file.read_exact_at(buffer, at.0).ok();
        let stack = reader.read(&memory, tid, sp);
        let changed = taken.map_or(Some(0), |_| {
            let mut now = vec![0; sample.stack.len()];
            memory(Address(sp), &mut now)?;
            let last = || (now.iter().zip(&sample.stack)).rposition(|(now, then)| now != then);
            Some(if now == sample.stack { 0 } else { last()? + 1 })
        });
        let is_fair = || {
            taken.is_some_and(|taken| ptally_os::now().saturating_sub(taken) < MOST_LATE)
                && is_running(pid, tid)
        };
        sample.attachment = Some(Box::new(match changed {
            Some(0) => Seen::Exact(stack?),
            Some(bytes) if is_fair() => Seen::Later(stack?, sp + bytes as u64),
            Some(_) => stack.map(|_| Seen::Gone)?,
            None => {
                // The file stays bound to its image, which is gone.
                *state = State::Unopened;
                return None;
            }
        }));
        Some(())
    }
}

#[cfg(target_os = "linux")]
use ptally_os::linux::tasks::is_running;

#[cfg(not(target_os = "linux"))]
fn is_running(_: Pid, _: Tid) -> bool {
    false
}

/// Why frames cannot be read is noted by the unwinder, which opens the process too.
fn open(pid: Pid) -> State {
    #[cfg(target_os = "linux")]
    if let Ok(target) = ptally_os::linux::open_unmeasured(pid) {
        let process = ptally_process::Process::new(&target, false);
        let has_python = process
            .symbol(ptally_runtimes::python::RUNTIME.symbol)
            .is_some();
        if !has_python
            && process
                .symbol(ptally_runtimes::v8::RUNTIME.symbol)
                .is_some()
        {
            let reader = SampleReader::open(&process);
            drop(process);
            return match (reader, target.into_memory()) {
                (Ok(reader), Some(file)) => State::V8(Box::new(reader), file),
                (Err(Unreadable::NotYet), _) => State::Unopened,
                _ => State::Unreadable,
            };
        }
        let reader = Reader::open(&process);
        drop(process);
        match (reader, target.into_memory()) {
            (Ok(reader), Some(file)) => return State::Python(Box::new(reader), file),
            (Err(Unreadable::NotYet), _) if has_python => return State::Unopened,
            _ => {}
        }
    }
    let _ = pid;
    State::Unreadable
}
