//! Decides what the trace shows of each call and event, and where it goes.

use super::stack_text::StackText;
use super::summary::Summary;
use super::{Args, json, lines};
use crate::output;
use anyhow::{Context, Result};
use ptally_process::Pid;
use ptally_recorder::syscalls::{
    Arguments, Call, CallStacks, Decoder, Event, Finished, Observer, Selection, Style, TICK, Thread,
};
use ptally_store::{CallsiteId, Reservation};
use rustc_hash::FxHashMap;
use std::io::{self, BufWriter, Write};
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

/// A call that takes this long is shown before it ends, so that a hang can be seen.
const SHOW_WAITING_AFTER: Duration = Duration::from_millis(200);
const FILE_BUFFER_BYTES: usize = 1 << 16;

/// A selected call that is in progress.
pub struct Shown {
    pub arguments: Arguments,
    pub began: SystemTime,
    /// Whether its beginning has been written.
    pub announced: bool,
    stack: Option<CallsiteId>,
}

pub struct View {
    /// The command's exit status, once it has ended.
    pub status: Option<ExitStatus>,
    /// For each signal, who last sent it to the command, and when it arrived.
    pub last_signals: FxHashMap<i32, (i32, Instant)>,
    root: Pid,
    selections: Vec<Selection>,
    style: Style,
    json: bool,
    /// Whether lines say which thread they are about, as they do once there is a second.
    several_threads: bool,
    stacks: Option<CallStacks>,
    stack_text: StackText,
    summary: Option<Summary>,
    out: Box<dyn Write>,
    /// A call that has ended and is yet to be written, with its result.
    ended: Option<(Thread, Finished<Shown>, String)>,
    /// One entry, put together first so that it reaches stderr in one piece.
    entry: Vec<u8>,
    flushed: Instant,
    failure: Option<io::Error>,
}

impl View {
    pub fn new(args: &Args, root: Pid, several_threads: bool) -> Self {
        Self {
            status: None,
            last_signals: FxHashMap::default(),
            root,
            selections: args.selections.clone(),
            style: Style {
                string_bytes: args.string_limit as usize,
                descriptor_paths: !args.bare_fds,
            },
            json: args.json,
            several_threads,
            stacks: args.stacks.then(CallStacks::default),
            stack_text: StackText::new(args.json),
            summary: args.summary.then(Summary::default),
            out: Box::new(io::stderr()),
            ended: None,
            entry: Vec::new(),
            flushed: Instant::now(),
            failure: None,
        }
    }

    /// Creates the output file. This comes last, so that a refusal to trace leaves none behind.
    pub fn open(&mut self, args: &Args) -> Result<Option<Reservation>> {
        let Some(path) = &args.output else {
            return Ok(None);
        };
        let (file, reservation) = output::open_growing(path, args.force)?;
        self.out = Box::new(BufWriter::with_capacity(FILE_BUFFER_BYTES, file));
        Ok(reservation)
    }

    /// False once the output has failed. The command runs on regardless.
    pub fn is_writing(&self) -> bool {
        self.failure.is_none()
    }

    pub fn is_due_to_flush(&self) -> bool {
        self.flushed.elapsed() >= 2 * TICK
    }

    pub fn flush(&mut self) {
        self.flushed = Instant::now();
        if self.is_writing() {
            self.failure = self.out.flush().err();
        }
    }

    /// Writes the summary, if one was asked for, and reports a failure to write.
    pub fn close(mut self) -> Result<()> {
        self.write_ended();
        if let Some(summary) = self.summary.take() {
            self.write(|view| {
                let stacks = view
                    .stacks
                    .as_ref()
                    .map(|stacks| (stacks, &mut view.stack_text));
                summary.write(&mut view.entry, view.json, stacks)
            });
        }
        self.flush();
        for note in self.stacks.iter().flat_map(|stacks| &stacks.notes) {
            let _ = writeln!(io::stderr(), "note: {}", ptally_base::printable(note));
        }
        match self.failure {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("the trace is incomplete")
            }
            _ => Ok(()),
        }
    }

    pub fn still_waiting(
        &mut self,
        thread: Thread,
        call: &Call,
        shown: &mut Option<Shown>,
        taken: Duration,
    ) {
        if let Some(shown) = shown
            && !(shown.announced || self.json || self.summary.is_some())
            && taken >= SHOW_WAITING_AFTER
        {
            shown.announced = true;
            let thread = self.several_threads.then_some(thread);
            self.write(|view| lines::waiting(&mut view.entry, thread, call, shown));
        }
    }

    fn write(&mut self, compose: impl FnOnce(&mut Self) -> io::Result<()>) {
        if self.is_writing() {
            self.entry.clear();
            self.failure = compose(self)
                .and_then(|()| self.out.write_all(&self.entry))
                .err();
        }
    }

    fn decoder<'a>(&self, thread: Thread, call: &'a Call) -> Decoder<'a> {
        Decoder {
            tracee: thread.tracee(),
            call,
            style: self.style,
        }
    }

    fn keep(&mut self, thread: Thread, mut call: Finished<Shown>) {
        let decoder = self.decoder(thread, &call.call);
        let result = decoder.outputs(&mut call.pending.arguments, call.outcome);
        self.write_ended();
        self.ended = Some((thread, call, result));
    }

    /// Writes the call that ended last. Symbolizing and writing wait until its thread runs again,
    /// and so take none of that thread's time.
    pub fn write_ended(&mut self) {
        let Some((thread, call, result)) = self.ended.take() else {
            return;
        };
        self.write(|view| {
            let stack = view.stacks.as_ref().zip(call.pending.stack);
            let stack = stack.map(|(stacks, leaf)| view.stack_text.of(stacks, leaf));
            if view.json {
                json::call(&mut view.entry, thread, &call, stack)
            } else {
                let thread = view.several_threads.then_some(thread);
                lines::call(&mut view.entry, thread, &call, &result, stack)
            }
        });
    }
}

impl Observer for View {
    type Pending = Option<Shown>;

    fn entered(&mut self, thread: Thread, call: &Call) -> Option<Shown> {
        let selected =
            self.selections.is_empty() || self.selections.iter().any(|set| set.contains(call));
        let shown = (selected && self.is_writing()).then(|| Shown {
            arguments: match self.summary {
                Some(_) => Arguments::default(),
                None => self.decoder(thread, call).inputs(),
            },
            began: SystemTime::now(),
            announced: false,
            stack: self.stacks.as_mut().map(|stacks| stacks.take(thread)),
        });
        if let Some(stacks) = &mut self.stacks {
            stacks.entered(thread, call);
        }
        shown
    }

    fn left(&mut self, thread: Thread, finished: Finished<Option<Shown>>) {
        let Finished {
            call,
            pending,
            outcome,
            duration,
        } = finished;
        if let Some(stacks) = &mut self.stacks {
            stacks.left(thread, &call, outcome);
        }
        match (pending, &mut self.summary) {
            (None, _) => {}
            (Some(shown), Some(summary)) => summary.count(&call, shown.stack, outcome, duration),
            (Some(pending), None) => self.keep(
                thread,
                Finished {
                    call,
                    pending,
                    outcome,
                    duration,
                },
            ),
        }
    }

    fn happened(&mut self, thread: Thread, event: Event) {
        self.write_ended();
        if let Some(stacks) = &mut self.stacks {
            stacks.happened(thread, event);
        }
        match event {
            Event::Spawned { .. } => self.several_threads = true,
            Event::Ended(status) if thread.tid == self.root.main_thread() => {
                self.status = self.status.or(Some(status))
            }
            Event::Signal(info) if thread.pid == self.root => {
                self.last_signals
                    .insert(info.signal, (info.pid, Instant::now()));
            }
            _ => {}
        }
        if self.summary.is_none() {
            self.write(|view| match view.json {
                true => json::event(&mut view.entry, thread, event),
                false => lines::event(
                    &mut view.entry,
                    view.several_threads.then_some(thread),
                    event,
                ),
            });
        }
    }
}
