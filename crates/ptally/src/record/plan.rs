//! Turns `record`'s flags into a session.

use super::file::Output;
use super::sources::Subject;
use super::{Args, CpuEngine, Event};
use crate::render::shell_word;
use anyhow::{Context, Result, bail};
use ptally_base::{Diagnostic, printable};
use ptally_formats::heapprofd::Config;
use ptally_os::secrets::Masker;
use ptally_process::Pid;
use ptally_recorder::heap::{self, Agent, HeapView, Link, Placer};
use ptally_recorder::model::Model;
use ptally_recorder::monitor::{self, Monitor, Relation};
use ptally_recorder::syscalls::Reaper;
use ptally_recorder::{Options, Session, Waker};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

const USUAL_INTERVAL: u64 = 32 << 10;

/// A recording that is about to be made.
pub struct Plan<'a> {
    pub args: &'a Args,
    pub push: Option<super::push::Destination>,
    /// The command's file; empty for `-p`.
    pub program: PathBuf,
    pub options: Options,
    /// How to record the heap, if at all.
    heap: Option<heap::Options>,
    /// Made in the process that records, and only if there is to be an agent.
    pub link: OnceLock<Link>,
    pub output: Output,
    masker: Masker,
    /// Collects our children, by way of the tracer if there is one.
    pub reaper: Reaper,
}

/// The environment that gives the command the agent, or why it cannot have it.
pub type Injection = Option<Result<Vec<OsString>, heap::Obstacle>>;

impl<'a> Plan<'a> {
    /// Checks all that can be checked, and only then creates the output file.
    pub fn of(args: &'a Args) -> Result<Self> {
        let config = args
            .config
            .as_deref()
            .map(Config::read)
            .transpose()?
            .unwrap_or_default();
        if !args.quiet && !config.ignored.is_empty() {
            eprintln!(
                "note: these settings do not apply to ptally: {}",
                printable(&config.ignored.join(", "))
            );
        }
        let events = match (&args.events[..], args.pid) {
            ([], Some(_)) => vec![Event::Cpu],
            ([], None) => vec![Event::Heap, Event::Cpu],
            (events, _) => events.to_vec(),
        };
        if args.cpu_engine == Some(CpuEngine::Ptrace) && events.contains(&Event::Syscalls) {
            bail!(
                Diagnostic::new("a thread can have only one tracer")
                    .help("leave out `syscalls`, or --cpu-engine ptrace")
            );
        }
        if args.purge && !events.contains(&Event::Heap) {
            bail!(Diagnostic::new("--purge needs the heap's hooks").help("add `heap` to -e"));
        }
        let interval = args.interval.or(config.interval).unwrap_or(USUAL_INTERVAL);
        let heap = events.contains(&Event::Heap).then_some(heap::Options {
            interval: if args.exact || interval == 1 {
                0
            } else {
                interval
            },
            ring_bytes: config.ring_bytes,
            max_wait: args.max_wait.or(config.max_wait),
            purge: args.purge,
            programs: config.programs,
        });
        let mut masker = args.file.masker();
        let (program, name, command) = match args.pid {
            Some(pid) => {
                let name = super::attach::name_of(pid)?;
                let whole = ptally_os::title::whole_name(pid, &name, &mut masker);
                let command = format!("{} (pid {pid})", whole.as_ref().unwrap_or(&name));
                (PathBuf::new(), name, command)
            }
            None => {
                let program = crate::program::find(&args.command[0])?;
                let name = program
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned();
                let words = masker.mask_words(&args.command);
                let words: Vec<_> = words.iter().map(|word| shell_word(word.as_ref())).collect();
                (program, name, words.join(" "))
            }
        };
        let push = args.push.destination(&name)?;
        let output = args.file.reserve(&name)?;
        let options = Options {
            path: output.reservation.path().to_owned(),
            command,
            events: events.iter().map(|event| event.kind()).collect(),
            is_time_only: !args.events.is_empty()
                && !(events.iter()).any(|event| matches!(event, Event::Heap | Event::Faults)),
            exact: args.exact,
            every: args.every.or(config.every),
            first_after: config.first_after.filter(|_| args.every.is_none()),
            duration: args.duration.or(config.duration),
            max_size: args.max_size,
        };
        Ok(Self {
            args,
            push,
            program,
            options,
            heap,
            link: OnceLock::new(),
            output,
            masker,
            reaper: Reaper::default(),
        })
    }

    /// If the agent is wanted, makes its files and the command's environment.
    pub fn inject(&self) -> Result<Injection> {
        let timers = || self.needs_timers().then(heap::Options::nothing);
        let Some(options) = self.heap.clone().or_else(timers) else {
            return Ok(None);
        };
        Ok(Some(
            self.make_link(&options)?.environment_for(&self.program),
        ))
    }

    fn make_link(&self, options: &heap::Options) -> Result<&Link> {
        let link = Link::create(options).context(
            Diagnostic::new("cannot make the memory that is shared with the program")
                .help("check `ulimit -f`, `-n` and `-v`"),
        )?;
        Ok(self.link.get_or_init(|| link))
    }

    /// Whether ptally places the agent itself in the command, which no loader can give it to.
    pub fn places_agent(&self, injection: &Injection) -> bool {
        let suits = |obstacle| Placer::suits(&self.program, obstacle);
        self.heap.is_some()
            && !self.may_trace()
            && matches!(injection, &Some(Err(obstacle)) if suits(obstacle))
    }

    /// Starts recording the process `pid`, which is about to exec the command.
    pub fn start_for_command(
        &self,
        injection: &Injection,
        pid: Pid,
    ) -> Result<(Session, HeapView)> {
        let (mut session, monitor, view) = self.start(pid)?;
        session.add_source(Box::new(monitor));
        let subject = match injection {
            Some(Ok(_)) => Subject::WithAgent,
            _ => Subject::WithoutAgent,
        };
        if subject == Subject::WithoutAgent {
            let arguments = crate::program::command_line(&self.args.command);
            let obstacle = injection.clone().and_then(Result::err);
            session.follow(
                pid,
                &arguments,
                obstacle.map(|obstacle| heap::why_blocked(&self.program, obstacle)),
            );
        }
        self.add_sources(&mut session, pid, subject)?;
        Ok((session, view))
    }

    /// A session with the agent's source, if there is one, and the monitor that is to be added next.
    pub fn start(&self, pid: Pid) -> Result<(Session, Monitor, HeapView)> {
        const NO_THREADS: &str = "cannot start the recorder's threads";
        let mut model = Model::default();
        model.processes.masker = self.masker.clone();
        let link = match (self.link.get(), &self.heap) {
            (None, Some(options)) => Some(self.make_link(options)?),
            (link, _) => link,
        };
        let agent = link.map(|link| Agent::new(link.clone(), self.heap.clone(), &mut model));
        let waker = link.map_or_else(Waker::default, Link::waker);
        let mut session = Session::start(self.options.clone(), model, waker).context(NO_THREADS)?;
        let is_running = self.args.pid.is_some();
        let is_of_memory = self.records(Event::Heap) || self.records(Event::Faults);
        let options = monitor::Options {
            ledgers: is_of_memory || (is_running && !self.records(Event::Wall)),
            every: self.options.every,
            exact: self.options.exact,
            is_attached: is_running,
            faults: self.records(Event::Faults),
            relation: match is_running || self.args.detach {
                true => Relation::Other(pid),
                false => Relation::Child,
            },
        };
        let view = agent.as_ref().map(Agent::view).unwrap_or_default();
        let monitor = Monitor::start(options, view.clone(), session.waker()).context(NO_THREADS)?;
        if let Some(agent) = agent {
            session.add_source(Box::new(agent));
        } else if is_running && self.args.events.is_empty() {
            session.add_source(Box::<heap::GoHeap>::default());
        }
        Ok((session, monitor, view))
    }

    /// The link through which SIGUSR2 asks for a purge, if it does.
    pub fn purger(&self) -> Option<Link> {
        self.link.get().filter(|_| self.args.purge).cloned()
    }

    /// Undoes the output of a recording that never began, and passes `error` on. Its session must be gone.
    pub fn abandon(&self, error: anyhow::Error) -> anyhow::Error {
        self.output.reservation.undo();
        error
    }
}
