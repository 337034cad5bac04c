//! Places the agent in one process, step by step. The process is whole after any of the steps, so
//! ptally may die at any moment.

use super::blueprint::{Blueprint, MOST_SLOTS, Triggers};
use super::program::{Moment, Program};
use super::remains;
use super::space::Space;
use crate::heap::{Link, Options};
use ptally_agent::placed::layout::{Patch, stage};
use ptally_agent::placed::{self, bootstrap};
use ptally_agent::seccomp::filter::{Instruction, forbidden_by};
use ptally_agent::seccomp::{self, Syscalls};
use ptally_base::Diagnostic;
use ptally_os::linux::channel::{self, Channel};
use ptally_os::linux::injection::Injectee;
use ptally_os::linux::seccomp::{Filters, filters_of};
use ptally_os::linux::tasks;
use ptally_process::Pid;
use ptally_wire::{self as wire, state};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How long the bootstrap waits for us in a program that runs, and in a new one.
const WAIT_NANOS: [u64; 2] = [3_000_000, 5_000_000_000];
/// The pause after it has waited in vain, so that a slow ptally holds the program up only so much.
const REST: Duration = Duration::from_millis(30);
/// How often another place is tried when the program has just mapped something in ours.
const MOST_TRIES: u32 = 5;
/// The slots of a ring that carries samples.
const SAMPLED_SLOTS: usize = MOST_SLOTS / 4;

/// Why the agent is not placed.
pub enum Refusal {
    /// A recorder has it already, which may be this one if it is a forked child.
    Recorded,
    Other(Diagnostic),
}

impl From<Diagnostic> for Refusal {
    fn from(why: Diagnostic) -> Self {
        Self::Other(why)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Other(Diagnostic::from(&error).context("its code cannot be written"))
    }
}

impl From<Refusal> for Diagnostic {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Recorded => Self::new("another ptally records its heap")
                .help("`ptally report` reads that recording while it is being made"),
            Refusal::Other(why) => why,
        }
    }
}

enum State {
    /// The bootstrap will run when a thread next comes by.
    Armed,
    /// It has its orders.
    Served(Link),
    /// It is to be armed again then.
    Resting(Instant),
    Recording(Link),
    Over,
}

/// What a look at a placement has brought.
pub enum Progress {
    /// The hooks are in place.
    Hooked {
        link: Link,
        /// The agent's address.
        agent: u64,
        unhooked: Vec<&'static str>,
    },
    Failed(Diagnostic),
}

pub struct Placement {
    pub injectee: Injectee,
    /// Its pid as it knows it.
    inner_pid: Pid,
    words: u64,
    forbidden: Syscalls,
    /// A new program's is made once its loader has run.
    blueprint: Option<Blueprint>,
    caves: Space,
    triggers: Vec<Patch>,
    state: State,
    tries: u32,
}

/// The agent's calls that `pid` may not make.
fn forbidden_in(pid: Pid) -> Result<Syscalls, Diagnostic> {
    const LAUNCH: &str =
        "start it with `ptally record -- COMMAND`, which sees each filter before it applies";
    let unknown = |why| {
        format!(
            "it runs under a seccomp filter that could kill it for the agent's system calls, and {why}"
        )
    };
    let forbidden = match filters_of(pid) {
        Filters::Known(filters) => Syscalls(filters.iter().fold(0, |set, filter| {
            let program: Vec<_> = filter.iter().copied().map(Instruction::from).collect();
            set | forbidden_by(&program).0
        })),
        Filters::Ours => seccomp::forbidden(),
        Filters::Strict => Syscalls::of(&placed::NEEDED),
        Filters::Closed => {
            return Err(
                Diagnostic::new(unknown("ptally may not read the filter")).help(format!(
                    "run ptally as root outside any filter, or in the same container; or {LAUNCH}"
                )),
            );
        }
        Filters::Busy => {
            return Err(Diagnostic::new(unknown(
                "reading the filter would interrupt one of its calls",
            ))
            .help(format!("run ptally in the same container, or {LAUNCH}")));
        }
    };
    check(forbidden).map_err(|why| why.help(LAUNCH))
}

fn check(forbidden: Syscalls) -> Result<Syscalls, Diagnostic> {
    match forbidden.has_any(&placed::NEEDED) {
        true => Err(Diagnostic::new(
            "its seccomp filter forbids a system call with which the agent starts",
        )),
        false => Ok(forbidden),
    }
}

impl Placement {
    fn open(pid: Pid, moment: Moment) -> Result<(Self, Program), Refusal> {
        let injectee = Injectee::open(pid)?;
        if !injectee.reserve() {
            return Err(Refusal::Recorded);
        }
        let program = Program::read(&injectee, moment)?;
        if program.leftovers.is_recorded {
            return Err(Refusal::Recorded);
        }
        let placement = Self {
            injectee,
            inner_pid: tasks::inner_pid(pid).unwrap_or(pid),
            words: program.words(),
            forbidden: Syscalls::default(),
            blueprint: None,
            caves: Space(program.caves.clone()),
            triggers: Vec::new(),
            state: State::Over,
            tries: 0,
        };
        Ok((placement, program))
    }

    /// Begins with a process that runs. If it refuses, it has changed nothing.
    pub fn attach(pid: Pid) -> Result<Self, Refusal> {
        let (mut placement, program) = Self::open(pid, Moment::Loaded)?;
        placement.injectee.check_is_free()?;
        placement.forbidden = forbidden_in(pid)?;
        placement.plan_and_arm(&program)?;
        Ok(placement)
    }

    /// Begins with a child of ours that is held at its exec.
    pub fn launch(pid: Pid) -> Result<Self, Refusal> {
        let (mut placement, program) = Self::open(pid, Moment::Exec)?;
        placement.forbidden = check(seccomp::forbidden())?;
        let (injectee, naps) = (&placement.injectee, WAIT_NANOS[1] / bootstrap::NAP_NANOS);
        let triggers = Triggers::at_entry_point(injectee, &program, &mut placement.caves, naps)?;
        placement.set_triggers(&triggers)?;
        Ok(placement)
    }

    fn plan_and_arm(&mut self, program: &Program) -> Result<(), Refusal> {
        let left = &program.leftovers.patches;
        if left.iter().any(|patch| patch.word().is_none()) {
            let why = "ptally started it, with hooks that cannot be changed while it runs";
            return Err(Diagnostic::new(why).into());
        }
        let mut space = Space(program.caves.clone());
        let blueprint = Blueprint::new(&self.injectee, program, &mut space, false)?;
        let triggers =
            blueprint.triggers(program, &mut space, WAIT_NANOS[0] / bootstrap::NAP_NANOS)?;
        remains::undo(&self.injectee, left.iter());
        self.blueprint = Some(blueprint);
        Ok(self.set_triggers(&triggers)?)
    }

    fn set_triggers(&mut self, triggers: &Triggers) -> io::Result<()> {
        self.injectee.write(triggers.address, &triggers.bytes)?;
        for stub in &triggers.stubs {
            stub.write(&self.injectee)?;
        }
        self.triggers = triggers.patches();
        self.injectee.write(self.words, &[0; 8])?;
        (self.triggers.iter()).try_for_each(|patch| remains::apply(&self.injectee, patch))?;
        self.arm()
    }

    fn arm(&mut self) -> io::Result<()> {
        self.state = State::Armed;
        (self.injectee).write(self.words, &u64::from(self.inner_pid.0).to_le_bytes())
    }

    /// Whether a thread may be waiting for [`Self::advance`].
    pub fn is_pending(&self) -> bool {
        !matches!(self.state, State::Recording(_) | State::Over)
    }

    /// Does what the process has made possible.
    pub fn advance(&mut self, options: &Options) -> Option<Progress> {
        self.try_to_advance(options).unwrap_or_else(|refusal| {
            self.close();
            self.undo();
            (!self.injectee.is_gone()).then(|| Progress::Failed(refusal.into()))
        })
    }

    fn try_to_advance(&mut self, options: &Options) -> Result<Option<Progress>, Refusal> {
        const TIMED_OUT: i32 = bootstrap::TIMED_OUT;
        let words = u64::from_le_bytes(self.injectee.word(self.words)?);
        let (is_armed, result) = (words as u32 != 0, (words >> 32) as i32);
        match (&self.state, result) {
            (State::Served(link), _) if link.header().placing.load(SeqCst) != 0 => {
                return self.hook(link.clone()).map(Some);
            }
            (State::Resting(until), _) if Instant::now() >= *until => self.arm()?,
            (State::Resting(_) | State::Recording(_) | State::Over, _) => {}
            _ if is_armed => {}
            (State::Armed, 1..) => {
                if let Some(link) = self.serve(result as u32 - 1, options)? {
                    channel::futex_wait(&link.header().placing, 0, Duration::from_millis(2));
                    self.state = State::Served(link);
                    return self.try_to_advance(options);
                }
            }
            (_, 0..) => {}
            (_, TIMED_OUT) if !self.is_new() => {
                self.close();
                self.state = State::Resting(Instant::now() + REST);
            }
            (_, bootstrap::TAKEN) if !self.is_new() && self.tries < MOST_TRIES => {
                self.close();
                self.tries += 1;
                self.plan_and_arm(&Program::read(&self.injectee, Moment::Loaded)?)?;
            }
            (_, error) => {
                let error = io::Error::from_raw_os_error(error.saturating_neg());
                return Err(Diagnostic::from(&error)
                    .context("it could not map the agent")
                    .into());
            }
        }
        Ok(None)
    }

    fn is_new(&self) -> bool {
        (self.blueprint.as_ref()).is_none_or(|blueprint| blueprint.orders.is_new != 0)
    }

    /// Fills the bootstrap's file, unless it has stopped waiting.
    fn serve(&mut self, descriptor: u32, options: &Options) -> Result<Option<Link>, Refusal> {
        let unusable = |error| Diagnostic::from(&error).context("no memory can be shared with it");
        let file = match self.injectee.memory_file(descriptor, wire::IMAGE_NAME) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unusable)?,
        };
        let blueprint = match &mut self.blueprint {
            Some(blueprint) => blueprint,
            None => {
                let program = Program::read(&self.injectee, Moment::Loaded)?;
                let blueprint = Blueprint::new(&self.injectee, &program, &mut self.caves, true)?;
                self.blueprint.insert(blueprint)
            }
        };
        let mut orders = blueprint.orders;
        let capacity = if options.interval < 4096 {
            MOST_SLOTS
        } else {
            SAMPLED_SLOTS
        };
        (orders.capacity, orders.forbidden) = (capacity as u64, self.forbidden.0);
        let fill = || {
            for (offset, bytes) in &blueprint.contents {
                file.write_all_at(bytes, *offset)?;
            }
            file.write_all_at(orders.bytes(), 0)?;
            file.set_len(blueprint.file_bytes)?;
            let offset = orders.ring - orders.address;
            let channel = Channel::within(file.try_clone()?, offset, capacity, options.interval)?;
            let link = Link::placed(channel, options, orders.is_new != 0);
            file.write_all_at(&[1], 0)?;
            Ok(link)
        };
        Ok(Some(fill().map_err(unusable)?))
    }

    fn hook(&mut self, link: Link) -> Result<Progress, Refusal> {
        let blueprint = self.blueprint.as_mut().expect("it was served");
        let injectee = &self.injectee;
        blueprint.drop_unloaded(injectee);
        let patches = blueprint.hooks.patches();
        let journal = remains::journal(&patches);
        let (count, entries) = journal.split_at(8);
        injectee.write(blueprint.orders.remains.journal + 8, entries)?;
        injectee.write(blueprint.orders.remains.journal, count)?;
        blueprint.hooks.apply(injectee)?;
        let placing = &link.header().placing;
        placing.store(stage::PATCHED, SeqCst);
        channel::futex_wake(placing);
        self.state = State::Recording(link.clone());
        Ok(Progress::Hooked {
            link,
            agent: blueprint.orders.address,
            unhooked: blueprint.hooks.unhooked.clone(),
        })
    }

    /// Ends its recording, and keeps the bootstrap from starting one.
    pub fn close(&mut self) {
        let _ = self.injectee.write(self.words, &[0; 4]);
        match &self.state {
            State::Served(link) | State::Recording(link) => {
                link.header().state.store(state::CLOSED, SeqCst);
                // So that each thread looks at its next allocation, if all are recorded.
                link.request_purge();
            }
            _ => {}
        }
        if !matches!(self.state, State::Recording(_)) {
            self.state = State::Over;
        }
    }

    /// Whether an agent that was closed has yet to give its memory back.
    pub fn is_leaving(&self) -> bool {
        let has_left = |link: &Link| link.header().placing.load(SeqCst) == stage::LEFT;
        matches!(&self.state, State::Recording(link) if !has_left(link) && !self.injectee.is_gone())
    }

    /// All that may be in place, here or in a forked child.
    pub fn patches(&self) -> Vec<Patch> {
        let hooks = self.blueprint.iter().flat_map(|it| it.hooks.patches());
        self.triggers.iter().copied().chain(hooks).collect()
    }

    /// Puts its code back.
    pub fn undo(&self) {
        remains::undo(&self.injectee, self.patches().iter());
    }
}
