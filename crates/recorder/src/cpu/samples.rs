//! Follows an engine's records: keeps each process's address space, and unwinds its samples.

use super::early::{EarlyReaders, Seen};
use super::perf_map::PerfMap;
use super::store_sample;
use crate::model::{Model, Place};
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::resolver::StackResolver;
use crate::stacks::Frame;
use crate::unwind::{Code, CopiedStack, End, Start, Subject, Unwinder, note_mapping};
use ptally_os::sampling::{Kind, Record, Sample};
use ptally_process::{Pid, Tid};
use ptally_runtimes::{python, v8};
use ptally_store::{Metric, PerfSample, Upid};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// One page fault. That of a sample is told twice: with its stack, and without.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) struct Touch {
    pub upid: Upid,
    pub time: u64,
    pub address: u64,
    pub place: Option<Place>,
}

#[derive(Default)]
pub(super) struct Samples {
    /// How many periods the stored samples stand for.
    pub taken: u64,
    /// How many records the kernel had no room for.
    pub lost: u64,
    /// Where the samples go instead, if they are of first touches.
    pub touches: Option<Vec<Touch>>,
    unwinder: Unwinder,
    /// By pid.
    processes: FxHashMap<Pid, Process>,
    /// Counts the calls of [`Samples::add`].
    round: u64,
    /// If the samples are of page faults, how many each stands for.
    faults: Option<u32>,
    early: Option<Arc<EarlyReaders>>,
    /// How many samples of Python code were exact, were read a moment later, and came too late.
    python_samples: [u64; 3],
}

struct Process {
    upid: Upid,
    threads: FxHashMap<Tid, Thread>,
    /// Opened at the first frame of generated code, with the round in which it was last read.
    perf_map: Option<(PerfMap, u64)>,
    is_read_early: bool,
}

#[derive(Default)]
struct Thread {
    name: String,
    /// By CPU, the event whose samples count. A thread that starts while we attach can both
    /// inherit an event and be given one.
    events: FxHashMap<Option<u32>, u64>,
}

impl Process {
    fn begin(start: ImageStart, name: &str, model: &mut Model) -> Self {
        let main = Thread {
            name: name.to_owned(),
            ..Thread::default()
        };
        Self {
            upid: model.processes.begin_named(start, name),
            threads: [(start.pid.main_thread(), main)].into_iter().collect(),
            perf_map: None,
            is_read_early: false,
        }
    }
}

impl Samples {
    #[cfg(target_os = "linux")]
    pub fn of_faults(every: u32) -> Self {
        Self {
            faults: Some(every),
            ..Self::default()
        }
    }

    #[cfg(target_os = "linux")]
    pub fn of_touches(early: Arc<EarlyReaders>) -> Self {
        Self {
            touches: Some(Vec::new()),
            ..Self::with_early(early)
        }
    }

    /// The processes that have not ended.
    #[cfg(target_os = "linux")]
    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.processes.keys().copied()
    }

    pub fn with_early(early: Arc<EarlyReaders>) -> Self {
        Self {
            early: Some(early),
            ..Self::default()
        }
    }

    /// Says so if more than a few samples of Python code were not read in time.
    pub fn note_missed_frames(&self, model: &mut Model) {
        let [exact, later, gone] = self.python_samples;
        let all = exact + later + gone;
        if later + gone > (all / 10).max(10) {
            let text = format!(
                "of {all} CPU samples of Python code, {later} lack their innermost native frames and \
                 {gone} their Python frames, as the thread had moved on before those were read; \
                 --cpu-engine ptrace holds it meanwhile"
            );
            model.note(ptally_os::now(), None, text);
        }
    }

    fn seen_by(&self) -> SeenBy {
        match (&self.touches, self.faults) {
            (Some(_), _) => SeenBy::Touches,
            (_, Some(_)) => SeenBy::Faults,
            _ => SeenBy::Kernel,
        }
    }

    /// Takes in `records`, which are in order of time.
    pub fn add(&mut self, records: Vec<Record>, model: &mut Model) {
        self.round += 1;
        for record in records {
            self.follow(record, model);
        }
    }

    fn follow(
        &mut self,
        Record {
            time,
            pid,
            tid,
            kind,
        }: Record,
        model: &mut Model,
    ) {
        let seen_by = self.seen_by();
        let start = |origin, parent_pid| ImageStart {
            pid,
            parent_pid,
            origin,
            seen_by,
            ts: time,
        };
        match kind {
            Kind::Lost(records) => self.lost += records,
            Kind::Switched(_) => {}
            Kind::Faulted(address) => {
                if let (Some(touches), Some(process)) =
                    (&mut self.touches, self.processes.get(&pid))
                {
                    touches.push(Touch {
                        upid: process.upid,
                        time,
                        address,
                        place: None,
                    });
                }
            }
            Kind::Executed(name) => {
                self.processes.insert(
                    pid,
                    Process::begin(start(Origin::Exec, Pid::default()), &name, model),
                );
            }
            Kind::Started {
                parent_pid,
                parent_tid,
            } => {
                let parent = self.processes.get(&parent_pid);
                let name =
                    parent.and_then(|parent| Some(parent.threads.get(&parent_tid)?.name.clone()));
                let name = name.unwrap_or_default();
                if pid == parent_pid {
                    self.thread(pid, tid, time, model).name = name;
                } else {
                    let parent = parent.map(|parent| parent.upid);
                    let child = Process::begin(start(Origin::Fork, parent_pid), &name, model);
                    if let Some(parent) = parent {
                        model.processes.inherit_space(child.upid, parent, time);
                    }
                    self.processes.insert(pid, child);
                }
            }
            Kind::Ended => {
                if let Some(process) = self.processes.get_mut(&pid)
                    && process.threads.remove(&tid).is_some()
                    && process.threads.is_empty()
                {
                    model.processes.end(process.upid, time);
                    self.processes.remove(&pid);
                }
            }
            Kind::Named(name) => self.thread(pid, tid, time, model).name = name,
            Kind::Mapped(mapping) => {
                let upid = self.process(pid, time, model).upid;
                note_mapping(
                    model.processes.space_mut(upid),
                    &mut model.modules,
                    tid,
                    &mapping,
                    None,
                    time,
                );
            }
            Kind::Sample(sample) => {
                let thread = self.thread(pid, tid, time, model);
                if *thread.events.entry(sample.cpu).or_insert(sample.event) == sample.event {
                    self.sample(pid, tid, time, &sample, model);
                }
            }
        }
    }

    /// A process that no record introduced was running before, or the engine does not see forks.
    fn process(&mut self, pid: Pid, time: u64, model: &mut Model) -> &mut Process {
        let seen_by = self.seen_by();
        self.processes.entry(pid).or_insert_with(|| {
            let start = ImageStart {
                pid,
                parent_pid: Pid::default(),
                origin: Origin::Exec,
                seen_by,
                ts: time,
            };
            match model
                .processes
                .latest(pid)
                .filter(|upid| model.processes.running().contains(upid))
            {
                Some(upid) => Process {
                    upid,
                    threads: [(pid.main_thread(), Thread::default())]
                        .into_iter()
                        .collect(),
                    perf_map: None,
                    is_read_early: false,
                },
                None => Process::begin(start, "", model),
            }
        })
    }

    fn thread(&mut self, pid: Pid, tid: Tid, time: u64, model: &mut Model) -> &mut Thread {
        self.process(pid, time, model)
            .threads
            .entry(tid)
            .or_default()
    }

    fn sample(&mut self, pid: Pid, tid: Tid, time: u64, sample: &Sample, model: &mut Model) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        let (image, space, runtimes) = model.processes.for_unwinding(process.upid);
        let code = Code {
            space,
            modules: &model.modules,
            time,
        };
        let mut name_generated = |address| {
            let (map, read_in) = process
                .perf_map
                .get_or_insert_with(|| (PerfMap::of(image), 0));
            if std::mem::replace(read_in, self.round) != self.round {
                map.refresh();
            }
            map.name(address).cloned()
        };
        // In the midst of an exec or an exit, a thread has no stack of its own.
        let registers = sample
            .registers
            .filter(|_| !(sample.in_kernel && sample.stack.is_empty()));
        let seen = (sample.attachment.as_ref()).and_then(|any| any.downcast_ref::<Seen>());
        match seen {
            Some(Seen::Exact(_)) => self.python_samples[0] += 1,
            Some(Seen::Later(..)) => self.python_samples[1] += 1,
            Some(Seen::Gone) => self.python_samples[2] += 1,
            None => {}
        }
        let (found, end) = match registers {
            Some(registers) => {
                let mut stack = CopiedStack {
                    start: registers.sp(),
                    bytes: &sample.stack,
                };
                let subject = Some(Subject {
                    runtimes: &mut *runtimes,
                    pid,
                    tid,
                    time,
                    is_stopped: false,
                });
                let unwinder = &mut self.unwinder;
                let walk = match seen {
                    Some(Seen::Exact(python)) => {
                        unwinder.unwind_python(&registers, &mut stack, code, python, None)
                    }
                    Some(&Seen::Later(ref python, below)) => {
                        unwinder.unwind_python(&registers, &mut stack, code, python, Some(below))
                    }
                    _ => match sample
                        .attachment
                        .as_ref()
                        .and_then(|any| any.downcast_ref())
                    {
                        Some(names) => unwinder.unwind_v8(&registers, &mut stack, code, names),
                        None => unwinder.unwind(
                            &registers,
                            Start::Interrupted,
                            &mut stack,
                            code,
                            subject,
                        ),
                    },
                };
                let found: Vec<_> = walk.frames_named_by(&mut name_generated).collect();
                match &found[..] {
                    [Frame::Truncated, outermost, ..] if outermost.is_agents(&model.modules) => {
                        (vec![Frame::Profiler], End::Root)
                    }
                    _ => (found, walk.end),
                }
            }
            None if sample.in_kernel => (Vec::new(), End::Root),
            None => (Vec::new(), End::NoRule),
        };
        let mut frames = StackResolver {
            modules: &model.modules,
            name_generated,
        }
        .stack(found);
        // One that is built into a program with another name is found only here.
        if let Some(early) = &self.early
            && (runtimes.holds(&python::RUNTIME) || runtimes.holds(&v8::RUNTIME))
            && !std::mem::replace(&mut process.is_read_early, true)
        {
            early.expect(pid, time);
        }
        for note in runtimes.take_notes() {
            model.note(time, Some(process.upid), note);
        }
        let in_kernel =
            sample.in_kernel && self.touches.is_none() && !matches!(seen, Some(Seen::Later(..)));
        frames.extend(in_kernel.then(|| Frame::Kernel("[kernel]".into())));
        let name = process.threads.get(&tid).map_or("", |thread| &thread.name);
        let row = PerfSample {
            ts: time,
            utid: model.processes.thread(process.upid, tid, name, time),
            cpu: sample.cpu,
            in_kernel: sample.in_kernel,
            callsite: model.stacks.intern(frames),
            unwind_error: end.error().map(str::to_owned),
        };
        let place = Place {
            upid: process.upid,
            utid: row.utid,
            callsite: row.callsite,
        };
        if let Some(touches) = &mut self.touches {
            return touches.push(Touch {
                upid: place.upid,
                time,
                address: sample.address,
                place: Some(place),
            });
        }
        if let Some(faults) = self.faults {
            return model.count(place, Metric::Faults, faults.into());
        }
        self.taken += u64::from(sample.periods);
        store_sample(model, process.upid, row, sample.periods);
    }
}
